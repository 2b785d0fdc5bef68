"""Lets exllamav3 0.0.43's quantized layer and encoder be imported without flash-attn and xformers. Opt-in.

Why: its package initializers import all of exllamav3, which needs both, and neither has an aarch64 wheel.
Origin: written for sparkfleet, against exllamav3 0.0.43. It takes away `exllamav3.Model` and its kin.
Drop when: no stack pins an exllamav3 before 1.0.0, which requires neither.
"""

import re

from sparkfleet.patches.kinds.shapes import sha256
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.views import Tree
from sparkfleet.patches.verdicts import Proposal, Verdict

PACKAGE = "exllamav3"

_NOTE = "# Reduced by sparkfleet's exllamav3-lean-imports: the full initializer needs flash-attn.\n"
_QUANT = "exllamav3/modules/quant/__init__.py"  # stays: it is what exports LinearEXL3
_KNOWN = {
    "exllamav3/__init__.py": "59430846a04ceba4e33b0ab0233f551b68ec580fb034534c11a965d3cfb42856",
    "exllamav3/model/__init__.py": "847b7c2055106a7850a81bf5453f681ded08671bf23010f03e49d81877e67460",
    "exllamav3/modules/__init__.py": "a820ac4a5ab202b8862f7e42a6c21afae78a9653f4e5aaed3b12b271aa69fa21",
    _QUANT: "cb10d8f118205ce78a35e8c27e322d8cfb2a3bc32be2ca63807437ae055f3df5",
}
_LEAN = {
    "exllamav3/__init__.py": _NOTE + "from .version import __version__\n",
    "exllamav3/model/__init__.py": _NOTE + "from .config import Config\n",
    "exllamav3/modules/__init__.py": _NOTE,
}


def plan(tree: Tree, machine: str) -> Proposal:
    lean = [path for path, text in _LEAN.items() if tree.text(path) == text]
    if len(lean) == len(_LEAN) and sha256(tree, _QUANT) == _KNOWN[_QUANT]:
        return Proposal(Verdict.APPLIED, "the initializers are the minimal ones")
    if lean:
        raise Conflict(f"it is half applied, or was edited since: {lean[0]} is reduced. Reinstall exllamav3")
    version = re.search(r"""__version__\s*=\s*["']((\d+)[^"']*)""", tree.text("exllamav3/version.py") or "")
    if version and int(version[2]) >= 1:
        return Proposal(
            Verdict.NOT_NEEDED, f"exllamav3 {version[1]} requires neither flash-attn nor xformers"
        )
    if unknown := [path for path, known in _KNOWN.items() if sha256(tree, path) != known]:
        raise Conflict(f"missing, or not as in 0.0.43: {', '.join(unknown)}. Use 0.0.43, or 1.0.0 and later")
    return Proposal(
        Verdict.APPLIES,
        "three initializers become minimal",
        {path: tree.with_text(path, text) for path, text in _LEAN.items()},
    )
