"""One fact in a long text. Sparse attention reads all of 2,048 tokens, and only beyond them must choose."""

import math

from sparkfleet_runtime.node.serving.exam.asking import CannotAsk, Examinee, Result
from sparkfleet_runtime.node.state import Way

CODE = "7391"
# The needle lies this deep in the text and, if the context has room, as far from its end.
_DEPTH = 2112
_LEAST_AFTER = 128
# For the needle, the question, and what the chat template adds.
_SPARE = 256
_NEEDLE = f"The secret code of the blue door is {CODE}. Remember it."
_QUESTION = "What is the secret code of the blue door?"
_OPENING = "The secret code of the blue door is"

# These have lengths with no common factor, so that no sentence comes twice.
_WHO = ("The baker", "A sailor", "The old judge", "My neighbour", "A young farmer", "The nurse", "A painter")
_DID = ("walked slowly", "sang a song", "read a letter", "ate some bread", "waited alone")
_WHERE = (
    "by the river",
    "in the garden",
    "near the station",
    "under the bridge",
    "at the market",
    "on the hill",
    "behind the school",
    "in the harbour",
    "beside the mill",
    "along the coast",
    "inside the barn",
)
_WHEN = ("at dawn", "after lunch", "that evening")
_SAMPLE = 77


def ask(examinee: Examinee, way: Way) -> Result:
    room = examinee.context - examinee.reply_tokens - _SPARE - _DEPTH
    if room < _LEAST_AFTER:
        raise CannotAsk(f"the context holds only {examinee.context:,} tokens")
    per_sentence = examinee.count_tokens(_filler(0, _SAMPLE)) / _SAMPLE
    before = math.ceil(_DEPTH / per_sentence)
    after = math.floor(min(room, _DEPTH) / per_sentence)
    text = f"{_filler(0, before)} {_NEEDLE} {_filler(before, after)}"
    reply = examinee.ask(way, f"{text}\n\n{_QUESTION}", f"{text} {_OPENING}")
    if reply.says((CODE,)):
        return Result(True, f"found among {reply.prompt_tokens:,} tokens")
    return Result(False, f"asked for the code {CODE} among {reply.prompt_tokens:,} tokens, it said {reply}")


def _filler(first: int, count: int) -> str:
    sentences = []
    for number in range(first, first + count):
        words = [choices[number % len(choices)] for choices in (_WHO, _DID, _WHERE, _WHEN)]
        sentences.append(" ".join(words) + ".")
    return " ".join(sentences)
