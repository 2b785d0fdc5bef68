"""What counts as a secret, and that text loses it."""

import json
import shlex
from urllib.parse import quote

import pytest

from sparkfleet.serving.differences import of_settings
from sparkfleet.site import secrets
from sparkfleet_runtime.node import masking
from tests.site.project import SECRET

TOKEN = "Zk3mQ9xLp2Vb7Rt5"


@pytest.mark.parametrize(
    "name",
    [
        *("GITHUB_PAT", "API_KEYS", "SECRETS", "MY_TOKEN2", "SSH_PASSPHRASE", "PGPASSWORD", "hfToken"),
        *("API_TOKENS", "AWS_ACCESS_KEY_ID", "OTEL_EXPORTER_OTLP_HEADERS", "DB_PASS", "APIKEY"),
    ],
)
def test_a_variable_whose_name_says_secret_is_masked_however_short(name):
    assert of_settings({"env": {name: "old"}}, {"env": {name: "new"}}) == [f"variable {name}: **** -> ****"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MAX_NUM_BATCHED_TOKENS", "131072"),
        ("VLLM_MAX_TOKENS_PER_EXPERT_FP4_MOE", "163840"),
        ("VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD", "256"),
        ("TOKENIZERS_PARALLELISM", "false"),
        ("LD_LIBRARY_PATH", "/opt/library"),
        ("NCCL_ALGO", "bypass"),
        ("SIDE_MODEL", "hf://org/OpenHermes2Mistral7B"),
        ("MIRROR", "https://mirror.example:8443/wheels/flashinfer_python-0.6.1-manylinux2014_aarch64.whl"),
    ],
)
def test_other_variables_are_shown(name, value):
    assert of_settings({}, {"env": {name: value}}) == [f"variable added: {name}={value}"]


@pytest.mark.parametrize(
    "url",
    [
        f"https://me:{TOKEN}@gate.example/",
        f"https://me:a/{TOKEN}@gate.example/",
        f"https://me:a@b/{TOKEN}@gate.example/",
        f"https://{TOKEN}@gate.example/",
        f"https://gate.example/t/{TOKEN}/simple",
        f"https://gate.example/simple?sig={TOKEN}&v=1",
    ],
)
def test_a_url_is_shown_without_what_it_carries(url):
    lines = of_settings({}, {"env": {"GATE": url}, "args": ["--otlp-traces-endpoint", url]})
    for text in (masking.masked_url(url), "\n".join(lines)):
        assert "gate.example" in text
        assert TOKEN not in text
    assert secrets.masked(f"refused: {TOKEN}") == "refused: ****"


def test_a_url_that_no_setting_names_loses_its_login_and_query_in_a_log():
    log = f"GET 'https://me:a/{TOKEN}@a.example/x?Signature={TOKEN}', from git+https://b.example/c.git@main."
    expected = "GET 'https://****@a.example/x?Signature=****', from git+https://b.example/c.git@main."
    assert secrets.masked(log) == expected
    assert secrets.without_known(log) == log


@pytest.mark.parametrize("escape", [str, repr, json.dumps, shlex.quote, lambda text: quote(text, safe="")])
def test_a_secret_is_masked_where_it_is_escaped(escape):
    secret = f'it\'s "{SECRET}" \\é/'
    secrets.hide(secret)
    assert SECRET not in secrets.masked(escape(secret))


def test_a_node_finds_the_secrets_among_flags():
    words = [
        "--api-k",
        "a",
        "b",
        "--max-num-batched-tokens",
        "8192",
        "--hf-token=c",
        "--x",
        '{"secret": "d"}',
    ]
    assert masking.in_arguments(words) == ["a", "b", "c", "d"]


def test_an_old_launch_gives_away_neither_a_value_nor_a_key():
    old = {"env": {"LICENCE": SECRET, "LEVEL": "1"}, "args": ["--api-k", "abc", "--max-num-seqs", "4"]}
    assert of_settings(old, {"env": {"LEVEL": "2"}, "args": []}) == [
        "variable LEVEL: 1 -> 2",
        "variable dropped: LICENCE=****",
        "flag dropped: --api-k ****",
        "flag dropped: --max-num-seqs 4",
    ]
