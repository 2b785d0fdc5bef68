"""What a removal leaves on a host, and how its owner can take that away too."""

from collections.abc import Iterator

from sparkfleet.remote.node import Node
from sparkfleet_runtime.node.removal.survey import RemovalSurvey
from sparkfleet_runtime.wording import amount, some


def lines(node: Node, found: RemovalSurvey, has_changes: bool) -> Iterator[str]:
    """Where nothing is left to do, only the models are worth a line."""
    for root in found["roots"]:
        if root["models"] and not node.settings.remove_models:
            yield (
                f"{amount(root['model_bytes'])} of models stay, in {some(root['models'], 3)}. "
                "To delete them, add --data sparkfleet_remove_models=true"
            )
    if not has_changes:
        return

    theirs = [path for root in found["roots"] for path in root["strangers"]]
    theirs += found["services"]["drop_ins"]
    if theirs:
        yield f"these stay, since they are yours or hold a mount: {some(theirs)}"
    if packages := found["configuration"]["packages"]:
        yield (
            "the packages that sparkfleet installed stay, since the GPU or other software may need them. "
            f"To remove them: sudo apt-get autoremove {' '.join(packages)}"
        )
    if aside := found["ports"]["aside"]:
        yield f"{some(aside)} stays set aside, since you have written another netplan file since"
    if kept := found["ports"]["kept"]:
        yield f"what was set with `ip` on {', '.join(kept)} stays in effect, but only until the next boot"
    if not found["is_whole"]:
        yield from _without_a_record(found)


def _without_a_record(found: RemovalSurvey) -> Iterator[str]:
    yield (
        "an earlier sparkfleet set this host up, and kept no record. The packages that it installed stay; "
        "/var/log/apt/history.log names them"
    )
    if holds := found["configuration"]["doubtful_holds"]:
        yield f"holds that may be yours stay. To release them: sudo apt-mark unhold {' '.join(holds)}"
    if unknown := found["ports"]["unknown"]:
        yield (
            f"nothing tells what was set with `ip` on {', '.join(unknown)}. They get what your netplan files "
            "say, or else no address and MTU 1500"
        )
