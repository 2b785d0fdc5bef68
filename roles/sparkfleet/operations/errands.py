"""Calls a function of `node.trees` on any pyinfra host, with an operation's global arguments."""

import base64
import inspect
import json
import zlib
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from paramiko import SSHException
from pyinfra.api.arguments import CONNECTOR_ARGUMENT_KEYS
from pyinfra.api.command import QuoteString, StringCommand
from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.host import Host
from pyinfra.connectors.util import extract_control_arguments, make_unix_command_for_host

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.trees import errand

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Each comes after those that it imports.
_MODULES = (
    "",
    ".errors",
    ".node",
    ".node.disk",
    ".node.layout",
    ".node.files",
    ".node.wire",
    ".node.trees",
    ".node.trees.access",
    ".node.trees.writing",
    ".node.trees.reading",
    ".node.trees.errand",
)
# Annotations stay text, since they are written for a newer Python than the host may have.
_LOADER = """
import __future__, sys, types
if sys.version_info < (3, 8):
    sys.stdin.read()
    sys.exit("it is older than 3.8")
for name, source in sources:
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, name, "exec", __future__.annotations.compiler_flag), vars(module))
module.main()
"""
_BOOT = "import base64, zlib; exec(zlib.decompress(base64.b64decode(input())))"
# A call has its own input and exit status, and a terminal would garble both directions.
_NOT_FOR_CALLS = {"_stdin", "_get_pty", "_success_exit_codes"}


class Unavailable(SparkfleetError):
    """No call can be made, perhaps only until an earlier operation has run."""


class Errands:
    """Make it while the operation's generator runs, since pyinfra tells its arguments only then."""

    def __init__(self, host: Host) -> None:
        self.host = host
        given: dict[str, Any] = dict(host.current_op_global_arguments or {})
        keys = set(CONNECTOR_ARGUMENT_KEYS) - _NOT_FOR_CALLS
        self._arguments = {key: value for key, value in given.items() if key in keys}
        # This command takes no input. pyinfra asks for sudo's password only if none is being sent.
        self._run(StringCommand("command -v python3 || { echo there is no python3 on its PATH; exit 1; }"))

    def call(
        self,
        function: Callable[Concatenate[Path, Arguments], Result],
        root: str,
        /,
        *args: Arguments.args,
        **_: Arguments.kwargs,
    ) -> Result:
        """Takes positional arguments only. An OSError on the host is raised here."""
        call = {"module": function.__module__, "function": function.__name__, "root": root, "args": args}
        command = StringCommand("python3 -I -S -B -Xutf8 -c", QuoteString(_BOOT))
        answer = errand.unpack(self._run(command, [_program(), *errand.pack(call)]))
        if "error" in answer:
            raise SparkfleetError(answer["error"])
        if "errno" in answer:
            raise OSError(answer["errno"], answer["strerror"], answer["filename"])
        result: Result = answer["result"]
        return result

    def _run(self, command: StringCommand, lines: list[str] | None = None) -> list[str]:
        state = self.host.state
        arguments: Any = dict(self._arguments)
        try:
            if arguments.get("_su_user") and arguments.get("_su_password"):
                # su reads its password from standard input, so ours goes past it on another descriptor.
                control = extract_control_arguments(arguments)
                inner = StringCommand("exec <&3;", command)
                wrapped = make_unix_command_for_host(state, self.host, inner, **arguments)
                command = StringCommand("exec 3<&0;", wrapped)
                arguments = {**control, "_shell_executable": None}
            # The output is never printed, as it holds whole files.
            succeeded, output = self.host.run_shell_command(
                command, print_input=state.print_input, _stdin=lines, **arguments
            )
        except TimeoutError:
            raise Unavailable("The host did not answer within the operation's _timeout.") from None
        except (OSError, SSHException, PyinfraError) as error:
            raise Unavailable(f"Cannot run python3 on the host: {error}") from None
        if not succeeded:
            said = output.stderr_lines or output.stdout_lines or ["no message"]
            raise Unavailable(f"Cannot run python3 on the host: {said[-1]:.500}")
        return output.stdout_lines


@cache
def _program() -> str:
    names = [f"sparkfleet_runtime{name}" for name in _MODULES]
    sources = [(name, inspect.getsource(import_module(name))) for name in names]
    text = f"sources = {json.dumps(sources)}\n{_LOADER}"
    return base64.b64encode(zlib.compress(text.encode())).decode()
