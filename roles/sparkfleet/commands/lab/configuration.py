"""What an inventory's settings come to, as the document that `sparkfleet config --json` prints."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from sparkfleet.commands.lab import reading
from sparkfleet.commands.lab.engine_line import EngineLine
from sparkfleet.commands.lab.forecast import Forecast
from sparkfleet.commands.lab.judging import STRUCTURAL
from sparkfleet.commands.lab.places import place_of
from sparkfleet.commands.lab.reading import Reading
from sparkfleet.commands.lab.values import HostValues
from sparkfleet.site import certificates, groups, lab_record, profiles, secrets
from sparkfleet.site.access import OPTIONAL_SECRETS, keys_of, wants_tls
from sparkfleet.site.fleet import PROFILE, ClusterSpec, load_fleet
from sparkfleet.site.project import INVENTORIES, inventory_files, template_dir
from sparkfleet.site.purpose import Purpose
from sparkfleet.site.settings import PREFIX, Settings
from sparkfleet.site.settings.fields import PER_HOST
from sparkfleet.site.stack import Stack
from sparkfleet.site.wording import closest
from sparkfleet.ssh.target import target_of
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.masking import MASK
from sparkfleet_runtime.node.serving.client import base_url
from sparkfleet_runtime.wording import some

Document = dict[str, Any]

_USUAL = "lab"
_ADDRESS = ("ansible_host", "ansible_ssh_host")
_PER_HOST = sorted(PREFIX + name for name, own in Settings.model_fields.items() if PER_HOST in own.metadata)


def describe(lab: Path, inventory: str | None, profile: str | None, data: Sequence[str]) -> Document:
    """`lab` is the current folder. Raises `InputError` for what a deploy refuses in the settings."""
    _check_data(data, profile)
    if profile:
        data = [*data, f"{PROFILE}={profile}"]
    with reading.opened(inventory_file(inventory), data) as read:
        require_readable(read)
        clusters = {spec.name: _cluster(read, spec) for spec in load_fleet(read.hosts, Purpose.REPORT)}
    return {
        "ok": True,
        "lab": str(lab),
        "inventory": read.place.file,
        "sources": [place_of(source).file for source in read.sources],
        "closed": [place.file for place in read.gaps.files],
        "notes": [secrets.masked(note) for note in _notes(lab, read)],
        "clusters": clusters,
    }


def _check_data(data: Sequence[str], profile: str | None) -> None:
    for text in data:
        name, sign, _ = text.partition("=")
        if not sign:
            raise InputError("--data takes NAME=VALUE, as in --data sparkfleet_api_port=8001.")
        if name in Settings.model_fields:
            raise InputError(
                f"--data {name} is no setting, and a deploy would pass it over. Write {PREFIX}{name}."
            )
        if profile and name == PROFILE:
            raise InputError(f"--profile and --data {PROFILE} both select a profile. Take out one of them.")


def inventory_file(name: str | None) -> Path:
    if name and name.endswith(".py") and Path(name).is_file():
        return Path(place_of(name).file)
    files = {file.stem: file for file in inventory_files(Path())}
    if not files:
        raise InputError(f"{INVENTORIES.absolute()} holds no inventory file. `sparkfleet init .` writes one.")
    if not name:
        if len(files) > 1 and _USUAL not in files:
            raise InputError(f"This lab has several inventories. Name one: {some(files)}.")
        return files.get(_USUAL) or next(iter(files.values()))
    stem = name.removeprefix(f"{INVENTORIES}/").rstrip("/").removesuffix(".py")
    if stem in files:
        return files[stem]
    meant = closest(stem, files)
    hint = f"Did you mean {meant}?" if meant else f"The lab has {some(files)}."
    raise InputError(f"{name}: no such inventory. {hint}")


def require_readable(read: Reading) -> None:
    if read.gaps.password_mistake:
        raise InputError(f"{read.place}: {read.gaps.password_mistake}")
    if read.ansible:
        groups.judge_reading(read.ansible)
    for host, data in read.hosts.items():
        if hidden := [
            name for name in read.gaps.unread(host) if name in STRUCTURAL and data.get(name) is None
        ]:
            raise InputError(
                f"{read.origin(host, hidden[0])}: {hidden[0]} is in the vault, and all else depends on it. "
                "Set ANSIBLE_VAULT_PASSWORD_FILE, or ANSIBLE_ASK_VAULT_PASS=1."
            )


def _notes(lab: Path, read: Reading) -> Iterator[str]:
    if version := lab_record.version_mistake(lab) or lab_record.version_notice(lab):
        yield version
    for file in read.gaps.files:
        yield f"The vault is closed, so the settings that {file} may hold are not shown."


def _cluster(read: Reading, spec: ClusterSpec) -> Document:
    values = {host: HostValues(read, spec, host) for host in spec.members}
    head = next(iter(values))
    forecast = Forecast(spec)
    line = EngineLine(spec, forecast, values[head])
    hosts = {}
    for rank, host in enumerate(spec.members):
        own = values[host].all()
        hosts[host] = {
            "rank": rank,
            "address": address_of(read, host),
            "settings": {name: own[name] for name in _PER_HOST},
            "command": [word for part in line.parts(rank) for word in part["words"]],
        }
    settings = {name: value for name, value in values[head].all().items() if name not in _PER_HOST}
    undecided = list(line.undecided())
    if values[head].settings.profile is None and profiles.profile_names(Path.cwd()):
        undecided.append("No profile is selected, so a deploy takes any that the cluster remembers.")
    return {
        "ranks": list(spec.members),
        "endpoint": _endpoint(read, values[head], line, head, address_of(read, head)),
        "profile": spec.profile and {"name": spec.profile.name, "file": place_of(spec.profile.path).file},
        "stack": _stack(spec.stack),
        "settings": settings,
        "hosts": hosts,
        "engine": {
            "command": hosts[head]["command"],
            "parts": line.parts(0),
            "environment": line.environment(),
            "parallelism": state.parallelism(line.launch)._asdict() if line.knows_parallelism else None,
            "speedups": line.launch.get("speedups", []) if forecast.knows_model else None,
        },
        "undecided": [secrets.masked(text) for text in undecided],
        "warnings": [secrets.masked(text) for text in _warnings(forecast)],
    }


def _warnings(forecast: Forecast) -> Iterator[str]:
    yield from (f"A deploy is refused: {text}" for text in forecast.refusals())
    yield from forecast.warnings()


def _stack(stack: Stack) -> Document:
    bases = []
    base = stack.base
    while base:
        bases.append(_stack_file(base))
        base = base.base
    sources = {name: source.pin for name, source in stack.sources.items()}
    return _stack_file(stack) | {"extends": bases, "lock": place_of(stack.lock_path).file, "sources": sources}


def _stack_file(stack: Stack) -> Document:
    is_bundled = stack.path.is_relative_to(template_dir() / INVENTORIES)
    return {"name": stack.name, "file": place_of(stack.path).file, "bundled": is_bundled}


def _endpoint(
    read: Reading, values: HostValues, line: EngineLine, head: str, address: str | None
) -> Document:
    host, port = values.value("api_host")["value"], values.value("api_port")["value"]
    listens_on = ip_address(values.settings.api_host)
    is_local = None if host is None else listens_on.is_loopback
    if host is not None and listens_on.is_unspecified:
        host = address
    if host and host != MASK and values.settings.tls_certificate:
        with suppress(InputError):  # `sparkfleet check` tells of that.
            host = certificates.read_certificate(values.settings.tls_certificate).host_for(host, head)
    name = line.launch["served_name"] if line.knows_name else None
    unread = [name for name in OPTIONAL_SECRETS if values.is_unread(name)]
    has_key = keys_of(values.settings) or "api_key" in unread or "api_keys" in unread
    needs_key: bool | None = bool(has_key or is_local is False)
    if not needs_key and (read.gaps.files or is_local is None):
        needs_key = None
    return {
        "url": base_url(host, port, wants_tls(values.settings, unread)) + "/v1" if host and port else None,
        "head": head,
        "port": port,
        "local": is_local,
        "served_name": MASK if values.is_secret("served_name") else name and secrets.masked(name),
        "needs_key": needs_key,
    }


def address_of(read: Reading, host: str) -> str | None:
    """Where `ssh` would go. It looks that up in its config, and connects to nothing."""
    known = read.ansible_host(host)
    if any(name in read.gaps.unread(host) for name in _ADDRESS):
        return None
    if any(read.is_vaulted(host, name) for name in _ADDRESS):
        return MASK
    if host == "@local" or (known and known.connection == "local"):
        return socket.gethostname()
    target = target_of(known.ssh["host"], {}) if known else target_of(host, read.hosts[host])
    with suppress(SparkfleetError):
        return target.resolve()["hostname"]
    return target.host
