"""What `apt-get dist-upgrade` would do here, and having it done."""

import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.cuda import setup
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.process import TIMED_OUT, run
from sparkfleet_runtime.node.system import apt
from sparkfleet_runtime.wording import some

LISTS = Path("/var/lib/apt/lists")
PREFERENCES = Path("/etc/apt/preferences")
SCRIPTS = Path("/var/lib/dpkg/info")
REBOOT_REQUIRED = Path("/run/reboot-required")
_UPGRADE = (
    "dist-upgrade",
    "--yes",
    "--fix-broken",
    "-oDpkg::Options::=--force-confold",
    # Ubuntu offers a phased update to some machines only, and a cluster's hosts should stay alike.
    "-oAPT::Get::Never-Include-Phased-Updates=true",
    "-oDir::Cache::pkgcache=",
    "-oDir::Cache::srcpkgcache=",
)
_SECONDS = 600
_UNITS = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9}


class Update(TypedDict):
    name: str
    old: str | None  # None for a new package
    new: str | None  # None for one that is removed


class Forecast(TypedDict):
    lift: list[str]  # our holds that it needs lifted
    keep: list[str]  # that stay at their versions, or stay away
    updates: list[Update]
    unwanted: list[str]  # those of them that apt would have brought in
    held_back: list[str]  # the owner's holds that keep an update away
    download_bytes: int
    disk_bytes: int
    ask_for_reboot: list[str]  # the packages among the updates that will


class Offer(TypedDict):
    whole: Forecast
    without_driver: Forecast  # which leaves driver and kernel as they are, if apt can
    owners_holds: list[str]  # on driver or kernel, with which the two forecasts are the same
    unfinished: dict[str, str]  # the version of each package that dpkg has begun and not completed
    unread_sources: str  # what apt says of the sources that it could not read
    has_asked_for_reboot: bool
    free_bytes: int


def survey(layout: Layout, unwanted: str, of_the_driver: str, with_driver: bool) -> Offer:
    """Reads fresh lists into a scratch folder, and leaves the host's own as they are.

    No package is newly installed whose name matches `unwanted`, or without the driver `of_the_driver`.
    """
    with apt.scratch_config() as config:
        for path in LISTS.glob("*_*"):
            shutil.copy2(path, config.with_name("lists"), follow_symlinks=False)
        update = run(["apt-get", "-c", config, "update", "--error-on=any"], timeout=_SECONDS, check=False)
        if update.returncode == TIMED_OUT:
            raise SparkfleetError(f"apt did not read its sources in {_SECONDS} s. {apt.OFFLINE_REMEDY}")
        options = ["-c", str(config)]
        ours, driver = setup.our_holds(), setup.to_hold(apt.versions(["*nvidia*"]))
        # Driver and kernel move together, so one hold of the owner's keeps them all.
        owners_holds = sorted(set(driver).intersection(apt.held()) - set(ours))
        whole = _forecast(options, ours, [], unwanted) if with_driver and not owners_holds else None
        if whole and not (driver and whole["updates"]):
            without_driver = whole
        else:
            try:
                without_driver = _forecast(options, [], driver, f"{unwanted}|{of_the_driver}")
            except SparkfleetError:
                if not whole:
                    raise
                # A driver that an interrupted update has half replaced cannot stay as it is.
                without_driver = whole
    return Offer(
        whole=whole or without_driver,
        owners_holds=owners_holds,
        without_driver=without_driver,
        unfinished=unfinished(),
        unread_sources=apt.quoted(update.stderr) if update.returncode else "",
        has_asked_for_reboot=REBOOT_REQUIRED.exists(),
        free_bytes=shutil.disk_usage("/usr").free,
    )


def download(layout: Layout, planned: Forecast) -> None:
    """Fills apt's cache. The holds stay set meanwhile."""
    apt.run_when_unlocked("apt-get", "update", check=False)
    with _pinned(planned["keep"]) as pins, _as_if_lifted(planned["lift"]) as status:
        _require_as_planned([pins, status], planned)
        apt.run_when_unlocked("apt-get", *_UPGRADE, pins, status, "--download-only")


def asks_for_reboot(layout: Layout) -> bool:
    return REBOOT_REQUIRED.exists()


def install(planned: Forecast) -> None:
    """The caller has lifted the holds."""
    # What cannot be configured as it is may be mended by the update.
    apt.configure_pending(check=False)
    with _pinned(planned["keep"]) as pins:
        _require_as_planned([pins], planned)
        apt.run_when_unlocked("apt-get", *_UPGRADE, pins)


def present() -> dict[str, str]:
    """The state of each package that is on the disk, whole or in part."""
    listing = run(["dpkg-query", "--show", "--showformat=${Package} ${db:Status-Status}\n"]).stdout
    rows = (line.split() for line in listing.splitlines())
    return {name: state for name, state in rows if state not in ("not-installed", "config-files")}


