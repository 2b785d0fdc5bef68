"""A Hugging Face repository at one commit: its files, held to their hashes, and their way into the pool."""

import base64
import hashlib
import re
import threading
from collections.abc import Sequence
from pathlib import Path

from sparkfleet_runtime.artifact import downloads
from sparkfleet_runtime.artifact.files import inside, is_count
from sparkfleet_runtime.artifact.walk import MOST_FILES
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.artifacts import copies, hub_process, store
from sparkfleet_runtime.node.artifacts.hub_process import Client, Interrupted, Repository
from sparkfleet_runtime.node.artifacts.manifest import Files, digest_of, size_of
from sparkfleet_runtime.node.artifacts.pool import Pool, Receipt, listing, writing
from sparkfleet_runtime.node.files import sha256
from sparkfleet_runtime.node.layout import Layout

GIT = "git-"  # before the id of a file that the Hub keeps in git, and so knows no sha256 of
_DIGEST = re.compile(f"[0-9a-f]{{64}}|{GIT}[0-9a-f]{{40}}")

# What a plan has read, by hash, so that the download that follows it need not fetch it again.
_read: dict[str, bytes] = {}
# Where a firewall bars Xet's servers, each file would else wait for all of Xet's retries.
_xet_failed = threading.Event()


def resolve(layout: Layout, repository: Repository) -> str:
    """The commit that the repository's branch or tag is at now."""
    with hub_process.client(repository) as client:
        commit = str(client.ask("commit"))
    if not downloads.COMMIT.fullmatch(commit):
        raise SparkfleetError(
            f"the Hub names no commit for {repository['revision']}. Check sparkfleet_hub_endpoint."
        )
    return commit


def list_files(layout: Layout, client: Client, folders: Sequence[str]) -> Files:
    """A file kept in git stands under its git id, unless this node has a copy to take the sha256 from."""
    files = _tree(client)
    pooled = listing(Pool(layout).verified)
    nearby = store.folders(layout)
    for folder in folders:
        nearby += copies.model_folders(folder)
    for path, (size, digest) in files.items():
        if digest.startswith(GIT):
            places = [folder / path for folder in nearby]
            places += [Pool(layout).verified / name for name in pooled if pooled[name] == size]
            same = (place for place in places if copies.has_size(place, size) and _git_id(place) == digest)
            files[path] = size, next(map(sha256, same), digest)
    return {path: [size, digest] for path, (size, digest) in files.items() if "/." not in f"/{path}"}


def read(client: Client, path: str, size: int, digest: str) -> bytes:
    """A small file, verified, without touching the disk."""
    if digest not in _read:
        data = base64.b64decode(client.ask("read", path, size))
        git_id = GIT + hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()
        if digest not in (git_id, hashlib.sha256(data).hexdigest()):
            raise _mismatch(path)
        _read[digest] = data
    return _read[digest]


def download(
    layout: Layout, repository: Repository, paths: dict[str, str], wanted: dict[str, int]
) -> Receipt:
    """Fetches `wanted` files, continuing any that are partly here. `paths` names each hash."""
    pool = Pool(layout)
    before, error = pool.received(), None
    try:
        with hub_process.client(repository, None if _xet_failed.is_set() else pool.scratch) as client:
            for digest, size in wanted.items():
                _complete(client, paths[digest], pool.partial / digest, size)
    except Interrupted as interruption:
        error = str(interruption)
    with writing():
        return pool.settle(wanted, before, error)


def download_plain(layout: Layout, repository: Repository, files: Files) -> dict[str, str]:
    """Fetches files that are kept in git, and returns the sha256 for each git id."""
    pool = Pool(layout)
    pool.create()
    found = {}
    with hub_process.client(repository) as client:
        for path in files:
            git_id = digest_of(files, path)
            draft = pool.partial / git_id
            _complete(client, path, draft, size_of(files, path))
            if _git_id(draft) != git_id:
                draft.unlink()
                raise _mismatch(path)
            found[git_id] = sha256(draft)
            pool.keep(draft, found[git_id])
    return found


def _complete(client: Client, path: str, draft: Path, size: int) -> None:
    """The draft is named by the hash that it should come to have."""
    with writing():
        draft.touch()
        if draft.name in _read:
            draft.write_bytes(_read[draft.name])
    if draft.stat().st_size < size and client.ask("download", path, str(draft), size):
        _xet_failed.set()


def _tree(client: Client) -> dict[str, tuple[int, str]]:
    # This gets the Hub's own reason if the repository is gated, private or missing.
    client.ask("commit")
    rows = client.ask("files", MOST_FILES + 1)
    if len(rows) > MOST_FILES:
        raise SparkfleetError(f"the repository holds over {MOST_FILES:,} files. Name a model.")
    files = {}
    for row in rows:
        path = inside(row["path"], "the Hub's list of files")
        digest = str(row["sha256"] or f"{GIT}{row['git_id']}")
        if not _DIGEST.fullmatch(digest) or not is_count(row["size"]):
            raise SparkfleetError(f"the Hub lists no hash or size for {path}. Check sparkfleet_hub_endpoint.")
        files[path] = row["size"], digest
    return files


def _mismatch(path: str) -> SparkfleetError:
    return SparkfleetError(f"{path}: what the Hub sent does not have the hash that it lists. Run again.")


def _git_id(path: Path) -> str:
    return GIT + downloads.git_id(path)
