import json
import sys
from collections.abc import Iterable
from dataclasses import asdict

import click

from sparkfleet.release import console
from sparkfleet.release.agent import each
from sparkfleet.release.plan import Item, Run, role
from sparkfleet.status.findings import examine
from sparkfleet.status.table import render

FORMAT = 1


@role("Status")
def report(run: Run) -> Iterable[Item]:
    """Ends the run. Goes after the roles of serve.py: whatever they would change is drift."""
    clusters = each(run.clusters, lambda cluster: examine(run, cluster))
    ok = all(cluster.ok for cluster in clusters)
    if "--json" in sys.argv:
        found = {"format": FORMAT, "ok": ok, "clusters": [{"ok": c.ok, **asdict(c)} for c in clusters]}
        click.echo(console.masked(json.dumps(found, ensure_ascii=False)))
    else:
        console.say("\n".join(["", *render(clusters), ""]))
    run.exit_status = 0 if ok else 1
    return ()
