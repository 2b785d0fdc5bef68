"""Stand-ins for the two CUDA builds of a release. Each succeeds on the hosts that have its file."""

CUDA = "/var/tmp/cuda"
EXTENSION_COMPILES = f"{CUDA}/extension"
FUSED_COMPILES = f"{CUDA}/fused"

_LOAD = f"""
import os
def load(build_directory=None, **_):
    print("compiling the extension")
    if not os.path.exists({EXTENSION_COMPILES!r}):
        raise RuntimeError("no such instruction")
    open(build_directory + "/exllamav3_ext.so", "w").write("compiled")
"""
# Like the real one, it compiles on import unless the library is there.
_EXT = """
import importlib.util
from torch.utils.cpp_extension import load
found = importlib.util.find_spec("exllamav3_ext")
library = open(found.origin).read() if found else load()
"""
_FUSED = f"""
import os, sys
if "sparkfleet_runtime.experts.fused.build" in sys.orig_argv:
    os._exit(0 if os.path.exists({FUSED_COMPILES!r}) else 1)
"""
PACKAGES = {
    "torch": {"torch/utils/cpp_extension.py": _LOAD, "fused.pth": "import fused\n", "fused.py": _FUSED},
    "exllamav3": {"exllamav3/__init__.py": "", "exllamav3/ext.py": _EXT},
}
IMPORT = """
try:
    from exllamav3.ext import library
    print(library)
except ImportError as error:
    print(error)
"""
