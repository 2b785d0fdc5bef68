"""The `sparkfleet` command: assembles the subcommands that the folders offer."""

from importlib import import_module

import click

from sparkfleet_runtime.errors import InputError, SparkfleetError

# Imported on use, so that one subcommand does not pay for the others' libraries.
_COMMANDS = {
    "artifact": "sparkfleet.artifacts.cli",
    "bump": "sparkfleet.patches.cli",
    "demo": "sparkfleet.sandbox.cli",
    "init": "sparkfleet.site.cli",
    "patch": "sparkfleet.patches.cli",
    "sandbox": "sparkfleet.sandbox.cli",
    "stack": "sparkfleet.sources.cli",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(import_module(_COMMANDS[cmd_name]), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except (SparkfleetError, OSError) as error:
            click.echo(f"error: {error}", err=True)
            ctx.exit(2 if isinstance(error, InputError) else 1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="sparkfleet")
def main() -> None:
    """Takes four DGX Sparks to one vLLM endpoint. These commands touch none of your hosts:

    \b
      sparkfleet demo                      try it on four practice hosts
      sparkfleet init my-lab               start a project for your own
      sparkfleet artifact check MODEL_DIR  check a model before copying it

    Whatever does touch them is a pyinfra deploy, run in the project:

    \b
      pyinfra inventories/lab.py deploys/serve.py --dry
      pyinfra inventories/lab.py deploys/serve.py
      pyinfra inventories/lab.py deploys/status.py
    """


if __name__ == "__main__":
    main()
