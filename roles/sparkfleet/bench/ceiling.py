"""The tokens a second that a rank's memory allows, at the batch and the acceptance that were measured."""

from dataclasses import dataclass

from sparkfleet.models.traffic import Step, Traffic, Unknown
from sparkfleet_runtime.node.bench.figures import Round
from sparkfleet_runtime.node.bench.rounds import Workload
from sparkfleet_runtime.node.bench.weights import Weights
from sparkfleet_runtime.node.state import Launch

_GB10 = 273.0  # GB/s, by NVIDIA's specification


@dataclass(frozen=True)
class Ceilings:
    token_bytes: list[int | None]  # by round
    bandwidth: float | None
    remarks: list[str]

    def tokens_per_second(self, number: int) -> float | None:
        size = self.token_bytes[number]
        return self.bandwidth * 1e9 / size if self.bandwidth and size else None


def bandwidth_of(gpu: str) -> float | None:
    return _GB10 if "GB10" in gpu else None


def estimate(
    launch: Launch,
    weights: Weights,
    drafter: Weights | None,
    workload: Workload,
    rounds: list[Round],
    bandwidth: float | None,
) -> Ceilings:
    try:
        traffic = Traffic(weights, launch, drafter)
        sizes: list[int | None] = [round(traffic.token_bytes(_step(workload, one))) for one in rounds]
    except Unknown as reason:
        return Ceilings([None] * len(rounds), bandwidth, [f"There is no ceiling, since {reason}."])
    if not bandwidth:
        remark = (
            "There is no ceiling, since this machine's memory bandwidth is not known. "
            "Give it in GB/s as sparkfleet_bench_bandwidth."
        )
    elif not traffic.caches:
        remark = f"The ceiling is for {bandwidth:g} GB/s and the weights alone: the cache's size is unknown."
    else:
        remark = (
            f"The ceiling is {bandwidth:g} GB/s over the bytes that a rank is estimated to read for a token."
        )
    return Ceilings(sizes, bandwidth, [remark])


def _step(workload: Workload, measured: Round) -> Step:
    context = workload["prompt_tokens"] + workload["answer_tokens"] // 2
    drafts = measured["drafts"]
    if not drafts:
        return Step(measured["batch"], context)
    steps = drafts["steps"]
    return Step(measured["batch"], context, drafts["proposed"] / steps, drafts["accepted"] / steps)
