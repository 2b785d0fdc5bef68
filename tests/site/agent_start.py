"""Starts the agent as a deploy does, but here and without root, and prints which file its code came from.

Its arguments are the Python that stands for the node's and, if ours is to seem a beta, a magic number.
"""

import importlib.util
import sys

_REPORT = "import sparkfleet_runtime as r; sys.modules[__name__].origin = lambda layout: r.__file__; serve()"


def main(python, magic=None):
    if magic:
        importlib.util.MAGIC_NUMBER = bytes.fromhex(magic)
    from sparkfleet.remote.channel import AGENT, Channel

    *options, boot = AGENT[AGENT.index("/usr/bin/python3") + 1 :]
    channel = Channel([python, *options, boot.removesuffix("serve()") + _REPORT], None, print, lambda: None)
    print(channel.call(module="__main__", function="origin", root="/", args=[], kwargs={}))


if __name__ == "__main__":
    main(*sys.argv[1:])
