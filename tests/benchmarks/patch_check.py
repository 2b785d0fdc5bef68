"""Wall time of `sparkfleet patch check` with all bundled patches: python -m tests.benchmarks.patch_check"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sparkfleet.patches.kinds.catalog import bundled_names
from tests.patches import releases

RUNS = 7


def measure(label, root, names):
    argv = [sys.executable, "-m", "sparkfleet", "patch", "check", root, *names, "--machine", "aarch64"]
    seconds = []
    for _ in range(RUNS):
        start = time.perf_counter()
        subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)
        seconds.append(time.perf_counter() - start)
    print(f"{label}: median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s of {RUNS} runs")


def main():
    with tempfile.TemporaryDirectory() as folder:
        for release in ("vllm-0.35.0", "exllamav3-0.0.43"):
            releases.tree(release).export(Path(folder))
        measure("all bundled patches, vLLM 0.35.0 and exllamav3 0.0.43 unpacked", folder, bundled_names())
    for release in ("vllm-0.35.0", "exllamav3-0.0.43"):
        names = [name for name in bundled_names() if name.startswith(release.split("-")[0])]
        measure(f"its patches, on the wheel of {release}", releases.archive(release), names)


if __name__ == "__main__":
    main()
