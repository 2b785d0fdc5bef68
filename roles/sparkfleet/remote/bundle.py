"""The node's code as one zip, which the system's Python runs as it is."""

import io
import zipfile
from functools import cache
from pathlib import Path

import sparkfleet_runtime

_PARTS = ("__init__.py", "errors.py", "wording.py", "artifact/**/*.py", "node/**/*.py")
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
    package = Path(sparkfleet_runtime.__file__).parent
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("__main__.py"), _MAIN)
        for path in sorted(path for part in _PARTS for path in package.glob(part)):
            archive.writestr(zipfile.ZipInfo(path.relative_to(package.parent).as_posix()), path.read_bytes())
    return buffer.getvalue()
