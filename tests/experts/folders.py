"""Small artifacts written by the safetensors library from known weights, so that tests know the answer."""

import json
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from sparkfleet_runtime.experts import PackedExperts, dense_weight
from sparkfleet_runtime.experts.samples import random_experts

LAYER = 3
NAMES = ("gate_proj", "up_proj", "down_proj")
FIELDS = ("trellis", "suh", "svh")
MIXED = (3, 2, 4, 2, 4, 3, 3, 2)
REAL_K = ((2, 3) * 7 + (4,) * 4) * 16  # as in GLM-5.3-Flash: 112 K2, 112 K3, 64 K4
BY_PROJECTION = ((2, 2, 3), (4, 3, 2), 3, (2, 3, 4), (4, 4, 2), 2, (3, 3, 4), 4)


@cache
def golden():
    return load_file(Path(__file__).parents[1] / "data/exl3/golden.safetensors")


def golden_experts():
    packed = PackedExperts.empty(256, 128, [(k, k, k) for k in golden()["moe.expert_k"].tolist()], "cpu")
    for expert in range(8):
        for index, name in enumerate(NAMES):
            for field, target in zip(FIELDS, packed.projection(expert, index), strict=True):
                target.copy_(golden()[f"moe.experts.{expert}.{name}.{field}"])
    return packed


def random_ranks(k=MIXED, hidden=256, width=128, device="cpu"):
    return [random_experts(hidden, width, k, device, seed=rank) for rank in range(4)]


def tensor_name(expert, projection, rank, field):
    part = "" if rank is None else f".rank{rank}"
    return f"model.language_model.layers.{LAYER}.mlp.experts.{expert}.{NAMES[projection]}{part}.{field}"


def write_layer(root, slices, parts=2):
    """Four slices give the rank-sliced layout, one the unsliced. Experts are dealt round-robin to parts."""
    first, weight_map = slices[0], {}
    (root / "layers").mkdir(parents=True)
    for part in range(parts):
        tensors, file = {}, f"layers/layer-{LAYER:02}-part-{part}.safetensors"
        for expert in range(part, first.num_experts, parts):
            for rank, packed in enumerate(slices) if len(slices) > 1 else [(None, first)]:
                tensors |= _stored(packed, expert, rank)
        save_file(tensors, root / file)
        weight_map |= dict.fromkeys(tensors, file)
    sizes = {
        "hidden_size": first.hidden,
        "moe_intermediate_size": first.width * len(slices),
        "n_routed_experts": first.num_experts,
        "num_hidden_layers": LAYER + 1,
    }
    (root / "config.json").write_text(json.dumps({"text_config": sizes}))
    (root / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return root


def _stored(packed, expert, rank):
    tensors = {}
    for projection in range(3):
        for field, tensor in zip(FIELDS, packed.projection(expert, projection), strict=True):
            tensors[tensor_name(expert, projection, rank, field)] = tensor.to("cpu", copy=True)
        tensors[tensor_name(expert, projection, rank, "mcg")] = torch.tensor(-877912083, dtype=torch.int32)
    return tensors


def whole_layer(slices, states, ids, weights, limit=10.0):
    """The unsplit layer in float64, from joined dense matrices and with no backend's code."""
    states = states.double()
    out = torch.zeros_like(states)
    for expert in set(ids.flatten().tolist()) & set(range(slices[0].num_experts)):
        gate, up, down = (
            torch.cat([dense_weight(*s.projection(expert, p), torch.float64) for s in slices], dim=axis)
            for p, axis in enumerate((1, 1, 0))
        )
        gated = (states @ gate).clamp(max=limit)
        inner = gated * gated.sigmoid() * (states @ up).clamp(-limit, limit)
        out += inner @ down * (weights.double() * (ids == expert)).sum(dim=1, keepdim=True)
    return out
