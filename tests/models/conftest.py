"""One folder of this machine stands for each node."""

import pytest

from sparkfleet import artifacts, preflight
from sparkfleet.cluster.launch import launch_of, model_of
from sparkfleet.cluster.values import Network, StagedRelease
from sparkfleet_runtime.node import wire
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.system import gpu
from tests.models.planning import SPARK, Sized
from tests.sync.compiled_client import use_compiled_client

ROLES = (artifacts.model, artifacts.sync, preflight.capacity)


@pytest.fixture
def layout(tmp_path):
    return Layout(tmp_path / "node")


@pytest.fixture
def plan(layout, tmp_path, monkeypatch):
    monkeypatch.setattr("sparkfleet.artifacts.origin.cache_dir", lambda name: tmp_path)
    monkeypatch.setattr("sparkfleet.remote.upload.ssh_command", lambda node: [])
    use_compiled_client(monkeypatch)

    def make(model, roles=ROLES, hosts=4, ring=False, memory=SPARK, **settings):
        def answer(node, function, *args):
            if function is gpu.usage:
                return gpu.Usage(total=memory, available=memory, ours=0, others=[])
            sent = wire.decode(wire.encode({"args": args}))["args"]
            return wire.decode(wire.encode({"result": function(layout, *sent)}))["result"]

        made = Sized(answer, hosts, model=model and str(model), **settings)
        addresses = {node.name: node.facts["ssh_address"] for node in made.cluster.nodes}
        made.run.items += [StagedRelease(made.cluster, "release"), Network(made.cluster, addresses, {}, ring)]
        for node in made.cluster.nodes:
            node.facts |= {"memory_total": memory, "disk_free": 1 << 50, "login_home": str(tmp_path)}
        for role in roles:
            made.of(role)
        made.model = model_of(made.run, made.cluster)
        made.launch = launch_of(made.run, made.cluster, "artifact")
        return made

    return make
