"""What deploys/report.py runs."""

import json
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import click
from gevent.lock import Semaphore
from pyinfra.context import ctx_state

from sparkfleet import console
from sparkfleet.release import command_line
from sparkfleet.remote.parallel import each
from sparkfleet.report import file
from sparkfleet.report.document import FORMAT, Document
from sparkfleet.report.gathering import gather
from sparkfleet.report.reach import reach
from sparkfleet.site.options import pyinfra_options
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.wording import amount, some

_writing = Semaphore()


def write_file() -> NoReturn:
    """Writes the report into the current folder, and ends the run. It takes no lock and changes no host."""
    command_line.take_over()
    if len(command_line.deploy_files()) > 1:
        command_line.refuse("Nothing was changed. Run deploys/report.py by itself, after the other deploys.")
    # pyinfra runs a deploy once for each host. The others wait here until the first has ended the run.
    _writing.acquire()
    try:
        with console.showing_progress("Gathering the report"):
            fleet = reach(ctx_state.get())
            document = Document(fleet, each(fleet.clusters, partial(gather, fleet)))
        report = document.build()
        path = _save(file.encoded(report))
    except (SparkfleetError, OSError) as error:
        command_line.refuse(f"No report was written. {error}")

    if pyinfra_options().get("json_output"):
        click.echo(json.dumps({"format": FORMAT, "path": str(path), "hosts": document.stand_ins}))
    console.conclude("\n".join(_summary(path, report, document)))
    sys.exit(0)


def _save(data: bytes) -> Path:
    try:
        return file.save(data, Path.cwd())
    except OSError as error:
        console.warn(f"this folder cannot take the report: {error.strerror}.")
        return file.save(data, Path(tempfile.gettempdir()))


def _summary(path: Path, report: dict[str, Any], document: Document) -> Iterator[str]:
    hosts = [host for cluster in report["clusters"] for host in cluster["hosts"]]
    yield f"Wrote {path} ({amount(path.stat().st_size)}). Nothing was changed, and nothing was sent."
    yield "In it, " + ", ".join(f"{name} is {alias}" for name, alias in document.stand_ins.items()) + "."

    failed = {check for host in hosts for check, word in host["checks"].items() if word == "failed"}
    if failed:
        yield f"Checks that fail: {', '.join(sorted(failed))}."
    if lost := [host["name"] for host in hosts if host["unreachable"]]:
        yield f"Not reached: {some(lost)}."
    if report["mistakes"] or report["gaps"]:
        yield 'Not all could be looked at. The file says why, under "mistakes" and "gaps".'

    yield (
        "Taken out: keys, tokens and passwords; the names of users, hosts and networks; addresses; serial "
        "numbers; prompts and answers."
    )
    yield "The names of models, patches, files and programs remain. Read the file before you attach it."
