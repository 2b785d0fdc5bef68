import json
import time
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import click
from pyinfra.context import ctx_inventory

from sparkfleet import console
from sparkfleet.bench import ceiling, earlier, table, workload
from sparkfleet.bench.outcome import Outcome, doubts, rows
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.observed import Observed
from sparkfleet.release.plan import Item, Run, role
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet.site import engine_flags, secrets
from sparkfleet.site.host_settings import read_values
from sparkfleet.site.options import pyinfra_options
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.bench import results, rounds, weights
from sparkfleet_runtime.node.bench.results import Result
from sparkfleet_runtime.node.state import Deployment

FORMAT = 1
PROGRAM = Path(__file__).with_name("program.py")


@role("Benchmark", needs_all=False, needs_settings=False, needs_profile=False)
def measure(run: Run) -> Iterable[Item]:
    """Measures what each cluster serves, whatever the inventory says by now. Sets the run's exit status."""
    for cluster in run.clusters:
        if not cluster.is_whole:
            _require_sound_options(cluster)
    outcomes = each(run.clusters, _outcome)
    ok = not any(outcome.error for outcome in outcomes)
    if pyinfra_options().get("json_output"):
        found = {"format": FORMAT, "ok": ok, "clusters": list(map(asdict, outcomes))}
        click.echo(json.dumps(secrets.in_json(found, secrets.masked), ensure_ascii=False))
    else:
        for outcome in outcomes:
            console.say("\n".join(["", *table.render(outcome)]))
    run.exit_status = 0 if ok else 1
    return ()


def _require_sound_options(cluster: Cluster) -> None:
    """With the vault closed, a wrong setting is passed over, and so another workload would be measured."""
    data = ctx_inventory.get().get_host(next(iter(cluster.members))).data.dict()
    _, mistakes = read_values({name: data[name] for name in data if name.startswith("sparkfleet_bench_")})
    if mistakes:
        raise InputError("\n".join(mistakes))


def _outcome(cluster: Cluster) -> Outcome:
    """One cluster's failure leaves the others their figures."""
    try:
        return _measure(Observed(cluster))
    except SparkfleetError as error:
        return Outcome(cluster.name, error=str(error))


def _measure(seen: Observed) -> Outcome:
    cluster = seen.cluster
    head, serving = _endpoint(seen)
    described = seen.described(serving)
    launch = described.launch
    asked = workload.choose(cluster.settings, launch, head.call(rounds.context, launch))
    outcome = Outcome(cluster.name, launch=described.title, workload=asked)
    if pyinfra_options().get("dry"):
        streams = " and of ".join(map(rounds.name_streams, asked["streams"]))
        outcome.remarks.append(f"Nothing was sent. Without --dry, it measures rounds of {streams}.")
        return outcome

    # Whatever could refuse the run comes before the minutes that it takes.
    kept = _kept(cluster)
    ranks = state.parallelism(launch).tensor
    model = head.call(weights.survey, launch["artifact"], ranks)
    drafter = head.call(weights.survey, launch["drafter"], ranks) if "drafter" in launch else None
    outcome.bandwidth = cluster.settings.bench_bandwidth
    if not outcome.bandwidth and launch["device"] == "cuda":
        outcome.bandwidth = ceiling.bandwidth_of(head.call(rounds.gpu_name))

    chat = model["chat_template"] or bool(engine_flags.last_value(launch["args"], "--chat-template"))
    patience = state.policy_for(seen.state, serving)["start_timeout"]
    measured = head.call(rounds.measure, launch, asked, chat, PROGRAM.read_text(encoding="utf-8"), patience)
    result = Result(
        at=time.time(),
        launch=earlier.to_keep(launch),
        selection=described.selection,
        label=described.label,
        workload=asked,
        rounds=measured,
    )

    previous = seen.state["previous"]
    ceilings = ceiling.estimate(launch, model, drafter, asked, measured, outcome.bandwidth)
    outcome.earlier = earlier.find(result, kept, state.launch_part(previous) if previous else None)
    outcome.rounds = rows(measured, ceilings, outcome.earlier)
    outcome.remarks += [*ceilings.remarks, *doubts(measured)]
    if any(figures["other_tokens"] for figures in measured):
        outcome.remarks.append("So this result is not kept. Run it again while nobody uses the endpoint.")
        return outcome
    _keep(cluster, results.latest([*kept, result]), outcome)
    if not outcome.earlier:
        outcome.remarks.append(earlier.how_to_get_one(result, kept, has_previous=bool(previous)))
    return outcome


def _endpoint(seen: Observed) -> tuple[Node, Deployment]:
    """Raises unless a proved launch serves."""
    lost = "".join(f"\n  {reason}" for reason in seen.cluster.unreachable.values())
    if not seen.surveys:
        raise SparkfleetError(f"no host was reached.{lost}")
    if not seen.active:
        doing = "is stopped" if seen.state["current"] else "serves nothing yet"
        raise SparkfleetError(f"it {doing}. deploys/serve.py starts it.")
    if not seen.head and not seen.cluster.complete:
        raise SparkfleetError(
            f"rank 0 runs the benchmark, and it was not reached or is outside --limit.{lost}"
        )
    if seen.state["trial"]:
        raise SparkfleetError(
            "a new launch is on trial. Wait until deploys/status.py says how that has ended."
        )
    if seen.phase == "down":
        raise SparkfleetError("it is down, and the watchdog gave up. deploys/status.py tells why.")
    if not (seen.head and seen.is_serving):
        raise SparkfleetError("its ranks do not serve just now. deploys/status.py tells what they wait for.")
    return seen.head, seen.active


def _kept(cluster: Cluster) -> list[Result]:
    found = each(cluster.nodes, lambda node: node.call(results.read))
    merged = [result for own in found for result in own]
    return results.latest(sorted(merged, key=lambda result: result["at"]))


def _keep(cluster: Cluster, kept: list[Result], outcome: Outcome) -> None:
    """A full disk must not cost the figures."""

    def write(node: Node) -> None:
        try:
            node.call(results.write, kept)
            outcome.kept = True
        except SparkfleetError as error:
            outcome.remarks.append(f"The result was not kept on {error}")

    each(cluster.nodes, write)
