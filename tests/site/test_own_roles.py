"""An owner's roles and their mistakes, through pyinfra's command. This machine stands for every node."""

import os
import textwrap
from pathlib import Path

import pytest

from tests.access.issuing import authority, issue
from tests.site.project import SECRET, VAULT

pytestmark = pytest.mark.slow

CONFIG = """\
from tests.site import pretend_nodes
from sparkfleet_runtime.node import shell

pretended = pretend_nodes._Channel.call

def call(channel, module, function, root, args, kwargs):
    if module == shell.__name__:
        return getattr(shell, function)(None, *args, **kwargs)
    return pretended(channel, module, function, root, args, kwargs)

pretend_nodes._Channel.call = call
pretend_nodes.install()
"""
APPLY = "from sparkfleet.release.apply import apply\napply"
HEAD = """\
from functools import partial
from pathlib import Path
from sparkfleet.own import files
from sparkfleet.release.plan import Change, Note, Problem, role
from sparkfleet.remote import shell
from sparkfleet.site.variables import host_named
@role("Mine")
def mine(run):
    for node in run.nodes:
        path = Path(f"{node.name}.conf").absolute()
"""
FIRST_LINE = HEAD.count("\n") + 1


@pytest.fixture
def lab(project):
    project.env["PYTHONPATH"] = f"{project.env.get('PYTHONPATH', '')}:{Path(__file__).parents[2]}"
    project.write(
        {
            "config.py": CONFIG,
            "own.py": f"from sparkfleet import own\n{APPLY}(own.roles)\n",
            "lab/hosts": "[sparks]\nn1\nn2\n",
            "lab/group_vars/sparks.yml": "sparkfleet_roles: mine\n",
        }
    )
    return project


def deploy(lab, body, *args, status=0, **env):
    if body:
        lab.write({"roles/mine.py": HEAD + textwrap.indent(body, " " * 8) + "\n"})
    done = lab.run("pyinfra", "lab.py", "own.py", "-y", *args, **env)
    output = done.stdout + done.stderr
    assert done.returncode == status, output
    assert "Traceback" not in output and "bug in sparkfleet" not in output and SECRET not in output
    return output


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("yield Note(pth)", f"roles/mine.py:{FIRST_LINE}: NameError: name 'pth'"),
        ("yield Note('a'", f"roles/mine.py:{FIRST_LINE}: SyntaxError"),
        (
            "yield Change([node], 'a', shell.write(node, path, 'a'))",
            "while the plan is made, also with --dry",
        ),
        ("yield Change([node], 'a', shell.run(node, ['touch', path]))", "partial(shell.run, node, ...)"),
        ("yield Change([node], 'a', 'touch a')", "needs a function as its action"),
        ("yield Change(node, 'a', print)", "as in [node]"),
        ("yield Problem(node.name, None, 'a')", "needs one node first"),
        ("yield Change([node], 'a', print, ['+a'])", "Join its lines"),
        (
            "from pydantic import SecretStr\nyield shell.query(node, ['cat'], input=SecretStr('a'))",
            "as it is",
        ),
        ("yield shell.query(node, ['cat'], input=b'a')", "is given bytes"),
        ("yield files.present(node, path, 'a')", "Write `yield from`"),
        ("files.present(node, path, 'a')", "yields nothing"),
        ("yield from files.present(node, path, 'a', mode=644)", "as in mode=0o644"),
        ("yield from files.present(node, '~/a', 'a')", "'~/a' is no absolute path"),
        ("yield from files.present(node, path.parent, 'a')", "is a folder"),
        ("yield Note(shell.query(node, 'uname -r').stdout)", "a command is a list of words"),
        ("yield Note(shell.query(node, ['ls', path]).stdout)", "exited 2:\n    ls: cannot access"),
        ("yield Note(shell.query(node, ['id'], user='nobody-here').stdout)", "there is no user nobody-here"),
        ("yield Change([node], 'a', partial(int, 'x'))", "roles/mine.py: ValueError"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(lab, body, message):
    assert message in deploy(lab, body, status=1)
    assert not list(lab.root.glob("*.conf"))


def test_a_lambda_in_a_loop_does_not_change_another_node(lab):
    body = "if node.name == 'n1':\n    yield Change([node], 'a', lambda: shell.write(node, path, 'a'))"
    assert "a change to n1 calls shell.write on n2" in deploy(lab, body, status=1)
    assert not list(lab.root.glob("*.conf"))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"roles/Mine.py": ""}, "has no roles/mine.py. Did you mean Mine?"),
        ({"roles/mine/tasks/main.yml": ""}, "is an Ansible role"),
        ({"roles/mine.py": "def mine(run):\n    yield\n"}, "roles/mine.py defines no role"),
        ({"own.py": f"{APPLY}(print)\n"}, "print, which is no role"),
    ],
)
def test_what_is_no_role_is_refused(lab, files, message):
    lab.write(files)
    assert message in deploy(lab, None, status=1)


