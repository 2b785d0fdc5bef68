"""The synthetic model is one that transformers knows."""

import pytest

from sparkfleet_runtime.artifact import open_artifact

pytestmark = pytest.mark.slow


def test_transformers_misses_only_the_routed_experts(sound):
    from safetensors.torch import load_file
    from transformers import AutoConfig, Glm5NextForConditionalGeneration

    config, weights = AutoConfig.from_pretrained(sound("hybrid")), {}
    del config.quantization_config
    for shard in open_artifact(sound("hybrid")).retained_shards():
        weights |= load_file(shard)
    _, loading = Glm5NextForConditionalGeneration.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    assert {name.split(".")[-2] for name in loading["missing_keys"]} == {"experts"}
    assert not loading["unexpected_keys"] and not loading["mismatched_keys"]


def test_the_tokenizer_keeps_any_text_of_a_chat(sound):
    from transformers import AutoTokenizer

    tokenizer, text = AutoTokenizer.from_pretrained(sound("hybrid")), "Grüße, 世界\n\t!"
    ids = tokenizer.apply_chat_template([{"role": "user", "content": text}])["input_ids"]
    assert len(ids) == len(text.encode())
    assert tokenizer.decode(ids) == text
