"""vllm-b12x-c128a-import, on real releases and on the shapes that decide its verdict."""

import subprocess
import sys

import pytest

from sparkfleet.patches.kinds.catalog import Bundled
from sparkfleet.patches.planning import soundness
from sparkfleet.patches.planning.planner import plan_series
from tests.patches import releases
from tests.patches.support import RAISE, make_tree, patches, refused, verdicts

PATCH, SWITCH = "vllm-b12x-c128a-import", "VLLM_PATCH_B12X_C128A_ALIGNMENT"
FILE = "vllm/models/deepseek_v4/sparse_mla.py"
HELPER = "vllm/v1/attention/backends/mla/compressor_utils.py"
NAME = "_C128A_TOPK_ALIGNMENT"
FROM = "from vllm.v1.attention.backends.mla.compressor_utils import"
READ = f"\ndef width():\n    return {NAME}\n"
GOOD = f"a = b = 1\n{NAME} = 128\n"


@pytest.mark.parametrize(
    ("source", "helper", "verdict"),
    [
        (f"{FROM} a\n# {NAME}\n", GOOD, "not-needed"),
        (f"{FROM} a\n{NAME}: int = 64{READ}", GOOD, "not-needed"),
        (
            f"{FROM} a\ntry:\n    from c import {NAME}\nexcept ImportError:\n    pass{READ}",
            GOOD,
            "not-needed",
        ),
        (f"try:\n    {FROM} {NAME}\nexcept ImportError:\n    pass{READ}", GOOD, "applied"),
        (f"{FROM} a{READ}", None, "conflict"),
        (f"{FROM} a{READ}", f"{NAME}: int\n", "conflict"),
        (f"{FROM} a{READ}", f"{GOOD}{NAME} = 64\n", "conflict"),
        (f"{FROM} a{READ}", f"{GOOD}{NAME} *= 2\n", "conflict"),
        (f"{FROM} a{READ}", f"def f():\n    {NAME} = 128\n", "conflict"),
        (f"{FROM} a\n{FROM} b{READ}", GOOD, "conflict"),
        (READ, GOOD, "conflict"),
    ],
)
def test_shapes_that_stay_as_they_are(tmp_path, source, helper, verdict):
    root = make_tree(tmp_path, {FILE: source} | ({HELPER: helper} if helper else {}))
    assert verdicts("check", root, PATCH) == [verdict]


@pytest.mark.parametrize(
    "head",
    [
        f"{FROM} a  # é\n{NAME}: int",
        f"\ufeff{FROM} (\r\n    a,\r\n    b as c,  # why\r\n)\r\n",
        f"{FROM} (a,\n    b)\ndef other():\n    {NAME} = 1",
        f"{FROM} \\\n    a",
    ],
)
def test_the_name_is_added_however_the_import_is_written(tmp_path, head):
    root = make_tree(tmp_path, {FILE: f"{head}{READ}print(width())\n", HELPER: f"{NAME} = 64\n{GOOD}"})
    assert verdicts("apply", root, PATCH) == ["applies"]
    assert subprocess.check_output([sys.executable, "-m", FILE[:-3].replace("/", ".")], cwd=root) == b"128\n"


def test_the_variable_turns_it_on(root, save, monkeypatch):
    make_tree(root, {FILE: f"{FROM} a{READ}", HELPER: GOOD})
    other = save("fix.diff", RAISE)
    for value, names in {"": [], "Off": [], " TRUE ": [PATCH]}.items():
        monkeypatch.setenv(SWITCH, value)
        assert [entry["name"] for entry in patches("check", root, other)[1:]] == names
    assert verdicts("check", root, PATCH) == ["applies"]
    monkeypatch.setenv(SWITCH, "maybe")
    assert f"{SWITCH} is 'maybe'" in refused("patch", "check", root, other)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.21.0", "0.24.0", "0.25.1", "0.35.0"])
def test_no_release_has_the_fault(version):
    [outcome] = plan_series(releases.tree(f"vllm-{version}"), [Bundled(PATCH)], "aarch64").outcomes
    assert outcome.verdict == ("not-applicable" if version == "0.21.0" else "not-needed")


@pytest.mark.slow
def test_the_fault_derived_from_a_real_release_is_repaired(tmp_path):
    tree, line = releases.tree("vllm-0.35.0"), f"{NAME} = 128\n"
    make_tree(tmp_path, {FILE: tree.text(FILE).replace(line, ""), HELPER: tree.text(HELPER) + line})
    assert verdicts("apply", tmp_path, PATCH) == ["applies"]
    assert soundness.faults(FILE, tree.with_text(FILE, (tmp_path / FILE).read_text())) == {}
