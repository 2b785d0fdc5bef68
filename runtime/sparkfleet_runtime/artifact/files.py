"""Opening an artifact's files. Whatever is wrong with one becomes a message that starts with its name."""

import json
import os
import reprlib
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path, PurePosixPath
from typing import Any, TypeGuard

from sparkfleet_runtime.errors import InputError

AGAIN = "Download the artifact again."
# Owners edit configs, and a slip there is no reason to fetch the weights anew.
CORRECT = "Correct this file, or download it again."
MIB = 1 << 20
JSON_LIMIT = 64 * MIB
_LFS_POINTER = b"version https://git-lfs"

# A value from a file may be huge or deeply nested, so messages abridge it.
_abridged = reprlib.Repr()
_abridged.maxstring = 160
show = _abridged.repr


class ArtifactError(InputError):
    """The folder is damaged or contradicts itself."""


class UnsupportedArtifact(ArtifactError):
    """The folder may be sound, but is of a kind that we cannot run."""


@contextmanager
def collecting(problems: list[str]) -> Iterator[None]:
    """Note damage and carry on. An unsupported artifact still stops everything: the rest would be noise."""
    try:
        yield
    except UnsupportedArtifact:
        raise
    except ArtifactError as error:
        problems.append(str(error))


def is_count(value: object) -> TypeGuard[int]:
    return type(value) is int and value >= 0


def exists(root: Path, name: str) -> bool:
    """True for a dangling link too, which is damage and not an optional file left out."""
    return os.path.lexists(root / name)


def inside(path: object, source: str) -> str:
    """`path`, as `source` gives it, normalised. Judged as text, since a Hub cache's links all lead out."""
    if not (isinstance(path, str) and len(path) <= 512 and path.isprintable() and PurePosixPath(path).parts):
        raise ArtifactError(f"{source}: {show(path)} is not a file name. {AGAIN}")
    if path.startswith("/") or ".." in PurePosixPath(path).parts:
        raise ArtifactError(
            f"{source}: the path {show(path)} leaves the folder. Get the artifact from a source you trust."
        )
    return str(PurePosixPath(path))


@contextmanager
def opened(root: Path, name: str) -> Iterator[tuple[BufferedReader, int]]:
    """A regular file that holds real content, and its size."""
    path = root / name
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ArtifactError(f"{name}: not a regular file. {AGAIN}")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ArtifactError(f"{name}: a Git LFS pointer, not the file itself. Run `git lfs pull`.")
            file.seek(0)
            yield file, status.st_size
    except FileNotFoundError:
        if path.is_symlink():
            raise ArtifactError(
                f"{name}: a link to {os.readlink(path)}, which is missing. "
                "Copy the folder with its links followed (cp -rL), or download it again."
            ) from None
        raise ArtifactError(f"{name}: the file is missing. {AGAIN}") from None
    except OSError as error:
        raise ArtifactError(f"{name}: cannot be read ({error.strerror}). Check it and its folder.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"{show(key)} is listed twice")
    return mapping


def parse_object(data: bytes, what: str, *, unique: bool = False) -> dict[str, Any]:
    """`unique` refuses repeated keys, at a price that matters where objects are many."""
    remedy = CORRECT if what.endswith("config.json") else AGAIN
    try:
        value = json.loads(data.decode("utf-8-sig"), object_pairs_hook=_without_repeats if unique else None)
    except RecursionError:
        raise ArtifactError(f"{what}: JSON nested too deeply to be read. {remedy}") from None
    except UnicodeDecodeError:
        raise ArtifactError(f"{what}: not UTF-8 text. Save it as UTF-8, or download it again.") from None
    except ValueError as error:
        raise ArtifactError(f"{what}: not valid JSON ({error}). {remedy}") from None
    if not isinstance(value, dict):
        raise ArtifactError(f"{what}: holds {show(value)}, expected a JSON object. {remedy}")
    return value


def require_size(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise ArtifactError(f"{name}: {size:,} bytes, over the limit of {limit // MIB} MiB. {AGAIN}")


def read_bytes(root: Path, name: str, limit: int = JSON_LIMIT) -> bytes:
    with opened(root, name) as (file, size):
        require_size(name, size, limit)
        return file.read()


def read_object(root: Path, name: str, *, limit: int = JSON_LIMIT, unique: bool = True) -> dict[str, Any]:
    return parse_object(read_bytes(root, name, limit), name, unique=unique)


def as_warning(problem: str, consequence: str) -> str:
    """For a fault in a file that serving can do without. Another download would bring the same file."""
    fault = problem.removesuffix(AGAIN).removesuffix(CORRECT)
    return f"{fault.rstrip()} {consequence}"
