"""What a Hub commit turned out to hold. With this note, later runs need neither the Hub nor a check."""

import hashlib
from pathlib import Path
from typing import NotRequired, TypedDict

from sparkfleet_runtime.artifact import ArtifactError, check
from sparkfleet_runtime.artifact.contents import FolderContents
from sparkfleet_runtime.artifact.summary import Summary, from_stored, summarize
from sparkfleet_runtime.node import records
from sparkfleet_runtime.node.artifacts import store
from sparkfleet_runtime.node.artifacts.manifest import VERSION, Files, identify, read_versioned
from sparkfleet_runtime.node.artifacts.survey import disagreements
from sparkfleet_runtime.node.layout import Layout


class Origin(TypedDict):
    version: int
    files: Files
    warnings: list[str]
    summary: NotRequired[Summary]  # Notes from before plain models have none.


def recall(layout: Layout, name: str) -> Origin | None:
    return read(_note(layout, name))


def read(path: Path) -> Origin | None:
    origin: Origin | None = read_versioned(path)
    if origin and "summary" in origin:
        origin["summary"] = from_stored(origin["summary"])
    return origin


def remember(layout: Layout, name: str, origin: Origin) -> None:
    records.write(_note(layout, name), origin, compact=True)


def examine(layout: Layout, files: Files) -> Origin:
    """Checks a downloaded artifact that is assembled. It need not be marked complete."""
    folder = layout.artifact(identify(files))
    report = check(folder)
    contents = FolderContents(folder)
    if problems := report.problems or disagreements(files, contents):
        raise ArtifactError("\n  ".join(["this revision cannot be served:", *problems]))
    return Origin(
        version=VERSION,
        files=files,
        warnings=report.warnings,
        summary=summarize(contents, report),
    )


def _note(layout: Layout, name: str) -> Path:
    return store.home(layout) / ".origins" / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.json"
