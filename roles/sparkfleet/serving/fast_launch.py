"""Which speed-ups go into the launch, and what the plan and the status say of them."""

from collections.abc import Iterator
from dataclasses import dataclass

from sparkfleet.cluster import speedups
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.described import Described
from sparkfleet.cluster.launch import model_of
from sparkfleet.cluster.speedups import DRAFTING, EIGHT_BITS, OFF, Failures, Wish
from sparkfleet.release.plan import Note, Run
from sparkfleet.serving.labelling import label_of
from sparkfleet.site.engine_flags import last_value
from sparkfleet_runtime.node.builds.stamps import ENGINE
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.state import Label, Launch, Selection

_QUANTISED = (
    "The attention, dense and shared-expert projections, the head and the drafter are quantised while "
    "loading, to int8 in groups of 64. Routers, norms, embeddings and mHC stay as stored."
)
_CHUNK = "--max-num-batched-tokens"
_BY_NAME = {DRAFTING: "sparkfleet_drafter: mtp", EIGHT_BITS: "sparkfleet_dense_bits: 8"}


@dataclass(frozen=True)
class Choice:
    launch: Launch
    selection: Selection
    label: Label
    wish: Wish
    left_out: dict[str, str]  # why, by name

    @property
    def described(self) -> Described:
        return Described(self.launch, self.selection, self.label)

    def absences(self) -> list[str]:
        """What the launch lacks, and why."""
        lines = [f"The launch is without {name}: {why}" for name, why in self.left_out.items()]
        return [*self.wish.remarks, *lines]


def choose(
    run: Run,
    cluster: Cluster,
    plain: Launch,
    drafter: str | None,
    failures: Failures,
    deployed: Launch | None,
) -> Choice:
    """`drafter` is the artifact of another model that drafts, and `deployed` the last proved launch."""
    wish = speedups.wanted(run, cluster, plain["args"])
    skipped = any(ENGINE in member.skip_checks for member in cluster.members.values())
    left_out = {}
    for name in wish.names:
        if skipped and name in wish.by_name:
            continue
        if failures is None and not _has_served(name, deployed, plain, drafter):
            left_out[name] = _why_untried(name, skipped)
        elif failures and name in failures:
            retry = "To try again, deploy with --data sparkfleet_speedups_retry=true."
            left_out[name] = f"it failed the check {ENGINE} on {failures[name]}. {retry}"
    names = [name for name in wish.names if name not in left_out]
    launch = plain.copy()
    if names:
        launch["speedups"] = names
    folder = None
    if drafter and DRAFTING in names:
        launch["drafter"] = drafter
        folder = Layout(cluster.settings.root).artifact(drafter)
    launch["args"] = speedups.arguments(plain["args"], names, folder)
    selection = Selection()
    if cluster.profile:
        selection["profile"] = cluster.profile.name
    if drafter and "drafter" not in launch:
        selection["idle_drafter"] = drafter
    return Choice(launch, selection, label_of(run, cluster), wish, left_out)


def describe(cluster: Cluster, choice: Choice, deployed: Launch | None, due: bool) -> Iterator[Note]:
    """A speed-up is explained when the launch gains it."""
    names = choice.launch.get("speedups", [])
    before = deployed.get("speedups", []) if deployed else []
    if EIGHT_BITS in names:
        yield Note(f"{_QUANTISED} To turn that off, set {OFF[EIGHT_BITS]}.", routine=EIGHT_BITS in before)
    if DRAFTING in names:
        drafter = cluster.settings.drafter_source or "The model's own MTP layer"
        text = f"{drafter} drafts tokens, fewer in a larger batch. To turn that off, set {OFF[DRAFTING]}."
        yield Note(text, routine=DRAFTING in before)
    if names and due:
        yield Note(f"The check {ENGINE} tries {' and '.join(names)} first. What fails there is left out.")
    yield from map(Note, choice.absences())


def held_chunk(run: Run, cluster: Cluster) -> Iterator[str]:
    """A project's copy of an older stack sets the prefill chunk, and so hides the model's default."""
    default = last_value(model_of(run, cluster).defaults, _CHUNK)
    held = last_value(cluster.stack.engine.args, _CHUNK)
    if default and held not in (None, default) and not last_value(cluster.settings.engine_args, _CHUNK):
        yield (
            f"The stack holds the prefill chunk at {held} tokens. To have this model's default of {default}, "
            f"take {_CHUNK} out of {cluster.stack.engine_files}."
        )


def remedy(launch: Launch, deployed: Launch | None) -> str:
    """For a launch that failed its proof: the check cannot see what only the real weights would show."""
    before = deployed.get("speedups", []) if deployed else []
    added = [name for name in launch.get("speedups", []) if name not in before]
    if not added:
        return ""
    settings = " and ".join(OFF[name] for name in added)
    return f"\nThe launch that failed adds {' and '.join(added)}. To try it without, set {settings}."


def _has_served(name: str, deployed: Launch | None, plain: Launch, drafter: str | None) -> bool:
    """On this release and these weights. A check that cannot run is no reason to take it away then."""
    if not deployed or name not in deployed.get("speedups", []):
        return False
    if name == DRAFTING and deployed.get("drafter") != drafter:
        return False
    return (deployed["release"], deployed["artifact"]) == (plain["release"], plain["artifact"])


def _why_untried(name: str, skipped: bool) -> str:
    if skipped:
        return f"the check {ENGINE} is skipped. To have it untried, set {_BY_NAME[name]}."
    return f"the check {ENGINE} has not tried it yet. Deploy to the whole cluster."
