"""What bench.py asks, says and keeps. The nodes' files are real, and the measured rounds are given."""

import json
import re
from pathlib import Path

import pytest

from sparkfleet import bench
from sparkfleet.bench import workload
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.release.plan import Run
from sparkfleet.site.options import assuming
from sparkfleet.site.settings import Settings
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.bench import results
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving import report
from tests.site.project import Project

# A step reads 2 GB of weights, and 128 bytes for each token of context.
CONFIG = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 1, "vocab_size": 8}
TENSORS = {"lm_head.weight": {"dtype": "BF16", "values": 2 * 10**9, "size": 4 * 10**9}}
NGRAM = '--speculative-config={"method":"ngram"}'


class Node:
    def __init__(self, lab, rank):
        self.lab, self.rank, self.name = lab, rank, f"spark-{rank + 1}"
        self.layout = Layout(lab.folder / self.name)

    def call(self, function, *args):
        if function.__module__ == results.__name__:
            try:
                return function(self.layout, *json.loads(json.dumps(args)))
            except OSError as error:
                raise SparkfleetError(f"{self.name}: {error}") from None
        name = f"{function.__module__.rpartition('.')[2]}_{function.__name__}"
        return getattr(self, name)(*args)

    def control_survey(self):
        token = self.lab.state["current"] and self.lab.state["current"]["token"]
        watch = report.blank() | {"rank": self.rank, "token": token, "phase": self.lab.phase}
        return {"state": self.lab.state, "watch": watch, "damage": [], "running": True}

    def rounds_context(self, launch):
        return 4096

    def rounds_gpu_name(self):
        return self.lab.gpu

    def weights_survey(self, artifact, ranks):
        return {"config": CONFIG, "chat_template": True, "tensors": TENSORS}

    def rounds_measure(self, launch, asked, *_):
        self.lab.runs += 1
        if self.lab.failure:
            raise SparkfleetError(self.lab.failure)
        return [self._round(streams) | self.lab.figures for streams in asked["streams"]]

    def _round(self, streams):
        return {
            "streams": streams,
            "first_token_seconds": 20 / self.lab.rate,
            "tokens_per_second": self.lab.rate * streams,
            "stream_tokens_per_second": self.lab.rate,
            "batch": streams,
            "drafts": None,
            "preemptions": 0,
            "other_tokens": 0,
        }


class Lab:
    def __init__(self, folder, capsys):
        self.folder, self._capsys = folder, capsys
        self.nodes = [Node(self, 0), Node(self, 1)]
        self.state = state.empty()
        self.phase, self.gpu, self.failure = "serving", "NVIDIA GB10", None
        self.rate, self.figures, self.runs = 50, {}, 0

    def serve(self, version="0.34.0", args=(), env=None):
        serial = self.state["serial"] + 1
        launch = {"release": version, "artifact": "m", "device": "cuda", "addresses": ["a", "b"]}
        launch |= {"served_name": "llama", "args": list(args), "env": env or {}, "token": str(serial)}
        launch["label"] = {"sources": {"vllm": version}, "patches": {}}
        self.state |= {"serial": serial, "wanted": "running", "policy": {"start_timeout": 60}}
        self.state |= {"previous": self.state["current"], "current": launch}

    def bench(self, status=0, options=None, nodes=None, **settings):
        own = Settings(**{f"bench_{name}": value for name, value in settings.items()})
        members = {node.name: own for node in self.nodes}
        run = Run([Cluster("lab", None, members, self.nodes if nodes is None else nodes)], dry=True)
        with assuming(**options or {}):
            bench.measure.plan(run)
        said = self._capsys.readouterr().out
        assert run.exit_status == status, said
        return re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d [^:]+", "THEN", said).strip()

    def kept(self, rank=0):
        return results.read(self.nodes[rank].layout)


@pytest.fixture
def lab(tmp_path, capsys):
    lab = Lab(tmp_path, capsys)
    lab.serve()
    return lab


def test_a_first_run_gives_the_figures_and_says_how_to_get_a_comparison(lab):
    assert lab.bench().splitlines() == [
        "lab: llama with vllm 0.34.0; prompts of 1,024 tokens, answers of 256",
        "streams  first token  tokens/s  a stream  drafts accepted  GB a token  ceiling  share",
        "      1       400 ms      50.0      50.0        no drafts        2.00    136.5    37%",
        "      8       400 ms     400.0      50.0        no drafts       0.250   1091.4    37%",
        "The ceiling is 273 GB/s over the bytes that a rank is estimated to read for a token.",
        "No earlier launch was measured. Run this again after the next upgrade or change of settings.",
    ]


