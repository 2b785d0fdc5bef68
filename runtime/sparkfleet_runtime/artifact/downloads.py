"""What a download leaves beside a model: the hashes of its files, and signs that it did not finish."""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from sparkfleet_runtime.artifact.files import ArtifactError

# The Hub knows a large file by its sha256, and a small one by its id in git.
_HASH = re.compile("[0-9a-f]{64}|[0-9a-f]{40}")
COMMIT = re.compile("[0-9a-f]{40}")
_METADATA = ".cache/huggingface/download"
_UNFINISHED = (".aria2", ".incomplete", ".part", ".partial", ".crdownload")
_NOTED_WITHIN = 10  # seconds from a file's last byte to the note of its download


class Download(NamedTuple):
    digest: str
    source: str  # where the hash stands
    at: float | None = None  # when it ended, if that is on record
    commit: str | None = None


def download_of(root: Path, path: str) -> Download | None:
    """From the name of a blob in the Hugging Face cache, or from what `hf download --local-dir` notes."""
    if blob := blob_of(root / path):
        return Download(blob, f"blobs/{blob}")
    source = f"{_METADATA}/{path}.metadata"
    if not os.path.isfile(root / source):
        return None
    try:
        with (root / source).open(encoding="utf-8-sig") as file:
            commit, digest, at = file.read(1024).split()
        return Download(digest, source, float(at), commit) if _HASH.fullmatch(digest) else None
    except (OSError, ValueError):  # huggingface_hub, too, takes such a note for absent.
        return None


def blob_of(path: Path) -> str | None:
    """Only the first link counts: a blob may be a link itself, to a name that is another kind of hash."""
    if not os.path.islink(path):
        return None
    target = path.readlink()
    return target.name if target.parent.name == "blobs" and _HASH.fullmatch(target.name) else None


def require_unchanged(root: Path, path: str, sha256: str) -> None:
    """Holds a file to the hash that its download left, if any."""
    download = download_of(root, path)
    if not download:
        return
    found = _hash_like(download, root / path, sha256)
    if found != download.digest:
        keep = "put the file in the link's place" if download.at is None else f"delete {download.source}"
        raise ArtifactError(
            f"{path}: its hash is {found}, but it was downloaded as {download.digest}. "
            f"Delete it and download it again. If you changed it on purpose, {keep}."
        )


def was_edited(root: Path, path: str, sha256: str) -> bool:
    """Refuses a file that differs though nothing has written to it since its download."""
    download = download_of(root, path)
    if not download or _hash_like(download, root / path, sha256) == download.digest:
        return False
    # A file that was put in its place may be older, since wget, unzip and `cp -p` keep its time.
    if download.at is not None and 0 <= download.at - (root / path).stat().st_mtime < _NOTED_WITHIN:
        require_unchanged(root, path, sha256)
    return True


def _hash_like(download: Download, file: Path, sha256: str) -> str:
    return sha256 if len(download.digest) == len(sha256) else git_id(file)


def git_id(path: Path) -> str:
    with path.open("rb") as file:
        header = b"blob %d\0" % path.stat().st_size
        return hashlib.file_digest(file, lambda: hashlib.sha1(header)).hexdigest()


def unfinished(paths: Iterable[str]) -> dict[str, str]:
    """A downloader's working file -> the file that it was for."""
    return {path: os.path.splitext(path)[0] for path in paths if path.endswith(_UNFINISHED)}


def leftovers(root: Path) -> list[str]:
    """The working files of huggingface_hub. Their names do not tell which file they were for."""
    found = [str(path.relative_to(root)) for path in root.glob(f"{_METADATA}/**/*.incomplete")]
    if root.parent.name == "snapshots":
        found += [f"../../blobs/{path.name}" for path in root.parent.parent.glob("blobs/*.incomplete")]
    return sorted(found)


def snapshot_in(folder: Path, revision: str | None = None) -> Path:
    """The model in a repository's folder in the Hugging Face cache. Any other folder is its own model."""
    snapshots = folder / "snapshots"
    if os.path.lexists(folder / "config.json") or not os.path.isdir(snapshots):
        return folder
    commits = sorted(name for name in os.listdir(snapshots) if COMMIT.fullmatch(name))
    reference = folder / "refs" / (revision or "main")
    if os.path.isfile(reference):
        revision = reference.read_text(encoding="utf-8-sig", errors="replace").strip()
    if not revision and len(commits) == 1:
        revision = commits[0]
    if not revision or revision not in commits:
        cause = f"has no snapshot {revision:.40}" if revision else "does not say which snapshot is meant"
        remedy = f"Name one of the folders in snapshots/: {', '.join(commits)}" if commits else "Download it"
        raise ArtifactError(f"{folder}: {cause}. {remedy}.")
    return snapshots / revision
