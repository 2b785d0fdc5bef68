"""inventories/lab.py under the real pyinfra and ansible-core. `debug-inventory` connects to nothing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sparkfleet.sandbox.host import generate_key
from sparkfleet.site.project import template_dir

pytestmark = pytest.mark.slow

BIN = Path(sys.executable).parent
SECRET = "hunter2-0451"
FOUR = "[sparks]\nspark-[1:4]\n"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


class Project:
    def __init__(self, root):
        self.root = root
        outside = ("ANSIBLE_", "SPARKFLEET_", "HF_", "SSH_")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(outside)} | {"HOME": str(root)}
        self.write({"lab.py": (template_dir() / "inventories/lab.py").read_text(), ".ssh/config": ""})

    def write(self, files):
        for name, content in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    def run(self, tool, *args, input="", **env):
        options = {"cwd": self.root, "env": self.env | env, "capture_output": True, "text": True}
        return subprocess.run([BIN / tool, *args], input=input, **options)

    def hosts(self, *args, **env):
        done = self.run("pyinfra", "lab.py", "debug-inventory", "--json", *args, **env)
        assert done.returncode == 0, done.stderr
        assert SECRET not in done.stdout + done.stderr
        return {host["name"]: host for host in json.loads(done.stdout)}

    def refusal(self, *args, **env):
        done = self.run("pyinfra", "lab.py", "debug-inventory", *args, **env)
        assert done.returncode == 2, done.stderr
        assert "Traceback" not in done.stderr and SECRET not in done.stdout + done.stderr
        return done.stderr


def column(hosts, key):
    return [host["data"].get(key) for host in hosts.values()]


def test_the_shipped_example_is_valid(project):
    hosts = project.hosts(ANSIBLE_INVENTORY=str(template_dir() / "inventories/lab"))
    assert column(hosts, "ssh_hostname") == [f"192.0.2.1{n}" for n in (1, 2, 3, 4)]
    assert column(hosts, "ssh_strict_host_key_checking") == ["yes"] * 4


INI = """\
[web]
www ansible_connection=local sparkfleet_nonsense=1
[left]
spark-[01:02] ansible_port=2222
[right]
spark-03
spark-04 ansible_host=192.0.2.4
[sparks:children]
left
right
[sparks:vars]
ansible_user=ops
"""
YAML = """\
web: {hosts: {www: {ansible_connection: local, sparkfleet_nonsense: 1}}}
sparks:
  vars: {ansible_user: ops}
  children:
    left:
      hosts:
        spark-[01:02]: {ansible_port: 2222}
    right:
      hosts:
        spark-03:
        spark-04: {ansible_host: 192.0.2.4}
"""
VARIABLES = {
    "lab/group_vars/all.yml": 'models: /srv/my models\nunrelated: "{{ never_defined }}"\n',
    "lab/group_vars/sparks/main.yml": """\
sparkfleet_model: "{{ models }}/glm"
sparkfleet_api_port: "{{ hostvars[groups.left[0]].ansible_port + 1 }}"
sparkfleet_served_name: "{{ lookup('env', 'NAME') }}"
""",
    "lab/host_vars/spark-03.yml": "sparkfleet_rank: 0\nansible_ssh_private_key_file: ~/my key\n",
}


@pytest.mark.parametrize(
    ("name", "text"),
    [("hosts.ini", INI.replace("\n", "\r\n")), ("hosts.yml", f"\ufeff{YAML}")],
    ids=["ini", "yaml"],
)
def test_an_inventory_as_ansible_users_write_it(project, name, text):
    project.write({f"lab/{name}": text, **VARIABLES})
    generate_key(project.root / "my key")
    hosts = project.hosts("--limit", "left", "--limit", "spark-0[34]", NAME="glm é", LC_ALL="C")
    assert list(hosts) == ["spark-01", "spark-02", "spark-03", "spark-04"]
    assert column(hosts, "ssh_hostname") == ["spark-01", "spark-02", "spark-03", "192.0.2.4"]
    assert column(hosts, "ssh_port") == [2222, 2222, 22, 22]
    assert column(hosts, "ssh_user") == ["ops"] * 4
    assert column(hosts, "ssh_key") == [None, None, f"{project.root}/my key", None]
    assert column(hosts, "sparkfleet_rank") == [None, None, 0, None]
    data = hosts["spark-04"]["data"]
    assert [data[f"sparkfleet_{key}"] for key in ("model", "api_port", "served_name")] == [
        *("/srv/my models/glm", 2223, "glm é")
    ]
    assert sorted(hosts["spark-04"]["groups"]) == ["lab", "right", "sparks"]
    assert "unrelated" not in data


def test_vaulted_files_and_values_are_opened_and_never_shown(project):
    project.write(
        {
            "password": "sesame\n",
            "wrong": "barley\n",
            "lab/hosts": FOUR,
            "lab/group_vars/all.yml": f"vault_key: {SECRET}-key\nansible_become_pass: {SECRET}-sudo\n",
        }
    )
    vault = {"ANSIBLE_VAULT_PASSWORD_FILE": "password"}
    project.run("ansible-vault", "encrypt", "lab/group_vars/all.yml", **vault).check_returncode()
    arguments = ("encrypt_string", "--stdin-name", "sparkfleet_hub_token")
    inline = project.run("ansible-vault", *arguments, input=f"{SECRET}-hub\n", **vault).stdout
    rest = 'sparkfleet_api_key: "{{ vault_key }}"\nsparkfleet_engine_env: {TOKEN: "{{ vault_key }}"}\n'
    project.write({"lab/group_vars/sparks.yml": f"{inline}\n{rest}"})
    assert set(column(project.hosts("--debug", **vault), "sparkfleet_api_key")) == {"**********"}

    show = """
