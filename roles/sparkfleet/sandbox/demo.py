"""From nothing to a model's reply, by the commands that an operator would type."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click

from sparkfleet.sandbox import demo_model, machine, supplies
from sparkfleet.sandbox.demo_model import DemoModel
from sparkfleet.sandbox.instance import Sandbox
from sparkfleet.site.project import find_lab
from sparkfleet.site.settings import Settings
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.state import Launch

_QUESTION = "What is the capital of France?"
_OPENING = "Once upon a time"
_TOKENS = 24


def run_demo(sandbox: Sandbox, hosts: int, source: str | None) -> None:
    machine.require()
    cap = sandbox.check_room(hosts)
    model = demo_model.obtain(source, hosts, cap.memory)
    _heading(f"sparkfleet sandbox up --hosts {hosts}")
    supplies.bring_up(sandbox, hosts, folder=model.folder)
    _deploy(sandbox)
    try_out(sandbox, model)


def try_out(sandbox: Sandbox, model: DemoModel) -> None:
    """Asks the model that the sandbox serves, and says what to try next."""
    launch = _served_launch(sandbox)
    _converse(sandbox, launch, model)
    _say_what_next(sandbox, launch)


def _deploy(sandbox: Sandbox) -> None:
    env = _environment(sandbox)
    deploy = ["pyinfra", supplies.INVENTORY, supplies.DEPLOY, "-y"]
    _heading(shlex.join(deploy))
    if subprocess.run(sandbox.command(deploy, env), env=env, cwd=supplies.project()).returncode:
        program = _program(sandbox)
        raise SparkfleetError(
            f"The deploy failed; its output above says why. The hosts are still up: look with "
            f"`{program} sandbox run -- ssh spark-1`, or stop them with `{program} sandbox down`."
        )


def _served_launch(sandbox: Sandbox) -> Launch:
    path = Layout(Settings.model_fields["root"].default).state
    stored = json.loads(_on_head(sandbox, "Reading the launch", ["sudo", "cat", str(path)]))
    return state.launch_part(stored["current"])


def _converse(sandbox: Sandbox, launch: Launch, model: DemoModel) -> None:
    request: dict[str, object] = {"model": launch["served_name"], "max_tokens": _TOKENS, "temperature": 0}
    if model.takes_chats:
        route, prompt = "chat/completions", _QUESTION
        request["messages"] = [{"role": "user", "content": prompt}]
    else:
        route, prompt = "completions", _OPENING
        request["prompt"] = prompt
    # The API listens on the head's loopback, so the request is sent from there.
    url = f"http://127.0.0.1:{launch['api_port']}/v1/{route}"
    _heading(f"curl {url}   # on spark-1")
    click.echo(f"You:   {prompt}")
    curl = ["curl", "--silent", "--show-error", "--fail-with-body", "--max-time", "300", url]
    curl += ["--json", json.dumps(request), "--header", "@-"]
    # The deploy has taken a key from this variable, if the shell has one.
    key = os.environ.get("SPARKFLEET_API_KEY", "").strip()
    header = f"Authorization: Bearer {key}\n" if key else ""
    choice = json.loads(_on_head(sandbox, "The request", curl, header))["choices"][0]
    if model.takes_chats:
        # With a reasoning parser, so short a reply may end before the answer begins.
        reply = choice["message"].get("content") or choice["message"].get("reasoning") or ""
    else:
        reply = choice["text"]
    click.echo(f"Model: {reply!r}")
    if model.is_random:
        click.echo(
            f"(The weights are random, so the reply is noise. For words, see `{_program(sandbox)} demo -h`.)"
        )
    elif not model.takes_chats:
        click.echo("(It has no chat template, so it goes on with the text.)")


def _say_what_next(sandbox: Sandbox, launch: Launch) -> None:
    program = _program(sandbox)
    click.secho(f"\n{who_serves(launch)} Look around:", bold=True)
    if supplies.project() != find_lab():
        click.echo(f"  {program} init my-lab && cd my-lab")
    elif not _is_at_the_top():
        click.echo(f"  cd {shlex.quote(str(supplies.project()))}")
    for command in (
        f"pyinfra {supplies.INVENTORY} deploys/status.py",
        f"pyinfra {supplies.INVENTORY} {supplies.DEPLOY} --dry",
        f"pyinfra {supplies.INVENTORY} deploys/logs.py",
    ):
        click.echo(f"  {program} sandbox run -- {command}")
    click.secho("Stop, and delete the hosts:", bold=True)
    click.echo(f"  {program} sandbox down")


def who_serves(launch: Launch) -> str:
    hosts = len(launch["addresses"])
    name = launch["served_name"]
    tensor, stages = state.parallelism(launch)
    if hosts == 1:
        return f"One host is serving {name}."
    if stages == 1:
        return f"{hosts} hosts are serving {name} at TP{tensor}."
    each = f", each at TP{tensor}" if tensor > 1 else ""
    return f"{hosts} hosts are serving {name} as a pipeline of {stages} stages{each}."


def _on_head(sandbox: Sandbox, doing: str, argv: list[str], stdin: str = "") -> str:
    env = _environment(sandbox)
    command = sandbox.command(["ssh", "spark-1", shlex.join(argv)], env)
    done = subprocess.run(command, env=env, input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise SparkfleetError(f"{doing} failed on spark-1: {machine.tail(done.stderr + done.stdout)}")
    return done.stdout


def _environment(sandbox: Sandbox) -> dict[str, str]:
    """Whatever this shell selects, the demo deploys to the sandbox."""
    return sandbox.environment() | {"ANSIBLE_INVENTORY": str(sandbox.inventory)}


def _program(sandbox: Sandbox) -> str:
    """How this user's shell calls us: `make demo` activates no environment."""
    script = Path(sys.executable).with_name("sparkfleet")
    program = "sparkfleet"
    if shutil.which(program) != str(script):
        inside = script.is_relative_to(Path.cwd()) and _is_at_the_top()
        program = shlex.quote(os.path.relpath(script) if inside else str(script))
    return program if sandbox.name == "default" else f"SPARKFLEET_SANDBOX={sandbox.name} {program}"


def _is_at_the_top() -> bool:
    return supplies.project().samefile(Path.cwd())


def _heading(command: str) -> None:
    click.secho(f"\n$ {command}", bold=True)
