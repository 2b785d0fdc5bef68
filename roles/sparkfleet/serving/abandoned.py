"""What rollbacks have left behind, so that no deploy returns to it without being told to."""

from collections.abc import Mapping, Sequence

from sparkfleet.cluster.described import Described
from sparkfleet_runtime.node.serving.decide import has_trait
from sparkfleet_runtime.node.state import Launch, Trait

RETRY = "--data sparkfleet_release_retry=true"


def trait(left: Launch, taken: Launch) -> Trait:
    """What set the launch that was left apart: its release, or else its model, or else its settings."""
    old: Mapping[str, object] = left
    new: Mapping[str, object] = taken
    for name in ("release", "artifact"):
        if old[name] != new[name]:
            return {name: old[name]}
    return {name: old.get(name) for name in sorted({*old, *new}) if old.get(name) != new.get(name)}


def find(traits: Sequence[Trait], launch: Launch) -> Trait | None:
    return next((found for found in traits if has_trait(launch, found)), None)


def describe(found: Trait, bearer: Described) -> str:
    """Names settings and not their values, which may be secrets. `bearer` is a launch with that trait."""
    # The id says that it is this very build, and that the same version with a mended patch may start.
    if "release" in found:
        return f"{bearer.engine} (release {found['release']})"
    if "artifact" in found:
        return f"{bearer.model} (artifact {found['artifact']})"
    return f"the launch with other {', '.join(found)}"
