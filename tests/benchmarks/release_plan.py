"""What the patch and release roles cost the controller when nothing changes, imports included.

python -m tests.benchmarks.release_plan [STACK]
"""

import sys
import time

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.release.apply import apply  # noqa: F401  (every deploy pays for this)
from sparkfleet.release.plan import Run
from sparkfleet.site.settings import Settings
from sparkfleet.site.stack import find_stack


def main():
    stack = find_stack(sys.argv[1] if len(sys.argv) > 1 else "sandbox")
    # With no nodes there is nothing to build, as with nodes that have the release.
    run = Run([Cluster("lab", stack, {"spark-1": Settings.model_construct()}, [])], dry=True)
    wall, cpu = time.perf_counter(), time.process_time()
    from sparkfleet import patches, sources

    for role in (patches.series, sources.release):
        run.items += role.plan(run)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{stack.name}, release {run.items[-1].id}: {wall:.2f} s, {cpu:.2f} s of CPU")
    print("The first run after a change also plans the patches.")


if __name__ == "__main__":
    main()
