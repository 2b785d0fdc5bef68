"""A model on the Hub, as its small files describe it. Writes nothing, so that a plan can ask.

Whatever the check after the download would refuse of those files is refused here.
"""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.artifact import ArtifactError, edits, own
from sparkfleet_runtime.artifact.contents import Contents
from sparkfleet_runtime.artifact.files import JSON_LIMIT, require_size
from sparkfleet_runtime.artifact.integrity import check_index_encoding, check_serving_files, weight_claims
from sparkfleet_runtime.artifact.records import check_records
from sparkfleet_runtime.artifact.summary import Summary, foresee
from sparkfleet_runtime.node.artifacts import copies, hub, hub_process
from sparkfleet_runtime.node.artifacts.hub_process import Client, Repository
from sparkfleet_runtime.node.artifacts.manifest import Files, digest_of, digests, size_of
from sparkfleet_runtime.node.files import sha256
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.wording import some


class Preview(TypedDict):
    files: Files  # those that serving needs
    left_out: list[str]
    summary: Summary
    warnings: list[str]


def preview(layout: Layout, repository: Repository, folders: list[str], include: list[str]) -> Preview:
    with hub_process.client(repository) as client:
        files = hub.list_files(layout, client, folders)
        contents = _HubContents(layout, client, files, folders)
        summary = foresee(contents, {path: size_of(files, path) for path in files})
        problems = list(_damaged_weights(contents, files))
        warnings: list[str] = []
        check_serving_files(contents, problems, warnings)
        if summary["exl3"]:
            check_records(contents, problems, warnings)
        else:
            check_index_encoding(contents, warnings)
        if problems:
            raise ArtifactError("\n    ".join(problems))
        warnings += _edits(contents, files)
        taken = {path: files[path] for path in own.of_repository(contents, files, include)}
    return Preview(files=taken, left_out=own.left_out(files, taken), summary=summary, warnings=warnings)


def _damaged_weights(contents: Contents, files: Files) -> Iterator[str]:
    differing = []
    for path, claim in sorted(weight_claims(contents).items()):
        if path not in files or claim.size not in (None, size_of(files, path)):
            differing.append(path)
            continue
        digest = digest_of(files, path)
        if digest != claim.sha256 and not digest.startswith(hub.GIT):
            differing.append(path)
    if differing:
        source = contents.published.claims[differing[0]].source
        names = some(differing, most=3)
        yield f"{names}: missing on the Hub, or not what {source} lists. Name another revision."


def _edits(contents: Contents, files: Files) -> Iterator[str]:
    """Publishers, too, change a template and leave its old hash in their manifest."""
    for path, digest in sorted(digests(files).items()):
        if path not in contents.published.claims or contents.is_weights(path):
            continue
        if digest.startswith(hub.GIT):
            if not own.is_read_by_vllm(path):
                continue  # The check after the download names it.
            digest = hashlib.sha256(contents.read_bytes(path)).hexdigest()
        if reason := edits.against_publisher(contents, path, digest):
            yield edits.edit_warning(path, reason)


class _HubContents(Contents):
    def __init__(self, layout: Layout, client: Client, files: Files, folders: Sequence[str]) -> None:
        self.files = self._entries = files
        self._layout = layout
        self._client = client
        self._folders = folders

    def read_bytes(self, name: str, limit: int = JSON_LIMIT) -> bytes:
        size = size_of(self._entries, name)
        digest = digest_of(self._entries, name)
        require_size(name, size, limit)
        places = copies.find(self._layout, {name: [size, digest]}, self._folders, ())
        for place in map(Path, places.get(digest, ())):
            if sha256(place) == digest:
                return place.read_bytes()
        return hub.read(self._client, name, size, digest)
