"""What a profile may hold. Any cluster of the lab may select it, and remembers it."""

from collections.abc import Iterator, Mapping

from sparkfleet.site import engine_flags, host_settings
from sparkfleet.site.settings import PREFIX, Settings
from sparkfleet.site.settings.fields import PER_HOST
from sparkfleet.site.settings.monitoring import MonitoringSettings
from sparkfleet_runtime.node import masking

# The one entry that is no setting: the inventory's engine flags that the profile goes without.
DROP_FLAGS = f"{PREFIX}drop_flags"

_IN_THE_INVENTORY = "Set it in the inventory."
_EXPOSURE = "a profile does not decide who can reach a cluster"
_OF_THE_CLUSTER = ("cluster", "root", "fabric", "fabric_subnet", "fabric_replace")
_FOR_ONE_RUN = ("_update", "_retry", "deep_verify", "forget_profile")
_OF_OTHER_DEPLOYS = ("logs_", "bench_", "maintain_", "remove_")


def mistakes(entries: Mapping[str, object]) -> list[str]:
    found: list[str] = []
    allowed = {}
    for variable, value in entries.items():
        if variable == DROP_FLAGS:
            found += _dropping_mistakes(value)
        elif refusal := _refusal(variable):
            found.append(refusal)
        else:
            allowed[variable] = value
    if isinstance(variables := allowed.get(f"{PREFIX}engine_env"), dict):
        # An empty value takes the inventory's variable away.
        given = {name: value for name, value in variables.items() if value is not None}
        allowed[f"{PREFIX}engine_env"] = given
    settings, wrong = host_settings.read_values(allowed)
    found += wrong
    if settings:
        found += _engine_mistakes(settings)
    return found


def flag_names(value: object) -> tuple[str, ...]:
    """The full names of the flags in a list, or in a line."""
    return tuple(flag.name for flag in engine_flags.parse(_words(value)))


def _words(value: object) -> list[str]:
    if isinstance(value, list):
        return [str(item) for item in value]
    return str(value or "").replace(",", " ").split()


def _dropping_mistakes(value: object) -> Iterator[str]:
    words = _words(value)
    flags = engine_flags.parse(words)
    if len(flags) != len(words) or any(flag.values or flag.key for flag in flags):
        yield f"{DROP_FLAGS}: expected names of flags without values, as in [--enforce-eager]."


def _refusal(variable: str) -> str | None:
    name = variable.removeprefix(PREFIX)
    if not variable.startswith(PREFIX):
        if name in Settings.model_fields:
            return f"{variable} is not a setting. Did you mean {PREFIX}{name}?"
        if any(host_settings.misspellings([variable])):
            return None
        if engine_flags.is_flag(variable):
            return f"a flag is not a setting. Put it in {PREFIX}engine_args."
        return f"{variable:.60} is not a setting, and a profile holds only those. {_IN_THE_INVENTORY}"
    if name not in Settings.model_fields:
        return None
    reason = _why_not(name)
    return f"{variable}: {reason}" if reason else None


def _why_not(name: str) -> str | None:
    if name == "profile":
        return "a profile cannot select another. Copy the settings that it needs."
    if name.endswith(_FOR_ONE_RUN):
        return "it is for one run, and a cluster keeps its profile. Give it with --data."
    if name.startswith(_OF_OTHER_DEPLOYS):
        deploy = name.partition("_")[0]
        return f"it is an option of {deploy}.py, and no part of what a cluster serves. Give it with --data."
    if name in MonitoringSettings.model_fields:
        return f"a profile does not decide how a cluster is watched. {_IN_THE_INVENTORY}"
    if name == "api_host" or name.startswith("tls_"):
        return f"{_EXPOSURE}. {_IN_THE_INVENTORY}"
    if name in _OF_THE_CLUSTER or PER_HOST in Settings.model_fields[name].metadata:
        return f"it describes the hosts, and a profile what they serve. {_IN_THE_INVENTORY}"
    if host_settings.is_secret(name):
        return "a profile is read without the vault. Keep secrets in the inventory."
    return None


def _engine_mistakes(settings: Settings) -> Iterator[str]:
    if any(flag.name == "--host" for flag in engine_flags.parse(settings.engine_args)):
        yield f"{PREFIX}engine_args: take out --host: {_EXPOSURE}. Use {PREFIX}api_host in the inventory."
    for name, value in settings.engine_env.items():
        if masking.is_secret(name, value) or masking.has_login(value):
            yield f"{PREFIX}engine_env.{name}: a secret. Keep it in the inventory, whose variables stay."
