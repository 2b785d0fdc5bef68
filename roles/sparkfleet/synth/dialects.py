"""The metadata of each layout, in its publisher's words."""

import hashlib
from collections import Counter
from pathlib import Path
from typing import Any

from sparkfleet.synth.layouts import Layout
from sparkfleet.synth.model import Model
from sparkfleet_runtime.artifact.config import CONFIG
from sparkfleet_runtime.artifact.index import INDEX
from sparkfleet_runtime.artifact.listings import BITMAP, TIER_LISTS
from sparkfleet_runtime.artifact.ranks import STORED_SLICES


def quantization_config(model: Model, layout: Layout) -> dict[str, Any]:
    ks = model.expert_ks(model.moe_layers[0])
    used = sorted({k for expert in ks for k in expert})
    if layout.vocabulary == "unsliced":
        return {
            "quant_method": "exl3",
            "codebook": "mcg",
            "scope": "glm53_routed_experts_only",
            "bits": used[0] if len(used) == 1 else f"mixed_k{''.join(map(str, used))}_per_tensor",
        }
    if layout.vocabulary == "selective":
        return {
            "quant_method": "exl3_selective_tp4",
            "mcg": True,
            "tensor_parallel_size": STORED_SLICES,
            "bits_per_weight": round(sum(map(sum, ks)) / (3 * len(ks)), 3),
            **({"trellis_k": used[0]} if len(used) == 1 else {}),
        }
    counts = Counter(gate for gate, _, _ in ks)
    return {
        "quant_method": "exl3",
        "codebook": "mcg",
        "bits": used[0],
        "k2_experts_per_layer": counts[2],
        "k3_experts_per_layer": counts[3],
        "k4_retained_experts_per_layer": counts[4],
        "archive_tensor_parallel_size": STORED_SLICES,
        "rank_stacked_tp": STORED_SLICES,
        "runtime_tensor_parallel_size": 1,  # as published: it describes a server, not the files
    }


def bitmap(model: Model, layout: Layout) -> dict[str, Any]:
    layers = {}
    for layer in model.moe_layers:
        expert_k = [gate for gate, _, _ in model.expert_ks(layer)]
        lists = {key: [e for e, k in enumerate(expert_k) if k == tier] for key, tier in TIER_LISTS.items()}
        layers[str(layer)] = {
            **({"expert_k": expert_k} if layout.bitmap != "lists" else {}),
            **(lists if layout.bitmap != "expert_k" else {}),
        }
    return {"state": "PASS", "layers": layers}


def manifest(
    root: Path, layout: Layout, shards: dict[str, dict[str, Any]], tensor_count: int
) -> tuple[str, dict[str, Any]]:
    """Its name and contents. `shards` maps a path to its bytes and sha256."""

    def sha256(name: str) -> str:
        return hashlib.sha256((root / name).read_bytes()).hexdigest()

    def named(folder: str) -> list[dict[str, Any]]:
        return [{"name": Path(path).name, **row} for path, row in shards.items() if path.startswith(folder)]

    if layout.manifest == "q4":
        return "exl3-manifest.json", {
            "schema": "glm53-selective-exl3-k4-tp4-v1",
            "state": "COMPLETE",
            "indexed_tensor_count": tensor_count,
            "config_sha256": sha256(CONFIG),
            "model_index_sha256": sha256(INDEX),
            "chat_template_sha256": sha256("chat_template.jinja"),
            "quantized_shards": named("layers/"),
            "retained_shards": named("retained/"),
        }
    return "EXL3_MANIFEST.json", {
        "schema_version": 1 if layout.manifest == "v1" else 2,
        "state": "STRUCTURAL_PASS",
        "indexed_tensor_count": tensor_count,
        "files": [{"path": path, **row} for path, row in shards.items()],
        **({"tier_bitmap_sha256": sha256(BITMAP)} if layout.bitmap else {}),
    }
