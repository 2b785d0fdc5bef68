"""What becomes of the flags and variables that a lab adds to a launch."""

import json
from dataclasses import replace

import pytest
from pydantic import ValidationError

from sparkfleet.checks import own_flags
from sparkfleet.checks.small_launch import small_launch
from sparkfleet.models import assumed
from sparkfleet.preflight.memory import GIB, shortfalls
from sparkfleet.release.plan import Note, Problem
from sparkfleet.site import engine_flags, recipes
from sparkfleet.site.engine_rules import settle, stack_mistakes
from sparkfleet.site.settings import Settings
from sparkfleet.site.stack import Engine, PatchEntry, Source, load_stack
from tests.plugin.launches import gb10_launch, gb10_run
from tests.plugin.official import STACKS

GB10 = load_stack(STACKS / "gb10.toml")
FORK = GB10.model_copy(update={"sources": {"vllm": Source(git="https://example.org/vllm", commit="a" * 40)}})
SECRET = "s3cr3t-value"
WORDS = ("--max-num-seqs", "4", "--enable-prefix-caching", "--max-model-len", "65536")


def with_engine(stack=GB10, **engine):
    return stack.model_copy(update={"engine": Engine(**engine)})


def mistakes(stack=GB10, **settings):
    return settle(stack, Settings(**settings))[1]


@pytest.mark.parametrize(
    "text",
    [
        "--max-num-seqs 4 \\\n--enable-prefix-caching \\\n--max-model-len 65536\n",
        "\ufeff--max-num-seqs 4 \\ \r\n\t--enable-prefix-caching\\\r\n\xa0\xa0--max-model-len 65536 \\\r\n",
        "--max-num-seqs 4 \\ --enable-prefix-caching\\ --max-model-len 65536 # it's long",
        "# Don't\n--max-num-seqs 4 \\ # a few\n# --enforce-eager \\\n"
        "--enable-prefix-caching\n--max-model-len 65536",
        "--max-num-seqs 4 `# a few` \\\n  --enable-prefix-caching --max-model-len 65536",
        "vllm serve org/name \\\n  --max-num-seqs 4 --enable-prefix-caching --max-model-len 65536",
        '/opt/bin/vllm serve "$MODEL" --max-num-seqs 4 --enable-prefix-caching --max-model-len 65536',
        "python3 -m vllm.entrypoints.openai.api_server --max-num-seqs 4 --model /m "
        "--enable-prefix-caching --max-model-len 65536",
    ],
)
def test_a_pasted_command_gives_the_same_launch_as_a_clean_one(text):
    assert mistakes(engine_args=text) == []
    assert gb10_launch(engine_args=text) == gb10_launch(engine_args=WORDS)


def test_what_is_quoted_stays_as_it_is():
    text = """-sc '{\r\n  "method": "ngram # \\\\"\r\n}' --response-role a#b --chat-template "x \\\ny" """
    _, config, *rest = Settings(engine_args=text).engine_args
    assert json.loads(config) == {"method": "ngram # \\"}
    assert rest == ["--response-role", "a#b", "--chat-template", "x y"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("--max-num-seqs 4 # few --enforce-eager", "hides the flags after it"),
        ("--a " + "b" * 100_000, "over 100,000 characters"),
        ("--a \x00", "control character"),
    ],
    ids=["folded", "long", "control"],
)
def test_text_that_cannot_be_read_is_refused(text, said):
    with pytest.raises(ValidationError, match=said):
        Settings(engine_args=text)


