"""What `apply` makes of pyinfra's command line and of an inventory, on nodes that are only pretended."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving import units
from tests.site.project import BIN, SECRET, VAULT

pytestmark = pytest.mark.slow

ROLES = """
from sparkfleet.release.plan import Change, Note, role
from sparkfleet.serving.differences import of_settings

def change(layout):
    pass

def plan(run):
    for cluster in run.clusters:
        yield Note(f"ranks: {' '.join(f'{node}={node.rank}' for node in cluster.nodes)}")
        launch = {"env": cluster.settings.engine_env, "args": cluster.settings.engine_args}
        for node in cluster.nodes:
            def act(node=node):
                run.say(open("engine.log").read())
                node.call(change)
            yield Change([node], "change", act, "\\n".join(of_settings({}, launch)))

serve = role("Serve")(plan)
stop = role("Stop", needs_all=False, needs_settings=False)(plan)
"""
DEPLOY = "import serving\nfrom sparkfleet.release.apply import apply\napply(serving.{})\n"
HEAD_LAST = 'workers = ["n2", "n3", "n4"]\nhead = ["n1"]\nsparks = (head + workers, {})\n'


@pytest.fixture
def lab(project):
    project.env["PYTHONPATH"] = f"{project.env.get('PYTHONPATH', '')}:{Path(__file__).parents[2]}"
    project.write(
        {
            "config.py": "from tests.site import pretend_nodes\npretend_nodes.install()\n",
            "serving.py": ROLES,
            "serve.py": DEPLOY.format("serve"),
            "stop.py": DEPLOY.format("stop"),
            "plain.py": 'sparks = ["n1", "n2", "n3", "n4"]\n',
            "lab/hosts": "[sparks]\nn[1:4]\n",
            "engine.log": "",
            "calls.log": "",
        }
    )
    return project


def deploy(lab, *args, status=0, **env):
    done = lab.run("pyinfra", *args, **env)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout + done.stderr


def calls(lab, *functions):
    lines = (line.split() for line in (lab.root / "calls.log").read_text().splitlines())
    return [function for _, function, _ in lines if function in functions]


@pytest.mark.parametrize(
    ("arguments", "env", "changes"),
    [
        (["--json", "-vy"], {}, True),
        (["--json"], {"PYINFRA_YES": "1"}, True),
        (["-y", "--ssh-key-password", "--dry"], {}, True),
        (["--json"], {"PYINFRA_YES": "0"}, False),
        (["-y", "--debug-operations"], {}, False),
    ],
)
def test_a_run_takes_the_lock_if_and_only_if_it_changes_hosts(lab, arguments, env, changes):
    deploy(lab, "plain.py", "serve.py", *arguments, **env)
    assert calls(lab, "acquire", "change") == (["acquire"] * 4 + ["change"] * 4 if changes else [])


def test_a_run_that_was_taken_for_dry_changes_nothing(lab):
    misread = "from sparkfleet.release import command_line\ncommand_line.is_dry = lambda: True\n"
    lab.write({"serve.py": misread + DEPLOY.format("serve")})
    assert "without the lock" in deploy(lab, "plain.py", "serve.py", "-y", status=1)
    assert calls(lab, "acquire", "change") == []


def test_two_calls_of_apply_share_the_lock(lab):
    lab.write({"both.py": DEPLOY.format("stop") + "apply(serving.serve)\n"})
    deploy(lab, "plain.py", "both.py", "-y")
    assert (len(calls(lab, "acquire")), len(calls(lab, "change"))) == (4, 8)


@pytest.mark.parametrize("inventory", ["plain.py", "lab.py"])
def test_a_deploy_runs_to_its_end_when_its_reader_has_gone(lab, inventory):
    command = [BIN / "pyinfra", inventory, "serve.py", "-y"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=lab.root, env=lab.env, **pipes) as process:
        process.stdout.readline()
        process.stdout.close()
    assert (process.returncode, len(calls(lab, "change"))) == (0, 4)


@pytest.mark.parametrize(
    ("recorded", "expected"),
    [
        ({}, "n1=0 n2=1 n3=2 n4=3"),
        ({"n1": 0, "n2": 1, "n3": 2, "n4": 3}, "n1=0 n2=1 n3=2 n4=3"),
        ({"n2": 0, "n3": 1, "n4": 2, "n1": 3}, "n2=0 n3=1 n4=2 n1=3"),
        ({"n2": 0, "n4": 2, "n1": 3}, "n2=0 n3=1 n4=2 n1=3"),  # n3 was installed anew
    ],
)
def test_ranks_follow_the_order_of_sparks_unless_the_cluster_was_deployed_otherwise(lab, recorded, expected):
    pasts = {name: {"rank": rank} for name, rank in recorded.items()}
    lab.write({"plain.py": HEAD_LAST, "past.json": json.dumps(pasts)})
    assert f"ranks: {expected}" in deploy(lab, "plain.py", "serve.py", "--dry")


def test_what_comes_from_the_vault_is_never_shown(lab):
    variables = f"""\
inline: {lab.inline(f"{SECRET}-through")}
sparkfleet_engine_env:
  A: {lab.inline(f"{SECRET}-inline")}
  B: "{{{{ in_file }}}}"
  C: "{{{{ in_file | b64encode }}}}"
  D: "x-{{{{ hostvars.n1.inline | upper }}}}"
  E: "{{{{ short }}}}"
  F: "{{{{ lookup('file', 'token.txt') }}}}"
  G: "{{{{ group.pin }}}}"
  SHOWN: "{{{{ plain }}}}"
