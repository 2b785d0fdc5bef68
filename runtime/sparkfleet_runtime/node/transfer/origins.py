"""What a Hub commit turned out to hold. With this note, later runs need neither the Hub nor a check."""

import hashlib
import json
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.artifact import ArtifactError, check, publisher_hashes
from sparkfleet_runtime.artifact.config import CONFIG, read_config
from sparkfleet_runtime.node.files import write
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.transfer import copies, store
from sparkfleet_runtime.node.transfer.manifest import VERSION, Files, identify, read_versioned
from sparkfleet_runtime.node.transfer.pool import Pool
from sparkfleet_runtime.node.transfer.survey import disagreements


class Origin(TypedDict):
    version: int
    files: Files
    rank_bytes: int
    warnings: list[str]


def recall(layout: Layout, name: str) -> Origin | None:
    origin: Origin | None = read_versioned(_note(layout, name))
    return origin


def remember(layout: Layout, name: str, origin: Origin) -> None:
    write(_note(layout, name), json.dumps(origin))


def check_config(layout: Layout, files: Files, folders: list[str]) -> None:
    """Refuses a model that we cannot run before its weights are downloaded."""
    if CONFIG in files:
        pool = Pool(layout)
        pool.create()
        if copies.adopt(layout, copies.find(layout, {CONFIG: files[CONFIG]}, folders, ())):
            (pool.scratch / CONFIG).write_bytes((pool.verified / files[CONFIG][1]).read_bytes())
            read_config(pool.scratch)


def examine(layout: Layout, files: Files) -> Origin:
    """Checks a downloaded artifact that is assembled, but not yet marked complete."""
    folder = layout.artifact(identify(files))
    report = check(folder)
    if problems := report.problems or disagreements(files, publisher_hashes(folder)):
        raise ArtifactError("\n  ".join(["this revision cannot be served:", *problems]))
    return Origin(version=VERSION, files=files, rank_bytes=report.rank_bytes, warnings=report.warnings)


def _note(layout: Layout, name: str) -> Path:
    return store.home(layout) / ".origins" / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.json"
