"""The `sparkfleet` command: assembles the subcommands that the folders offer."""

import errno
import io
import os
import sys
from importlib import import_module
from typing import Any

import click

from sparkfleet import __version__
from sparkfleet.site import secrets
from sparkfleet_runtime.errors import InputError, SparkfleetError

# Imported on use, so that one subcommand does not pay for the others' libraries.
_COMMANDS = {
    "artifact": "sparkfleet.commands.artifact",
    "bump": "sparkfleet.commands.bump",
    "check": "sparkfleet.commands.check",
    "config": "sparkfleet.commands.config",
    "demo": "sparkfleet.commands.sandbox",
    "init": "sparkfleet.commands.init",
    "patch": "sparkfleet.commands.patch",
    "prometheus": "sparkfleet.commands.prometheus",
    "sandbox": "sparkfleet.commands.sandbox",
    "stack": "sparkfleet.commands.stack",
}
# These say that a path in the call is wrong, and not that the machine has failed.
_WRONG_PATH = (errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTDIR)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(import_module(_COMMANDS[cmd_name]), cmd_name)
        return command

    def main(self, *args: Any, **options: Any) -> Any:
        """click itself ends quietly when the reader of a pipe has gone."""
        # A file's name may hold what the terminal's encoding lacks.
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().main(*args, **options)
        except (SparkfleetError, OSError, MemoryError) as error:
            _report(error)
            is_wrong_path = isinstance(error, OSError) and error.errno in _WRONG_PATH
            sys.exit(2 if is_wrong_path or isinstance(error, InputError) else 1)


def _report(error: Exception) -> None:
    message = str(error)
    if isinstance(error, MemoryError):
        message = "this machine ran out of memory. Free some, or raise this command's limit."
    elif isinstance(error, OSError) and error.strerror:
        place = f"{error.filename}: " if error.filename else ""
        message = f"{place}{error.strerror}. Mend that, and run this again."
    _print("", to_stderr=False)
    _print(f"error: {secrets.masked(message)}\n", to_stderr=True)


def _print(text: str, to_stderr: bool) -> None:
    try:
        click.echo(text, nl=False, err=to_stderr)
    except OSError:
        # Python would flush the stream again as it exits, and then complain with a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2 if to_stderr else 1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Takes one to eight DGX Sparks to one vLLM endpoint. These commands touch none of your hosts:

    \b
      sparkfleet demo                      try it on practice hosts
      sparkfleet init my-lab               start a lab for your own
      sparkfleet check                     find the lab's mistakes, as in CI
      sparkfleet config                    see what its settings come to
      sparkfleet artifact check MODEL_DIR  check a model before copying it

    They find the lab from any folder inside it. Whatever does touch your hosts is a pyinfra deploy, run at
    the lab's top:

    \b
      pyinfra inventories/lab.py deploys/serve.py --dry
      pyinfra inventories/lab.py deploys/serve.py
      pyinfra inventories/lab.py deploys/status.py
    """


if __name__ == "__main__":
    main()
