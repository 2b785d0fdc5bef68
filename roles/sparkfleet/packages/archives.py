"""A stack's sources on the controller: checked against their pins on arrival, and again before each use."""

import lzma
import os
import shutil
import subprocess
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import urlopen

from packaging.specifiers import Specifier

from sparkfleet.packages.cache import cache_dir
from sparkfleet.packages.checkout import check_out
from sparkfleet.packages.hashes import tree_hash
from sparkfleet.packages.index import Origin, Platform, wheel
from sparkfleet.site.lock import Pin, read_lock_if_any
from sparkfleet.site.stack import Source, Stack
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.node import masking
from sparkfleet_runtime.node.files import sha256

# zipfile raises RuntimeError for a password, and for a compression that it lacks.
_NOT_AN_ARCHIVE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
    subprocess.CalledProcessError,
)


def origin_of(settings: object) -> Origin:
    def plain(name: str) -> str | None:
        value = getattr(settings, name, None)
        return str(getattr(value, "get_secret_value", lambda: value)()) if value else None

    return Origin(plain("wheelhouse"), plain("index_url"))


def fetch(
    stack: Stack, source_name: str, settings: object = None, lock: Mapping[str, Pin] | None = None
) -> Path:
    """The source's wheel or, for a git commit or a source archive, its folder. Treat either as read-only.

    `lock` stands in for the stack's own, as that of a bump does before it is written.
    """
    source = stack.source(source_name)
    if source.is_tree:
        if not (project := whole_tree(stack, source_name) / source.subdirectory).is_dir():
            raise InputError(f"{stack.path}: {source_name} has no folder {source.subdirectory}. Check it.")
        return project
    if not source.version:
        folder = _cached(f"{source.pin}-wheel", lambda folder: _download(source, stack.path.parent, folder))
        return next(folder.iterdir())
    if lock is None:
        lock = read_lock_if_any(stack)
    pin = Pin(stack.distribution(source_name), source.version)
    locked = lock.get(pin.name)
    if locked and Specifier(f"=={pin.version}").contains(locked.version, prereleases=True):
        pin = locked
    return wheel(pin, Platform.of(stack), origin_of(settings))


def whole_tree(stack: Stack, source_name: str) -> Path:
    """A git commit's or a source archive's top folder, whatever its `subdirectory`."""
    source, base = stack.source(source_name), stack.path.parent
    if source.git:
        return _cached(f"{source.pin}-commit", lambda folder: check_out(source, base, folder))
    tree = _cached(f"{source.pin}-archive", lambda folder: _download_and_unpack(source, base, folder))
    inside = list(tree.iterdir())
    return inside[0] if len(inside) == 1 and inside[0].is_dir() else tree


def _cached(key: str, make: Callable[[Path], object]) -> Path:
    """The folder that `make` fills. It appears whole or not at all, and is made again if it has changed."""
    entry = cache_dir("sources") / key
    if _is_intact(entry):
        return entry / "files"
    with tempfile.TemporaryDirectory(dir=entry.parent, prefix=".partial-") as scratch:
        draft = Path(scratch, "new")
        (draft / "files").mkdir(parents=True)
        try:
            make(draft / "files")
        except SparkfleetError as error:
            if not entry.exists():
                raise
            raise type(error)(f"The copy in {entry} has changed, and cannot be used. {error}") from None
        (draft / "sha256").write_text(tree_hash(draft / "files"))
        # Another run may be quicker, at any of these steps.
        if not _is_intact(entry):
            with suppress(FileNotFoundError):
                entry.rename(Path(scratch, "changed"))
            try:
                draft.rename(entry)
            except OSError:
                if not _is_intact(entry):
                    raise
    return entry / "files"


def _is_intact(entry: Path) -> bool:
    try:
        return (entry / "sha256").read_bytes() == tree_hash(entry / "files").encode()
    except OSError:
        return False


def _download_and_unpack(source: Source, base: Path, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        archive = _download(source, base, Path(scratch))
        try:
            _unpack(archive, folder)
        except _NOT_AN_ARCHIVE as error:
            shown = masking.masked_url(str(source.archive))
            reason = str(error).partition("\n")[0].rstrip(":")
            raise InputError(f"Cannot unpack {shown}: {reason}. Name a wheel, a tar or a zip.") from None


def _download(source: Source, base: Path, folder: Path) -> Path:
    location = str(source.archive)
    shown = masking.masked_url(location)
    is_url = "://" in location or location.startswith("file:")
    path = unquote(urlsplit(location).path) if is_url else location
    file = folder / (Path(path).name if path.endswith(".whl") else "archive")
    address = location
    if not is_url or location.startswith("file:"):
        local = base / os.path.expanduser(path)
        # A device or a pipe may have no end.
        if not os.path.isfile(local):
            raise InputError(f"Cannot get {shown}: {local} is not a file. Check the archive's location.")
        address = local.as_uri()
    try:
        with urlopen(address, timeout=60) as response, file.open("wb") as out:
            shutil.copyfileobj(response, out)
    except (OSError, HTTPException, ValueError) as error:
        reason = masking.masked(str(error), masking.in_urls(location))
        raise SparkfleetError(f"Cannot get {shown}: {reason}. Check the archive's location.") from None
    if (found := sha256(file)) != source.sha256:
        raise SparkfleetError(
            f"{shown} has sha256 {found}, but {source.sha256} is pinned. "
            "Find out why the archive changed before you pin the new hash."
        )
    return file


def _unpack(archive: Path, folder: Path) -> None:
    # A tar is asked for first: one whose last member is a wheel also passes for a zip.
    if not tarfile.is_tarfile(archive) and zipfile.is_zipfile(archive):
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
