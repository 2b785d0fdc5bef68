"""Lets a script import the package to find it, though the controller lacks what the package imports."""

import os
import symtable
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import NoReturn

from .view import LACKS, View


class _Unfinished(ImportError):
    """A name was asked of a module that did not run to its end."""


class _Name:
    """Stands for what such a module would have defined. A script may import it, to see that it is there."""

    def __init__(self, refuse: Callable[[], NoReturn]) -> None:
        self._refuse = refuse

    def _use(self, *args: object, **keywords: object) -> NoReturn:
        self._refuse()

    __getattr__ = __call__ = __bool__ = __eq__ = __repr__ = __iter__ = __getitem__ = __len__ = _use


class _Finder:
    def __init__(self, view: View) -> None:
        self.view = view
        self.depth = 0  # How many of the package's modules are being imported.

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        if spec.loader.path.startswith(f"{self.view.root}/"):
            spec.loader = _Loader(name, spec.loader.path, self)
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, finder: _Finder) -> None:
        super().__init__(name, path)
        self._finder = finder

    def exec_module(self, module: ModuleType) -> None:
        """A module that stops for want of a library keeps its file, and what it has defined until then."""
        self._finder.depth += 1
        try:
            # vLLM logs to stdout that it finds no GPU, where a script reads the path that it has asked for.
            with redirect_stdout(sys.stderr):
                super().exec_module(module)
        except Exception as error:
            if not self._is_our_lack(error):
                raise
            cause = str(error)
            vars(module)["__getattr__"] = lambda name: self._missing(name, cause)
        finally:
            self._finder.depth -= 1

    def _is_our_lack(self, error: Exception) -> bool:
        """A script may import a file to try its own edit, and must then see what it broke."""
        view = self._finder.view
        if isinstance(error, _Unfinished):
            return True
        library = error.name if isinstance(error, ModuleNotFoundError) else None
        if library and not os.path.exists(os.path.join(view.root, library.partition(".")[0])):
            return True
        # Another version of a library, or an extension for another machine, fails in any way.
        return not _went_through_an_edit(error, view)

    def _missing(self, name: str, cause: str) -> _Name:
        """The module's text tells whether it has the name."""
        beside = os.path.join(os.path.dirname(self.path), name)
        is_submodule = self.is_package(self.name) and any(map(os.path.exists, (beside, f"{beside}.py")))
        if is_submodule or (name.startswith("__") and name != "__version__"):
            raise AttributeError(name)
        if self._finder.depth:
            raise _Unfinished(cause)

        def refuse() -> NoReturn:
            self._finder.view.note(LACKS, f"{self.name}.{name}", cause)
            raise _Unfinished(cause)

        source = self.get_source(self.name) or ""
        symbols = symtable.symtable(source, self.path, "exec").get_symbols()
        defined = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
        if name in defined:
            return _Name(refuse)
        if "__getattr__" in defined or "import *" in source:
            refuse()
        raise AttributeError(f"module {self.name!r} has no attribute {name!r}")


def _went_through_an_edit(error: Exception, view: View) -> bool:
    if isinstance(error, SyntaxError):
        return True
    # The folder of stand-ins is made after the copy, and before the script starts.
    start = os.stat(view.programs).st_ctime_ns
    frame = error.__traceback__
    while frame:
        file = frame.tb_frame.f_code.co_filename
        if file.startswith(f"{view.root}/") and os.path.exists(file) and os.stat(file).st_ctime_ns > start:
            return True
        frame = frame.tb_next
    return False


def tolerate(view: View) -> None:
    place = sys.meta_path.index(PathFinder)
    sys.meta_path.insert(place, _Finder(view))
