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

PREFILL_CHUNK = 4096

# Each draft brings experts of its own, so a larger batch affords fewer: (smallest batch, largest, drafts).
_MTP_SCHEDULE = [(1, 1, 2), (2, 1024, 1)]
# A drafter such as DFlash2 makes all of its drafts in one pass, so it affords one more.
_DRAFTER_SCHEDULE = [(1, 1, 3), (2, 2, 2), (3, 1024, 1)]


def in_eight_bits(arguments: tuple[str, ...]) -> tuple[str, ...]:
    """`ARGUMENTS` or `DUMMY_ARGUMENTS`, with the dense weights, the head and the drafter as int8."""
    return tuple(QUANTIZATION_INT8 if word == QUANTIZATION else word for word in arguments)


def drafting_arguments(drafter: str | None = None) -> tuple[str, ...]:
    """Drafts with the model's own MTP layer, or with the model in the folder `drafter`."""
    config: dict[str, object]
    if drafter:
        # It would inherit the model's cache type, which on a Spark only MLA can use.
        config = {"model": drafter, "kv_cache_dtype": "auto"}
        schedule = _DRAFTER_SCHEDULE
    else:
        config = {"method": "mtp"}
        schedule = _MTP_SCHEDULE
    config["num_speculative_tokens"] = max(drafts for _, _, drafts in schedule)
    config["num_speculative_tokens_per_batch_size"] = schedule
    return ("--speculative-config", json.dumps(config, separators=(",", ":")))
