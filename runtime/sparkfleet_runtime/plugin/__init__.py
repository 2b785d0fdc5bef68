"""The vLLM plugin: our EXL3 experts in the routed layers, and a loader for the rest of the artifact."""

from sparkfleet_runtime.plugin.launch import DUMMY_FORMAT, LOAD_FORMAT, QUANTIZATION, QUANTIZATION_INT8


def register() -> None:
    """The entry point, which vLLM calls in each of its processes."""
    # Imported here, so that the controller can read `launch` without vLLM or torch.
    from vllm.model_executor.layers.quantization import register_quantization_config
    from vllm.model_executor.model_loader import register_model_loader

    from sparkfleet_runtime.plugin.config import EXL3Config, EXL3Int8Config
    from sparkfleet_runtime.plugin.dummy import DummyLoader
    from sparkfleet_runtime.plugin.engine import review_launches
    from sparkfleet_runtime.plugin.loader import RetainedLoader

    register_quantization_config(QUANTIZATION)(EXL3Config)
    register_quantization_config(QUANTIZATION_INT8)(EXL3Int8Config)
    register_model_loader(LOAD_FORMAT)(RetainedLoader)
    register_model_loader(DUMMY_FORMAT)(DummyLoader)
    review_launches()
