"""A sandbox with the handles that tests need. Get one from the `new_lab` fixture, or `with started()`.

lab = new_lab(hosts=4, packages=["iputils-ping"])     # bare hosts; also fabric=, prepare=, variables=
lab = new_lab(wheels=True, model=True)                # with what a real serve.py needs
lab.on("spark-2", "cat", "/etc/hostname").stdout      # as root on a host; works with its links cut
lab.run("ssh", "spark-2", "true")                     # on the controller
lab.deploy("deploys/serve.py", "-y", variables={"sparkfleet_api_port": 8001})

`prepare(host)` runs before a host's first boot: `host.add_file(path, text, mode)`, `host.add_tree(folder)`,
`host.binds["/sys/class"] = folder`. `fabric` is `wiring.switch`, `wiring.ring` or a function like them.
"""

import atexit
import itertools
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from sparkfleet.sandbox import access, capacity, machine
from sparkfleet.sandbox.image import Image
from sparkfleet.sandbox.instance import Sandbox
from tests.forks import Forks
from tests.sandbox import agent_bytecode

PROJECT = Path(__file__).parents[2]
_PYINFRA = Path(sys.executable).with_name("pyinfra")
_DOWN = "import sys; from sparkfleet.sandbox.instance import Sandbox; Sandbox(sys.argv[1]).down()"
_numbers = itertools.count(1)
_removals = []


