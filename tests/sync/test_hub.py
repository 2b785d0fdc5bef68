"""Plans and downloads through the real huggingface_hub, with a folder of this machine for each node."""

import json
import platform
import random
import shutil
from collections import Counter
from dataclasses import replace

import pytest

from sparkfleet import artifacts
from sparkfleet.artifacts import hub_client
from sparkfleet.artifacts.choice import Choice
from sparkfleet.packages.index import Origin, Platform
from sparkfleet.release.plan import Change
from sparkfleet.site.lock import load_lock
from sparkfleet.site.profiles import Profile
from sparkfleet.site.stack import find_stack
from sparkfleet.synth import synthesize
from sparkfleet_runtime.node import process, wire
from sparkfleet_runtime.node.artifacts import copies, hub_process, staging
from sparkfleet_runtime.node.artifacts import hub as node_hub
from sparkfleet_runtime.node.artifacts.manifest import sizes
from sparkfleet_runtime.node.artifacts.pool import Pool
from sparkfleet_runtime.node.layout import Layout
from tests.artifact.plain import SHARDS, write_plain
from tests.artifact.support import BITMAP, MANIFEST, SMALL, editing, part
from tests.models.planning import SPARK, notes
from tests.spark.planning import Plan
from tests.sync import mock_hub
from tests.sync.compiled_client import use_compiled_client, use_published_client
from tests.sync.support import MIB, flip_last_byte, hashes

pytestmark = pytest.mark.slow

SOURCE = f"hf://{mock_hub.REPOSITORY}"
FIRST, SECOND = mock_hub.REVISION, "2" * 40
BALLAST = "ballast.safetensors"


def stack_for_this_machine():
    """Xet's library is compiled."""
    return find_stack("gb10" if platform.machine() == "aarch64" else "sandbox")


class Nodes:
    def __init__(self, folder):
        self.folder = folder

    def layout(self, name):
        return Layout(self.folder / name)

    def plan(self, members="ab", cluster="lab", profile=None, **settings):
        def answer(node, function, *args):
            sent = wire.decode(wire.encode({"args": args}))["args"]
            result = function(self.layout(members[node.rank]), *sent)
            return wire.decode(wire.encode({"result": result}))["result"]

        planned = Plan(answer, size=len(members), stack=stack_for_this_machine(), **settings)
        planned.cluster = planned.run.clusters[0] = replace(planned.cluster, name=cluster, profile=profile)
        for node in planned.cluster.nodes:
            node.facts |= {"memory_total": SPARK, "login_home": str(self.folder)}
        return planned.of(artifacts.model).of(artifacts.sync)

    def sync(self, members="ab", **settings):
        """As a deploy does, but the other nodes copy from the first one's folder, with no rsync."""
        planned = self.plan(members, **settings)
        assert planned.problems == ""
        for change in planned.items(Change):
            if not change.summary.startswith("verify and complete"):
                change.action()
        choice = planned.run.find(Choice, planned.cluster)
        for origin in filter(None, [choice.model, choice.drafter]):
            self._spread(origin, members, planned.cluster.nodes)
        return planned

    def _spread(self, origin, members, nodes):
        origin.resolve()
        sources = [str(folder) for folder in self.folder.glob("*/artifacts/[!.]*")]
        for name in members:
            layout = self.layout(name)
            holdings = staging.begin(layout, origin.files, [*sources, *origin.folders(nodes[0])])
            held = {*holdings["held"], *copies.adopt(layout, holdings["places"])}
            if lacking := {key: size for key, size in sizes(origin.files).items() if key not in held}:
                receipt = origin.fetch(lacking)
                assert (receipt["error"], receipt["bad"]) == (None, [])
            staging.assemble(layout, origin.files)
            sources += map(str, layout.root.glob("artifacts/[!.]*"))
        origin.accept(nodes)
        for name in members:
            staging.seal(self.layout(name), origin.files)

    def held(self, planned, name="a"):
        return hashes(self.layout(name).artifact(origin_of(planned).identify()))


