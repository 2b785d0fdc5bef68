"""What a serve.py that changes nothing costs, by the number of hosts. Needs root, for the sandbox.

python -m tests.benchmarks.fleet [HOSTS...]      # 4 and 40 by default, with the stand-in engine
"""

import compileall
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial

from tests.sandbox.lab import PROJECT, started
from tests.serving.fleet import standin_fleet

RUNS = 5


def log_commands(host):
    host.add_file("/etc/ssh/sshd_config.d/verbose.conf", "LogLevel VERBOSE\n")


def commands(lab):
    """For each host, as its sshd has counted them."""
    count = "journalctl --sync; journalctl -t sshd | grep -c 'Starting session'"
    return [int(lab.on(host.name, count).stdout) for host in lab.hosts]


def rerun(fleet):
    """Seconds, the controller's CPU seconds, its peak MiB, and the most SSH commands on any host."""
    before, start = commands(fleet.lab), time.monotonic()
    with fleet.lab.start_deploy("deploys/serve.py", "-y", host_variables=fleet.clusters) as deploy:
        output = deploy.stdout.read()
        _, status, usage = os.wait4(deploy.pid, 0)
    seconds = time.monotonic() - start
    assert not status and "No changes." in output, output
    most = max(after - earlier for after, earlier in zip(commands(fleet.lab), before, strict=True))
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, most


def measure(fleet):
    seconds, cpu, memory, most = zip(*(rerun(fleet) for _ in range(RUNS)), strict=True)
    medians = "{:.1f} s | {:.1f} s | {:.0f} MiB".format(*map(statistics.median, (seconds, cpu, memory)))
    return f"| {len(fleet.lab.hosts)} | {medians} | {max(most)} |"


def main():
    # As pip does when it installs. pyinfra writes no bytecode, so a checkout would be compiled in every run.
    for folder in ("roles", "runtime"):
        compileall.compile_dir(PROJECT / folder, quiet=1)
    print("| Hosts | Time | Controller CPU | Controller memory | SSH commands a host |")
    for hosts in map(int, sys.argv[1:] or (4, 40)):
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:

            def new_lab(*args, stack=stack, **options):
                return stack.enter_context(started(*args, **options))

            fleet = standin_fleet(partial(new_lab, prepare=log_commands), folder, hosts=hosts)
            # Each further four are a cluster of their own.
            for number, host in enumerate(fleet.lab.hosts[4:], start=4):
                fleet.clusters[host.name] = {"sparkfleet_cluster": f"lab{number // 4 + 1}"}
            fleet.use(hang_timeout=60)
            fleet.deploy("serve")
            print(measure(fleet), flush=True)


if __name__ == "__main__":
    main()
