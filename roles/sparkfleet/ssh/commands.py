"""Runs the commands of pyinfra's operations through a master."""

import shlex
import shutil
from contextlib import suppress
from typing import IO, Any

import gevent
from gevent import subprocess
from pyinfra.api.command import StringCommand
from pyinfra.connectors.util import CommandOutput, OutputLine, read_output_buffers, write_stdin

from sparkfleet.ssh.master import Master

# What a login shell prints comes before this.
_MARK = "sparkfleet-begins"
# Reads a command of $0 bytes, and runs it. A terminal would otherwise repeat it.
_FROM_INPUT = "; ".join(
    [
        "modes=$(stty -g 2>/dev/null) && stty raw -echo",
        f"echo {_MARK}",
        'command=$(dd bs=1 count="$0" 2>/dev/null)',
        '[ -z "$modes" ] || stty "$modes"',
        'eval "$command"',
    ]
)


def run(
    master: Master,
    command: StringCommand,
    *,
    flags: list[str],
    stdin: Any,
    timeout: int | None,
    print_output: bool,
    print_prefix: str,
) -> tuple[int, CommandOutput]:
    line = command.get_raw_value()
    hidden = b""
    # pyinfra writes `_sudo_password` and hidden values into the command, and a process list would show them.
    if line != command.get_masked_value():
        hidden = line.encode()
        line = shlex.join(["sh", "-c", _FROM_INPUT, str(len(hidden))])
    with _start(master, line, flags) as process:
        assert process.stdin and process.stdout and process.stderr
        try:
            if hidden:
                _skip_greeting(process.stdout)
            writer = gevent.spawn(_feed, process.stdin, hidden, stdin)
            output = read_output_buffers(process.stdout, process.stderr, timeout, print_output, print_prefix)
        except BaseException:
            process.kill()
            raise
        writer.get()
    if process.returncode == 255 and master.has_ended:
        output.combined_lines.append(OutputLine("stderr", _loss(master)))
    return process.returncode, output


def put(master: Master, file: IO[Any], path: str) -> None:
    with _start(master, shlex.join(["sh", "-c", 'exec cat > "$0"', path]), []) as process:
        assert process.stdin
        # If cat has ended early, it says why.
        with suppress(BrokenPipeError), process.stdin:
            while piece := file.read(1 << 20):
                process.stdin.write(piece.encode() if isinstance(piece, str) else piece)
        _finish(master, process)


def get(master: Master, path: str, file: IO[bytes]) -> None:
    with _start(master, shlex.join(["sh", "-c", f'echo {_MARK}; exec cat < "$0"', path]), []) as process:
        assert process.stdout
        _skip_greeting(process.stdout)
        shutil.copyfileobj(process.stdout, file)
        _finish(master, process)


def _start(master: Master, line: str, flags: list[str]) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [*master.client(), "-q", *flags, "node", line],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def _skip_greeting(output: IO[bytes]) -> None:
    for line in output:
        if line.rstrip().endswith(_MARK.encode()):
            return


def _feed(pipe: IO[bytes], hidden: bytes, stdin: Any) -> None:
    # A command need not read its input.
    with suppress(BrokenPipeError), pipe:
        pipe.write(hidden)
        if stdin:
            write_stdin(stdin, pipe)


def _finish(master: Master, process: "subprocess.Popen[bytes]") -> None:
    assert process.stderr
    errors = process.stderr.read().decode(errors="replace").strip()
    if process.wait():
        raise OSError(errors or _loss(master))


def _loss(master: Master) -> str:
    return f"The SSH connection was lost. {master.last_words()}".strip()
