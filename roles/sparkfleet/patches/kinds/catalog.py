"""Turns what an operator names, a bundled patch or a file, into a patch."""

import difflib
import os
import pkgutil
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path, PurePosixPath
from types import ModuleType

from sparkfleet.patches.kinds import bundled
from sparkfleet.patches.kinds.diffs.diff import Diff
from sparkfleet.patches.kinds.options import LARGEST_PATCH, NO_OPTIONS, Options
from sparkfleet.patches.kinds.overlay import OverlayFolder
from sparkfleet.patches.kinds.scripts.script import Script, is_script
from sparkfleet.patches.tree.views import is_source_path
from sparkfleet.patches.verdicts import Patch, Proposal, Target
from sparkfleet_runtime.errors import InputError

_BOOLEANS = {"1": True, "true": True, "yes": True, "on": True}
_BOOLEANS |= {"": False, "0": False, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Bundled:
    name: str

    @property
    def origin(self) -> str:
        return self.name

    @property
    def digest(self) -> str:
        return self.name

    @property
    def module(self) -> ModuleType:
        return import_module(f"{bundled.__name__}.{self.name.replace('-', '_')}")

    @property
    def package(self) -> str:
        return str(self.module.PACKAGE)

    def plan(self, target: Target) -> Proposal:
        tree, package = target.tree, self.package
        # The folder above a checkout also has a folder of that name, with the package one level down.
        if not tree.has_folder(package) or tree.has_folder(f"{package}/{package}"):
            raise InputError(
                f"{tree.location} does not hold the package {package}, which {self.name} changes. Give the "
                f"folder that {package}/ lies in: a checkout, an unpacked wheel or site-packages."
            )
        proposal: Proposal = self.module.plan(tree, target.machine)
        return proposal


def bundled_names() -> list[str]:
    return sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules(bundled.__path__))


def means_bundled(name: str, path: Path) -> bool:
    """A bare word that names no file is taken for a bundled name, so that a misspelt one gets a hint."""
    return name.lower() in bundled_names() or not (path.suffix or "/" in name or path.exists())


def load_bundled(name: str) -> Bundled:
    names = bundled_names()
    if name.lower() not in names:
        close = difflib.get_close_matches(name.lower(), names, 1)
        hint = f"Did you mean {close[0]}?" if close else f"The bundled ones are {', '.join(names)}."
        raise InputError(f"{name} is neither a patch file nor a bundled patch. {hint}")
    return Bundled(name.lower())


def load_file(path: Path, name: str, options: Options = NO_OPTIONS) -> Patch:
    """What is no script is an overlay if it is a folder, and else a diff."""
    options = replace(options, subdir=_subdir(name, options.subdir))
    if path.is_file() and path.stat().st_size > LARGEST_PATCH:
        raise InputError(
            f"{path} is larger than {LARGEST_PATCH >> 20} MiB. Pin a git source for a change that big."
        )
    if is_script(path):
        return Script.load(name, path, options)
    if path.is_dir():
        return OverlayFolder.load(name, path, options)
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give a unified diff, a script or a folder.")
    return Diff.from_saved(name, str(path.resolve()), path.read_bytes(), options)


def _subdir(name: str, text: str) -> str:
    path = PurePosixPath(text)
    if path == PurePosixPath():
        return ""
    if not is_source_path(str(path)):
        raise InputError(
            f"{name}: the subfolder {path} is not inside the tree. Give a relative path such as vllm."
        )
    return str(path)


def switched_on() -> list[Bundled]:
    """The opt-in patches whose environment variable is true."""
    found = []
    for patch in map(Bundled, bundled_names()):
        if variable := getattr(patch.module, "SWITCH", None):
            value = os.environ.get(variable, "")
            if value.strip().lower() not in _BOOLEANS:
                raise InputError(
                    f"{variable} is {value!r}, which is no boolean. Set it to 1 or 0, or unset it."
                )
            found += [patch] * _BOOLEANS[value.strip().lower()]
    return found
