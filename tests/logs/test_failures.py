"""The last failure and its first cause. The ranks' lines have the shape of vLLM 0.32's."""

import pytest

from sparkfleet.logs.failure import last_failure
from tests.logs.pretend import source
from tests.logs.story import failing, journals, printed, serving, start, stop, traceback

HUNG = "the engine hung, and no rank stands out: no token for 48 s (no answer)"
EXITED = "rank 1 exited with status 1"
LOST = "rank 1 was stopped, or its node rebooted"
RESET = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.78.0.12]:5323."
CUDA = "torch.AcceleratorError: CUDA error: an illegal memory access was encountered"
XID = "NVRM: Xid (PCI:000f:01:00): 31, pid=61, name=VLLM::Worker, MMU Fault"
OOM = "Out of memory: Killed process 61 (VLLM::Worker) total-vm:9kB"
DIED = "Worker proc VllmWorker-1 died unexpectedly (exit code: -9), shutting down executor."
KILLED = "sparkfleet-serve.service: Main process exited, code=killed, status=9/KILL"
NO_HEAD = "rank 0's watchdog cannot be reached at 10.78.0.11:29600"
TRIAL = "the trial of release 8c8b has ended as failed"
UP = serving(10)


def worker(seconds, *exceptions, rank=1, **options):
    return printed(seconds, rank, 61, traceback(*exceptions), f"Worker_TP{rank}", **options)


def peers(seconds):
    """What rank 0's processes print when another rank has gone."""
    dead = "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue."
    failed = "RuntimeError: Engine core initialization failed. See root cause above."
    core = printed(
        seconds, 0, 52, traceback(f"RuntimeError: Worker failed with error '{RESET}'"), "EngineCore"
    )
    api = printed(seconds, 0, 50, traceback(dead), "APIServer") + printed(seconds, 0, 50, traceback(failed))
    return worker(seconds, RESET, rank=0) + core + api


def mixed(first, second):
    """Two processes that write at once."""
    pairs = zip(first.split("\n"), second.split("\n"), strict=True)
    return "\n".join(line for pair in pairs for line in pair)


def find(story, ranks=(0, 1), since=None, around=20):
    written = journals(story)
    return last_failure("lab", [source(written[rank], rank) for rank in ranks], since, around).failure


CAUSES = {
    "the root of a chain, before a hang": (
        UP + worker(952, "KeyError: 'scale'", "RuntimeError: no step") + failing(1000, HUNG),
        "spark-2: KeyError: 'scale'",
    ),
    "a worker that fails to start, although its peer logs first": (
        start(990) + peers(997) + worker(998, "ValueError: bad shape") + failing(1000, EXITED),
        "spark-2: ValueError: bad shape",
    ),
    "an error early in a long start": (
        start(10) + worker(20, "OSError: no shard") + failing(1000, "no completion within the timeout"),
        "spark-2: OSError: no shard",
    ),
    "tracebacks that are mixed": (
        UP + mixed(worker(998, CUDA), printed(998, 1, 60, traceback(RESET))) + failing(1000, EXITED),
        f"spark-2: {CUDA}",
    ),
    "an Xid before the CUDA error": (
        f"{UP}\n997 1 kernel {XID}" + worker(998, CUDA) + peers(999) + failing(1000, EXITED),
        f"spark-2: {XID}",
    ),
    "the OOM killer, logged after the worker's death": (
        UP + printed(997, 1, 60, DIED, "MainProcess") + f"\n998 1 kernel {OOM}" + failing(1000, EXITED),
        f"spark-2: {OOM}",
    ),
    "a worker that was killed": (
        UP + peers(997) + printed(998, 1, 60, DIED, "MainProcess") + failing(1000, EXITED),
        f"spark-2: {DIED}",
    ),
    "a rank that was killed": (
        UP + peers(997) + f"\n999 1 systemd {KILLED}" + failing(1000, "rank 1 was ended by signal 9"),
        f"spark-2: {KILLED}",
    ),
    "an NCCL error, not its peer's": (
        UP
        + worker(997, "RuntimeError: NCCL error: remote process exited or there was a network error", rank=0)
        + worker(998, "RuntimeError: NCCL error: unhandled system error")
        + failing(1000, EXITED),
        "spark-2: RuntimeError: NCCL error: unhandled system error",
    ),
    "a crash in C++": (
        UP + printed(998, 1, 61, "  what():  CUDA error: misaligned address") + failing(1000, EXITED),
        "spark-2: what():  CUDA error: misaligned address",
    ),
    "our own refusal to start": (
        start(998) + printed(999, 1, 60, "error: release 8c8b has changed.") + failing(1000, EXITED),
        "spark-2: error: release 8c8b has changed.",
    ),
    "not a bad request that the server outlived": (
        UP
        + printed(960, 0, 50, traceback("ValueError: bad request"), "APIServer")
        + printed(970, 0, 50, 'INFO:     127.0.0.1:4 - "GET /metrics HTTP/1.1" 200 OK')
        + worker(998, CUDA)
        + failing(1000, EXITED),
        f"spark-2: {CUDA}",
    ),
    "not a plugin that the start did without": (
        start(900)
        + worker(910, "ImportError: no plugin")
        + printed(930, 1, 61, "Loading weights took 20 s", "Worker_TP1", "INFO")
        + worker(998, "torch.OutOfMemoryError: CUDA out of memory.")
        + failing(1000, EXITED),
        "spark-2: torch.OutOfMemoryError: CUDA out of memory.",
    ),
    "not an old error, a warning, a destructor or the driver's chatter": (
        UP
        + worker(100, "ValueError: long ago")
        + worker(990, "ValueError: only a warning", level="WARNING")
        + printed(991, 1, 61, f"Exception ignored in: <function f>\n{traceback('KeyError: 1')}")
        + "\n992 1 kernel NVRM: Check failed: Out of memory [NV_ERR_NO_MEMORY] (0x00000051)"
        + failing(1000, HUNG),
        f"spark-1: {HUNG}",
    ),
    "the last of a crash loop": (
        start(990)
        + worker(991, "ValueError: first")
        + failing(992, EXITED)
        + start(994, f"; failure 1: {EXITED}")
        + worker(995, "ValueError: second")
        + failing(996, EXITED),
        "spark-2: ValueError: second",
    ),
    "a failed upgrade that was undone": (
        UP
        + stop(900, 0)
        + stop(900, 1)
        + start(901)
        + worker(910, "NameError: typo")
        + failing(912, EXITED)
        + f"\n913 0 watch {TRIAL}: {EXITED}"
        + serving(914),
        "spark-2: NameError: typo",
    ),
    "a trial with wrong answers": (
        f"{UP}\n40 0 watch {TRIAL}: the model answers wrongly" + stop(41, 0, "stopped") + stop(41, 1),
        f"spark-1: {TRIAL}: the model answers wrongly",
    ),
    "a failure before a planned stop and a reboot": (
        UP
        + worker(998, CUDA)
        + failing(1000, EXITED)
        + serving(1002)
        + stop(2000, 0, "stopped")
        + stop(2000, 1, "stopped")
        + "\n3000 0 boot\n3000 1 boot\n3001 0 watch stopped",
        f"spark-2: {CUDA}",
    ),
    "a worker that lost power": (
        UP + peers(900) + "\n998 1 boot\n999 1 init Started sparkfleet-watch.service" + failing(1000, LOST),
        "spark-2: the node lost power, froze or was reset: its journal ends with no shutdown",
    ),
    "rank 0 rebooted, which no watchdog calls a failure": (
        UP + "\n900 0 init Stopped sparkfleet-watch.service\n950 0 boot" + stop(930, 1) + serving(960),
        "spark-1: the node was rebooted or shut down while its rank ran",
    ),
    "a pulled cable": (
        UP + peers(990) + failing(1000, "the node of rank 1 stopped answering", counts=False),
        "spark-1: the node of rank 1 stopped answering",
    ),
    "0.1.0's watchdog": (
        UP
        + worker(998, CUDA)
        + f"""
        999 1 watch exited with status 1
        1000 0 watch rank is pid 510; cluster down; failure 1: {EXITED}
        1001 0 watch idle; cluster down; failure 1: {EXITED}""",
        f"spark-2: {CUDA}",
    ),
}