def test_each_host_gets_its_own_roles_in_their_order(lab):
    role = HEAD + "        yield Change([node], 'do', partial(print, f'did {node} {Path(__file__).stem}'))\n"
    saved_on_windows = "\ufeff" + role.replace("\n", "\r\n")
    lab.write({"roles/mine.py": role, "roles/first.py": saved_on_windows})
    lab.write({"lab/host_vars/n2.yml": "sparkfleet_roles: [first, mine]\n"})
    done = [line for line in deploy(lab, None).splitlines() if line.startswith("did")]
    assert sorted(done) == ["did n1 mine", "did n2 first", "did n2 mine"]
    assert done.index("did n2 first") < done.index("did n2 mine")


def test_a_file_keeps_its_link_its_mode_and_bytes_that_are_not_text(lab):
    lab.write({"real": b"caf\xe9\n"})
    (lab.root / "real").chmod(0o755)
    (lab.root / "n1.conf").symlink_to("real")
    body = "yield from files.present(node, path, shell.read(node, path).removesuffix('more\\n') + 'more\\n')"
    assert "+more" in deploy(lab, body, "--limit", "n1")
    assert (lab.root / "real").read_bytes() == b"caf\xe9\nmore\n"
    assert (lab.root / "real").stat().st_mode & 0o777 == 0o755
    assert os.readlink(lab.root / "n1.conf") == "real"
    assert "Mine" not in deploy(lab, body, "--limit", "n1")


def test_neither_a_new_secret_nor_the_one_before_it_is_shown(lab):
    lab.write({"lab/group_vars/all.yml": f"token: {lab.inline(SECRET)}\n", "n1.conf": "token=old-9c41e7\n"})
    token = "host_named(node.name).data.token.get_secret_value()"
    output = deploy(lab, f"yield from files.present(node, path, 'token=' + {token})", **VAULT)
    assert "old-9c41e7" not in output
    for name in ("n1.conf", "n2.conf"):
        assert (lab.root / name).read_text() == f"token={SECRET}"
        assert (lab.root / name).stat().st_mode & 0o777 == 0o600

    in_words = f"yield Note(shell.query(node, ['echo', '--token=' + {token}]).stdout)"
    assert "Pass it as input= or env=" in deploy(lab, in_words, status=1, **VAULT)
    as_input = f"yield Note('read ' + shell.query(node, ['cat'], input={token}).stdout)"
    assert "read ****" in deploy(lab, as_input, **VAULT)


def test_a_file_is_no_secret_for_a_line_that_frames_one(lab):
    command = lab.inline(f"#!/bin/bash\nset -e\necho {SECRET}\n")
    ours = issue()
    settings = f"sparkfleet_tls_certificate: {lab.inline(ours.pem)}\nsparkfleet_notify_command: {command}\n"
    lab.write({"lab/group_vars/all.yml": settings, "ca.pem": authority().pem})
    body = "shell.query(node, ['sh', '-c', 'set -e; true'])\n"
    deploy(lab, body + "yield from files.present(node, path, Path('ca.pem').read_text())", **VAULT)
    assert (lab.root / "n1.conf").stat().st_mode & 0o777 == 0o644


def test_a_secret_in_a_closed_vault_stops_a_deploy_and_is_no_problem_for_a_report(lab):
    last = "@role('Last')\ndef last(run):\n    print('found', run.items, run.unchecked)\n    return ()\n"
    imports = "from sparkfleet import own\nfrom sparkfleet.release.plan import role\n"
    report = f"{imports}{last}{APPLY}(own.roles, last, read_only=True)\n"
    lab.write({"lab/group_vars/all.yml": f"token: {lab.inline(SECRET)}\n"})
    deploy(lab, "yield Note(host_named(node.name).data.token.get_secret_value())", "--dry", status=1)
    lab.write({"own.py": report})
    output = deploy(lab, None)
    assert "found [] ['Your roles']" in output
    assert "Your roles: not checked" in output
