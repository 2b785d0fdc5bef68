"""Series planned against pinned archives, kept so that a deploy which changes nothing runs no patch."""

import base64
import hashlib
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from sparkfleet.packages.cache import cache_dir
from sparkfleet.patches.kinds.scripts.readable import MOST_NEIGHBOURS
from sparkfleet.patches.kinds.scripts.script import Script
from sparkfleet.patches.planning.compiled import NO_STACK, Installation
from sparkfleet.patches.planning.planner import plan_series
from sparkfleet.patches.tree.files import Edit, File
from sparkfleet.patches.tree.git import unified_diff
from sparkfleet.patches.tree.views import open_tree, walk
from sparkfleet.patches.verdicts import Outcome, Patch, Verdict
from sparkfleet_runtime.node.files import write


def plan(
    archive: Path, patches: Sequence[Patch], machine: str, installation: Installation = NO_STACK
) -> list[tuple[Outcome, str]]:
    """Each patch's outcome and diff. `archive` lies in the cache, where its path holds its hash."""
    key = _key(archive, patches, machine, installation)
    path = cache_dir("patches") / f"{key}.json"
    with suppress(OSError, ValueError, LookupError, TypeError):
        seal, _, body = path.read_bytes().partition(b"\n")
        if seal == _seal(body):
            return [_decode(item) for item in json.loads(body)]

    series = plan_series(open_tree(archive), patches, machine, installation=installation)
    results = [
        (outcome, unified_diff(outcome.changes).decode(errors="replace")) for outcome in series.outcomes
    ]
    # A conflict may be a passing one, such as a time limit on a busy machine.
    if key and series.fits:
        body = json.dumps([_encode(*result) for result in results]).encode()
        write(path, _seal(body) + b"\n" + body, 0o600)
    return results


def _seal(body: bytes) -> bytes:
    """A stored plan holds what the nodes will install, so a damaged one must not pass for whole."""
    return hashlib.sha256(body).hexdigest().encode()


def _key(archive: Path, patches: Sequence[Patch], machine: str, installation: Installation) -> str | None:
    # With this package's own code in the key, no verdict of another version is ever reused.
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    code = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    inputs: list[object] = [code, sys.version, str(archive), machine, asdict(installation)]
    inputs.append([(patch.name, patch.digest) for patch in patches])
    scripts = [patch for patch in patches if isinstance(patch, Script)]
    inputs.append([sorted(script.accept) for script in scripts])
    for folder in sorted({script.file.parent for script in scripts}):
        stamps = _folder_stamps(folder)
        if stamps is None:
            return None
        inputs.append(stamps)
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()


def _folder_stamps(folder: Path) -> list[object] | None:
    """Stamps every file in a script's folder, or returns None if that cannot be done quickly.

    The files that a confined script is granted would not do: any script can list the others' names, and
    one that runs unconfined can read them.
    """
    try:
        found = {path: (folder / path).stat() for path in islice(walk(folder), MOST_NEIGHBOURS)}
    except OSError:
        return None
    stamps: list[object] = [(path, s.st_size, s.st_ctime_ns) for path, s in sorted(found.items())]
    return [str(folder), *stamps] if len(found) < MOST_NEIGHBOURS else None


def _encode(outcome: Outcome, diff: str) -> dict[str, object]:
    files = {}
    for path, edit in outcome.changes.items():
        files[path] = [_encode_file(edit.before), _encode_file(edit.after)]
    return outcome.as_json() | {"files": files, "diff": diff}


def _encode_file(file: File | None) -> tuple[str, int] | None:
    if file is None:
        return None
    return base64.b64encode(file.content).decode(), file.mode


def _decode(data: dict[str, Any]) -> tuple[Outcome, str]:
    changes = {}
    for path, (before, after) in data["files"].items():
        changes[path] = Edit(_decode_file(before), _decode_file(after))
    return Outcome(data["name"], Verdict(data["verdict"]), data["reason"], changes), data["diff"]


def _decode_file(data: tuple[str, int] | None) -> File | None:
    if data is None:
        return None
    content, mode = data
    return File(base64.b64decode(content), mode)
