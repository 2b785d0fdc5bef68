"""What a launch passes to `vllm serve` to select the plugin. Imports nothing: the controller reads it too."""

import json

# Not plain "exl3": other plugins register that name, and the last one to do so wins.
QUANTIZATION = "sparkfleet_exl3"
# A name of its own, since vLLM keys its compiled graphs by it.
QUANTIZATION_INT8 = "sparkfleet_exl3_int8"
LOAD_FORMAT = "sparkfleet"
DUMMY_FORMAT = "sparkfleet_dummy"
BACKEND_VARIABLE = "SPARKFLEET_BACKEND"

ARGUMENTS = ("--quantization", QUANTIZATION, "--load-format", LOAD_FORMAT)
# Random weights, from a folder that holds only a config.json. Prompts are then token ids.
DUMMY_ARGUMENTS = (
    *("--quantization", QUANTIZATION, "--load-format", DUMMY_FORMAT),
    *("--skip-tokenizer-init", "--language-model-only"),
)
# A key at the top of that config.json: "bf16", the default, or "exl3".
DUMMY_MTP_EXPERTS = "sparkfleet_dummy_mtp_experts"
# Another: the K that the experts take in turn. By default it is [2, 3, 4], which reaches every kernel.
DUMMY_K = "sparkfleet_dummy_k"

PREFILL_CHUNK = 4096

# Each draft brings experts of its own, so a larger batch affords fewer: (largest batch, drafts).
_DRAFTS = ((1, 2), (1024, 1))


def in_eight_bits(arguments: tuple[str, ...]) -> tuple[str, ...]:
    """`ARGUMENTS` or `DUMMY_ARGUMENTS`, with the dense weights, the head and the drafter as int8."""
    return tuple(QUANTIZATION_INT8 if word == QUANTIZATION else word for word in arguments)


def drafting_arguments(drafter: str | None = None, drafter_config: object = None) -> tuple[str, ...]:
    """Drafts with the model's own MTP layer, or with the model in the folder `drafter`.

    `drafter_config` is that folder's config.json, parsed.
    """
    schedule = []
    smallest = 1
    for largest, drafts in _DRAFTS:
        schedule.append([smallest, largest, drafts])
        smallest = largest + 1
    config: dict[str, object] = {"model": drafter} if drafter else {"method": "mtp"}
    config["num_speculative_tokens"] = _DRAFTS[0][1]
    config["num_speculative_tokens_per_batch_size"] = schedule
    return ("--speculative-config", json.dumps(config, separators=(",", ":")))
