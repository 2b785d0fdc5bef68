"""Finds and reads the files that `sparkfleet_roles` names."""

import sys
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from sparkfleet.release import own_code
from sparkfleet.release.plan import Role
from sparkfleet.site.wording import closest
from sparkfleet_runtime.errors import InputError

FOLDER = "roles"


@cache
def load(lab: Path, name: str) -> list[Role]:
    """The roles that the file defines, in its order. One that it only imports is left out."""
    file = _find(lab, name)
    spec = spec_from_file_location(f"lab_roles.{name}", file)
    assert spec and spec.loader, "its name ends in .py"
    module = module_from_spec(spec)
    # A dataclass looks its module up there.
    sys.modules[spec.name] = module
    with own_code.blaming(str(file)):
        spec.loader.exec_module(module)
    roles = [value for value in vars(module).values() if isinstance(value, Role)]
    defined = [role for role in roles if own_code.file_of(role) == str(file)]
    if not defined:
        raise InputError(f'{FOLDER}/{file.name} defines no role. Put @role("TITLE") above its planner.')
    return list(dict.fromkeys(defined))


def _find(lab: Path, name: str) -> Path:
    folder = lab.absolute() / FOLDER
    file = folder / f"{name}.py"
    if file.is_file():
        return file
    missing = f"sparkfleet_roles: the lab has no {FOLDER}/{name}.py."
    if (folder / name / "tasks").is_dir():
        raise InputError(
            f"{missing} The folder of that name is an Ansible role: run it with ansible-playbook."
        )
    names = {found.stem.lower(): found.stem for found in folder.glob("[!.]*.py")}
    if meant := closest(name, names):
        raise InputError(f"{missing} Did you mean {names[meant]}?")
    raise InputError(f"{missing} Write that file, or take the name out.")
