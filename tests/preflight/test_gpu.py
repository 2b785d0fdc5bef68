"""Asking nvidia-smi, for which a script stands in."""

import os

import pytest

from sparkfleet_runtime.node import process
from sparkfleet_runtime.node.system import gpu


@pytest.fixture
def smi(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "SYSTEM_PATH", str(tmp_path))
    monkeypatch.setattr(gpu, "is_ours", lambda pid: pid == str(os.getpid()))

    def install(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


def test_a_gb10_is_read_whatever_the_locale(smi, monkeypatch):
    monkeypatch.setenv("LC_ALL", "ko_KR.UTF-8")
    smi('[ "$LC_ALL" = C.UTF-8 ] && echo "NVIDIA GB10, 12.1, 580.142"')
    assert gpu.identify() == {
        "state": "ok",
        "error": "",
        "name": "NVIDIA GB10",
        "capability": "12.1",
        "driver": "580.142",
    }


def test_a_missing_and_a_failing_nvidia_smi_are_told_apart(smi):
    assert gpu.identify()["state"] == "missing"
    smi("echo 'No devices were found'; exit 6")
    assert (gpu.identify()["state"], gpu.identify()["error"]) == ("failed", "No devices were found")


def test_one_that_hangs_is_asked_once(smi, monkeypatch, tmp_path):
    monkeypatch.setattr(gpu, "SECONDS", 1)
    smi(f"echo asked >> {tmp_path}/log; exec sleep 30")
    assert gpu.identify()["state"] == "hung"
    assert gpu.usage(None, "cuda")["others"] == []
    assert (tmp_path / "log").read_text() == "asked\n"


def test_our_ranks_and_the_desktop_are_not_other_users(smi):
    rows = [
        f"{os.getpid()}, 65536, VLLM::Worker",
        "7, 170, /usr/libexec/gnome-remote-desktop-daemon",
        "8, [N/A], /a,b/ollama",
    ]
    smi("\n".join(f"echo '{row}'" for row in rows))
    usage = gpu.usage(None, "cuda")
    assert usage["others"] == ["ollama (pid 8)"]
    assert 64 << 30 < usage["ours"] < 72 << 30


def test_what_we_hold_may_be_unknown(smi):
    smi(f"echo '{os.getpid()}, [N/A], VLLM::Worker'")
    assert gpu.usage(None, "cuda")["ours"] is None
