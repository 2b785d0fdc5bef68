"""Ansible's errors in one line, without the text that they quote: it may be a password."""

import re

from ansible._internal._datatag._tags import Origin

from sparkfleet.site.ansible import CLOSED_VAULT

_IF_TEXT = "If its braces are text, tag it !unsafe"
_REWORDED = {
    r".*(no vault secrets( were)? found|undecryptable|Decryption failed).*": CLOSED_VAULT,
    r".*Syntax error in .*": f"not a valid template. {_IF_TEXT}",
    r'Invalid "(\w+)" entry for "(.*?)" group, requires a dictionary.*': r"\1 of the group \2 must be a "
    "mapping. Write each entry as `NAME:`, with a colon and no dash",
    r"Error parsing host definition .*: ": "a host's line: ",
    r"(Expected key=value.*?), got: .*": r"\1. Quote a value that has spaces",
    r"(YAML parsing failed).*(constructor for the tag|tag handle|\ba tag\b|\balias\b|\banchor\b).*": r"\1: "
    "a value starts with !, * or &. If it is text, put it in quotes",
    r"(Could not process '.*?').*failed to combine variables.*": r"\1: expected lines of `name: value`",
    r", got: .*| and got:.*|^Failed to parse inventory: ": "",
}
# YAML's own marks, such as ':' and '<block end>', say what is wrong and give nothing away.
_QUOTED_BY_YAML = re.compile(r"""(?<!\w)(?P<quote>['"])(?P<text>.*?)(?P=quote)(?!\w)""")
_YAML_MARK = re.compile(r"\W|<[a-z ]+>")


def place_of(value: object) -> str:
    """FILE:LINE, for a value that Ansible has read."""
    origin = value if isinstance(value, Origin) else Origin.get_tag(value)
    if not origin or not origin.path:
        return ""
    return f"{origin.path}:{origin.line_num}" if origin.line_num else str(origin.path)


def describe(error: BaseException, file: str = "", of_secret: bool = False) -> str:
    """`of_secret` says that the error is about a secret's template, any part of which may be the secret."""
    text = " ".join(str(error).split())
    for pattern, replacement in _REWORDED.items():
        text = re.sub(pattern, replacement, text)
    if "YAML parsing failed" in text:
        text = _QUOTED_BY_YAML.sub(_only_marks, text)
    if of_secret and text != CLOSED_VAULT:
        text = _without_template(text)
    place = _place(error) or file
    return f"{place}: " * bool(place) + text.removesuffix(".") + "."


def _only_marks(quoted: re.Match[str]) -> str:
    return quoted[0] if _YAML_MARK.fullmatch(quoted["text"]) else "a value"


def _without_template(text: str) -> str:
    # By Ansible's convention, such a name is that of a variable in the vault.
    if re.fullmatch(r"'vault_\w+' is undefined", text) or text.startswith("not a valid template"):
        return text
    if text.endswith("is undefined"):
        return f"its template names a variable that is undefined. {_IF_TEXT}"
    return f"its template fails. Check the files and variables that it reads. {_IF_TEXT}"


def _place(error: BaseException | None) -> str:
    """Returns the FILE:LINE of the innermost cause, which is the most exact."""
    if error is None:
        return ""
    inner, own = _place(error.__cause__ or error.__context__), place_of(getattr(error, "obj", None))
    return own if own.startswith(inner) else inner
