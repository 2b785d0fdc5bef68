from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from sparkfleet.site.settings.fields import Count, Number, Section

_Streams = Annotated[Count, Field(ge=1, le=256)]


def _listed(value: object) -> object:
    """`--data` gives one number as a number, and several as text."""
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return [value] if isinstance(value, int | float) else value


def _in_order(streams: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(set(streams)))


class BenchSettings(Section):
    """The benchmark"""

    bench_streams: Annotated[tuple[_Streams, ...], BeforeValidator(_listed), AfterValidator(_in_order)] = ()
    """How many requests [`bench.py`](bench.md) keeps under way, in one round each, as in `1,4,16`. By
    default 1 and 8, or as many as `--max-num-seqs` allows."""

    bench_prompt_tokens: Annotated[Count, Field(ge=1)] | None = None
    """The length of each prompt. By default 1,024, on a CPU 256, and at most half of the context."""

    bench_answer_tokens: Annotated[Count, Field(ge=8)] | None = None
    """The length of each answer. By default 256, on a CPU 32, and at most a quarter of the context."""

    bench_bandwidth: Annotated[Number, Field(le=100_000)] | None = None
    """A node's memory bandwidth in GB/s, for the ceiling. By default 273 on a GB10, and else unknown."""
