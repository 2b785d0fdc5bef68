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

from sparkfleet_runtime.artifact.files import inside
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.transfer import copies, store
from sparkfleet_runtime.node.transfer.manifest import Files, sha256
from sparkfleet_runtime.node.transfer.pool import Pool, Receipt, listing, writing
from sparkfleet_runtime.node.transfer.survey import MOST_FILES

GIT = "git-"  # before the id of a file that the Hub keeps in git, and so knows no sha256 of
_TIMEOUT = 30
_LISTING_LIMIT = 64 << 20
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
    route = f"api/models/{repository['name']}/revision/{repository['revision']}?blobs=true"
    with _get(repository, route) as response:
        text = response.read(_LISTING_LIMIT)
    try:
        rows = json.loads(text)["siblings"]
        files = {inside(row["rfilename"], repository["name"]): _entry(row) for row in rows[: MOST_FILES + 1]}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = error if isinstance(error, SparkfleetError) else "Check sparkfleet_hub_endpoint."
        raise SparkfleetError(f"{repository['endpoint']} sent no usable list of files. {cause}") from None
    if len(files) > MOST_FILES:
        raise SparkfleetError(f"{repository['name']} holds over {MOST_FILES:,} files. Name a model.")
    pooled = listing(Pool(layout).verified)
    nearby = [*store.folders(layout), *map(Path, folders)]
    for path, (size, digest) in files.items():
        if digest.startswith(GIT):
            places = [folder / path for folder in nearby]
            places += [Pool(layout).verified / name for name in pooled if pooled[name] == size]
            same = (place for place in places if copies.has_size(place, size) and _git_id(place) == digest)
            files[path] = size, next(map(sha256, same), digest)
    return {path: entry for path, entry in files.items() if "/." not in f"/{path}"}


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
        answer = f"{url} answered {error.code} {error.reason}"
        if error.code in _ADVICE:
            raise SparkfleetError(f"{answer}. {_ADVICE[error.code]}") from None
        raise _Interrupted(answer) from None
    except (OSError, HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise _Interrupted(
            f"cannot read from {repository['endpoint']} ({cause}). Check the node's network"
        ) from None


def _entry(row: dict[str, Any]) -> tuple[int, str]:
    digest = row["lfs"]["sha256"] if row.get("lfs") else GIT + row["blobId"]
    if not re.fullmatch(f"[0-9a-f]{{64}}|{GIT}[0-9a-f]{{40}}", digest):
        raise ValueError(digest)
    return int(row["size"]), digest


def _git_id(path: Path) -> str:
    with path.open("rb") as file:
        header = b"blob %d\0" % path.stat().st_size
        return GIT + hashlib.file_digest(file, lambda: hashlib.sha1(header)).hexdigest()