@pytest.mark.parametrize("stack", [GB10, FORK], ids=["stock", "fork"])
@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("--host 0.0.0.0", "sparkfleet_api_"),
        ("--hos=::", "sparkfleet_api_"),
        ("--host 127.0.0.1 --ho 0.0.0.0", "sparkfleet_api_"),
        ("--h 0.0.0.0", "Write it in full"),
        (f"--api-key {SECRET}", "Use sparkfleet_api_key"),
        (f"--api_k=x{SECRET}", "Use sparkfleet_api_key"),
        (f"--api-key -{SECRET}", "Use sparkfleet_api_key"),
        (f"'--api-key {SECRET}'", "Use sparkfleet_api_key"),
        (f"--api {SECRET}", "Write it in full"),
        (f"--hf-tok {SECRET}", "Use sparkfleet_hub_token"),
        (f"--admin-key {SECRET}", "process list"),
        (f"--model-loader-extra-config.s3_secret_access_key {SECRET}", "process list"),
        (f"""--additional-config '{{"api_key": "{SECRET}"}}'""", "process list"),
        (f"--otlp-traces-endpoint https://me:a/{SECRET}@example.org", "process list"),
        (f"HF_TOKEN={SECRET} vllm serve m --enforce-eager", "move HF_TOKEN to sparkfleet_engine_env"),
        (f"docker run -e K={SECRET} image --enforce-eager", "neither `vllm serve` nor a flag"),
        ("--distributed-executor-backend ray", "can only be mp"),
        ("--distributed_exec=ray", "can only be mp"),
        ("-tp two", "--tensor-parallel-size takes a whole number"),
        ("-n0", "--nnodes takes a whole number"),
        ("-pp=1.5", "--pipeline-parallel-size takes a whole number"),
        ("-dp 2", "--data-parallel-size can only be 1"),
        ("-r0", "sparkfleet_rank"),
        ("--master-addr 10.0.0.1", "finds rank 0's address"),
        ("--config serve.yaml", "Write its keys here"),
        ("--disable-log-st", "watchdog"),
        ("--grpc-port 9000", "would not ask for the API key"),
        ("--port 80", "from 1024 to 65535"),
        ("--port.a 9000", "has no keys"),
        ("--port 29510", "must all differ"),
        ("--max-model-len ${LENGTH:-4096}", "shell variable"),
        ("--served-model-name m > log", "no shell reads"),
        ("'--max-model-len 4096'", "Make two items"),
        ("-reasoning-parser glm45", "--reasoning-parser needs two dashes"),
    ],
)
def test_a_flag_is_refused_alike_in_the_inventory_and_the_stack(stack, text, said):
    in_a_stack = with_engine(stack, args=recipes.split(text))
    for found in (mistakes(stack, engine_args=text), mistakes(in_a_stack), stack_mistakes(in_a_stack)):
        assert said in "\n".join(found)
        assert SECRET not in "\n".join(found)


@pytest.mark.parametrize(
    "name", ["VLLM_API_KEY", "VLLM_HOST_IP", "VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_USE_RUST_FRONTEND"]
)
def test_a_variable_is_refused_alike_in_the_inventory_and_the_stack(name):
    for found in (mistakes(engine_env={name: SECRET}), stack_mistakes(with_engine(env={name: SECRET}))):
        (mistake,) = found
        assert f"take out {name}" in mistake and SECRET not in mistake


def test_a_pasted_page_is_refused_in_one_line():
    (mistake,) = mistakes(engine_args="--what " * 5000)
    assert "over 2,000 words" in mistake


def test_no_flag_of_vllm_is_taken_for_a_secret_but_its_two():
    secret = [name for name in engine_flags.known().counts if engine_flags.secret_values([name, "x"])]
    assert secret == ["--api-key", "--hf-token"]


