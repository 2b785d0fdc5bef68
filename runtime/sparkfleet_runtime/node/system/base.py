"""The service user, our folders, and the copy of the agent that works without a controller."""

import hashlib
import pwd
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.layout import BUILDER, USER, Layout
from sparkfleet_runtime.node.process import run
from sparkfleet_runtime.node.system import apt, before, root


class SetupStatus(TypedDict):
    missing_packages: list[str]
    faults: list[str]  # why we may not set up here
    prepared: bool
    agent: str | None  # its sha256


def survey(layout: Layout, packages: list[str]) -> SetupStatus:
    return SetupStatus(
        missing_packages=apt.missing(packages),
        faults=_faults(layout),
        prepared=_prepared(layout),
        agent=agent_digest(layout),
    )


def prepare(layout: Layout) -> None:
    # The plan may have waited long for its answer.
    if faults := _faults(layout):
        raise SparkfleetError(faults[0])
    before.note_root(layout.root)
    root.claim(layout)
    add_user(USER, layout.cache)
    for folder in (layout.logs, layout.secrets, layout.cache, layout.package_cache):
        folder.mkdir(parents=True, exist_ok=True)
    # uv notes the URLs that it has read, and one may hold a token.
    layout.package_cache.chmod(0o700)
    layout.secrets.chmod(0o750)
    shutil.chown(layout.secrets, "root", USER)
    shutil.chown(layout.cache, USER, USER)


def add_user(name: str, home: Path) -> None:
    try:
        pwd.getpwnam(name)
    except KeyError:
        account = ["--system", "--user-group", "--no-create-home", "--shell=/usr/sbin/nologin"]
        run(["useradd", *account, f"--home-dir={home}", name])


def agent_digest(layout: Layout) -> str | None:
    return hashlib.sha256(layout.agent.read_bytes()).hexdigest() if layout.agent.is_file() else None


def install_agent(layout: Layout, archive: bytes) -> None:
    files.write(layout.agent, archive)


def _faults(layout: Layout) -> list[str]:
    found = root.faults(layout)
    for account in pwd.getpwall():
        if account.pw_name in (USER, BUILDER) and not account.pw_shell.endswith(("/nologin", "/false")):
            found.append(
                f"the account {account.pw_name} can log in, so it is not ours, and other people's code would "
                "run with its rights. Rename it with `usermod --login`, or set its shell to nologin."
            )
    return found


def _prepared(layout: Layout) -> bool:
    with suppress(FileNotFoundError, NotADirectoryError):
        is_private = not layout.package_cache.stat().st_mode & 0o077
        has_owners = root.has_service_folders(layout)
        return root.is_claimed(layout) and is_private and has_owners and layout.logs.is_dir()
    return False
