"""Resolving a stack for the nodes' platform, on the controller."""

import ast
import os
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path

from uv import find_uv_bin

from sparkfleet.release.archives import fetch
from sparkfleet.release.index import Platform
from sparkfleet.site.lock import format_lock, parse_lock, read_lock
from sparkfleet.site.stack import Stack
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.node.builds.job import hide_credentials


def resolve(stack: Stack, *, upgrade: bool = False) -> str:
    """The text of the stack's lock. Current pins stay where they can, unless `upgrade`."""
    platform = Platform.of(stack)
    with tempfile.TemporaryDirectory(prefix="sparkfleet-lock-") as scratch:
        folder = Path(scratch)
        wanted = [*stack.requires, *(line for name in stack.sources for line in _requirements(stack, name))]
        for name, lines in {
            "wanted": wanted,
            "excluded": stack.exclude,
            "overrides": stack.overrides,
        }.items():
            (folder / f"{name}.txt").write_text("".join(f"{line}\n" for line in lines))
        (folder / "lock.txt").write_text("" if upgrade else _current(stack))
        argv = [find_uv_bin(), "pip", "compile", "wanted.txt", "--output-file=lock.txt", "--quiet"]
        argv += ["--excludes=excluded.txt", "--overrides=overrides.txt", "--generate-hashes", "--no-header"]
        argv += [f"--python={sys.executable}", f"--python-version={platform.python}", "--no-annotate"]
        argv += [f"--python-platform={platform.machine}-manylinux_{platform.glibc.replace('.', '_')}"]
        argv += [
            f"--no-emit-package={stack.distribution(n)}" for n, s in stack.sources.items() if not s.version
        ]
        # Only a source tree may run its own code, to tell its dependencies.
        if not any(source.needs_build and not source.based_on for source in stack.sources.values()):
            argv += ["--only-binary=:all:"]
        failure = _run(argv, folder)
        if "+cpu" in failure:
            failure = _run([*argv, "--torch-backend=cpu"], folder) and failure
        if failure:
            raise SparkfleetError(f"{stack.path}: its pins cannot be met on {platform}. uv said:\n{failure}")
        pins = parse_lock((folder / "lock.txt").read_text(), f"{stack.path}, as resolved")
    return f"# For {platform}. Written by `sparkfleet stack lock`.\n{format_lock(pins.values())}"


def _current(stack: Stack) -> str:
    try:
        return format_lock(read_lock(stack).values())
    except InputError:  # none yet, or the damaged one that this run is to replace
        return ""


def _requirements(stack: Stack, name: str) -> Iterator[str]:
    source, distribution = stack.sources[name], stack.distribution(name)
    if version := source.version or source.based_on:
        yield f"{distribution}=={version}"
    elif source.needs_build:
        yield from _dependencies(fetch(stack, name), distribution)
    elif not source.is_tree:
        yield f"{distribution} @ {fetch(stack, name).as_uri()}"
    if source.needs_build:
        # Builds use the locked environment: an extension must meet the very torch that it will run with.
        yield from build_requirements(fetch(stack, name))


def build_requirements(tree: Path) -> list[str]:
    # From 70.1 on, setuptools writes wheels by itself.
    return _project(tree).get("build-system", {}).get("requires", ["setuptools>=70.1"])


def _dependencies(tree: Path, distribution: str) -> list[str]:
    """As declared where they are, else as the tree's build code reports them on this machine."""
    project = _project(tree).get("project")
    if project and "dependencies" not in project.get("dynamic", []):
        return list(project.get("dependencies", []))
    return [f"{distribution} @ {tree.as_uri()}"]


def _project(tree: Path) -> dict[str, dict[str, list[str]]]:
    try:
        return tomllib.loads((tree / "pyproject.toml").read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise InputError(f"{tree / 'pyproject.toml'}: {error}. Pin a commit that builds.") from None


def _run(argv: list[str], folder: Path) -> str:
    """What uv said if it failed, else nothing."""
    environment = {**_pip_sources(), **os.environ, "NO_COLOR": "1"}
    done = subprocess.run(argv, cwd=folder, env=environment, capture_output=True, text=True)
    return hide_credentials(done.stderr.strip()[-2000:] or "nothing") if done.returncode else ""


def _pip_sources() -> dict[str, str]:
    """pip's index and wheel folders, as uv's variables: downloads will go by pip's configuration."""
    listed = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True)
    values = dict(line.split("=", 1) for line in listed.stdout.splitlines() if "=" in line)
    variables = {}
    for section in ("global", "download", ":env:"):
        for option, variable in {"index-url": "UV_DEFAULT_INDEX", "find-links": "UV_FIND_LINKS"}.items():
            if value := values.get(f"{section}.{option}"):
                variables[variable] = ",".join(ast.literal_eval(value).split())
    return variables
