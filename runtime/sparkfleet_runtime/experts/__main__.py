"""python -m sparkfleet_runtime.experts check [--backend NAME] [--device DEVICE] [--tp-size N] [--json]"""

import argparse
import json
import sys

import torch

from ..artifact.ranks import DEFAULT_TENSOR_SIZE, TENSOR_SIZES
from ..errors import InputError, SparkfleetError
from .backends import BACKENDS
from .check import Verdict, check
from .fused.tuning import VARIABLE
from .layer import usable_device


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m sparkfleet_runtime.experts")
    command = parser.add_subparsers(required=True, dest="command").add_parser(
        "check", help="compare a backend with the reference, on random weights"
    )
    command.add_argument("--backend", default="auto", choices=["auto", *BACKENDS])
    command.add_argument("--device", help="default: cuda if there is a GPU, else cpu")
    command.add_argument(
        "--tp-size",
        type=int,
        choices=TENSOR_SIZES,
        default=DEFAULT_TENSOR_SIZE,
        help="the number of tensor-parallel ranks, which sets the shapes (default: %(default)s)",
    )
    command.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args(arguments)
    try:
        device = usable_device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
        verdict = check(options.backend, device, options.tp_size)
    except InputError as error:
        command.error(str(error))
    except SparkfleetError as error:
        verdict = Verdict(options.backend, False, None, str(error))
    line = f"{verdict.backend}: {'ok' if verdict.ok else 'FAILED'}\n{verdict.reason}"
    if verdict.tuning:
        line += f"\nIts fastest block shapes here: {VARIABLE}={verdict.tuning}"
    print(json.dumps(verdict._asdict()) if options.json else line)
    return 0 if verdict.ok else 1


if __name__ == "__main__":
    sys.exit(main())
