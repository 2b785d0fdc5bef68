"""Real logins to sandbox hosts, with the settings that people keep in ~/.ssh and in inventories."""

import os
import pty
import re
import select
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from sparkfleet.sandbox import machine
from sparkfleet.sandbox.host import generate_key
from sparkfleet.site.stack import load_stack
from tests.sandbox.lab import PROJECT, wait_until
from tests.sandbox.snapshot import Snapshot
from tests.site.ssh_controller import PASSPHRASE, PASSWORD, WHO, Controller, keygen
from tests.sync.support import Site, write_model

PROJECT_FOLDERS = ("roles", "runtime", "inventories", "deploys")
HINT = """
import pathlib, shlex
from sparkfleet.release.apply import apply
from sparkfleet.release.plan import Note, role
from sparkfleet.remote.openssh import tunnel_command

@role("Hint")
def hint(run):
    pathlib.Path("hint").write_text(shlex.join(tunnel_command(run.nodes[0], "2200:127.0.0.1:22")))
    yield Note("written")

apply(hint)
"""
OWN_OPERATIONS = """
from io import StringIO
from pyinfra import host
from pyinfra.facts.server import Hostname
from pyinfra.operations import files, server

sudo = {"_sudo": True, "_sudo_password": open("password").read()}
server.shell(f"echo {host.get_fact(Hostname)} > fact; cat >> fact", _stdin="from stdin")
server.shell("test -t 0 && id -un > /root/on-terminal", _get_pty=True, **sudo)
server.shell("cat > /root/fed; sleep 1", _stdin="fed", **sudo)
files.put("data", "/root/data", **sudo)
files.get("/root/data", "fetched", **sudo)
files.put("data", "it's data")
files.get("it's data", "fetched again")
files.template(StringIO("I am {{ host.name }}"), "rendered")
files.rsync("tree/", "tree", flags=["-r"])
server.shell("sleep 60", _timeout=1, _ignore_errors=True)
"""


def lend_the_controller(host):
    if host.name == "spark-1":
        host.binds["/mirror/libraries"] = Path(sysconfig.get_path("purelib"))
        host.binds |= {f"/mirror/project/{name}": PROJECT / name for name in PROJECT_FOLDERS}


@pytest.fixture(scope="module")
def bare(new_module_lab):
    """Each host also has the user ops, who has a password for SSH and for sudo."""
    stack = load_stack(PROJECT / "inventories/stacks/sandbox.toml")
    lab = new_module_lab(prepare=lend_the_controller, packages=stack.packages)
    for host in lab.hosts:
        lab.on(host.name, "useradd -m -s /bin/sh ops && echo 'ops ALL=(ALL) ALL' > /etc/sudoers.d/ops")
        lab.on(host.name, "chpasswd", input=f"ops:{PASSWORD}\n")
    return Snapshot(lab)


@pytest.fixture
def lab(bare, borrow):
    return borrow(bare)


@pytest.fixture
def controller(lab, tmp_path):
    return Controller(lab, tmp_path)


def succeeded(done):
    assert done.returncode == 0, done.stdout
    return done.stdout


def reached(done):
    """The hosts whose agents answered who.py."""
    return set(re.findall(r"(\S+) is \S+, by ", succeeded(done)))


def command_lines():
    lines = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            lines.append(file.read_bytes().decode(errors="replace"))
    return lines


def logins(lab, host):
    return int(lab.on(host, "journalctl --sync; journalctl -t sshd | grep -c Accepted").stdout)


def test_aliases_keys_and_jump_hosts_come_from_the_ssh_config(lab, controller):
    one, two, three, four = (host.address for host in lab.hosts)
    generate_key(controller.folder / "unrelated")
    keygen("-H", "-f", controller.known_hosts)
    controller.hosts, controller.variables = dict.fromkeys("abcd"), {"ansible_python_interpreter": "python3"}
    # OpenSSH does not quote the name of a config file that it hands to the ssh for a jump host.
    (plain := controller.folder.parent / "config").symlink_to(controller.folder / "config")
    controller.variables["ansible_ssh_extra_args"] = f"-F {plain}"
    (included := controller.folder.parent / "included").write_text(f"Host a\n  HostName {one}\n")
    controller.config = f"""
Include {included}
Match originalhost b exec true
  HostName {two}
  ProxyJump a
Host c
  HostName {three}
  ProxyJump spark@{one}:22,{two}
Host d
  HostName {four}
  ProxyCommand ssh -F {plain} -W %h:%p a
  RequestTTY force
  RemoteCommand tmux
Match all
  User spark
  IdentityFile "{controller.folder}/unrelated"
  IdentityFile "{controller.key}"
"""
    output = succeeded(controller.login())
    for name, last_hop in (("b", one), ("c", two), ("d", one)):
        assert f"[{name}] from={last_hop}." in output


