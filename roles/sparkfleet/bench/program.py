"""Runs `vllm bench serve` on prompts of ours. A node runs this text with the Python of the serving release.

The command itself reads a file of prompts only with pandas, which no stack has, and it would import all of
vLLM anew for each round. So this calls its `main`, and stands in for nothing but its data set.

Each line of input is a round, as JSON, and is answered by one line with vLLM's result.
"""

import json
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any


def main() -> None:
    # If memory runs out, the kernel is to end this process and not a rank.
    Path("/proc/self/oom_score_adj").write_text("1000")
    # vLLM prints a report of its own, which belongs in the log.
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # By name, since vLLM is the release's and never the controller's.
    benchmark = import_module("vllm.benchmarks.serve")
    for line in sys.stdin:
        result = run(benchmark, json.loads(line))
        print(json.dumps(result), file=results, flush=True)


def run(benchmark: Any, job: dict[str, Any]) -> Any:
    requests = []
    for prompt in job["prompts"]:
        request = benchmark.SampleRequest(
            prompt=prompt, prompt_len=len(prompt), expected_output_len=job["answer_tokens"]
        )
        requests.append(request)
    benchmark.get_samples = lambda *_: requests
    if job["key"]:
        os.environ["OPENAI_API_KEY"] = job["key"]
    parser = import_module("vllm.utils.argparse_utils").FlexibleArgumentParser()
    benchmark.add_cli_args(parser)
    return benchmark.main(parser.parse_args(job["arguments"]))


if __name__ == "__main__":
    main()
