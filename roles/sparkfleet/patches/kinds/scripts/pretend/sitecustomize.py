"""Loaded by a patch script's Python, and by any Python that it starts: makes them see the target."""

import os
import sys
import sysconfig

# platform.machine() and platform.uname() ask os.uname().
_target = os.uname_result((*os.uname()[:4], os.environ["SPARKFLEET_PATCH_MACHINE"]))
os.uname = lambda: _target

# A script that looks its package up must find the scratch copy, not one installed beside sparkfleet.
_installed = sysconfig.get_path("purelib")
_place = sys.path.index(_installed) if _installed in sys.path else len(sys.path)
sys.path.insert(_place, os.environ["SPARKFLEET_PATCH_ROOT"])


def _refuse_writes_outside(event: str, args: tuple[object, ...]) -> None:
    """This only explains, and confines nothing: it sees neither other programs nor relative paths."""
    writes = event == "open" and isinstance(args[2], int) and args[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.remove", "os.chmod", "os.truncate"):
        paths = args[:1]
    elif event == "os.rename":
        paths = args[:2]
    else:
        return
    for path in paths:
        if not isinstance(path, str | bytes | os.PathLike):
            continue
        name = os.fsdecode(path)
        if not os.path.isabs(name) or name.startswith("/dev/") or "__pycache__" in name:
            continue
        real = os.path.realpath(name)
        if not f"{real}/".startswith(_writable):
            if not os.path.lexists(_note):
                os.symlink(real, _note)
            raise PermissionError(f"{real} is outside the script's copy of the tree")


# On Linux a supervisor reports what a script was refused. Elsewhere, a script that hides the error would
# seem to have changed nothing.
if _home := os.environ.get("SPARKFLEET_PATCH_UNSUPERVISED"):
    _note = os.path.join(_home, ".refused-write")
    _writable = (f"{os.environ['SPARKFLEET_PATCH_ROOT']}/", f"{_home}/")
    sys.addaudithook(_refuse_writes_outside)
