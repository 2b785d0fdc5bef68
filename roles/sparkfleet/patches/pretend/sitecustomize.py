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
