"""An Ansible inventory, read by ansible-core in a process of its own: it does not get on with gevent."""

import json
import locale
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sparkfleet.site.mistakes import Mistakes
from sparkfleet_runtime.errors import InputError, SparkfleetError

GROUP = "sparks"
CPU_SECONDS = 10


@dataclass(frozen=True, repr=False)
class AnsibleHost:
    name: str
    groups: list[str]
    variables: dict[str, Any]  # Only `sparkfleet_*` have values; the other names are here to find slips.
    ssh: dict[str, Any]  # The options of Ansible's ssh connection.
    become_password: str | None


def read_hosts(sources: Sequence[str], mistakes: Mistakes) -> list[AnsibleHost]:
    """The hosts of the group `sparks`, in order. Raises `InputError` if some value could not be read."""
    command = [sys.executable, "-P", "-m", f"{__name__}.dump", *sources]
    env = dict(os.environ)
    if locale.getencoding().lower() != "utf-8":
        env["LC_ALL"] = "C.UTF-8"  # Ansible starts in no other encoding.
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode == -signal.SIGPROF:
        raise InputError(
            f"{', '.join(sources)}: still not read after {CPU_SECONDS} s of CPU time. "
            "Look for a huge host range, or for YAML aliases that multiply."
        )
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
        raise SparkfleetError(f"ansible-core could not read the inventory: {''.join(reason)}")
    answer = json.loads(done.stdout)
    for message, *hosts in answer["mistakes"]:
        mistakes.add(message, *hosts)
    if answer["hosts"] is None:
        mistakes.raise_any()
    return [AnsibleHost(**host) for host in answer["hosts"]]
