"""Bytecode of the agent, for hosts that start it hundreds of times. Python keeps none for a zip.

It is found by the source's hash, so any other code is compiled as usual. Hosts with real vLLM do without.
"""

import io
import marshal
import zipfile
from functools import cache
from importlib.util import MAGIC_NUMBER, source_hash

from sparkfleet.remote.bundle import bundle

_FILE = "usr/lib/python3/agent-bytecode"
_HOOK = f"""\
import _imp, marshal, zipimport
from _frozen_importlib_external import _RAW_MAGIC_NUMBER, MAGIC_NUMBER

compile_source, known = zipimport._compile_source, {{}}

def look_up(path, source):
    if not known:
        with open("/{_FILE}", "rb") as file:
            known.update(marshal.load(file))
    stored = known.get(MAGIC_NUMBER + _imp.source_hash(_RAW_MAGIC_NUMBER, source))
    if not stored:
        return compile_source(path, source)
    code = marshal.loads(stored)
    _imp._fix_co_filename(code, path)
    return code

zipimport._compile_source = look_up
"""


def add_to(host):
    """Before its first boot."""
    host.add_file("/usr/lib/python3/dist-packages/agent_bytecode.py", _HOOK)
    host.add_file("/usr/lib/python3/dist-packages/agent_bytecode.pth", "import agent_bytecode\n")
    (host.files / _FILE).write_bytes(_compiled())


@cache
def _compiled():
    archive = zipfile.ZipFile(io.BytesIO(bundle()))
    found = {}
    for name in archive.namelist():
        source = archive.read(name)
        code = compile(source, name, "exec", dont_inherit=True)
        found[MAGIC_NUMBER + source_hash(source)] = marshal.dumps(code)
    return marshal.dumps(found)
