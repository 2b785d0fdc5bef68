"""pyinfra's command, forked from a process that has done its imports. They are most of a short run.

Each run is still a process of its own, with its own folder, variables, streams and exit status.
"""

import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from tests.site import forked_ansible

_PROJECT = Path(__file__).parents[2]
# pyinfra's comes first, as in its command, since it patches the standard library for gevent.
_IMPORTS = (
    "pyinfra_cli.main",
    "sparkfleet.release.apply",
    "sparkfleet.site.inventory",
    "sparkfleet.site.groups",
    "sparkfleet.site.more_hosts",
    "sparkfleet.site.variables",
    "sparkfleet.stages",
)


class ForkServer:
    """It runs one command at a time. `wrap` makes another command line of its own, as for a namespace."""

    def __init__(self, wrap=list):
        self._wrap = wrap
        self._process = None

    def run(self, argv, cwd, env, input, stderr=subprocess.PIPE, timeout=0):
        """As `subprocess.run`, with the streams captured as text. At the timeout, SIGALRM ends the run."""
        if not self._process:
            command = self._wrap([sys.executable, "-m", __name__])
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen(command, cwd=_PROJECT, text=True, **pipes)
        with tempfile.TemporaryDirectory() as scratch:
            streams = [Path(scratch, name) for name in ("stdin", "stdout", "stderr")]
            for path, text in zip(streams, (input, "", ""), strict=True):
                path.write_text(text)
            targets = [*streams[:2], streams[1 if stderr == subprocess.STDOUT else 2]]
            request = json.dumps([argv, cwd, env, targets, timeout], default=str)
            try:
                print(request, file=self._process.stdin, flush=True)
                status = int(self._process.stdout.readline())
            except BaseException:
                # After a timeout, the next test would read this one's status.
                self.stop()
                raise
            return subprocess.CompletedProcess(argv, status, streams[1].read_text(), streams[2].read_text())

    def stop(self):
        if process := self._process:
            self._process = None
            with process:
                process.terminate()


def _fork_for_each_request():
    """Returns in each child."""
    # Taken before gevent patches them, so that no event loop is made here and inherited.
    fork, waitpid = os.fork, os.waitpid
    del sys.path[0]  # `python -m` has put its folder there, and pyinfra's command would not.
    readers = forked_ansible.start()
    for name in _IMPORTS:
        import_module(name)
    forked_ansible.install(readers)
    gc.freeze()  # A child's collector would otherwise touch, and so copy, every page.
    while line := sys.stdin.readline():
        child = fork()
        if not child:
            return json.loads(line)
        print(os.waitstatus_to_exitcode(waitpid(child, 0)[1]), flush=True)
    sys.exit()


def _become(argv, cwd, env, streams, timeout):
    signal.alarm(timeout)
    for descriptor, path in enumerate(streams):
        with open(path, "a" if descriptor else "r") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path += filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv = argv
    sys.exit(import_module("pyinfra_cli.main").main())


if __name__ == "__main__":
    _become(*_fork_for_each_request())
