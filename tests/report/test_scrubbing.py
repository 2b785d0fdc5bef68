"""What is taken out of text, and what must stay."""

import json
import re
from ipaddress import IPv4Interface, IPv4Network, IPv6Address

import pytest

from sparkfleet.report import launches, records
from sparkfleet.report.excerpts import excerpt
from sparkfleet.report.prompts import without_requests
from sparkfleet.report.scrubber import Scrubber
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.report import private
from tests.report import plants

STARTED = "2026-06-01T10:00:00+0000 systemd[1]: Started sparkfleet-serve.service - vLLM rank."


@pytest.fixture
def scrubber():
    scrubber = Scrubber()
    for user in ("bilbo", "nvidia", "spark", "max"):
        scrubber.add_user(user)
    scrubber.add_host("spark-1", "host-1")
    scrubber.add_host("gandalf.shire.example", "host-2")
    return scrubber


def journal(lines):
    return [f"2026-06-01T10:00:01+0000 sparkfleet-serve[41]: {line}" for line in lines]


@pytest.mark.parametrize(
    "line",
    [
        "mlx5_core 0000:01:00.0: firmware version: 28.45.4028",
        "nvidia-cublas==13.0.1.4 nvidia_curand-10.4.0.35-py3-none-any.whl libcublas.so.13.0.1.4",
        "cuBLAS 13.0.1.4, driver 580.173.02, kernel 6.17.0-1032-nvidia, NCCL version 2.30.7+cuda13.0",
        "at 12:34:56 c10::Error in c10::(anonymous namespace)::add and at::cuda::blas",
        "nvidia-smi on this spark takes max_num_seqs=8, max_tokens=1 and tokenizer_mode=auto",
        'File "/opt/sparkfleet/venv/vllm/v1/engine/core.py", line 81, in self.model.net',
        "listens on 0.0.0.0:8000, 127.0.0.1 and [::1]:29501, with a mask of 255.255.255.0",
        "See https://docs.vllm.ai/en/latest/usage/troubleshooting.html for more.",
        "spark-10 and netplan.io are other words, and user@1000.service is a unit",
        "MAX_NUM_BATCHED_TOKENS=4096 hf_token=None",
    ],
)
def test_what_is_not_private_stays(scrubber, line):
    assert scrubber.text(line) == line


@pytest.mark.parametrize(
    ("line", "scrubbed"),
    [
        ("Bilbo ran /home/bilbo/x on SPARK-1 and gandalf", "user-1 ran /home/user-1/x on host-1 and host-2"),
        ("/home/nvidia/nvidia-smi, USER=spark", "/home/user-2/nvidia-smi, USER=user-3"),
        ("nvidia@spark-1: denied", "user-2@host-1: denied"),
        ("/Users/stranger/lab, /home/stranger", "/Users/user-5/lab, /home/user-5"),
        ("GET https://a:b@pkgs.corp.example:8443/team/x?sig=1 failed", "GET https://name-1:8443/... failed"),
        ("https://github.com/bilbo/vllm.git", "https://name-1/..."),
        ("nas.fritz.box.lan, then db.acme.com.", "name-1, then name-2."),
        ("HF_TOKEN=abc 'api_key': ['abc'] password: abc", "HF_TOKEN=**** 'api_key': [****] password: ****"),
        ("Environment=MY_SECRET=abc", "Environment=MY_SECRET=****"),
        ("sent hf_" + "aB3" * 11, "sent ****"),
        ("root=UUID=0b7c3f52-1d4e-4a6b-8c9d-2e3f4a5b6c7d ro", "root=UUID=id-1 ro"),
        ("4C:BB:47:2C:9D:01 is enx4cbb472c9d01", "02:00:00:00:00:01 is enx020000000001"),
        ("OOB enP7s7:fe80::4ebb:47ff:fe2c:9d01%enP7s7<0>", "OOB enP7s7:fe80::1%enP7s7<0>"),
        ("[2a02:8109:b6c0:41::77]:22, 2a02:8109:b6c0:41::78", "[2001:db8:1::2]:22, 2001:db8:1::3"),
        ("port 4cbb:4703:002c:9d01", "port 0200:0000:0000:0001"),
    ],
)
def test_what_is_private_gets_a_stand_in(scrubber, line, scrubbed):
    assert scrubber.text(line) == scrubbed


def test_subnets_can_still_be_read(scrubber):
    text = "10.200.0.0/21 10.200.3.1/24 10.200.3.2/24 10.200.4.1/24 10.9.3.1/24 81.2.69.142/32"
    block, one, peer, other, far, public = scrubber.text(text).split()
    assert not set(text.split()) & {block, one, peer, other, far, public}
    one, peer, other, far = map(IPv4Interface, (one, peer, other, far))
    assert one.network == peer.network != other.network and one != peer
    assert [address.ip in IPv4Network(block) for address in (one, other, far)] == [True, True, False]
    assert public.startswith("2")

    gid = scrubber.text("0000:0000:0000:0000:0000:ffff:0ac8:0301")
    assert len(gid) == 39 and IPv6Address(gid).ipv4_mapped == one.ip
    assert (
        scrubber.text("tcp://10.200.3.1:29501 ::ffff:10.200.3.1") == f"tcp://{one.ip}:29501 ::ffff:{one.ip}"
    )


def test_a_hosts_address_is_never_taken_for_a_version(scrubber):
    scrubber.addresses.known.add("13.0.1.4")
    assert "13.0.1.4" not in scrubber.text("NCCL 13.0.1.4")


