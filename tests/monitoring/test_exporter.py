"""The exporter's server and its page, on a temporary root."""

import socket
import ssl
import threading
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import pytest

from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.monitoring import exporter, metrics
from sparkfleet_runtime.node.monitoring.config import Config, key_file
from sparkfleet_runtime.node.serving import tls
from sparkfleet_runtime.node.serving.parts import real_machine
from tests.monitoring.certificates import self_signed
from tests.monitoring.programs import promtool
from tests.simulation.host import LAYOUT, Process
from tests.simulation.world import World

KEY = "the-metrics-key"
ENGINE = "/metrics/vllm"


@pytest.fixture
def layout(tmp_path):
    layout = Layout(tmp_path)
    layout.secrets.mkdir()
    key_file(layout).write_text(KEY)
    return layout


@contextmanager
def serving(layout, with_tls=False):
    config = Config(host="127.0.0.1", port=0, tls=with_tls, links=[])
    with exporter.Server(real_machine(layout), config) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_address
        finally:
            server.shutdown()


def status_of(address, path=ENGINE, authorization=f"Bearer {KEY}", method="GET", context=None):
    with closing(HTTPConnection(*address, timeout=60)) as connection:
        connection.connect()
        if context:
            connection.sock = context.wrap_socket(connection.sock, server_hostname="llm.lab.example")
        connection.request(method, path, headers={"Authorization": authorization})
        return connection.getresponse().status


def test_only_the_key_opens_it_and_only_to_the_metrics(layout):
    with serving(layout) as address:
        assert status_of(address) == status_of(address, authorization=f"bearer {KEY}") == 200
        for wrong in ("", "Bearer ", KEY, f"Basic {KEY}", f"Bearer {KEY}s", "Bearer \xe9"):
            assert status_of(address, authorization=wrong) == 401
        assert status_of(address, "/v1/models") == 404
        assert status_of(address, method="POST") == 501
        key_file(layout).write_text("")
        assert status_of(address, authorization="Bearer ") == 401


def test_clients_that_hang_neither_pile_up_nor_shut_others_out(layout, monkeypatch):
    monkeypatch.setattr(exporter, "CLIENT_SECONDS", None)
    with serving(layout) as address, ExitStack() as stack:
        oldest = stack.enter_context(socket.create_connection(address, timeout=60))
        for _ in range(exporter.MOST_CLIENTS):
            stack.enter_context(socket.create_connection(address)).sendall(b"GET /met")
        assert status_of(address) == 200
        assert oldest.recv(1) == b""


def test_tls_takes_up_a_new_certificate_and_bears_a_plain_client(layout, tmp_path):
    with serving(layout, with_tls=True) as address:
        for _ in range(2):
            chain, key = self_signed(tmp_path)
            tls.key_file(layout).write_text(key.read_text() + chain.read_text())
            with pytest.raises(ConnectionError):
                status_of(address)
            assert status_of(address, context=ssl.create_default_context(cafile=chain)) == 200


def port(address, **changes):
    return {"addresses": [f"{address}/24"], "carrier": True, "roce": True, "speed": 200000} | changes


def test_links_also_without_a_carrier_or_a_card():
    ports = [port("192.0.2.1"), port("192.0.2.2", carrier=False, roce=False, speed=None)]
    page = metrics.render(metrics.link_samples(["192.0.2.1", "192.0.2.2", "192.0.2.3"], ports, ports))
    assert [line for line in page.splitlines() if line[0] != "#"] == [
        'sparkfleet_link_up{address="192.0.2.1"} 1',
        'sparkfleet_link_up{address="192.0.2.2"} 0',
        'sparkfleet_link_up{address="192.0.2.3"} 0',
        'sparkfleet_link_rdma_up{address="192.0.2.1"} 1',
        'sparkfleet_link_rdma_up{address="192.0.2.2"} 0',
        'sparkfleet_link_speed_bytes{address="192.0.2.1"} 25000000000',
    ]


@pytest.mark.slow
def test_promtool_takes_every_metric_with_any_name_of_a_model():
    with World(size=2) as world:
        assert world.run("serve").exit_status == 0
        machine = Process(world.hosts[0]).machine
        found = []
        world.loop.spawn(lambda: found.extend(metrics.serving_samples(machine)))
        world.wait(5)
    found.append(metrics.Sample("sparkfleet_launch_info", 1, {"model": 'a "modèle" \\'}))
    found += metrics.memory_samples("MemTotal:  8 kB\nMemFree: 1 kB\nMemAvailable:   3 kB\n")
    found += metrics.link_samples(["192.0.2.1"], [port("192.0.2.1")], [port("192.0.2.1")])
    page = metrics.render(found)
    promtool("check", "metrics", input=page)
    assert "\nsparkfleet_memory_available_bytes 3072\n" in page
    assert metrics.MEANINGS.keys() - {sample.name for sample in found} == {"sparkfleet_disk_available_bytes"}


def test_a_lost_record_does_not_pass_for_a_stop():
    with World(size=1) as world:
        assert world.run("serve").exit_status == 0
        for name in ("state.json", "state.spare.json"):
            world.hosts[0].storage.put(f"{LAYOUT.root}/{name}", b"damaged")
        found = list(metrics.serving_samples(Process(world.hosts[0]).machine))
    assert [(sample.name, sample.value) for sample in found] == [("sparkfleet_rank_running", 1)]


def test_a_host_that_has_no_record_yet_does_not_pass_for_a_stop(layout):
    """A deploy that adds it starts its exporter first, and may then fail."""
    assert [sample.name for sample in metrics.serving_samples(real_machine(layout))] == [
        "sparkfleet_rank_running"
    ]
