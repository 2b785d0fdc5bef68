"""System packages."""

import time
from collections.abc import Sequence

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.process import progress, run, tail

LOCK_SECONDS = 900
_BUSY = ("Could not get lock", "Unable to acquire the dpkg frontend lock", "locked by another process")
# needrestart would otherwise restart services, ours among them.
_QUIET = {"DEBIAN_FRONTEND": "noninteractive", "NEEDRESTART_SUSPEND": "1"}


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


def missing(packages: Sequence[str]) -> list[str]:
    """Each is NAME or NAME=VERSION."""
    wanted = {package: package.partition("=") for package in packages}
    have = versions([name for name, _, _ in wanted.values()])
    return [
        package
        for package, (name, _, version) in wanted.items()
        if name.partition(":")[0] not in have or version not in ("", have[name.partition(":")[0]])
    ]


def install(layout: Layout, packages: list[str]) -> None:
    # This finishes what a power cut left half done. Files under /etc that somebody edited stay as they are.
    run_when_unlocked("dpkg", "--configure", "--pending", "--force-confold")
    # One stale third-party source fails the update, and must not stop an install that can go ahead.
    run_when_unlocked("apt-get", "update", check=False)
    options = ["--yes", "--no-install-recommends", "--no-remove", "-oDpkg::Options::=--force-confold"]
    run_when_unlocked("apt-get", "install", *options, "--", *packages)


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
            # apt lists unmet dependencies on its standard output.
            said = tail("".join(done.stdout.partition("The following packages have unmet")[1:]) + done.stderr)
            raise SparkfleetError(
                f"`{' '.join(argv[:2])}` failed. Mend apt on this host, and deploy again.{said}"
            )
        else:
            return