def test_certificates_vouch_for_the_user_and_the_host(lab, controller, request):
    authority, user_key, host_key = (controller.folder / name for name in ("ca", "user", "host.pub"))
    generate_key(authority)
    generate_key(user_key)
    host_key.write_text(lab.hosts[0].public_key)
    keygen("-s", authority, "-I", "user", "-n", "spark", f"{user_key}.pub")
    keygen("-s", authority, "-I", "host", "-h", "-n", lab.hosts[0].address, host_key)
    trusted = Path(f"{authority}.pub").read_text()
    lab.on("spark-1", "cat > /etc/ssh/ca.pub", input=trusted)
    lab.on("spark-1", "cat > /etc/ssh/host-cert.pub", input=(controller.folder / "host-cert.pub").read_text())
    settings = "TrustedUserCAKeys /etc/ssh/ca.pub\nHostCertificate /etc/ssh/host-cert.pub\n"
    forget = "rm -f /etc/ssh/sshd_config.d/ca.conf && systemctl restart ssh"
    request.addfinalizer(lambda: lab.on("spark-1", forget))
    lab.on("spark-1", "cat > /etc/ssh/sshd_config.d/ca.conf && systemctl restart ssh", input=settings)
    controller.known_hosts.write_text(f"@cert-authority * {trusted}")
    controller.variables["ansible_ssh_private_key_file"] = str(user_key)
    assert "[spark-1] from=" in succeeded(controller.login("--limit", "spark-1"))


def test_another_agent_signs_for_the_key_that_a_public_file_names(controller):
    """The agent offers more keys than sshd lets a login try."""
    socket = controller.folder.parent / "agent"
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            wait_until(socket.exists)
            keys = [controller.folder / f"other-{number}" for number in range(7)]
            for key in keys:
                generate_key(key)
            env = os.environ | {"SSH_AUTH_SOCK": str(socket)}
            controller.config = f"IdentityAgent {socket}"
            subprocess.run(["ssh-add", "-q", *keys], env=env, check=True)
            assert succeeded(controller.login()).count("from=10.77.0.1.") == 4

            subprocess.run(["ssh-add", "-q", controller.key], env=env, check=True)
            public = shutil.copy(controller.lab.folder / "id_ed25519.pub", controller.folder / "only.pub")
            del controller.variables["ansible_ssh_private_key_file"]
            controller.config += f'\nIdentitiesOnly yes\nIdentityFile "{public}"'
            assert succeeded(controller.login()).count("from=10.77.0.1.") == 4
        finally:
            agent.terminate()


def test_a_node_knows_its_lan_address_whichever_way_the_controller_comes(lab, controller, request):
    one, two, three, four = lab.hosts

    def ip(namespace, line):
        machine.sudo("ip", "-netns", namespace, *line.split())

    ip(lab.hub, "address add fd77::1/64 dev management nodad")
    request.addfinalizer(lambda: ip(lab.hub, "address delete fd77::1/64 dev management"))
    ip(one.namespace, "address add fd77::11/64 dev eth0 nodad")
    request.addfinalizer(lambda: ip(one.namespace, "address delete fd77::11/64 dev eth0"))
    ip(lab.hub, f"link add tailnet type veth peer name tailscale0 netns {two.namespace}")
    request.addfinalizer(lambda: ip(lab.hub, "link delete tailnet"))
    ends = [(lab.hub, "tailnet", "100.64.0.1"), (two.namespace, "tailscale0", "100.64.0.12")]
    for namespace, link, address in ends:
        ip(namespace, f"address add {address}/10 dev {link}")
        ip(namespace, f"link set {link} up")
    gate = shlex.join(["ssh", "-W", "127.0.0.1:22", three.name])
    controller.hosts["spark-1"]["ansible_host"] = "fd77::11"
    controller.hosts["spark-2"]["ansible_host"] = "100.64.0.12"
    controller.hosts["spark-3"]["ansible_ssh_extra_args"] = shlex.join(["-o", f"ProxyCommand={gate}"])
    controller.config = "StrictHostKeyChecking accept-new"
    output = succeeded(controller.pyinfra("who.py"))
    for host, entry in ((one, "fd77::11"), (two, "100.64.0.12"), (three, "127.0.0.1"), (four, four.address)):
        assert f"{host.name} is {host.address}, by {entry}." in output


