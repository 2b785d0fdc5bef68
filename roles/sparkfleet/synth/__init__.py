"""Writes a GLM-5.3-Flash with random weights, tiny by default, in any layout that we read."""

import hashlib
import os
import shutil
from pathlib import Path

from sparkfleet.synth.layouts import LAYOUTS, Layout
from sparkfleet.synth.model import REAL, TINY, Model, Tiers, spread_tiers
from sparkfleet.synth.tree import write_tree
from sparkfleet_runtime.artifact.mtp import MtpExperts
from sparkfleet_runtime.errors import InputError

__all__ = ["LAYOUTS", "synthesize"]


def synthesize(
    folder: str | os.PathLike[str],
    layout: str = "hybrid",
    seed: int = 0,
    *,
    experts: int = 288,
    hidden: int = 256,
    width: int = 512,
    layers: int = 5,
    tiers: Tiers | None = None,
    mtp: MtpExperts | None = None,
    real_heads: bool = False,
) -> Path:
    """Fill the new or empty `folder`, and return the artifact's root: `folder`, except for a snapshot.

    `width` is an expert's, over all ranks. The first three of `layers` are dense. `tiers` maps K, or
    the K of (gate, up, down), to a number of experts; it defaults to the layout's own mix. The weights
    depend on everything but the layout. `mtp` adds the MTP layer, with its experts in that form.
    `real_heads` gives attention and the dense layers the real model's sizes, which a GPU needs.
    """
    if layout not in LAYOUTS:
        raise InputError(f"There is no layout {layout!r}. Choose from {', '.join(LAYOUTS)}.")
    chosen = LAYOUTS[layout]
    tiers = tiers or spread_tiers(chosen.mix, experts)
    model = Model(seed, experts, hidden, width, layers, tiers, mtp, REAL if real_heads else TINY)
    if chosen.bitmap and any(len(set(ks)) > 1 for ks in model.expert_ks(model.moe_layers[0])):
        raise InputError(f"The {layout} layout has one K for each expert. Use by-projection or unsliced.")

    target = Path(folder)
    if os.path.lexists(target) and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists and is not an empty folder. Name a new one.")
    target.mkdir(parents=True, exist_ok=True)
    try:
        return _write(target, model, chosen)
    except BaseException:
        # Half a model would block the next attempt.
        for path in target.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        raise


def _write(target: Path, model: Model, layout: Layout) -> Path:
    if not layout.links:
        write_tree(target, model, layout)
        return target
    revision = hashlib.sha256(repr(model).encode()).hexdigest()[:40]
    snapshot, blobs = target / "snapshots" / revision, target / "blobs"
    write_tree(snapshot, model, layout)
    blobs.mkdir()
    for path in [path for path in snapshot.rglob("*") if path.is_file()]:
        with path.open("rb") as file:
            blob = blobs / hashlib.file_digest(file, "sha256").hexdigest()
        path.replace(blob)
        path.symlink_to(os.path.relpath(blob, path.parent))
    (target / "refs").mkdir()
    (target / "refs/main").write_text(revision)
    return snapshot
