"""The sizes and hashes that an artifact's publisher gives, in any of the three manifest schemas."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from sparkfleet_runtime.artifact.files import ArtifactError, as_warning, collecting, inside, is_count, show
from sparkfleet_runtime.artifact.listings import declared_failure

MANIFESTS = ("EXL3_MANIFEST.json", "exl3-manifest.json")
_NEWEST_SCHEMA = 2
# Key -> the field of a row that names the file, and the folder that a bare name is in.
_ROWS = {
    "files": ("path", ""),
    "quantized_shards": ("name", "layers/"),
    "retained_shards": ("name", "retained/"),
}
_METADATA = {
    "config_sha256": "config.json",
    "model_index_sha256": "model.safetensors.index.json",
    "chat_template_sha256": "chat_template.jinja",
    "tier_bitmap_sha256": "tier_bitmap.json",
}
_SIDECARS = (
    "layers/layer-*-part-*.json",
    "layer-*-part-*.json",
    "retained/retained-*.safetensors.json",
    "retained-*.safetensors.json",
)


class Claim(NamedTuple):
    source: str
    size: int | None
    sha256: str


@dataclass
class Published:
    manifest: str | None = None
    tensor_count: int | None = None
    claims: dict[str, Claim] = field(default_factory=dict)
    failure: str | None = None  # The publisher says that the conversion failed or did not finish.
    faults: list[str] = field(default_factory=list)  # Serving needs no manifest, so these refuse nothing.

    def warnings(self) -> list[str]:
        """One line, since a form that we do not know may fault every row."""
        if not self.faults:
            return []
        more = f"Nor are {len(self.faults) - 1:,} more such entries." if self.faults[1:] else ""
        return [as_warning(self.faults[0], f"It is not used to verify the weights. {more}".rstrip())]


def listed_files(manifest: dict[str, Any]) -> set[str]:
    """Passes over what is malformed, which the check reports."""
    found = set()
    for key, (name_field, folder) in _ROWS.items():
        rows = manifest.get(key)
        for row in rows if isinstance(rows, list) else ():
            name = row.get(name_field) if isinstance(row, dict) else None
            if isinstance(name, str):
                found.add(os.path.normpath(name if "/" in name else folder + name))
    return found


def size_on_disk(path: Path) -> int:
    return os.path.getsize(path) if os.path.isfile(path) else 0


def read_published(files: Collection[str], read: Callable[[str], dict[str, Any]]) -> Published:
    """`read` parses one of the model's `files`, which may still be on the Hub."""
    published = Published(manifest=next((name for name in MANIFESTS if name in files), None))
    if published.manifest:
        with collecting(published.faults):
            _read_manifest(read(published.manifest), published.manifest, files, published)
    # Sidecars are large, so they speak only for shards that the manifest leaves out.
    listed = {Path(path).name for path in published.claims}
    for sidecar, shard in _sidecars(files):
        if Path(shard).name not in listed:
            with collecting(published.faults):
                row = read(sidecar)
                if row.get("sha256") is not None:
                    published.claims[shard] = _claim(sidecar, shard, row.get("bytes"), row["sha256"])
    return published


def _read_manifest(
    manifest: dict[str, Any], source: str, files: Collection[str], published: Published
) -> None:
    published.failure = declared_failure(manifest, source)
    version = manifest.get("schema_version", 1)
    if not is_count(version):
        raise ArtifactError(f"{source}: schema_version is {show(version)}, expected an integer.")
    if version > _NEWEST_SCHEMA:
        raise ArtifactError(
            f"{source}: schema_version is {show(version)}, and this sparkfleet reads 1 to {_NEWEST_SCHEMA}."
        )
    if not manifest.keys() & _ROWS.keys():
        raise ArtifactError(f"{source}: has none of the lists {', '.join(_ROWS)}.")
    if is_count(count := manifest.get("indexed_tensor_count")):
        published.tensor_count = count
    for name, folder, size, sha256 in _rows(files, source, manifest):
        with collecting(published.faults):
            path = inside(name, source)
            path = path if "/" in path else folder + path
            claim = _claim(source, path, size, sha256)
            if published.claims.setdefault(path, claim) != claim:
                raise ArtifactError(f"{source}: {path} is listed twice, with other contents.")


def _rows(
    files: Collection[str], source: str, manifest: dict[str, Any]
) -> Iterator[tuple[object, str, object, object]]:
    for key, (name_field, folder) in _ROWS.items():
        rows = manifest.get(key, [])
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            raise ArtifactError(f"{source}: {key} is {show(rows)}, expected a list of objects.")
        for row in rows:
            yield row.get(name_field), folder, row.get("bytes"), row.get("sha256")
    metadata = dict(_METADATA)
    # One release hashes this file without having the folder; nothing is loaded from it.
    if "retained/manifest.json" in files:
        metadata["retained_manifest_sha256"] = "retained/manifest.json"
    for key, path in metadata.items():
        if manifest.get(key) is not None:
            yield path, "", None, manifest[key]


def _claim(source: str, path: str, size: object, sha256: object) -> Claim:
    if not (size is None or is_count(size)):
        raise ArtifactError(f"{source}: the size of {path} is {show(size)}, expected a number.")
    if not isinstance(sha256, str) or not re.fullmatch("[0-9a-fA-F]{64}", sha256):
        raise ArtifactError(f"{source}: the sha256 of {path} is {show(sha256)}, not 64 hex digits.")
    return Claim(source, size, sha256.lower())


def _sidecars(files: Collection[str]) -> Iterator[tuple[str, str]]:
    for name in sorted(files):
        if any(fnmatchcase(name, pattern) for pattern in _SIDECARS):
            yield name, name.removesuffix(".json").removesuffix(".safetensors") + ".safetensors"
