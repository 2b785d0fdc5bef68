"""Runs seeded schedules of deploys and faults against the real switch and watchdog."""

import argparse
import multiprocessing
import sys
import time
from collections import Counter

from tests.simulation.schedule import failure_of, simulate

_SHOWN = 3


def _replay(seed):
    outcome = simulate(seed)
    print(*outcome.lines, sep="\n")
    print(f"Seed {seed} breaks: {outcome.violation}" if outcome.violation else f"Seed {seed} is clean.")
    return bool(outcome.violation)


def _search(seeds):
    start = time.monotonic()
    with multiprocessing.get_context("spawn").Pool() as pool:
        failures = list(filter(None, pool.imap(failure_of, seeds, chunksize=20)))
    for _, _, trace in failures[:_SHOWN]:
        print(trace, end="\n\n")
    for invariant, count in Counter(failure[0] for failure in failures).items():
        first = [str(seed) for broken, seed, _ in failures if broken == invariant][:20]
        print(f"{count} break: {invariant}. Seeds: {' '.join(first)}")
    print(f"{len(seeds)} schedules in {time.monotonic() - start:.0f} s, of which {len(failures)} failed.")
    return bool(failures)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--schedules", type=int, default=10_000, help="how many to run (default: 10000)")
    parser.add_argument("--first", type=int, default=0, help="the first seed (default: 0)")
    parser.add_argument("--seed", type=int, help="replay this one, and print all that happens")
    options = parser.parse_args()
    if options.seed is not None:
        return _replay(options.seed)
    return _search(range(options.first, options.first + options.schedules))


if __name__ == "__main__":
    sys.exit(main())
