"""python -m sparkfleet_runtime.fusions verify [--interpret] [--model NAME] [--json]"""

import argparse
import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import asdict

from ..errors import InputError
from .flaggems import SOURCE
from .verify import verify


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m sparkfleet_runtime.fusions")
    command = parser.add_subparsers(required=True, dest="command").add_parser(
        "verify", help="decode with and without the fusions, and compare"
    )
    command.add_argument(
        "--interpret", action="store_true", help=f"use Triton's interpreter and the checkout in ${SOURCE}"
    )
    command.add_argument(
        "--model", help="a Llama or Qwen3 folder or repository; default: a tiny random Llama"
    )
    command.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args(arguments)
    if options.interpret:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
    try:
        with redirect_stdout(sys.stderr):  # FlagGems prints
            report = verify(options.model)
    except InputError as error:
        command.error(str(error))
    print(json.dumps(asdict(report)) if options.json else f"{report.state}: {report.reason}")
    return 0 if report.state == "verified" else 1


if __name__ == "__main__":
    sys.exit(main())
