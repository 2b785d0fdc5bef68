"""Kills, cut links, full disks and flipped bytes, on four hosts."""

import re
import signal

from tests.sandbox.lab import wait_until
from tests.sync.support import HOSTS, MIB, flip_a_byte, listening, size_of, traffic

SLOW = "60mbit"  # so that a fault lands in the middle of the copy
BALLAST = "more weights/part 0.safetensors"
MEND = """
from sparkfleet.release.apply import apply
from tests.sync.mending import mending

apply(mending({id!r}, {addresses!r}))
"""


def start_slowly(site, model, host):
    site.lab.shape(SLOW)
    deploy = site.start(model)
    wait_until(lambda: site.incoming(host) > 4 * MIB or deploy.poll() is not None, timeout=300, interval=0.1)
    assert deploy.poll() is None, deploy.stdout.read()
    return deploy


def assert_resumes(site, model, host, network="fabric"):
    site.lab.shape(None)
    kept = site.incoming(host)
    assert kept > 4 * MIB
    with traffic(site.lab) as moved:
        site.sync(model)
    site.assert_holds(model)
    assert moved[network][host] < size_of(model) - kept + 2 * MIB


def test_a_killed_run_leaves_nothing_running_and_resumes(site, lab, model):
    with start_slowly(site, model, "spark-1") as deploy:
        (address,) = listening(lab, "spark-1")
        lab.signal(deploy, signal.SIGKILL)
    assert address.startswith("10.78.0.11:")
    for host in HOSTS:
        wait_until(lambda host=host: not listening(lab, host))
        wait_until(lambda host=host: not lab.on(host, "pgrep -x rsync", check=False).stdout)
        assert not site.complete(host)
    assert_resumes(site, model, "spark-1", "management")


def test_a_cut_link_is_named_and_the_other_nodes_finish(site, lab, model):
    with start_slowly(site, model, "spark-3") as deploy:
        lab.cut("spark-3", "fabric0")
        output = deploy.stdout.read()
    lab.restore("spark-3", "fabric0")
    assert deploy.returncode == 1
    assert re.search(r"spark-3 still lacks [\d.]+ MiB in \d+ files?: it cannot fetch from spark-", output)
    assert re.search(r"spark-4 \d+%; [\d.]+ [KM]iB/s a node, \d+ (s|min) left", output)
    assert "Traceback" not in output
    assert [bool(site.complete(host)) for host in HOSTS] == [True, True, False, True]
    assert_resumes(site, model, "spark-3")


def test_a_disk_that_fills_up_is_named_with_its_shortfall(site, lab, model):
    lab.on("spark-2", "mkdir", "-p", f"{site.root}/artifacts")
    lab.on("spark-2", "mount", "-t", "tmpfs", "-o", "size=12m,mode=755", "small", f"{site.root}/artifacts")
    result = site.sync(model, check=False)
    assert result.returncode == 1
    short = re.search(r"spark-2: the disk under .* is full\. .*: ([\d.]+) MiB short", result.stdout)
    assert abs(float(short[1]) - (size_of(model) / MIB - 12)) < 1
    assert [bool(site.complete(host)) for host in HOSTS] == [True, False, True, True]
    lab.on("spark-2", "mount", "-o", "remount,size=64m", f"{site.root}/artifacts")
    assert_resumes(site, model, "spark-2")


def test_a_disk_that_is_too_small_is_refused_before_anything_moves(site, lab, model):
    lab.on("spark-4", "mkdir", "-p", site.root)
    lab.on("spark-4", "mount", "-t", "tmpfs", "-o", "size=12m,mode=755", "small", site.root)
    result = site.sync(model, check=False)
    assert result.returncode == 1
    assert re.search(r"spark-4: needs .* under .* free", result.stdout)
    assert not any(map(site.incoming, HOSTS))


def test_peers_are_served_only_with_the_runs_password_which_no_command_line_shows(site, lab, model):
    with start_slowly(site, model, "spark-2") as deploy:
        (address,) = listening(lab, "spark-1")
        password = lab.on("spark-1", "cat /run/sparkfleet/transfer/secret").stdout.strip().partition(":")[2]
        commands = lab.on("spark-2", "ps -eww -o args").stdout
        rsync = f'RSYNC_PASSWORD="$(cat)" rsync {{}} rsync://peer@{address}/pool/'
        wrong = lab.on("spark-4", rsync.format(""), input="wrong", check=False)
        writing = lab.on("spark-4", rsync.format("/etc/hostname"), input=password, check=False)
        lab.shape(None)
        output = deploy.stdout.read()
    assert deploy.returncode == 0, output
    assert "auth failed" in wrong.stderr
    assert "read only" in writing.stderr
    assert len(password) >= 32 and password not in commands + output


def test_flipped_bytes_are_repaired_from_a_peer(site, lab, model):
    site.sync(model)
    (folder,) = site.complete("spark-3")
    flip_a_byte(lab, "spark-3", folder, BALLAST)
    inode = lab.on("spark-3", "stat", "-c%i", f"{folder}/{BALLAST}").stdout
    assert "No changes." in site.sync(model).stdout, "an unchanged artifact is not hashed again"

    with traffic(lab) as moved:
        output = site.sync(model, "--data", "sparkfleet_deep_verify=true").stdout
    assert f"spark-3: repair {BALLAST}; copy 1 file" in output
    site.assert_holds(model)
    assert 6 * MIB < moved["fabric"]["spark-3"] == max(moved["fabric"].values()) < 7 * MIB
    assert max(moved["management"].values()) < 2 * MIB
    # It is a new file, so a rank that has the old one open is not disturbed.
    assert lab.on("spark-3", "stat", "-c%i", f"{folder}/{BALLAST}").stdout != inode

    # A sender's unnoticed damage shows when its peer hashes what it sent.
    flip_a_byte(lab, "spark-1", folder, BALLAST)
    lab.on("spark-2", "rm", f"{folder}/{BALLAST}")
    assert f"[spark-1] its copy of {BALLAST} is damaged" in site.sync(model).stdout
    site.assert_holds(model)


def test_a_held_artifact_is_mended_from_peers_without_its_source(site, lab, model, tmp_path):
    site.sync(model)
    (folder,) = site.complete("spark-1")
    lab.on("spark-1", "sh", "-c", 'printf x | dd of="$1" conv=notrunc', "sh", f"{folder}/{BALLAST}")
    lab.on("spark-2", "rm", "-r", folder)
    lab.on("spark-3", "touch", f"{folder}/{BALLAST}")
    # In another order than the inventory's.
    addresses = tuple(f"10.78.0.{number}" for number in (14, 13, 12, 11))
    (tmp_path / "mend.py").write_text(MEND.format(id=folder.rpartition("/")[2], addresses=addresses))
    with traffic(lab) as moved:
        output = lab.deploy(str(tmp_path / "mend.py"), "-y", variables={"sparkfleet_root": site.root}).stdout
    assert f"spark-1: repair {BALLAST} of artifact" in output and "spark-3: repair" not in output
    site.assert_holds(model)
    assert max(moved["management"].values()) < 2 * MIB
