"""The yardstick for parity: transformers in float32, on an artifact with its experts decoded to dense."""

from functools import lru_cache

import torch
from safetensors import safe_open
from transformers import AutoConfig, Glm5NextForConditionalGeneration

from sparkfleet_runtime.artifact import open_artifact
from sparkfleet_runtime.experts import dense_weight, load_experts
from tests.threads import one_thread

# With the axis along which the slices of a matrix [in, out] join.
_PROJECTIONS = {"gate_proj": 1, "up_proj": 1, "down_proj": 0}


@one_thread()
@torch.no_grad()
def greedy(artifact, prompt_ids, steps):
    """The next `steps` token ids, and the logprob of each."""
    model, ids, logprobs = dense_model(artifact), list(prompt_ids), []
    for _ in range(steps):
        best = model(torch.tensor([ids]), use_cache=False).logits[0, -1].log_softmax(0).max(0)
        ids.append(int(best.indices))
        logprobs.append(float(best.values))
    return ids[len(prompt_ids) :], logprobs


@lru_cache(maxsize=1)
@one_thread()
def dense_model(root):
    artifact = open_artifact(root)
    weights = {}
    for shard, names in artifact.retained_tensors().items():
        with safe_open(shard, framework="pt") as file:
            weights |= {name: file.get_tensor(name).float() for name in names}
    for layer in artifact.moe_layers:
        weights |= _decoded(artifact, layer)
    config = AutoConfig.from_pretrained(artifact.root)
    vars(config).pop("quantization_config", None)
    model, report = Glm5NextForConditionalGeneration.from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def _decoded(artifact, layer):
    slices = [load_experts(stored) for stored in artifact.experts(layer, rank=0, size=1)]
    return {
        f"model.language_model.layers.{layer}.mlp.experts.{expert}.{name}.weight": torch.cat(
            [dense_weight(*packed.projection(expert, projection)) for packed in slices], axis
        ).T
        for expert in range(artifact.num_experts)
        for projection, (name, axis) in enumerate(_PROJECTIONS.items())
    }
