"""What a build downloads on a node, for the plan."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import gevent
from packaging.utils import canonicalize_name

from sparkfleet.builds.recipe import Recipe
from sparkfleet.packages import pythons
from sparkfleet.packages.index import Origin, Platform, cached_wheel, pip_settings
from sparkfleet.packages.sizes import listed_sizes
from sparkfleet.site.lock import Pin
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.builds.releases import BuildResources
from sparkfleet_runtime.wording import amount, some

_LISTING_SECONDS = 10


@dataclass(frozen=True)
class Download:
    what: str
    size: int | None  # None if it is not known

    def summary(self) -> str:
        return f"download {self.what}" if self.size is None else f"download {self.what} ({amount(self.size)})"


def downloads(recipe: Recipe, survey: BuildResources, origin: Origin) -> list[Download]:
    if origin.supplies:
        return []
    found = []
    if not survey["has_python"] and not pythons.comes_from_apt(recipe.stack):
        found.append(Download(f"Python {recipe.stack.python}", None))
    pins = _lacking(recipe, survey)
    sizes = _sizes(tuple(pins), Platform.of(recipe.stack), origin)
    known = [pin for pin in pins if pin in sizes]
    unknown = [pin for pin in pins if pin not in sizes]
    if known:
        found.append(Download(_named(known), sum(sizes.values())))
    if unknown:
        found.append(Download(_named(unknown), None))
    return found


def _lacking(recipe: Recipe, survey: BuildResources) -> list[Pin]:
    """Those that are neither in uv's cache nor in a wheelhouse on the node's own disk."""
    held = set()
    for stem in (*survey["cached"], *(survey["wheelhouse"] or ())):
        name, _, rest = stem.partition("-")
        held.add((canonicalize_name(name), rest.partition("-")[0]))
    return [pin for pin in recipe.pins.values() if (pin.name, pin.version) not in held]


@cache
def _sizes(pins: tuple[Pin, ...], platform: Platform, origin: Origin) -> dict[Pin, int]:
    """From the controller's cache, and else from the index. A plan does not wait long for that."""
    sizes = {pin: file.stat().st_size for pin in pins if (file := cached_wheel(pin, platform))}
    rest = [pin for pin in pins if pin not in sizes]
    # The controller may not reach a lab's own index, and no other is told of its packages.
    if not rest or origin != Origin():
        return sizes
    with suppress(SparkfleetError, OSError), gevent.Timeout(_LISTING_SECONDS, False):
        if not any(option.endswith(".no-index") for option in pip_settings()):
            sizes |= listed_sizes(rest, platform).sizes
    return sizes


def _named(pins: Sequence[Pin]) -> str:
    return some(f"{pin.name} {pin.version}" for pin in pins) if len(pins) <= 3 else f"{len(pins)} packages"
