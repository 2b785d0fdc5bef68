"""Time and memory of `sparkfleet artifact check` at the real size: 583,090 tensors, in sparse files.

    python -m tests.benchmarks.artifact_check [LAYOUT...]

Exits with 1 if a check takes 15 s or 1 GiB. Needs 250 MB of a file system that has sparse files.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.artifact.support import real_size

SECONDS, MEMORY = 15, 1 << 30


def build(root, layout):
    root = real_size(root, layout)
    # Published sidecars carry error metrics for every slice: 0.8 MB for 144 experts.
    slices = [{f"an_error_metric_{n}": 1 / (n + 7) for n in range(10)}] * 12
    for path in root.rglob("layer-*-part-*.json"):
        sidecar = json.loads(path.read_text())
        sidecar["expert_reports"] = [{"expert": expert, "slices": slices} for expert in sidecar["experts"]]
        path.write_text(json.dumps(sidecar, indent=1))
    return root, len(json.loads((root / "model.safetensors.index.json").read_text())["weight_map"])


def measure(root):
    start = time.perf_counter()
    command = [sys.executable, "-m", "sparkfleet", "artifact", "check", root, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        report = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    if not report["ok"] or len(report["layers"]) != 42:
        sys.exit(f"The check failed: {report['problems'][:3]}")
    return report, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def main(layouts):
    met = True
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    for layout in layouts:
        with tempfile.TemporaryDirectory() as folder:
            # Built elsewhere, because a child's peak memory starts from its parent's.
            with ProcessPoolExecutor(1) as pool:
                root, tensors = pool.submit(build, Path(folder), layout).result()
            report, wall, cpu, memory = measure(root)
        print(
            f"{layout}: {tensors:,} tensors, {report['size'] / 1e9:.1f} GB, "
            f"{report['rank_bytes'] / 2**30:.1f} GiB a rank. "
            f"Checked in {wall:.1f} s ({cpu:.1f} s of CPU) and {memory / 2**20:.0f} MiB."
        )
        met &= wall < SECONDS and memory < MEMORY
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["hybrid", "3.0bpw"]))
