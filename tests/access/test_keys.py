"""Keys from the settings, through the plan and a node's files, to the guard."""

import asyncio
from functools import partial
from types import SimpleNamespace

import pytest

from sparkfleet.release.plan import Change, Problem
from sparkfleet.serving import keys
from sparkfleet.site import secrets
from sparkfleet.site.host_settings import read_settings
from sparkfleet_runtime.node import disk
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.logs import text
from sparkfleet_runtime.node.report import logs, private
from sparkfleet_runtime.node.serving import api
from sparkfleet_runtime.node.serving import keys as on_node
from sparkfleet_runtime.plugin import guard

A, B, C = "key-aaaaaaaa", "key-bbbbbbbb", "key-cccccccc"


class Node:
    """It notes which keys work after each step of a write."""

    def __init__(self, root):
        self.layout = Layout(root)
        self.moments = []
        self.disk = SimpleNamespace(
            read=disk.read,
            flush=disk.flush,
            create=lambda path, data, mode, group: disk.create(path, data, mode, None),
            rename=partial(self._step, disk.rename),
            remove=partial(self._step, disk.remove),
        )

    def _step(self, function, *paths):
        function(*paths)
        self.moments.append(self.admitted())

    def action(self, function, *arguments):
        return partial(function, self, *arguments)

    def call(self, function, *arguments):
        return function(self.layout, *arguments)

    def admitted(self):
        async def status_of(key):
            sent = []

            async def send(message):
                sent.append(message.get("status"))

            headers = [(b"authorization", f"Bearer {key}".encode())]
            scope = {"type": "http", "method": "GET", "path": "/sparkfleet/requests", "headers": headers}
            await guard.Guard(None)(scope, None, send)
            return sent[0]

        return {key for key in (A, B, C, "") if asyncio.run(status_of(key)) == 200}

    def look(self, unknown=(), **given):
        settings, mistakes = read_settings({f"sparkfleet_{name}": value for name, value in given.items()})
        assert not mistakes
        main = on_node.main_key(self.layout, disk)
        survey = {"key": main and on_node.digest(main), "keys": on_node.held(self)}
        cluster = SimpleNamespace(settings=settings, unknown=frozenset(unknown), nodes=[self])
        return cluster, SimpleNamespace(surveys={self: survey})

    def plan(self, **given):
        return list(keys.changes(*self.look(**given)))

    def deploy(self, **given):
        [change] = self.plan(**given)
        self.moments.clear()
        change.action()
        assert self.plan(**given) == []
        return change.summary


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.delenv("SPARKFLEET_API_KEY", raising=False)
    for name, value in api.guard_variables(Layout(tmp_path), {"api_host": "0.0.0.0"}).items():
        monkeypatch.setenv(name, value)
    return Node(tmp_path)


def named(**given):
    return {"api_keys": given}


@pytest.mark.parametrize(
    ("before", "after", "summary"),
    [
        ({"api_key": A}, {"api_key": A, **named(ci=B)}, "add the API key ci"),
        (named(laptop=A, ci=B), named(ci=B), "withdraw the API key laptop"),
        (named(laptop=A, ci=B), named(laptop=C, ci=B), "replace the API key laptop"),
        ({"api_key": A, **named(ci=B)}, named(ci=B), "remove the API key"),
        ({"api_key": A}, named(ci=B, old=A), "add the API key ci, keep the API key valid as old"),
        (named(laptop=A), {"api_key": A}, "keep the API key laptop valid as sparkfleet_api_key"),
        (named(laptop=A), named(ci=A), "keep the API key laptop valid as ci"),
        (named(ci=A), {"api_key": B, **named(ci=A)}, "set the API key (****)"),
        (named(laptop=A), {}, "withdraw the API key laptop; the API then asks for none"),
    ],
)
def test_a_change_is_named_and_keys_that_stay_work_all_through_it(node, before, after, summary):
    def values(given):
        return {*given.get("api_keys", {}).values(), given.get("api_key")} - {None}

    node.deploy(**before)
    assert node.admitted() == values(before)
    assert node.deploy(**after) == summary
    assert node.admitted() == values(after)
    assert node.moments
    for moment in node.moments:
        assert values(before) & values(after) <= moment <= values(before) | values(after)
    # An older release reads this file alone.
    assert on_node.main_key(node.layout, disk) in (values(after) or {None})