def origin_of(planned):
    return planned.run.find(Choice, planned.cluster).model


def sent(requests):
    counts = Counter()
    for request in requests:
        if request["file"]:
            counts[request["file"]] += request["bytes"]
    return counts


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    monkeypatch.setattr("sparkfleet.artifacts.origin.cache_dir", lambda name: tmp_path)
    use_compiled_client(monkeypatch)
    node_hub._xet_failed.clear()
    return Nodes(tmp_path / "nodes")


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "repository"


@pytest.fixture
def hub(repository, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_XET", raising=False)
    hub = mock_hub.Hub("127.0.0.1", repository, tmp_path / "requests")
    hub.settings = {"model": SOURCE, "hub_endpoint": hub.url, "hub_token": mock_hub.TOKEN}
    hub.at_first = hub.settings | {"model_revision": FIRST}
    yield hub
    hub.close()


@pytest.fixture
def said(monkeypatch):
    lines = []
    monkeypatch.setattr(process, "listeners", [lines.append])
    return lines


def test_the_real_hub_gives_a_model_that_is_named_without_a_commit(nodes, monkeypatch):
    use_published_client(monkeypatch)
    planned = nodes.sync("a", model="hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    origin = origin_of(planned)
    assert f"stays at commit {origin.name.partition('@')[2]}." in notes(planned)
    assert (origin.summary["config"]["model_type"], origin.summary["chat_template"]) == ("llama", True)
    weights = "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c"
    assert nodes.held(planned)["model.safetensors"] == weights
    assert [path.name for path in nodes.folder.rglob("*") if path.stat().st_size > 100 * MIB] == [
        "model.safetensors"
    ]
    shutil.rmtree(nodes.folder)


@pytest.mark.parametrize("stack", ["gb10", "sandbox"])
def test_the_wheelhouse_of_a_bundled_stack_holds_the_client(stack):
    locked = load_lock(find_stack(stack))
    for pin in hub_client.pins():
        assert (locked[pin.name].version, set(locked[pin.name].hashes)) == (pin.version, set(pin.hashes))


def test_the_client_comes_from_the_nodes_wheelhouse_and_only_with_its_locked_hash(
    nodes, hub, repository, tmp_path, monkeypatch
):
    use_published_client(monkeypatch)
    write_plain(repository)
    house = tmp_path / "house"
    house.mkdir()
    for wheel in hub_client.obtain(hub_client.pins(), Platform.of(stack_for_this_machine()), Origin()):
        shutil.copy(wheel, house)
    monkeypatch.setenv("SPARKFLEET_CACHE", str(tmp_path / "empty cache"))
    assert nodes.plan(wheelhouse=str(house), **hub.at_first).problems == ""

    hub_process._in_memory.clear()
    flip_last_byte(next(house.glob("huggingface_hub-*")))
    problems = nodes.plan(wheelhouse=str(house), **hub.at_first).problems
    assert "The Hub's client needs huggingface-hub==" in problems and "httpx2" not in problems


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"hub_token": None}, ["Cannot access gated repo", "is restricted", "set sparkfleet_hub_token"]),
        ({"hub_token": mock_hub.STRANGER, "model_revision": FIRST}, ["authorized list", "Accept its terms"]),
        ({"model": "hf://some-org/private"}, ["Repository Not Found", "Check the name"]),
        ({"model_revision": "v9"}, ["Revision Not Found", "sparkfleet_model_revision"]),
    ],
)
def test_a_refusal_comes_in_the_hubs_words_with_a_remedy(nodes, hub, repository, settings, words):
    write_plain(repository)
    problems = nodes.plan(**hub.settings | settings).problems
    assert all(word in problems for word in words), problems
    assert "hub_endpoint" not in problems and "hf_" not in problems and "Traceback" not in problems


