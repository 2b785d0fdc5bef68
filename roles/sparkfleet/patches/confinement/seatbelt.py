"""Confinement on macOS: a profile for sandbox-exec."""

import json
import subprocess
from pathlib import Path

from sparkfleet.patches.confinement.job import Job, Unavailable

PROGRAM = "/usr/bin/sandbox-exec"

# The network, Mach services such as the keychain, and other processes stay denied by default.
_BASE = """\
(version 1)
(deny default)
(allow process-fork process-exec)
(allow signal process-info* (target same-sandbox))
(allow sysctl-read (sysctl-name-prefix "hw.") (sysctl-name-prefix "machdep.") (sysctl-name-prefix "kern.os"))
(allow sysctl-read (sysctl-name "kern.hostname") (sysctl-name "kern.version") (sysctl-name "kern.argmax"))
(allow sysctl-read (sysctl-name "kern.usrstack64") (sysctl-name "kern.maxfilesperproc"))
(allow file-read-metadata)
(allow file-read-data (literal "/") (subpath "/dev/fd"))
(allow file-write-data (literal "/dev/null") (subpath "/dev/fd"))
"""


def prefix(job: Job) -> list[str]:
    """The words that go before the job's command."""
    if not Path(PROGRAM).exists():
        raise Unavailable(f"{PROGRAM} is missing")
    file = Path(job.output).with_name("profile.sb")
    file.write_text(profile(job), encoding="utf-8")
    words = [PROGRAM, "-f", str(file)]
    # It fails inside another sandbox, and that must not count against the script.
    trial = subprocess.run([*words, "/usr/bin/true"], cwd=job.cwd, capture_output=True, text=True)
    if trial.returncode:
        raise Unavailable(f"sandbox-exec does not work here: {trial.stderr.strip()}")
    return words


def profile(job: Job) -> str:
    rules = []
    for path in job.readable:
        rules.append(f"(allow file-read* file-map-executable (subpath {_quoted(path)}))")
    for path in job.listable:
        rules.append(f"(allow file-read-data (require-all (subpath {_quoted(path)}) (vnode-type DIRECTORY)))")
    for path in [*job.writable, job.output]:
        rules.append(f"(allow file-read* file-write* file-map-executable (subpath {_quoted(path)}))")
    return _BASE + "\n".join(rules) + "\n"


def _quoted(path: str) -> str:
    """Scheme escapes quotes and backslashes as JSON does."""
    return json.dumps(path, ensure_ascii=False)