from sparkfleet.site.fleet import load_fleet
from sparkfleet.site.inventory import ansible_groups
hosts = dict(ansible_groups("lab.py")["sparks"])
settings = load_fleet(hosts)[0].members["spark-2"]
secrets = settings.api_key, settings.hub_token, hosts["spark-2"]["become_password"]
print(*(secret.get_secret_value() for secret in secrets), settings.engine_env["TOKEN"])
"""
    opened = project.run("python", "-c", show, **vault).stdout.split()
    assert opened == [f"{SECRET}-{name}" for name in ("key", "hub", "sudo", "key")]
    assert "vault cannot be opened" in project.refusal(ANSIBLE_VAULT_PASSWORD_FILE="wrong")
    (project.root / "lab/group_vars/all.yml").write_text("vault_key: plain\n")
    assert (
        "sparkfleet_hub_token: " in (message := project.refusal())
        and "ANSIBLE_VAULT_PASSWORD_FILE" in message
    )


def test_all_mistakes_come_at_once(project):
    project.write(
        {
            "lab/hosts": "[sparks]\nspark-[1:4]\nspark-2\nfifth\nsixth ansible_ssh_extra_args=-oNonsense=1\n",
            "lab/group_vars/sparks.yml": "sparkfleet_modle: x\nsparkfleet_model_revision: 1234567\n"
            "sparkfleet_keep: 1\nsparkfleet_keep: 2\n",
            ".ssh/config": "Host fifth\n  HostName spark-1\n",
        }
    )
    message = project.refusal()
    for part in (
        "spark-2 is listed twice",
        "sparks.yml:4: sparkfleet_keep is there twice",
        "fifth: one machine is listed twice: spark-1",
        "sixth: ssh refuses its settings",
        "Did you mean sparkfleet_model?",
        "sparkfleet_model_revision: expected text, but it was read as a number",
        "exactly four hosts, and this has 6",
    ):
        assert message.count(part) == 1, message


def test_values_that_cannot_be_read_are_named(project):
    bomb = "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 6))
    variables = f"""\
sparkfleet_model: "{{{{ modles }}}}"
ansible_become_password: "{{{{ a {SECRET}"
ansible_port: ssh
ansible_connection: local
a0: &a0 x
{bomb}sparkfleet_engine_args: *a5
"""
    hosts = "sparks:\n  hosts:\n    a:\n    a:\n  var:\n    sparkfleet_keep: 1\n"
    project.write({"lab/hosts.yml": hosts, "lab/group_vars/all.yml": variables})
    message = project.refusal()
    for part in (
        "hosts.yml:4: a is listed twice",
        "has a key var",
        "all.yml:1: 'modles' is undefined",
        "all.yml:2: not a valid template",
        "ansible_port: expected a whole number",
        "ansible_connection is local",
        "sparkfleet_engine_args: holds over 10000 values",
    ):
        assert part in message


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "lab: no such inventory"),
        ({"lab/hosts": "[spark]\na\n"}, "Did you mean sparks where it says spark?"),
        ({"lab/hosts": f"\ufeff{FOUR}"}, "byte order mark"),
        ({"lab/hosts": FOUR.encode("utf-16")}, "not UTF-8"),
        ({"lab/hosts": f"{FOUR}a ansible_become_pass=my {SECRET}\n"}, "hosts:3: Expected key=value"),
        ({"lab/hosts": f"{FOUR}a ansible_become_pass='{SECRET}\n"}, "hosts:3: a host's line: No closing"),
        ({"lab/hosts": "[sparks]\nspark-[1:2000]\n"}, "Check its host ranges"),
        ({"lab/hosts.yml": "sparks:\n  hosts:\n    - a\n"}, "must be a mapping"),
        ({"lab/hosts": FOUR, "lab/group_vars/all.yml": f"a: 1\nkey: '{SECRET}' b\n"}, "all.yml:2: YAML"),
    ],
)
def test_a_file_that_cannot_be_read(project, files, message):
    project.write(files)
    assert message in project.refusal()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["--limit", "spark-1", "--limit", "sprak-2"],
            "sprak-2 matches no host or group. Did you mean spark-2?",
        ),
        (["--exclude", "sparks"], "leaves no host"),
        (["--data", "sparkfleet_api_host=0.0.0.0"], "needs a key"),
    ],
)
def test_the_command_line_is_checked_too(project, arguments, message):
    project.write({"lab/hosts": FOUR})
    assert message in project.refusal(*arguments)
