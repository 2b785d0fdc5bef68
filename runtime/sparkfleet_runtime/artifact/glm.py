"""The names in a GLM-5.3-Flash checkpoint, which nodes need too. `sparkfleet.models.glm` has its defaults."""

from typing import Any

MODEL_TYPES = ("glm5_next", "glm5_next_text")
ARCHITECTURES = ("Glm5NextForConditionalGeneration", "Glm5NextForCausalLM")
LAYERS = "model.language_model.layers."
EMBEDDING = "model.language_model.embed_tokens.weight"
VISION = "model.visual."


def is_glm(config: dict[str, Any]) -> bool:
    listed = config.get("architectures")
    names = listed if isinstance(listed, list) else [listed]
    return config.get("model_type") in MODEL_TYPES or any(name in ARCHITECTURES for name in names)
