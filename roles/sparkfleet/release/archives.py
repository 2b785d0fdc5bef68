"""A stack's sources on the controller: checked against their pins on arrival, then served from the cache."""

import os
import shutil
import subprocess
import tarfile
import tempfile
import zipfile
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import urlopen

from sparkfleet.release.cache import cache_dir
from sparkfleet.release.index import Origin, Platform, sha256, wheel
from sparkfleet.site.lock import Pin, read_lock
from sparkfleet.site.stack import Source, Stack
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.node.builds.job import hide_credentials


def origin_of(settings: object) -> Origin:
    def plain(name: str) -> str | None:
        value = getattr(settings, name, None)
        return str(getattr(value, "get_secret_value", lambda: value)()) if value else None

    return Origin(plain("wheelhouse"), plain("index_url"))


def fetch(stack: Stack, source_name: str, settings: object = None) -> Path:
    """The source's wheel or, for a git commit or a source archive, its folder. Treat either as read-only."""
    source = stack.source(source_name)
    if source.is_tree:
        if not (project := whole_tree(stack, source_name) / source.subdirectory).is_dir():
            raise InputError(f"{stack.path}: {source_name} has no folder {source.subdirectory}. Check it.")
        return project
    if not source.version:
        return next(_once(source.pin, lambda folder: _download(source, stack.path.parent, folder)).iterdir())
    pin = Pin(stack.distribution(source_name), source.version)
    locked = read_lock(stack).get(pin.name) if stack.lock_path.exists() else None
    # The candidate of a bump is in no lock yet.
    if locked and locked.version == pin.version:
        pin = locked
    return wheel(pin, Platform.of(stack), origin_of(settings))


def whole_tree(stack: Stack, source_name: str) -> Path:
    """A git commit's or a source archive's top folder, whatever its `subdirectory`."""
    source, base = stack.source(source_name), stack.path.parent
    if source.git:
        return _once(source.pin, lambda folder: _check_out(source, base, folder))
    tree = _once(source.pin, lambda folder: _unpack(_download(source, base, folder.parent), folder))
    inside = list(tree.iterdir())
    return inside[0] if len(inside) == 1 and inside[0].is_dir() else tree


def _once(pin: str, make: Callable[[Path], object]) -> Path:
    """The cache's folder for `pin`, which appears whole or not at all."""
    final = cache_dir("sources") / pin
    if not final.exists():
        with tempfile.TemporaryDirectory(dir=final.parent, prefix=".partial-") as scratch:
            folder = Path(scratch, "content")
            folder.mkdir()
            make(folder)
            try:
                folder.rename(final)
            except OSError:
                if not final.exists():  # else another run was quicker
                    raise
    return final


def _download(source: Source, base: Path, folder: Path) -> Path:
    location = str(source.archive)
    url = urlsplit(location)
    file = folder / Path(unquote(url.path) if url.scheme else location).name
    try:
        address = location if url.scheme else (base / os.path.expanduser(location)).as_uri()
        with urlopen(address, timeout=60) as response, file.open("wb") as out:
            shutil.copyfileobj(response, out)
    except (OSError, HTTPException) as error:
        raise SparkfleetError(f"Cannot get {location}: {error}. Check the archive's location.") from None
    if (found := sha256(file)) != source.sha256:
        raise SparkfleetError(
            f"{location} has sha256 {found}, but {source.sha256} is pinned. "
            "Find out why the archive changed before you pin the new hash."
        )
    return file


def _unpack(archive: Path, folder: Path) -> None:
    try:
        if zipfile.is_zipfile(archive):
            with zipfile.ZipFile(archive) as zipped:
                for member in zipped.infolist():
                    path = zipped.extract(member, folder)
                    if member.external_attr >> 16 & 0o100:
                        os.chmod(path, 0o755)
        elif not hasattr(tarfile, "data_filter"):
            # Before Python 3.11.4. tar, too, keeps members inside the folder.
            subprocess.run(["tar", "--no-same-owner", "-xf", archive, "-C", folder], check=True)
        else:
            with tarfile.open(archive) as tar:
                tar.extractall(folder, filter="data")
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, subprocess.CalledProcessError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"Cannot unpack {archive.name}: {reason}. Name a wheel, a tar or a zip.") from None


def _check_out(source: Source, base: Path, folder: Path) -> None:
    """The commit's files with its submodules', and no history."""
    local = base / os.path.expanduser(str(source.git))
    url = str(local.resolve()) if local.exists() else str(source.git)

    def git(*args: str, check: bool = True) -> bool:
        # Line endings as committed, whatever this user's git prefers; and no hook of theirs.
        argv = ["git", "-c", "core.autocrlf=false", "-c", f"core.hooksPath={os.devnull}", *args]
        environment = {**os.environ, "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}
        done = subprocess.run(argv, cwd=folder, env=environment, capture_output=True, text=True)
        if check and done.returncode:
            raise SparkfleetError(
                f"Cannot get commit {source.commit} from {source.git}. Check both, and your access. "
                f"git said: {hide_credentials(done.stderr.strip()[-500:])}"
            )
        return not done.returncode

    if not shutil.which("git"):
        raise SparkfleetError(f"{source.git} is a git source, and this machine has no git. Install it.")
    git("init", "--quiet")
    git("remote", "add", "origin", url)
    # Not every server hands out a commit by its hash.
    if not git("fetch", "--quiet", "--depth=1", "origin", source.pin, check=False):
        git("fetch", "--quiet", "--tags", "origin")
    git("checkout", "--quiet", "--detach", source.pin)
    git("submodule", "update", "--quiet", "--init", "--recursive")
    shutil.rmtree(folder / ".git")
    for link in list(folder.rglob(".git")):
        link.unlink()
