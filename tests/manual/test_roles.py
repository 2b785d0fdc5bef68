"""docs/roles.md, followed on two hosts."""

import pytest

from tests.manual.reader import Reader, blocks
from tests.serving.fleet import standin_fleet

CONFIG = "/etc/systemd/journald.conf.d/lab.conf"
PAIR = ("spark-1", "spark-2")
DEPLOY = "pyinfra inventories/lab.py deploys"
# Its action starts a second deploy, and so shows whether the first holds the lock.
RIVAL = """\
import subprocess

from roles.journal import journal
from sparkfleet.release.apply import apply
from sparkfleet.release.plan import Change, role

def start_another():
    subprocess.run("pyinfra inventories/lab.py deploys/stop.py -y", shell=True)

@role("Rival")
def rival(run):
    yield Change(run.nodes, "start another deploy", start_another)

apply(journal, rival)
"""


@pytest.fixture
def reader(new_lab, tmp_path):
    return Reader(standin_fleet(new_lab, tmp_path, hosts=2), tmp_path)


def test_the_guides_role_is_planned_shown_locked_and_reported_as_drift(reader):
    fleet, lab = reader.fleet, reader.fleet.lab
    reader.save("roles/journal.py", blocks("roles.md", "python")[0])
    reader.add_variables(blocks("roles.md", "yaml")[0])
    check, preview, *rest = blocks("roles.md", "sh")[0].splitlines()

    assert blocks("roles.md", "diff")[0] in reader.type(f"{check}\n{preview}")
    assert lab.on("spark-2", "test", "-e", CONFIG, check=False).returncode == 1
    reader.type("\n".join(rest))
    assert "max 1.0G" in lab.on("spark-2", "journalctl -u systemd-journald").stdout
    ranks = fleet.pids(PAIR)

    lab.on("spark-2", "sed", "-i", "s/1G/3G/", CONFIG)
    assert f"spark-2: Journal: write {CONFIG}" in reader.type(f"{DEPLOY}/status.py", status=1)

    reader.save("rival.py", RIVAL)
    output = reader.type("pyinfra inventories/lab.py rival.py -y")
    assert "-SystemMaxUse=3G\n+SystemMaxUse=1G" in output
    assert "pyinfra rival.py)" in output
    assert "Journal" not in reader.type(f"{DEPLOY}/serve.py -y")
    assert fleet.pids(PAIR) == ranks

    reader.variables.write_text(reader.variables.read_text().replace("gib: 1", "gib: 900000"))
    assert "half the disk. Lower journal_gib. [check: my-journal]" in reader.type(preview, status=1)
    reader.type(f"{preview} --data sparkfleet_skip_checks=my-journal,backend,all-reduce,engine")
