"""The fusions' environment on this node: verifying it, switching it on, and remembering how that went."""

import json
import shutil
import signal
from pathlib import Path
from typing import Any, TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files, records
from sparkfleet_runtime.node.builds import folders
from sparkfleet_runtime.node.builds.contents import FUSIONS_HOOK
from sparkfleet_runtime.node.layout import USER, Layout
from sparkfleet_runtime.node.process import run, tail
from sparkfleet_runtime.node.system import apt
from sparkfleet_runtime.wording import amount

FORMAT = 1
GROUP = "fusions"
HOOK_LINE = "import sparkfleet_runtime.fusions.automatic as fusions; fusions.install()\n"
_VERIFY_SECONDS = 900  # with the kernels' first compilation


class Outcome(TypedDict):
    inputs: str  # the hash of all that the attempt depended on
    state: str  # one of verify's, or "failed"
    reason: str
    speed_ratio: float | None


class FusionsStatus(TypedDict):
    outcome: Outcome | None
    current: str | None  # the id of the environment that scripts use, if it is whole
    on: bool  # whether the fusions switch on by themselves there


def survey(layout: Layout) -> FusionsStatus:
    current = _current(layout)
    whole = layout.is_complete(current.resolve().parent) and (current / "bin/python").exists()
    return {
        "outcome": _last_outcome(layout),
        "current": current.resolve().parent.name if whole else None,
        "on": any(files.read(hook) == HOOK_LINE for hook in _hooks(current)),
    }


def prepare(layout: Layout, packages: list[str], disk_bytes: int) -> None:
    """Installs the packages, if the build fits: it must not fill the disk that serving writes to."""
    if (free := shutil.disk_usage(layout.root).free) < disk_bytes:
        found = f"needs {amount(disk_bytes)} under {layout.root}, which has {amount(free)} free"
        raise SparkfleetError(f"The build {found}. Make room.")
    if missing := apt.missing(packages):
        apt.install(layout, missing)


def adopt(layout: Layout, id: str, inputs: str) -> Outcome:
    """Makes a built environment the current one, with the fusions on only if they are right and no slower."""
    venv = layout.root / GROUP / id / "venv"
    report = _verify(layout, venv)
    outcome = Outcome(
        inputs=inputs, state=report["state"], reason=report["reason"], speed_ratio=report["speed_ratio"]
    )
    for hook in _hooks(venv):
        if is_gain(outcome):
            files.write(hook, HOOK_LINE)
        else:
            hook.unlink(missing_ok=True)
    _make_current(layout, venv)
    remember(layout, outcome)
    return outcome


def is_gain(outcome: Outcome) -> bool:
    return outcome["state"] == "verified" and (outcome["speed_ratio"] or 0) >= 1


def remember(layout: Layout, outcome: Outcome) -> None:
    records.write(_record(layout), {"format": FORMAT, **outcome})


def switch_off(layout: Layout) -> None:
    """The environment stays, since scripts name it."""
    for hook in _hooks(_current(layout)):
        hook.unlink(missing_ok=True)
    _record(layout).unlink(missing_ok=True)


def _verify(layout: Layout, venv: Path) -> dict[str, Any]:
    argv: list[str | Path] = [
        venv / "bin/python",
        "-I",
        "-m",
        "sparkfleet_runtime.fusions",
        "verify",
        "--json",
    ]
    done = run(argv, timeout=_VERIFY_SECONDS, env={"HOME": str(layout.cache)}, check=False, user=USER)
    try:
        report: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        # A kernel can take the whole process down, as with an instruction that these cores lack.
        how = (
            f"was killed by {signal.Signals(-done.returncode).name}"
            if done.returncode < 0
            else "gave no result"
        )
        reason = f"verify {how}.{tail(done.stderr, 5)}"
        return {"state": "installed", "reason": reason, "speed_ratio": None}
    return report


def _make_current(layout: Layout, venv: Path) -> None:
    """Points `current` at the environment. The one before stays, since scripts may be running in it."""
    current, draft = _current(layout), layout.root / GROUP / ".current"
    before = current.resolve()
    if before == venv.resolve():
        return
    draft.unlink(missing_ok=True)
    draft.symlink_to(venv.relative_to(current.parent))
    draft.replace(current)
    for folder in folders.ours(layout, GROUP):
        is_recent = folder.name in (venv.parent.name, before.parent.name)
        if not is_recent and not folders.is_in_use(folder):
            folders.remove(layout, folder)


def _last_outcome(layout: Layout) -> Outcome | None:
    """None for a damaged record too, so that the next deploy makes another attempt."""
    found = records.read_or_none(_record(layout), FORMAT)
    if found is None or not found.keys() >= Outcome.__required_keys__:
        return None
    return Outcome(
        inputs=found["inputs"],
        state=found["state"],
        reason=found["reason"],
        speed_ratio=found["speed_ratio"],
    )


def _current(layout: Layout) -> Path:
    return layout.root / GROUP / "current"


def _record(layout: Layout) -> Path:
    return layout.root / GROUP / "outcome.json"


def _hooks(venv: Path) -> list[Path]:
    return [site / FUSIONS_HOOK for site in venv.glob("lib/python*/site-packages")]
