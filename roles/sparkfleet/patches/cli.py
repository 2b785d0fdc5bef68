"""`sparkfleet patch` and `sparkfleet bump`."""

import json
import os
import platform
from collections.abc import Callable
from pathlib import Path

import click

from sparkfleet.patches import local
from sparkfleet.patches.catalog import bundled_names, load_bundled, load_file, switched_on
from sparkfleet.patches.git import unified_diff
from sparkfleet.patches.planner import Series
from sparkfleet.patches.report import table
from sparkfleet.patches.scripts import TIME_LIMIT
from sparkfleet.patches.trees import open_tree
from sparkfleet.patches.verdicts import Patch

_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead.")


@click.group()
def patch() -> None:
    """Check, show, apply or revert patches on a local tree.

    ROOT is the folder that holds the package: a checkout, an unpacked wheel or site-packages. For check and
    diff it may also be a wheel or an sdist. PATCH is a bundled name, a unified diff or a Python script.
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
    @_json
    def command(
        root: Path, names: tuple[str, ...], machine: str | None, subdir: str, timeout: float, as_json: bool
    ) -> None:
        patches = [_load(text, subdir, timeout) for text in names]
        patches += [p for p in switched_on() if p not in patches and open_tree(root).has_folder(p.package)]
        series = work(root, patches, machine or platform.machine())
        _show(name, series, as_json)
        raise SystemExit(0 if series.fits else 1)


def _load(text: str, subdir: str, timeout: float) -> Patch:
    path = Path(text).expanduser()
    if text.lower() in bundled_names() or not (path.suffix or "/" in text or path.exists()):
        return load_bundled(text)
    return load_file(path, text, subdir, os.environ, timeout)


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
    if command == "diff":
        click.echo(unified_diff(changes), nl=False)
    elif writes and changes:
        verb = "Changed" if command == "apply" else "Restored"
        click.echo(f"{verb} {len(changes)} file{'s' * (len(changes) > 1)}.")
    elif writes:
        click.echo("Nothing to change." if series.fits else "Nothing was written.")


_subcommand("check", local.check, "Give each patch's verdict. Writes nothing.")
_subcommand("diff", local.check, "Print what apply would change, as `git apply` takes it.")
_subcommand("apply", local.apply, "Apply the whole series or, if one patch conflicts, none of it.")
_subcommand("revert", local.revert, "Restore the files that these patches changed, byte for byte.")


@click.command()
@click.argument("pins", metavar="NAME==VERSION...", nargs=-1, required=True)
@click.option(
    "--stack", "name", default="gb10", show_default=True, help="A name in inventories/stacks, or a path."
)
@click.option("--write", is_flag=True, help="If all is well, update the stack and its lock.")
@_json
def bump(pins: tuple[str, ...], name: str, write: bool, as_json: bool) -> None:
    """Show what other pins would move, and whether the patches and the plugin still fit. Touches no host.

    NAME is one of the stack's sources, or is in its `requires`. A git source takes NAME==COMMIT.
    """
    # Imported here, so that `patch` does not wait for pydantic.
    from sparkfleet.patches.bumps import try_bump
    from sparkfleet.site.stack import find_stack

    result = try_bump(find_stack(name, to_write=write), pins)
    written = write and not result.problems
    if written:
        result.write()
    if as_json:
        click.echo(json.dumps(result.as_json() | {"written": written}))
    else:
        stack = result.candidate
        hint = "" if result.problems else f" --write updates {stack.path.name} and its lock."
        ending = f"Updated {stack.path} and its lock." if written else f"Nothing was written.{hint}"
        click.echo(f"{result.as_text()}\n\n{ending}")
    raise SystemExit(1 if result.problems else 0)
