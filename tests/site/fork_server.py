"""pyinfra's command, forked from a process that has done its imports. They are most of a short run.

Each run is still a process of its own, with its own folder, variables, streams and exit status.
"""

import gc
import json
import os
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

# pyinfra's comes first, as in its command, since it patches the standard library for gevent.
_IMPORTS = (
    "pyinfra_cli.main",
    "sparkfleet.release.apply",
    "sparkfleet.site.inventory",
    "sparkfleet.site.groups",
)


class ForkServer:
    def __init__(self):
        self._process = None

    def run(self, argv, cwd, env, input):
        """As `subprocess.run`, with both streams captured as text."""
        if not self._process:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen([sys.executable, "-P", __file__], text=True, **pipes)
        with tempfile.TemporaryDirectory() as scratch:
            streams = [Path(scratch, name) for name in ("stdin", "stdout", "stderr")]
            for path, text in zip(streams, (input, "", ""), strict=True):
                path.write_text(text)
            request = json.dumps([argv, cwd, env, streams], default=str)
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
                process.kill()


def _fork_for_each_request():
    """Returns in each child."""
    # Taken before gevent patches them, so that no event loop is made here and inherited.
    fork, waitpid = os.fork, os.waitpid
    for name in _IMPORTS:
        import_module(name)
    gc.freeze()  # A child's collector would otherwise touch, and so copy, every page.
    while line := sys.stdin.readline():
        child = fork()
        if not child:
            return json.loads(line)
        print(os.waitstatus_to_exitcode(waitpid(child, 0)[1]), flush=True)
    sys.exit()


def _become(argv, cwd, env, streams):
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
