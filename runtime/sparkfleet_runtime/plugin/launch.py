"""What a launch passes to `vllm serve` to select the plugin. Imports nothing: the controller reads it too."""

# Not plain "exl3": other plugins register that name, and the last one to do so wins.
QUANTIZATION = "sparkfleet_exl3"
LOAD_FORMAT = "sparkfleet"
BACKEND_VARIABLE = "SPARKFLEET_BACKEND"

ARGUMENTS = ("--quantization", QUANTIZATION, "--load-format", LOAD_FORMAT)
