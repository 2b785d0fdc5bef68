"""What to ask of a launch: the settings, or else what suits it."""

from sparkfleet.site import engine_flags
from sparkfleet.site.settings.bench import BenchSettings
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.node.bench import prompts
from sparkfleet_runtime.node.bench.rounds import Workload, requests_for
from sparkfleet_runtime.node.state import Launch

_SEVERAL = 8
_PROMPT_TOKENS = {"cuda": 1024, "cpu": 256}
_ANSWER_TOKENS = {"cuda": 256, "cpu": 32}
# All prompts of a round are held in the memory that the model has left.
_MOST_TOKENS = 2_000_000


def choose(settings: BenchSettings, launch: Launch, context: int) -> Workload:
    """Raises for what the launch cannot hold."""
    streams = _streams(settings, launch)
    prompt = settings.bench_prompt_tokens or min(_PROMPT_TOKENS[launch["device"]], context // 2)
    answer = settings.bench_answer_tokens or min(_ANSWER_TOKENS[launch["device"]], context // 4)
    if prompt + answer > context:
        raise InputError(
            f"a prompt of {prompt:,} tokens and an answer of {answer:,} do not fit the context of "
            f"{context:,}. Lower sparkfleet_bench_prompt_tokens or sparkfleet_bench_answer_tokens."
        )
    requests = requests_for(max(streams))
    if requests * prompt > _MOST_TOKENS:
        raise InputError(
            f"{requests} prompts of {prompt:,} tokens are over the limit of {_MOST_TOKENS:,} for a round. "
            "Lower sparkfleet_bench_streams or sparkfleet_bench_prompt_tokens."
        )
    return Workload(streams=streams, prompt_tokens=prompt, answer_tokens=answer, prompts=prompts.VERSION)


def in_words(workload: Workload) -> str:
    return f"prompts of {workload['prompt_tokens']:,} tokens, answers of {workload['answer_tokens']:,}"


def as_options(workload: Workload) -> str:
    """What repeats it."""
    values = {
        "streams": ",".join(map(str, workload["streams"])),
        "prompt_tokens": workload["prompt_tokens"],
        "answer_tokens": workload["answer_tokens"],
    }
    return " ".join(f"--data sparkfleet_bench_{name}={value}" for name, value in values.items())


def _streams(settings: BenchSettings, launch: Launch) -> list[int]:
    most = engine_flags.last_size(launch["args"], "--max-num-seqs")
    if not settings.bench_streams:
        return sorted({1, min(_SEVERAL, most or _SEVERAL)})
    asked = max(settings.bench_streams)
    if most and asked > most:
        raise InputError(
            f"{asked} streams would queue, since the engine runs {most} requests at a time. "
            "Lower sparkfleet_bench_streams, or serve with a larger --max-num-seqs."
        )
    return list(settings.bench_streams)
