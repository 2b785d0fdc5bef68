"""Helpers for snippets that official.py runs. Only its environment can import this."""

from functools import cache
from unittest.mock import patch

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser


@cache
def _parser():
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    return parser


def parse(arguments):
    """What `vllm serve ARGUMENTS...` makes of its command line. A refusal raises, or exits with status 2."""
    options = _parser().parse_args(["serve", *arguments])
    ServeSubcommand().validate(options)
    options.model = options.model_tag
    return options


def configure(arguments):
    """The engine's settings for that command line, short of the CPU platform's own, which need Triton."""
    with patch.object(type(current_platform), "check_and_update_config"):
        return AsyncEngineArgs.from_cli_args(parse(arguments)).create_engine_config()
