"""deploys/sync.py beside plain rsync, on four sandbox hosts whose links are all shaped to 400 Mbit/s.

    python -m tests.benchmarks.sync [--files 64] [--no-loop]

2 GiB lie in a folder on spark-1. The sync's time is that of the whole pyinfra command, with nothing hashed
beforehand. Exits with 1 if it is over 1.25 times that of one rsync, or if a node needs 200 MiB.
Needs root and 10 GiB of disk.
"""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from sparkfleet.sandbox import wiring
from sparkfleet.sandbox.capacity import for_serving
from tests.sandbox.lab import started
from tests.sync.support import HOSTS, MIB, Site, tiny_stack, write_model

SIZE, RATE = 2048 * MIB, "400mbit"
RATIO, MEMORY = 1.25, 200 * MIB
SOURCE, COPY = "/srv/model", "/srv/copy"
# The sum over all processes that were not there at first, with shared pages counted in each.
SAMPLER = """
import os, time
def resident():
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            yield pid, int(open(f"/proc/{pid}/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
        except (OSError, IndexError):
            pass
idle, peak = dict(resident()), 0
while not os.path.exists("/run/sampled"):
    peak = max(peak, sum(size for pid, size in resident() if pid not in idle))
    time.sleep(0.2)
print(peak)
"""


def prepare(site, folder, files):
    """Provisioned hosts, the model on the first, and its key on the others for plain rsync."""
    lab = site.lab
    site.sync(write_model(folder / "other", layout="q4"))
    site.place("spark-1", write_model(folder / "model"), SOURCE)
    fill = f"head -c {SIZE // files} /dev/urandom > {SOURCE}/ballast-$n.safetensors"
    lab.on("spark-1", f"for n in $(seq {files}); do {fill}; done; sync -f {SOURCE}")
    key = lab.on("spark-1", "ssh-keygen -q -t ed25519 -N '' -f /root/key && cat /root/key.pub").stdout
    for peer in HOSTS[1:]:
        lab.on(peer, f"cat >> ~spark/.ssh/authorized_keys && install -d -o spark {COPY}", input=key)


def rsync_seconds(lab, peers):
    """To one after the other, over SSH. Nothing is verified or flushed to disk."""
    ssh = "ssh -i /root/key -l spark -o StrictHostKeyChecking=accept-new"
    start = time.perf_counter()
    for peer in peers:
        address = wiring.switch(HOSTS.index(peer) + 1, len(HOSTS))[0].address.partition("/")[0]
        lab.on("spark-1", "rsync", "-a", "-e", ssh, f"{SOURCE}/", f"{address}:{COPY}/")
    seconds = time.perf_counter() - start
    for peer in peers:
        lab.on(peer, f"rm -r {COPY}/*")
    return seconds


@contextmanager
def peak_memory(lab):
    """Yields a list that afterwards holds each host's peak."""
    peaks = []
    with ThreadPoolExecutor(len(HOSTS)) as pool:
        samplers = [pool.submit(lab.on, host, "python3", "-c", SAMPLER) for host in HOSTS]
        try:
            yield peaks
        finally:
            for host in HOSTS:
                lab.on(host, "touch /run/sampled")
    peaks += [int(sampler.result().stdout) for sampler in samplers]


def sync_seconds(site):
    with peak_memory(site.lab) as peaks:
        start = time.perf_counter()
        with site.start(f"spark-1:{SOURCE}") as deploy:
            for line in deploy.stdout:
                if "rtifact" in line or "a node" in line or deploy.poll():
                    print(f"  {time.perf_counter() - start:5.1f} s  {line.strip()}", flush=True)
        seconds = time.perf_counter() - start
    wanted = site.hashes("spark-1", SOURCE)
    if deploy.returncode or any(site.hashes(host, site.complete(host)[-1]) != wanted for host in HOSTS):
        sys.exit("The sync failed.")
    return seconds, max(peaks)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, default=64, help="the number that the 2 GiB are cut into")
    parser.add_argument("--no-loop", action="store_true", help="leave out rsync to three peers")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with started(variables={"sparkfleet_stack": tiny_stack(folder)}, memory=for_serving(4)) as lab:
            site = Site(lab, folder / "cache")
            prepare(site, folder, options.files)
            lab.shape(RATE)
            print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}", flush=True)
            one = rsync_seconds(lab, HOSTS[1:2])
            print(f"rsync to one peer: {one:.1f} s", flush=True)
            seconds, memory = sync_seconds(site)
            print(f"sync to three: {seconds:.1f} s, {seconds / one:.2f} times; {memory / MIB:.0f} MiB a node")
            if not options.no_loop:
                for host in HOSTS:
                    lab.on(host, "rm", "-r", f"{site.root}/artifacts")
                three = rsync_seconds(lab, HOSTS[1:])
                print(f"rsync to three: {three:.1f} s, {three / one:.2f} times")
    return 0 if seconds <= RATIO * one and memory < MEMORY else 1


if __name__ == "__main__":
    sys.exit(main())
