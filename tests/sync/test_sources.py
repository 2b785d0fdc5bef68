"""Each kind of source reaches four hosts."""

import json
import os
import random
import re
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest

from sparkfleet.artifacts import hub_client
from sparkfleet.packages.index import Origin, Platform
from sparkfleet.remote.bundle import compiled_bundle
from sparkfleet.sandbox import wiring
from sparkfleet.site.stack import load_stack
from sparkfleet_runtime.wording import amount
from tests.artifact.plain import write_plain
from tests.sandbox.lab import PROJECT, wait_until
from tests.sync import mock_hub
from tests.sync.support import (
    HOSTS,
    MIB,
    Site,
    flip_a_byte,
    flip_last_byte,
    hashes,
    listening,
    size_of,
    tiny_stack,
    traffic,
    write_model,
)

BALLAST = "more weights/part 0.safetensors"
INIT_VARIABLES = PROJECT / "inventories/lab/group_vars/sparks.yml"


def copies(moved, model):
    """How many times over each host received the model."""
    return [round(moved[host] / size_of(model), 1) for host in HOSTS]


def without_agent(moved):
    """Each run sends the agent, which is large enough to show beside so small a model."""
    return {host: count - len(compiled_bundle()) for host, count in moved.items()}


def test_a_controller_folder_enters_once_and_later_only_changes_move(site, lab, model):
    plan = site.sync(model, "--dry").stdout
    assert f"copy {len(hashes(model))} files ({amount(size_of(model))})" in plan
    assert all(lab.on(host, "test", "-e", site.root, check=False).returncode for host in HOSTS)

    with traffic(lab) as moved:
        assert "uploading slowly" not in site.sync(model).stdout
    site.assert_holds(model)
    assert copies(without_agent(moved["management"]), model) == [1, 0, 0, 0]
    assert copies(moved["fabric"], model) == [0, 1, 1, 1]
    assert not any(listening(lab, host) for host in HOSTS)
    assert "No changes." in site.sync(model).stdout

    # The same name and size: only the hash tells.
    (first,), original = site.complete("spark-3"), hashes(model)
    flip_last_byte(model / BALLAST)
    with traffic(lab) as moved:
        assert "copy 1 file (6.0 MiB); verify and reuse" in site.sync(model).stdout
    site.assert_holds(model)
    assert 6 * MIB < moved["fabric"]["spark-3"] < 7 * MIB
    assert site.hashes("spark-3", first) == original
    assert lab.on("spark-3", "stat", "-c%h", f"{first}/more weights/part 1.safetensors").stdout == "2\n"


def test_a_hub_cache_snapshot_arrives_as_files_even_without_rsync_on_the_controller(site, tmp_path):
    model = write_model(tmp_path / "hub cache", layout="snapshot")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/rsync").symlink_to(shutil.which("false"))
    path = f"{tmp_path / 'bin'}{os.pathsep}{site.lab.environment()['PATH']}"
    assert "uploading slowly" in site.sync(model, env={"PATH": path}).stdout
    site.assert_holds(model)


def test_a_node_folder_and_copies_of_other_users_are_reused_and_never_altered(site, lab, model):
    lab.on("spark-2", "useradd -m -d '/home/ann lee' ann && cp -r /home/spark/.ssh '/home/ann lee'")
    lab.on("spark-2", "chown -R ann: '/home/ann lee' && echo 'ann ALL=NOPASSWD:ALL' > /etc/sudoers.d/ann")
    folders = {"spark-2": "/home/ann lee/glm 5.3", "spark-4": "/home/spark/old copy"}
    site.place("spark-2", model, folders["spark-2"], "ann")
    site.place("spark-4", model, folders["spark-4"], "spark")
    lab.on("spark-2", "chmod", "600", f"{folders['spark-2']}/{BALLAST}")
    flip_a_byte(lab, "spark-4", folders["spark-4"], BALLAST)

    def look():
        script = 'cd "$1" && find . -printf "%p %u %m %T@\\n" -type f -exec sha256sum {} +'
        return [lab.on(host, "sh", "-c", script, "sh", folder).stdout for host, folder in folders.items()]

    before = look()
    hosts = {"spark-2": {"ansible_user": "ann"}, "spark-4": {"sparkfleet_model_copies": "~/old copy"}}
    with traffic(lab) as moved:
        site.sync("spark-2:~/glm 5.3", hosts=hosts)
    site.assert_holds(model)
    assert look() == before
    assert copies(without_agent(moved["management"]), model) == [0, 0, 0, 0]
    assert copies(moved["fabric"], model)[:3] == [1, 0, 1]
    assert 6 * MIB < moved["fabric"]["spark-4"] < 7 * MIB
    assert "No changes." in site.sync("spark-2:~/glm 5.3", hosts=hosts).stdout


