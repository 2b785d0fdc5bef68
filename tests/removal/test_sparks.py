"""A pair of simulated Sparks serves, is cleared, and serves again. spark-1 has NetworkManager."""

import shlex
from types import SimpleNamespace

import pytest

from tests.removal import inventory
from tests.sandbox.lab import wait_until
from tests.serving.fleet import Fleet
from tests.spark.simulation import NCCL_NAMES, P0, P1, Sparks, switch

HOSTS = ONE, TWO = "spark-1", "spark-2"
SERVE, REMOVE = "deploys/serve.py", "deploys/remove.py"
ROOT = "/srv/spark fleet/root"
NCCL = "/opt/libnccl.so.2"
THEIRS = "/etc/netplan/40-cx7.yaml"
THEIR_HOLD = "nvidia-driver-580-open"
MODEL_FILES = f"find '{ROOT}/artifacts' -name '*.safetensors' -printf '%p %i\\n' | sort"


def configure_by_hand(sparks, host):
    """One twin by netplan, and the other by `ip`."""
    number = int(host[-1])
    renderer = "NetworkManager" if host == ONE else "networkd"
    stanza = f"{P0[0]}: {{renderer: {renderer}, addresses: [192.168.7.{number}/24]}}"
    sparks.write(host, THEIRS, f"# Mine.\nnetwork:\n  version: 2\n  ethernets:\n    {stanza}\n")
    apply = f"nmcli connection reload && nmcli connection up netplan-{P0[0]}"
    if host == TWO:
        apply = "systemctl start systemd-networkd && networkctl reload"
        apply += f" && ip address add 192.168.8.2/24 dev {P0[1]}"
    sparks.on(host, f"chmod 600 {THEIRS} && netplan generate && {apply}")
    wait_until(lambda: (P0[0], f"192.168.7.{number}/24") in sparks.addresses(host))


def settled(sparks):
    """The agent takes its lock away as it leaves, which is after the deploy has ended."""
    wait_until(lambda: sparks.everywhere("test -e /run/sparkfleet || echo gone") == ["gone", "gone"])
    return inventory.take(sparks)


@pytest.fixture(scope="module")
def sparks(new_module_lab, tmp_path_factory):
    sparks = Sparks(new_module_lab, tmp_path_factory.mktemp("removal"), fabric=switch, dgx_os=True, hosts=2)
    sparks.everywhere(f"echo {NCCL_NAMES} > {NCCL} && apt-mark hold {THEIR_HOLD}")
    # Packages stay, and bring their own files in /etc. So the hosts have them already.
    sparks.everywhere("apt-get install -y --no-install-recommends nftables rsync")
    for host in HOSTS:
        sparks.lab.cut(host, *P1)
        configure_by_hand(sparks, host)
    sparks.lab.variables |= {
        "sparkfleet_nccl_library": NCCL,
        "sparkfleet_root": ROOT,
        "sparkfleet_fabric_replace": True,
        "sparkfleet_api_key": "key-of-the-api-0451",
        "sparkfleet_metrics_key": "key-of-the-metrics-0451",
    }
    return sparks


@pytest.fixture(scope="module")
def bare(sparks):
    before = inventory.take(sparks)
    said = sparks.deploy(script=REMOVE)
    return SimpleNamespace(before=before, said=said, after=settled(sparks))


@pytest.fixture(scope="module")
def served(sparks, bare):
    sparks.deploy(script=SERVE)
    fleet = Fleet(sparks.lab)
    pids = fleet.pids(HOSTS)
    declined = sparks.lab.deploy(REMOVE, input="n\n", check=False)
    limited = sparks.deploy("--limit", TWO, script=REMOVE, ok=False)
    return SimpleNamespace(
        declined=declined,
        limited=limited,
        serves_on=fleet.pids(HOSTS) == pids and 0 not in pids,
        models=sparks.everywhere(MODEL_FILES),
    )


@pytest.fixture(scope="module")
def removed(sparks, served):
    """By an inventory that has since lost its stack and its model, and names another root."""
    said = sparks.deploy(script=REMOVE, root="/opt/other", stack="gone", model="/gone")
    after = settled(sparks)
    reading = f"find '{ROOT}/artifacts' -type f -exec cat {{}} +"
    readable = sparks.lab.on(TWO, f"setpriv --reuid=65534 --regid=65534 --clear-groups {reading} | wc -c")
    again = sparks.deploy(script=REMOVE)
    return SimpleNamespace(said=said, after=after, readable=readable, again=again, at_last=settled(sparks))


@pytest.fixture(scope="module")
def served_again(sparks, removed):
    sparks.deploy(script=SERVE)
    return SimpleNamespace(pids=Fleet(sparks.lab).pids(HOSTS), models=sparks.everywhere(MODEL_FILES))


def test_a_bare_host_is_left_untouched(bare):
    assert "No changes" in bare.said
    assert inventory.differences(bare.before, bare.after) == []


def test_it_asks_first(served):
    assert served.declined.returncode
    assert f"put {THEIRS} back" in served.declined.stdout
    assert served.serves_on


def test_a_part_of_a_cluster_that_serves_is_refused(served):
    assert "spark-2: serves together with 10.200.0.1, which this run leaves out" in served.limited
    assert served.serves_on


def test_the_hosts_are_as_they_were_but_for_the_models(bare, removed):
    assert "Letting running requests finish" in removed.said
    folders = ("/srv/spark fleet d", f"{ROOT} d", f"{ROOT}/artifacts", f"{ROOT}/.sparkfleet-root")
    assert inventory.differences(bare.before, removed.after, *folders) == []


def test_the_plan_says_where_the_models_stay_and_anybody_can_read_them(removed):
    assert f"iB of models stay, in {ROOT}/artifacts/" in removed.said
    assert int(removed.readable.stdout) > 0
    assert not removed.readable.stderr


def test_a_second_run_changes_nothing(removed):
    assert "No changes" in removed.again
    assert inventory.differences(removed.after, removed.at_last) == []


def test_a_later_deploy_takes_the_models_up(served, served_again):
    assert 0 not in served_again.pids
    assert all(served.models)
    assert served_again.models == served.models


def test_over_the_fabric_it_says_so_and_finishes_alone(sparks, bare, served_again):
    """The controller reaches spark-2 through spark-1, at an address that is about to go."""
    options = ["-F", str(sparks.lab.folder / "ssh_config"), f"-oProxyJump={ONE}", f"-oHostKeyAlias={TWO}"]
    way = {"ansible_host": "10.200.0.2", "ansible_ssh_common_args": shlex.join(options)}
    asked = ("--data", "sparkfleet_remove_models=true")
    said = sparks.lab.deploy(REMOVE, "-y", *asked, host_variables={TWO: way}).stdout
    assert "SSH reaches spark-2 over a ConnectX port" in said
    wait_until(lambda: not any(sparks.everywhere("systemctl list-units --no-legend 'sparkfleet*'")))
    assert inventory.differences(bare.before, settled(sparks)) == []