def test_a_password_that_is_a_common_word_is_not_given_away_by_its_masks(scrubber):
    scrubber.hide("nvidia")
    assert scrubber.text("nvidia-smi, password=nvidia") == "nvidia-smi, password=****"


def test_a_flag_shows_numbers_and_choices_and_no_other_text(scrubber):
    words = [
        *("--max-model-len", "262144", "--kv-cache-dtype=fp8", "--api-key", "1234567"),
        *(
            "--speculative-config",
            '{"method": "mtp", "model": "/srv/acme/draft", "num_speculative_tokens": 3}',
        ),
        *("--chat-template", "{% set who = 'Initech' %}", "--fork-flag", "private-word"),
    ]
    assert launches.arguments(words, scrubber) == [
        "--max-model-len 262144",
        "--kv-cache-dtype fp8",
        "--api-key ****",
        '--speculative-config {"method": "mtp", "model": "****", "num_speculative_tokens": 3}',
        "--chat-template ****",
        "--fork-flag ****",
    ]
    assert scrubber.text("loads /srv/acme/draft with private-word") == "loads **** with ****"


@pytest.mark.parametrize(
    "text",
    [
        plants.WIFI,
        plants.WIFI.replace('"', ""),
        f"wlan0: {{access-points: {{'{plants.WIFI_NAME}': {{password: '{plants.WIFI_PASSWORD}'}}}}}}",
        f"[wifi]\nssid={plants.WIFI_NAME}\n[wifi-security]\nkey-mgmt=wpa-psk\npsk={plants.WIFI_PASSWORD}\n",
    ],
    ids=["quoted", "plain", "on one line", "NetworkManager"],
)
def test_a_node_finds_its_wifi_however_it_is_written(monkeypatch, text):
    monkeypatch.setattr(private, "_texts", lambda patterns: [text])
    assert private._wifi_names() == [plants.WIFI_NAME]
    assert private.network_passwords() == [plants.WIFI_PASSWORD]


def test_a_builds_order_gives_up_its_secrets_and_no_other_word(tmp_path):
    layout = Layout(tmp_path)
    layout.secrets.mkdir()
    variables = {"https_proxy": "http://frodo:ring-bearer@proxy:3128", "GH_TOKEN": "moth-lamp"}
    (layout.secrets / "fusions-build.json").write_text(json.dumps({"key": "triton", "inherited": variables}))
    found = private._secrets(layout)
    assert {"ring-bearer", "moth-lamp"} <= set(found) and "triton" not in "".join(found)


@pytest.mark.parametrize("start", range(len(plants.REQUESTS)))
def test_no_prompt_is_left_wherever_the_journal_begins(start):
    text = "\n".join(without_requests(journal(plants.REQUESTS[start:])))
    assert not re.search("biopsy|oncologist|48213", text)


def test_a_start_stays_whole_and_a_crash_keeps_its_traceback():
    failure = plants.SERVING + "ValueError: the model's 'config.json' names no architecture"
    lines = [*journal(plants.REQUESTS), STARTED, *journal([failure])]
    text = "\n".join(without_requests(lines))
    assert "biopsy" not in text
    for kept in (
        failure,
        'File "/opt/vllm/renderers/hf.py", line 480, in apply',
        "return template.render(messages)",
        "ValueError: [withheld]",
        "AssertionError: cannot place [withheld]",
        "CUDA error: an illegal memory access was encountered",
        '"GET /v1/models HTTP/1.1" 200',
    ):
        assert kept in text


def test_a_worker_that_never_says_that_it_serves_shows_no_token_ids():
    line = (
        f"(Worker_TP1 pid=9) ERROR 06-01 10:00:09 [x.py:1] ValueError: output_token_ids=[{plants.TOKEN_IDS}]"
    )
    assert "48213" not in "".join(without_requests([STARTED, *journal([line])]))


def test_the_watchdogs_polls_do_not_crowd_out_the_start():
    poll = 'INFO:     127.0.0.1:50202 - "GET /metrics HTTP/1.1" {}'
    lines = journal(["Loading weights took 9 seconds", poll.format(503), *[poll.format("200 OK")] * 500])
    _, loaded, failed = excerpt("sparkfleet-serve.service", [STARTED, *lines], Scrubber())
    assert loaded.endswith("Loading weights took 9 seconds") and failed.endswith(" 503")


def test_an_excerpt_has_the_buried_cause_and_no_piece_of_a_secret(scrubber):
    scrubber.hide(plants.API_KEY)
    lines = ["RuntimeError: the cause", *["shutting down"] * 500, "x" * 390 + plants.API_KEY]
    shown = excerpt("logs/check-engine.log", lines, scrubber)
    assert shown[:2] == ["RuntimeError: the cause", "..."] and len(shown) < 100
    assert shown[-1].endswith("x****")


def test_the_history_does_not_say_who_deployed_or_where_the_model_came_from():
    label = {"model": "acme/glm", "model_source": "/home/frodo/models/glm"}
    state = {"current": {"label": label}, "history": [{"by": "frodo@shire", "launch": "acme/glm", "at": 1}]}
    shown = records.shown({"records": {"state.json": {"text": json.dumps(state)}}}, Scrubber())
    assert shown["state.json"] == {
        "current": {"label": {"model": ".../glm", "model_source": ".../glm"}},
        "history": [{"at": 1}],
    }


def test_only_the_last_benchmarks_are_shown():
    kept = {"format": 1, "results": [{"at": number} for number in range(50)]}
    shown = records.shown({"records": {"bench.json": {"text": json.dumps(kept)}}}, Scrubber())
    assert shown["bench.json"]["results"] == [{"at": 48}, {"at": 49}]
