"""What a launch passes to `vllm serve` to select the plugin. Imports nothing: the controller reads it too."""

# Not plain "exl3": other plugins register that name, and the last one to do so wins.
QUANTIZATION = "sparkfleet_exl3"
LOAD_FORMAT = "sparkfleet"
DUMMY_FORMAT = "dummy"
BACKEND_VARIABLE = "SPARKFLEET_BACKEND"

ARGUMENTS = ("--quantization", QUANTIZATION, "--load-format", LOAD_FORMAT)
# Random weights, from a folder that holds only a config.json. Prompts are then token ids.
DUMMY_ARGUMENTS = (
    *("--quantization", QUANTIZATION, "--load-format", DUMMY_FORMAT),
    *("--skip-tokenizer-init", "--language-model-only"),
)
