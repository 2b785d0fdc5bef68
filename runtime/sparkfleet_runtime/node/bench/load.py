"""The process in which vLLM's benchmark sends its requests."""

import json
import secrets
import select
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import process
from sparkfleet_runtime.node.layout import USER, Layout
from sparkfleet_runtime.node.serving.client import Server
from sparkfleet_runtime.node.serving.launch import usual_environment
from sparkfleet_runtime.node.state import Launch

IDENTITY: dict[str, Any] = {"user": USER, "group": USER, "extra_groups": []}
_TICK_SECONDS = 5
_VARIABLES = {
    # A CUDA context would take memory that the model has left to the system.
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_PLUGINS": "",
    "OMP_NUM_THREADS": "1",
}


class Load:
    def __init__(self, child: subprocess.Popen[bytes], log: IO[bytes], server: Server) -> None:
        self._child = child
        self._log = log
        self._server = server

    def send(
        self, prompts: list[list[int]], answer_tokens: int, streams: int, tick: Callable[[], None]
    ) -> dict[str, Any]:
        """Returns vLLM's result if every request got its whole answer. Calls `tick` while it waits."""
        assert self._child.stdin
        assert self._child.stdout
        job = {
            "arguments": self._arguments(len(prompts), streams),
            "prompts": prompts,
            "answer_tokens": answer_tokens,
            "key": self._server.key,
        }
        with suppress(BrokenPipeError):  # Its log then says why it has ended.
            self._child.stdin.write(json.dumps(job).encode() + b"\n")
            self._child.stdin.flush()
        while not select.select([self._child.stdout], [], [], _TICK_SECONDS)[0]:
            tick()
        line = self._child.stdout.readline()
        if not line:
            raise SparkfleetError(self._why_ended())
        result: dict[str, Any] = json.loads(line)
        _require_whole_answers(result, answer_tokens)
        return result

    def _arguments(self, requests: int, streams: int) -> list[str]:
        server = self._server
        words = [
            "--backend=openai",
            f"--base-url={server.url}",
            f"--model={server.model}",
            # The prompts are token ids, and the engine counts the tokens of its answers.
            "--skip-tokenizer-init",
            "--dataset-name=custom",
            f"--num-prompts={requests}",
            f"--max-concurrency={streams}",
            "--temperature=0",
            "--ignore-eos",
            # With a new salt, the prefix cache holds nothing of an earlier round or run.
            f"--extra-body={json.dumps({'cache_salt': secrets.token_hex(16)})}",
            "--ready-check-timeout-sec=0",
            "--save-detailed",
            "--disable-tqdm",
        ]
        if server.tls:
            # The address is this node's own, and the certificate is for the name that clients use.
            words.append("--insecure")
        return words

    def _why_ended(self) -> str:
        code = self._child.wait()
        if code < 0:
            return (
                f"vLLM's benchmark was ended by signal {-code}. If memory ran out, the kernel's log says so."
            )
        self._log.seek(0)
        return f"vLLM's benchmark failed:{process.tail(self._log.read().decode(errors='replace'), 8)}"


@contextmanager
def started(layout: Layout, launch: Launch, server: Server, program: str) -> Iterator[Load]:
    """The process stays in the agent's group, which ends when the controller goes away."""
    python = layout.release(launch["release"]) / "venv/bin/python"
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(
            [str(python), "-c", program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            # The lab's variables are left out, since a proxy among them would get the requests and the key.
            env=usual_environment(layout, launch) | _VARIABLES,
            cwd="/",
            **IDENTITY,
        )
        try:
            yield Load(child, log, server)
        finally:
            child.kill()
            child.communicate()


def _require_whole_answers(result: dict[str, Any], answer_tokens: int) -> None:
    """vLLM leaves failed requests out of its figures, and takes an answer that breaks off for a whole one."""
    failures = []
    for error, tokens in zip(result["errors"], result["output_lens"], strict=True):
        if error.strip():
            failures.append(error.strip().splitlines()[-1][:300])
        elif tokens != answer_tokens:
            failures.append(f"the answer ended before its {answer_tokens} tokens")
    if failures:
        raise SparkfleetError(
            f"{len(failures)} of {len(result['errors'])} requests failed, the first with: {failures[0]}. "
            "deploys/status.py tells how the cluster is."
        )
