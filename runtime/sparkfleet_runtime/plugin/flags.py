"""The check `flags`: runs this release's `vllm` until it has read its command line, and no further.

It goes through the program's own entry point and parser, so that a fork's or a plugin's flags count too.
The one argument is JSON: the words that every launch has, and each further flag's words.
"""

import io
import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import redirect_stderr
from importlib.metadata import entry_points
from itertools import chain
from typing import NoReturn
from unittest.mock import patch

_LONGEST = 300


def main() -> None:
    base, flags = json.loads(sys.argv[1])
    programs = tuple(entry_points(group="console_scripts", name="vllm"))
    if not programs:
        _answer(["the release has no program vllm"])
    parse_args = ArgumentParser.parse_args
    parsed = False

    def intercept(parser: ArgumentParser, *_: object, **__: object) -> Namespace:
        nonlocal parsed
        with patch.object(ArgumentParser, "parse_args", parse_args):
            if refusals := _refusals(parser, base, flags):
                _answer(refusals)
            options = parser.parse_args([*base, *chain(*flags)])
        if not hasattr(options, "dispatch_function"):
            _answer([])
        # vLLM now holds the flags against each other, and then calls this to serve.
        options.dispatch_function = lambda _: _answer(_unknown_parsers(options))
        parsed = True
        return options

    sys.argv = ["vllm", *base]
    program = programs[0].load()
    try:
        with patch.object(ArgumentParser, "parse_args", intercept):
            program()
    except Exception as error:
        if not parsed:
            raise
        _answer([_one_line(str(error))])


def _refusals(parser: ArgumentParser, base: Sequence[str], flags: Sequence[Sequence[str]]) -> list[str]:
    """argparse stops at the first wrong value, so each flag is then tried alone."""
    together = _refusal(parser, [*base, *chain(*flags)])
    if not together:
        return []
    if without_flags := _refusal(parser, base):
        return [without_flags]
    alone = [_refusal(parser, [*base, *flag]) for flag in flags]
    return [refusal for refusal in alone if refusal] or [together]


def _refusal(parser: ArgumentParser, words: Sequence[str]) -> str | None:
    said = io.StringIO()
    try:
        with redirect_stderr(said):
            parser.parse_args(list(words))
    except SystemExit:
        return _one_line(said.getvalue().split(": error: ", 1)[-1]) or "it exits at once"
    except Exception as error:
        return _one_line(f"{type(error).__name__}: {error}")
    return None


def _unknown_parsers(options: Namespace) -> list[str]:
    """vLLM takes any name for these two, and looks it up only as the server starts."""
    try:
        from vllm.reasoning import ReasoningParserManager
        from vllm.tool_parsers import ToolParserManager

        reasoning = ReasoningParserManager.list_registered()
        tools = ToolParserManager.list_registered()
    except (ImportError, AttributeError):
        return []  # Another vLLM may keep them elsewhere.
    refusals = []
    # A plugin's file adds names later.
    if options.reasoning_parser and not options.reasoning_parser_plugin:
        refusals += _not_among("--reasoning-parser", options.reasoning_parser, reasoning)
    if options.enable_auto_tool_choice and not options.tool_parser_plugin:
        refusals += _not_among("--tool-call-parser", options.tool_call_parser, tools)
    return refusals


def _not_among(flag: str, name: str, known: Sequence[str]) -> list[str]:
    return [] if name in known else [f"{flag}: there is no {name!r:.60}. Choose from {', '.join(known)}"]


def _one_line(text: str) -> str:
    return " ".join(text.split())[:_LONGEST].rstrip(".")


def _answer(refusals: list[str]) -> NoReturn:
    print(json.dumps({"refusals": refusals}), flush=True)
    sys.exit(0)


if __name__ == "__main__":
    main()
