"""`sparkfleet patch`."""

import json
import os
import platform
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import click

from sparkfleet.commands.options import json_option
from sparkfleet.patches.kinds.catalog import (
    bundled_names,
    load_bundled,
    load_file,
    means_bundled,
    switched_on,
)
from sparkfleet.patches.kinds.options import TIME_LIMIT, Options
from sparkfleet.patches.kinds.scripts import environment
from sparkfleet.patches.kinds.scripts.script import Script
from sparkfleet.patches.local import actions
from sparkfleet.patches.planning.planner import MACHINES, Series
from sparkfleet.patches.planning.report import details, table
from sparkfleet.patches.tree.git import unified_diff
from sparkfleet.patches.tree.views import open_tree
from sparkfleet.patches.verdicts import Patch
from sparkfleet_runtime.errors import InputError

_ON_A_STACK = ("add", "edit", "save")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self.commands, *_ON_A_STACK]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _ON_A_STACK:
            return self.commands.get(cmd_name)
        # On use, so that checking a local tree does not wait for what a stack needs.
        command: click.Command = getattr(import_module("sparkfleet.commands.stack_patches"), cmd_name)
        return command


@click.group(cls=_Commands)
def patch() -> None:
    """Check, show, apply or revert patches on a local tree. Add, edit and save those of a stack.

    ROOT is the folder that holds the package: a checkout, an unpacked wheel or site-packages. For check and
    diff it may also be a wheel or an sdist. PATCH is a bundled name, a unified diff, a Python or shell
    script, a folder with a run.sh, or a folder of files that overlays the package.
    """


def _subcommand(name: str, work: Callable[[Path, list[Patch], str], Series], summary: str) -> None:
    @patch.command(name, help=summary, epilog=f"Bundled: {', '.join(bundled_names())}.")
    @click.argument("root", type=click.Path(path_type=Path))
    @click.argument("names", metavar="PATCH...", nargs=-1, required=True)
    @click.option(
        "--machine",
        type=click.Choice(["aarch64", "arm64", "x86_64", "amd64"], case_sensitive=False),
        help="The target's architecture.  [default: this machine's]",
    )
    @click.option(
        "--subdir", default="", help="The subfolder of ROOT that scripts and diffs take as their root."
    )
    @click.option(
        "--timeout",
        type=click.FloatRange(0, 86400, min_open=True),
        default=TIME_LIMIT,
        help=f"Seconds that a script may run.  [default: {TIME_LIMIT:g}]",
    )
    @click.option(
        "--env",
        "variables",
        metavar="NAME[=VALUE]",
        multiple=True,
        help="A variable for scripts, which inherit only what is plainly a switch.",
    )
    @click.option(
        "--arg",
        "arguments",
        metavar="WORD",
        multiple=True,
        help="An argument for scripts, in place of those that sparkfleet would give.",
    )
    @click.option("--reverse", "-R", is_flag=True, help="The diffs are meant for `patch -R`.")
    @click.option(
        "--accept",
        metavar="ID",
        multiple=True,
        help="Accept the placement that a conflict shows with this id.",
    )
    @json_option
    def command(
        root: Path,
        names: tuple[str, ...],
        machine: str | None,
        subdir: str,
        timeout: float,
        variables: tuple[str, ...],
        arguments: tuple[str, ...],
        reverse: bool,
        accept: tuple[str, ...],
        as_json: bool,
    ) -> None:
        options = Options(
            subdir=subdir,
            env=_variables(variables),
            args=arguments or None,
            time_limit=timeout,
            reverse=reverse,
            accept=tuple(id.strip().lower() for id in accept),
        )
        patches = [_load(text, options) for text in names]
        patches += [p for p in switched_on() if p not in patches and open_tree(root).has_folder(p.package)]
        machine = machine or platform.machine()
        series = work(root, patches, MACHINES.get(machine, machine))
        _show(name, series, as_json)
        raise SystemExit(0 if series.fits else 1)


def _variables(words: tuple[str, ...]) -> dict[str, str]:
    given = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not name.isidentifier():
            raise InputError("--env takes NAME or NAME=VALUE, such as --env ENABLE_TUNING=1.")
        if not equals and name not in os.environ:
            raise InputError(f"--env {name}: that variable is not set. Set it, or write --env {name}=VALUE.")
        given[name] = value if equals else os.environ[name]
    return given


def _load(text: str, options: Options) -> Patch:
    path = Path(os.path.expanduser(text))
    if means_bundled(text, path):
        return load_bundled(text)
    loaded = load_file(path, text, options)
    if not isinstance(loaded, Script):
        return loaded
    inherited, doubtful = environment.from_shell(os.environ, loaded.source)
    withheld = tuple(name for name in doubtful if name not in options.env)
    return replace(loaded, env={**inherited, **options.env}, withheld=withheld)


def _show(command: str, series: Series, as_json: bool) -> None:
    changes = series.changes if series.fits else {}
    writes = command in ("apply", "revert")
    if as_json:
        result = {"ok": series.fits, "patches": [outcome.as_json() for outcome in series.outcomes]}
        if command == "diff":
            result["diff"] = unified_diff(changes).decode(errors="replace")
        click.echo(json.dumps(result | ({"written": sorted(changes)} if writes else {})))
        return
    # Beside a diff, all else goes to standard error, so that the output can be piped to `git apply`.
    click.echo(table((o.name, o.verdict.value, o.reason) for o in series.outcomes), err=command == "diff")
    if shown := details(series.outcomes):
        click.echo(f"\n{shown}\n", err=command == "diff")
    if command == "diff":
        click.echo(unified_diff(changes), nl=False)
    elif writes and changes:
        verb = "Changed" if command == "apply" else "Restored"
        click.echo(f"{verb} {len(changes)} file{'s' * (len(changes) > 1)}.")
    elif writes:
        click.echo("Nothing to change." if series.fits else "Nothing was written.")


_subcommand("check", actions.check, "Give each patch's verdict. Writes nothing.")
_subcommand("diff", actions.check, "Print what apply would change, as `git apply` takes it.")
_subcommand("apply", actions.apply, "Apply the whole series or, if one patch conflicts, none of it.")
_subcommand("revert", actions.revert, "Restore the files that these patches changed, byte for byte.")
