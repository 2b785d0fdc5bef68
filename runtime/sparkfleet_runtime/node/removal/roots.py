"""What sparkfleet made under a root. It goes by name, since the user's files may lie in our folders."""

import os
import pwd
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.node.artifacts import stamps, store
from sparkfleet_runtime.node.artifacts.manifest import RECORD, records_in
from sparkfleet_runtime.node.artifacts.pool import Pool
from sparkfleet_runtime.node.builds import folders
from sparkfleet_runtime.node.layout import MARK, USER, Layout
from sparkfleet_runtime.node.removal import erasing, own_records
from sparkfleet_runtime.node.system import root

_ENVIRONMENTS = ("releases", "fusions")
# The logs come after the environments, of which an unfinished one is known by its log.
_MADE = {
    "releases": (".sparkfleet-replaced",),
    "fusions": (".sparkfleet-replaced", ".current", "current", "outcome.json"),
    "builds": (
        ".incoming",
        "as-shipped.json",
        "home",
        "python",
        "python-*.json",
        "store",
        "uv-*",
        "wheels",
        "work",
    ),
    "logs": ("build-releases-*.log", "build-fusions-*.log", "check-*.log"),
    "monitoring": ("metrics.json", "names.json", "notice.json"),
    "secrets": (
        ".tls.*",
        "api-key",
        "api-keys.json",
        "fusions-build.json",
        "metrics-key",
        "notify-command",
        "tls.crt",
        "tls.key",
    ),
}
# With these notes, a later deploy of a model from the Hub takes the commit that is here.
_MODEL_NOTES = (".origins", ".pins")


class RootSurvey(TypedDict):
    path: str
    has_software: bool  # anything of ours but models
    models: list[str]  # their folders, with that of an unfinished copy
    model_bytes: int
    strangers: list[str]  # what stays because it is not ours


def survey(layout: Layout) -> RootSurvey:
    mounted = erasing.mounts()
    models = _models(layout, mounted)
    made = [path for path in _made(layout, has_models=bool(models)) if _can_go(path, mounted)]
    has_empty_folder = any(_is_removable(layout.root / name, mounted) for name in root.FOLDERS)
    return RootSurvey(
        path=str(layout.root),
        has_software=bool(made or has_empty_folder or _has_cache(layout) or _is_claim_idle(layout)),
        models=[str(folder) for folder in models],
        model_bytes=_size(models),
        strangers=[
            str(path) for path in _strangers(layout, {*made, *models, *own_records.present()}, mounted)
        ],
    )


def clear(layout: Layout, path: str, with_models: bool) -> None:
    """The claim stays as long as anything lies under our names, or a later deploy would refuse the root."""
    layout = Layout(Path(path))
    if not root.is_ours(layout):
        return
    mounted = erasing.mounts()
    if with_models:
        _delete_models(layout, mounted)
    for group in _ENVIRONMENTS:
        for folder in folders.ours(layout, group):
            if _can_go(folder, mounted):
                _unmark(layout, folder)
                erasing.erase(folder, mounted)
    # The pool's links to a model's files are part of those files' stamps.
    with stamps.carried(store.home(layout)):
        for made in _made(layout, has_models=bool(_models(layout, mounted))):
            erasing.erase(made, mounted)
    _clear_service_folders(layout, mounted)
    erasing.remove_if_empty(layout.root / name for name in root.FOLDERS)
    if _is_claim_idle(layout):
        made_folders = root.made_folders(layout)
        (layout.root / root.CLAIM).unlink(missing_ok=True)
        erasing.remove_if_empty(made_folders)


def make_room(layout: Layout) -> None:
    """Deletes the files of the environments, which needs no write. Each is still known by its mark."""
    mounted = erasing.mounts()
    for group in _ENVIRONMENTS:
        for folder in folders.ours(layout, group):
            if _can_go(folder, mounted):
                erasing.erase(folder / "venv", mounted)
    erasing.erase(layout.package_cache, mounted)


def _made(layout: Layout, has_models: bool) -> list[Path]:
    found = [folder for group in _ENVIRONMENTS for folder in folders.ours(layout, group)]
    for name, patterns in _MADE.items():
        for pattern in patterns:
            # A pattern without a wildcard would miss a link that leads nowhere.
            matches = (layout.root / name).glob(pattern) if "*" in pattern else [layout.root / name / pattern]
            found += erasing.with_drafts(matches)
    if not has_models:
        found += erasing.with_drafts(store.home(layout) / name for name in _MODEL_NOTES)
    if not _holds_a_copy(Pool(layout)):
        found += erasing.with_drafts([Pool(layout).root])
    return [*found, *erasing.with_drafts(layout.root / name for name in root.FILES)]


