"""The file itself: as it is written, and as a replay reads a stranger's."""

import json
from copy import deepcopy

import pytest

from sparkfleet.report import file, records
from sparkfleet_runtime.errors import SparkfleetError
from tests.report import recording

PORT = {"name": "enp1s0f0np0", "socket": "p0", "mtu": 9000, "up": True, "carrier": True, "addresses": []}
RDMA = {"name": "rocep1s0f0", "firmware": "28.45.4028", "state": "4: ACTIVE", "gids": []}
DEVICE = {"address": "0000:01:00.0", "attributes": {}, "is_virtual": False, "nets": [], "rdma": [RDMA]}
HARDWARE = {
    **dict.fromkeys(("dgx_release", "driver_module", "reboot_for", "next_boot", "watchdog")),
    **{name: {} for name in ("os_release", "memory", "nvidia_smi", "packages", "own_files")},
    "kernel": "6.17.0-1032-nvidia",
    "kernel_flags": "ro",
    "nvcc": {"status": 127, "text": ""},
    "held": [],
    "pci": [DEVICE],
}
FABRIC = {
    "restricts_arp": False,
    "ports": [PORT],
    "routes": [],
    "own_netplan": {},
    "other_netplans": [],
    "cables": {},
    "echoes": {},
}
HOST = {"name": "host-1", "settings": {}, "checks": {}, "hardware": HARDWARE, "fabric": FABRIC}


def report_of(hosts):
    return {"format": 1, "clusters": [{"stack": None, "fabric_subnet": None, "hosts": hosts}]}


def test_no_report_takes_the_place_of_another(tmp_path):
    paths = [file.save(bytes([number]), tmp_path) for number in range(5)]
    assert [path.read_bytes() for path in paths] == [bytes([number]) for number in range(5)]


def test_a_large_fleets_logs_are_shortened_from_their_start():
    logs = {f"log {number}": [*["x" * 400] * 95, "the end"] for number in range(20)}
    data = file.encoded(report_of([deepcopy(HOST | {"logs": logs}) for _ in range(8)]))
    assert len(data) <= file.MOST_BYTES
    report = json.loads(data)
    assert report["shortened"] and report["clusters"][0]["hosts"][7]["logs"]["log 19"][-1] == "the end"


def test_a_check_has_failed_if_it_has_run_since_its_last_pass():
    passed = {"backend-1f": {"text": "reads 201 GB/s"}, "all-reduce-2e": {"text": "over RDMA"}}
    stored = {
        "records": {"releases/abc/checks.json": {"text": json.dumps({"passed": passed}), "written": 20}},
        "logs_written": {"check-backend.log": 10, "check-all-reduce.log": 30, "check-engine.log": 40},
    }
    found = records.verdicts(stored, is_checking=True)
    assert {check: verdict.word for check, verdict in found.items()} == {
        "flags": "not run",
        "backend": "passed",
        "all-reduce": "failed",
        "engine": "not run",
    }
    assert found["backend"].detail == "release abc: reads 201 GB/s"


def test_the_known_answers_count_as_checks():
    findings = [
        {"name": "answers", "passed": "chat", "detail": "right"},
        {"name": "needle", "passed": "chat", "detail": "found"},
        {"name": "tool-call", "passed": None, "detail": "no parser"},
    ]
    texts = {
        "state.json": json.dumps({"current": {"findings": findings}}),
        "proof.json": "{damaged",
        "/run/sparkfleet/trial.json": json.dumps({"verdict": {"reason": "it is lost [check: needle]"}}),
    }
    stored = {
        "records": {name: {"text": text, "written": 1} for name, text in texts.items()},
        "logs_written": {},
    }
    found = records.verdicts(stored, is_checking=False)
    assert [found[finding["name"]].word for finding in findings] == ["passed", "failed", "not run"]


@pytest.mark.parametrize(
    ("place", "value"),
    [
        (("fabric", "ports", 0, "name"), "eth1\nlink delete eth0"),
        (("fabric", "ports", 0, "name"), "eth1\n"),
        (("fabric", "ports", 0, "addresses"), ["10.0.0.1/24 dev lo"]),
        (("fabric", "routes"), [{"to": "default via 10.0.0.1", "dev": "eth0"}]),
        (("hardware", "pci", 0, "address"), "../../etc"),
        (("hardware", "pci", 0, "attributes"), {"../vendor": "1"}),
        (("hardware", "pci", 0, "rdma", 0, "name"), "/etc/passwd"),
        (("hardware", "os_release"), {"NAME": "$(true)"}),
        (("hardware", "packages"), {"../x": "1"}),
    ],
)
def test_a_replay_refuses_a_name_that_is_more_than_a_name(tmp_path, place, value):
    path = tmp_path / "report.json"
    path.write_text(json.dumps(report_of([HOST])))
    assert recording.load(path).hosts[0].fabric.ports[0].name == PORT["name"]

    host = parent = deepcopy(HOST)
    for key in place[:-1]:
        parent = parent[key]
    parent[place[-1]] = value
    path.write_text(json.dumps(report_of([host])))
    with pytest.raises(SparkfleetError, match=rf"hosts\.0\.{place[0]}\..* is not as a report has it"):
        recording.load(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Here is my report:", "is no report"),
        ("[" * 100_000, "is no report"),
        ('{"format": 2}', "has format 2"),
        (" " * (9 << 20), "larger than any report"),
        (json.dumps(report_of([HOST | {"hardware": None}])), "no host was reached"),
    ],
    ids=["prose", "nested", "newer", "huge", "unreached"],
)
def test_a_replay_says_why_it_cannot_use_a_file(tmp_path, content, message):
    (tmp_path / "report.json").write_text(content)
    with pytest.raises(SparkfleetError, match=message):
        recording.load(tmp_path / "report.json")
