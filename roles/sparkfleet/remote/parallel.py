"""Doing one thing for many nodes at once."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import gevent

from sparkfleet_runtime.errors import SparkfleetError

Given = TypeVar("Given")
Result = TypeVar("Result")


def each(items: Iterable[Given], function: Callable[[Given], Result]) -> list[Result]:
    """In parallel. Fails only once all have ended, and with every failure."""
    jobs = [gevent.spawn(_outcome, function, item) for item in items]
    outcomes = [job.get() for job in jobs]
    errors = [error for _, error in outcomes if error]
    for error in errors:
        if len(errors) == 1 or not isinstance(error, SparkfleetError):
            raise error
    if errors:
        raise SparkfleetError("\n".join(dict.fromkeys(map(str, errors))))
    return [result for result, _ in outcomes]


def blocking(function: Callable[[], Result]) -> Result:
    """In a real thread, so that the connections stay served. Subprocesses cannot start there."""
    result, error = gevent.get_hub().threadpool.apply(_outcome, (function,))
    if error:
        raise error
    value: Result = result
    return value


def _outcome(function: Callable[..., Any], *args: object) -> tuple[Any, Exception | None]:
    """gevent prints a traceback for whatever escapes a greenlet or a thread."""
    try:
        return function(*args), None
    except Exception as error:
        return None, error
