"""A Hugging Face repository at one commit. With urllib, since a bare node has no huggingface_hub."""

import hashlib
import io
import json
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import Any, BinaryIO, TypedDict
from urllib.parse import quote, urlsplit

from sparkfleet_runtime.artifact import downloads
from sparkfleet_runtime.artifact.files import inside
from sparkfleet_runtime.artifact.walk import MOST_FILES
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import masking
from sparkfleet_runtime.node.artifacts import copies, store
from sparkfleet_runtime.node.artifacts.manifest import Files
from sparkfleet_runtime.node.artifacts.pool import Pool, Receipt, listing, writing
from sparkfleet_runtime.node.files import sha256
from sparkfleet_runtime.node.layout import Layout

GIT = "git-"  # before the id of a file that the Hub keeps in git, and so knows no sha256 of
_TIMEOUT = 30
_LISTING_LIMIT = 64 << 20
_NEXT_PAGE = re.compile(r'<([^>]*)>;\s*rel="?next')
_ADVICE = {
    401: "If the repository is private or gated, set sparkfleet_hub_token to a token that may read it.",
    403: "Accept the repository's terms on the Hub, as the owner of sparkfleet_hub_token.",
    404: "Check sparkfleet_model and sparkfleet_model_revision, or the drafter's two settings.",
}


class Repository(TypedDict):
    endpoint: str
    name: str
    revision: str
    token: str | None


# What a plan has read, by route, so that the download that follows it need not fetch it again.
_read: dict[str, bytes] = {}


class _Interrupted(SparkfleetError):
    """Another try may get further."""


class _Redirects(urllib.request.HTTPRedirectHandler):
    """Large files come from other hosts, which must not see the token."""

    def redirect_request(self, req: urllib.request.Request, *args: Any) -> Any:
        following = super().redirect_request(req, *args)
        if following and urlsplit(following.full_url)[:2] != urlsplit(req.full_url)[:2]:
            following.remove_header("Authorization")
        return following


def list_files(layout: Layout, repository: Repository, folders: Sequence[str]) -> Files:
    """A file kept in git stands under its git id, unless this node has a copy to take the sha256 from."""
    files = _tree(repository)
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


def download(
    layout: Layout, repository: Repository, paths: dict[str, str], wanted: dict[str, int]
) -> Receipt:
    """Fetches `wanted` files, continuing any that are partly here. `paths` names each hash."""
    pool = Pool(layout)
    before, error = pool.received(), None
    try:
        for digest, size in wanted.items():
            _append(repository, paths[digest], pool.partial / digest, size)
    except _Interrupted as interruption:
        error = str(interruption)
    with writing():
        return pool.settle(wanted, before, error)


def download_plain(layout: Layout, repository: Repository, path: str, size: int, git_id: str) -> str:
    """Fetches a file that is kept in git, and returns its sha256."""
    pool = Pool(layout)
    pool.create()
    draft = pool.partial / git_id
    _retrying(lambda: _append(repository, path, draft, size))
    if _git_id(draft) != git_id:
        draft.unlink()
        raise _mismatch(path)
    digest = sha256(draft)
    pool.keep(draft, digest)
    return digest


def read(repository: Repository, path: str, size: int, digest: str) -> bytes:
    """A small file, verified, without touching the disk."""
    buffer = io.BytesIO()
    _retrying(lambda: _continue(repository, path, buffer, size))
    data = buffer.getvalue()
    git_id = GIT + hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()
    if digest not in (git_id, hashlib.sha256(data).hexdigest()):
        raise _mismatch(path)
    _read[_route(repository, path)] = data
    return data


def _retrying(step: Callable[[], None]) -> None:
    for pause in (1, 2):
        with suppress(_Interrupted):
            return step()
        time.sleep(pause)
    return step()


def _mismatch(path: str) -> SparkfleetError:
    return SparkfleetError(f"{path}: what the Hub sent does not have the hash that it lists. Run again.")