def test_the_hint_at_a_tunnel_is_a_command_that_works(lab, controller):
    controller.hosts = {f"alias-{name}": data for name, data in controller.hosts.items()}
    (controller.folder / "hint.py").write_text(HINT)
    succeeded(controller.pyinfra("hint.py"))
    with controller.start("sh", "-c", f"exec {(controller.folder / 'hint').read_text()}") as tunnel:
        try:
            scan = ("ssh-keyscan", "-p", "2200", "127.0.0.1")
            wait_until(lambda: lab.hosts[0].public_key.split()[1] in lab.run(*scan, check=False).stdout, 20)
        finally:
            lab.signal(tunnel, signal.SIGTERM)


def test_failed_logins_name_their_cause_and_leave_the_other_hosts_alone(lab, controller):
    one, two, three, four = lab.hosts
    controller.known_hosts.write_text(f"{one.address} {one.public_key}\n{two.address} {three.public_key}\n")
    jump = f"ProxyCommand=ssh -p 2 -W %h:%p {one.address}"
    controller.hosts["spark-4"]["ansible_ssh_extra_args"] = shlex.join(["-o", jump])
    done = controller.login()
    assert done.returncode == 1
    assert done.stdout.count("] from=") == done.stdout.count("[spark-1] from=") > 0
    assert re.search(rf"spark-2.*Host key for {two.address} has changed.*ssh-keygen -R", done.stdout)
    assert re.search(r"spark-3.*authenticity of host.*log in once with ssh", done.stdout)
    assert re.search(r"spark-4.*port 2: Connection refused", done.stdout)

    controller.config = "StrictHostKeyChecking accept-new"
    controller.hosts["spark-1"]["ansible_ssh_private_key_file"] = "no-such-key"
    controller.hosts["spark-1"]["ansible_ssh_extra_args"] = "-oPasswordAuthentication=no"
    (exposed := controller.folder / "exposed").write_text(Path(controller.key).read_text())
    exposed.chmod(0o644)
    controller.hosts["spark-4"] = {"ansible_host": four.address, "ansible_ssh_private_key_file": str(exposed)}
    output = controller.login().stdout
    assert "[spark-3] from=" in output and "[spark-2] from=" not in output
    assert three.public_key.split()[1] in controller.known_hosts.read_text()
    assert re.search(r"spark-1.*no-such-key.*Permission denied", output)
    assert re.search(r"spark-4.*bad permissions.*'s password\". No answer came from a terminal", output)


def test_askpass_is_asked_once_for_a_key_and_once_for_each_password_and_host_key(lab, controller):
    asked = controller.answer_by_askpass()
    controller.lock_key()
    controller.known_hosts.write_text("")
    for name in ("spark-3", "spark-4"):
        controller.hosts[name] |= {"ansible_user": "ops", "ansible_become_password": PASSWORD}
    before = logins(lab, "spark-3")
    assert len(reached(controller.pyinfra("who.py"))) == 4
    questions = asked.read_text()
    assert [questions.count(word) for word in ("authenticity", "passphrase", "password")] == [4, 1, 2]
    assert logins(lab, "spark-3") == before + 1


def test_a_jump_host_gets_its_own_password_however_long_askpass_takes(lab, controller):
    asked = controller.answer_by_askpass(seconds=3)
    gate = f"ProxyCommand=ssh -oBatchMode=no -W %h:%p ops@{lab.hosts[0].address}"
    arguments = shlex.join(["-o", gate, "-oConnectTimeout=2"])
    controller.hosts["spark-2"] |= {"ansible_ssh_extra_args": arguments, "ansible_password": "the node's"}
    assert f"from={lab.hosts[0].address}." in succeeded(controller.login("--limit", "spark-2"))
    assert asked.read_text() == f"ops@{lab.hosts[0].address}'s password: \n"


