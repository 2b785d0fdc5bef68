"""What the settings say of who can use the API, and how."""

from collections.abc import Collection

from sparkfleet.site.settings import Settings
from sparkfleet_runtime.node.serving.keys import UNNAMED

TLS_SETTINGS = ("tls_certificate", "tls_key")
# A run that only reports can plan all else while these are in a closed vault.
OPTIONAL_SECRETS = frozenset({"api_key", "api_keys", *TLS_SETTINGS, "metrics_key", "notify_command"})


def keys_of(settings: Settings) -> dict[str, str]:
    """Every key, by name, with sparkfleet_api_key first. If a named key is the same, it goes by that name."""
    named = {name: key.get_secret_value() for name, key in settings.api_keys.items()}
    if not settings.api_key or settings.api_key in settings.api_keys.values():
        return named
    return {UNNAMED: settings.api_key.get_secret_value(), **named}


def wants_tls(settings: Settings, unread: Collection[str] = ()) -> bool:
    return any(getattr(settings, name) or name in unread for name in TLS_SETTINGS)
