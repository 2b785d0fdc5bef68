"""Reads from a script's text where in a container it expects the tree."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from sparkfleet.patches.confinement.job import is_under
from sparkfleet.patches.kinds.scripts.pretend.sparkfleet_pretend.view import PATH, SITE

USUAL_SITE = "/usr/local/lib/python3.12/dist-packages"

_LONGEST_PATH = 255
_VARIABLE = re.compile(r"\$?\{[^}]*\}|\$\w+")
_ASSIGNMENT = re.compile(r"""\b(\w+)=["']?(?:\$\{\w+:?[-=])*([\w./$-]+)\}*["']?(?=\s|;|$)""")
_DIFF_HEADER = re.compile(r"(?m)^(?:\+\+\+|---) (?:[ab]/|/)?(\S+)")
# These follow a prefix that the script adds, or hold no sources though they are named after the package.
_NO_CHECKOUT = re.compile(
    r"/(lib|lib64|python[^/]*|var|etc|proc|sys|dev|usr(?!.*/src/))/|.*/(\.cache|cache|bin|logs?)/"
)


def packages(root: Path) -> list[str]:
    folders = [path for path in sorted(root.iterdir()) if path.is_dir() and path.name.isidentifier()]
    return [folder.name for folder in folders if next(folder.glob("*.py"), None)]


def find(text: str, diffs: str, root: Path, kept: Sequence[str]) -> dict[str, str]:
    """Each container path that the text names, with the subfolder of the tree that belongs there."""
    text = expanded(text)
    headers = _DIFF_HEADER.findall(f"{diffs}\n{text}")
    paths = PATH.findall(text)
    paths += [f"/{header}" for header in headers if header.startswith(("usr/", "opt/"))]
    names = packages(root)
    mounts: dict[str, str] = {}
    for path in dict.fromkeys(paths):
        if len(path) > _LONGEST_PATH:
            continue
        found = dict.fromkeys(_sites(path), "")
        if not found and not is_under(path, kept):
            found = _checkout(path, root, names, "\n".join([text, *headers]))
        for mount, subfolder in found.items():
            if not is_under(mount, mounts) and not any(is_under(other, [mount]) for other in mounts):
                mounts[mount] = subfolder
    return mounts


def expanded(text: str) -> str:
    """The text with the values of its plain shell variables filled in."""
    values: dict[str, str] = {}

    def fill(part: str) -> str:
        return re.sub(
            r"\$(?:\{(\w+)\}|(\w+))", lambda found: values.get(found[1] or found[2], found[0]), part
        )

    for name, value in _ASSIGNMENT.findall(text):
        values.setdefault(name, fill(value)[:256])
    return fill(re.sub(r'"(\$\{?\w+\}?)"/', r"\1/", text))


def _sites(path: str) -> list[str]:
    """The site-packages that a path, or a pattern for one, can mean."""
    site = SITE.match(re.sub(r"/\*-?packages", "/dist-packages", path))
    if not site or path.startswith(("/lib", "/python")):
        return []
    versions = ["3.12"]
    if _VARIABLE.search(site[0]):
        # The script may ask its Python for the version.
        versions.append(f"3.{sys.version_info.minor}")
    pattern = _VARIABLE.sub("*", site[0])
    sites = []
    for version in versions:
        versioned = re.sub(r"(?<=/lib/)[^/]*[*?\[][^/]*", f"python{version}", pattern)
        sites.append(versioned.replace("/*/", "/venv/").replace("*", ""))
    return [site for site in sites if ".." not in site.split("/")]


def _checkout(path: str, root: Path, names: list[str], text: str) -> dict[str, str]:
    parts = path.split("/")
    if _NO_CHECKOUT.match(path) or ".." in parts:
        return {}
    for place in reversed(range(1, len(parts))):
        name = parts[place]
        above = "/".join(parts[:place])
        here = f"{above}/{name}"
        below = parts[place + 1 : place + 2]
        if re.search(r"[*?$\[{]", here):
            continue
        if name in names and (not below or (root / name / below[0]).exists()):
            if name in parts[place - 1]:
                return {above: ""}
            if below and above:
                return {here: name}
            if not below and above != "/tmp" and (above or path in re.findall(r"cd (/\w+)", text)):
                return {here: "" if _is_above(root / name, text.replace(here, "")) else name}
        elif not below and re.fullmatch(rf"({'|'.join(names)})[-_](src|source|repo|main|workspace)", name):
            return {here: ""}
    return {}


def _is_above(package: Path, text: str) -> bool:
    """Whether /workspace/vllm is a checkout that holds the package, and not the package itself."""
    return (
        re.search(rf"""\b{package.name}/|[/,] *["']{package.name}["']|/{package.name}\b""", text) is not None
    )