def _models(layout: Layout, mounted: Collection[Path]) -> list[Path]:
    found = store.folders(layout)
    if _holds_a_copy(Pool(layout)):
        found.append(Pool(layout).root)
    return [folder for folder in found if _can_go(folder, mounted)]


def _holds_a_copy(pool: Pool) -> bool:
    return any(pool.verified.glob("*")) or any(pool.partial.glob("*"))


def _delete_models(layout: Layout, mounted: Collection[Path]) -> None:
    doomed = _models(layout, mounted)
    kept = [folder.name for folder in store.folders(layout) if folder not in doomed]
    # Pruning spares what the state names.
    for path in erasing.with_drafts(layout.root / name for name in root.FILES):
        erasing.erase(path, mounted)
    store.prune(layout, kept)
    if Pool(layout).root in doomed:
        erasing.erase(Pool(layout).root, mounted)


def _unmark(layout: Layout, folder: Path) -> None:
    """What a kill leaves is then still known as ours, and does not pass for complete."""
    layout.logs.mkdir(exist_ok=True)
    folders.log(layout, folder).touch()
    (folder / MARK).unlink(missing_ok=True)


def _clear_service_folders(layout: Layout, mounted: Collection[Path]) -> None:
    """What stays goes to root, or the next new account would inherit it with the number."""
    if _has_cache(layout):
        owner = layout.cache.stat().st_uid
        for path in layout.cache.iterdir():
            erasing.erase(path, mounted, owner)
        for folder, _, _ in os.walk(layout.cache, topdown=False):
            is_inside_a_mount = any(_is_below(Path(folder), mount, layout.cache) for mount in mounted)
            if os.stat(folder).st_uid == owner and not is_inside_a_mount:
                os.chown(folder, 0, 0)
    for path in (*layout.secrets.glob("*"), layout.secrets.resolve()):
        if _has_service_group(path):
            os.chown(path, -1, 0)


def _is_below(folder: Path, mount: Path, top: Path) -> bool:
    """Whether the folder is on a mount that lies inside `top`."""
    return top.resolve() in mount.parents and folder.resolve().is_relative_to(mount)


def _has_cache(layout: Layout) -> bool:
    """Its owner has no name if somebody has deleted the account."""
    if not layout.cache.is_dir():
        return False
    try:
        return pwd.getpwuid(layout.cache.stat().st_uid).pw_name == USER
    except KeyError:
        return True


def _has_service_group(path: Path) -> bool:
    with suppress(KeyError, FileNotFoundError):
        return not path.is_symlink() and path.group() == USER
    return False


def _is_removable(folder: Path, mounted: Collection[Path]) -> bool:
    is_empty = folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir())
    return is_empty and _can_go(folder, mounted)


def _is_claim_idle(layout: Layout) -> bool:
    return all(root.is_vacant(layout.root / name) for name in (*root.FOLDERS, *root.FILES))


def _can_go(path: Path, mounted: Collection[Path]) -> bool:
    """A mount is the user's, and so is left with all that leads to it."""
    place = erasing.real(path)
    return not any(mount.is_relative_to(place) for mount in mounted)


def _strangers(layout: Layout, ours: set[Path], mounted: Collection[Path]) -> Iterator[Path]:
    notes = {store.home(layout) / name for name in _MODEL_NOTES}
    for top in sorted(layout.root.iterdir()):
        if top in ours or top.name == root.CLAIM:
            continue
        if top.name not in root.FOLDERS or not top.is_dir():
            yield top
            continue
        for path in sorted(top.iterdir()):
            is_cached = top == layout.cache and _has_cache(layout) and _can_go(path, mounted)
            if is_cached and path.lstat().st_uid == top.stat().st_uid:
                continue
            if path not in ours and path not in notes:
                yield path
    for folder, record in records_in(store.home(layout)).items():
        listed = {MARK, RECORD, *(Path(path).parts[0] for path in record["files"])}
        yield from (path for path in sorted(folder.iterdir()) if path.name not in listed)


def _size(models: list[Path]) -> int:
    """Models share their equal files, which count once."""
    sizes = {}
    for folder in models:
        for path in folder.rglob("*"):
            if path.is_file() and not path.is_symlink():
                status = path.stat()
                sizes[status.st_dev, status.st_ino] = status.st_size
    return sum(sizes.values())
