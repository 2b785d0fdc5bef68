"""Ansible's errors in one line, without the source lines that it quotes: they may hold passwords."""

import re

from ansible._internal._datatag._tags import Origin

_VAULT_REMEDY = "Name its password with ANSIBLE_VAULT_PASSWORD_FILE, or set ANSIBLE_ASK_VAULT_PASS=1."


def place_of(value: object) -> str:
    """FILE:LINE, for a value that Ansible has read."""
    origin = value if isinstance(value, Origin) else Origin.get_tag(value)
    if not origin or not origin.path:
        return ""
    return f"{origin.path}:{origin.line_num}" if origin.line_num else str(origin.path)


def describe(error: BaseException) -> str:
    text = " ".join(str(error).split())
    text = re.sub(r", got: .*|(?<=Error parsing host definition) .*(?=: )", "", text).removesuffix(".")
    if re.search(r"vault secret|undecryptable|Decryption failed", text):
        text = f"the vault cannot be opened. {_VAULT_REMEDY}".removesuffix(".")
    place = place_of(getattr(error, "obj", None))
    return f"{place}: {text}." if place else f"{text}."
