"""The controller's cache: downloads and results that can be made again."""

import os
from pathlib import Path


def cache_dir(name: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("SPARKFLEET_CACHE") or home / "sparkfleet").absolute() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
