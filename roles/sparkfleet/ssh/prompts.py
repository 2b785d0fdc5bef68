"""Answers what `ssh` asks during a login: from the inventory, from earlier answers, or by asking.

All hosts log in at once, so their questions come here by way of askpass.sh, and take turns.
"""

import json
import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import gevent
from gevent import socket as cooperative
from gevent.lock import Semaphore
from pyinfra import logger

from sparkfleet.ssh import person
from sparkfleet.ssh.target import Target

_turn = Semaphore()
# By the question's text. A key is unlocked once for all hosts, and a reboot asks for nothing again.
_remembered: dict[str, str] = {}


class Prompts:
    """Those of one login. `give_up` ends it."""

    def __init__(self, name: str, target: Target, folder: Path, give_up: Callable[[], None]) -> None:
        self.unanswered: str | None = None  # the last question that got no answer, with its remedy
        self.has_waited = False  # for a person
        self._name = name
        self._target = target
        self._give_up = give_up
        self._tried: dict[tuple[int, str], str] = {}  # by the process that asked, and the text
        self._answering = Semaphore()
        self._path = folder / "askpass"
        self._listener = cooperative.socket(socket.AF_UNIX)
        self._listener.bind(str(self._path))
        self._listener.listen()
        self._server = gevent.spawn(self._serve)

    def environment(self) -> dict[str, str]:
        """The `ssh` to a jump host inherits it."""
        return {
            **os.environ,
            "SSH_ASKPASS": str(Path(__file__).with_name("askpass.sh")),
            "SSH_ASKPASS_REQUIRE": "force",
            "SPARKFLEET_ASKPASS": str(self._path),
            "SPARKFLEET_PYTHON": sys.executable,
        }

    def close(self) -> None:
        # A question that is open stays so, since its answer serves the next attempt.
        with self._answering:
            self._server.kill()
        self._listener.close()

    def _serve(self) -> None:
        while True:
            connection, _ = self._listener.accept()
            with connection, connection.makefile("rb") as lines, suppress(OSError, json.JSONDecodeError):
                question = json.loads(lines.readline())
                with self._answering:
                    answer = self._answer(**question)
                if answer is not None:
                    connection.sendall(os.fsencode(answer) + b"\n")

    def _answer(self, text: str, kind: str, asker: int) -> str | None:
        if kind == "none":
            # A notice, such as to touch a hardware key.
            logger.info(f"[{self._name}] {text}")
            return None
        refused = self._tried.get((asker, text))
        answer = self._given(text)
        if answer is None:
            answer = self._ask(text, kind, refused)
            remedy = _remedy(text)
        else:
            remedy = "The one that the inventory or the command line gives was refused"
            if answer == refused:
                answer = None
        if answer is not None:
            self._tried[asker, text] = answer
            return answer
        self.unanswered = f'ssh asked "{_summary(text)}". {remedy}'
        # Without a passphrase ssh goes on to its next key. Without a password it would send an empty one.
        if not _is_passphrase(text):
            self._give_up()
        return None

    def _given(self, text: str) -> str | None:
        if _is_passphrase(text):
            return self._target.passphrase
        if self._target.password and _is_password(text) and self._is_from_target(text):
            return self._target.password
        return None

    def _is_from_target(self, text: str) -> bool:
        """A jump host must not be sent the node's password."""
        options = self._target.resolve()
        login = f"{options['user']}@{options.get('hostkeyalias') or options['hostname']}"
        return text.startswith((f"{login}'s ", f"({login}) "))

    def _ask(self, text: str, kind: str, refused: str | None) -> str | None:
        self.has_waited = self.has_waited or _turn.locked()
        with _turn:
            answer = _remembered.get(text)
            if answer is None or answer == refused:
                _remembered.pop(text, None)
                answer = person.ask(text, kind, echo=_is_yes_or_no(text))
                self.has_waited = True
            # A one-time code is of no use twice, and a wrong PIN that is repeated would block its key.
            if answer is not None and (_is_passphrase(text) or _is_password(text) or _is_host_key(text)):
                _remembered[text] = answer
        return answer


def _is_passphrase(text: str) -> bool:
    return text.startswith("Enter passphrase for ")


def _is_password(text: str) -> bool:
    return text.rstrip().endswith(("'s password:", ") Password:"))


def _is_host_key(text: str) -> bool:
    return text.startswith("The authenticity of host ")


def _is_yes_or_no(text: str) -> bool:
    return "(yes/no" in text or text.startswith("Please type 'yes'")


def _summary(text: str) -> str:
    return text.strip().partition("\n")[0].rstrip(".:")


def _remedy(text: str) -> str:
    if _is_yes_or_no(text):
        other_way = "log in once with ssh, to accept the host's key"
    elif _is_passphrase(text):
        other_way = "give the key to an agent with ssh-add"
    else:
        other_way = "install a key with ssh-copy-id"
    return f"No answer came from a terminal or SSH_ASKPASS. Deploy from a terminal, or {other_way}"
