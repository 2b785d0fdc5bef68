"""What the check `engine` starts: the real launch's flags on a small model, and the requests that try it."""

import copy
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparkfleet.cluster import speedups
from sparkfleet.models import Model, SmallModel
from sparkfleet.site import engine_flags
from sparkfleet.site.engine_flags import Flag
from sparkfleet_runtime.artifact.config import text_section
from sparkfleet_runtime.node.checks.order import DRAFTER, Subject
from sparkfleet_runtime.node.checks.workload import Workload
from sparkfleet_runtime.plugin.launch import DUMMY_MTP_EXPERTS

# The flags that choose kernels, graphs and batches. Others may name the real model's files, ports or memory.
_KEPT = re.compile(
    r"--(no-)?(dtype|kv-cache-dtype|block-size|enforce-eager|disable-custom-all-reduce|quantization-config"
    r"|(attention|kernel|kda|gdn|mamba|linear|moe|sparse-indexer)-.*|enable-flashinfer-autotune"
    r"|compilation-config|optimization-level|performance-mode|.*cudagraph-capture-sizes?"
    r"|enable-prefix-caching|prefix-match-unit|enable-chunked-prefill|async-scheduling.*|.*timeout-seconds"
    r"|additional-config|model-impl|monokernel|ir-op-priority|use-replayssm|replayssm-buffer-len"
    r"|disable-hybrid-kv-cache-manager|enable-expert-parallel|all2all-backend|enable-hc-sp"
    r"|decode-context-parallel-size|dcp-.*)"
)
# These come with loaders of their own, which make up no weights.
_OWN_LOADERS = ("bitsandbytes", "gguf")
# Of these the small model's limits are ceilings: below them, the real launch's values hold.
_BATCH_LIMITS = ("max-num-seqs", "max-num-batched-tokens")
# vLLM captures graphs for 1, 2, 4 and 8 requests, and pads the others.
_BATCHES = (1, 2, 3, 5, 7)
_SHARED_INDICES = "index_share_for_mtp_iteration"
_TAPS = re.compile(r"(\w+_)?layer_ids")


@dataclass(frozen=True)
class SmallLaunch:
    args: list[str]
    subject: Subject


def small_launch(
    model: Model,
    serving: Sequence[str],
    names: Collection[str] = (),
    drafter_config: dict[str, Any] | None = None,
    drafter_folder: Path = DRAFTER,
) -> SmallLaunch:
    """`serving` are the real launch's arguments without speed-ups, and `names` the speed-ups to add."""
    if not (small := model.small):
        return SmallLaunch([], Subject(model={}, drafter=None, workload=Workload(batches=[], drafts=False)))
    config = copy.deepcopy(small.config)
    drafting = speedups.DRAFTING in names
    drafter = None
    if drafting and drafter_config:
        drafter = _fitted(drafter_config, text_section(config)["num_hidden_layers"])
    elif drafting:
        _add_mtp_layer(config, model)

    limits = _limits(small, serving)
    args = [*small.loading, *_kept(engine_flags.parse(serving))]
    quantization = engine_flags.last_value(serving, "--quantization")
    if quantization and not model.exl3 and quantization not in _OWN_LOADERS:
        args += ["--quantization", quantization]
    args += [f"--{name}={value}" for name, value in limits.items()]
    args = speedups.arguments(args, names, drafter_folder if drafter else None)

    sizes = set(_BATCHES)
    if drafting:
        sizes |= _schedule_steps(args)
    batches = _batches(sizes, int(str(limits["max-num-seqs"])), small.prompt_tokens)
    return SmallLaunch(
        args, Subject(model=config, drafter=drafter, workload=Workload(batches=batches, drafts=drafting))
    )


def _add_mtp_layer(config: dict[str, Any], model: Model) -> None:
    text = text_section(config)
    text["num_nextn_predict_layers"] = 1
    config[DUMMY_MTP_EXPERTS] = model.mtp_experts
    # This key chooses how the later drafts attend. Without a model, the published one's value holds.
    if not model.assumed:
        text[_SHARED_INDICES] = bool(text_section(model.config).get(_SHARED_INDICES))


def _limits(small: SmallModel, serving: Sequence[str]) -> dict[str, object]:
    limits: dict[str, object] = dict(small.limits)
    for name in _BATCH_LIMITS:
        real = engine_flags.last_value(serving, f"--{name}") or ""
        if re.fullmatch(r"[1-9][0-9]{0,8}", real):
            limits[name] = min(int(real), int(str(limits[name])))
    return limits


def _kept(flags: Sequence[Flag]) -> Iterator[str]:
    drafting = [flag for flag in flags if flag.name in speedups.DRAFTING_FLAGS]
    # An owner's own way of drafting may need weights that fit only the real model. N-grams need none.
    weightless = any("ngram" in (flag.value or "") for flag in drafting)
    for flag in flags:
        if _KEPT.fullmatch(flag.name) or (weightless and flag in drafting):
            yield from flag.words


def _fitted(config: dict[str, Any], layers: int) -> dict[str, Any]:
    """A drafter's config, reading the hidden states of layers that the small model has.

    Some drafters count a layer by its input and others by its output. These ids are in range either way.
    """
    fitted = {}
    for key, value in config.items():
        if isinstance(value, dict):
            value = _fitted(value, layers)
        elif isinstance(value, list) and _TAPS.fullmatch(key):
            value = list(range(1, layers))[: len(value)]
        fitted[key] = value
    return fitted


def _schedule_steps(args: Sequence[str]) -> set[int]:
    """The smallest batch for each number of drafts."""
    config = json.loads(engine_flags.last_value(args, "--speculative-config") or "{}")
    return {smallest for smallest, _, _ in config.get("num_speculative_tokens_per_batch_size", ())}


def _batches(sizes: Collection[int], largest: int, long_prompt: int) -> list[list[int]]:
    batches = [[3 + row % 5 for row in range(size)] for size in sorted(sizes) if size <= largest]
    # Its prefill shares steps with the decoding of two others.
    batches.append([4, 5, long_prompt][-largest:])
    return batches
