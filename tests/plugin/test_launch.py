"""Every flag and variable of a launch on Sparks, against the code that has to read it."""

import json
import zipfile
from unittest.mock import patch

import pytest

from sparkfleet.checks.small_launch import small_launch
from sparkfleet.cluster import speedups
from sparkfleet.models import assumed
from sparkfleet.packages import index
from sparkfleet.site.lock import load_lock
from sparkfleet.site.stack import load_stack
from sparkfleet.synth import synthesize
from sparkfleet_runtime.node.checks import workload
from sparkfleet_runtime.node.checks.probes import NCCL_LOG
from sparkfleet_runtime.node.fabric import addresses, connectx
from sparkfleet_runtime.node.serving.launch import command, environment
from sparkfleet_runtime.plugin.launch import PREFILL_CHUNK, drafting_arguments
from tests.gpu import launches
from tests.plugin import official
from tests.plugin.drafters import write_dflash2
from tests.plugin.launches import ADDRESSES, LAYOUT, gb10_launch

pytestmark = pytest.mark.slow

OVERRIDES = (
    "--gpu_memory_utilization=0.6 --max-model-len 32K --kv-cache-memory-bytes 0 --reasoning-parser glm47 "
    "--no-language-model-only --no-enable-auto-tool-choice"
)
REFUSED = {
    "--enable-expert-parallel": "Leave out --enable-expert-parallel",
    "--tensor-parallel-size=8": "Use a tensor-parallel size of 1, 2 or 4",
    "--pipeline-parallel-size=2": "Stage 0 of the pipeline would hold no layer of full attention",
    "--load-format=auto": "their own loader",
    '--quantization-config={"linear":"fp8_per_channel"}': "set sparkfleet_dense_bits to 8",
}
# A lab's flags on a ring, and then the autotuning, ShardQ and ShardQ's threshold that vLLM ends up with.
RINGS = {
    "": [False, False, 1024],
    "-ac.sparse_mla_shard_q_min_tokens 7": [False, False, 7],
    "--attention_config.sparse_mla_shard_q_min_tokens=7": [False, False, 7],
    """--attention-config '{"sparse_mla_shard_q_min_tokens": 7}'""": [False, False, 7],
    "--kernel-config.enable_flashinfer_autotune true -ac.sparse_mla_shard_q true": [True, True, 1024],
}
MEDIA = {
    "--no-language-model-only": "requires the Rust frontend",
    "--enable-mm-embeds": "requires the Rust frontend",
    '--no-language-model-only --limit-mm-per-prompt={"image":0,"video":0}': "text only",
}
FAST = (speedups.DRAFTING, speedups.EIGHT_BITS)
SNIPPET = """
import os
os.environ.update(given["variables"])
import vllm.envs
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from sparkfleet_runtime.errors import InputError
from tests.plugin.frontend import complete
from tests.plugin.inside import configure, flags, parse, summary

def refusal(arguments):
    try:
        configure(arguments)
    except (InputError, ValueError) as error:
        return str(error)

def across_hosts(arguments):
    config = configure(arguments)
    attention = config.attention_config
    tuning = config.kernel_config.enable_flashinfer_autotune
    return [tuning, attention.sparse_mla_shard_q, attention.sparse_mla_shard_q_min_tokens]

def takes_media(arguments):
    model = configure(arguments).model_config
    if not model.supports_multimodal_inputs:
        return "text only"
    try:
        MULTIMODAL_REGISTRY.create_processor(model)
    except ValueError as error:
        return str(error)

head = parse(given["ranks"][0])
result = {
    "flags": flags(),
    "ranks": [vars(parse(arguments)) for arguments in given["ranks"]],
    "parsers": [
        ReasoningParserManager.get_reasoning_parser(head.reasoning_parser).__name__,
        ToolParserManager.get_tool_parser(head.tool_call_parser).__name__,
    ],
    "overridden": vars(parse(given["overridden"])),
    "variables": {name: getattr(vllm.envs, name, None) for name in given["variables"] if "VLLM" in name},
    "configs": {name: summary(configure(arguments)) for name, arguments in given["configs"].items()},
    "completion": complete(given["configs"]["check"], given["request"]),
    "refusals": {flag: refusal([*given["plain"], flag]) for flag in given["refused"]},
    "without_mtp": refusal(given["without_mtp"]),
    "across_hosts": {name: across_hosts(arguments) for name, arguments in given["rings"].items()},
    "media": {flags: takes_media([*given["plain"], *flags.split()]) for flags in given["media"]},
    "drafter_in_a_pipeline": refusal([*given["plain"], *given["drafter"], "--pipeline-parallel-size=2"]),
}
"""


