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
