"""The bytes that a rank reads in one step of decoding, and the speed that its memory then allows.

docs/speed.md has the counted figures that the tests hold this to.
"""

import re
from dataclasses import dataclass

from sparkfleet.models import sizes
from sparkfleet.models.description import family_of
from sparkfleet.site import engine_flags
from sparkfleet_runtime.artifact.glm import is_glm
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.bench.weights import Tensor, Weights
from sparkfleet_runtime.node.state import Launch
from sparkfleet_runtime.plugin.launch import QUANTIZATION, QUANTIZATION_INT8

_TOWER = re.compile(r"(^|\.)(visual|vision_\w+|audio_\w+|multi_modal_projector)\.")
# Of these a step reads single rows. GPT-2's files also hold its attention masks.
_LOOKED_UP = re.compile(r"embed_tokens|embeddings?\.|embed_in|embed_positions|\bw[tp]e\.|\.attn\.bias$")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|output_layer)\.|^output\.")
_LAYER = re.compile(r"\.layers\.(\d+)\.")
_ON_EVERY_RANK = re.compile(r"norm|\.(q_a_proj|kv_a_proj\w*|[fg]_a_proj|indexer|gate|router|eh_proj)\.|\.hc_")
_KEYS_AND_VALUES = re.compile(r"\.[kv]_proj\.")
# What the plugin rounds, by the names in the files. Each group of 64 has a scale of 16 bits.
_ROUNDED = re.compile(r"(?<!kv_b)(?<!weights)_proj(_with_mqa)?\.weight$|\.wq_b\.|^lm_head\.|^fc\.")
_INT8_BYTES = 1 + 2 / 64
_FLOATS = ("F32", "F16", "BF16")
_CHOSEN_EXPERTS = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "moe_topk", "moe_k")
_MOVING_WEIGHTS = ("--quantization-config", "--cpu-offload-gb", "--hf-overrides")


class Unknown(Exception):
    """Says why the bytes cannot be told."""


@dataclass
class Part:
    """Weights, as the bytes of one rank."""

    dense: float = 0
    experts: float = 0  # all routed ones


@dataclass(frozen=True)
class Step:
    batch: float  # requests
    context: int  # tokens of each
    drafts: float = 0  # for each
    accepted: float = 0  # of those


class Traffic:
    """One launch of one model. In a pipeline, a rank stands for one rank of every stage."""

    def __init__(self, weights: Weights, launch: Launch, drafter: Weights | None = None) -> None:
        """Raises `Unknown`."""
        self._config, self._args = weights["config"], launch["args"]
        self._ranks, self._stages = state.parallelism(launch)
        self._quantization = engine_flags.last_value(self._args, "--quantization")
        self._require_weights_as_stored()
        self.body, self.mtp, self.head = Part(), Part(), 0.0
        self._sort(weights["tensors"])
        self._drafter = None
        if drafter:
            self._drafter = sum(self._rank_bytes(*item) for item in _multiplied(drafter["tensors"]).items())
        cache_dtype = engine_flags.last_value(self._args, "--kv-cache-dtype") or "auto"
        # Without them the ceiling is higher than it should be, and still one.
        self.caches = family_of(self._config).layer_caches(self._config, self._ranks, cache_dtype)

    def step_bytes(self, step: Step) -> float:
        rows = step.batch * (1 + step.drafts)
        weights = self.body.dense + self.head + self._experts_read(self.body, rows)
        cache = sum(layer.read_bytes(step.context) for layer in self.caches or ())
        return weights + step.batch * cache + self._drafting(step)

    def token_bytes(self, step: Step) -> float:
        """What is read for a token, where the stages of a pipeline work on different requests at once."""
        batch = max(1.0, step.batch / self._stages)
        turn = self.step_bytes(Step(batch, step.context, step.drafts))
        return turn / (step.batch * (1 + step.accepted))

    def _drafting(self, step: Step) -> float:
        if not step.drafts:
            return 0
        if self._drafter is not None:
            return self._drafter + self.head  # It makes all of its drafts in one pass.
        method = str((engine_flags.fields(self._args, "--speculative-config") or {}).get("method"))
        if method.startswith(("ngram", "suffix")):
            return 0
        if not (method.endswith("mtp") and self.mtp.dense):
            raise Unknown("what your own drafter reads is not known")
        return step.drafts * (self.mtp.dense + self.head + self._experts_read(self.mtp, step.batch))

    def _experts_read(self, part: Part, rows: float) -> float:
        """Each row is taken to choose its experts at random."""
        if not part.experts:
            return 0
        experts, chosen = sizes.size(self._config, sizes.EXPERTS), sizes.size(self._config, _CHOSEN_EXPERTS)
        if not (experts and chosen):
            raise Unknown("config.json does not say how many experts a token takes")
        untouched: float = (1 - min(chosen / experts, 1)) ** rows
        return part.experts * (1 - untouched)

    def _require_weights_as_stored(self) -> None:
        for flag in engine_flags.parse(self._args):
            if flag.name in _MOVING_WEIGHTS:
                raise Unknown(f"{flag.name} may change what is read")
        is_ours = self._quantization in (QUANTIZATION, QUANTIZATION_INT8)
        if self._quantization and not is_ours and "quantization_config" not in self._config:
            raise Unknown(f"--quantization {self._quantization} changes the weights while they load")

    def _sort(self, tensors: dict[str, Tensor]) -> None:
        layers = sizes.size(self._config, sizes.LAYERS)
        for name, tensor in _multiplied(tensors).items():
            size = self._rank_bytes(name, tensor)
            part = self.mtp if _is_in_mtp_layer(name, layers) else self.body
            if _HEAD.search(name):
                self.head += size
            elif ".experts." in name:
                part.experts += size
            else:
                part.dense += size
        if sizes.size(self._config, sizes.EXPERTS) and not self.body.experts:
            raise Unknown("the experts have names that are not known")
        if not self.head:
            # The embedding serves as the head too.
            values = sizes.embedding_bytes(self._config) // 2
            self.head = self._rank_bytes(
                "lm_head.weight", Tensor(dtype="BF16", values=values, size=2 * values)
            )

    def _rank_bytes(self, name: str, tensor: Tensor) -> float:
        return self._loaded_bytes(name, tensor) / self._cuts(name)

    def _loaded_bytes(self, name: str, tensor: Tensor) -> float:
        if tensor["dtype"] not in _FLOATS:
            return tensor["size"]
        if self._quantization == QUANTIZATION_INT8 and _ROUNDED.search(name):
            return tensor["values"] * _INT8_BYTES
        in_32_bits = engine_flags.last_value(self._args, "--dtype") in ("float32", "float") or ".hc_" in name
        return tensor["values"] * (4 if in_32_bits else 2)

    def _cuts(self, name: str) -> int:
        if _ON_EVERY_RANK.search(name):
            return 1
        if _KEYS_AND_VALUES.search(name) and not is_glm(self._config):
            return min(self._ranks, sizes.size(self._config, sizes.KEY_VALUE_HEADS) or self._ranks)
        return self._ranks


def _multiplied(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that a step of text reads whole."""
    return {
        name: tensor
        for name, tensor in tensors.items()
        if not (_TOWER.search(name) or _LOOKED_UP.search(name))
    }


def _is_in_mtp_layer(name: str, layers: int | None) -> bool:
    if "mtp" in name.split("."):
        return True
    found = _LAYER.search(name)
    return bool(found and layers and int(found[1]) >= layers)
