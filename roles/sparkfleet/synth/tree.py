"""Deals a model's tensors into a layout's files."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from sparkfleet.synth import dialects
from sparkfleet.synth.experts import expert_tensors
from sparkfleet.synth.layouts import Layout
from sparkfleet.synth.model import Model
from sparkfleet.synth.retained import retained_tensors
from sparkfleet.synth.shards import Tensor, write_shard
from sparkfleet.synth.tokenizer import CHAT_TEMPLATE, tokenizer_files
from sparkfleet_runtime.artifact.config import CONFIG, QUANTIZATION_CONFIG
from sparkfleet_runtime.artifact.index import INDEX
from sparkfleet_runtime.artifact.listings import BITMAP


@dataclass
class _Shard:
    path: str
    tensors: list[Tensor]
    shadows: list[Tensor] = field(default_factory=list)
    sidecar: dict[str, Any] | None = None


def write_tree(root: Path, model: Model, layout: Layout) -> None:
    weight_map, rows, total = {}, {}, 0
    for shard in _sliced_shards(model, layout) if layout.sliced else _unsliced_shards(model):
        path = root / shard.path
        path.parent.mkdir(parents=True, exist_ok=True)
        sha256 = write_shard(path, shard.tensors + shard.shadows)
        rows[shard.path] = {"bytes": path.stat().st_size, "sha256": sha256}
        weight_map.update({tensor.name: shard.path for tensor in shard.tensors})
        total += sum(tensor.length for tensor in shard.tensors)
        if shard.sidecar:
            _write_json(path.with_suffix(".json"), shard.sidecar | rows[shard.path])

    quantization = dialects.quantization_config(model, layout)
    files = tokenizer_files()
    files[CONFIG] = model.config() | {"quantization_config": quantization}
    files[QUANTIZATION_CONFIG] = quantization
    if layout.index:
        files[INDEX] = {"metadata": {"total_size": total}, "weight_map": weight_map}
    if layout.bitmap:
        files[BITMAP] = dialects.bitmap(model, layout)
    for name, contents in files.items():
        _write_json(root / name, contents)
    (root / "chat_template.jinja").write_text(CHAT_TEMPLATE, encoding="utf-8")
    if layout.manifest:
        name, contents = dialects.manifest(root, layout, rows, len(weight_map))
        _write_json(root / name, contents)


def _sliced_shards(model: Model, layout: Layout) -> Iterator[_Shard]:
    retained = list(retained_tensors(model))
    if layout.index:
        # The published numbering has gaps too.
        for place, number in enumerate((1, 4)):
            folder = "retained/" if layout.folders else ""
            yield _Shard(f"{folder}retained-{number:05}-of-00004.safetensors", retained[place::2])
    else:
        yield _Shard("model.safetensors", retained)
    for layer in model.packed_layers:
        yield from _parts(model, layout, layer)


def _parts(model: Model, layout: Layout, layer: int) -> Iterator[_Shard]:
    """A part is a subset of the experts, with all four ranks of each."""
    ks = model.expert_ks(layer)
    kept = [expert for expert in range(model.experts) if layout.bitmap and ks[expert][0] == 4]
    parts: list[tuple[list[int], list[int]]] = []
    for part in range(layout.parts):
        dealt = range(part, model.experts, layout.parts)
        superseded = [expert for expert in dealt if layout.shadows and expert in kept]
        parts.append(([expert for expert in dealt if expert not in kept], superseded))
    parts.append((kept, []))

    stem = f"layers/layer-{layer:02}-part-" if layout.folders else f"layer-{layer:02}-part-tail-"
    for part, (experts, shadows) in enumerate(part for part in parts if any(part)):
        yield _Shard(
            f"{stem}{part}.safetensors",
            [t for expert in experts for t in expert_tensors(model, layer, expert, ks[expert], True)],
            [t for expert in shadows for t in expert_tensors(model, layer, expert, (2, 2, 2), True)],
            {"state": "COMPLETE", "layer": layer, "experts": experts},
        )


def _unsliced_shards(model: Model) -> Iterator[_Shard]:
    """As transformers cuts them: by name, so experts share files with the rest and may straddle two."""
    packed = (
        tensor
        for layer in model.packed_layers
        for expert, ks in enumerate(model.expert_ks(layer))
        for tensor in expert_tensors(model, layer, expert, ks, False)
    )
    tensors = sorted(chain(retained_tensors(model), packed), key=lambda tensor: tensor.name)
    count = 4
    for number in range(count):
        part = tensors[len(tensors) * number // count : len(tensors) * (number + 1) // count]
        yield _Shard(f"model-{number + 1:05}-of-{count:05}.safetensors", part)


def _write_json(path: Path, contents: dict[str, Any]) -> None:
    path.write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")
