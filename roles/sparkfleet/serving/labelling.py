"""The label of the launch that the lab describes."""

from sparkfleet.artifacts.choice import Choice
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.patched import Patched
from sparkfleet.release.plan import Run
from sparkfleet.site import secrets
from sparkfleet_runtime.node.state import Label


def label_of(run: Run, cluster: Cluster) -> Label:
    patched, chosen = run.find(Patched, cluster), run.find(Choice, cluster)
    patches = patched.patches if patched else ()
    label = Label(
        sources={name: source.pin for name, source in cluster.stack.sources.items()},
        patches={patch.name: patch.digest for patch in patches if patch.verdict == "applies"},
    )
    if chosen and chosen.model:
        label["model"] = secrets.masked(chosen.model.short_name)
        label["model_source"] = secrets.masked(chosen.model.name)
    if chosen and chosen.drafter:
        label["drafter"] = secrets.masked(chosen.drafter.name)
    return label
