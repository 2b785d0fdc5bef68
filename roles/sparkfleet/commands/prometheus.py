"""`sparkfleet prometheus`."""

import os
import shlex
from pathlib import Path

import click

from sparkfleet.commands.lab.entering import entered_lab


@click.command()
@click.argument("inventory", required=False)
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder to write to.  [default: prometheus, in the lab]",
)
def prometheus(inventory: str | None, output: Path | None) -> None:
    """Write Prometheus's configuration and alerts.

    They cover each cluster that has a sparkfleet_metrics_key. The keys go into files of their own, which
    only you can read and git ignores. Run it again when the hosts, a key or the certificate change.

    INVENTORY is a name in the lab's inventories/, or the path of an inventory file. By default it is the
    lab's only one, or else `lab`.

    \b
      sparkfleet prometheus
      prometheus --config.file=prometheus/sparkfleet.yml
    """
    here = Path.cwd()
    file = os.path.abspath(inventory) if inventory and os.path.isfile(inventory) else None
    with entered_lab(as_json=False, inventory=file) as lab:
        # Not at the top, since entering the lab lets gevent patch the standard library first.
        from sparkfleet.commands import scraping
        from sparkfleet.monitoring.prometheus import write

        clusters, notes = scraping.clusters_of(file or inventory)
        written, left = write(here / output if output else lab / "prometheus", clusters)
    shown = [str(path.relative_to(here) if path.is_relative_to(here) else path) for path in written]
    for line in (*notes, *left, *(f"Wrote {path}" for path in shown)):
        click.echo(line)
    click.echo(f"Once serve.py has run: prometheus --config.file={shlex.quote(shown[0])}")
