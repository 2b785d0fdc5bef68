"""Helpers for snippets that official.py runs. Only its environment can import this."""

from functools import cache
from unittest.mock import patch

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser


@cache
def _parsers():
    """The command's, and the subcommand's."""
    parser = FlexibleArgumentParser()
    return parser, ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))


def flags():
    return list(_parsers()[1]._option_string_actions)


def flag_rows():
    """The lines of site/vllm_flags.txt. What turns a switch off has a line of its own."""
    names = {}
    for name, action in _parsers()[1]._option_string_actions.items():
        negative = name in getattr(action, "negative_option_strings", ())
        names.setdefault((action, negative), []).append(name)
    rows = []
    for (action, _), spellings in names.items():
        spellings.sort(key=lambda name: not name.startswith("--"))
        rows.append([str(1 if action.nargs is None else action.nargs), *spellings])
    return [" ".join(row) for row in sorted(rows, key=lambda row: row[1])]


def parse(arguments):
    """What `vllm serve ARGUMENTS...` makes of its command line. A refusal raises, or exits with status 2."""
    options = _parsers()[0].parse_args(["serve", *arguments])
    ServeSubcommand().validate(options)
    options.model = options.model_tag
    return options


def configure(arguments):
    """The engine's settings for that command line, short of the CPU platform's own, which need Triton."""
    with patch.object(type(current_platform), "check_and_update_config"):
        return AsyncEngineArgs.from_cli_args(parse(arguments)).create_engine_config()


def summary(config):
    parallel, cache, scheduler = config.parallel_config, config.cache_config, config.scheduler_config
    drafting = config.speculative_config
    return {
        "method": [config.model_config.quantization, config.load_config.load_format],
        "parallel": [
            *(parallel.tensor_parallel_size, parallel.nnodes, parallel.master_addr, parallel.master_port),
            parallel.distributed_executor_backend,
            *(parallel.distributed_timeout_seconds, parallel.cpu_distributed_timeout_seconds),
        ],
        "limits": [
            *(cache.gpu_memory_utilization, cache.kv_cache_memory_bytes, cache.cache_dtype),
            *(config.model_config.max_model_len, scheduler.max_num_seqs, scheduler.max_num_batched_tokens),
        ],
        "drafting": drafting
        and [
            drafting.method,
            drafting.num_speculative_tokens,
            drafting.num_speculative_tokens_per_batch_size,
        ],
        "text": config.model_config.hf_text_config.to_dict(),
    }