def test_an_older_release_keeps_the_key_that_it_had_and_the_plan_names_the_others(node):
    old_guard = (
        node.layout.release("r1") / "venv/lib/python3.12/site-packages/sparkfleet_runtime/plugin/guard.py"
    )
    old_guard.parent.mkdir(parents=True)
    old_guard.write_text('os.environ["SPARKFLEET_KEY_FILE"]\n')
    node.deploy(api_key=A)
    node.deploy(**named(ci=B, old=A))
    look = node.look(**named(ci=B, old=A))
    assert api.key_file(node.layout).read_text() == A
    [note] = keys.older_release(*look, {"release": "r1"})
    assert "takes only the key old. While it serves, requests with ci are refused" in note.text

    old_guard.unlink()
    old_guard.symlink_to(guard.__file__)
    assert not list(keys.older_release(*look, {"release": "r1"}))


def test_a_named_key_in_the_shell_does_not_outlive_its_withdrawal(node, monkeypatch):
    monkeypatch.setenv("SPARKFLEET_API_KEY", A)
    assert node.deploy(**named(laptop=A, ci=B)) == "add the API key laptop, add the API key ci"
    assert "unset SPARKFLEET_API_KEY" in node.plan(**named(ci=B))[0].message

    monkeypatch.delenv("SPARKFLEET_API_KEY")
    node.deploy(**named(ci=B))
    monkeypatch.setenv("SPARKFLEET_API_KEY", A)
    assert isinstance(node.plan(**named(ci=B))[0], Problem)
    monkeypatch.setenv("SPARKFLEET_API_KEY", C)
    assert isinstance(node.plan(**named(ci=B))[0], Change)


def test_keys_that_a_run_cannot_read_are_no_drift(node):
    node.deploy(api_key=A, **named(ci=B))
    assert node.plan(unknown=["api_keys"], api_key=A) == []
    assert node.plan(unknown=["api_key"], **named(ci=B)) == []
    assert node.plan(unknown=["api_key"])[0].summary == "withdraw the API key ci"


@pytest.mark.parametrize("damage", ["", "[]", '{"keys": {"ci": null}}', '{"keys": 1, "once_named": {}}'])
def test_a_damaged_list_opens_nothing_and_is_written_anew(node, damage):
    node.deploy(**named(laptop=A, ci=B))
    api.key_list_file(node.layout).write_text(damage)
    assert node.admitted() == {A}
    node.deploy(**named(laptop=A, ci=B))
    assert node.admitted() == {A, B}


def test_every_key_is_masked_on_the_controller_and_known_to_a_report(node):
    node.deploy(**named(laptop=A, ci=B))
    assert secrets.masked(f"{A} {B}") == "**** ****"
    assert {A, B} <= set(private._secrets(node.layout))


@pytest.mark.parametrize("before", [{"api_key": A}, named(laptop=A)])
def test_a_withdrawn_key_is_gone_from_the_node_and_stays_masked_in_its_logs(node, before, monkeypatch):
    node.deploy(**before)
    node.deploy(api_key=B)
    node.deploy(api_key=C)
    assert not [path for path in node.layout.secrets.iterdir() if A in path.read_text()]

    logged, shown = (
        f"GET /v1/{A} was sent '{B}'. key-dddddddd",
        ["GET /v1/**** was sent '****'. key-dddddddd"],
    )
    assert text.lines_of(logged, text.secrets_of(node.layout)) == shown
    monkeypatch.setattr(logs, "_our_units", lambda: ["rank"])
    monkeypatch.setattr(logs, "_journal", lambda *_: logged)
    assert logs.ends(node.layout)["rank"] == shown


@pytest.mark.parametrize(
    ("given", "part"),
    [
        ({"laptop": A, "ci": f"{A}\n"}, "laptop and ci are the same key"),
        ({"ci": None}, "the key ci is empty"),
        ({"ci": " "}, "the key ci is empty"),
        ({"ci": 12345678}, "Put it in quotes"),
        ({f"ci:{A}": None}, "expected a name"),
        ({"": A}, "expected a name"),
        ([A, B], "expected a mapping of names to values, found a list"),
        (A, "expected a mapping of names to values, found text"),
    ],
)
def test_a_mistake_in_the_keys_is_named_without_them(given, part):
    said = " ".join(read_settings({"sparkfleet_api_keys": given})[1])
    assert part in said
    assert A not in said