def test_a_rate_limit_is_waited_out(nodes, hub, repository, said):
    write_plain(repository)
    hub.throttled = ["HEAD", "list", "file"]
    assert nodes.plan(**hub.at_first).problems == ""
    assert [request["status"] for request in hub.requests() if request["status"] > 400] == [429] * 3
    assert sum("Rate limited" in line for line in said) == 3


@pytest.mark.parametrize("xet", ["on", "barred"])
def test_weights_come_by_xet_or_else_by_http(nodes, hub, repository, said, xet):
    write_plain(repository)
    hub.xet = xet
    planned = nodes.sync(**hub.at_first)
    assert nodes.held(planned) == hashes(repository)
    requests = hub.requests()
    weights = {name for name in sent(requests) if name.endswith(".safetensors")}
    assert weights == ({f"xet:{shard}" for shard in SHARDS} if xet == "on" else set(SHARDS))
    assert any("without Xet" in line for line in said) == (xet == "barred")
    assert not any(request["token"] for request in requests if request["cdn"])
    assert not any(mock_hub.TOKEN.encode() in p.read_bytes() for p in nodes.folder.rglob("*") if p.is_file())


def test_a_file_is_continued_after_an_earlier_run_and_after_a_cut(nodes, hub, repository):
    data = random.Random(0).randbytes(16 * MIB)
    (write_plain(repository) / BALLAST).write_bytes(data)
    pool = Pool(nodes.layout("a"))
    pool.create()
    (pool.partial / hashes(repository)[BALLAST]).write_bytes(data[: 3 * MIB])
    hub.xet, hub.cut_at = "on", 10 * MIB
    planned = nodes.sync(model_include=[BALLAST], **hub.at_first)
    assert nodes.held(planned) == hashes(repository)
    assert [r["bytes"] for r in hub.requests() if r["file"] == BALLAST] == [10 * MIB, 3 * MIB]


@pytest.mark.parametrize("revision", ["other", SECOND])
def test_a_profiles_revision_leaves_the_inventorys_commit_alone(nodes, hub, repository, tmp_path, revision):
    write_plain(repository)
    hub.commits[SECOND] = write_plain(tmp_path / "newer", max_position_embeddings=256)
    hub.branches["other"] = SECOND
    profile = Profile("p", tmp_path / "p.yml", {"sparkfleet_model_revision": revision})
    with_profile = hub.settings | {"profile": profile, "model_revision": revision}
    nodes.sync(**hub.settings)
    nodes.sync(**with_profile)

    hub.branches |= {"main": SECOND, "other": FIRST}
    for settings, commit in ((hub.settings, FIRST), (with_profile, SECOND)):
        planned = nodes.plan(**settings)
        assert (origin_of(planned).name, planned.changes()) == (f"{SOURCE}@{commit}", [])


def test_a_branch_stays_at_its_first_commit_until_it_is_moved(nodes, hub, repository, tmp_path):
    write_plain(repository)
    planned = nodes.plan(**hub.settings)
    assert planned.changes()[0] == f"keep {SOURCE} at commit {FIRST}"
    assert not nodes.folder.exists()
    # That deploy is interrupted before its download, and then the branch moves.
    planned.items(Change)[0].action()
    newer = write_plain(tmp_path / "newer", max_position_embeddings=256)
    hub.commits[SECOND] = newer
    hub.branches |= {"main": SECOND, "release/v1": FIRST}
    assert nodes.held(nodes.sync("abc", **hub.settings)) == hashes(repository)

    def commit(members="ab", **settings):
        return origin_of(nodes.plan(members, **hub.settings | settings)).name.partition("@")[2]

    hub.requests()
    assert nodes.plan("ba", **hub.settings).changes() == []
    assert [commit("da"), commit(cluster="renamed"), commit(model_revision="main")] == [FIRST] * 3
    # Rank 0 is replaced, and then the other node.
    nodes.sync("db", **hub.settings)
    assert commit("ed") == FIRST
    assert hub.requests() == []

    moved = nodes.sync(model_update=True, **hub.settings)
    assert moved.changes()[0] == f"move {SOURCE} from commit {FIRST} to {SECOND}"
    assert "last synced: config.json." in notes(moved)
    assert nodes.held(moved) == hashes(newer)
    assert sent(hub.requests()).keys() == {"config.json"}
    # Nodes that were away do not bring the old commit back, though they outnumber the others.
    assert commit("cda") == SECOND
    assert commit(model_revision="release/v1") == FIRST

    # A commit in the inventory moves it too, and taking that out again does not.
    nodes.sync(**hub.at_first)
    assert commit() == FIRST
    assert nodes.plan(**hub.settings).changes() == []


