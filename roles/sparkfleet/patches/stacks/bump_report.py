"""What a bump found, as text and as JSON."""

from sparkfleet.patches.planning.report import details, table
from sparkfleet.patches.stacks.bumps import Bump, Trial
from sparkfleet.patches.verdicts import Verdict
from sparkfleet_runtime.wording import some


def as_json(bump: Bump) -> dict[str, object]:
    moves = []
    for name, (old, new) in bump.moves.items():
        move: dict[str, object] = {"name": name, "from": old, "to": new}
        if name in bump.required_by:
            move["required_by"] = bump.required_by[name]
        moves.append(move)
    patches = []
    for trial in bump.patches:
        item = trial.planned
        patches.append(item.outcome.as_json() | {"expected": item.listed.expected, "advice": _advice(trial)})
    return {
        "ok": not bump.problems,
        "stack": str(bump.candidate.path),
        "moves": moves,
        "followed": bump.followed,
        "patches": patches,
        "dropped": [trial.planned.outcome.name for trial in bump.patches if trial.is_dropped],
        "missing_imports": [name for name, there in bump.plugin_imports.items() if not there],
        "problems": bump.problems,
    }


def as_text(bump: Bump) -> str:
    notes = [f"{name}: its pin in `requires` no longer fits, so it moves too." for name in bump.followed]
    for trial in bump.patches:
        if advice := _advice(trial):
            notes.append(f"{trial.planned.outcome.name}: {advice}")
    if bump.plugin_imports and all(bump.plugin_imports.values()):
        notes.append(f"All {len(bump.plugin_imports)} names that the plugin takes from vLLM exist.")
    notes += [f"problem: {problem}" for problem in bump.problems]
    shown = details(trial.planned.outcome for trial in bump.patches if not trial.can_go)
    return "\n\n".join(filter(None, [_moves(bump), _verdicts(bump), shown, "\n".join(notes)]))


def _moves(bump: Bump) -> str:
    if not bump.moves:
        return "No pin moves."
    rows = [("Package", "From", "To", "Required by" if bump.required_by else "")]
    for name, (old, new) in bump.moves.items():
        rows.append((name, old or "-", new or "-", some(bump.required_by.get(name, []))))
    return table(rows)


def _verdicts(bump: Bump) -> str:
    rows = [("Patch", "Expected", "Verdict", "Reason")]
    for trial in bump.patches:
        outcome = trial.planned.outcome
        rows.append((outcome.name, trial.planned.listed.expected or "-", outcome.verdict, outcome.reason))
    return table(rows) if bump.patches else ""


def _advice(trial: Trial) -> str:
    if not trial.can_go:
        return ""
    is_needless = trial.planned.outcome.verdict is Verdict.NOT_NEEDED
    cause = "this version does not need it" if is_needless else "this version already has its result"
    if trial.is_dropped:
        return f"{cause}, so it is dropped from the stack."
    return f"{cause}, so the patch can go."
