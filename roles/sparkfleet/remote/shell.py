"""Commands and files on a node, for the roles that owners write. docs/roles.md is the guide."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import PurePath, PurePosixPath
from subprocess import CompletedProcess

from pydantic import SecretStr

from sparkfleet.remote.node import Node
from sparkfleet.site import secrets
from sparkfleet.site.vaulted import Secret
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.node import process, shell

Words = Sequence[str | int | PurePath]

# The nodes of the change that is being carried out. Each greenlet has its own value.
_changing: ContextVar[Sequence[Node]] = ContextVar("changing", default=())


class Misuse(InputError):
    """A mistake in the role's code, which is reported with its file and line."""


def query(
    node: Node,
    command: Words,
    *,
    input: str | None = None,
    env: Mapping[str, str] | None = None,
    user: str | None = None,
    timeout: float = 60,
    check: bool = True,
) -> CompletedProcess[str]:
    """Runs a command that changes nothing, as root and with no shell. A planner may call it.

    version = shell.query(node, ["uname", "-r"]).stdout.strip()
    """
    argv = _argv(command)
    variables = {name: _text(value) for name, value in (env or {}).items()}
    text = None if input is None else _text(input)
    outcome = node.call(shell.run, argv, text, variables, user, timeout)
    if check and outcome["returncode"]:
        # Masked first, since a line that is cut short may end inside a secret.
        output = process.tail(secrets.masked(outcome["stderr"] or outcome["stdout"]))
        raise SparkfleetError(f"{node}: `{shlex.join(argv)}` exited {outcome['returncode']}:{output}")
    return CompletedProcess(argv, **outcome)


def run(
    node: Node,
    command: Words,
    *,
    input: str | None = None,
    env: Mapping[str, str] | None = None,
    user: str | None = None,
    timeout: float = 600,
    check: bool = True,
) -> CompletedProcess[str]:
    """As `query`, for a command that changes the node. Only the action of a change may call it.

    yield Change([node], "start chrony", partial(shell.run, node, ["systemctl", "start", "chrony"]))
    """
    _require_change(node, "run")
    return query(node, command, input=input, env=env, user=user, timeout=timeout, check=check)


def read(node: Node, path: str | PurePath) -> str | None:
    """Returns None if there is no such file. Bytes that are not UTF-8 come back whole through `write`."""
    found = node.call(shell.read, absolute(path))
    return found["content"].decode(errors="surrogateescape") if found else None


def write(node: Node, path: str | PurePath, content: str | bytes, *, mode: int | None = None) -> None:
    """Replaces the file in one step, and makes its folders. Only the action of a change may call it."""
    _require_change(node, "write")
    data = as_bytes(content)
    check_mode(mode)
    is_secret = holds_secret(data.decode(errors="replace"))
    node.call(shell.write, absolute(path), data, mode, is_secret)


@contextmanager
def changing(nodes: Sequence[Node]) -> Iterator[None]:
    token = _changing.set(nodes)
    try:
        yield
    finally:
        _changing.reset(token)


def absolute(path: str | PurePath) -> str:
    if not PurePosixPath(path).is_absolute():
        raise Misuse(f"{str(path)!r} is no absolute path. Start it with /.")
    return str(path)


def as_bytes(content: str | bytes) -> bytes:
    if isinstance(content, Secret):
        raise Misuse("the content is a secret. Take its value with .get_secret_value().")
    if not isinstance(content, str | bytes):
        raise Misuse(f"a file's content is text or bytes, and this is {type(content).__name__}.")
    data = content.encode(errors="surrogateescape") if isinstance(content, str) else content
    if len(data) > shell.LARGEST:
        raise Misuse("the content is larger than 16 MiB. Copy such a file with pyinfra's files.put.")
    return data


def check_mode(mode: int | None) -> None:
    # In decimal, 600, 644 and 755 are all above 0o777.
    if mode is not None and not (type(mode) is int and 0 <= mode <= 0o777):
        raise Misuse(f"{mode!r} is no mode. Write it in octal, as in mode=0o644.")


def holds_secret(text: str) -> bool:
    return secrets.is_known(text) or secrets.without_known(text) != text


def _argv(command: Words) -> list[str]:
    if isinstance(command, str) or not command:
        raise Misuse('a command is a list of words, as in ["uname", "-r"]. For a shell: ["sh", "-c", TEXT].')
    argv = [_text(word) for word in command]
    if any(map(holds_secret, argv)):
        raise Misuse("every user of the node could read a secret in this command. Pass it as input= or env=.")
    return argv


def _text(value: object) -> str:
    """`str` would hand a command asterisks for a setting's secret, and b'...' for bytes."""
    if isinstance(value, SecretStr):
        raise Misuse("a command is given a secret as it is. Take its value with .get_secret_value().")
    if isinstance(value, bytes):
        raise Misuse("a command takes text, and is given bytes. Decode them, or write them to a file.")
    return str(value)


def _require_change(node: Node, function: str) -> None:
    allowed = _changing.get()
    if not allowed:
        raise Misuse(
            f"shell.{function} would change {node} while the plan is made, also with --dry. Give it to a "
            f"Change as its action: partial(shell.{function}, node, ...). To look, use shell.query."
        )
    if node not in allowed:
        raise Misuse(
            f"a change to {', '.join(map(str, allowed))} calls shell.{function} on {node}. A lambda in a "
            "loop sees the loop's last node: use functools.partial. Or list both nodes in the change."
        )
