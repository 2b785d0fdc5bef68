"""What the fullest rank of a launch holds: its weights, and the cache of a request."""

from dataclasses import dataclass

from sparkfleet.models import sizes
from sparkfleet.models.model import Model
from sparkfleet.models.parallelism import stage_layers
from sparkfleet_runtime.artifact.config import text_section
from sparkfleet_runtime.node.state import Parallelism

# A request that drafts keeps a state for each draft, and one for the prefix cache.
_STATES = 4


@dataclass(frozen=True)
class RequestCache:
    token_bytes: int
    state_bytes: int  # of linear attention, at any length
    margin: float = 1.2  # for what drafts, and for blocks that are not full

    def least(self, tokens: int) -> int:
        """With less, vLLM would not start."""
        return tokens * self.token_bytes + self.state_bytes

    def enough(self, tokens: int) -> int:
        return int(tokens * self.token_bytes * self.margin) + _STATES * self.state_bytes


def rank_weights(model: Model, parallelism: Parallelism, drafter_bytes: int = 0) -> int:
    """Counts weights as they are stored. 8 bits are less, but the check `engine` may rule them out."""
    stages = _stage_weights(model, parallelism.pipeline)
    stages[-1] += drafter_bytes
    # What drafts runs on the last stage, and there it cannot share the first one's embedding.
    if drafter_bytes and parallelism.pipeline > 1:
        stages[-1] += sizes.embedding_bytes(model.config)
    return max(stages) // parallelism.tensor


def request_cache(model: Model, parallelism: Parallelism, dtype: str) -> RequestCache | None:
    """Returns None if the model's config does not tell."""
    layers = model.family.layer_caches(model.config, parallelism.tensor, dtype)
    if not layers:
        return None
    stages = [layers[part.start : part.stop] for part in stage_layers(len(layers), parallelism.pipeline)]
    return RequestCache(
        token_bytes=max(sum(layer.token_bytes for layer in stage) for stage in stages),
        state_bytes=max(sum(layer.state_bytes for layer in stage) for stage in stages),
    )


def _stage_weights(model: Model, stages: int) -> list[int]:
    layers = sizes.size(model.config, sizes.LAYERS)
    if stages == 1 or not layers:
        return [model.weight_bytes // stages] * stages
    # The first stage has the embedding and the last the head, even where the files hold one for both.
    embedding = min(sizes.embedding_bytes(model.config), model.weight_bytes // 2)
    is_tied = model.config.get("tie_word_embeddings") or text_section(model.config).get("tie_word_embeddings")
    body = model.weight_bytes - (embedding if is_tied else 2 * embedding)
    # Beside a layer of experts, a dense one weighs next to nothing.
    dense = min(sizes.size(model.config, sizes.DENSE_LAYERS) or 0, layers - 1)
    weights = []
    for part in stage_layers(layers, stages):
        heavy = len(range(max(part.start, dense), part.stop))
        weights.append(body * heavy // (layers - dense))
    weights[0] += embedding
    weights[-1] += embedding
    return weights