@pytest.mark.parametrize(("story", "expected"), CAUSES.values(), ids=CAUSES)
def test_the_first_cause(story, expected):
    cause = find(story).cause
    assert f"{cause.line.host}: {cause.text}" == expected


PLANNED = {
    "nothing has run": "",
    "it serves": UP + worker(100, "ValueError: outlived"),
    "stop.py": UP + stop(900, 0, "stopped") + stop(900, 1, "stopped"),
    "stop.py reaches the worker first": UP + stop(899, 1, "stopped") + failing(900, LOST),
    "an upgrade, in which a worker misses rank 0": (
        UP + worker(899, RESET) + "\n899.5 1 watch rank exited with status 1" + stop(900, 0) + serving(901)
    ),
    "stop.py during a trial": f"{start(10)}\n20 0 watch {TRIAL}: the cluster was stopped",
    "a reboot while stopped": UP + stop(900, 0, "stopped") + "\n950 0 boot\n951 0 watch stopped",
}


@pytest.mark.parametrize("story", PLANNED.values(), ids=PLANNED)
def test_what_is_no_failure(story):
    assert find(story) is None


def test_a_failure_has_its_time_its_chain_and_the_lines_around_it():
    chatter = "".join(printed(900 + number, 0, 50, f"line {number}") for number in range(50))
    said = f"; failure 1: {HUNG}"
    healing = f"{start(1002, said)}\n1030 0 watch rank is pid 1502; cluster serving"
    story = UP + chatter + worker(952, "KeyError: 1", "RuntimeError: 2") + failing(1000, HUNG) + healing
    found = find(story, around=2)
    assert (found.incident.time, found.incident.healed) == (1000, 1030)
    assert (found.cause.process, found.cause.place) == ("Worker_TP1", "vllm/worker.py:10, in step")
    assert found.cause.led_to == "RuntimeError: 2"
    assert [line.text for line in found.lines[:2]] == ["line 48", "line 49"]
    assert found.lines[-3].text.endswith("RuntimeError: 2")
    assert found.lines[-2].text == f"rank is pid 500{said}"
    assert find(story, since=1001) is None


def test_a_worker_speaks_for_a_rank_0_that_is_gone():
    silence = f"\n900 1 watch rank is pid 610; {NO_HEAD}"
    for ending in (silence, silence + stop(930, 1), stop(930, 1, f"idle; {NO_HEAD}")):
        assert find(UP + ending, ranks=[1]).cause.text == NO_HEAD
    assert find(f"{UP}{silence}\n905 1 watch rank is pid 610", ranks=[1]) is None


def test_a_reboot_does_not_make_an_old_trial_fail_again():
    forgotten = f"{TRIAL}: the node of rank 0 restarted, or the deploy ended before the trial began"
    story = start(10) + worker(20, CUDA) + failing(21, EXITED) + f"\n22 0 watch {TRIAL}: {EXITED}"
    assert find(f"{story}\n900 0 boot\n901 0 watch {forgotten}").cause.text == CUDA
