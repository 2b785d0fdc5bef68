"""A model on the Hub, as its few small files describe it. Writes nothing, so that a plan can ask."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from sparkfleet_runtime.artifact import own
from sparkfleet_runtime.artifact.contents import Contents
from sparkfleet_runtime.artifact.files import JSON_LIMIT, parse_object, require_size
from sparkfleet_runtime.artifact.summary import Summary, foresee
from sparkfleet_runtime.node.artifacts import copies, hub
from sparkfleet_runtime.node.artifacts.manifest import Files, digest_of, size_of
from sparkfleet_runtime.node.files import sha256
from sparkfleet_runtime.node.layout import Layout


class Preview(TypedDict):
    files: Files  # those that serving needs
    left_out: list[str]
    summary: Summary


def preview(layout: Layout, repository: hub.Repository, folders: list[str], include: list[str]) -> Preview:
    files = hub.list_files(layout, repository, folders)
    contents = _HubContents(layout, repository, files, folders)
    summary = foresee(contents, {path: size_of(files, path) for path in files})
    taken = {path: files[path] for path in own.of_repository(contents, files, include)}
    return Preview(files=taken, left_out=own.left_out(files, taken), summary=summary)


class _HubContents(Contents):
    def __init__(
        self, layout: Layout, repository: hub.Repository, files: Files, folders: Sequence[str]
    ) -> None:
        self.files = self._entries = files
        self._layout = layout
        self._repository = repository
        self._folders = folders

    def read(self, name: str, limit: int = JSON_LIMIT) -> dict[str, Any]:
        size = size_of(self._entries, name)
        digest = digest_of(self._entries, name)
        require_size(name, size, limit)
        places = copies.find(self._layout, {name: [size, digest]}, self._folders, ())
        for place in map(Path, places.get(digest, ())):
            if sha256(place) == digest:
                return parse_object(place.read_bytes(), name)
        return parse_object(hub.read(self._repository, name, size, digest), name)
