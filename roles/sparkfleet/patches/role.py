"""Plans each stack's patches on the controller. `sources.release` shows and applies the result."""

import base64
from collections.abc import Iterator
from pathlib import Path

from sparkfleet.cluster.patched import Patched, PlannedPatch
from sparkfleet.patches.stacks.series import Planned, changes_by_source, plan_stack, refusal
from sparkfleet.patches.tree.files import ChangeSet
from sparkfleet.release.plan import Item, Problem, Run, role
from sparkfleet_runtime.node.builds.job import Edit


@role("Patches")
def series(run: Run) -> Iterator[Item]:
    plans: dict[Path, list[Planned]] = {}
    for cluster in run.clusters:
        stack = cluster.stack
        if stack.path not in plans:
            plans[stack.path] = plan_stack(stack, cluster.settings)
            yield from (
                Problem(None, None, refusal(stack, p)) for p in plans[stack.path] if not p.as_expected
            )
        planned = plans[stack.path]
        edits = {source: _for_nodes(changes) for source, changes in changes_by_source(planned).items()}
        yield Patched(cluster, tuple(map(_described, planned)), edits)


def _described(planned: Planned) -> PlannedPatch:
    outcome = planned.outcome
    return PlannedPatch(
        name=outcome.name,
        source=planned.listed.source,
        verdict=outcome.verdict.value,
        reason=outcome.reason,
        diff=planned.diff,
        digest=planned.listed.patch.digest,
        files=tuple(outcome.changes),
    )


def _for_nodes(changes: ChangeSet) -> list[Edit]:
    return [
        Edit(
            path=path,
            before=edit.before.sha256 if edit.before else None,
            after=edit.after.sha256 if edit.after else None,
            content=base64.b64encode(edit.after.content).decode() if edit.after else "",
            mode=edit.after.mode if edit.after else None,
        )
        for path, edit in changes.items()
    ]