def test_an_upgrade_is_compared_with_what_served_before_and_its_drafts_raise_the_ceiling(lab):
    lab.bench(streams=1)
    lab.serve("0.35.0", [NGRAM])
    lab.rate, lab.figures = 80, {"drafts": {"steps": 100, "proposed": 200, "accepted": 100}}
    for _ in range(2):
        said = lab.bench(streams=1).splitlines()
        assert said[2].split() == ["1", "250", "ms", "80.0", "80.0", "50%", "1.00", "273.0", "29%"]
        assert said[3:7] == [
            "Since llama with vllm 0.34.0, measured THEN:",
            "  vllm 0.34.0 -> 0.35.0",
            f"  flag added: '{NGRAM}'",
            "  1 stream: tokens/s 50.0 -> 80.0 (+60%), first token 400 ms -> 250 ms (-38%)",
        ]
    assert len(lab.kept(0)) == len(lab.kept(1)) == 2


def test_two_launches_that_draft_are_compared_in_that_too(lab):
    for version, accepted in (("0.34.0", 100), ("0.35.0", 150)):
        lab.serve(version, [NGRAM])
        lab.figures = {"drafts": {"steps": 100, "proposed": 200, "accepted": accepted}}
        said = lab.bench(streams=1)
    assert "(+0%), drafts accepted 50% -> 75%" in said


def test_the_launch_before_counts_though_another_was_measured_later(lab):
    for version in ("0.34.0", "0.33.0"):
        lab.serve(version)
        lab.bench()
    lab.serve("0.34.0")
    lab.serve("0.35.0")
    assert "Since llama with vllm 0.34.0" in lab.bench()


def test_a_restart_is_no_other_launch(lab):
    lab.bench()
    lab.serve()
    assert "No earlier launch was measured" in lab.bench()


def test_another_workload_is_not_compared_and_the_options_that_repeat_it_are_named(lab):
    lab.bench(streams="1,2", answer_tokens=64)
    lab.serve("0.35.0")
    options = re.findall(r"--data sparkfleet_bench_(\w+)=(\S+)", said := lab.bench())
    assert "Since" not in said
    assert "Since llama with vllm 0.34.0" in lab.bench(**dict(options))


def test_json_has_the_figures_the_ceiling_and_the_change(lab):
    lab.bench(streams=1)
    lab.serve("0.35.0")
    lab.rate = 100
    found = json.loads(lab.bench(options={"json_output": True}, streams=1, bandwidth=400))
    (cluster,) = found["clusters"]
    assert (found["format"], found["ok"], cluster["kept"]) == (1, True, True)
    assert cluster["earlier"]["differences"] == ["vllm 0.34.0 -> 0.35.0"]
    (row,) = cluster["rounds"]
    assert row["change"] == {"first_token_seconds": -0.5, "tokens_per_second": 1}
    assert row["bytes_per_token"] == 2 * 10**9 + 128 * (1024 + 128)
    assert row["share_of_ceiling"] == pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize(
    ("gpu", "args", "remark"),
    [
        ("NVIDIA H100", [], "bandwidth is not known. Give it in GB/s as sparkfleet_bench_bandwidth."),
        ("NVIDIA GB10", ["--quantization=fp8"], "since --quantization fp8 changes the weights"),
    ],
)
def test_no_ceiling_is_invented(lab, gpu, args, remark):
    lab.gpu = gpu
    lab.serve(args=args)
    said = lab.bench()
    assert said.splitlines()[2].split()[-2:] == ["-", "-"]
    assert remark in said


def test_a_run_beside_other_traffic_says_so_and_is_not_kept(lab):
    lab.figures = {"other_tokens": 1234, "preemptions": 1}
    said = lab.bench(streams=4)
    assert "Other clients took 1,234 tokens during the round of 4 streams" in said
    assert "The cache did not hold 4 streams" in said
    assert lab.kept() == []


def test_a_secret_among_the_variables_is_neither_kept_nor_shown(lab):
    lab.serve(env={"LOGIN": "hunter2-0451", "THREADS": "1"})
    lab.bench()
    lab.serve(env={"LOGIN": "hunter3-0451", "THREADS": "2"})
    said = lab.bench()
    assert "variable THREADS: 1 -> 2" in said
    assert "variable LOGIN: " in said
    assert "hunter" not in said + results.path(lab.nodes[0].layout).read_text()


@pytest.mark.parametrize("content", ["", "{", '{"format": 1}', '{"format": 1, "results": [7, {}]}'])
def test_a_damaged_file_is_restored_from_the_other_node(lab, content):
    lab.bench()
    results.path(lab.nodes[0].layout).write_text(content)
    lab.serve("0.35.0")
    assert "Since llama with vllm 0.34.0" in lab.bench()
    assert len(lab.kept(0)) == 2


