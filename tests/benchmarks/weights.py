"""The bytes of weights that one of a `LoneRank`'s decode steps has to read, from the sizes of its tensors."""

from collections import Counter

from sparkfleet_runtime.plugin.int8.experts import Int8MoEMethod
from tests.benchmarks.lone_rank import TOP_K, routed_layers

_WEIGHTS_OF_AN_EXPERT = 3 * 4096 * 512
_EXL3_EXPERT = _WEIGHTS_OF_AN_EXPERT // 2 + 3 * 2 * (4096 + 512)
_INT8_EXPERT = _WEIGHTS_OF_AN_EXPERT + 2 * _WEIGHTS_OF_AN_EXPERT // 64


def bytes_read(rank, batch, drafts):
    sizes = _dense_bytes(rank.model)
    for routing in rank.routings[: len(routed_layers(rank.model))]:
        sizes["routed experts"] += _EXL3_EXPERT * len(routing[: batch * (1 + drafts)].unique())
    if drafts:
        (layer,) = routed_layers(rank.drafter)
        expert = _INT8_EXPERT if isinstance(layer, Int8MoEMethod) else _EXL3_EXPERT
        # Which rows it drafts from depends on what was accepted, so this is the mean.
        experts = 288 * (1 - (1 - TOP_K / 288) ** batch)
        dense = _dense_bytes(rank.drafter)
        dense.pop("head", None)
        sizes["drafter's layer"] = drafts * (dense.total() + experts * expert)
        sizes["drafter's head"] = drafts * sizes["head"]
    return sizes


def _dense_bytes(model):
    sizes = Counter()
    for name, parameter in model.named_parameters():
        if kind := _kind(name):
            sizes[kind] += parameter.nbytes
    return sizes


def _kind(name):
    """None for what a step reads only a few rows of, and for views of other weights."""
    if any(part in name for part in ("embed_tokens", "w13_weight", "w2_weight", "W_U")):
        return None
    if "head." in name and "norm" not in name:
        return "head"
    if ".hc_" in name or ".gate." in name:
        return "mHC and routers"
    if ".mlp." in name:
        return "shared and dense MLPs"
    return "attention"
