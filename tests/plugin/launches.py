"""Launches of the gb10 stack, made by the code that a deploy uses."""

from pathlib import Path
from types import SimpleNamespace

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.launch import launch_of
from sparkfleet.cluster.values import Network, StagedRelease
from sparkfleet.release.plan import Run
from sparkfleet.site.settings import Settings
from sparkfleet.site.stack import load_stack
from sparkfleet_runtime.node.layout import Layout
from tests.plugin.official import STACKS

LAYOUT = Layout(Path("/nonexistent/sparkfleet"))
ADDRESSES = {f"spark-{number}": f"192.0.2.{number}" for number in range(1, 5)}


def gb10_run(nodes, ring=False, **settings):
    """A deploy that has planned the fabric and the release."""
    members = dict.fromkeys(ADDRESSES, Settings(**settings))
    cluster = Cluster("lab", load_stack(STACKS / "gb10.toml"), members, nodes)
    staged = [StagedRelease(cluster, "release"), Network(cluster, ADDRESSES, {}, ring=ring)]
    return Run([cluster], dry=True, items=staged)


def gb10_launch(**options):
    run = gb10_run([SimpleNamespace(name=name) for name in ADDRESSES], **options)
    return launch_of(run, run.clusters[0], "artifact")
