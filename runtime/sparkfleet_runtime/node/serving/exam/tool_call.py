"""A question that calls for a tool. The model chooses freely, since a forced call would hide nonsense."""

import json

from sparkfleet_runtime.node.serving.exam.asking import CannotAsk, Examinee, Result
from sparkfleet_runtime.node.state import Way

_NAME = "get_weather"
_CITY = "Oslo"
_QUESTION = f"What is the weather in {_CITY} right now? Use the tool."
_TOOL = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": "Returns the current weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "The name of the city."}},
            "required": ["city"],
        },
    },
}
# Chat templates explain tools at some length.
_PROMPT_TOKENS = 512


def ask(examinee: Examinee, way: Way) -> Result:
    if examinee.context - examinee.reply_tokens < _PROMPT_TOKENS:
        raise CannotAsk(f"the context holds only {examinee.context:,} tokens")
    reply = examinee.chat(_QUESTION, tools=[_TOOL], tool_choice="auto")
    if not reply.calls:
        return Result(False, f"{_QUESTION!r} got {reply}, in which vLLM's parser found no call")
    name, arguments = reply.calls[0]
    if name == _NAME and _CITY.lower() in _city_in(arguments).lower():
        return Result(True, f"{_NAME} for {_CITY}")
    return Result(False, f"{_QUESTION!r} got a call of {name!r:.40} with {arguments!r:.80}")


def _city_in(arguments: str) -> str:
    try:
        return str(json.loads(arguments)["city"])
    except (ValueError, LookupError, TypeError):
        return ""
