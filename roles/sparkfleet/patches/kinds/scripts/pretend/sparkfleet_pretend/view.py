"""Where a container's paths lead while a script runs."""

import glob
import json
import os
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

VARIABLE = "SPARKFLEET_PATCH_VIEW"

# The kinds of notes that a script's processes leave.
USED = "used"  # It went to the package by this container path.
WROTE = "wrote"  # Its Python was refused a write, where no supervisor would see that.
DOWNLOADS = "downloads"
INSTALLS = "installs"
MISFIT = "misfit"  # A diff failed, and left this file with this hash.
ABSENT = "absent"  # It asked site-packages for a name that the tree lacks.
LACKS = "lacks"  # It used a module of the package that cannot be imported here.

SITE = re.compile(r"(?:/[^/]+)+?/(?:site|dist)-packages(?=/|$)")
TEMPORARY = re.compile(r"/(?:var/)?tmp(?:/[^/]+|/?$)")
# An image keeps the files of its recipe in such folders.
RECIPE_FOLDERS = ("/opt/", "/tmp/", "/workspace/", "/app/", "/patches/", "/mods/")
# Recipes clear these after patching a kernel. They are the container's, and never the controller's.
_COMPILE_CACHE = re.compile(r"/root/\.(triton|cache/(vllm|flashinfer|torch_extensions))(/|$)")
# An absolute path in a script's text. What follows a variable, a pattern or a closing quote is none.
# It may be joined to an option, as in `patch -d/opt`.
PATH = re.compile(
    r"""(?:(?<=:-)|(?<=\s-[dCit])|(?<=\b[fr]["'])|(?<![\w./})*?~\]$-])(?<![\w})]["']))"""
    r"(?:/(?:\$?\{[\w.\[\]]+\}|[\w.*?+@$\[\]-])+)+"
)


@dataclass(frozen=True)
class View:
    machine: str
    top: str  # The folder that stands for the container's /.
    root: str  # The copy of the tree, which lies under `top`.
    mounts: dict[str, str]  # Container paths, each with the subfolder of the tree that it shows.
    any_site: bool  # Whether every other site-packages shows the tree too.
    kept: list[str]  # Paths in /tmp that mean what they say.
    programs: str  # The folder of the stand-ins for pip, sudo and the like.
    writable: list[str]
    notes: str
    patch_log: str  # What each run of `patch` or `git apply` did.
    supervised: bool

    @classmethod
    def inherited(cls) -> "View":
        return cls(**json.loads(os.environ[VARIABLE]))

    def note(self, kind: str, *words: str) -> None:
        with open(self.notes, "a", encoding="utf-8") as stream:
            stream.write(json.dumps([kind, *words]) + "\n")

    def mount_of(self, path: str) -> str:
        for mount in self.mounts:
            if path == mount or path.startswith(f"{mount}/"):
                return mount
        return ""

    def is_temporary(self, path: str) -> bool:
        if _COMPILE_CACHE.match(path):
            return True
        found = TEMPORARY.match(path)
        return found is not None and found[0] not in self.kept and path not in self.kept

    def moved(self, text: str) -> str:
        """The text with `top` before each container path, so that taking `top` out gives the text back."""
        return PATH.sub(lambda found: self._move(found[0]), text)

    def _move(self, path: str) -> str:
        if path.startswith(os.path.dirname(self.top)):
            return path
        if self.is_temporary(path) or self._leads_to_the_tree(path) or os.path.isfile(self.top + path):
            return self.top + path
        if f"{path}/".startswith(RECIPE_FOLDERS) and self._holds_recipe_files(path):
            return self.top + path
        return path

    def _holds_recipe_files(self, path: str) -> bool:
        """Whether it is a folder that was made for the files beside the script, or a pattern for them."""
        if path in ("/opt", "/tmp", "/mods") or path in self.kept:
            return False
        return bool(glob.glob(glob.escape(self.top) + path))

    def _leads_to_the_tree(self, path: str) -> bool:
        """Whether it lies in a mount, or on the way to one. A variable may stand for any name."""
        parts = re.sub(r"\$?\{[^}]*\}|\$\w+", "*", path).split("/")[1:]
        if (len(parts) < 2 and path not in self.mounts) or "*" in parts[0]:
            return False
        for mount in [*self.mounts, self.root.removeprefix(self.top)]:
            if all(map(fnmatchcase, mount.split("/")[1:], parts)):
                return True
        return False
