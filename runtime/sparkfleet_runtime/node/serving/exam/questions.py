"""Short questions that the smallest chat models answer. No question holds its own answer."""

from typing import NamedTuple

from sparkfleet_runtime.node.serving.exam.asking import Examinee, Result
from sparkfleet_runtime.node.state import Way


class Question(NamedTuple):
    text: str
    opening: str
    answers: tuple[str, ...]


QUESTIONS = (
    Question("What is the capital of France?", "The Eiffel Tower stands in the city of", ("paris",)),
    Question("What is the capital of Japan?", "Italy: Rome\nSpain: Madrid\nJapan:", ("tokyo",)),
    Question("How many days are in a week?", "three, four, five, six,", ("7", "seven")),
    Question("What is the opposite of hot?", "big and small, up and down, hot and", ("cold",)),
    Question("Which is the largest ocean?", "The Atlantic Ocean, the Indian Ocean and the", ("pacific",)),
)
# A sound model may miss one or two by its phrasing. Nonsense gets none.
_ENOUGH = 3


def ask(examinee: Examinee, way: Way) -> Result:
    mistakes = []
    for question in QUESTIONS:
        reply = examinee.ask(way, question.text, question.opening)
        if not reply.says(question.answers):
            asked = question.text if way == "chat" else question.opening
            mistakes.append(f"{asked!r} got {reply}")
    right = len(QUESTIONS) - len(mistakes)
    score = f"{right} of {len(QUESTIONS)} right"
    if right >= _ENOUGH:
        return Result(True, score)
    return Result(False, f"{score}, and {mistakes[0]}")
