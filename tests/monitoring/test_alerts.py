"""The alert rules, as promtool evaluates them. Each story names all that may fire, at any minute of it."""

import pytest
import yaml

from sparkfleet.monitoring.prometheus import ALERTS
from sparkfleet_runtime.node.monitoring.metrics import MEANINGS, PHASES
from tests.monitoring.programs import promtool

MINUTES = 40
GIB = 2**30


def node(**changes):
    """What one node says in one minute."""
    well = {"phase": "serving", "restarts": 0, "release": "r1", "memory": 9 * GIB}
    return well | {"stopped": 0, "watchdog": 1, "link": 1, "rdma": 1, "serial": 7} | changes


OFF = None
STOPPED = node(phase="stopped", stopped=1)
WELL = (node(), node())


def both(**changes):
    return node(**changes), node(**changes)


# From each minute on, what rank 0 and a worker say. Then what fires.
STORIES = {
    "all is well": ({}, []),
    "a long switch": (
        {5: (node(phase="switching", release="r2"), node()), 30: both(release="r2")},
        [],
    ),
    "a stop": ({5: (STOPPED, STOPPED)}, []),
    "a stop that reached one node": ({5: (node(phase="waiting"), STOPPED)}, []),
    "a stopped host has left, and the rest fail": (
        {0: (node(), STOPPED | {"serial": 5}), 5: (node(phase="waiting"), STOPPED | {"serial": 5})},
        ["Down"],
    ),
    "a stop, and the hosts are switched off": (
        {5: (STOPPED, STOPPED), 7: (STOPPED | {"link": 0}, OFF), 12: (OFF, OFF)},
        [],
    ),
    "a crash after a stop and a start": (
        {5: (STOPPED, STOPPED), 7: WELL, 12: (OFF, OFF)},
        ["Down", "NodeDown"],
    ),
    "a scrape is missed": ({5: (OFF, node()), 6: WELL}, []),
    "a slow restart": ({5: both(phase="starting", restarts=1), 15: both(restarts=1)}, ["Down"]),
    "two quick restarts": ({5: both(restarts=1), 20: both(restarts=2)}, []),
    "three": ({5: both(restarts=1), 10: both(restarts=2), 20: both(restarts=3)}, ["RestartingOften"]),
    "three, around a reboot": ({5: both(restarts=2), 10: WELL, 20: both(restarts=1)}, ["RestartingOften"]),
    "it gives up": ({5: both(phase="down")}, ["Down", "GaveUp"]),
    "a worker dies": ({5: (node(phase="waiting"), OFF)}, ["Down", "NodeDown"]),
    "rank 0 dies": ({5: (OFF, node())}, ["Down", "NodeDown"]),
    "a worker's watchdog dies": ({5: (node(), node(watchdog=0))}, ["WatchdogDown"]),
    "a twin has no carrier": ({5: (node(), node(link=0, rdma=0))}, ["LinkDown"]),
    "a twin has no RoCE": ({5: (node(), node(rdma=0))}, ["LinkDown"]),
    "memory is short for a moment": ({5: both(memory=GIB), 8: WELL}, []),
    "memory stays short": ({5: (node(), node(memory=GIB))}, ["LowMemory"]),
    "a worker has another release": ({5: (node(), node(release="r0"))}, ["MixedReleases"]),
}


def samples(said, is_head):
    if said is OFF:
        return {'up{job="sparkfleet",': 0}
    found = {
        'up{job="sparkfleet",': 1,
        "sparkfleet_stopped{": said["stopped"],
        "sparkfleet_record_serial{": said["serial"],
        "sparkfleet_memory_available_bytes{": said["memory"],
        f'sparkfleet_launch_info{{release="{said["release"]}",': 1,
        'sparkfleet_link_up{address="192.0.2.1",': said["link"],
        'sparkfleet_link_rdma_up{address="192.0.2.1",': said["rdma"],
    }
    if not said["stopped"]:
        found["sparkfleet_watchdog_up{"] = said["watchdog"]
    if is_head:
        found["sparkfleet_restarts_total{"] = said["restarts"]
        found |= {f'sparkfleet_phase{{phase="{name}",': int(name == said["phase"]) for name in PHASES}
    return found


def series(cluster, story):
    story = {0: WELL} | story
    for rank in (0, 1):
        minutes = [
            samples(story[max(m for m in story if m <= now)][rank], not rank) for now in range(MINUTES)
        ]
        for start in {start for minute in minutes for start in minute}:
            assert start.partition("{")[0] in ("up", *MEANINGS)
            values = " ".join(str(minute.get(start, "stale")) for minute in minutes)
            yield {"series": f'{start}cluster="{cluster}",host="{cluster}-{rank}"}}', "values": values}


def judge(folder, stories, **options):
    """The stories are clusters that one Prometheus watches, so none may silence or alarm another."""
    fired = f'count by (cluster, alertname) (count_over_time(ALERTS{{alertstate="firing"}}[{MINUTES}m])) ^ 0'
    expected = [
        {"labels": f'{{cluster="{name}",alertname="Sparkfleet{alert}"}}', "value": 1}
        for name, (_, alerts) in stories.items()
        for alert in alerts
    ]
    test = {
        "interval": "1m",
        "input_series": [found for name, (story, _) in stories.items() for found in series(name, story)],
        "promql_expr_test": [{"expr": fired, "eval_time": f"{MINUTES - 1}m", "exp_samples": expected}],
    }
    (folder / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [test]}))
    return promtool("test", "rules", folder / "test.yml", **options)


@pytest.mark.slow
def test_each_story_fires_its_alerts_and_no_others(tmp_path):
    assert "SUCCESS" in judge(tmp_path, STORIES)
    rules = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
    tried = {f"Sparkfleet{alert}" for _, alerts in STORIES.values() for alert in alerts}
    assert tried == {rule["alert"] for rule in rules if "alert" in rule}


@pytest.mark.slow
def test_an_alert_that_is_not_expected_is_noticed(tmp_path):
    assert "SparkfleetNodeDown" in judge(tmp_path, {"lab": ({5: (OFF, OFF)}, ["Down"])}, ok=False)