def test_a_newer_file_is_refused_before_anything_is_sent(lab):
    lab.bench()
    results.path(lab.nodes[1].layout).write_text('{"format": 2}')
    assert "Upgrade sparkfleet" in lab.bench(status=1)
    assert lab.runs == 1


def test_a_node_that_cannot_keep_the_result_does_not_cost_the_figures(lab):
    results.path(lab.nodes[1].layout).mkdir(parents=True)
    said = lab.bench()
    assert "400.0" in said
    assert "The result was not kept on spark-2" in said


def test_only_the_latest_results_are_kept():
    made = [{"launch": number, "workload": 0} for number in range(results.KEPT + 5)]
    assert results.latest(made) == made[5:]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda lab: lab.state.update(wanted="stopped"), "it is stopped. deploys/serve.py starts it."),
        (lambda lab: lab.state.update(state.empty()), "it serves nothing yet. deploys/serve.py starts it."),
        (lambda lab: setattr(lab, "phase", "down"), "it is down, and the watchdog gave up."),
        (lambda lab: setattr(lab, "phase", "starting"), "its ranks do not serve just now."),
        (lambda lab: setattr(lab, "failure", "1 of 4 requests failed"), "1 of 4 requests failed"),
    ],
)
def test_a_cluster_that_does_not_serve_fails_the_run(lab, change, reason):
    change(lab)
    assert lab.bench(status=1).startswith(f"error: lab was not measured: {reason}")
    assert lab.kept() == []


def test_it_needs_rank_0_and_no_other(lab):
    assert "rank 0 runs the benchmark" in lab.bench(status=1, nodes=lab.nodes[1:])
    assert "400.0" in lab.bench(nodes=lab.nodes[:1])


def test_a_dry_run_names_the_workload_and_sends_nothing(lab):
    assert "rounds of 1 stream and of 8 streams" in lab.bench(options={"dry": True})
    assert lab.runs == 0


def chosen(device="cuda", args=(), context=262_144, **settings):
    own = Settings(**{f"bench_{name}": value for name, value in settings.items()})
    found = workload.choose(own, {"device": device, "args": args}, context)
    return found["streams"], found["prompt_tokens"], found["answer_tokens"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ([1, 8], 1024, 256)),
        ({"context": 512}, ([1, 8], 256, 128)),
        ({"device": "cpu", "args": ["--max-num-seqs", "4"]}, ([1, 4], 256, 32)),
        ({"args": ["--max_num_seqs=1"]}, ([1], 1024, 256)),
        ({"streams": "16, 4 4", "prompt_tokens": 32_000}, ([4, 16], 32_000, 256)),
        ({"streams": [2], "context": 1100, "prompt_tokens": 1000, "answer_tokens": 100}, ([2], 1000, 100)),
    ],
)
def test_the_workload_suits_the_launch(given, expected):
    assert chosen(**given) == expected


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"streams": 5, "args": ["--max-num-seqs", "4"]}, "5 streams would queue, since the engine runs 4"),
        ({"context": 1100, "prompt_tokens": 1001, "answer_tokens": 100}, "do not fit the context of 1,100"),
        ({"prompt_tokens": 200_000}, "16 prompts of 200,000 tokens are over the limit"),
    ],
)
def test_what_the_launch_cannot_hold_is_refused(given, reason):
    with pytest.raises(InputError, match=reason):
        chosen(**given)


def test_a_wrong_option_is_refused_though_the_vault_is_closed(tmp_path):
    project = Project(tmp_path)
    project.write(
        {
            "config.py": "from tests.site import pretend_nodes\npretend_nodes.install()\n",
            "hosts.yml": "sparks: {hosts: {spark-1: {}}}\n",
            "group_vars/sparks.yml": project.encrypted("sparkfleet_api_key: a-key-in-the-vault\n"),
        }
    )
    root = Path(__file__).parents[2]
    options = ["--data=sparkfleet_bench_streams=0", "--data=sparkfleet_bench_stream=4"]
    paths = f"{root}:{project.env.get('PYTHONPATH', '')}"
    done = project.run(
        "pyinfra",
        "lab.py",
        root / "deploys/bench.py",
        *options,
        ANSIBLE_INVENTORY="hosts.yml",
        PYTHONPATH=paths,
    )
    said = done.stdout + done.stderr
    assert done.returncode
    assert "should be greater than or equal to 1, found 0" in said
    assert "Did you mean sparkfleet_bench_streams" in said
    assert "Traceback" not in said
