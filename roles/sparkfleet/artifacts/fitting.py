"""What the plan says of how a model lies on the hosts, and why it refuses one that cannot."""

from collections.abc import Iterator
from dataclasses import replace

from sparkfleet.artifacts import shortages
from sparkfleet.artifacts.shortages import smallest_cluster
from sparkfleet.cluster.cluster import Cluster, count_hosts
from sparkfleet.cluster.launch import own_arguments
from sparkfleet.cluster.sizing import Sizing
from sparkfleet.models import parallelism
from sparkfleet.models.memory import CACHE, CONTEXT, SHARE, Budget
from sparkfleet.release.plan import Note, Problem
from sparkfleet.site.engine_flags import last_size, last_value
from sparkfleet.site.engine_rules import NODES, PIPELINE, TENSOR
from sparkfleet_runtime.node.state import Launch, Parallelism
from sparkfleet_runtime.wording import amount, either

_STAGES = "sparkfleet_pipeline_stages"
_PARTITION = "VLLM_PP_LAYER_PARTITION"


def mistakes(cluster: Cluster) -> Iterator[Problem]:
    """Yields what the lab asks of a cluster of another size, whatever the model."""
    hosts, own = len(cluster.members), own_arguments(cluster)
    has = f"{cluster.name} has {count_hosts(hosts)}"
    stages = cluster.settings.pipeline_stages
    tensor, pipeline, nodes = (last_size(own, name) for name in (TENSOR, PIPELINE, NODES))
    divisors = [candidate.pipeline for candidate in parallelism.candidates(hosts)]
    if stages != "auto" and stages not in divisors:
        yield _problem(f"{_STAGES} is {stages}, and {has}. Set it to {either(divisors)}, or take it out.")
        return

    if stages != "auto" and pipeline not in (None, stages):
        yield _problem(f"{PIPELINE} and {_STAGES} differ. Take out one of them.")
        return
    length = pipeline or (1 if stages == "auto" else stages)
    wrong = []
    if tensor and tensor * length != hosts:
        wrong.append(f"{TENSOR} {tensor}")
    if pipeline and pipeline > 1 and (wrong or hosts % pipeline):
        wrong.append(f"{PIPELINE} {pipeline}")
    if nodes and nodes != hosts:
        wrong.append(f"{NODES} {nodes}")
    if wrong:
        yield _problem(
            f"{has} with one rank each, which does not suit {' '.join(wrong)}. Take that out of "
            f"sparkfleet_engine_args or {cluster.stack.engine_files}: the parallelism then follows from "
            "the model."
        )


def refusals(cluster: Cluster, sizing: Sizing, name: str) -> Iterator[Problem]:
    hosts = count_hosts(sizing.hosts)
    if not sizing.works:
        yield _problem(f"{name} cannot be served on {hosts}: {_why_none(cluster, sizing)}")
        return
    variables = {*cluster.stack.engine.env, *cluster.settings.engine_env}
    if sizing.parallelism.pipeline > 1 and _PARTITION in variables:
        yield _problem(
            f"Take {_PARTITION} out of sparkfleet_engine_env or {cluster.stack.engine_files}: the memory of "
            "a rank and the small model of the checks go by vLLM's own partition."
        )
    if shortage := shortages.explain(sizing, cluster.stack.engine_files):
        for node in cluster.nodes:
            yield Problem(node, "memory", f"{name} cannot fit on {hosts}: {shortage}")


def notes(cluster: Cluster, sizing: Sizing, served: Launch | None) -> Iterator[Note]:
    routine = served is not None and _lies_alike(sizing, served)
    line = f"{cluster.name} runs {_words(sizing.parallelism)}"
    if sizing.stages:
        line += ", as you ask"
    elif sizing.parallelism.pipeline > 1:
        line += f", since {sizing.obstacles[Parallelism(sizing.hosts, 1)]}"
    yield Note(f"{line}.", routine=routine)
    if isinstance(sizing.fit, Budget):
        yield Note(_memory_line(sizing, sizing.fit), routine=routine)


def _lies_alike(sizing: Sizing, served: Launch) -> bool:
    if len(served["addresses"]) != sizing.hosts:
        return False
    if (last_size(served["args"], PIPELINE) or 1) != sizing.parallelism.pipeline:
        return False
    args = [*sizing.defaults(), *sizing.own_args]
    return all(last_value(args, flag) == last_value(served["args"], flag) for flag in (SHARE, CACHE, CONTEXT))


def _memory_line(sizing: Sizing, budget: Budget) -> str:
    demand = sizing.demand
    cache = "a cache in the rest of its share" if demand.cache == 0 else f"{amount(budget.cache)} of cache"
    line = f"A rank holds {amount(demand.weights)} of weights and {cache}"
    line += f", and starts only if {budget.share:g} of the memory is free."
    if not (demand.request and demand.context and budget.context):
        return line
    if budget.context == demand.context:
        return f"{line} The context is {budget.context:,} tokens."
    if last_size([*sizing.defaults(), *sizing.own_args], CONTEXT):
        return f"{line} The context is {budget.context:,} tokens, since {demand.context:,} would not fit."
    return f"{line} vLLM shortens the model's context of {demand.context:,} tokens to what the cache holds."


def _why_none(cluster: Cluster, sizing: Sizing) -> str:
    found = list(sizing.obstacles.values())
    # Those between the widest and the longest only repeat these two.
    reasons = ", and ".join(map(str, dict.fromkeys([found[0], found[-1]])))
    free = replace(sizing, stages=None)
    if free.works:
        asking = _STAGES if cluster.settings.pipeline_stages != "auto" else f"{TENSOR} and {PIPELINE}"
        return f"{reasons}. Take out {asking}, and it runs {_words(free.parallelism)}."
    return f"{reasons}. {smallest_cluster(sizing) or 'Choose another model.'}"


def _words(chosen: Parallelism) -> str:
    if chosen.pipeline == 1:
        return "on one rank" if chosen.tensor == 1 else f"{chosen.tensor} tensor-parallel ranks"
    if chosen.tensor == 1:
        return f"a pipeline of {chosen.pipeline} stages"
    return f"a pipeline of {chosen.pipeline} stages, each of {chosen.tensor} tensor-parallel ranks"


def _problem(message: str) -> Problem:
    return Problem(None, None, message)
