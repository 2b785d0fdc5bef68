"""The runtime package as a wheel, written here so that nodes need no build backend."""

import base64
import hashlib
import io
import tomllib
import zipfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import sparkfleet_runtime

_PACKAGE = Path(sparkfleet_runtime.__file__).parent
# The agent runs outside any release, so a change to it must not rename them all.
_LEFT_OUT = ("node", "pyproject.toml")
# What tools leave beside the sources on a developer's machine.
_LITTER = (".pyc", ".so", ".o", ".orig", ".rej", "~")


@dataclass(frozen=True)
class Runtime:
    stem: str  # name and version, as in a wheel's name
    files: dict[str, bytes]

    @property
    def filename(self) -> str:
        return f"{self.stem}-py3-none-any.whl"

    @property
    def hashes(self) -> dict[str, str]:
        return {path: hashlib.sha256(content).hexdigest() for path, content in self.files.items()}

    def wheel(self) -> bytes:
        return pack_wheel(self.stem, self.files)


@cache
def runtime() -> Runtime:
    # An installed sparkfleet carries this file inside the package; a checkout has it one folder up.
    described = next(
        p for p in (_PACKAGE / "pyproject.toml", _PACKAGE.parent / "pyproject.toml") if p.exists()
    )
    project = tomllib.loads(described.read_text(encoding="utf-8"))["project"]
    stem = f"{project['name'].replace('-', '_')}-{project['version']}"
    files = {f"{_PACKAGE.name}/{path}": (_PACKAGE / path).read_bytes() for path in _shipped()}
    return Runtime(stem, files | metadata(stem, project))


def metadata(stem: str, project: dict[str, Any]) -> dict[str, bytes]:
    """The dist-info files for a pyproject.toml's `[project]` table."""
    groups = {"console_scripts": project.get("scripts", {}), **project.get("entry-points", {})}
    entry_points = "".join(
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in entries.items())
        for group, entries in groups.items()
    )
    texts = {
        "METADATA": f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n",
        "WHEEL": "Wheel-Version: 1.0\nGenerator: sparkfleet\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": entry_points,
    }
    return {f"{stem}.dist-info/{name}": text.encode() for name, text in texts.items()}


def pack_wheel(stem: str, files: dict[str, bytes]) -> bytes:
    listing = f"{stem}.dist-info/RECORD"
    rows = [f'"{path}",sha256={_encoded_hash(content)},{len(content)}\n' for path, content in files.items()]
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for path, content in {**files, listing: "".join([*rows, f"{listing},,\n"]).encode()}.items():
            member = zipfile.ZipInfo(path)
            member.external_attr = 0o100644 << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _shipped() -> list[str]:
    paths = (path.relative_to(_PACKAGE) for path in _PACKAGE.rglob("*") if path.is_file())
    return sorted(
        path.as_posix()
        for path in paths
        if path.parts[0] not in _LEFT_OUT
        and not path.name.endswith(_LITTER)
        and not any(part.startswith(".") or part == "__pycache__" for part in path.parts)
    )


def _encoded_hash(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
