"""Tiny stacks for tests, made with no network: real wheels, a real lock and a wheelhouse.

vllm = write_wheel(tmp_path, "vllm", "1.0", {"vllm/__init__.py": text}, scripts={"vllm": "vllm:main"})
stack = write_stack(tmp_path, [vllm], lab.wheelhouse, tables=diff_patch(tmp_path, "vllm", {...}))
lab.deploy("deploys/serve.py", "-y", variables={"sparkfleet_stack": str(stack)})
"""

import difflib
import json
import platform
import shutil
from pathlib import Path

from packaging.utils import parse_wheel_filename

from sparkfleet.builds.runtime_wheel import metadata, pack_wheel
from sparkfleet.packages import index, wheelhouse
from sparkfleet.site.lock import Pin, format_lock
from sparkfleet.site.stack import load_stack
from sparkfleet_runtime.node.files import sha256

NODE_PYTHON = "3.11"  # the sandbox hosts'


def write_wheel(folder, name, version, files, *, scripts=None, requires=()):
    """A pure wheel of `files`, which maps paths to text."""
    stem = f"{name.replace('-', '_')}-{version}"
    contents = {path: text.encode() for path, text in files.items()}
    contents |= metadata(stem, {"name": name, "version": version, "scripts": scripts or {}})
    contents[f"{stem}.dist-info/METADATA"] += "".join(f"Requires-Dist: {r}\n" for r in requires).encode()
    path = Path(folder, f"{stem}-py3-none-any.whl")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pack_wheel(stem, contents))
    return path


def pin_of(wheel):
    name, version, _, _ = parse_wheel_filename(wheel.name)
    return Pin(name, str(version), (sha256(wheel),))


def write_stack(
    folder, wheels, house=None, *, name="tiny", top="", tables="", device="cpu", python=NODE_PYTHON
):
    """Writes NAME.toml and NAME.lock, with each wheel as a source, and returns the first's path.

    `top` adds keys and `tables` adds tables. The wheels go into the controller's cache. With `house`, they
    also go there, beside uv's wheel, which is downloaded once.
    """
    pins = [pin_of(wheel) for wheel in wheels]
    header = f'format = 1\nmachine = "{platform.machine()}"\npython = "{python}"\ndevice = "{device}"\n'
    sources = "".join(f'[sources.{pin.name}]\nversion = "{pin.version}"\n' for pin in pins)
    path = Path(folder, f"{name}.toml")
    path.write_text(f"{header}{top}\n{sources}{tables}\n")
    path.with_suffix(".lock").write_text(format_lock(pins))
    for pin, wheel in zip(pins, wheels, strict=True):
        cached = index.cache_folder(pin) / pin.hashes[0]
        cached.mkdir(parents=True, exist_ok=True)
        if not (cached / wheel.name).exists():
            shutil.copy(wheel, cached)
    if house:
        # A wheel of the same name from an earlier stack may have had other contents.
        wheelhouse.fill(load_stack(path), Path(house), verify=True)
    return path


def diff_patch(folder, source, changes, *, name="change.diff"):
    """Writes a diff of `changes`, which maps paths to (before, after), and returns its table."""
    with Path(folder, name).open("w") as file:
        for path, (before, after) in changes.items():
            old, new = before.splitlines(True), after.splitlines(True)
            names = (f"a/{path}" if old else "/dev/null", f"b/{path}" if new else "/dev/null")
            file.writelines(difflib.unified_diff(old, new, *names))
    return f"[[patches]]\npath = {json.dumps(name)}\nsource = {json.dumps(source)}\n"
