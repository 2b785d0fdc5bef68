"""The Pythons that the controller supports, and where a test gets each."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from uv import find_uv_bin

from sparkfleet.packages.cache import cache_dir
from sparkfleet.site.project import template_dir

_CLASSIFIER = "Programming Language :: Python :: "
_PROJECT = tomllib.loads((template_dir() / "pyproject.toml").read_text())["project"]

VERSIONS = [line.removeprefix(_CLASSIFIER) for line in _PROJECT["classifiers"] if _CLASSIFIER in line]
UV = find_uv_bin()


def interpreter(version):
    """One from this machine, or else a download that later runs reuse. Without either, the test skips."""
    folder = cache_dir("test-pythons") / version
    if found := _find(version, folder):
        return found
    if shutil.which("micromamba"):
        command = ["micromamba", "create", "--yes", "--quiet", "--prefix", folder / "conda"]
        command += ["--override-channels", "--channel", "conda-forge", f"python={version}"]
    else:
        command = [UV, "python", "install", "--no-bin", "--install-dir", folder, version]
    shutil.rmtree(folder, ignore_errors=True)
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        shutil.rmtree(folder, ignore_errors=True)
        pytest.skip(f"python{version} is not on PATH, and could not be downloaded: {done.stderr[-300:]}")
    found = _find(version, folder)
    assert found, f"{folder} holds no Python {version} that runs"
    return found


def node_python():
    """One that can run the agent here. conda's cannot."""
    if not hasattr(os, "memfd_create"):
        pytest.skip("this Python lacks memfd_create, which a node's has")
    return sys.executable


def _find(version, folder):
    name = f"python{version}"
    for program in filter(None, [sys.executable, shutil.which(name), *folder.glob(f"*/bin/{name}")]):
        # pyenv puts programs on PATH that only fail.
        done = subprocess.run([program, "--version"], capture_output=True, text=True)
        if done.stdout.startswith(f"Python {version}."):
            return program
    return None
