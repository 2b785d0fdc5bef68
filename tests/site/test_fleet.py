import pytest
from pydantic import SecretStr, ValidationError

from sparkfleet.site.fleet import load_fleet
from sparkfleet.site.project import template_dir
from sparkfleet.site.purpose import Purpose
from sparkfleet.site.settings import Settings
from sparkfleet_runtime.errors import InputError
from tests.site import settings_page

SECRET = "hunter2-0451"


@pytest.fixture(autouse=True)
def plain_surroundings(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SPARKFLEET_API_KEY", raising=False)
    monkeypatch.delenv("HF_TOKEN", raising=False)


def hosts(names="abcd", **settings):
    return {name: {f"sparkfleet_{key}": value for key, value in settings.items()} for name in names}


def head(**settings):
    return load_fleet(hosts(**settings))[0].members["a"]


def refusal(data):
    with pytest.raises(InputError) as caught:
        load_fleet(data)
    return str(caught.value)


def test_four_bare_hosts_are_a_cluster_on_loopback():
    (cluster,) = load_fleet(hosts("dcba"))
    assert (cluster.name, cluster.stack.name) == ("lab", "gb10")
    assert [(name, s.rank) for name, s in cluster.members.items()] == [("d", 0), ("c", 1), ("b", 2), ("a", 3)]
    assert cluster.members["d"].api_host == "127.0.0.1"
    with pytest.raises(ValidationError, match="frozen"):
        cluster.members["d"].api_port = 9000


def test_hosts_without_a_rank_take_the_free_ones():
    (cluster,) = load_fleet(hosts() | hosts("c", rank=0) | hosts("a", rank="2"))
    assert [(name, s.rank) for name, s in cluster.members.items()] == [("c", 0), ("b", 1), ("a", 2), ("d", 3)]


def test_clusters_keep_their_order_and_their_own_settings():
    fleet = load_fleet(hosts("abcd", cluster="west", api_port=9000) | hosts("efgh", cluster=2))
    assert [(c.name, "".join(c.members)) for c in fleet] == [("west", "abcd"), ("2", "efgh")]
    assert [fleet[0].members["a"].api_port, fleet[1].members["e"].api_port] == [9000, 8000]


@pytest.mark.parametrize(
    ("name", "written", "read"),
    [
        ("api_port", "8001", 8001),
        ("api_port", None, 8000),
        ("api_host", "LOCALHOST", "127.0.0.1"),
        ("api_host", "::1", "::1"),
        ("api_key", "", None),
        ("api_key", f"{SECRET}\n", SecretStr(SECRET)),
        ("api_key", SecretStr(SECRET), SecretStr(SECRET)),
        ("backend", " Fused", "fused"),
        ("engine_args", """--hf-overrides '{"e": "$f %g"}'""", ("--hf-overrides", '{"e": "$f %g"}')),
        ("api_key", f"\ufeff{SECRET}\r\n", SecretStr(SECRET)),
        ("api_key", "\ufeff\r\n", None),
        ("served_name", "\ufeffglm\r\n", "glm"),
        ("engine_env", {"GITHUB_PAT": f"\ufeff{SECRET}\r\n"}, {"GITHUB_PAT": SECRET}),
        ("engine_args", ["--max-model-len", 4096], ("--max-model-len", "4096")),
        ("engine_env", {"A": 1, "B": SecretStr("x y")}, {"A": "1", "B": "x y"}),
        ("skip_checks", "Driver, disk", ("driver", "disk")),
        ("served_name", 'it\'s $5 "100%"', 'it\'s $5 "100%"'),
    ],
)
def test_a_value_as_people_write_it(name, written, read):
    assert getattr(head(**{name: written}), name) == read


@pytest.mark.parametrize(
    ("name", "written", "message"),
    [
        ("api_port", 80, "greater than or equal to 1024, found 80"),
        ("api_port", "http", "expected a whole number, found 'http'"),
        ("api_port", 29501, "must all differ"),
        ("api_host", "0.0.0.0", "needs a key"),
        ("api_host", "spark-1", "expected an IP address"),
        ("keep", True, "expected a number, found true"),
        ("hang_timeout", float("nan"), "expected a number"),
        ("backend", "cuda", "found 'cuda'"),
        ("root", "opt/x", "absolute path"),
        ("root", "/usr/", "is the system's"),
        ("served_name", "a\nb", "line break"),
        ("model_revision", 1234e56, "read as a number"),
        ("model_revision", 1234567, "Put it in quotes"),
        ("engine_args", "--a 'b", "quote that is not closed"),
        ("engine_args", ["--data_parallel_size=2"], "--data-parallel-size can only be 1"),
        ("api_key", f"{SECRET}\u200b", "not ASCII"),
        ("skip_checks", "disk, al-reduce", "there is no check 'al-reduce'. Did you mean all-reduce?"),
        ("skip_checks", ["everything"], "The checks are "),
        ("engine_env", {"A B": "1"}, "the name of a variable"),
        ("engine_env", {"A": True}, "read as true or false"),
        ("fusions_triton_wheel", "https://me:a/b@example.org/triton.whl", "holds credentials"),
        ("fusions_triton_wheel", "https://host:port/triton.whl", "Check its host and its port"),
        ("stack", "gb11", "Did you mean gb10.toml?"),
        ("modle", "x", "Did you mean sparkfleet_model?"),
        ("zzz", "x", "sparkfleet_zzz is not a setting"),
    ],
)
def test_a_mistake_is_named_once_for_all_its_hosts(name, written, message):
    (line,) = refusal(hosts(**{name: written})).splitlines()
    assert message in line
    assert name == "stack" or (line.startswith("a, b, c, d: ") and f"sparkfleet_{name}" in line)


@pytest.mark.parametrize("key", ["SPARKFLEET_API_PORT", "sparkfleet-api-port", "sparkflet_api_port"])
def test_a_slip_in_the_prefix_is_noticed(key):
    assert "Did you mean sparkfleet_api_port?" in refusal({name: {key: 1} for name in "abcd"})


def test_other_variables_are_ignored():
    others = dict.fromkeys(("spark_model", "fleet_root", "vault_sparkfleet_api_key", "model", "ssh_user"), 1)
    assert load_fleet(dict.fromkeys("abcd", others))[0].members["a"] == head()


def test_every_mistake_comes_in_one_run():
    lines = refusal(hosts("ab", keep=-1, modle="x") | hosts("cdefghi", stack="none")).splitlines()
    wanted = ["a, b: sparkfleet_modle", "a, b: sparkfleet_keep", "this has 9", "no such stack"]
    assert [part in line for part, line in zip(wanted, lines, strict=True)] == [True] * 4


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({}, "no hosts"),
        (hosts("abcdefghi"), "at most 8 hosts, and this has 9"),
        (hosts("ab") | hosts("b", rank=2), "Ranks run from 0 to 1"),
        (hosts() | hosts("ab", rank=1), "sparkfleet_rank is 1 on a, b"),
        (hosts() | hosts("d", rank=4), "Ranks run from 0 to 3"),
        (hosts() | hosts("a", api_port=9000), "sparkfleet_api_port on a differs"),
    ],
)
def test_a_cluster_that_does_not_add_up(data, message):
    assert message in refusal(data)