class Lab(Sandbox):
    def __init__(self, name=None, memory=None):
        super().__init__(name or f"test-{os.getpid()}-{next(_numbers)}", memory)
        self.variables = {}  # In every inventory that `deploy` writes.
        self.unused_snapshot = None  # See snapshot.py.
        self._pyinfra = Forks("tests.site.pyinfra_imports", wrap=lambda argv: self.command(argv, os.environ))

    def discard(self):
        """Stops the hosts now, and deletes their disks in the background: that can be a minute of waiting."""
        self._pyinfra.stop()
        self._stop()
        _removals.append(subprocess.Popen([sys.executable, "-c", _DOWN, self.name], stdin=subprocess.DEVNULL))

    def host(self, name):
        return {host.name: host for host in self.hosts}[name]

    def each(self, function):
        """Calls it with every host at once, and returns the results in their order."""
        with ThreadPoolExecutor(len(self.hosts)) as pool:
            return list(pool.map(function, self.hosts))

    def environment(self):
        # Whatever the developer's shell selects, a test must never reach real hosts.
        return {**super().environment(), "ANSIBLE_INVENTORY": str(self.inventory)}

    def popen(self, *argv, env=None, cwd=PROJECT, **options):
        """Starts a command on the controller; its output is text, with stderr in stdout."""
        env = self.environment() | {name: str(value) for name, value in (env or {}).items()}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = self.command([str(word) for word in argv], env)
        return subprocess.Popen(command, env=env, cwd=cwd, text=True, **pipes | options)

    def signal(self, process, number):
        """Signals the command behind `popen` or `start_deploy`. Unless we are root, sudo is in between."""
        target = process.pid
        while Path(f"/proc/{target}/comm").read_text() == "sudo\n":
            target = int(Path(f"/proc/{target}/task/{target}/children").read_text().split()[0])
        os.kill(target, number)

    def run(self, *argv, check=True, input="", timeout=1200, **options):
        """Runs a command on the controller."""
        return _finish(self.popen(*argv, **options), input, check, timeout)

    def on(self, host, *argv, check=True, input="", timeout=600):
        """Runs a command as root on a host, from its console. One string is a shell line."""
        argv = ("sh", "-c", argv[0]) if len(argv) == 1 else argv
        env = ("env", "-i", f"PATH={machine.SYSTEM_PATH}", "HOME=/root", "DEBIAN_FRONTEND=noninteractive")
        command = self.host(host).console(*env, *argv)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return _finish(subprocess.Popen(command, text=True, **pipes), input, check, timeout)

    def install(self, host, *packages):
        Image().offer(packages)
        self.on(host, f"apt-get update && apt-get install -y --no-install-recommends {shlex.join(packages)}")

    def start_deploy(
        self, deploy, *args, hosts=None, variables=None, host_variables=None, env=None, **options
    ):
        """Starts `pyinfra inventories/lab.py DEPLOY ARGS`, with these variables added to the inventory.

        `hosts` are the names that the inventory lists, in their order. By default it lists all.
        """
        env = self._new_inventory(hosts, variables, host_variables) | (env or {})
        return self.popen("pyinfra", "inventories/lab.py", deploy, *args, env=env, **options)

    def deploy(self, deploy, *args, hosts=None, variables=None, host_variables=None, env=None, **options):
        """The same, to its end."""
        env = self._new_inventory(hosts, variables, host_variables) | (env or {})
        return self.pyinfra("inventories/lab.py", deploy, *args, env=env, **options)

    def pyinfra(
        self, *args, check=True, input="", timeout=1200, env=None, cwd=PROJECT, stderr=subprocess.STDOUT
    ):
        """As `run`, without the second that its imports take. The manual's tests start it as users do."""
        env = {name: str(value) for name, value in (env or {}).items()}
        if "PYTHONPATH" in env:
            # That may name other code than the server has imported.
            return self.run(
                "pyinfra", *args, check=check, input=input, timeout=timeout, env=env, cwd=cwd, stderr=stderr
            )
        done = self._pyinfra.run([_PYINFRA, *args], cwd, self.environment() | env, input, stderr, timeout)
        return _checked(done, check)

    def _new_inventory(self, hosts, variables, host_variables):
        """Returns the variable that selects it."""
        path = self.folder / f"inventory-{next(_numbers)}.yml"
        listed = [self.host(name) for name in hosts] if hosts else self.hosts
        variables = self.variables | (variables or {})
        access.write_inventory(path, self.folder, listed, variables, host_variables or {})
        return {"ANSIBLE_INVENTORY": path}

    def cut(self, host, *interfaces):
        """Pulls the cables of the named interfaces, or all. The host sees no carrier."""
        for port in self.host(host).ports(*interfaces).values():
            machine.sudo("ip", "-netns", self.hub, "link", "set", port, "down")

    def restore(self, host, *interfaces):
        for port in self.host(host).ports(*interfaces).values():
            machine.sudo("ip", "-netns", self.hub, "link", "set", port, "up")

    def shape(self, rate):
        """Limits every link, each way, to a rate as tc spells it: "400mbit". None lifts the limit."""
        queue = f"tbf rate {rate} burst 256k latency 50ms" if rate else "pfifo"

        def replace(namespace, devices):
            commands = "".join(f"qdisc replace dev {device} root {queue}\n" for device in devices)
            machine.sudo("tc", "-netns", namespace, "-batch", "-", stdin=commands)

        replace(self.hub, [port for host in self.hosts for port in host.ports().values()])
        self.each(lambda host: replace(host.namespace, host.ports()))

    def reboot(self, *names):
        """Reboots hosts in good order, and waits for SSH. For a power cut: `host.power_off()`, `start`."""
        before = {name: self.host(name).init_process() for name in names}
        for name in names:
            self.on(name, "systemctl", "reboot", check=False)
        for name in names:
            host = self.host(name)
            wait_until(lambda host=host: host.init_process() not in (None, before[host.name]), timeout=180)
            self.wait_for_ssh(host)

    @contextmanager
    def forward(self, host, port):
        """Yields http://127.0.0.1:N, which leads from this process to 127.0.0.1:PORT on the host."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            local = probe.getsockname()[1]
        env = self.environment()
        proxy = shlex.join(self.command(["ssh", "-W", "127.0.0.1:22", host], env)).replace("%", "%%")
        options = [f"ProxyCommand={proxy}", "ExitOnForwardFailure=yes", "LogLevel=QUIET"]
        command = ["ssh", *(f"-o{option}" for option in options), f"-L127.0.0.1:{local}:127.0.0.1:{port}"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([*command, host, "echo ready; cat"], env=env, **pipes) as tunnel:
            try:
                assert tunnel.stdout.readline() == b"ready\n", f"no tunnel to {host}"
                yield f"http://127.0.0.1:{local}"
            finally:
                tunnel.terminate()


@contextmanager
def started(
    hosts=4, *, wheels=False, model=False, packages=(), variables=None, memory=None, prepare=None, **options
):
    """A fresh lab, taken down afterwards. `wheels` fetches what the sandbox stack's release is built from."""
    remove_abandoned_labs()
    if not (memory or wheels):
        # Without real vLLM a host needs little, and so several labs fit on one machine.
        memory = capacity.Memory(least=hosts * capacity.GIB // 2, most=hosts * capacity.GIB)
    lab = Lab(memory=memory)
    lab.variables = dict(variables or {})
    if wheels or model:
        # Imported late, so that collecting any test does not load these libraries.
        from sparkfleet.sandbox import supplies
    if wheels:
        packages = [*packages, *supplies.fetch_release_inputs(lab.wheelhouse, PROJECT).packages]
    if model:
        lab.variables.setdefault("sparkfleet_model", str(supplies.model()))

    def dress(host):
        if not wheels:
            agent_bytecode.add_to(host)
        if prepare:
            prepare(host)

    try:
        lab.up(hosts, packages=packages, variables=lab.variables, prepare=dress, **options)
        yield lab
    finally:
        lab.discard()


@atexit.register
def await_removals():
    failed = [removal.args[-1] for removal in _removals if removal.wait()]
    _removals.clear()
    assert not failed, f"the disks of {failed} were not deleted"


def remove_abandoned_labs():
    """A test run that was killed could not take its labs down."""
    for folder in Lab().folder.parent.glob("test-*-*"):
        owner = re.fullmatch(r"test-(\d+)-(\d+|cli)", folder.name)
        if owner and not Path("/proc", owner[1]).exists():
            Lab(folder.name).down()


def wait_until(condition, timeout=60, interval=0.1):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(interval)
    return result


def _finish(process, input, check, timeout):
    with process:
        try:
            out, err = process.communicate(input, timeout)
        except BaseException:
            process.terminate()
            raise
    return _checked(subprocess.CompletedProcess(process.args, process.returncode, out, err), check)


def _checked(done, check):
    assert not (check and done.returncode), (
        f"{done.args} exited {done.returncode}:\n{done.stdout}{done.stderr or ''}"
    )
    return done
