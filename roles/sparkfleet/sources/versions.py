"""What sets a release apart from the one that serves, beside its patches."""

from collections.abc import Iterator, Mapping

from sparkfleet.builds.recipe import Recipe
from sparkfleet.builds.runtime_wheel import runtime
from sparkfleet.site.lock import Pin, parse_lock
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.node.builds.release_record import ReleaseRecord
from sparkfleet_runtime.node.builds.releases import Ingredients
from sparkfleet_runtime.wording import some

_MOST_PACKAGES = 8
_SHORTEST_HASH = 40


def moves(record: ReleaseRecord, then: Ingredients, recipe: Recipe) -> Iterator[str]:
    """Yields lines such as "vllm 0.34.0 -> 0.35.0"."""
    stack = recipe.stack
    if record["python"] != stack.python:
        yield f"Python {record['python']} -> {stack.python}"
    before = {name: _short(pin) for name, pin in record["sources"].items()}
    after = {name: _short(source.pin) for name, source in stack.sources.items()}
    yield from _differences(before, after)
    # A source that has moved has its line already.
    told = {stack.distribution(name) for name in after if before.get(name) != after[name]}
    yield from _packages(then["lock"], recipe.pins, told | (before.keys() - after.keys()))
    yield from _runtime(then)


def _differences(before: Mapping[str, str], after: Mapping[str, str]) -> Iterator[str]:
    for name in {**after, **before}:
        if name not in before:
            yield f"add {name} {after[name]}"
        elif name not in after:
            yield f"remove {name} {before[name]}"
        elif before[name] != after[name]:
            yield f"{name} {before[name]} -> {after[name]}"


def _packages(lock: str, pins: Mapping[str, Pin], told: set[str]) -> Iterator[str]:
    try:
        old = parse_lock(lock)
    except InputError:
        yield "the locked packages may differ: the lock of the release that serves is damaged"
        return
    before = {name: pin.version for name, pin in old.items() if name not in told}
    after = {name: pin.version for name, pin in pins.items() if name not in told}
    if moved := list(_differences(before, after)):
        yield f"locked packages: {some(moved, _MOST_PACKAGES)}"
    same = [name for name in after if before.get(name) == after[name]]
    if rehashed := [name for name in same if old[name].hashes != pins[name].hashes]:
        yield f"the lock has other files for the same version of {some(rehashed)}"


def _runtime(then: Ingredients) -> Iterator[str]:
    version = runtime().stem.rpartition("-")[2]
    if not then["runtime_version"]:
        return
    if then["runtime_version"] != version:
        yield f"sparkfleet's plugin and kernels {then['runtime_version']} -> {version}"
        return
    before, after = then["runtime_hashes"], runtime().hashes
    paths = [path for path in sorted({*before, *after}) if ".dist-info/" not in path]
    if changed := [path.partition("/")[2] for path in paths if before.get(path) != after.get(path)]:
        yield f"sparkfleet's plugin and kernels have changed, in {some(changed, most=3)}"


def _short(pin: str) -> str:
    """A fork has no version but its commit, or its archive's hash."""
    return pin[:12] if len(pin) >= _SHORTEST_HASH else pin
