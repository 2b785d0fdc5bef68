"""What the sections of the settings are made of.

A section's docstring is its heading in docs/settings.md, and each field's docstring its description.
A field is the same on all nodes of a cluster unless it is marked `PER_HOST`. A validator's `ValueError` is
shown after the setting's name. An `AfterValidator` sees one field; a rule about several is a `conflicts`.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, SecretStr

from sparkfleet.site.check_names import known_check

PER_HOST = "per host"
_LONGEST_PATH = 1000
# A PEM's body, or a whole PEM as Kubernetes keeps it. Taken for a file's name, a key would be printed.
_BASE64 = re.compile(r"(M|LS0t)[A-Za-z0-9+/= ]{60,}")


@dataclass(frozen=True)
class FromEnvironment:
    """Marks a field that the controller's environment fills when the inventory does not."""

    variable: str


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
        allow_inf_nan=False,
        defer_build=True,  # Only `Settings` itself ever validates.
    )

    def conflicts(self) -> Iterator[str]:
        """Mistakes that involve several of this section's fields. Do not call `super()`."""
        return iter(())


def like(pattern: str, expected: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"expected {expected}, found {text!r:.60}")
        return text

    return AfterValidator(check)


def lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _no_control_characters(text: str) -> str:
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise ValueError("holds a line break or another control character. Write it on one line")
    return text


def _strip(value: object) -> object:
    return _from_file(value).strip() if isinstance(value, str) else value


def _from_file(text: str) -> str:
    """A value from the vault or from a file brings that file's BOM and its last line's end."""
    return text.removeprefix("\ufeff").rstrip("\r\n")


def _secret(value: SecretStr) -> SecretStr:
    text = _no_control_characters(_from_file(value.get_secret_value()).strip())
    if "://" not in text and not text.isascii():
        raise ValueError("holds a character that is not ASCII, which an HTTP header cannot carry. Retype it")
    return SecretStr(text)


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, found {str(value).lower()}")
    return value


def _word(value: object) -> object:
    """Whole numbers only: YAML has already turned 1.10 into 1.1, and `on` into true."""
    if type(value) is int:
        return str(value)
    return _from_file(value) if isinstance(value, str) else value


def split_names(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _node_path(path: Path) -> Path:
    _no_control_characters(str(path))
    if not path.is_absolute() or ".." in path.parts:
        raise ValueError(f"expected an absolute path on the node, found {str(path)!r:.60}")
    return path


def is_pem(text: str) -> bool:
    """Whether a setting that takes either holds a file's content, and not its name."""
    text = text.strip()
    return "-----" in text or "\n" in text or len(text) > _LONGEST_PATH or bool(_BASE64.fullmatch(text))


def _pem_or_file(value: object) -> Path | SecretStr | None:
    if value is None or isinstance(value, SecretStr):
        return value
    if not isinstance(value, str | Path):
        raise ValueError("expected the name of a PEM file on the controller, or its text")
    text = _from_file(str(value)).strip()
    if is_pem(text):
        return SecretStr(text)
    return Path(os.path.abspath(os.path.expanduser(_no_control_characters(text))))


Text = Annotated[str, BeforeValidator(_strip), AfterValidator(_no_control_characters)]
Secret = Annotated[SecretStr, AfterValidator(_secret)]
Word = Annotated[str, BeforeValidator(_word), AfterValidator(_no_control_characters)]
_CheckName = Annotated[Text, BeforeValidator(lower), AfterValidator(known_check)]
CheckNames = Annotated[tuple[_CheckName, ...], BeforeValidator(split_names)]
Variables = dict[Annotated[str, like(r"[A-Za-z_][A-Za-z0-9_]*", "the name of a variable")], Word]
Count = Annotated[int, Field(ge=0), BeforeValidator(_not_a_flag)]
Number = Annotated[float, Field(gt=0), BeforeValidator(_not_a_flag)]
Seconds = Annotated[float, Field(ge=0, le=7 * 86400), BeforeValidator(_not_a_flag)]
# The service has no privilege to listen below 1024.
Port = Annotated[int, Field(ge=1024, le=65535), BeforeValidator(_not_a_flag)]
Pem = Annotated[Path | SecretStr | None, PlainValidator(_pem_or_file)]
NodePath = Annotated[Path, AfterValidator(_node_path)]
