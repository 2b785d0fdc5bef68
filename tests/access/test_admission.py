"""When a certificate is installed, kept or refused, and what access.py and a rollback need."""

import socketserver
import ssl
import threading
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pytest

from sparkfleet import serving
from sparkfleet.cluster.certificate import certificate_troubles
from sparkfleet.serving import admission, certificate
from sparkfleet.site.settings import Settings
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import disk, state
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving import api, tls
from tests.access.issuing import issue
from tests.simulation import deploy
from tests.simulation.host import LAYOUT
from tests.simulation.world import World

GOOD, NEWER, EXPIRED = issue(), issue(days=(-1, 200)), issue(days=(-90, -1))
LAUNCH = {"tls": True, "addresses": ["a"], "api_host": "127.0.0.1", "served_name": "m"}


class Head:
    def __init__(self, root):
        self.layout = Layout(root)
        self.layout.secrets.mkdir()
        self.disk = SimpleNamespace(**vars(disk))
        self.disk.create = lambda path, data, mode, group: disk.create(path, data, mode, None)
        self.active = None

    def __str__(self):
        return "spark-1"

    def call(self, function, *arguments):
        return function(self if function is tls.install else self.layout, *arguments)

    def holds(self, issued):
        tls.install(self, issued.pem, issued.key)

    @property
    def seen(self):
        surveys = {self: {"certificate": tls.held(self)}}
        return SimpleNamespace(
            surveys=surveys, head=self, active=self.active, phase="serving", placement=lambda _: {"a": self}
        )

    def plan(self, issued, planner=certificate.changes, **more):
        settings = Settings(tls_certificate=issued.pem, tls_key=issued.key, **more) if issued else Settings()
        cluster = SimpleNamespace(name="lab", settings=settings, unknown=frozenset())
        return {type(item).__name__: item for item in planner(cluster, self.seen)}


@pytest.fixture
def head(tmp_path):
    return Head(tmp_path)


@pytest.fixture
def engine(head, monkeypatch):
    """A server that has the expired certificate, and takes up no other by itself."""
    monkeypatch.setattr(tls, "_HANDSHAKE_SECONDS", 120)
    head.holds(EXPIRED)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                server.context.wrap_socket(self.request, server_side=True).close()

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        server.context = tls.server_context(head.layout)
        head.active = LAUNCH | {"api_port": server.server_address[1]}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_an_expired_certificate_is_refused(head):
    assert "expired on" in head.plan(EXPIRED)["Problem"].message


def test_a_stopped_cluster_gets_the_certificate_only_for_its_metrics(head):
    assert head.plan(GOOD, admission.while_stopped) == {}
    assert list(head.plan(GOOD, admission.while_stopped, metrics_key="m" * 32)) == ["Change"]


def test_one_that_expires_in_service_is_told_of_and_stops_no_deploy(head, engine):
    assert list(head.plan(EXPIRED)) == ["Note"]
    [trouble] = certificate_troubles(head.seen)
    assert "expired on" in trouble


def test_a_renewal_that_the_engine_misses_fails_and_stays_drift(head, engine, monkeypatch):
    monkeypatch.setattr(tls, "_RENEWAL_SECONDS", -1)
    with pytest.raises(SparkfleetError, match=r"Run deploys/restart\.py"):
        head.plan(NEWER)["Change"].action()
    retry = head.plan(NEWER)["Change"]
    assert "have the engine take up" in retry.summary
    engine.context = tls.server_context(head.layout)
    retry.action()
    assert head.plan(NEWER) == {}


def test_a_pair_that_openssl_refuses_replaces_nothing(head):
    head.holds(GOOD)
    with pytest.raises(SparkfleetError, match="was not installed"):
        tls.install(head, NEWER.pem, GOOD.key)
    assert head.plan(GOOD) == {}
    assert sorted(path.name for path in head.layout.secrets.iterdir()) == ["tls.crt", "tls.key"]
    # An exporter may load them as two files.
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*sorted(head.layout.secrets.iterdir()))


def test_a_rollback_to_tls_does_with_the_nodes_certificate(head):
    plan = partial(head.plan, planner=partial(certificate.for_rollback, launch=LAUNCH))
    assert "rank 0 has no certificate" in plan(None)["Problem"].message
    assert list(plan(GOOD)) == ["Change"]
    head.holds(GOOD)
    assert plan(GOOD) == {}
    assert list(plan(None)) == list(plan(EXPIRED)) == ["Note"]


@pytest.mark.parametrize(("previous", "is_kept"), [({"tls": True}, True), ({}, False)])
def test_the_private_key_stays_only_for_a_launch_on_record(head, previous, is_kept):
    head.holds(GOOD)
    launches = {"current": {"token": "b"}, "previous": {"token": "a", **previous}}
    state.write(head.layout, state.empty() | launches, head.disk)
    tls.prune(head)
    assert any(head.layout.secrets.iterdir()) == is_kept


def test_access_needs_rank_0_alone_and_leaves_an_open_port_its_key(monkeypatch):
    monkeypatch.setitem(deploy.ROLES, "access", serving.access)
    with World(size=2) as world:
        world.referee.is_watching = False
        first, worker = world.lab.hosts

        def run(**settings):
            world.lab = world.lab.setting(**settings)
            done = world.run("access")
            return done.exit_status, "\n".join(done.lines)

        assert "has never served" in run()[1]
        assert world.run("serve").exit_status == 0
        assert "would listen on 0.0.0.0" in run(api_key=None, api_host="127.0.0.1")[1]

        first.has_ssh = False
        assert "Rank 0 of" in run(api_key="a-newer-key")[1]
        first.has_ssh, worker.has_ssh = True, False
        status, said = run()
        assert (status, f"{worker.name} is left out" in said) == (0, True)
        assert first.watchdog.machine.disk.read(api.key_file(LAYOUT)) == b"a-newer-key"


def test_a_plan_for_a_part_of_a_cluster_does_not_pass_over_a_withdrawn_key():
    """That is the plan with --limit, and status.py's while a worker is down."""
    with World(size=2) as world:
        world.referee.is_watching = False
        assert world.run("serve").exit_status == 0
        world.lab.hosts[1].has_ssh = False
        assert world.run("status").status.drift == []
        world.lab = world.lab.setting(api_key="a-newer-key")
        assert "set the API key" in " ".join(world.run("status").status.drift)


@pytest.mark.parametrize(("key", "told"), [(None, ["Change"]), ("a-metrics-key", ["Change", "Note"])])
def test_a_renewal_says_that_prometheus_must_follow(head, key, told):
    head.holds(GOOD)
    assert list(head.plan(GOOD, metrics_key=key)) == []
    assert list(head.plan(NEWER, metrics_key=key)) == told