def test_serve_names_a_model_that_is_missing_or_bad(site, lab, model):
    shard = next(model.glob("layers/*.safetensors"))
    flip_last_byte(shard)
    placeholder = re.search("^sparkfleet_model: (.*)", INIT_VARIABLES.read_text(), re.MULTILINE)[1]
    for source, message in {
        placeholder: f"sparkfleet_model names {placeholder}: no such folder",
        model: f"layers/{shard.name}: its sha256 is",
    }.items():
        variables = {"sparkfleet_model": str(source), "sparkfleet_root": site.root}
        env = {"SPARKFLEET_CACHE": site.cache}
        result = lab.deploy("deploys/serve.py", "-y", variables=variables, env=env, check=False)
        assert result.returncode == 1
        assert message in result.stdout and "earlier roles" not in result.stdout
    assert not any(site.complete(host) for host in HOSTS)


@pytest.fixture
def hub(site, model, tmp_path):
    """Syncs from a mock Hub on the lab's own network. Returns the result, and the requests that it made.

    The lab's controller has no route out, so the Hub's client lies in the hosts' wheelhouse.
    """
    here = Platform.of(load_stack(Path(site.lab.variables["sparkfleet_stack"])))
    for wheel in hub_client.obtain(hub_client.pins(), here, Origin()):
        if not (site.lab.wheelhouse / wheel.name).exists():
            shutil.copy(wheel, site.lab.wheelhouse)
    log = tmp_path / "requests"
    with site.lab.popen(sys.executable, mock_hub.__file__, wiring.CONTROLLER_ADDRESS, model, log) as server:
        endpoint = server.stdout.readline().strip()
        assert endpoint.startswith(f"http://{wiring.CONTROLLER_ADDRESS}:")

        def sync(*args, deploy=site.sync, **options):
            log.write_text("")
            result = deploy(f"hf://{mock_hub.REPOSITORY}", *args, hub_endpoint=endpoint, **options)
            return result, [json.loads(line) for line in log.read_text().splitlines()]

        def change(**attributes):
            print(json.dumps(attributes), file=server.stdin, flush=True)
            assert json.loads(server.stdout.readline()) == attributes

        sync.change = change
        yield sync


def test_a_hub_revision_is_downloaded_once_by_one_node(site, lab, hub, model):
    result, _ = hub(check=False)
    assert result.returncode == 1
    assert "gated repo" in result.stdout and "sparkfleet_hub_token" in result.stdout

    result, requests = hub(hub_token=mock_hub.TOKEN)
    assert f"at commit {mock_hub.REVISION}" in result.stdout
    site.assert_holds(model)
    sent = Counter()
    for request in requests:
        sent[request["file"]] += request["bytes"]
    del sent[None]
    assert sent == Counter({path: (model / path).stat().st_size for path in hashes(model)})
    assert {request["client"] for request in requests} == {lab.host("spark-1").address}
    assert all(request["token"] != request["cdn"] for request in requests)
    assert mock_hub.TOKEN not in result.stdout
    assert (
        lab.on("spark-1", "grep", "-rq", mock_hub.TOKEN, site.root, "/var/log", check=False).returncode == 1
    )

    # The branch moves on, and another controller deploys.
    hub.change(commits={"2" * 40: str(model)}, branches={"main": "2" * 40})
    site.cache = site.cache.with_name("another cache")
    result, requests = hub(hub_token=mock_hub.TOKEN)
    assert "No changes." in result.stdout
    assert requests == []
    result, _ = hub("--dry", "--data", "sparkfleet_model_update=true", hub_token=mock_hub.TOKEN)
    assert f"from commit {mock_hub.REVISION} to {'2' * 40}" in result.stdout


