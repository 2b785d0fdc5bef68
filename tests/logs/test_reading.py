"""Times as people type them, the text of a line, and where following goes on."""

import json
from datetime import UTC, datetime

import pytest

from sparkfleet.logs import recent
from sparkfleet.site.settings import Settings
from sparkfleet.site.settings.logs import moment
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.logs import journal, text
from sparkfleet_runtime.node.serving import api
from tests.logs.pretend import source
from tests.logs.story import Journal, journals

NOW = datetime(2026, 12, 31, 12, 0)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("10m", "2026-12-31 11:50"),
        ("2H", "2026-12-31 10:00"),
        ("1h30m", "2026-12-31 10:30"),
        ("1.5 hours ago", "2026-12-31 10:30"),
        ("-90s", "2026-12-31 11:58:30"),
        ("2 days", "2026-12-29 12:00"),
        ("now", "2026-12-31 12:00"),
        ("today", "2026-12-31 00:00"),
        (" Yesterday ", "2026-12-30 00:00"),
        ("yesterday 9:30", "2026-12-30 09:30"),
        ("9:30", "2026-12-31 09:30"),
        ("23:00", "2026-12-30 23:00"),
        ("2026-12-30", "2026-12-30 00:00"),
        ("2026-12-30  14:00", "2026-12-30 14:00"),
        ("2026-12-30T14:00:05Z", "2026-12-30 14:00:05+00:00"),
        ("2026-12-30 14:00:05.250+02:00", "2026-12-30 12:00:05.250+00:00"),
    ],
)
def test_a_time(typed, meant):
    assert moment(typed, NOW) == datetime.fromisoformat(meant).timestamp()


@pytest.mark.parametrize(
    "typed", ["10", "soon", "2 months", "10m later", "25:00", "30.12.2026", "0001-01-01"]
)
def test_what_is_no_time(typed):
    with pytest.raises(ValueError, match="expected a time such as 10m"):
        moment(typed, NOW)


def test_the_future_is_refused():
    with pytest.raises(ValueError, match="lies in the future, since it is 2026-12-31 12:00 here"):
        moment("2026-12-31 14:00", NOW)


def test_a_time_that_yaml_has_read_is_taken():
    assert Settings(logs_since=datetime(2020, 1, 2, tzinfo=UTC)).logs_since == "2020-01-02 00:00:00+00:00"


@pytest.mark.parametrize(
    ("message", "lines"),
    [
        ("\x1b[1;36m(Worker pid=1)\x1b[0;0m ready\t1", ["(Worker pid=1) ready\t1"]),
        ("\x1b]52;c;eA==\x07 \x1b[2J \x9b1m \x08 \u202e", [r"\x1b]52;c;eA==\x07 \x1b[2J \x9b1m \x08 \u202e"]),
        ("\r 0%|\r50%|█\nnext", [" 0%|", "50%|█", "next"]),
        ("key hunter\x1b[0m2-0451.", ["key ****."]),
        ("x" * 3995 + "hunter2-0451 and more", ["x" * 3995 + "****  [8 more characters]"]),
        ("Authorization: Bearer withdrawn-key", ["Authorization: Bearer ****"]),
        ("HF_TOKEN=hf_undone MAX_TOKENS=131072", ["HF_TOKEN=**** MAX_TOKENS=131072"]),
        ("{'api_key': ['withdrawn'], 'model': 'glm-5.3'}", ["{'api_key': ['****'], 'model': 'glm-5.3'}"]),
        ("KeyError: 'weight_scale'", ["KeyError: 'weight_scale'"]),
        ("GET https://me:pass@host/a?token=abc", ["GET https://****@host/a?token=****"]),
    ],
)
def test_a_line_is_safe_to_show(message, lines):
    assert text.lines_of(message, text.Secrets(["hunter2-0451"])) == lines


def test_every_secret_of_the_node_is_masked_although_its_state_is_damaged(tmp_path):
    layout = Layout(tmp_path)
    layout.secrets.mkdir()
    layout.state.write_text("{")
    api.key_file(layout).write_text("main-key")
    api.key_list_file(layout).write_text(
        json.dumps({"format": 1, "keys": {"a": "alices-key"}, "once_named": []})
    )
    (layout.secrets / "tls.key").write_text("-----BEGIN\nMIIEvQIBADAN\n")
    printed = "main-key alices-key MIIEvQIBADAN"
    assert text.lines_of(printed, text.secrets_of(layout)) == ["**** **** ****"]


def test_bytes_that_are_no_text_are_shown():
    own = Journal()
    own.add(1, "50", [0xFF, *b" ok"])
    assert [line.text for line in source(own).before(["rank"], None, 0, 5)[0]] == ["\ufffd ok"]


def test_a_clock_that_was_set_during_this_boot_moves_no_line():
    own = journals("100 0 watch before\n200 0 watch after")[0]
    own.entries[0]["__REALTIME_TIMESTAMP"] = "9000000000"
    assert [line.time for line in source(own).before(["watchdog"], None, 0, 5)[0]] == [100, 200]


def test_following_loses_and_repeats_nothing_through_two_reboots(monkeypatch):
    monkeypatch.setattr(journal, "_BATCH", 2)
    own = journals("10 0 watch a\n11 0 50 b")[0]
    followed = source(own)
    seen, _ = recent.read(followed, recent.Amount(since=None, lines=20))
    # The clock begins too early in each boot.
    for seconds, who, message in zip(
        [12, 0, 1, 0, 1, 2], ["50", "boot"] * 2 + ["50"] * 2, "c-d-ef", strict=True
    ):
        own.add(seconds, who, message)
    followed.offsets["boot"] = own.boot
    for _ in range(4):
        seen += followed.advance()[0]
    assert [line.text for line in seen] == list("abcdef")