def test_an_address_that_every_node_has_is_taken():
    assert mistakes(engine_env={"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "NCCL_DEBUG": "INFO"}) == []


def test_every_wrong_flag_is_named_at_once():
    text = "--max-modle-len 9 -dp 2 --enforce-eager true --dtype --uds /s"
    found = mistakes(with_engine(args=["--headless"]), engine_args=text, engine_env={"VLLM_HOST_IP": "x"})
    expected = [
        "gb10.toml: engine.args: take out --headless",
        "Did you mean --max-model-len?",
        "--data-parallel-size can only be 1",
        "--enforce-eager takes no value",
        "--dtype needs a value",
        "take out --uds",
        "take out VLLM_HOST_IP",
    ]
    for part, mistake in zip(expected, found, strict=True):
        assert part in mistake


@pytest.mark.parametrize(
    "change",
    [
        {"sources": FORK.sources},
        {"sources": {"vllm": Source(version="99.0")}},
        {"patches": (PatchEntry(path="own.diff", source="vllm"),)},
        {"requires": ("some-plugin==1.0",)},
    ],
)
def test_flags_that_we_do_not_know_are_left_to_another_vllm(change):
    assert mistakes(GB10.model_copy(update=change), engine_args="--fork-depth 3 --eos-token x") == []


def test_flags_that_agree_with_the_launch_are_taken():
    text = "-tp 4 --nnodes=4 --distributed-executor-backend mp --host localhost --port 9000"
    settings = Settings(engine_args=f"{text} --served-model-name alias m", api_port=9000, served_name="m")
    settled, found = settle(GB10, settings)
    assert (settled.model_dump(), found) == (settings.model_dump(), [])


def test_flags_stand_in_for_settings_that_are_not_given():
    text = "--host 0.0.0.0 --port 8888 --served-model-name glm alias"
    stack = with_engine(args=["--port", "7777", "--master-port", "25000"])
    settled, found = settle(stack, Settings(engine_args=text, api_key=SECRET))
    assert found == []
    assert (settled.api_host, settled.api_port) == ("0.0.0.0", 8888)
    assert (settled.served_name, settled.master_port) == ("glm", 25000)


@pytest.mark.parametrize(
    ("text", "setting"),
    [
        ("--host 0.0.0.0", {"api_host": "127.0.0.1"}),
        ("--port 8888", {"api_port": 8000}),
        ("--served-model-name a", {"served_name": "b"}),
    ],
)
def test_a_flag_never_overrides_a_setting(text, setting):
    (mistake,) = mistakes(engine_args=text, api_key=SECRET, **setting)
    assert f"and sparkfleet_{next(iter(setting))} differ" in mistake


def test_a_stack_cannot_open_the_api_even_with_a_key():
    (mistake,) = mistakes(with_engine(args=["--host", "0.0.0.0"]), api_key=SECRET)
    assert "a stack may not open the API" in mistake


def said_with_the_model(text, exl3=True):
    (cluster,) = gb10_run([], engine_args=text, model="hf://org/name").clusters
    model = replace(assumed("cuda"), assumed=False, exl3=exl3)
    return list(own_flags.against_model(cluster, model))


def test_the_plan_says_when_a_recipe_names_another_model():
    assert said_with_the_model("vllm serve org/name") == []
    (note,) = said_with_the_model("vllm serve org/other")
    assert isinstance(note, Note) and "org/other" in note.text


def test_only_a_plain_model_is_loaded_as_the_flags_say():
    text = "-q exl3 --load-format=fastsafetensors -ep --quantization-config.linear fp8"
    assert [type(item) for item in said_with_the_model(text)] == [Problem] * 4
    assert said_with_the_model(text, exl3=False) == []


@pytest.mark.parametrize(
    "text", ["--kv-cache-memory 200G", "--kv_cache_mem=200_000_000_000", "--device-memory-util 1e-1"]
)
def test_every_spelling_reaches_the_memory_check(text):
    usage = {"total": 120 * GIB, "available": 110 * GIB, "ours": 0, "others": []}
    plain = gb10_launch(engine_args="--kv-cache-memory-bytes 0")["args"]
    assert not list(shortfalls(usage, 40 * GIB, plain, "cuda"))
    assert list(shortfalls(usage, 40 * GIB, [*plain, *text.split()], "cuda"))


def test_every_spelling_reaches_the_small_launch():
    words = ["--disable-prefix-caching", "-O1", "--block-s=64", "-cc.mode", "0"]
    args = small_launch(assumed("cuda"), [*words, "--chat-template", "/t"]).args
    assert " ".join(words) in " ".join(args) and "/t" not in args


def test_a_later_negation_takes_a_switch_back():
    assert engine_flags.is_on(["--no-trust-remote-code", "--trust_remote"], "--trust-remote-code")
    assert not engine_flags.is_on(["--trust-remote-code", "--no-trust-rem"], "--trust-remote-code")