@pytest.fixture(scope="module")
def variables():
    """Those of a ring with the operator's NCCL, which include all that a switch gets."""
    interface = {"name": "eth0", "addresses": [f"{ADDRESSES['spark-1']}/24"]}
    ports = [
        interface | {"socket": f"p{n}", "rdma": f"mlx5_{n}", "carrier": True, "roce": True} for n in (0, 1)
    ]
    with (
        patch.object(addresses, "interfaces", return_value=[interface]),
        patch.object(connectx, "ports", return_value=ports),
    ):
        ring = environment(LAYOUT, gb10_launch(ring=True, nccl_library="/opt/libnccl.so.2"), 0)
        assert ring.keys() > environment(LAYOUT, gb10_launch(), 0).keys()
    return ring | NCCL_LOG


def default_launch():
    launch = gb10_launch()
    return launch | {"args": speedups.arguments(launch["args"], FAST)}


def artifact(folder, **options):
    model = synthesize(folder, experts=8, **options)
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 1 << 20  # the real model's
    # Published configs declare the MTP layer, whether or not the artifact holds it.
    config["text_config"]["num_nextn_predict_layers"] = 1
    (model / "config.json").write_text(json.dumps(config))
    return model


@pytest.fixture(scope="module")
def given(tmp_path_factory, variables):
    model = artifact(tmp_path_factory.mktemp("model"), mtp="bf16")
    drafter = tmp_path_factory.mktemp("drafters") / "dflash2"
    write_dflash2(drafter, 256, 320, positions=4096)
    launch = default_launch()
    bare = tmp_path_factory.mktemp("small")
    small = small_launch(assumed("cuda"), gb10_launch()["args"], FAST)
    (bare / "config.json").write_text(json.dumps(small.subject["model"]))
    ranks = [command(LAYOUT, launch, rank, model)[2:] for rank in range(4)]
    check = command(LAYOUT, launch | {"args": small.args}, 0, bare)[2:]
    return {
        "ranks": ranks,
        "plain": command(LAYOUT, gb10_launch(), 0, model)[2:],
        "overridden": command(LAYOUT, gb10_launch(engine_args=OVERRIDES), 0, model)[2:],
        "configs": {"head": ranks[0], "last": ranks[3], "check": check},
        "request": workload.request(launch["served_name"], small.subject["workload"]["batches"][-1]),
        "without_mtp": command(LAYOUT, launch, 0, artifact(tmp_path_factory.mktemp("no-mtp")))[2:],
        "drafter": drafting_arguments(str(drafter)),
        "refused": list(REFUSED),
        "rings": {
            flags: command(LAYOUT, gb10_launch(ring=True, engine_args=flags), 0, model)[2:] for flags in RINGS
        },
        "media": list(MEDIA),
        # Without the two that would send this machine's vLLM elsewhere.
        "variables": {
            name: value
            for name, value in variables.items()
            if name.startswith(("VLLM_", "SPARKFLEET_")) and name not in ("VLLM_CACHE_ROOT", "VLLM_HOST_IP")
        },
    }


@pytest.fixture(scope="module")
def found(given):
    return official.run(SNIPPET, given)


def test_every_flag_is_spelt_in_full(given, found):
    """The parser would also take an abbreviation, until a release adds a flag that starts alike."""
    words = [word for arguments in given["configs"].values() for word in arguments]
    assert {word.partition("=")[0] for word in words if word.startswith("--")} - set(found["flags"]) == set()


def test_the_ranks_make_one_engine_with_one_server(found):
    roles = [(rank["node_rank"], rank["headless"]) for rank in found["ranks"]]
    assert roles == [(0, False), (1, True), (2, True), (3, True)]
    for name in ("head", "last"):
        assert found["configs"][name]["parallel"] == [4, 4, ADDRESSES["spark-1"], 29501, "mp", 3600, 3600]
        assert found["configs"][name]["method"] == ["sparkfleet_exl3_int8", "sparkfleet"]


def test_the_defaults_arrive_as_meant(found):
    assert found["configs"]["head"]["limits"] == [0.75, 16 << 30, "fp8", 262144, 8, PREFILL_CHUNK]
    assert all(name.startswith("Glm47") for name in found["parsers"])


@pytest.mark.parametrize("name", ["head", "last", "check"])
def test_a_lone_request_gets_two_drafts_and_a_batch_one(found, name):
    assert found["configs"][name]["drafting"] == ["mtp", 2, [[1, 1, 2], [2, 1024, 1]]]


def test_the_gpu_tests_and_benchmarks_start_what_a_deploy_does():
    assert launches.arguments() == default_launch()["args"]
    assert launches.arguments(eight_bits=False, drafting=False) == gb10_launch()["args"]


