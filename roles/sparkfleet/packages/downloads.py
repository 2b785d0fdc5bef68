"""One file that is known by its location and its hash."""

import os
import shutil
from http.client import HTTPException
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import Request, urlopen

from sparkfleet import console
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.node import masking
from sparkfleet_runtime.node.files import sha256
from sparkfleet_runtime.node.gauge import Tally

_FAILURES = (OSError, HTTPException, ValueError)


def file_name(location: str) -> str:
    return Path(_path(location)).name


def local_path(location: str, base: Path) -> Path | None:
    """None for a URL that leads to another machine. `base` is what a path is relative to."""
    if "://" in location and not location.startswith("file:"):
        return None
    return base / os.path.expanduser(_path(location))


def download_file(location: str, base: Path, file: Path, digest: str) -> None:
    shown = masking.masked_url(location)
    address = location
    if local := local_path(location, base):
        # A device or a pipe may have no end.
        if not os.path.isfile(local):
            raise InputError(f"Cannot get {shown}: {local} is not a file. Check the archive's location.")
        address = local.as_uri()
    try:
        with urlopen(address, timeout=60) as response, file.open("wb") as out:
            tally = Tally(int(response.headers.get("Content-Length") or 0))
            with console.gauge(f"Downloading {file_name(location)}", lambda: tally.at(out.tell())):
                shutil.copyfileobj(response, out)
    except _FAILURES as error:
        reason = masking.masked(str(error), masking.in_urls(location))
        raise SparkfleetError(f"Cannot get {shown}: {reason}. Check the archive's location.") from None
    if (found := sha256(file)) != digest:
        raise SparkfleetError(
            f"{shown} has sha256 {found}, but {digest} is pinned. "
            "Find out why the archive changed before you pin the new hash."
        )


def size_at(location: str, base: Path) -> int | None:
    """Reads none of the file. None if its server does not say."""
    try:
        if local := local_path(location, base):
            return local.stat().st_size
        with urlopen(Request(location, method="HEAD"), timeout=20) as response:
            return int(response.headers.get("Content-Length", ""))
    except _FAILURES:
        return None


def _path(location: str) -> str:
    is_url = "://" in location or location.startswith("file:")
    return unquote(urlsplit(location).path) if is_url else location
