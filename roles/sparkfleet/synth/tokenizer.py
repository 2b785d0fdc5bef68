"""A tokenizer with one token for each byte, and a chat template that joins the messages."""

from typing import Any

_SPECIAL = (
    "<eos>",
    "<pad>",
    "<|image|>",
    "<|video|>",
    "<|begin_of_image|>",
    "<|end_of_image|>",
    "<|begin_of_video|>",
    "<|end_of_video|>",
)
SPECIAL_IDS = {token: 256 + place for place, token in enumerate(_SPECIAL)}

# ByteLevel's alphabet: visible Latin-1 stands for itself, and the 68 other bytes follow from U+0100.
_ALPHABET = [chr(code) for code in (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100 + 68))]
READABLE_IDS = [token for token, text in enumerate(_ALPHABET) if text.isascii() or text == chr(0x120)]

CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


def tokenizer_files() -> dict[str, dict[str, Any]]:
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [
                {"id": token, "content": text, "special": True, **plain}
                for text, token in SPECIAL_IDS.items()
            ],
            "normalizer": None,
            "pre_tokenizer": byte_level,
            "post_processor": None,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": {text: n for n, text in enumerate(_ALPHABET)}, "merges": []},
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<eos>",
            "pad_token": "<pad>",
        },
        "generation_config.json": {
            "eos_token_id": SPECIAL_IDS["<eos>"],
            "pad_token_id": SPECIAL_IDS["<pad>"],
        },
    }
