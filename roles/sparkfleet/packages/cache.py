"""The controller's cache: downloads and results that can be made again."""

import os
from pathlib import Path


def cache_dir(name: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = os.environ.get("SPARKFLEET_CACHE") or os.path.join(home, "sparkfleet")
    folder = Path(os.path.expanduser(root)).absolute() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
