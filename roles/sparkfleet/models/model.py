from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sparkfleet.site import engine_flags
from sparkfleet_runtime.artifact.mtp import MtpExperts
from sparkfleet_runtime.artifact.summary import Summary

# vLLM's own random weights, from a folder that holds only a config.json. Prompts are then token ids.
PLAIN_DUMMY_ARGUMENTS = ("--load-format", "dummy", "--skip-tokenizer-init", "--language-model-only")

# By device. The two on a batch are ceilings on the real launch's. On a GPU, vLLM refuses to start unless its
# memory fraction is free.
SMALL_LIMITS: Mapping[str, Mapping[str, object]] = {
    "cuda": {
        "max-model-len": 4096,
        "max-num-seqs": 32,
        "max-num-batched-tokens": 16384,
        "kv-cache-memory-bytes": "512M",
        "gpu-memory-utilization": 0.05,
    },
    "cpu": {
        "max-model-len": 64,
        "max-num-seqs": 8,
        "max-num-batched-tokens": 64,
        "kv-cache-memory-bytes": "16M",
    },
}


@dataclass(frozen=True)
class SmallModel:
    """What the early checks run in the model's place, with random weights."""

    config: dict[str, Any]
    loading: tuple[str, ...]  # the arguments that make up its weights
    prompt_tokens: int
    limits: Mapping[str, object]  # flags without their dashes


@dataclass(frozen=True)
class Family:
    recognizes: Callable[[dict[str, Any]], bool]  # by config.json
    served_name: str | None  # None names a model after its source
    defaults: Mapping[str, tuple[str, ...]]  # arguments of `vllm serve`, by device
    small_model: Callable[[Summary, str], SmallModel | None]  # for a device
    parsers: tuple[tuple[str, str], ...] = ()  # flags, with their values, that suit no other family

    def parsers_in(self, arguments: Sequence[str]) -> list[str]:
        """A stack that names one was written for this family, and holds all the flags that it wants."""
        flags = engine_flags.parse(arguments)
        return [f"{flag.name} {flag.value}" for flag in flags if (flag.name, flag.value) in self.parsers]


@dataclass(frozen=True)
class Model:
    """One model, for one kind of device."""

    family: Family
    config: dict[str, Any]
    exl3: bool
    mtp_experts: MtpExperts | None  # None if there is no MTP layer that the plugin can draft with
    mtp_absence: str  # why not
    served_name: str
    chat_template: bool
    defaults: tuple[str, ...]
    small: SmallModel | None
    rank_bytes: int
    mtp_rank_bytes: int  # what drafting with the MTP layer adds
    assumed: bool = False  # in a run that has no model