def unfinished() -> dict[str, str]:
    names = [name for name, state in present().items() if state != "installed"]
    if not names:
        return {}
    listing = run(["dpkg-query", "--show", "--showformat=${Package} ${Version}\n", "--", *names]).stdout
    rows = (line.partition(" ") for line in listing.splitlines())
    return {name: version for name, _, version in rows}


def parse(simulation: str) -> list[Update]:
    updates = []
    for line in simulation.splitlines():
        if found := re.match(r"Inst (\S+) (?:\[(\S+)\] )?\((\S+) ", line):
            updates.append(Update(name=found[1], old=found[2], new=found[3]))
        elif found := re.match(r"(?:Remv|Purg) (\S+) \[(\S+)\]", line):
            updates.append(Update(name=found[1], old=found[2], new=None))
    return sorted(updates, key=lambda update: update["name"])


def _forecast(options: list[str], lift: list[str], keep: list[str], unwanted: str) -> Forecast:
    with _as_if_lifted(lift) as status:
        while True:
            with _pinned(keep) as pins:
                simulation = _ask([*options, status, pins, "--simulate"])
                updates = parse(simulation)
                arrivals = [update["name"] for update in updates if not update["old"]]
                intruders = [name for name in arrivals if re.fullmatch(unwanted, name) and name not in keep]
                if not intruders:
                    sizes = _ask([*options, status, pins, "--print-uris"]) if updates else ""
                    break
            keep = [*keep, *intruders]
    kept_back = re.search(r"have been kept back:\n((?: .*\n)*)", simulation)
    theirs = set(apt.held()) - set(setup.our_holds())
    growth = re.search(r"After this operation, ([\d.,]+) ([kMG]?)B of additional", sizes)
    return Forecast(
        lift=lift,
        keep=keep,
        unwanted=[name for name in keep if re.fullmatch(unwanted, name) and not apt.versions([name])],
        updates=updates,
        held_back=sorted(theirs.intersection(kept_back[1].split())) if kept_back else [],
        download_bytes=sum(map(int, re.findall(r"^'\S+' \S+ (\d+)", sizes, re.MULTILINE))),
        disk_bytes=int(float(growth[1].replace(",", "")) * _UNITS[growth[2]]) if growth else 0,
        ask_for_reboot=[update["name"] for update in updates if _will_ask_for_reboot(update)],
    )


def _will_ask_for_reboot(update: Update) -> bool:
    """Only a package's script knows, so the script of the installed version stands for that of the next."""
    if not (update["old"] and update["new"]):
        return False
    name = update["name"]
    scripts = [SCRIPTS / f"{name}.postinst", *SCRIPTS.glob(f"{name}:*.postinst")]
    return any(REBOOT_REQUIRED.name in (files.read(script) or "") for script in scripts)


def _require_as_planned(options: list[str], planned: Forecast) -> None:
    """What has been published since may be a kernel that the plan would have refused."""
    updates = parse(_ask([*options, "--simulate"]))
    if surprises := [update["name"] for update in updates if update not in planned["updates"]]:
        found = f"apt now offers other updates than were planned: {some(surprises)}"
        raise SparkfleetError(f"{found}. Run deploys/maintain.py again.")


def _ask(options: Iterable[str]) -> str:
    done = run(["apt-get", *_UPGRADE, *options], timeout=_SECONDS, check=False)
    if done.returncode:
        raise SparkfleetError(f"apt cannot work out an update. Mend apt on this host.{apt.complaint(done)}")
    return done.stdout


@contextmanager
def _as_if_lifted(holds: Collection[str]) -> Iterator[str]:
    """Yields apt's option for a copy of dpkg's database without those holds."""
    # Unlike dpkg's own file, this has what an interrupted dpkg has left in its journal.
    status = run(["dpkg-query", "--status"]).stdout

    def lifted(head: re.Match[str]) -> str:
        return f"{head[1]}install" if head[2] in holds else head[0]

    with tempfile.TemporaryDirectory(prefix="sparkfleet-") as scratch:
        copy = Path(scratch, "status")
        copy.write_text(re.sub(r"^(Package: (\S+)\n(?:.+\n)*?Status: )hold", lifted, status, flags=re.M))
        yield f"-oDir::State::status={copy}"


@contextmanager
def _pinned(keep: list[str]) -> Iterator[str]:
    """Yields apt's option for pins that last for one call. Unlike holds, they need no undoing."""
    installed = apt.versions(keep) if keep else {}
    stanzas = []
    for name in keep:
        version, priority = (installed[name], 1001) if name in installed else ("*", -1)
        stanzas.append(f"Package: {name}\nPin: version {version}\nPin-Priority: {priority}\n")
    with tempfile.NamedTemporaryFile("w", prefix="sparkfleet-") as pins:
        pins.write("\n".join([*stanzas, files.read(PREFERENCES) or ""]))
        pins.flush()
        yield f"-oDir::Etc::Preferences={pins.name}"
