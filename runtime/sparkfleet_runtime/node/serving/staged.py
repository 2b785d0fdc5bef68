"""The releases and artifacts that lie on this node."""

from pathlib import Path

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.artifacts import store
from sparkfleet_runtime.node.builds import folders as environments
from sparkfleet_runtime.node.builds import releases
from sparkfleet_runtime.node.layout import MARK, Layout
from sparkfleet_runtime.node.machine import Machine
from sparkfleet_runtime.node.state import Launch


def lacking(layout: Layout, launch: Launch) -> list[str]:
    """A clause for each folder of the launch that is not what its name says."""
    release = releases.inspect(layout, launch["release"])
    differing = {layout.release(launch["release"]): list(release["drift"]) if release["complete"] else [MARK]}
    for id in state.artifacts(launch):
        differing[layout.artifact(id)] = store.verify(layout, id)
    found = []
    for folder, paths in differing.items():
        if paths == [MARK]:
            found.append(f"{folder} is not complete")
        elif paths:
            found.append(f"{folder / paths[0]} is not as it was when it was staged")
    return found


def require_staged(layout: Layout, launch: Launch) -> None:
    if faults := lacking(layout, launch):
        raise SparkfleetError(f"{faults[0]}, so nothing was switched. Run deploys/serve.py.")


def newest(layout: Layout, kind: str) -> list[str]:
    """The ids of our `releases` or `artifacts`, the last staged first."""
    staged = environments.ours(layout, kind) if kind == "releases" else store.folders(layout)
    staged = [path for path in staged if not path.name.startswith(".")]
    return [path.name for path in sorted(staged, key=_staged_at, reverse=True)]


def _staged_at(folder: Path) -> float:
    """A folder's own time moves whenever a record in it is renewed."""
    return (folder / MARK).stat().st_mtime if Layout.is_complete(folder) else folder.stat().st_mtime


def mark_versions(machine: Machine, launch: Launch) -> list[int | None]:
    """These change when a folder of the launch is repaired, whatever the clock says."""
    layout = machine.layout
    folders = [layout.release(launch["release"]), *map(layout.artifact, state.artifacts(launch))]
    return [machine.disk.version(folder / MARK) for folder in folders]
