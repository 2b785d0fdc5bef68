"""The report as a file."""

import itertools
import json
from datetime import datetime
from pathlib import Path
from typing import Any

from sparkfleet_runtime.node import files

MOST_BYTES = 4 << 20
_WIDTH = 110


def encoded(report: dict[str, Any]) -> bytes:
    """Shortens the logs until it fits, and then gives up other parts that can be large."""
    hosts = [host for cluster in report["clusters"] for host in cluster["hosts"]]
    for most_lines in (40, 20, 10, 0):
        if len(data := _bytes(report)) <= MOST_BYTES:
            return data
        report["shortened"] = f"Each log was cut to {most_lines} lines."
        for host in hosts:
            for lines in host.get("logs", {}).values():
                del lines[: max(0, len(lines) - most_lines)]
    for part in ("records", "libraries", "hardware", "fabric", "check_details", "settings"):
        if len(data := _bytes(report)) <= MOST_BYTES:
            return data
        report["shortened"] += f" The hosts' {part} were left out."
        for host in hosts:
            host[part] = None
    return _bytes(report)


def save(data: bytes, folder: Path) -> Path:
    """Never in the place of another file."""
    stem = f"sparkfleet-report-{datetime.now():%Y%m%d-%H%M%S}"
    for number in itertools.count(1):
        path = folder / (f"{stem}.json" if number == 1 else f"{stem}-{number}.json")
        try:
            with files.created(path, 0o600) as file:
                file.write(data)
        except FileExistsError:
            continue
        except OSError:
            path.unlink(missing_ok=True)
            raise
        break
    return path


def _bytes(report: dict[str, Any]) -> bytes:
    return f"{_laid_out(report, '')}\n".encode(errors="replace")


def _laid_out(value: object, indent: str) -> str:
    """JSON in which whatever fits on a line takes one, since a person is to read it."""
    flat = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, dict | list) or len(indent) + len(flat) <= _WIDTH:
        return flat
    inner = f"{indent} "
    if isinstance(value, dict):
        lines = [f"{inner}{json.dumps(key)}: {_laid_out(item, inner)}" for key, item in value.items()]
    else:
        lines = [inner + _laid_out(item, inner) for item in value]
    body = ",\n".join(lines)
    return f"{flat[0]}\n{body}\n{indent}{flat[-1]}"
