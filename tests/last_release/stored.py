"""The files that the last release wrote. write_fixtures.py says how."""

import subprocess
from pathlib import Path

STORED = Path(__file__).parents[1] / "data/last_release"
API_KEY = "a-key-that-opens-nothing"
HUB_MODEL = "hf://example/model@" + "0" * 40


def unpack(name, folder):
    """With the `tar` program, since tarfile rounds the times that manifests record to the nanosecond."""
    subprocess.run(["tar", "--no-same-owner", "-xpf", STORED / name, "-C", folder], check=True)
    return folder


def is_within(written, loaded):
    """Whether every value that was written was loaded. Today's code may add keys, at any depth."""
    if isinstance(written, dict):
        return all(key in loaded and is_within(value, loaded[key]) for key, value in written.items())
    if isinstance(written, list):
        return len(written) == len(loaded) and all(map(is_within, written, loaded))
    return written == loaded
