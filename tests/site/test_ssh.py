"""Real logins to a sandbox host, with the settings that people keep in ~/.ssh and in inventories."""

import shlex
import shutil
import subprocess

import pytest
import yaml

from sparkfleet.sandbox.host import generate_key

PASSWORD = "it's $ecret 0451"
WHO = """
from sparkfleet.release.apply import apply
from sparkfleet.release.plan import Note, role

@role("Who")
def who(run):
    for node in run.nodes:
        yield Note(f"{node.name} is reached at {node.facts['ssh_address']}")

apply(who)
"""


@pytest.fixture(scope="module")
def lab(new_module_lab):
    return new_module_lab()


class Controller:
    """An operator's ~/.ssh, in a folder with an awkward name."""

    def __init__(self, lab, folder):
        self.lab, self.folder = lab, folder / "it's my $5"
        self.folder.mkdir()
        self.key = shutil.copy(lab.folder / "id_ed25519", self.folder / "key")
        self.known_hosts = self.folder / "known_hosts"
        self.known_hosts.write_text("".join(f"{host.address} {host.public_key}\n" for host in lab.hosts))
        self.config = ""
        self.variables = {"ansible_user": "spark", "ansible_ssh_private_key_file": str(self.key)}
        self.hosts = {host.name: {"ansible_host": host.address} for host in lab.hosts}

    def run(self, *argv, **options):
        config, inventory = self.folder / "config", self.folder / "hosts.yml"
        config.write_text(f'{self.config}\nHost *\n  UserKnownHostsFile "{self.known_hosts}"\n')
        common = {"ansible_ssh_common_args": shlex.join(["-F", str(config)]), "sparkfleet_stack": "sandbox"}
        group = {"hosts": self.hosts, "vars": common | self.variables}
        inventory.write_text(yaml.safe_dump({"sparks": group}))
        env = {"ANSIBLE_INVENTORY": inventory, "ANSIBLE_SSH_ARGS": "-C", "SSH_AUTH_SOCK": ""}
        return self.lab.run(*argv, env=env, check=False, timeout=120, **options)

    def login(self, *args, command='echo "from=${SSH_CONNECTION%% *}."'):
        return self.run("pyinfra", "inventories/lab.py", "-y", *args, "exec", "--", command)


@pytest.fixture
def controller(lab, tmp_path):
    return Controller(lab, tmp_path)


def test_aliases_keys_and_jump_hosts_come_from_the_ssh_config(lab, controller):
    one, two, three, four = (host.address for host in lab.hosts)
    generate_key(controller.folder / "unrelated")
    subprocess.run(["ssh-keygen", "-H", "-f", controller.known_hosts], check=True, capture_output=True)
    authority = f"@cert-authority *.example {lab.hosts[0].public_key}\n"
    controller.known_hosts.write_text(authority + controller.known_hosts.read_text())
    controller.hosts, controller.variables = dict.fromkeys("abcd"), {"ansible_python_interpreter": "python3"}
    controller.config = f"""
Host a
  HostName {one}
Host b
  HostName {two}
  ProxyJump a
Host c
  HostName {three}
  ProxyJump spark@{one}:22,{two}
Host d
  HostName {four}
  ProxyCommand ssh -F {shlex.quote(str(controller.folder / "config"))} -W %h:%p a
Match all
  User spark
  IdentityFile "{controller.folder}/unrelated"
  IdentityFile "{controller.key}"
"""
    done = controller.login()
    assert done.returncode == 0, done.stdout
    for name, last_hop in (("b", one), ("c", two), ("d", one)):
        assert f"[{name}] from={last_hop}." in done.stdout


def test_much_data_passes_a_jump_host(lab, controller):
    controller.config = (
        f'Host gate\n  HostName {lab.hosts[0].address}\n  User spark\n  IdentityFile "{controller.key}"'
    )
    controller.hosts["spark-2"]["ansible_ssh_extra_args"] = "-J gate"
    (data := controller.folder / "data").write_bytes(bytes(range(256)) * 32768)
    put = ("files.put", f"src={data}", "dest=/tmp/data")
    done = controller.run("pyinfra", "inventories/lab.py", "-y", "--limit", "spark-2", *put)
    assert done.returncode == 0, done.stdout
    expected = subprocess.run(["sha256sum", data], capture_output=True, text=True).stdout[:64]
    assert lab.on("spark-2", "sha256sum", "/tmp/data").stdout[:64] == expected


def test_a_jump_host_that_refuses_says_why(lab, controller):
    controller.hosts["spark-2"]["ansible_ssh_extra_args"] = f"-J {lab.hosts[0].address}:2"
    done = controller.login("--limit", "spark-2")
    assert done.returncode == 1
    assert "port 2: Connection refused" in done.stdout and "Traceback" not in done.stdout


def test_unknown_and_changed_host_keys_are_refused(lab, controller):
    one, two, three, _ = lab.hosts
    controller.known_hosts.write_text(f"{one.address} {one.public_key}\n{two.address} {three.public_key}\n")
    done = controller.login()
    assert done.returncode == 1 and "Traceback" not in done.stdout
    assert done.stdout.count("] from=") == done.stdout.count("[spark-1] from=") > 0
    assert f"Host key for {two.address} does not match" in done.stdout
    assert f"No host key for {three.address}" in done.stdout

    controller.config = "StrictHostKeyChecking accept-new"
    done = controller.login()
    assert "[spark-3] from=" in done.stdout and "[spark-2] from=" not in done.stdout
    assert f"{three.address} {' '.join(three.public_key.split()[:2])}" in controller.known_hosts.read_text()


def test_a_key_with_a_passphrase_is_taken_from_the_agent(controller):
    lock = shlex.join(["ssh-keygen", "-q", "-p", "-P", "", "-N", "passphrase", "-f", str(controller.key)])
    login = "pyinfra inventories/lab.py -y --limit spark-1 exec -- 'echo user=$USER'"
    done = controller.run(
        "ssh-agent", "sh", "-ec", f"ssh-add {shlex.quote(str(controller.key))}; {lock}; {login}"
    )
    assert done.returncode == 0 and "user=spark" in done.stdout, done.stdout


def test_a_missing_key_file_is_named(controller):
    controller.variables["ansible_ssh_private_key_file"] = "no-such-key"
    done = controller.login()
    assert done.returncode != 0 and "no-such-key" in done.stdout and "Traceback" not in done.stdout


def test_sudo_gets_the_become_password_and_ansible_works_on_the_same_inventory(lab, controller):
    lab.on("spark-2", "useradd -m -s /bin/sh ops && cp -r ~spark/.ssh ~ops/ && chown -R ops ~ops")
    lab.on("spark-2", "chpasswd", input=f"ops:{PASSWORD}\n")
    lab.on("spark-2", "echo 'ops ALL=(ALL) ALL' > /etc/sudoers.d/ops")
    (deploy := controller.folder / "who.py").write_text(WHO)
    command = ("pyinfra", "inventories/lab.py", deploy, "--dry", "--debug", "-vvv")
    controller.hosts["spark-2"]["ansible_user"] = "ops"
    done = controller.run(*command)
    assert done.returncode == 1 and "Set ansible_become_password" in done.stdout

    controller.hosts["spark-2"]["ansible_become_password"] = PASSWORD
    done = controller.run(*command)
    assert done.returncode == 0, done.stdout
    assert f"spark-2 is reached at {lab.hosts[1].address}" in done.stdout and "ecret 0451" not in done.stdout
    assert controller.run("ansible", "all", "-m", "ping", "--become").stdout.count('"pong"') == 4
