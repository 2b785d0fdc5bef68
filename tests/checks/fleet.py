"""Sandbox hosts that run the checks, on stand-ins."""

import json
from pathlib import Path

from tests.serving.fleet import PAIR, Fleet, engine_text, small_model
from tests.sources.tiny import write_stack, write_wheel

ROOT = "/srv/a $b %n"
STANDINS = Path(__file__).with_name("standins.py").read_text()


class Checked(Fleet):
    def reset(self, baseline=None):
        super().reset(baseline)
        self.forget_runs()
        return self

    def save(self):
        self.forget_runs()
        return super().save()

    def forget_runs(self):
        self.lab.each(lambda host: self.runs(host.name))

    def fault(self, host, *words):
        self.lab.on(host, "tee", f"{ROOT}/cache/faults", input=" ".join(words))

    def runs(self, host="spark-1"):
        """Those since the last call."""
        listing = self.lab.on(host, "sh", "-c", 'cat "$0"; rm -f "$0"', f"{ROOT}/cache/runs").stdout
        return [json.loads(line) for line in listing.splitlines()]

    def ran(self, host="spark-1"):
        return [run["name"] for run in self.runs(host)]

    def checking(self):
        active = "systemctl is-active --quiet sparkfleet-check"
        return [host for host in PAIR if self.lab.on(host, active, check=False).returncode == 0]

    def reaches(self, source, port):
        """Whether a connection to spark-1 from the controller, or from a host, is accepted."""
        probe = f"import socket; socket.create_connection(({self.lab.host('spark-1').address!r}, {port}), 1)"
        run = self.lab.run if source == "controller" else lambda *a, **k: self.lab.on(source, *a, **k)
        return run("python3", "-c", probe, check=False).returncode == 0


def checked_fleet(new_lab, folder):
    fleet = Checked(new_lab(2), ROOT)
    engine = engine_text(fork_flags=["--fork-depth"])
    files = {"vllm/__init__.py": engine, "standins.py": STANDINS, "s.pth": "import standins"}
    wheel = write_wheel(folder, "vllm", "1.0", files, scripts={"vllm": "vllm:main"})
    fleet.use(stack=str(write_stack(folder, [wheel], fleet.lab.wheelhouse)), root=ROOT)
    fleet.use(model=small_model(folder))
    return fleet
