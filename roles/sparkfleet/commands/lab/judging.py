"""Holds one inventory, alone and with each profile, to the rules of a deploy."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from ipaddress import ip_address, ip_network
from typing import Any

from sparkfleet.commands.lab import stacks
from sparkfleet.commands.lab.blame import blame
from sparkfleet.commands.lab.findings import Finding, Findings, add_once, messages_of
from sparkfleet.commands.lab.forecast import Forecast
from sparkfleet.commands.lab.reading import Reading
from sparkfleet.own import loading
from sparkfleet.site import certificates, groups, logins
from sparkfleet.site.access import TLS_SETTINGS, keys_of, wants_tls
from sparkfleet.site.ansible import AnsibleInventory
from sparkfleet.site.fleet import PROFILE, ClusterSpec, load_fleet
from sparkfleet.site.host_settings import read_settings, read_values, usable_settings
from sparkfleet.site.mistakes import Mistakes
from sparkfleet.site.profiles import OVERRIDES, Profile, layering
from sparkfleet.site.purpose import Purpose
from sparkfleet.site.settings import PREFIX, Settings
from sparkfleet.site.stack import load_stack
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.wording import some

# Without one of these, other mistakes would be found that are none.
STRUCTURAL = {f"{PREFIX}stack", f"{PREFIX}cluster", PROFILE}

_MODEL = f"{PREFIX}model"
_KEYS = {f"{PREFIX}api_key", f"{PREFIX}api_keys"}
_TLS = {PREFIX + name for name in TLS_SETTINGS}
# It follows the mistakes that a profile would mend.
_ADVICE = "The inventory has no such mistake with"
_PLACEHOLDERS = ip_network("192.0.2.0/24")
_PLACEHOLDER_MODEL = "/path/to/"

Hosts = dict[str, dict[str, Any]]


class Judge:
    def __init__(self, reading: Reading, findings: Findings, uses: stacks.Uses) -> None:
        self._reading = reading
        self._findings = findings
        self._uses = uses
        self._unread = {name for host in reading.hosts for name in reading.gaps.unread(host)}
        for host in reading.ansible.hosts if reading.ansible else ():
            self._unread.update(host.unread)
        self._said: set[str] = set()  # of the inventory alone
        self._profile: Profile | None = None

    def judge(self, profiles: Sequence[Profile]) -> None:
        if ansible := self._reading.ansible:
            self._vault()
            self._logins(ansible)
            self._placeholders(ansible)
        if hidden := self._unread & STRUCTURAL:
            self._each_value(hidden)
            return
        hosts = self._reading.as_written()
        self._settings(hosts)
        for profile in profiles:
            self._profile = profile
            selection = {PROFILE: profile.name, OVERRIDES: []}
            self._settings({host: data | selection for host, data in hosts.items()})

    def _add(self, findings: list[Finding], text: str, spec: ClusterSpec | None = None) -> None:
        """What holds without a profile is not said again with each."""
        if spec:
            finding = blame(text, self._reading, spec.profile, next(iter(spec.members))).finding
        else:
            finding = blame(text, self._reading, self._profile).finding
        if self._profile and finding.message in self._said:
            return
        if not self._profile:
            self._said.add(finding.message)
        add_once(findings, finding)

    def _refuse(self, error: Exception) -> None:
        for text in messages_of(error):
            self._add(self._findings.errors, text)

    def _vault(self) -> None:
        gaps, place = self._reading.gaps, self._reading.place
        unchecked = [Finding(file, "what it holds, since the vault is closed.") for file in gaps.files]
        for names, reason in (
            (gaps.vaulted, "the vault is closed"),
            (gaps.looked_up, "its lookup fails here"),
        ):
            for host, variables in names.items():
                for name in variables:
                    unchecked.append(Finding(self._reading.origin(host, name), f"{name}, since {reason}."))
        for finding in unchecked:
            add_once(self._findings.unchecked, replace(finding, inventory=place.file))
        if gaps.password_mistake:
            closed = unchecked[0].place if unchecked else place
            add_once(self._findings.errors, Finding(closed, gaps.password_mistake, place.file))
        if gaps.absent_password:
            add_once(
                self._findings.notes, Finding(None, f"Going on without the vault. {gaps.absent_password}")
            )

    def _logins(self, ansible: AnsibleInventory) -> None:
        try:
            groups.judge_reading(ansible)
        except InputError as error:
            self._refuse(error)
        if any(name.startswith("ansible_") and "pass" not in name for name in self._unread):
            return  # Hosts that differ in it would pass for one machine.
        mistakes = Mistakes()
        try:
            logins.login_data(ansible.hosts, mistakes)
            mistakes.raise_any()
        except InputError as error:
            for text in messages_of(error):
                # A login may name an SSH config that only its owner has.
                is_local = "No such file" in text
                self._add(self._findings.unchecked if is_local else self._findings.errors, text)
        except SparkfleetError as error:
            add_once(self._findings.unchecked, Finding(None, f"the logins, since {error}"))

    def _placeholders(self, ansible: AnsibleInventory) -> None:
        hosts = [host.name for host in ansible.hosts if _is_placeholder(str(host.ssh["host"]))]
        if hosts:
            message = f"{some(hosts)}: the address is a placeholder. Put in the real one before a deploy."
            self._findings.notes.append(Finding(self._reading.place, message, self._reading.place.file))

    def _each_value(self, hidden: Iterable[str]) -> None:
        self._add(self._findings.unchecked, f"how the settings go together, which {some(hidden)} decides.")
        mistakes = Mistakes()
        for host, data in self._reading.as_written().items():
            for message in read_values(data)[1]:
                mistakes.add(message, host)
        try:
            mistakes.raise_any()
        except InputError as error:
            self._refuse(error)

    def _settings(self, hosts: Hosts) -> None:
        for data in hosts.values():
            self._use(usable_settings(layering.layered(data, self._profile) if self._profile else data))
        specs, unknown = self._load(hosts)
        for spec in specs:
            for settings in spec.members.values():
                self._use(settings)
                self._own_roles(settings)
            self._key(spec, unknown)
            self._certificate(spec, unknown)
            try:
                self._plan(spec, unknown)
            except (SparkfleetError, OSError) as error:
                self._refuse(error)

    def _load(self, hosts: Hosts) -> tuple[list[ClusterSpec], set[str]]:
        """One mistake hides others, so the variables at fault are left out and the rest is loaded again.

        Returns the clusters, and the variables that they lack.
        """
        unknown = set(self._unread)
        while True:
            rest = {host: _without(data, unknown) for host, data in hosts.items()}
            try:
                return load_fleet(rest, Purpose.REPORT), unknown
            except InputError as error:
                texts = [
                    text for text in messages_of(error) if not self._follows_from_a_gap(text, rest, unknown)
                ]
            faulty = {blame(text, self._reading).variable for text in texts if not text.startswith(_ADVICE)}
            new = {name for name in faulty if name and name not in unknown}
            goes_on = bool(new) and not new & STRUCTURAL
            for text in texts:
                if text.startswith(_ADVICE):
                    self._add(self._findings.notes, text)
                # What that line counts is named in the next round.
                elif not (goes_on and text.startswith("... and ")):
                    self._add(self._findings.errors, text)
            if not texts:
                self._add(self._findings.unchecked, "the model and the flags, since a setting is unknown.")
            if not goes_on:
                return [], unknown
            unknown |= new

    def _follows_from_a_gap(self, text: str, hosts: Hosts, unknown: set[str]) -> bool:
        """Whether it asks for a setting that has been left out, or that a closed file may hold."""
        name = blame(text, self._reading).finding.message.partition(": ")[0]
        if name in unknown:
            return not (self._profile and name in self._profile.values)
        is_setting = name.removeprefix(PREFIX) in Settings.model_fields
        is_unset = all(data.get(name) is None for data in hosts.values())
        is_in_profile = bool(self._profile and name in self._profile.values)
        return bool(self._reading.gaps.files) and is_setting and is_unset and not is_in_profile

    def _use(self, settings: Settings) -> None:
        hides_index = self._reading.gaps.files or self._unread & {f"{PREFIX}index_url", f"{PREFIX}wheelhouse"}
        self._uses.add(settings, bool(hides_index))
        if settings.supplies and not settings.supplies.is_dir():
            text = f"{PREFIX}supplies, since {settings.supplies} is no folder on this machine."
            self._add(self._findings.unchecked, text)
        fusions = stacks.path_of(settings.fusions_stack)
        if stacks.has_fusions(settings) and not os.path.lexists(fusions):
            try:
                load_stack(fusions)
            except InputError as error:
                self._add(self._findings.errors, f"{PREFIX}fusions_stack: {error}")

    def _own_roles(self, settings: Settings) -> None:
        """They are only loaded, since a planner needs the hosts."""
        for name in settings.roles:
            try:
                loading.load(self._findings.lab, name)
            except InputError as error:
                self._refuse(error)

    def _key(self, spec: ClusterSpec, unknown: set[str]) -> None:
        if _KEYS & unknown or self._reading.gaps.files:
            return
        settings = next(iter(spec.members.values()))
        if keys_of(settings):
            return
        for message in read_settings({f"{PREFIX}api_host": settings.api_host})[1]:
            self._add(self._findings.unchecked, f"whether a deploy will have the API key: {message}")

    def _certificate(self, spec: ClusterSpec, unknown: set[str]) -> None:
        """The certificate is checked also where its key is out of reach, as it is in CI."""
        settings = next(iter(spec.members.values()))
        if not wants_tls(settings) or certificates.CERTIFICATE in unknown:
            return
        is_hidden = bool(_TLS & unknown or self._reading.gaps.files)
        try:
            if settings.tls_certificate:
                self._dates(certificates.read_certificate(settings.tls_certificate), spec)
            if (settings.tls_certificate and settings.tls_key) or not is_hidden:
                certificates.read_pair(settings)
        except certificates.NoFile as error:
            self._add(self._findings.unchecked, str(error), spec)
        except InputError as error:
            self._add(self._findings.errors, str(error), spec)

    def _dates(self, certificate: certificates.Certificate, spec: ClusterSpec) -> None:
        if refusal := certificate.refusal():
            self._add(self._findings.errors, refusal, spec)
        elif warning := certificate.near_end():
            self._add(self._findings.notes, f"{certificates.CERTIFICATE} {warning}. Renew it.", spec)

    def _plan(self, spec: ClusterSpec, unknown: set[str]) -> None:
        forecast = Forecast(spec)
        for text in forecast.refusals():
            self._add(self._findings.errors, text, spec)
        for text in forecast.warnings():
            self._add(self._findings.notes, text, spec)
        model = forecast.cluster.settings.model
        if model or _MODEL not in unknown:
            for text in _unread_models(forecast):
                self._add(self._findings.unchecked, text, spec)


def _unread_models(forecast: Forecast) -> Iterator[str]:
    for reason in forecast.unread():
        if f"{_MODEL} names {_PLACEHOLDER_MODEL}" in reason:
            reason = f"{_MODEL} is a placeholder. Put in your model before a deploy."
        yield f"the {'drafter' if reason.startswith(f'{PREFIX}drafter') else 'model'}: {reason}"


def _without(data: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in data.items() if name not in names}


def _is_placeholder(host: str) -> bool:
    try:
        return ip_address(host) in _PLACEHOLDERS
    except ValueError:
        return False
