"""What a report may show of the engine's flags and variables: numbers, switches, and choices by name."""

import json
import re
from collections.abc import Mapping, Sequence

from sparkfleet.report.scrubber import Scrubber
from sparkfleet.site import engine_flags, secrets
from sparkfleet_runtime.node import masking
from sparkfleet_runtime.node.masking import MASK

# Flags and fields of JSON whose value is one of the engine's own words.
_CHOICE = re.compile(
    r"(.*[-_.])?(backend|dtype|parser|mode|method|policy|format|quantization|level|impl|runner|ops|algo"
    r"|linear|moe|effort|weight|activation)"
)
_TUNING_VARIABLE = re.compile(
    r"(NCCL|GLOO|UCX|OMP|MKL|PYTORCH|TORCH|TORCHINDUCTOR|TRITON|CUDA|FLASHINFER)_\w+"
    r"|(VLLM|SPARKFLEET)_\w*(BACKEND|METHOD|LEVEL|MODE|PLUGINS|BIND|KERNELS|TUNING)"
)
_WORD = re.compile(r"[\w.,:=^+-]{1,80}")
_NUMBER = re.compile(r"-?\d{1,15}(\.\d+)?([kmgt]i?b?)?|auto|none", re.IGNORECASE)


def arguments(words: Sequence[str], scrubber: Scrubber) -> list[str]:
    """One line for each flag. The scrubber learns what is withheld, since the engine logs its flags."""
    scrubber.hide(*engine_flags.secret_values(words), *masking.in_arguments(words))
    lines = []
    for flag in engine_flags.parse(words):
        name = f"{flag.name}.{flag.key}" if flag.key else flag.name
        values = [_flag_value(name, value, scrubber) for value in flag.values]
        lines.append(" ".join([name, *values]))
    return lines


def variables(given: Mapping[str, str], scrubber: Scrubber) -> dict[str, str]:
    shown = {}
    for name, value in given.items():
        is_tuning = _TUNING_VARIABLE.fullmatch(name) and _WORD.fullmatch(value)
        if (is_tuning or masking.is_amount(value)) and not _is_secret(name, value):
            shown[name] = value
        else:
            shown[name] = _withheld(value, scrubber)
    return shown


def _flag_value(name: str, value: str, scrubber: Scrubber) -> str:
    if not value.lstrip().startswith(("{", "[")):
        return _word(name, value, scrubber)
    try:
        return json.dumps(_field(name, json.loads(value), scrubber))
    except (ValueError, RecursionError):
        return _withheld(value, scrubber)


def _field(name: str, value: object, scrubber: Scrubber) -> object:
    if isinstance(value, dict):
        return {key: _field(key, item, scrubber) for key, item in value.items()}
    if isinstance(value, list):
        return [_field(name, item, scrubber) for item in value]
    return _word(name, value, scrubber) if isinstance(value, str) else value


def _word(name: str, value: str, scrubber: Scrubber) -> str:
    is_choice = _CHOICE.fullmatch(name) and _WORD.fullmatch(value)
    is_number = _NUMBER.fullmatch(value) or masking.is_amount(value)
    if (is_choice or is_number) and not _is_secret(name, value):
        return value
    return _withheld(value, scrubber)


def _is_secret(name: str, value: str) -> bool:
    return masking.is_secret(name, value) or (secrets.is_known(value) and not masking.is_amount(value))


def _withheld(value: str, scrubber: Scrubber) -> str:
    scrubber.hide(value)
    return MASK
