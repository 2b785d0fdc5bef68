"""Prints the hosts of the inventory sources in its arguments, and their mistakes, as JSON."""

import gc
import json
import os
import signal
import sys

from sparkfleet.site.ansible import CPU_SECONDS


def main() -> None:
    # Plugins and password scripts may print, so the answer keeps standard output to itself.
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # Collecting during the imports would cost a fifth of the run.
    gc.disable()
    from sparkfleet.site.ansible.hosts import read

    gc.freeze()
    gc.set_threshold(200_000)
    gc.enable()
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    answer.write(json.dumps(read(sys.argv[1:]), default=str))
    answer.close()
    os._exit(0)


if __name__ == "__main__":
    main()
