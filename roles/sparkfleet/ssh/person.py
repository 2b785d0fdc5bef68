"""Puts a question to whoever runs the deploy, where `ssh` would: on the terminal, or by SSH_ASKPASS."""

import getpass
import os
import signal
import sys

from gevent import subprocess


def ask(text: str, kind: str, echo: bool) -> str | None:
    """None if there is nobody to ask, or if they decline. `kind` is SSH_ASKPASS_PROMPT's value."""
    has_terminal = _has_terminal()
    if _uses_askpass(has_terminal):
        return _by_askpass(text, kind)
    if has_terminal:
        return _on_terminal(text, echo)
    return None


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDWR))
    except OSError:
        return False
    return True


def _uses_askpass(has_terminal: bool) -> bool:
    """By the rules of ssh(1)."""
    required = os.environ.get("SSH_ASKPASS_REQUIRE", "").lower()
    if required in ("force", "never"):
        return required == "force"
    has_display = bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
    return has_display and (required == "prefer" or not has_terminal)


def _by_askpass(text: str, kind: str) -> str | None:
    command = [os.environ.get("SSH_ASKPASS") or "ssh-askpass", text]
    env = dict(os.environ)
    if kind:
        env["SSH_ASKPASS_PROMPT"] = kind
    try:
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    except OSError:
        return None
    if done.returncode:
        return None
    return os.fsdecode(done.stdout).partition("\n")[0]


def _on_terminal(text: str, echo: bool) -> str | None:
    """Holds up every greenlet, so that nothing is printed over the question."""
    sys.stderr.flush()  # This clears pyinfra's spinner.
    # The deploy's own handler of Ctrl-C exits at once, which would leave the terminal without its echo.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        try:
            return _read_line(text) if echo else getpass.getpass(text)
        finally:
            signal.signal(signal.SIGINT, handler)
    except KeyboardInterrupt:
        signal.raise_signal(signal.SIGINT)
        return None
    except EOFError:
        return None


def _read_line(text: str) -> str:
    with open("/dev/tty", "r+b", buffering=0) as terminal:
        terminal.write(os.fsencode(text))
        return os.fsdecode(terminal.readline()).strip()
