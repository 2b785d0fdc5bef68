"""A controller that logs in to sandbox hosts with SSH settings of its own."""

import shlex
import shutil
import subprocess
from pathlib import Path

import yaml

PASSWORD = "it's $ecret 0451"
PASSPHRASE = "open sesame 0451"
WHO = """
from sparkfleet.release.apply import apply
from sparkfleet.release.plan import Note, role

@role("Who")
def who(run):
    for node in run.nodes:
        facts = node.facts
        yield Note(f"{node.name} is {facts['ssh_address']}, by {facts['entry_address']}.")

apply(who)
"""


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
        self.env = {"SSH_AUTH_SOCK": "", "SSH_ASKPASS_REQUIRE": "", "DISPLAY": "", "WAYLAND_DISPLAY": ""}
        self.inventory = Path("inventories/lab.py").absolute()
        (self.folder / "who.py").write_text(WHO)

    def start(self, *argv, **options):
        """Without a terminal, unless `argv` gets one."""
        config, inventory = self.folder / "config", self.folder / "hosts.yml"
        config.write_text(f'{self.config}\nHost *\n  UserKnownHostsFile "{self.known_hosts}"\n')
        common = {"ansible_ssh_common_args": shlex.join(["-F", str(config)]), "sparkfleet_stack": "sandbox"}
        group = {"hosts": self.hosts, "vars": common | self.variables}
        inventory.write_text(yaml.safe_dump({"sparks": group}))
        env = {"ANSIBLE_INVENTORY": inventory} | self.env
        return self.lab.popen(*argv, env=env, cwd=self.folder, start_new_session=True, **options)

    def run(self, *argv):
        with self.start(*argv) as process:
            try:
                output, _ = process.communicate("", timeout=120)
            finally:
                process.terminate()
        assert "Traceback" not in output and "0451" not in output, output
        return subprocess.CompletedProcess(argv, process.returncode, output)

    def pyinfra(self, *args):
        return self.run("pyinfra", self.inventory, "-y", *args)

    def login(self, *args, command='echo "from=${SSH_CONNECTION%% *}."'):
        return self.pyinfra(*args, "exec", "--", command)

    def lock_key(self):
        keygen("-p", "-P", "", "-N", PASSPHRASE, "-f", self.key)

    def answer_by_askpass(self, seconds=0.1):
        """Returns the log of the questions. A second one at the same time would fail at `mkdir`."""
        script = self.folder / "askpass"
        script.write_text(f"""#!/bin/sh
mkdir asking && echo "$1" | head -n1 >> asked && sleep {seconds} && rmdir asking || exit 1
case $1 in
    *passphrase*) echo {shlex.quote(PASSPHRASE)} ;;
    *password*) echo {shlex.quote(PASSWORD)} ;;
    *) echo yes ;;
esac
""")
        script.chmod(0o755)
        self.env |= {"SSH_ASKPASS": script, "SSH_ASKPASS_REQUIRE": "force"}
        return self.folder / "asked"

    def use_plain_inventory(self, data, first_lines=""):
        self.inventory = self.folder / "plain.py"
        data = {"ssh_config_file": str(self.folder / "config"), "sparkfleet_stack": "sandbox"} | data
        hosts = [(host.name, {"ssh_hostname": host.address}) for host in self.lab.hosts]
        self.inventory.write_text(f"{first_lines}\nsparks = ({hosts}, {data})\n")


def keygen(*args):
    subprocess.run(["ssh-keygen", "-q", *args], check=True, capture_output=True)
