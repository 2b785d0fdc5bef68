"""The service user, our folders, and the copy of the agent that works without a controller."""

import hashlib
import pwd
import shutil
from contextlib import suppress
from typing import TypedDict

from sparkfleet_runtime.node import apt, files
from sparkfleet_runtime.node.layout import USER, Layout
from sparkfleet_runtime.node.process import run


class Survey(TypedDict):
    missing_packages: list[str]
    prepared: bool
    agent: str | None  # its sha256


def survey(layout: Layout, packages: list[str]) -> Survey:
    agent = hashlib.sha256(layout.agent.read_bytes()).hexdigest() if layout.agent.exists() else None
    return {"missing_packages": apt.missing(packages), "prepared": _prepared(layout), "agent": agent}


def prepare(layout: Layout) -> None:
    if not _user_exists():
        account = ["--system", "--user-group", "--no-create-home", "--shell=/usr/sbin/nologin"]
        run(["useradd", *account, f"--home-dir={layout.cache}", USER])
    for folder in (layout.logs, layout.secrets, layout.cache):
        folder.mkdir(parents=True, exist_ok=True)
    layout.secrets.chmod(0o750)
    shutil.chown(layout.secrets, "root", USER)
    shutil.chown(layout.cache, USER, USER)


def install_agent(layout: Layout, archive: bytes) -> None:
    files.write(layout.agent, archive)


def _prepared(layout: Layout) -> bool:
    with suppress(KeyError, FileNotFoundError):
        return layout.cache.owner() == USER and layout.secrets.group() == USER and layout.logs.is_dir()
    return False


def _user_exists() -> bool:
    with suppress(KeyError):
        return bool(pwd.getpwnam(USER))
    return False
