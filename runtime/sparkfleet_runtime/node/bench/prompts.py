"""Prompts of an exact length that ask for prose and for code.

A drafter guesses a model's real text much better than its answer to random tokens. So each prompt is a diary,
which gives it its length, and then a request for more than the answer has room for.
"""

import json
import random
from itertools import product

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.serving.client import Server

# Results of other prompts cannot be compared, so any change of the texts here must raise this.
VERSION = 1

_TOKENIZE_SECONDS = 120
_FORMS = ("a long essay", "a long story", "a full lecture", "a long news report")
_SUBJECTS = (
    "how harbours grew into cities",
    "a winter in a mountain village",
    "why bridges fail",
    "the life of honey bees",
    "the first printed books",
    "how a city gets its water",
    "an expedition across a desert",
    "what makes prices rise",
)
_LANGUAGES = ("Python", "Rust", "TypeScript", "C")
_PROGRAMS = (
    "a parser for JSON",
    "a cache that evicts old entries",
    "a solver for sudoku",
    "a scheduler for recurring jobs",
    "a B-tree",
    "a ledger of bank accounts",
    "a search for shortest routes",
    "a tool that compares two files",
)
_DIARY = (
    ("Before dawn", "At noon", "After the rain", "Late in the day", "During the night", "Despite the wind"),
    ("the cook", "our guide", "a neighbour", "the surveyor", "the youngest of us", "the doctor", "a trader"),
    ("inspected", "sketched", "asked about", "walked past", "repaired", "measured", "complained about"),
    ("the old mill", "a broken fence", "the north gate", "the ferry", "an empty barn", "the signal tower"),
    (
        "and said little",
        "while we waited",
        "for the second time",
        "as agreed",
        "and then slept",
        "in a hurry",
    ),
)


def build(server: Server, count: int, tokens: int, chat: bool) -> list[list[int]]:
    """The same prompts in every run. The engine tokenizes them, with the chat template that it serves."""
    tasks = _tasks()
    return [_prompt(server, tasks[number % len(tasks)], number, tokens, chat) for number in range(count)]


def _tasks() -> list[str]:
    """Prose and code take turns, and neighbours have different subjects."""
    prose = [f"Write {form} about {subject}." for form, subject in product(_FORMS, _SUBJECTS)]
    code = [
        f"Write {program} in {language}, with tests." for language, program in product(_LANGUAGES, _PROGRAMS)
    ]
    return [task for pair in zip(prose, code, strict=True) for task in pair]


def _prompt(server: Server, task: str, seed: int, tokens: int, chat: bool) -> list[int]:
    bare = _tokenize(server, f"\n\n{task}", chat)
    if len(bare) > tokens:
        raise SparkfleetError(
            f"prompts of {tokens} tokens are too short, since a request alone takes {len(bare)} with this "
            "model. Raise sparkfleet_bench_prompt_tokens."
        )
    sentences = 1
    while len(whole := _tokenize(server, f"{_diary(seed, sentences)}\n\n{task}", chat)) < tokens:
        if len(whole) <= len(bare):
            raise SparkfleetError("the chat template leaves the user's message out, so nothing can be asked.")
        sentences = sentences * (tokens - len(bare)) // (len(whole) - len(bare)) + 1
    # The cut falls in the diary, so the task and both ends of the chat template stay whole.
    ending = _shared_ending(bare, whole)
    return whole[: tokens - len(ending)] + ending


def _diary(seed: int, sentences: int) -> str:
    chance = random.Random(seed)
    lines = []
    for day in range(sentences):
        # Of the generator's methods, only this one gives the same numbers in every version of Python.
        words = [choices[int(chance.random() * len(choices))] for choices in _DIARY]
        lines.append(f"Day {seed + day + 1}: {' '.join(words)}.")
    return " ".join(lines)


def _shared_ending(bare: list[int], whole: list[int]) -> list[int]:
    start = len(bare)
    while start > 0 and bare[start - 1] == whole[start - 1 - len(bare)]:
        start -= 1
    return bare[start:]


def _tokenize(server: Server, text: str, chat: bool) -> list[int]:
    body: dict[str, object] = {"model": server.model}
    if chat:
        body["messages"] = [{"role": "user", "content": text}]
    else:
        body["prompt"] = f"{text}\n\n"
    with server.request("/tokenize", _TOKENIZE_SECONDS, body) as response:
        tokens: list[int] = json.load(response)["tokens"]
    return tokens
