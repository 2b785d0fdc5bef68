"""`sparkfleet artifact`: check a model folder, or make a tiny one."""

import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import click

from sparkfleet.synth import LAYOUTS, synthesize
from sparkfleet.synth.model import Tiers
from sparkfleet_runtime.artifact import ArtifactError, Report, check
from sparkfleet_runtime.artifact.downloads import snapshot_in
from sparkfleet_runtime.artifact.mtp import MtpExperts
from sparkfleet_runtime.wording import amount, either

_folder = click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))


@click.group()
def artifact() -> None:
    """Check a model folder, or make a tiny one."""


@artifact.command("check")
@_folder
@click.option(
    "--deep", is_flag=True, help="Also hash the weights, if their publisher or download gave hashes."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def check_command(folder: Path, deep: bool, as_json: bool) -> None:
    """List every problem in DIR, or else its tiers, size, numbers of ranks and memory per rank."""
    try:
        report = check(snapshot_in(folder), deep)
    except ArtifactError as error:
        if as_json:
            click.echo(json.dumps(Report(problems=[str(error)]).as_json()))
        raise
    click.echo(json.dumps(report.as_json()) if as_json else "\n".join(_describe(report, deep)))
    if not report.ok:
        raise SystemExit(1)


@artifact.command("synth")
@_folder
@click.option("--layout", type=click.Choice(list(LAYOUTS)), default="hybrid", show_default=True)
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True)
@click.option("--experts", type=int, default=288, show_default=True, help="Routed experts in a layer.")
@click.option(
    "--layers", type=int, default=5, show_default=True, help="A pipeline needs four for each stage."
)
@click.option("--k", type=click.IntRange(2, 4), help="Pack every expert at this K, whatever the layout.")
@click.option("--mtp", type=click.Choice(["bf16", "exl3"]), help="Add the MTP layer, with such experts.")
def synth_command(
    folder: Path, layout: str, seed: int, experts: int, layers: int, k: int | None, mtp: MtpExperts | None
) -> None:
    """Write a tiny GLM-5.3-Flash with random weights into DIR, which must be new or empty."""
    tiers: Tiers | None = {k: experts} if k else None
    root = synthesize(folder, layout, seed, experts=experts, layers=layers, tiers=tiers, mtp=mtp)
    click.echo(f"Wrote a random GLM-5.3-Flash in the {layout} layout to {root}")


def _describe(report: Report, deep: bool) -> Iterator[str]:
    yield from (f"warning: {warning}" for warning in report.warnings)
    if not report.ok:
        yield from report.problems
        yield f"{len(report.problems)} problem{'s' if report.problems[1:] else ''}"
        return
    if not report.exl3:
        yield "a plain model, with no EXL3 experts"
    for tiers, group in groupby(report.layers, report.layers.__getitem__):
        first, *rest = group
        layers = f"layers {first}-{rest[-1]}" if rest else f"layer {first}"
        yield f"{layers}: " + ", ".join(f"{count} experts at K{k}" for k, count in tiers.items())
    if report.mtp_experts:
        yield f"MTP layer: {report.mtp_experts.upper()} experts"
    yield f"size: {amount(report.size)}"
    if report.tensor_sizes:
        yield f"tensor-parallel ranks: {either(report.tensor_sizes)}"
    for size, weights in report.rank_bytes_by_size.items():
        line = f"memory per rank at TP{size}: at least {amount(weights)} of weights"
        if report.mtp_experts:
            line += f"; drafting adds {amount(report.mtp_rank_bytes_by_size[size])}"
        yield line
    if not deep:
        yield "contents: not read. --deep compares hashes, and so does a sync"
    yield "ok"