def _route(repository: Repository, path: str) -> str:
    return f"{repository['name']}/resolve/{repository['revision']}/{quote(path)}"


def _append(repository: Repository, path: str, target: Path, size: int) -> None:
    with writing(), target.open("ab") as file:
        _continue(repository, path, file, size)


def _continue(repository: Repository, path: str, file: BinaryIO, size: int) -> None:
    route = _route(repository, path)
    file.write(_read.get(route, b"")[file.tell() :])
    if file.tell() >= size:
        return
    with _get(repository, route, file.tell()) as response:
        if response.status != 206:
            file.truncate(0)
            file.seek(0)
        while file.tell() < size and (chunk := response.read1(1 << 20)):
            with writing():
                file.write(chunk)
    if file.tell() < size:
        raise _Interrupted(f"the download of {path} ended after {file.tell():,} of {size:,} bytes")


@contextmanager
def _get(repository: Repository, route: str, offset: int = 0) -> Iterator[HTTPResponse]:
    headers = {"User-Agent": "sparkfleet", "Accept-Encoding": "identity"}
    if repository["token"]:
        headers["Authorization"] = f"Bearer {repository['token']}"
    if offset:
        headers["Range"] = f"bytes={offset}-"
    url = f"{repository['endpoint']}/{route}"
    try:
        opener = urllib.request.build_opener(_Redirects)
        with opener.open(urllib.request.Request(url, headers=headers), timeout=_TIMEOUT) as response:
            yield response
    except urllib.error.HTTPError as error:
        answer = f"{_shown(repository)}/{route.partition('?')[0]} answered {error.code}"
        if error.code in _ADVICE:
            raise SparkfleetError(f"{answer}. {_ADVICE[error.code]}") from None
        raise _Interrupted(answer) from None
    except (OSError, HTTPException) as error:
        cause = masking.masked(str(getattr(error, "reason", error)), [repository["token"] or ""])
        raise _Interrupted(
            f"cannot read from {_shown(repository)} ({cause}). Check the node's network"
        ) from None


def _tree(repository: Repository) -> dict[str, tuple[int, str]]:
    """The `siblings` of the model's own route may be cut short, or empty. The tree is whole."""
    route = f"api/models/{repository['name']}/tree/{repository['revision']}"
    query, files, count = "recursive=true", {}, 0
    while query:
        with _get(repository, f"{route}?{query}") as response:
            text = response.read(_LISTING_LIMIT)
            following = _NEXT_PAGE.search(response.headers.get("Link", ""))
        try:
            rows = json.loads(text)
            for row in rows:
                if row["type"] == "file":
                    files[inside(row["path"], repository["name"])] = _entry(row)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            advice = "Check sparkfleet_hub_endpoint, and for a gated repository sparkfleet_hub_token."
            cause = error if isinstance(error, SparkfleetError) else advice
            raise SparkfleetError(f"{_shown(repository)} sent no usable list of files. {cause}") from None
        count += len(rows)
        if count > MOST_FILES:
            raise SparkfleetError(f"{repository['name']} holds over {MOST_FILES:,} files. Name a model.")
        # Only the query is taken, so that the token goes to no other host than the one that was set.
        query = urlsplit(following[1]).query if following and rows else ""
    return files


def _entry(row: dict[str, Any]) -> tuple[int, str]:
    digest = row["lfs"]["oid"] if row.get("lfs") else GIT + row["oid"]
    if not re.fullmatch(f"[0-9a-f]{{64}}|{GIT}[0-9a-f]{{40}}", digest):
        raise ValueError(digest)
    return int(row["size"]), digest


def _shown(repository: Repository) -> str:
    """A mirror's URL may hold a token in its path."""
    return masking.masked_url(repository["endpoint"])


def _git_id(path: Path) -> str:
    return GIT + downloads.git_id(path)
