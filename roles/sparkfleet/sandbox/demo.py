"""From nothing to a chat reply, by the commands that an operator would type."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click

from sparkfleet.models import glm
from sparkfleet.sandbox import machine, supplies
from sparkfleet.sandbox.instance import Sandbox
from sparkfleet_runtime.errors import SparkfleetError

_URL = "http://127.0.0.1:8000/v1/chat/completions"
_PROMPT = "Hello!"
_REQUEST = {
    "model": glm.FAMILY.served_name,
    "messages": [{"role": "user", "content": _PROMPT}],
    "max_tokens": 16,
}


def run_demo(sandbox: Sandbox) -> None:
    machine.require()
    _heading("sparkfleet sandbox up")
    supplies.bring_up(sandbox)
    project = supplies.project()
    # Whatever this shell selects, the demo deploys to the sandbox.
    env = sandbox.environment() | {"ANSIBLE_INVENTORY": str(sandbox.inventory)}
    program = _program(sandbox)

    deploy = ["pyinfra", supplies.INVENTORY, supplies.DEPLOY, "-y"]
    _heading(shlex.join(deploy))
    if subprocess.run(sandbox.command(deploy, env), env=env, cwd=project).returncode:
        raise SparkfleetError(
            f"The deploy failed; its output above says why. The hosts are still up: look with "
            f"`{program} sandbox run -- ssh spark-1`, or stop them with `{program} sandbox down`."
        )

    _heading(f"curl {_URL}   # on spark-1")
    click.echo(f"You:   {_PROMPT}")
    click.echo(f"Model: {chat(sandbox, env)!r}\n(The weights are random, so the reply is noise.)")

    click.secho("\nFour hosts are serving at TP4. Look around:", bold=True)
    if project != Path.cwd():
        click.echo(f"  {program} init my-lab && cd my-lab")
    for command in (
        f"pyinfra {supplies.INVENTORY} deploys/status.py",
        f"pyinfra {supplies.INVENTORY} {supplies.DEPLOY} --dry",
        "ssh spark-3 sudo journalctl -u sparkfleet-serve -n 20",
    ):
        click.echo(f"  {program} sandbox run -- {command}")
    click.secho("Stop, and delete the hosts:", bold=True)
    click.echo(f"  {program} sandbox down")


def chat(sandbox: Sandbox, env: dict[str, str]) -> str:
    """The API listens on the head's loopback, so the request is sent from there."""
    curl = ["curl", "--silent", "--show-error", "--fail-with-body", "--max-time", "120", "--json", "@-", _URL]
    command = sandbox.command(["ssh", "spark-1", shlex.join(curl)], env)
    done = subprocess.run(command, env=env, input=json.dumps(_REQUEST), capture_output=True, text=True)
    if done.returncode:
        raise SparkfleetError(
            f"The chat request to spark-1 failed: {machine.tail(done.stderr + done.stdout)}"
        )
    message = json.loads(done.stdout)["choices"][0]["message"]
    # With a reasoning parser, so short a reply may end before the answer begins.
    return str(message.get("content") or message.get("reasoning") or "")


def _program(sandbox: Sandbox) -> str:
    """How this user's shell calls us: `make demo` activates no environment."""
    script = Path(sys.executable).with_name("sparkfleet")
    program = "sparkfleet"
    if shutil.which(program) != str(script):
        inside = script.is_relative_to(Path.cwd()) and supplies.project() == Path.cwd()
        program = shlex.quote(os.path.relpath(script) if inside else str(script))
    return program if sandbox.name == "default" else f"SPARKFLEET_SANDBOX={sandbox.name} {program}"


def _heading(command: str) -> None:
    click.secho(f"\n$ {command}", bold=True)