def test_a_terminal_is_asked_one_question_at_a_time_and_shows_no_answer(controller):
    controller.lock_key()
    for name in ("spark-3", "spark-4"):
        controller.hosts[name]["ansible_user"] = "ops"
    ours, theirs = pty.openpty()
    ends = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    login = ("pyinfra", controller.inventory, "-y", "exec", "--", "echo user=$USER")
    shown, typed = "", []
    passwords = ["wrong", PASSWORD, PASSWORD]
    with controller.start("setsid", "--wait", "--ctty", *login, **ends) as process:
        os.close(theirs)
        with suppress(OSError):  # A terminal that nobody holds any more cannot be read.
            while select.select([ours], [], [], 60)[0]:
                shown += os.read(ours, 4096).decode()
                if question := re.search(r"(passphrase for key .*|'s password): $", shown):
                    typed.append(PASSPHRASE if "passphrase" in question[0] else passwords.pop(0))
                    os.write(ours, f"{typed[-1]}\n".encode())
        os.close(ours)
    assert process.returncode == 0, shown
    assert sorted(typed) == sorted([PASSPHRASE, "wrong", PASSWORD, PASSWORD])
    assert shown.count("user=ops") == 2 and "0451" not in shown


def test_passwords_come_from_the_inventory_and_ansible_works_on_the_same_one(lab, controller):
    command = ("who.py", "--dry", "--debug", "-vvv")
    controller.hosts["spark-2"] |= {"ansible_user": "ops", "ansible_password": "mistaken"}
    assert "the inventory or the command line gives was refused" in controller.pyinfra(*command).stdout

    controller.hosts["spark-2"]["ansible_password"] = PASSWORD
    done = controller.pyinfra(*command)
    assert done.returncode == 1 and "Set ansible_become_password" in done.stdout

    controller.hosts["spark-2"]["ansible_become_password"] = PASSWORD
    assert f"spark-2 is {lab.hosts[1].address}" in succeeded(controller.pyinfra(*command))
    controller.env["ANSIBLE_SSH_ARGS"] = "-oControlMaster=no"
    assert controller.run("ansible", "spark-1", "-m", "ping", "--become").stdout.count('"pong"') == 1


@pytest.mark.parametrize(
    "first_lines",
    ["", "from sparkfleet.release.command_line import take_over\ntake_over()"],
    ids=["bare", "take_over"],
)
def test_a_plain_inventory_logs_in_by_pyinfras_data_and_flags(lab, controller, first_lines):
    known_hosts = controller.folder / "new_hosts"
    known_hosts.touch()
    data = {"ssh_known_hosts_file": str(known_hosts), "_sudo_password": PASSWORD}
    controller.use_plain_inventory(data, first_lines)
    controller.lock_key()
    by_key = ("--user", "spark", "--port", "22", "--key", controller.key, "--ssh-key-password", PASSPHRASE)
    for flags in (by_key, ("--user", "ops", "--ssh-password", PASSWORD)):
        assert len(reached(controller.pyinfra(*flags, "who.py"))) == 4
    assert lab.hosts[3].public_key.split()[1] in known_hosts.read_text()


def test_own_operations_share_one_login_and_show_no_password_to_the_controllers_processes(lab, controller):
    lab.install("spark-2", "rsync")
    data = bytes(range(256)) * 32768
    (controller.folder / "data").write_bytes(data)
    (controller.folder / "tree").mkdir()
    (controller.folder / "tree/leaf").write_text("leaf\n")
    (controller.folder / "password").write_text(PASSWORD)
    (controller.folder / "own.py").write_text(OWN_OPERATIONS + WHO)
    passwords = dict.fromkeys(("ansible_password", "ansible_become_password"), PASSWORD)
    controller.hosts["spark-2"] |= {"ansible_user": "ops", **passwords}
    before = logins(lab, "spark-2")
    clients = set()
    with controller.start("pyinfra", controller.inventory, "-y", "--limit", "spark-2", "own.py") as process:
        while process.poll() is None:
            clients.update(line for line in command_lines() if "/tmp/sparkfleet-ssh-" in line)
        output = process.stdout.read()
    assert process.returncode == 0 and "timed out" in output, output
    assert any("dd bs=1" in line for line in clients) and not any("0451" in line for line in clients)
    assert logins(lab, "spark-2") == before + 1
    for name in ("fetched", "fetched again"):
        assert (controller.folder / name).read_bytes() == data
    written = lab.on("spark-2", "cd ~ops; cat fact /root/on-terminal /root/fed tree/leaf rendered").stdout
    assert written.splitlines() == ["spark-2", "from stdin", "root", "fed", "leaf", "I am spark-2"]
    assert not lab.on("spark-2", "ls /tmp | grep askpass", check=False).stdout


