"""The node's code as one zip, which the system's Python runs as it is."""

import hashlib
import io
import marshal
import zipfile
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path

import sparkfleet_runtime

_PARTS = ("__init__.py", "errors.py", "wording.py", "artifact/**/*.py", "node/**/*.py")
# PEP 552's header for bytecode that is not compared with its source.
_UNCHECKED_HEADER = MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)
# The archive is read into memory, so that replacing it does not pull modules from under a running program.
_MAIN = """\
import importlib, os, pathlib, sys
copy = os.memfd_create("sparkfleet")
os.write(copy, pathlib.Path(sys.path[0]).read_bytes())
sys.path[0] = f"/proc/self/fd/{copy}"
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.layout import Layout
root, module, *arguments = sys.argv[1:]
try:
    main = importlib.import_module(f"sparkfleet_runtime.node.{module}").main
    sys.exit(main(Layout(pathlib.Path(root)), arguments))
except SparkfleetError as error:
    sys.exit(f"error: {error}")
"""


@cache
def bundle() -> bytes:
    """The same bytes for the same code, so that its hash shows whether a node's copy is current."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("__main__.py"), _MAIN)
        for name, path in _sources().items():
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes())
    return buffer.getvalue()


@cache
def bundle_digest() -> str:
    return hashlib.sha256(bundle()).hexdigest()


@cache
def compiled_bundle() -> bytes:
    """As bytecode alone, for a node whose Python has our magic number. Python keeps none for a zip."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, path in _sources().items():
            code = SourceFileLoader(name, str(path)).get_code(name)
            archive.writestr(zipfile.ZipInfo(f"{name}c"), _UNCHECKED_HEADER + marshal.dumps(code))
    return buffer.getvalue()


def _sources() -> dict[str, Path]:
    """By their names in the zip."""
    package = Path(sparkfleet_runtime.__file__).parent
    paths = sorted(path for part in _PARTS for path in package.glob(part))
    # The patch operation sends this code itself, and the agent never runs it.
    paths = [path for path in paths if not path.is_relative_to(package / "node/trees")]
    return {path.relative_to(package.parent).as_posix(): path for path in paths}
