"""Python programs, forked from a process that has done their imports. Those are most of a short run.

Each run is still a process of its own, with its own session, folder, variables, streams and exit status.
"""

import atexit
import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path


class Forks:
    """The process starts at the first run, and imports `modules` in their order. Runs take turns.

    `wrap` makes another command line of that process's, as for a namespace.
    """

    def __init__(self, *modules, python=sys.executable, env=None, wrap=list):
        self._command = wrap([python, "-P", __file__, *modules])
        # Taken now, so that it does not matter which test comes first.
        self._env = dict(env or os.environ)
        self._process = None
        atexit.register(self.stop)

    def run(self, argv, cwd=None, env=None, input="", stderr=subprocess.PIPE, timeout=0):
        """As `subprocess.run` of `python ARGV`, with the streams as text. ARGV names a script or has -m.

        At the timeout, SIGALRM ends the run.
        """
        if not self._process:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen(self._command, cwd="/", env=self._env, text=True, **pipes)
        with tempfile.TemporaryDirectory() as scratch:
            streams = [Path(scratch, name) for name in ("stdin", "stdout", "stderr")]
            for path, text in zip(streams, (input, "", ""), strict=True):
                path.write_text(text)
            targets = [*streams[:2], streams[1 if stderr == subprocess.STDOUT else 2]]
            request = [list(map(str, argv)), cwd or os.getcwd(), dict(env or os.environ), targets, timeout]
            try:
                print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
                status = int(self._process.stdout.readline())
            except BaseException:
                # After a timeout, the next test would read this one's status.
                self.stop()
                raise
            printed = [path.read_text(errors="replace") for path in streams[1:]]
        return subprocess.CompletedProcess(argv, status, *printed)

    def stop(self):
        if process := self._process:
            self._process = None
            with process:
                process.terminate()  # sudo passes this one on.


def _fork_for_each_request(modules):
    """Returns in each child."""
    # Taken before gevent may patch them, so that no event loop is made here and inherited.
    fork, waitpid = os.fork, os.waitpid
    # Whatever an import prints must not pass for a status.
    statuses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # What the imports make stays. A child's collector would touch, and so copy, every page of it.
    gc.disable()
    # Some of the modules are the tests' own.
    project = str(Path(__file__).parents[1])
    sys.path.insert(0, project)
    for name in modules:
        import_module(name)
    sys.path.remove(project)
    gc.freeze()
    gc.enable()
    sys.stdout.flush()
    while line := sys.stdin.readline():
        child = fork()
        if not child:
            statuses.close()
            return json.loads(line)
        print(os.waitstatus_to_exitcode(waitpid(child, 0)[1]), file=statuses, flush=True)
    sys.exit()


def _become(argv, cwd, env, streams, timeout):
    os.setsid()
    signal.alarm(timeout)
    for descriptor, path in enumerate(streams):
        with open(path, "a" if descriptor else "r") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path += filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    if argv[0] == "-m":
        sys.argv = argv[1:]
        runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = argv
        runpy.run_path(argv[0], run_name="__main__")


if __name__ == "__main__":
    _become(*_fork_for_each_request(sys.argv[1:]))
