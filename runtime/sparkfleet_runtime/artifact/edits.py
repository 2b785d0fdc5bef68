"""The files besides the weights that an owner has changed. They are named, and served as they are."""

import hashlib
import os
from collections.abc import Collection

from sparkfleet_runtime.artifact import downloads, own
from sparkfleet_runtime.artifact.contents import Contents, FolderContents
from sparkfleet_runtime.artifact.files import ArtifactError, as_warning, collecting, opened
from sparkfleet_runtime.artifact.index import INDEX_LIMIT
from sparkfleet_runtime.artifact.manifest import size_on_disk

_NOT_DOWNLOADED = "was not downloaded with the weights"


def find_edits(
    contents: FolderContents, paths: Collection[str], deep: bool, problems: list[str], warnings: list[str]
) -> list[str]:
    """Returns the edited files, and adds a warning for each. Only `deep` reads one of unusual size."""
    root = contents.root
    reasons = dict.fromkeys(_added(contents, paths), _NOT_DOWNLOADED)
    downloaded = own.of_repository(contents, [path for path in paths if downloads.download_of(root, path)])
    for path in sorted({*downloaded, *contents.published.claims}):
        if contents.is_weights(path):
            continue
        if size_on_disk(root / path) > INDEX_LIMIT and not deep:
            continue
        try:
            with opened(root, path) as (file, _):
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        except ArtifactError as error:
            # Another check refuses the file if serving needs it.
            if path in contents.published.claims:
                warnings.append(as_warning(str(error), f"{contents.published.claims[path].source} lists it."))
            continue
        if reason := against_publisher(contents, path, sha256):
            reasons[path] = reason
        with collecting(problems):
            if downloads.was_edited(root, path, sha256):
                reasons[path] = "differs from what was downloaded"
    warnings.extend(edit_warning(path, reason) for path, reason in sorted(reasons.items()))
    return sorted(reasons)


def against_publisher(contents: Contents, path: str, sha256: str) -> str | None:
    claim = contents.published.claims.get(path)
    if claim and claim.sha256 != sha256:
        return f"differs from what {claim.source} lists"
    return None


def edit_warning(path: str, reason: str) -> str:
    return f"{path}: {reason}, and is served as edited."


def _added(contents: FolderContents, paths: Collection[str]) -> list[str]:
    """In a downloaded model, the configs and templates that came another way, or from another commit."""
    root = contents.root
    of_weights = [downloads.download_of(root, path) for path in paths if contents.is_weights(path)]
    commits = {download.commit for download in of_weights if download}
    if not commits:
        return []
    added = []
    for path in paths:
        if own.is_read_by_vllm(path) and os.path.isfile(root / path):
            download = downloads.download_of(root, path)
            if not download or download.commit not in commits:
                added.append(path)
    return added
