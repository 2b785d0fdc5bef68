"""An upgrade's downtime beside a plain engine start, with real vLLM. Needs root, for the sandbox.

python -m tests.benchmarks.upgrade
"""

import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.benchmarks.fleet import log_commands, measure
from tests.sandbox.lab import started, wait_until
from tests.serving.fleet import CLI, HOSTS, Fleet, stack_with

PAUSE = 0.5  # between requests; more of them would take the CPU from the starting ranks


def upgrade(fleet, stack):
    """Seconds from the drain to the next completion, and the requests answered and failed before that."""
    done, requests, switching = threading.Event(), [], None

    def ask():
        while not done.wait(PAUSE):
            requests.append((bool(fleet.request(timeout=120)), time.monotonic()))

    fleet.use(stack=stack)
    client = threading.Thread(target=ask)
    client.start()
    with fleet.lab.start_deploy("deploys/upgrade.py", "-y") as deploy:
        for line in deploy.stdout:
            if "Letting running requests finish" in line:
                switching = time.monotonic()
    wait_until(lambda: requests[-1][0])
    done.set()
    client.join()
    assert deploy.returncode == 0
    down = next(when for ok, when in requests if not ok and when > switching)
    back = next(when for ok, when in requests if ok and when > down)
    staging = [ok for ok, when in requests if when < switching]
    return back - switching, sum(staging), staging.count(False)


def plain_start(fleet):
    """From starting the four units by hand, with no watchdog, to the first completion."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda host: fleet.lab.on(host, "systemctl stop sparkfleet-watch"), HOSTS))
        list(pool.map(lambda host: fleet.lab.on(host, "systemctl stop sparkfleet-serve"), HOSTS))
        start = time.monotonic()
        list(pool.map(lambda host: fleet.lab.on(host, "systemctl start sparkfleet-serve"), HOSTS))
    wait_until(lambda: fleet.request(timeout=120), timeout=900, interval=PAUSE)
    return time.monotonic() - start


def main():
    with (
        started(wheels=True, model=True, prepare=log_commands) as lab,
        tempfile.TemporaryDirectory() as folder,
    ):
        fleet = Fleet(lab)
        fleet.deploy("serve")
        print(f"No change (hosts, time, controller CPU and memory, SSH commands): {measure(fleet)}")
        downtime, answered, failed = upgrade(fleet, stack_with(Path(folder), {CLI: "MARK = 1\n"}))
        print(f"While staging: {answered} requests answered, {failed} failed", flush=True)
        start = plain_start(fleet)
        print(f"Downtime {downtime:.1f} s, plain start {start:.1f} s: {downtime / start:.2f} times")


if __name__ == "__main__":
    main()
