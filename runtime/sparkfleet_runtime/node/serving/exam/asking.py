"""Putting a question to the engine, in a chat or as a text to continue."""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from sparkfleet_runtime.node.serving.client import Server
from sparkfleet_runtime.node.state import Chat, Way

TEXT_TOKENS = 8
_SHOWN = 80


class Result(NamedTuple):
    passed: bool
    detail: str


class CannotAsk(Exception):
    """The launch has no room for this question, which is no fault of the model."""


class Reply(NamedTuple):
    text: str
    prompt_tokens: int
    calls: list[tuple[str, str]]  # the name of each tool, and its arguments as JSON

    def says(self, answers: tuple[str, ...]) -> bool:
        """Whether the text has one of them as a word."""
        words = re.findall(r"[a-z]+|[0-9]+", self.text.lower())
        return any(answer in words for answer in answers)

    def __str__(self) -> str:
        text = self.text.strip()
        return repr(text if len(text) <= _SHOWN else f"{text[:_SHOWN]}...")


@dataclass(frozen=True)
class Examinee:
    server: Server
    chat_fields: Chat
    context: int
    timeout: float

    @property
    def reply_tokens(self) -> int:
        """The engine refuses a request whose longest reply would not fit."""
        return min(self.chat_fields["max_tokens"], self.context // 2)

    def ask(self, way: Way, question: str, opening: str) -> Reply:
        """`opening` is a text that goes on with the answer."""
        return self.chat(question) if way == "chat" else self.complete(opening)

    def chat(self, question: str, **fields: object) -> Reply:
        body: dict[str, object] = {"model": self.server.model, "temperature": 0, **self.chat_fields, **fields}
        body["messages"] = [{"role": "user", "content": question}]
        body["max_tokens"] = self.reply_tokens
        with self.server.request("/v1/chat/completions", self.timeout, body) as response:
            reply = json.load(response)
            choice = reply["choices"][0]
            calls = [call["function"] for call in choice["message"].get("tool_calls") or []]
            return Reply(
                text=_text_of(choice),
                prompt_tokens=reply["usage"]["prompt_tokens"],
                calls=[(call["name"], call["arguments"]) for call in calls],
            )

    def complete(self, opening: str) -> Reply:
        body = {"model": self.server.model, "temperature": 0, "prompt": opening, "max_tokens": TEXT_TOKENS}
        with self.server.request("/v1/completions", self.timeout, body) as response:
            reply = json.load(response)
            return Reply(reply["choices"][0]["text"], reply["usage"]["prompt_tokens"], calls=[])

    def count_tokens(self, text: str) -> int:
        body = {"model": self.server.model, "prompt": text}
        with self.server.request("/tokenize", self.timeout, body) as response:
            return int(json.load(response)["count"])


def _text_of(choice: dict[str, Any]) -> str:
    """A model that is still reasoning at our limit is judged by that. Otherwise only its answer counts."""
    message = choice["message"]
    if choice["finish_reason"] == "length" and not message.get("content"):
        return str(message.get("reasoning") or message.get("reasoning_content") or "")
    return str(message.get("content") or "")
