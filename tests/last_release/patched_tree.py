"""A small package and a patch of each kind, which between them change, add and remove files."""

PATCHES = ("change.diff", "script.py", "vllm-b12x-c128a-import")

ORIGINAL = {
    "vllm/__init__.py": b"",
    "vllm/limits.py": b"BLOCK = 64\n",
    "vllm/obsolete.py": b"GONE = True\n",
    "vllm/launch.sh": b"#!/bin/sh\r\necho caf\xe9\r\n",
    "vllm/models/deepseek_v4/sparse_mla.py": (
        b"from vllm.v1.attention.backends.mla.compressor_utils import compress\n"
        b"\n"
        b"WIDTH = compress(_C128A_TOPK_ALIGNMENT)\n"
    ),
    "vllm/v1/attention/backends/mla/compressor_utils.py": b"compress = int\n_C128A_TOPK_ALIGNMENT = 128\n",
}
EXECUTABLE = "vllm/launch.sh"

_DIFF = """\
--- a/vllm/limits.py
+++ b/vllm/limits.py
@@ -1 +1 @@
-BLOCK = 64
+BLOCK = 128
--- /dev/null
+++ b/vllm/added/kernel.py
@@ -0,0 +1 @@
+NEW = True
--- a/vllm/obsolete.py
+++ /dev/null
@@ -1 +0,0 @@
-GONE = True
"""

# It appends, so a second run would show.
_SCRIPT = """\
for name in ("vllm/limits.py", "vllm/launch.sh"):
    with open(name, "ab") as file:
        file.write(b"# tuned\\n")
"""


def write_unpatched(folder):
    for name, content in ORIGINAL.items():
        path = folder / "tree" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        path.chmod(0o755 if name == EXECUTABLE else 0o644)
    (folder / "change.diff").write_text(_DIFF)
    (folder / "script.py").write_text(_SCRIPT)
