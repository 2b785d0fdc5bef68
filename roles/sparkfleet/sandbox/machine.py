"""The machine that carries the sandbox: what it must offer, and running commands on it as root."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from sparkfleet_runtime.errors import SparkfleetError

Word = str | Path

# Debian keeps the sbin folders off an ordinary user's PATH.
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_PACKAGE_OF = {
    "dpkg-scanpackages": "dpkg-dev",
    "ip": "iproute2",
    "mmdebstrap": "mmdebstrap",
    "mount": "mount",
    "rsync": "rsync",
    "ssh": "openssh-client",
}


def obstacle() -> str | None:
    """Why this machine cannot carry a sandbox, in one line. May ask for the sudo password."""
    if sys.platform != "linux":
        return "The sandbox needs Linux: run it in a Debian or Ubuntu virtual machine."
    if not shutil.which("apt-get", path=SYSTEM_PATH):
        return "The sandbox needs apt: run it on Debian or Ubuntu."
    if os.geteuid() and not (shutil.which("sudo") and _succeeds("true")):
        return "The sandbox needs root: run it as root, or as a user who may use sudo."
    if not _succeeds("unshare", "--mount", "--net", "true"):
        return "The sandbox needs root with the right to make namespaces, which this container lacks."
    return None


def require() -> None:
    if reason := obstacle():
        raise SparkfleetError(reason)


def install_tools() -> None:
    missing = [package for tool, package in _PACKAGE_OF.items() if not shutil.which(tool, path=SYSTEM_PATH)]
    if not KEYRING.exists():
        missing.append("debian-archive-keyring")
    if missing:
        say(f"Installing {', '.join(missing)} on this machine")
        # needrestart would otherwise restart this machine's services.
        quiet = ("env", "DEBIAN_FRONTEND=noninteractive", "NEEDRESTART_SUSPEND=1")
        apt = (*quiet, "apt-get", "-o", "DPkg::Lock::Timeout=300")
        sudo(*apt, "update")
        sudo(*apt, "install", "--yes", "--no-install-recommends", "--no-remove", *missing)


def as_root(*argv: Word) -> list[str]:
    return [*(["sudo"] if os.geteuid() else []), "env", f"PATH={SYSTEM_PATH}", *map(str, argv)]


def in_namespace(namespace: Path, argv: list[str], env: Mapping[str, str]) -> list[str]:
    """A command line that runs `argv` in a network namespace as the present user. Start it with `env`."""
    enter = ["nsenter", f"--net={namespace}"]
    if not os.geteuid():
        return [*enter, *argv]
    # Only names go on the command line, since values may be secrets; sudo insists on its own PATH.
    names = ",".join(name for name in env if name.isidentifier())
    user = ["setpriv", f"--reuid={os.getuid()}", f"--regid={os.getgid()}", "--init-groups"]
    return ["sudo", f"--preserve-env={names}", *enter, *user, "env", f"PATH={env['PATH']}", *argv]


def output(*argv: Word, stdin: str = "", cwd: Path | None = None, doing: str = "") -> str:
    words = [str(word) for word in argv]
    done = subprocess.run(words, input=stdin, cwd=cwd, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SparkfleetError(f"{doing or shlex.join(words)} failed:\n{tail(done.stdout + done.stderr)}")
    return done.stdout


def sudo(*argv: Word, stdin: str = "", cwd: Path | None = None, doing: str = "") -> str:
    return output(*as_root(*argv), stdin=stdin, cwd=cwd, doing=doing)


def remove(*folders: Path) -> None:
    # rm cannot tell a bind mount of the same file system from a folder.
    for folder in folders:
        for mount in _mount_points():
            if mount.is_relative_to(folder.resolve()):
                raise SparkfleetError(f"Something is mounted on {mount}. Unmount it, and try again.")
    if folders:
        # Side by side, since a host that has built a release holds a hundred thousand files.
        each = ("xargs", "--null", "--max-args=1", "--max-procs=4")
        sudo(*each, "rm", "-rf", "--one-file-system", "--", stdin="\0".join(map(str, folders)))


@contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """Keeps other processes from working in `folder`. Without `wait`, raises BlockingIOError if one is."""
    import fcntl  # Not on Windows, which should get as far as `obstacle`.

    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise
            say(f"Waiting for another command that is working in {folder}")
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def tail(text: str, lines: int = 15) -> str:
    return "\n".join(text.strip().splitlines()[-lines:])


def _mount_points() -> Iterator[Path]:
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        escaped = line.split(b" ")[4]
        yield Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), escaped)))


def _succeeds(*argv: Word) -> bool:
    return subprocess.run(as_root(*argv), stdin=subprocess.DEVNULL, capture_output=True).returncode == 0