def test_a_node_from_another_cluster_does_not_move_the_model(nodes, hub, repository):
    write_plain(repository)
    hub.commits[SECOND] = repository
    nodes.sync("a", **hub.settings)
    for revision in (FIRST, SECOND):
        nodes.sync("z", cluster="other", model_revision=revision, **hub.settings)
    assert origin_of(nodes.plan("za", **hub.settings)).name == f"{SOURCE}@{FIRST}"


def test_a_drafter_stays_and_moves_by_itself(nodes, hub, repository, tmp_path):
    write_plain(repository, tokenizer=False)
    model = write_plain(tmp_path / "model", sharded=False)
    settings = hub.settings | {"model": str(model), "drafter": SOURCE}
    nodes.sync(**settings)
    hub.commits[SECOND] = repository
    hub.branches["main"] = SECOND
    planned = nodes.plan(model_update=True, **settings)
    assert planned.changes() == [] and "sparkfleet_drafter_update=true" in notes(planned)
    assert (
        f"move {SOURCE} from commit {FIRST} to {SECOND}"
        in nodes.plan(drafter_update=True, **settings).changes()
    )


def test_metadata_that_we_do_not_need_fails_no_download(nodes, hub, repository):
    synthesize(repository, "tr3-2.0bpw", **SMALL)
    (repository / BITMAP).write_text(json.dumps({"3": {"k": [2] * 9}}))
    (repository / "README.md").write_text("Newer than the manifest.")
    next(repository.glob("layer-03-part-*.json")).write_text("[]")
    with editing(repository / MANIFEST) as manifest:
        manifest["state"] = "RELEASED"
        for name in ("README.md", "chat_template.jinja", "evidence/gone.json"):
            manifest["files"].append({"path": name, "bytes": 1, "sha256": "0" * 64})
    planned = nodes.sync(**hub.at_first)
    assert nodes.held(planned) == hashes(repository)
    assert f"{BITMAP}: layer 3 has neither" in notes(planned)
    assert f"chat_template.jinja: differs from what {MANIFEST} lists" in notes(planned)
    assert f"README.md: differs from what {MANIFEST} lists" in notes(nodes.plan(**hub.at_first))


def _failed(root, name):
    with editing(root / name) as record:
        record["state"] = "FAIL"


@pytest.mark.parametrize(
    ("layout", "spoil", "words"),
    [
        ("hybrid", lambda root: flip_last_byte(root / part(1)), f"{part(1)}: missing on the Hub, or not"),
        ("hybrid", lambda root: _failed(root, BITMAP), f"{BITMAP}: state is 'FAIL'"),
        ("hybrid", lambda root: _failed(root, MANIFEST), f"{MANIFEST}: state is 'FAIL'"),
        ("hybrid", lambda root: (root / "generation_config.json").write_text("{,}"), "not valid JSON"),
        ("sidecars", lambda root: (root / BITMAP).write_text('{"state": "PASS"}'), "layer 3 has neither"),
        ("sidecars", lambda root: (root / part(0, "json")).unlink(), "is missing"),
    ],
)
def test_what_the_end_of_a_download_would_refuse_is_refused_in_the_plan(
    nodes, hub, repository, layout, spoil, words
):
    spoil(synthesize(repository, layout, **SMALL))
    assert words in nodes.plan(**hub.at_first).problems
    assert not any(request["cdn"] for request in hub.requests())
