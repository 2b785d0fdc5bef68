"""System packages."""

import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from subprocess import CompletedProcess

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import masking
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.process import TIMED_OUT, progress, run, tail
from sparkfleet_runtime.node.system import before

LOCK_SECONDS = 900
_BUSY = ("Could not get lock", "Unable to acquire the dpkg frontend lock", "locked by another process")
# needrestart would otherwise restart services, ours among them.
_QUIET = {
    "DEBIAN_FRONTEND": "noninteractive",
    "NEEDRESTART_SUSPEND": "1",
    "APT_LISTCHANGES_FRONTEND": "none",
    "UCF_FORCE_CONFFOLD": "1",
}
OFFLINE_PAGE = 'as the manual\'s page "Nodes with no internet" shows'
OFFLINE_REMEDY = f"Without internet, give it a mirror, a proxy or carried packages, {OFFLINE_PAGE}."
_NOT_OFFERED = re.compile(r"Unable to locate package|has no installation candidate|was not found")
NOT_FETCHED = "Failed to fetch"
_TRIAL = """\
Dir::State::Lists "{lists}";
Dir::Cache::pkgcache "";
Dir::Cache::srcpkgcache "";
Acquire::Languages "none";
Acquire::Retries "1";
Acquire::http::Timeout "15";
Acquire::https::Timeout "15";
#clear APT::Update;
"""


def versions(patterns: Sequence[str]) -> dict[str, str]:
    """Returns the version of each installed package that matches a pattern."""
    fields = "${db:Status-Status} ${Package} ${Version}\n"
    listing = run(["dpkg-query", "--show", f"--showformat={fields}", "--", *patterns], check=False).stdout
    rows = (line.split() for line in listing.splitlines())
    return {row[1]: row[2] for row in rows if row[0] == "installed"}


def held() -> list[str]:
    listing = run(["dpkg", "--get-selections"]).stdout
    return [line.split()[0].partition(":")[0] for line in listing.splitlines() if line.endswith("\thold")]


def hold(packages: Sequence[str]) -> None:
    run_when_unlocked("dpkg", "--set-selections", input="".join(f"{name} hold\n" for name in packages))


def unhold(packages: Sequence[str]) -> None:
    run_when_unlocked("dpkg", "--set-selections", input="".join(f"{name} install\n" for name in packages))


def missing(packages: Sequence[str]) -> list[str]:
    """Each is NAME or NAME=VERSION."""
    wanted = {package: package.partition("=") for package in packages}
    have = versions([name for name, _, _ in wanted.values()])
    return [
        package
        for package, (name, _, version) in wanted.items()
        if name.partition(":")[0] not in have or version not in ("", have[name.partition(":")[0]])
    ]


def obstacle(layout: Layout, packages: list[str]) -> str | None:
    """Why apt could not get these packages, if that is certain. It changes nothing, not even apt's lists."""
    wanted = ["install", "--yes", "--no-install-recommends", "--print-uris", "--", *packages]
    uncached = ["-oDir::Cache::pkgcache=", "-oDir::Cache::srcpkgcache="]
    as_it_is = run(["apt-get", *uncached, *wanted], check=False)
    if not as_it_is.returncode and not re.search(r"^'(?!file:|copy:)", as_it_is.stdout, re.MULTILINE):
        return None
    # The host's own lists may name a server that is out of reach, or know nothing yet of one that is not.
    with scratch_config() as config:
        update = run(["apt-get", "-c", config, "update"], timeout=300, check=False)
        afresh = run(["apt-get", "-c", config, *wanted], check=False)
    refusals = [line for line in afresh.stderr.splitlines() if _NOT_OFFERED.search(line)]
    if update.returncode == TIMED_OUT or not refusals:
        return None
    failures = [line for line in update.stderr.splitlines() if NOT_FETCHED in line]
    cause = "it does not reach all of its sources" if failures else "its sources do not offer them all"
    said = quoted("\n".join([*failures[:1], *refusals]))
    return f"lacks {', '.join(packages)}, and apt cannot get them: {cause}. {OFFLINE_REMEDY}{said}"


@contextmanager
def scratch_config() -> Iterator[Path]:
    """Yields a file for apt's -c, with which it keeps its lists in the empty folder `lists` beside that."""
    with tempfile.TemporaryDirectory(prefix="sparkfleet-") as scratch:
        Path(scratch).chmod(0o755)  # apt downloads as a user of its own.
        lists, config = Path(scratch, "lists"), Path(scratch, "apt.conf")
        (lists / "partial").mkdir(parents=True)
        config.write_text(_TRIAL.format(lists=lists))
        yield config


def install(layout: Layout, packages: list[str]) -> None:
    before.note_packages(name for name in packages if not versions([name.partition("=")[0]]))
    configure_pending()
    # One stale third-party source fails the update, and must not stop an install that can go ahead.
    run_when_unlocked("apt-get", "update", check=False)
    options = ["--yes", "--no-install-recommends", "--no-remove", "-oDpkg::Options::=--force-confold"]
    run_when_unlocked("apt-get", "install", *options, "--", *packages)


def configure_pending(check: bool = True) -> None:
    """Finishes what a power cut left half done. Files under /etc that somebody edited stay as they are."""
    run_when_unlocked("dpkg", "--configure", "--pending", "--force-confold", check=check)


def complaint(done: CompletedProcess[str]) -> str:
    """Unmet dependencies, and what dpkg says of a package that failed, come on apt's standard output."""
    unmet = "".join(done.stdout.partition("The following packages have unmet")[1:])
    failed = re.findall(r"^dpkg: error .*\n(?: .*\n)?", done.stdout, re.MULTILINE)
    return quoted("".join([unmet, *failed[:3], done.stderr]))


def quoted(text: str) -> str:
    """apt's words, to follow a message. A source's URL may hold credentials."""
    return tail(masking.masked(text, masking.in_urls(text)))


def run_when_unlocked(*argv: str, check: bool = True, input: str | None = None) -> None:
    """Waits while something else holds dpkg's or apt's lock, as a first boot's updates do."""
    deadline, reminder = time.monotonic() + LOCK_SECONDS, 0.0
    while (done := run(argv, input=input, env=_QUIET, timeout=None, check=False, survive=True)).returncode:
        busy = [line for line in done.stderr.splitlines() if any(sign in line for sign in _BUSY)]
        if busy and time.monotonic() < deadline:
            if time.monotonic() > reminder:
                progress(f"Waiting for the package lock: {busy[0].removeprefix('E: ')}")
                reminder = time.monotonic() + 60
            time.sleep(1)
        elif check:
            said = complaint(done)
            remedy = "Mend apt on this host, and deploy again."
            if NOT_FETCHED in done.stderr or _NOT_OFFERED.search(done.stderr):
                remedy += f" {OFFLINE_REMEDY}"
            raise SparkfleetError(f"`{' '.join(argv[:2])}` failed. {remedy}{said}")
        else:
            return