def test_a_per_host_setting_may_differ():
    (cluster,) = load_fleet(hosts() | hosts("b", skip_checks=["disk"]))
    assert [s.skip_checks for s in cluster.members.values()] == [(), ("disk",), (), ()]


def test_secrets_come_from_the_environment_unless_the_inventory_has_them(monkeypatch):
    monkeypatch.setenv("SPARKFLEET_API_KEY", SECRET)
    monkeypatch.setenv("HF_TOKEN", "from-the-shell")
    settings = head(api_host="0.0.0.0", hub_token="from-the-vault")
    assert (settings.api_key, settings.hub_token) == (SecretStr(SECRET), SecretStr("from-the-vault"))
    assert SECRET not in repr(settings)


@pytest.mark.parametrize(
    "data",
    [
        hosts(api_key=[SECRET]),
        hosts(api_key=f"{SECRET}\nmore"),
        hosts(api_kye=SECRET),
        hosts(api_key="usual") | hosts("b", api_key=SECRET),
        hosts(engine_args=f"--api-key {SECRET}"),
        hosts(engine_args=[f"--api_key={SECRET}"]),
        hosts(engine_env={"VLLM_API_KEY": SECRET}),
        hosts(engine_env=f"TOKEN={SECRET}"),
        hosts(engine_env=[f"TOKEN={SECRET}"]),
        hosts(engine_env={f"TOKEN={SECRET}": None}),
        hosts(**{f"api_key:{SECRET}": None}),
        hosts(hub_endpoint=f"https://me:{SECRET}@mirror.example"),
        hosts(hub_endpoint=f"me:{SECRET}@mirror.example"),
        hosts(cuda_repository=f"https://{'me' * 20}:{SECRET}/x@mirror.example"),
        hosts(hub_token=SECRET, engine_args=["--chat-template", SECRET]),
        hosts(backend=SecretStr(SECRET)),
    ],
)
def test_no_message_repeats_a_secret(data):
    assert SECRET[:7] not in refusal(data)


