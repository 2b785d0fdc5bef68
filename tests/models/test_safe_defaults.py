"""What every launch on Sparks gets, also with an old copy of the stack, and what the plan says of GLM."""

import hashlib
import json
from types import SimpleNamespace

import pytest

from sparkfleet.checks import glm_faults
from sparkfleet.checks.small_launch import small_launch
from sparkfleet.cluster import engine_traits
from sparkfleet.cluster.across_hosts import NO_AUTOTUNE
from sparkfleet.cluster.patched import Patched, PlannedPatch
from sparkfleet.models import glm
from sparkfleet.release.plan import Note, Problem
from sparkfleet.site import engine_flags
from sparkfleet.site.settings import Settings
from sparkfleet.site.stack import Source, find_stack, load_stack
from sparkfleet.synth import synthesize
from tests.last_release.stored import STORED
from tests.models.planning import write_sized
from tests.patches import releases
from tests.patches.support import make_wheel

LOGITS = "VLLM_SPARSE_INDEXER_MAX_LOGITS_MB"
NO_SHARD_Q = '{"sparse_mla_shard_q":false}'
TRAITS = (engine_traits.AUTOTUNE_FLAG, engine_traits.SHARD_Q, engine_traits.GLM_MEDIA_NEED_RUST)
TODAY = find_stack("gb10")
OLD_COPY = load_stack(STORED / "lab/inventories/stacks/gb10.toml")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        "glm": synthesize(tmp_path_factory.mktemp("glm"), experts=8),
        "plain": write_sized(tmp_path_factory.mktemp("plain"), 0.001),
    }


def with_vllm(**source):
    return TODAY.model_copy(update={"sources": TODAY.sources | {"vllm": Source(**source)}})


def said(planned, kind):
    return [item for item in glm_faults.foreseen(planned.run, planned.cluster) if isinstance(item, kind)]


@pytest.mark.parametrize(("model", "stack"), [("glm", TODAY), ("glm", OLD_COPY), ("plain", TODAY)])
def test_a_ring_gets_all_of_them_and_so_does_its_check(plan, models, model, stack):
    planned = plan(models[model], stack=stack, ring=True)
    assert planned.launch["env"][LOGITS] == "64"
    for arguments in (planned.launch["args"], small_launch(planned.model, planned.launch["args"]).args):
        assert NO_AUTOTUNE in arguments
        assert engine_flags.last_value(arguments, "--attention-config") == NO_SHARD_Q


def test_a_switch_keeps_shard_q_and_a_lone_host_its_autotuning(plan, models):
    assert plan(models["plain"]).flag("--attention-config") is None
    assert NO_AUTOTUNE not in plan(models["plain"], hosts=1).launch["args"]


def test_a_cpu_gets_none(plan, models):
    launch = plan(models["plain"], stack=find_stack("sandbox"), ring=True).launch
    assert LOGITS not in launch["env"]
    assert not {NO_AUTOTUNE, NO_SHARD_Q} & set(launch["args"])


def test_the_stack_and_the_inventory_can_set_the_limit_on_logits(plan, models):
    stack = TODAY.model_copy(update={"engine": TODAY.engine.model_copy(update={"env": {LOGITS: "128"}})})
    assert plan(models["glm"], stack=stack).launch["env"][LOGITS] == "128"
    assert plan(models["glm"], stack=stack, engine_env={LOGITS: "32"}).launch["env"][LOGITS] == "32"


@pytest.mark.parametrize(
    "own",
    [
        ["--enable_flashinfer_autotune", "-ac.sparse_mla_shard_q=true"],
        ["--kernel-config", '{"enable_flashinfer_autotune": false}', "-ac", '{"sparse_mla_shard_q": true}'],
        [NO_AUTOTUNE, "--attention-config", "{not json"],
    ],
)
def test_what_the_lab_sets_stays_as_it_is(plan, models, own):
    assert plan(models["plain"], ring=True, engine_args=own).launch["args"][-len(own) :] == own


def test_a_labs_attention_config_is_kept_beside_ours(plan, models):
    planned = plan(models["plain"], ring=True, engine_args=["-ac", '{"backend": "FLASHINFER"}'])
    assert json.loads(planned.flag("--attention-config")) == {
        "backend": "FLASHINFER",
        **json.loads(NO_SHARD_Q),
    }


