"""What pyinfra's command does in a lab, and on nodes, that another version has used."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from sparkfleet import __version__
from sparkfleet.site import lab_record
from sparkfleet.site.lab_record import LabRecord
from sparkfleet.site.project import template_dir
from sparkfleet_runtime.node import version
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving import units
from sparkfleet_runtime.node.system import root

pytestmark = pytest.mark.slow

NEWER = "99.10.0"
DEPLOY = (
    "from tests.updating import nodes as serving\nfrom sparkfleet.release.apply import apply\napply({})\n"
)
ON_NODE = "nodes/{}/sparkfleet-version.json"


@pytest.fixture
def lab(project):
    project.env["PYTHONPATH"] = f"{project.env.get('PYTHONPATH', '')}:{Path(__file__).parents[2]}"
    project.write(
        {
            "config.py": "from tests.updating import nodes\nnodes.install()\n",
            "serve.py": DEPLOY.format("serving.serve"),
            "stop.py": DEPLOY.format("serving.stop"),
            "status.py": DEPLOY.format("serving.serve, read_only=True"),
            "inventories/lab.py": (template_dir() / "inventories/lab.py").read_text(),
            "inventories/lab/hosts": "[sparks]\nn[1:2]\n",
            "calls.log": "",
        }
    )
    used_with(project, __version__)
    return project


def used_with(lab, version, **more):
    lab.write({"sparkfleet.json": replace(LabRecord(version, version), **more).encoded()})


def changed_by(lab, host, version, format=1):
    record = json.dumps({"format": format, "version": version})
    lab.write({ON_NODE.format(host): record, f"nodes/{host}/.sparkfleet-root": ""})


def on_nodes(lab):
    paths = [lab.root / ON_NODE.format(host) for host in ("n1", "n2")]
    return [json.loads(path.read_text())["version"] if path.exists() else None for path in paths]


def run(lab, words, status=0, inventory="inventories/lab.py", **env):
    done = lab.run("pyinfra", inventory, *words.split(), **env)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout + done.stderr


def calls(lab):
    return [line.split()[1] for line in (lab.root / "calls.log").read_text().splitlines()]


def test_the_labs_own_version_says_nothing_and_bare_nodes_learn_it(lab):
    before = (lab.root / "sparkfleet.json").stat()
    assert "sparkfleet " not in run(lab, "serve.py -y")
    assert on_nodes(lab) == [__version__] * 2
    assert (lab.root / "sparkfleet.json").stat().st_ino == before.st_ino
    lab.write({"calls.log": ""})
    run(lab, "serve.py -y")
    assert "record_version" not in calls(lab)


@pytest.mark.parametrize("flag", ["-y", "--dry"])
def test_an_older_install_is_refused_before_it_trips_over_a_newer_setting(lab, flag):
    used_with(lab, NEWER, source="git+https://example.org/sparkfleet@abc")
    lab.write({"inventories/lab/group_vars/all.yml": "sparkfleet_of_the_future: 1\n"})
    said = run(lab, f"serve.py {flag}", status=1)
    assert f"last used with sparkfleet {NEWER}, and this install is the older {__version__}" in said
    assert "pip install git+https://example.org/sparkfleet@abc" in said
    assert "of_the_future" not in said
    assert calls(lab) == []


def test_it_is_refused_too_where_neither_the_inventory_nor_the_deploy_gives_it_away(lab):
    used_with(lab, NEWER)
    lab.write({"plain.py": 'sparks = ["n1", "n2"]\n', "own.py": "exec(open('serve.py').read())\n"})
    assert "Nothing was changed" in run(lab, "own.py -y", status=1, inventory="plain.py")
    assert calls(lab) == []


@pytest.mark.parametrize("deploy", ["stop.py -y", "status.py"])
def test_an_older_install_may_look_and_stop_and_lowers_no_record(lab, deploy):
    used_with(lab, NEWER)
    changed_by(lab, "n1", NEWER)
    said = run(lab, deploy)
    assert said.count(f"last used with sparkfleet {NEWER}") == 1
    assert said.count(f"n1: last changed by sparkfleet {NEWER}") == 1
    assert ("change" in calls(lab)) == ("stop" in deploy)
    assert (lab_record.read_record(lab.root).version, on_nodes(lab)[0]) == (NEWER, NEWER)


def test_a_newer_install_says_so_first_and_records_itself_only_when_it_deploys(lab):
    (lab.root / "sparkfleet.json").unlink()
    notice = f"last used with sparkfleet 0.1.0, and this install is {__version__}"
    said = run(lab, "serve.py --dry")
    assert said.index(notice) < said.index("planned")
    assert "sparkfleet init --update" in said
    run(lab, "serve.py", input="n\n", status=1)
    assert on_nodes(lab) == [None, None]
    run(lab, "stop.py -y")
    assert not lab_record.has_record(lab.root)

    assert run(lab, "serve.py -y").count(notice) == 1
    record = lab_record.read_record(lab.root)
    assert (record.version, record.files_version) == (__version__, "0.1.0")
    assert "inventories/stacks/gb10.lock" in record.files
    assert "files are from sparkfleet 0.1.0" in run(lab, "serve.py --dry")


def test_a_lab_that_cannot_be_written_still_deploys(lab):
    used_with(lab, "0.1.5")
    # Root writes whatever the modes say.
    refusal = "from sparkfleet.site import files\ndef created(path):\n    raise OSError(30, 'Read-only')\n"
    lab.write({"config.py": f"{(lab.root / 'config.py').read_text()}{refusal}files.created = created\n"})
    assert "cannot record its version" in run(lab, "serve.py -y")
    assert (lab_record.read_record(lab.root).version, calls(lab).count("change")) == ("0.1.5", 2)


def test_a_clone_of_sparkfleet_gets_no_record(lab):
    (lab.root / "sparkfleet.json").unlink()
    lab.write({"roles/sparkfleet/__init__.py": ""})
    assert "0.1.0" not in run(lab, "serve.py -y")
    assert not lab_record.has_record(lab.root)


def test_one_node_refuses_an_older_install_whose_checkout_is_stale(lab):
    changed_by(lab, "n1", "99.9.0")
    changed_by(lab, "n2", NEWER)
    said = run(lab, "serve.py -y", status=1)
    assert f"Nothing was changed. n2: last changed by sparkfleet {NEWER}" in said
    assert "planned" not in said and "change" not in calls(lab)


def test_a_deploy_that_fails_has_still_marked_the_nodes_that_it_began_on(lab):
    changed_by(lab, "n1", "0.1.5")
    lab.write({"serve.py": DEPLOY.format("serving.failing")})
    run(lab, "serve.py -y", status=1)
    assert on_nodes(lab) == [__version__, None]


@pytest.mark.parametrize("flag", ["-y", ""])
def test_going_back_must_name_the_version_that_it_leaves(lab, flag):
    used_with(lab, NEWER)
    for host in ("n1", "n2"):
        changed_by(lab, host, NEWER)
    lab.write({"converged": ""})
    run(lab, "serve.py -y", status=1, SPARKFLEET_DOWNGRADE_FROM="99.9.0")
    assert "is no version" in run(lab, "serve.py -y", status=1, SPARKFLEET_DOWNGRADE_FROM="yes")
    assert "going back from" in run(lab, f"serve.py {flag}", SPARKFLEET_DOWNGRADE_FROM=NEWER)
    assert [lab_record.read_record(lab.root).version, *on_nodes(lab)] == [__version__] * 3


def test_a_nodes_record_of_a_newer_format_is_refused_by_name_and_kept(lab):
    changed_by(lab, "n1", "0.1.5", format=2)
    assert "sparkfleet-version.json has format 2" in run(lab, "serve.py -y", status=1)
    assert "has format 2" in run(lab, "stop.py -y")
    assert on_nodes(lab)[0] == "0.1.5"


def test_a_nodes_damaged_record_is_written_again_and_one_that_cannot_be_stops_nothing(lab):
    changed_by(lab, "n1", "not a version")
    (lab.root / ON_NODE.format("n2")).mkdir(parents=True)
    assert f"does not record sparkfleet {__version__}" in run(lab, "serve.py -y")
    assert json.loads((lab.root / ON_NODE.format("n1")).read_text())["version"] == __version__


def test_the_root_that_serves_counts_though_the_inventory_names_another(tmp_path, monkeypatch):
    serving, named = Layout(tmp_path / "serving"), Layout(tmp_path / "named")
    monkeypatch.setattr(units, "installed", lambda: units.render(serving))
    root.claim(serving)
    assert not version.record_version(named, NEWER)
    assert version.recorded_versions(named) == [NEWER]
    assert not named.root.exists()


RESTART = "from sparkfleet import serving\nfrom sparkfleet.release.apply import apply\napply(serving.restart)"


def test_an_older_install_may_not_restart_a_launch_that_it_may_not_know_whole(lab):
    lab.write({"restart.py": RESTART})
    changed_by(lab, "n1", NEWER)
    assert f"Nothing was changed. n1: last changed by sparkfleet {NEWER}" in run(
        lab, "restart.py -y", status=1
    )


def test_a_restart_does_not_pass_over_a_mistake_that_was_typed_for_it(lab):
    lab.write({"restart.py": RESTART})
    said = run(lab, "restart.py -y --data sparkfleet_drain_timeout=10m", status=1)
    assert "sparkfleet_drain_timeout: expected a number, found '10m'" in said
