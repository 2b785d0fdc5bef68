"""Prints the hosts of the inventory sources in its arguments, and their mistakes, as JSON.

It then answers questions, with a line of JSON for each line of its input.
"""

import gc
import json
import os
import shutil
import signal
import sys

from sparkfleet.site.ansible import CPU_SECONDS


def main() -> None:
    # Plugins and password scripts may print, so the answers keep standard output to themselves.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # They may read too.
    questions = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # Collecting during the imports would cost a fifth of the run.
    gc.disable()
    from ansible import constants

    from sparkfleet.site.ansible.hosts import read
    from sparkfleet.site.ansible.questions import Questions

    gc.freeze()
    gc.set_threshold(200_000)
    gc.enable()
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    inventory, hosts = read(sys.argv[1:])
    print(json.dumps(inventory, default=str), file=answers, flush=True)
    signal.setitimer(signal.ITIMER_PROF, 0)
    if hosts:
        asked = Questions(hosts)
        for line in questions:
            print(json.dumps(asked.answer(*json.loads(line)), default=str), file=answers, flush=True)
    # Ansible makes this folder as it starts, and would remove it in the slow exit that is skipped here.
    shutil.rmtree(constants.DEFAULT_LOCAL_TMP, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