@pytest.mark.parametrize(("version", "expected"), [("0.15.0", []), ("0.33.0", [NO_AUTOTUNE])])
def test_an_older_release_gets_only_what_it_has(plan, models, version, expected):
    arguments = plan(models["plain"], stack=with_vllm(version=version), ring=True).launch["args"]
    assert [word for word in arguments if word in (NO_AUTOTUNE, NO_SHARD_Q)] == expected


@pytest.mark.parametrize(
    ("trait", "expected"), [(engine_traits.AUTOTUNE_FLAG, NO_AUTOTUNE), (engine_traits.SHARD_Q, NO_SHARD_Q)]
)
def test_a_fork_gets_what_its_source_has(plan, models, tmp_path, monkeypatch, trait, expected):
    monkeypatch.setattr("sparkfleet.packages.archives.cache_dir", lambda name: tmp_path)
    wheel = make_wheel(tmp_path / "vllm-9.0-py3-none-any.whl", {trait.file: trait.text})
    stack = with_vllm(archive=str(wheel), sha256=hashlib.sha256(wheel.read_bytes()).hexdigest())
    arguments = plan(models["plain"], stack=stack, ring=True).launch["args"]
    assert [word for word in arguments if word in (NO_AUTOTUNE, NO_SHARD_Q)] == [expected]


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.21.0", "0.33.0", "0.34.0", "0.35.0"])
def test_what_is_assumed_of_a_release_is_in_its_source(version):
    cluster = SimpleNamespace(stack=with_vllm(version=version), settings=Settings())
    tree = releases.tree(f"vllm-{version}")
    for trait in TRAITS:
        in_source = bool(tree.read(trait.file)) and trait.text in tree.text(trait.file)
        assert engine_traits.has(cluster, trait) == in_source, trait


@pytest.mark.parametrize(
    ("own", "remedy"),
    [
        ("--no-language-model-only", "Take --no-language-model-only out of sparkfleet_engine_args"),
        ("--no_language_model_only --limit-mm-per-prompt.image 0", "Take --no-language-model-only out"),
        ("--enable-mm-embeds", "Take --enable-mm-embeds out"),
    ],
)
def test_glm_with_images_is_refused_in_the_plan(plan, models, own, remedy):
    (problem,) = said(plan(models["glm"], engine_args=own), Problem)
    assert "text only" in problem.message and remedy in problem.message


def test_a_recipes_stack_that_never_turns_images_off_is_told_to(plan, models):
    engine = TODAY.engine.model_copy(update={"args": ("--reasoning-parser", "glm45")})
    (problem,) = said(plan(models["glm"], stack=TODAY.model_copy(update={"engine": engine})), Problem)
    assert "Add --language-model-only" in problem.message


@pytest.mark.parametrize(
    ("model", "stack", "own"),
    [
        ("glm", TODAY, ""),
        ("glm", OLD_COPY, ""),
        (
            "glm",
            TODAY,
            "--no-language-model-only --limit-mm-per-prompt.image 0 --limit-mm-per-prompt.video=0",
        ),
        ("glm", with_vllm(version="0.34.0"), "--no-language-model-only"),
        ("plain", TODAY, "--no-language-model-only"),
    ],
)
def test_what_can_start_is_not_refused(plan, models, model, stack, own):
    assert said(plan(models[model], stack=stack, engine_args=own), Problem) == []


def test_a_lab_that_patches_the_processor_may_ask_for_images(plan, models):
    planned = plan(models["glm"], engine_args="--no-language-model-only")
    patch = PlannedPatch(
        "images.diff", "vllm", "applies", "", "", "", (engine_traits.GLM_MEDIA_NEED_RUST.file,)
    )
    planned.run.items.append(Patched(planned.cluster, (patch,), {}))
    assert said(planned, Problem) == []


def test_the_plan_names_the_patches_that_an_old_copy_lacks(plan, models):
    (note,) = said(plan(models["glm"], stack=OLD_COPY), Note)
    assert all(name in note.text for name in glm.PATCHES)
    assert said(plan(models["glm"]), Note) == said(plan(models["plain"], stack=OLD_COPY), Note) == []