def test_the_operators_arguments_win(found):
    wanted = {
        "gpu_memory_utilization": 0.6,
        "max_model_len": 32768,
        "kv_cache_memory_bytes": 0,
        "reasoning_parser": "glm47",
        "language_model_only": False,
        "enable_auto_tool_choice": False,
    }
    assert {name: found["overridden"][name] for name in wanted} == wanted
    assert gb10_launch(engine_env={"MAX_JOBS": "2"})["env"]["MAX_JOBS"] == "2"


@pytest.mark.parametrize("flags", RINGS)
def test_a_ring_neither_tunes_nor_shards_queries_unless_the_lab_says_so(found, flags):
    assert found["across_hosts"][flags] == RINGS[flags]


@pytest.mark.parametrize("flags", MEDIA)
def test_vllm_cannot_start_with_the_media_that_the_plan_refuses(found, flags):
    assert MEDIA[flags] in found["media"][flags]


def test_the_engine_check_has_the_real_models_shapes_and_cache_type(found):
    check = found["configs"]["check"]
    assert check["method"] == ["sparkfleet_exl3_int8", "sparkfleet_dummy"]
    assert check["limits"] == [0.05, 512 << 20, "fp8", 4096, 8, PREFILL_CHUNK]
    real = {"hidden_size": 4096, "num_attention_heads": 64, "kv_lora_rank": 512, "linear_head_dim": 128}
    real |= {"index_topk": 2048, "index_kpool": 4, "n_routed_experts": 288, "moe_intermediate_size": 2048}
    assert {name: check["text"][name] for name in real} == real
    assert len(set(check["text"]["layer_types"])) == len(set(check["text"]["mlp_layer_types"])) == 2


def test_the_server_takes_the_engine_checks_request_without_a_tokenizer(found):
    status, reply = found["completion"]
    assert status == 200, reply
    assert reply["usage"]["prompt_tokens"] > 3000
    logprobs = [choice["logprobs"]["token_logprobs"] for choice in reply["choices"]]
    assert logprobs == [[-1] * workload.TOKENS] * 3


@pytest.mark.parametrize("flag", REFUSED)
def test_what_the_experts_cannot_do_is_refused_before_any_worker_starts(found, flag):
    assert REFUSED[flag] in found["refusals"][flag]


def test_drafting_without_an_mtp_layer_is_refused_before_any_worker_starts(found):
    assert "has no MTP layer" in found["without_mtp"]


def test_a_drafter_of_its_own_is_refused_in_a_pipeline(found):
    assert "no stage of a pipeline passes on" in found["drafter_in_a_pipeline"]


def test_vllm_declares_its_variables_and_reads_their_values(given, found, variables):
    declared = (official.sources() / "envs.py").read_text()
    assert [name for name in variables if name.startswith("VLLM_") and f'"{name}":' not in declared] == []
    read = {name: str(int(v) if isinstance(v, bool) else v) for name, v in found["variables"].items()}
    assert read and read.items() <= given["variables"].items()


def test_the_locked_nccl_knows_its_variables(variables):
    library = locked("nvidia-nccl-cu13", "libnccl.so.2")
    names = [name for name in variables if name.startswith("NCCL_")]
    assert "NCCL_IB_SUBNET_AWARE_ROUTING" in names
    assert [name for name in names if name.encode() + b"\0" not in library] == []


def test_every_other_variable_has_a_reader(variables):
    packages, runtime = official.sources().parent, official.PROJECT / "runtime/sparkfleet_runtime"
    readers = [
        *runtime.glob("plugin/*.py"),
        packages / "huggingface_hub/constants.py",
        packages / "torch/_inductor/runtime/cache_dir_utils.py",
        packages / "torch/lib/libtorch_cpu.so",
    ]
    left = {name for name in variables if not name.startswith(("VLLM_", "NCCL_"))}
    left -= {"HOME", "USER", "LANG", "PATH", "LD_PRELOAD", "PYTHONUNBUFFERED"}
    for code in (
        locked("flashinfer-python", "flashinfer/jit/cpp_ext.py"),
        *(p.read_bytes() for p in readers),
    ):
        left = {name for name in left if name.encode() not in code}
    # CuTe puts this name together.
    assert b'{dsl_name}_CACHE_DIR"' in locked("nvidia-cutlass-dsl-libs-core", "base_dsl/cache_helpers.py")
    assert left == {"CUTE_DSL_CACHE_DIR"}


def locked(package, ending):
    """A file from the very wheel that Sparks install."""
    stack = load_stack(official.STACKS / "gb10.toml")
    with zipfile.ZipFile(index.wheel(load_lock(stack)[package], index.Platform.of(stack))) as wheel:
        return wheel.read(next(name for name in wheel.namelist() if name.endswith(ending)))