def test_pyinfras_reboot_logs_in_again_without_asking_again(lab, controller):
    asked = controller.answer_by_askpass()
    controller.lock_key()
    # pyinfra waits for the uptime to fall, and a container has that of this machine.
    lab.on("spark-4", "echo '999999999.0 0.0' > /run/uptime && mount --bind /run/uptime /proc/uptime")
    before = lab.hosts[3].init_process()
    reboot = ("server.reboot", "delay=5", "reboot_timeout=30", "_sudo=true")
    succeeded(controller.pyinfra("--limit", "spark-4", *reboot))
    assert lab.hosts[3].init_process() not in (None, before)
    assert asked.read_text().count("passphrase") == 1


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_the_logins_end_with_the_controller_and_the_users_own_master_does_not(lab, controller, number):
    own = controller.folder.parent / "own-master"
    controller.config = f"ControlMaster auto\nControlPersist 60\nControlPath {own}"
    lab.run("ssh", "-S", own, "-MNf", "spark-1", stdout=subprocess.DEVNULL)
    try:
        (controller.folder / "wait.py").write_text(f"{WHO}\nprint('waiting', flush=True)\ninput()\n")
        with controller.start("pyinfra", controller.inventory, "-y", "wait.py") as process:
            assert "waiting\n" in process.stdout
            ours = [line for line in command_lines() if str(controller.folder / "config") in line]
            folders = set(re.findall(r"/tmp/sparkfleet-ssh-\w+", "".join(ours)))
            lab.on("spark-1", "pgrep", "-f", "sparkfleet-agent-ready")
            lab.signal(process, number)
            process.wait()
        assert len(folders) == 4
        wait_until(lambda: not any(folder in line for line in command_lines() for folder in folders))
        wait_until(lambda: not any(map(os.path.exists, folders)))
        wait_until(lambda: lab.on("spark-1", "pgrep", "-f", "sparkfleet-agent-ready", check=False).returncode)
    finally:
        lab.run("ssh", "-S", own, "-O", "exit", "spark-1")


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="a host's Python 3.11 must load our libraries")
@pytest.mark.parametrize("kind", ["ansible", "plain"])
def test_rank_0_deploys_to_itself_and_uploads_a_model(lab, tmp_path, kind):
    site = Site(lab, cache=None)
    model = write_model(tmp_path / "model")
    site.place("spark-1", model, "/home/ops/model", owner="ops")
    settings = {"sparkfleet_stack": "sandbox", "sparkfleet_model": "/home/ops/model"}
    settings |= {"sparkfleet_root": site.root, "sparkfleet_wheelhouse": "/mirror/wheels"}
    peers = [host.address for host in lab.hosts[1:]]
    hosts = {"spark-1": {"ansible_connection": "local", "ansible_become_password": PASSWORD}}
    group = {"hosts": hosts | dict.fromkeys(peers), "vars": settings}
    files = {
        "hosts.yml": yaml.safe_dump({"sparks": group}, sort_keys=False),
        "plain.py": f"sparks = ({[('@local', {'_sudo_password': PASSWORD}), *peers]}, {settings})",
        "who.py": f"{WHO}\nfrom pyinfra.operations import server\nserver.shell('id -un > {kind}')",
        ".ssh/id_ed25519": (lab.folder / "id_ed25519").read_text(),
        ".ssh/known_hosts": (lab.folder / "known_hosts").read_text(),
        ".ssh/config": "User spark\n",
    }

    def as_ops(line, **options):
        return lab.on("spark-1", "runuser", "-l", "ops", "-c", f"umask 077; {line}", **options)

    for name, text in files.items():
        as_ops(f"mkdir -p .ssh; cat > {name}", input=text)
    path = "/mirror/project/roles:/mirror/project/runtime:/mirror/libraries"
    inventory = "/mirror/project/inventories/lab.py" if kind == "ansible" else "plain.py"
    pyinfra = f"PYTHONPATH={path} ANSIBLE_INVENTORY=hosts.yml python3 -m pyinfra {inventory} -y"
    before = logins(lab, "spark-1")
    assert f"is {lab.hosts[0].address}, by None." in as_ops(f"{pyinfra} who.py").stdout
    address = lab.hosts[0].address
    logged_in = f"SSH_CONNECTION='192.0.2.1 50000 {address} 22'"
    assert f"is {address}, by {address}." in as_ops(f"{logged_in} {pyinfra} who.py").stdout
    assert as_ops(f"cat {kind}").stdout == "ops\n"
    assert "uploading slowly" not in as_ops(f"{pyinfra} /mirror/project/deploys/sync.py").stdout
    site.assert_holds(model)
    assert logins(lab, "spark-1") == before
