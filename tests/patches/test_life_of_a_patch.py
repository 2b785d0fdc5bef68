"""One patch on real vLLM wheels, from its first line until upstream has it."""

import re
import shutil

import pytest

from sparkfleet.models import glm
from sparkfleet.site.project import template_dir
from sparkfleet.site.stack import load_stack
from tests.forked_pip import fork_pip
from tests.patches import releases
from tests.patches.labs import Lab, edit

# Upstream made this very change in 0.35.0, and reworded the line above it in 0.34.0.
FILE = "vllm/models/muse_spark/nvidia/mega_moe.py"
OLD = '"Install it with tools/install_deepgemm.sh or rebuild the vLLM wheel."'
NEW = '"Reinstall or rebuild the vLLM wheel."'
REWORDED = "post-expert normalization and TRT-LLM weight layouts"
PATCH = "patches/vllm-name-no-script.diff"


@pytest.mark.slow
def test_a_patch_is_written_refreshed_and_found_merged(tmp_path, monkeypatch):
    fork_pip(monkeypatch)
    lab = Lab(tmp_path / "lab")
    for name in ("gb10.toml", "gb10.lock"):
        shutil.copy(template_dir() / "inventories/stacks" / name, lab.stacks)
    monkeypatch.chdir(lab.folder)
    bundled = lab.listed()
    lab.run("bump", "vllm==0.33.0", "--write")

    lab.run("patch", "edit", "vllm")
    assert lab.subjects() == ["vllm 0.33.0", "vllm-b12x-swigluoai", *glm.PATCHES]
    edit(lab.tree / FILE, OLD, NEW)
    lab.git("commit", "--all", "--message", "Name no script\n\nA wheel has no tools/ folder.")
    lab.run("patch", "save")
    assert lab.listed() == [*bundled, PATCH]
    assert NEW in lab.deployed()[FILE]

    said = lab.run("bump", "vllm==0.34.0", "--write", status=1)
    assert REWORDED in said and "`sparkfleet patch edit vllm==0.34.0`" in said
    lab.run("patch", "edit", "vllm==0.34.0", status=1)
    conflict = re.compile(r"(?s)<<<<<<< HEAD\n(.*?)\|\|\|\|\|\|\| .*?>>>>>>> [^\n]*\n")
    text = (lab.tree / FILE).read_text()
    upstreams = conflict.search(text)[1]
    (lab.tree / FILE).write_text(conflict.sub(upstreams.replace(OLD, NEW), text))
    lab.run("patch", "save")
    assert load_stack(lab.stack).sources["vllm"].version == "0.34.0"
    assert lab.listed() == [*bundled, PATCH]
    refreshed = lab.deployed()[FILE]
    assert NEW in refreshed and REWORDED in refreshed
    assert "A wheel has no tools/ folder." in (lab.stacks / PATCH).read_text()

    said = lab.run("bump", "vllm==0.35.0", "--drop-merged", "--write")
    assert f"{PATCH}: this version already has its result, so it is dropped" in said
    assert lab.listed() == bundled
    assert FILE not in lab.deployed() and NEW in releases.tree("vllm-0.35.0").text(FILE)
    lab.run("stack", "check", "gb10")
