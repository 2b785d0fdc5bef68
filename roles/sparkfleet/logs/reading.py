"""Asks many nodes, of which any may fail."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from sparkfleet.logs import output
from sparkfleet.logs.source import Source
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.errors import SparkfleetError

Result = TypeVar("Result")


def from_all(sources: Sequence[Source], read: Callable[[Source], Result]) -> dict[Source, Result]:
    """A node that fails is named and left out, unless all do."""
    results: dict[Source, Result] = {}

    def attempt(source: Source) -> None:
        try:
            results[source] = read(source)
        except SparkfleetError as error:
            output.warn(f"{cause_of(error)}. Its lines are missing.")

    each(sources, attempt)
    if not results:
        raise SparkfleetError("No host's logs could be read, for the reasons above.")
    return {source: results[source] for source in sources if source in results}


def cause_of(error: SparkfleetError | str) -> str:
    """Without the remedy for a lost connection, which is meant for a deploy."""
    return str(error).partition(". Deploy again")[0].rstrip(".")
