"""deploys/upgrade.py, interrupted before its Nth step. INTERRUPT is `kill:N` or `cut:N`.

A step is a call that the controller makes to rank 0 once planning is over; polling counts once.
"""

import os
import runpy
import signal

import gevent

from sparkfleet.release import steps
from sparkfleet.remote import channel
from sparkfleet.remote.node import Node
from tests.sandbox.lab import Lab

HOW, _, NUMBER = os.environ["INTERRUPT"].partition(":")
execute, call = steps.Step.execute, Node.call
passed = []


def interrupt():
    gevent.sleep(0.2)  # the other nodes get ahead, which leaves the cluster half changed
    print(f"INTERRUPTED at {passed[-1]}", flush=True)
    if HOW == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    channel.SILENT_SECONDS = 4
    Lab(os.environ["SPARKFLEET_SANDBOX"]).cut(os.environ["VICTIM"])


def counting_call(node, function, *args):
    name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
    if node.rank == 0 and passed[-1:] != [name]:
        passed.append(name)
        if len(passed) == int(NUMBER):
            interrupt()
    return call(node, function, *args)


def counting_execute(step):
    Node.call = counting_call
    execute(step)


# pyinfra runs this file once for each host.
if execute.__name__ == "execute":
    steps.Step.execute = counting_execute
runpy.run_path("deploys/upgrade.py")
