"""The installed vLLM with the bundled patches for GLM-5.3-Flash, as a tree of links beside it."""

import os
import shutil
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from sparkfleet.models import glm
from sparkfleet.patches.tree.views import open_tree


def installed():
    return Path(find_spec("vllm").origin).parents[1]


def write(folder):
    """With `folder` first on Python's path, vLLM is patched. The installed one must not be."""
    shutil.copytree(installed() / "vllm", folder / "vllm", copy_function=os.symlink)
    for name in glm.PATCHES:
        patch = import_module(f"sparkfleet.patches.kinds.bundled.{name.replace('-', '_')}")
        proposal = patch.plan(open_tree(installed()), "aarch64")
        assert proposal.verdict == "applies", proposal.reason
        for path, file in proposal.files.items():
            (folder / path).unlink()
            (folder / path).write_bytes(file.content)
    return folder