def test_a_flag_can_stand_in_for_a_setting():
    assert head(engine_args="--port 9000").api_port == 9000


def test_a_report_needs_no_key_and_knows_that_it_has_none():
    (cluster,) = load_fleet(hosts(api_host="0.0.0.0"), Purpose.REPORT)
    assert (cluster.members["a"].api_key, cluster.unknown, cluster.stack.name) == (None, {"api_key"}, "gb10")
    (cluster,) = load_fleet(hosts(api_host="0.0.0.0", api_key=SECRET), Purpose.REPORT)
    assert (cluster.members["a"].api_key, cluster.unknown) == (SecretStr(SECRET), set())


@pytest.mark.parametrize(
    "data",
    [
        hosts(engine_args="--api-key x --nonsense"),
        hosts(stack="gone"),
        hosts(model="hf://name"),
        hosts(modle="x", keep=-1, skip_checks="dsik"),
        hosts(rank=0),
        hosts() | hosts("a", api_port=9000),
    ],
)
def test_only_stopping_goes_on_despite_a_mistake(data):
    data = {name: settings | {"sparkfleet_drain_timeout": 7} for name, settings in data.items()}
    (cluster,) = load_fleet(data, Purpose.STOP)
    assert [(name, s.drain_timeout) for name, s in cluster.members.items()] == [(name, 7) for name in "abcd"]
    with pytest.raises(InputError):
        load_fleet(data, Purpose.REPORT)


@pytest.mark.parametrize("size", range(1, 9))
def test_a_cluster_is_one_to_eight_hosts(size):
    names = "abcdefgh"[:size]
    (cluster,) = load_fleet(hosts(names) | hosts(names[-1], rank=0))
    assert list(cluster.members) == [names[-1], *names[:-1]]
    assert [settings.rank for settings in cluster.members.values()] == list(range(size))


def test_the_projects_own_stack_wins_over_the_bundled_one(tmp_path):
    own = tmp_path / "inventories/stacks/gb10.toml"
    own.parent.mkdir(parents=True)
    own.write_text('format = 1\nmachine = "aarch64"\npython = "3.12"\n')
    assert load_fleet(hosts())[0].stack.path == own
    assert load_fleet(hosts(stack=str(own)))[0].stack.path == own
    assert load_fleet(hosts(stack="sandbox"))[0].stack.path.is_relative_to(template_dir())


def test_the_manual_lists_the_settings_as_they_are():
    assert [name for name, field in Settings.model_fields.items() if not field.description] == []
    assert settings_page.PAGE.read_text() == settings_page.render(), "run: python -m tests.site.settings_page"