plain: in-the-open
"""
    whole = f"""\
in_file: {SECRET}-file
short: abc
group: {{pin: 7654321}}
sparkfleet_engine_args: --max-num-seqs 4 --chat-template {SECRET}-flag
sparkfleet_served_name: our-model
"""
    parts = ("inline", "file", "through", "lookup", "flag", "old")
    lab.write(
        {
            "lab/group_vars/all.yml": variables,
            "lab/group_vars/sparks.yml": lab.encrypted(whole),
            "token.txt": lab.encrypted(f"{SECRET}-lookup\n"),
            "past.json": json.dumps({"n1": {"args": [[]], "env": [{"GONE": f"{SECRET}-old"}]}}),
            "engine.log": f"our-model failed: {' '.join(f'{SECRET}-{part}' for part in parts)}",
        }
    )
    output = deploy(lab, "lab.py", "serve.py", "-y", "--debug", "-vvv", **VAULT)
    assert SECRET not in output
    assert f"our-model failed:{' ****' * len(parts)}" in output
    for name in "ABCDEFG":
        assert f"variable added: {name}=****\n" in output
    assert "variable added: SHOWN=in-the-open" in output
    assert "flag added: --max-num-seqs 4" in output
    assert lab.hosts(**VAULT)["n1"]["data"]["sparkfleet_engine_args"] == "**********"


def test_a_value_from_the_vault_is_kept_off_the_engines_command_line(lab):
    variables = f'name: {lab.inline(SECRET)}\nsparkfleet_engine_args: "--chat-template {{{{ name }}}}"\n'
    lab.write({"lab/group_vars/all.yml": variables})
    assert "sparkfleet_engine_args: holds a value from the vault" in lab.refusal(**VAULT)


@pytest.mark.parametrize("env", [{}, {"ANSIBLE_VAULT_PASSWORD_FILE": "gone"}])
def test_stopping_needs_no_vault_and_finds_a_root_that_is_named_in_it(lab, env):
    variables = f"""\
sparkfleet_api_host: 0.0.0.0
sparkfleet_api_key: "{{{{ vault_key }}}}"
ansible_become_password: {lab.inline(SECRET)}
"""
    lab.write(
        {
            "lab/group_vars/all.yml": variables,
            "lab/group_vars/sparks.yml": lab.encrypted(f"vault_key: {SECRET}\nsparkfleet_root: /data/x\n"),
            "past.json": json.dumps({f"n{number}": {"root": "/data/x"} for number in (1, 2, 3, 4)}),
        }
    )
    deploy(lab, "lab.py", "stop.py", "-y", **env)
    assert (lab.root / "calls.log").read_text().count("change /data/x\n") == 4
    assert "vault cannot be opened" in deploy(lab, "lab.py", "serve.py", "-y", status=2, **env)


def test_a_stop_that_reaches_no_host_fails(lab):
    refusal = """
from sparkfleet.remote import channel, login
def refuse(*arguments):
    raise channel.Unreachable("sudo wants a password")
login.open_channel = refuse
"""
    lab.write({"stop.py": refusal + DEPLOY.format("stop")})
    assert "n1: sudo wants a password" in deploy(lab, "plain.py", "stop.py", "-y", status=1)


def test_stopping_goes_to_the_root_that_serves_and_not_to_one_that_was_named_since(lab):
    lab.write({"past.json": json.dumps({"n1": {"root": "/data/x"}})})
    deploy(lab, "plain.py", "stop.py", "-y", "--data", "sparkfleet_root=/data/new")
    assert "n1 change /data/x\n" in (lab.root / "calls.log").read_text()


def test_the_stack_is_that_of_the_inventorys_lab_wherever_the_run_starts(lab):
    stack = 'format = 1\nmachine = "aarch64"\npython = "3.12"\n[engine]\nargs = ["--headless"]\n'
    lab.write({"mine/inventories/hosts.py": HEAD_LAST, "mine/inventories/stacks/gb10.toml": stack})
    assert "--headless" in deploy(lab, "mine/inventories/hosts.py", "serve.py", "--dry", status=1)


def test_a_deploy_that_was_taken_for_a_stop_does_not_go_on_without_the_vault(lab):
    lab.write(
        {
            "lab/group_vars/all.yml": f"sparkfleet_api_key: {lab.inline(SECRET)}\n",
            "serve.py": f"# Undone by serving.stop.\n{DEPLOY.format('serve')}",
        }
    )
    assert "vault cannot be opened" in deploy(lab, "lab.py", "serve.py", "-y", status=1)
    assert calls(lab, "change") == []


def test_stopping_needs_the_vault_if_a_hosts_address_is_in_it(lab):
    lab.write({"lab/host_vars/n2.yml": f"ansible_host: {lab.inline('192.0.2.2')}\n"})
    assert "n2: ansible_host: " in deploy(lab, "lab.py", "stop.py", "-y", status=2)


@pytest.mark.parametrize("root", ["/opt/sparkfleet", '/data/it\'s "my" 5% \\ $HOME'])
def test_the_root_is_read_back_from_the_unit(root):
    assert units.root_in(units.render(Layout(Path(root)))[units.WATCH]) == root


def test_importing_the_roles_does_not_patch_python_for_gevent():
    code = "import sparkfleet.release.apply, sparkfleet.stages, sys; sys.exit('pyinfra_cli' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
