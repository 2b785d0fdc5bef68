"""Stand-ins for the three programs that the checks start, which need torch and vLLM.

tests/serving/test_real_engine.py runs the real ones. Each of these notes how it was started, and acts on the
words in the file `faults`, both in the service's home. A .pth file puts them in the real ones' place.
"""

import json
import os
import resource
import socket
import sys
import time
from pathlib import Path

HOME = Path.home()


def intercept():
    words = sys.orig_argv
    if "sparkfleet_runtime.experts" in words:
        finish(backend(begin("backend"), words))
    elif "sparkfleet_runtime.all_reduce" in words:
        finish(all_reduce(begin("all-reduce"), *words[-4:]))
    elif "serve" in words:
        checking = "--skip-tokenizer-init" in words
        faults = begin("engine" if checking else "serve")
        if "no-ninja" in faults and checking:
            finish("FileNotFoundError: no ninja" + "\nshutting down" * 40, 1)
        if "no-drafting" in faults and "--speculative-config" in words:
            finish("NotImplementedError: no kernel verifies drafts", 1)
        os.environ["STANDIN_FLAWS"] = " ".join(faults)


def begin(name):
    faults = HOME.joinpath("faults").read_text().split() if HOME.joinpath("faults").exists() else []
    run = {"name": name, "uid": os.getuid(), "env": dict(os.environ), "argv": sys.orig_argv}
    run["limits"] = [resource.getrlimit(kind) for kind in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE)]
    with HOME.joinpath("runs").open("a") as file:
        print(json.dumps(run), file=file)
    if f"hold-{name}" in faults:
        with socket.create_server(("0.0.0.0", 40404)):
            while f"hold-{name}" in HOME.joinpath("faults").read_text():
                time.sleep(0.05)
    return faults


def finish(text, status=0):
    print(text, flush=True)
    os._exit(status)


def backend(faults, words):
    asked = next(word for word in words if word.startswith("--backend=")).partition("=")[2]
    reasons = []
    for name in ("fused", "exllamav3", "linear", "reference") if asked == "auto" else [asked]:
        ok = name not in faults
        reasons.append(f"{name} is {'right' if ok else 'wrong'}")
        if ok:
            break
    tuning = f"for {socket.gethostname()}" if name == "fused" else None
    return json.dumps(
        {"backend": name, "ok": ok, "error": None, "reason": "; ".join(reasons), "tuning": tuning}
    )


def all_reduce(faults, address, port, rank, size):
    """The ranks really meet, through the firewall."""
    if rank == "0":
        with socket.create_server((address, int(port))) as server:
            met = 1
            while met < int(size):
                met += len(server.accept()[0].recv(1))
    else:
        while (peer := socket.socket()).connect_ex((address, int(port))):
            time.sleep(0.05)
        # It fails only now, or a busy rank 0 could be stopped before it has noted its start.
        if "no-route" in faults:
            finish("NCCL WARN ibv_modify_qp failed", 1)
        peer.sendall(b".")
    network = "Socket" if "tcp" in faults else "IB"
    result = {"correct": "sum" not in faults, "microseconds": 25, "gbits": 13 if "slow" in faults else 150}
    return f"spark:1:1 [0] NCCL INFO Using network {network}\n{json.dumps(result)}"


intercept()
