"""Switching the fusions on when transformers' model code is imported. A .pth file calls `install`."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from . import switch

VARIABLE = "SPARKFLEET_FUSIONS"
_WATCHED = {switch.model_code(architecture): architecture for architecture in switch.ARCHITECTURES}


def install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def uninstall() -> None:
    if _Finder in sys.meta_path:
        sys.meta_path.remove(_Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in _WATCHED or os.environ.get(VARIABLE, "").strip().lower() in (
            "0",
            "off",
            "no",
            "false",
        ):
            return None
        spec = PathFinder.find_spec(name, path)
        if not spec or not isinstance(spec.loader, SourceFileLoader):
            return None
        return importlib.util.spec_from_file_location(name, loader=_Loader(name, spec.loader.path))


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        outcomes = switch.turn_on(_WATCHED[self.name])
        if off := [fusion for fusion in outcomes if outcomes[fusion].startswith("unavailable")]:
            # Not a warning, which a script may have turned into an error.
            print(f"sparkfleet fusions: {', '.join(off)} {outcomes[off[0]]}.", file=sys.stderr)
