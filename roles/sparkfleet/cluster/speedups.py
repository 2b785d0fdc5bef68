"""Drafting and 8 bits: which of them a cluster is to have, and what they add to a launch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.launch import sizing_of
from sparkfleet.cluster.sizing import Sizing
from sparkfleet.cluster.values import KnownDrafter, Value, Values
from sparkfleet.site import engine_flags
from sparkfleet_runtime.plugin.launch import drafting_arguments, in_eight_bits

DRAFTING, EIGHT_BITS = "drafting", "8 bits"
OFF = {DRAFTING: "sparkfleet_drafter: none", EIGHT_BITS: "sparkfleet_dense_bits: 16"}
DRAFTING_FLAGS = ("--speculative-config", "--spec-method", "--spec-model", "--spec-tokens")

# Why each speed-up failed the check. It is empty if all passed, and None if they have not been tried.
Failures = Mapping[str, str] | None


@dataclass
class Wish:
    """What the settings ask for, and the model allows."""

    names: list[str] = field(default_factory=list)
    by_name: list[str] = field(default_factory=list)  # those of them that do not come from `auto`
    remarks: list[str] = field(default_factory=list)  # on what one would expect, and will not get
    refusals: list[str] = field(default_factory=list)

    def add(self, name: str, setting: object) -> None:
        self.names.append(name)
        if setting != "auto":
            self.by_name.append(name)


@dataclass(frozen=True)
class Verdict(Value):
    """What the check `engine` made of the wish."""

    failures: Failures
    due: bool  # whether this deploy will run the check, and so may find otherwise
    settle: Callable[[], Failures]  # for use once the earlier roles' changes are made


def wanted(run: Values, cluster: Cluster, args: Sequence[str]) -> Wish:
    """`args` are those of the launch without speed-ups."""
    wish, sizing = Wish(), sizing_of(run, cluster)
    model = sizing.model
    drafter, bits = cluster.settings.drafter, cluster.settings.dense_bits
    by_default = model.exl3 and cluster.stack.device == "cuda"
    if cluster.settings.drafter_source and not run.find(KnownDrafter, cluster):
        wish.remarks.append(f"The launch is without {DRAFTING}: sparkfleet_drafter names no usable model.")
    elif drafter != "none" and (drafter != "auto" or by_default):
        _add_drafting(wish, drafter, sizing, args)
    if bits == 8 and not model.exl3:
        wish.refusals.append(
            "sparkfleet_dense_bits: 8 is for a model with EXL3 experts, and this one has none. "
            "Take the setting out, or serve a checkpoint that is stored in 8 bits."
        )
    elif bits == 8 or (bits == "auto" and by_default):
        wish.add(EIGHT_BITS, bits)
    return wish


def arguments(args: Sequence[str], names: Collection[str], drafter: Path | None = None) -> list[str]:
    """`args` with the speed-ups. Without the folder of another drafter, the MTP layer drafts."""
    words = tuple(args)
    if EIGHT_BITS in names:
        words = in_eight_bits(words)
    if DRAFTING in names:
        words += drafting_arguments(str(drafter) if drafter else None)
    return list(words)


def _add_drafting(wish: Wish, drafter: str, sizing: Sizing, args: Sequence[str]) -> None:
    model = sizing.model
    own = [flag.name for flag in engine_flags.parse(args) if flag.name in DRAFTING_FLAGS]
    if own and drafter == "auto":
        wish.remarks.append(f"Drafting is as your own {own[0]} says.")
    elif own:
        wish.refusals.append(
            f"sparkfleet_drafter and {own[0]} both say what drafts. "
            "Take out the setting, or else the flag from sparkfleet_engine_args or the stack."
        )
    elif not model.exl3:
        wish.refusals.append(
            "sparkfleet_drafter is for a model with EXL3 experts, and this one has none. "
            "Take the setting out, and put vLLM's --speculative-config in sparkfleet_engine_args."
        )
    elif drafter in ("auto", "mtp") and not model.mtp_experts:
        wish.remarks.append(f"The model is served without drafting: {model.mtp_absence}.")
    elif drafter == "auto" and not sizing.has_room_for_mtp:
        wish.remarks.append(
            "The model is served without drafting: its MTP layer would leave no room for a cache."
        )
    else:
        wish.add(DRAFTING, drafter)
