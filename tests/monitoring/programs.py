"""Prometheus's own promtool. Its package is unpacked and not installed, which would start a service."""

import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

from sparkfleet.packages.cache import cache_dir


def promtool(*args, input=None, ok=True):
    done = subprocess.run([promtool_path(), *map(str, args)], input=input, capture_output=True, text=True)
    assert (done.returncode == 0) == ok, done.stdout + done.stderr
    return done.stdout + done.stderr


@cache
def promtool_path():
    """One from this machine, or else a download that later runs reuse. Without either, the test skips."""
    kept = cache_dir("test-programs") / "promtool"
    if not (shutil.which("promtool") or kept.exists()):
        _download(kept)
    return Path(shutil.which("promtool") or kept)


def _download(kept):
    # Later releases of Debian and Ubuntu have a package for it alone.
    commands = [
        f"apt-get download {name} && dpkg-deb --extract {name}_*.deb . && mv usr/bin/promtool ."
        for name in ("promtool", "prometheus")
    ]
    commands.append(
        "micromamba create -qy -p ./c --override-channels -c conda-forge prometheus && cp c/bin/promtool ."
    )
    for command in commands:
        with tempfile.TemporaryDirectory(dir=kept.parent) as folder:
            done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)
            if not done.returncode:
                shutil.move(f"{folder}/promtool", kept)
                return
    pytest.skip(f"promtool is not on PATH, and could not be downloaded: {done.stderr[-300:]}")