def test_a_download_ends_with_the_deploy_and_resumes_within_a_file(site, lab, hub, model):
    (model / BALLAST).write_bytes(random.Random(9).randbytes(16 * MIB))
    partial = f"{site.root}/artifacts/.incoming/partial/{hashes(model)[BALLAST]}"

    def clients():
        return lab.on("spark-1", "pgrep", "-f", "Xutf8 /proc/self/f[d]", check=False).stdout.split()

    hub.change(stall_at=11 * MIB)
    deploy, _ = hub(deploy=site.start, hub_token=mock_hub.TOKEN)
    with deploy:
        try:
            wait_until(
                lambda: lab.on("spark-1", "stat", "-c%s", partial, check=False).stdout == f"{10 * MIB}\n",
                timeout=300,
            )
            assert clients()
            shown = lab.on("spark-1", "cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ", check=False).stdout
            assert "PYTHONPATH" in shown and mock_hub.TOKEN not in shown
        finally:
            lab.signal(deploy, signal.SIGKILL)
    wait_until(lambda: not clients())

    hub.change(stall_at=None, xet="on")
    _, requests = hub(hub_token=mock_hub.TOKEN)
    site.assert_holds(model)
    assert [request["bytes"] for request in requests if request["file"] == BALLAST] == [6 * MIB]


def test_an_edited_model_on_a_node_is_named_in_the_plan_and_arrives_as_it_is(site, tmp_path):
    model = write_model(tmp_path / "q4", layout="q4")
    (model / "chat_template.jinja").write_text("{{ messages }}")
    site.place("spark-2", model, "/srv/edited")
    plan, _, copying = site.sync("spark-2:/srv/edited").stdout.partition("verify and complete")
    assert "chat_template.jinja: differs from what exl3-manifest.json lists" in plan and copying
    site.assert_holds(model)


def test_hosts_that_join_take_the_weights_from_their_peers(site, lab, hub, model):
    hub(hub_token=mock_hub.TOKEN, members=["spark-3"])
    site.assert_holds(model, ["spark-3"])

    # A host joins, and then one replaces another. Each is rank 0, where files enter that no peer has.
    with traffic(lab) as moved:
        _, requests = hub(hub_token=mock_hub.TOKEN, members=["spark-2", "spark-3"])
        site.sync(model, members=["spark-1", "spark-2"])
    assert requests == []
    assert max(copies(moved["management"], model)) < 0.2, "only the agents' own code"
    assert copies(moved["fabric"], model) == [1, 1, 0, 0]

    # The host whose folder was the source has left.
    members = ["spark-4", "spark-2"]
    refused = site.sync("spark-3:/data/model", members=members, check=False)
    (kept,) = site.complete("spark-2")
    assert f"HOST:{site.root}/artifacts/ID" in refused.stdout
    site.sync(f"spark-2:{kept}", members=members)
    site.assert_holds(model)
    assert site.complete("spark-4") == [kept]


def test_a_hub_model_that_we_cannot_run_is_refused_before_its_weights_move(site, hub, model):
    (model / "config.json").write_text('{"model_type": "llama"}')
    result, requests = hub(hub_token=mock_hub.TOKEN, check=False)
    assert result.returncode == 1
    assert "llama" in result.stdout
    assert not any(request["cdn"] for request in requests)


def test_a_drafter_is_a_second_artifact_and_each_is_repaired(site, lab, model, tmp_path):
    drafter = write_plain(tmp_path / "drafter", tokenizer=False)
    site.sync(model, drafter=str(drafter))
    first, second = site.complete("spark-1")
    # Each lacks a file on another node, so that the two repairs could get in each other's way.
    lab.on("spark-2", "rm", f"{first}/{BALLAST}")
    lab.on("spark-3", "rm", f"{second}/config.json")
    site.sync(model, drafter=str(drafter))
    for host in HOSTS:
        assert (site.hashes(host, first), site.hashes(host, second)) == (hashes(model), hashes(drafter))
    assert "No changes." in site.sync(model, drafter=str(drafter)).stdout


def test_a_ring_is_filled_through_neighbours(new_lab, model, tmp_path):
    lab = new_lab(fabric=wiring.ring, variables={"sparkfleet_stack": tiny_stack(tmp_path)})
    site = Site(lab, tmp_path / "cache")
    with traffic(lab) as moved:
        site.sync(model)
    site.assert_holds(model)
    assert copies(without_agent(moved["management"]), model) == [1, 0, 0, 0]
    assert copies(moved["fabric"], model) == [0, 1, 1, 1]
