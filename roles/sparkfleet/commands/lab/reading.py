"""Runs an inventory file as pyinfra does, and keeps what a deploy would get from it."""

import io
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
from pyinfra.api.config import Config
from pyinfra.api.exceptions import DeployError
from pyinfra.api.state import State
from pyinfra.context import ctx_config, ctx_state
from pyinfra_cli.exceptions import UnexpectedExternalError
from pyinfra_cli.inventory import make_inventory
from pyinfra_cli.util import parse_cli_arg

from sparkfleet.commands.lab import vault
from sparkfleet.commands.lab.places import Place, only_mention, parse_place, place_of
from sparkfleet.commands.lab.vault import Gaps
from sparkfleet.site import groups, options
from sparkfleet.site.ansible import GROUP, AnsibleHost, AnsibleInventory
from sparkfleet.site.host_order import as_listed
from sparkfleet.site.host_settings import Hidden
from sparkfleet.site.inventory_sources import sources_of
from sparkfleet.site.variables import host_named
from sparkfleet.site.vaulted import Secret
from sparkfleet_runtime.errors import InputError


@dataclass
class Reading:
    file: Path
    hosts: dict[str, dict[str, Any]]  # each one's data, in the order of the ranks
    has_groups: bool
    sources: list[str] = field(default_factory=list)  # of an Ansible inventory
    ansible: AnsibleInventory | None = None  # without what `gaps` holds
    gaps: Gaps = field(default_factory=Gaps)

    @property
    def place(self) -> Place:
        return place_of(self.file)

    def ansible_host(self, name: str) -> AnsibleHost | None:
        hosts = self.ansible.hosts if self.ansible else []
        return next((host for host in hosts if host.name == name), None)

    def origin(self, host: str, variable: str) -> Place:
        """Where the inventory gives the variable. At the least, that is the inventory file."""
        known = self.ansible_host(host)
        if known and variable in known.origins and self._is_unchanged(known, variable):
            return parse_place(known.origins[variable])
        files = [self.file, *Path("group_data").glob("*.py"), *self.file.parent.glob("group_data/*.py")]
        if known and variable not in known.origins:
            for source in map(Path, self.sources):
                files += source.rglob("*") if source.is_dir() else [source]
        return only_mention(variable, files) or self.place

    def is_vaulted(self, host: str, variable: str) -> bool:
        """Whether Ansible has the value from the vault. Ask while the inventory is open."""
        if not self.ansible_host(host) or self.gaps.files or self.gaps.vaulted:
            return False
        try:
            return isinstance(host_named(host).data.get(variable), Secret)
        except DeployError:
            return False

    def as_written(self) -> dict[str, dict[str, Any]]:
        """The hosts' data as a deploy judges it first. pyinfra gets any secret as text, even a blank one."""
        hosts = dict(self.hosts)
        for name, data in self.hosts.items():
            if known := self.ansible_host(name):
                unchanged = [variable for variable in known.variables if self._is_unchanged(known, variable)]
                hosts[name] = data | {variable: known.variables[variable] for variable in unchanged}
        return hosts

    def _is_unchanged(self, host: AnsibleHost, variable: str) -> bool:
        """The inventory file may put something else in the place of what Ansible has read."""
        return _revealed(self.hosts[host.name].get(variable)) == _revealed(host.variables.get(variable))


@contextmanager
def opened(file: Path, data: Sequence[str] = ()) -> Iterator[Reading]:
    """Within it, all is looked up as in `pyinfra FILE --data ...`. Raises `InputError` if the file fails."""
    with options.assuming(inventory=str(file), data=data, json_output=True):
        yield _read(file, {name: parse_cli_arg(value) for name, _, value in (d.partition("=") for d in data)})


def _read(file: Path, overrides: Mapping[str, object]) -> Reading:
    ctx_state.set(State())
    ctx_config.set(Config())
    with _as_input_error(file), groups.unjudged() as read:
        inventory = make_inventory(str(file), cwd=str(Path.cwd()), override_data=overrides)
        members = {host.name: host for host in inventory.groups.get(GROUP) or inventory}
        names = as_listed(inventory, list(members))
    has_groups = bool(members) or GROUP in inventory.group_data
    reading = Reading(file, {name: members[name].data.dict() for name in names}, has_groups)
    if not read:
        return reading
    reading.ansible, reading.gaps = vault.part(read[0])
    reading.sources = _sources(file)
    for name, data in reading.hosts.items():
        # pyinfra does not get every name, and one may be a slip of a setting.
        if known := reading.ansible_host(name):
            reading.hosts[name] = dict.fromkeys(known.variables) | data
    return reading


def _sources(file: Path) -> list[str]:
    """None are known if the file hands `ansible_groups` another name than its own."""
    try:
        with redirect_stderr(io.StringIO()):
            return sources_of(file)
    except InputError:
        return []


@contextmanager
def _as_input_error(file: Path) -> Iterator[None]:
    """An inventory is the lab's own Python, which may end in any way. Ours prints its mistakes and exits."""
    printed = io.StringIO()
    try:
        with redirect_stderr(printed):
            yield
    except SystemExit as ending:
        lines = click.unstyle(printed.getvalue()).splitlines()
        errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
        raise InputError("\n".join(errors) or f"{file}: it ends the run, with {ending.code!r}.") from None
    except UnexpectedExternalError as error:
        raise InputError(_failure(error.exception, error.filename)) from None
    except Exception as error:
        raise InputError(_failure(error, str(file))) from None


def _failure(error: BaseException, file: str) -> str:
    """The line itself is not quoted, since it may hold a secret."""
    if isinstance(error, SyntaxError):
        return f"{place_of(error.filename or file, error.lineno)}: not valid Python: {error.msg}."
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    place = place_of(file, lines[-1] if lines else None)
    return f"{place}: pyinfra cannot load it: {type(error).__name__}: {' '.join(str(error).split())}"


def _revealed(value: object) -> object:
    if isinstance(value, dict):
        return {key: _revealed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_revealed(item) for item in value]
    return value.get_secret_value() if isinstance(value, Hidden) else str(value)
