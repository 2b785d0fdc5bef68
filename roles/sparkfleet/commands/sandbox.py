"""`sparkfleet sandbox` and `sparkfleet demo`."""

import os
import shutil

import click

from sparkfleet.commands.size import check_hosts
from sparkfleet.sandbox import machine
from sparkfleet.sandbox.image import Image
from sparkfleet.sandbox.instance import Sandbox
from sparkfleet_runtime.errors import InputError, SparkfleetError

_hosts = click.option(
    "--hosts",
    type=int,
    metavar="N",
    callback=check_hosts,
    help="One to eight; hosts beyond N are deleted. By default as many as are up, or else 4.",
)


@click.group()
def sandbox() -> None:
    """Practice hosts on this machine. Needs Linux, and root or sudo.

    SPARKFLEET_SANDBOX=NAME selects another, independent sandbox.
    SPARKFLEET_SANDBOX_MEMORY=GIB sets the cap on its memory.
    """


@sandbox.command()
@_hosts
@click.option(
    "--package", "packages", multiple=True, metavar="NAME", help="Add an apt package to the mirror."
)
@click.option("--bare", is_flag=True, help="Hosts only: fetch no wheels and write no model.")
def up(hosts: int | None, packages: tuple[str, ...], bare: bool) -> None:
    """Start spark-1 to spark-N, ready for deploys/serve.py. Hosts that are running are kept."""
    instance = Sandbox()
    hosts = hosts or instance.size
    if bare:
        instance.ensure_up(hosts, packages)
    else:
        # Imported here: `run` and `down` should not wait for these libraries.
        from sparkfleet.sandbox import supplies

        supplies.bring_up(instance, hosts, packages)
    for host in instance.hosts:
        click.echo(f"{host.name}  {host.address}")
    click.echo(f"Inventory: {instance.inventory}\nTry: sparkfleet sandbox run -- ssh spark-1")


@sandbox.command()
def down() -> None:
    """Stop the hosts and delete their disks. Downloads stay in the cache."""
    machine.require()
    Sandbox().down()
    Image().discard_killed_build()


@sandbox.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...]) -> None:
    """Run COMMAND on the sandbox's network, with its inventory selected.

    \b
      sparkfleet sandbox run -- pyinfra inventories/lab.py deploys/serve.py --dry
      sparkfleet sandbox run -- ssh spark-1 systemctl status
    """
    machine.require()
    instance = Sandbox()
    if not instance.is_up:
        raise SparkfleetError("The sandbox is not up. Start it with `sparkfleet sandbox up`.")
    env = instance.environment()
    if not shutil.which(command[0], path=env["PATH"]):
        raise InputError(f"{command[0]}: no such command on this machine.")
    argv = instance.command(command, env)
    os.execvpe(argv[0], argv, env)


@click.command()
@_hosts
@click.option(
    "--model", metavar="SOURCE", help="A folder, or hf://ORG/NAME. By default a tiny GLM with random weights."
)
def demo(hosts: int | None, model: str | None) -> None:
    """Start the sandbox, deploy a small model to its hosts, and ask it a question.

    \b
      sparkfleet demo
      sparkfleet demo --hosts 3 --model hf://HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from sparkfleet.sandbox.demo import run_demo

    instance = Sandbox()
    run_demo(instance, hosts or instance.size, model)
