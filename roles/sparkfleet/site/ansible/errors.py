"""Ansible's errors in one line, without the text that they quote: it may be a password."""

import re

from ansible._internal._datatag._tags import Origin

_REWORDED = {
    r".*(no vault secrets( were)? found|undecryptable|Decryption failed).*": "the vault cannot be opened. "
    "Name a file with the right password in ANSIBLE_VAULT_PASSWORD_FILE, or set ANSIBLE_ASK_VAULT_PASS=1",
    r".*Syntax error in .*": "not a valid template. If its braces are text, tag it !unsafe",
    r'Invalid "(\w+)" entry for "(.*?)" group, requires a dictionary.*': r"\1 of the group \2 must be a "
    "mapping. Write each entry as `NAME:`, with a colon and no dash",
    r"Error parsing host definition .*: ": "a host's line: ",
    r"(Expected key=value.*?), got: .*": r"\1. Quote a value that has spaces",
    r", got: .*| and got:.*|^Failed to parse inventory: ": "",
}


def place_of(value: object) -> str:
    """FILE:LINE, for a value that Ansible has read."""
    origin = value if isinstance(value, Origin) else Origin.get_tag(value)
    if not origin or not origin.path:
        return ""
    return f"{origin.path}:{origin.line_num}" if origin.line_num else str(origin.path)


def describe(error: BaseException, file: str = "") -> str:
    text = " ".join(str(error).split())
    for pattern, replacement in _REWORDED.items():
        text = re.sub(pattern, replacement, text)
    place = _place(error) or file
    return f"{place}: " * bool(place) + text.removesuffix(".") + "."


def _place(error: BaseException | None) -> str:
    """The innermost, which is the most exact."""
    if error is None:
        return ""
    inner, own = _place(error.__cause__ or error.__context__), place_of(getattr(error, "obj", None))
    return own if own.startswith(inner) else inner
