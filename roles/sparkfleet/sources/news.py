"""What a plan says of each patch, given the release that serves."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from sparkfleet.cluster.patched import Patched, PlannedPatch
from sparkfleet.sources.likeness import is_same_change
from sparkfleet_runtime.node.builds.release_record import PatchChange, ReleaseRecord
from sparkfleet_runtime.wording import some


@dataclass(frozen=True)
class Line:
    text: str
    is_news: bool = False  # Whether it tells of a change to the code that runs.
    diff: str = ""
    is_routine: bool = True  # Whether one that is no news can go unsaid.


@dataclass(frozen=True, eq=False)
class _Served:
    """A patch of the release that serves."""

    name: str
    source: str
    applies: bool
    change: PatchChange | None  # An older sparkfleet recorded none.


def in_full(patched: Patched) -> list[Line]:
    return [_whole(patch) if patch.diff else _idle(patch) for patch in patched.patches]


def unchanged(patched: Patched, release: str) -> list[Line]:
    return [_same(patch, release) if patch.diff else _idle(patch) for patch in patched.patches]


def since(record: ReleaseRecord, patched: Patched) -> list[Line]:
    served = _served_patches(record)
    partners = _pair(patched.patches, served)
    lines = []
    for place, patch in enumerate(patched.patches):
        lines.append(_compare(patch, partners.get(place), record, patched))
    for old in served:
        if old not in partners.values():
            lines.append(_dropped(old, record["id"]))
    if "changes" not in record:
        lines.extend(_left_unpatched(record, patched))
    return lines


def _served_patches(record: ReleaseRecord) -> list[_Served]:
    served = []
    for place, patch in enumerate(record["patches"]):
        change = record["changes"][place] if "changes" in record else None
        served.append(_Served(patch["name"], patch["source"], patch["verdict"] == "applies", change))
    return served


def _pair(patches: Sequence[PlannedPatch], served: list[_Served]) -> dict[int, _Served]:
    """Finds each patch's earlier self, by its place. A file may be listed twice, or have been renamed."""
    tests: list[Callable[[PlannedPatch, _Served], bool]] = [
        lambda patch, old: patch.name == old.name and _does_the_same(patch, old),
        _does_the_same,
        lambda patch, old: patch.name == old.name,
    ]
    partners: dict[int, _Served] = {}
    free = list(served)
    for test in tests:
        for place, patch in enumerate(patches):
            if place in partners:
                continue
            found = next((old for old in free if old.source == patch.source and test(patch, old)), None)
            if found:
                partners[place] = found
                free.remove(found)
    return partners


def _does_the_same(patch: PlannedPatch, old: _Served) -> bool:
    if not (old.change and patch.diff):
        return False
    return is_same_change(old.change["diff"], patch.diff, is_edited=old.change["digest"] != patch.digest)


def _compare(patch: PlannedPatch, old: _Served | None, record: ReleaseRecord, patched: Patched) -> Line:
    release = record["id"]
    if not (old and old.applies):
        return _whole(patch, ", which is new") if patch.diff else _idle(patch)
    if not patch.diff:
        text = f"no longer patch {patch.source} with {patch.name}, which is {patch.verdict}: {patch.reason}"
        return _gone(text.rstrip("."), old, release)
    if old.change is None:
        if _leaves_the_same_files(patch, record, patched):
            return Line(f"{patch.name} applies, and its files have the same content as in release {release}")
        return _whole(patch, f", which may have changed, as release {release} has no record of its diff")
    if not _does_the_same(patch, old):
        return _whole(patch, ", which has changed")
    if old.name != patch.name:
        return Line(f"{patch.name} applies as {old.name} does in release {release}")
    return _same(patch, release)


def _leaves_the_same_files(patch: PlannedPatch, record: ReleaseRecord, patched: Patched) -> bool:
    """The hashes of the patched files are all that an older record tells."""
    then = record["patched"][patch.source]["files"] if patch.source in record["patched"] else {}
    now = {edit["path"]: edit["after"] for edit in patched.edits.get(patch.source, [])}
    return all(path in then and path in now and then[path] == now[path] for path in patch.files)


def _left_unpatched(record: ReleaseRecord, patched: Patched) -> Iterator[Line]:
    """Without diffs on record, this is how a patch that has shrunk shows."""
    for source, then in record["patched"].items():
        now = {edit["path"] for edit in patched.edits.get(source, [])}
        if paths := sorted(then["files"].keys() - now):
            yield Line(f"no longer patch {some(paths)} of {source}, as release {record['id']} does", True)


def _whole(patch: PlannedPatch, remark: str = "") -> Line:
    return Line(f"patch {patch.source} with {patch.name}{remark}: {patch.reason}", True, patch.diff)


def _same(patch: PlannedPatch, release: str) -> Line:
    return Line(f"{patch.name} applies as in release {release}")


def _idle(patch: PlannedPatch) -> Line:
    return Line(f"{patch.name} is {patch.verdict}: {patch.reason}")


def _dropped(old: _Served, release: str) -> Line:
    if not old.applies:
        return Line(f"{old.name} is dropped, and changed nothing in release {release}")
    return _gone(f"drop {old.name} from {old.source}", old, release)


def _gone(text: str, old: _Served, release: str) -> Line:
    if old.change is None:
        return Line(f"{text}. Release {release} has no record of its diff", True)
    return Line(f"{text}. This was its change", True, old.change["diff"])
