from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sparkfleet.site import engine_flags
from sparkfleet_runtime.artifact.mtp import MtpExperts
from sparkfleet_runtime.node.state import Parallelism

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
class LayerCache:
    """What one layer keeps of a request on one rank."""

    token_bytes: int = 0
    state_bytes: int = 0  # of linear attention, at any length
    # Sparse attention reads only the tokens that it selects, and an index of all.
    selected: int | None = None
    index_bytes: int = 0  # which are among a token's

    def read_bytes(self, context: int) -> int:
        """What one step reads of it."""
        attended = min(context, self.selected or context)
        return (
            self.state_bytes + context * self.index_bytes + attended * (self.token_bytes - self.index_bytes)
        )


@dataclass(frozen=True)
class Family:
    recognizes: Callable[[dict[str, Any]], bool]  # by config.json
    served_name: str | None  # None names a model after its source
    defaults: Mapping[str, tuple[str, ...]]  # arguments of `vllm serve`, by device
    small_model: Callable[["Model", Parallelism], SmallModel | None]
    # By config.json, the tensor-parallel size and --kv-cache-dtype. None if the config does not tell.
    layer_caches: Callable[[dict[str, Any], int, str], list[LayerCache] | None]
    parsers: tuple[tuple[str, str], ...] = ()  # flags, with their values, that suit no other family
    pipeline_needs_plugin: bool = False  # vLLM's class claims to have one, and fails in the second stage

    def parsers_in(self, arguments: Sequence[str]) -> list[str]:
        """A stack that names one was written for this family, and holds all the flags that it wants."""
        flags = engine_flags.parse(arguments)
        return [f"{flag.name} {flag.value}" for flag in flags if (flag.name, flag.value) in self.parsers]


@dataclass(frozen=True)
class Model:
    """One model, for one kind of device."""

    family: Family
    device: str
    config: dict[str, Any]
    exl3: bool
    mtp_experts: MtpExperts | None  # None if there is no MTP layer that the plugin can draft with
    mtp_absence: str  # why not
    served_name: str
    chat_template: bool
    defaults: tuple[str, ...]
    small: SmallModel | None
    weight_bytes: int  # of all ranks together
    mtp_bytes: int  # what drafting with the MTP layer adds
    tensor_sizes: list[int] | None  # that its EXL3 experts allow
    assumed: bool = False  # in a run that has no model
    refused: bool = False  # by the plan

    def on(self, parallelism: Parallelism) -> "Model":
        """The same model, with a small one that suits these ranks."""
        return replace(self, small=self.family.small_model(self, parallelism))
