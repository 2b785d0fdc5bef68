"""Runs the user's command once, as the watchdog would: `agent.pyz ROOT monitoring.try_command`."""

import os

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving import notifier
from sparkfleet_runtime.node.serving.parts import real_machine


def main(layout: Layout, arguments: list[str]) -> None:
    if os.geteuid():
        raise SparkfleetError("only root can read the command. Run this with sudo.")
    if not notifier.command_file(layout).exists():
        raise SparkfleetError("this node has no command. Set sparkfleet_notify_command, and deploy.")
    notifier.tell(real_machine(layout), "test", "this is a test")
    print("The command ran for the event test.")
