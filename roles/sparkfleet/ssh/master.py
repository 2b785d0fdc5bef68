"""One login to a host: an OpenSSH control master, which every command on that host then shares."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import gevent
from gevent.event import Event
from gevent.lock import Semaphore
from pyinfra import logger

from sparkfleet.ssh.child import Child
from sparkfleet.ssh.prompts import Prompts
from sparkfleet.ssh.target import Target, program
from sparkfleet_runtime.errors import SparkfleetError

# Ends ssh and removes its folder when our end of standard input closes, so also when we are killed: the
# nodes' agents and locks last as long as the connection.
_TETHER = """
trap '' INT QUIT
folder=$1; shift
"$@" &
ssh=$!
exec 3<&0 2>/dev/null
(read -r _ <&3; kill $ssh) &
trap 'kill $ssh' HUP TERM
wait $ssh
kill $!
rm -rf "$folder"
"""
# These come before the user's arguments, and so win. The user's own masters and forwards are left alone.
_FIXED = (
    "-oControlMaster=yes",
    "-oControlPersist=no",
    "-oClearAllForwardings=yes",
    "-oPermitLocalCommand=no",
    "-oCompression=no",
)
_DEFAULTS = (
    # Banners show at this level, and Tailscale's holds the link to approve a login.
    "-oLogLevel=INFO",
    "-oServerAliveInterval=5",
    "-oServerAliveCountMax=6",
    # AES-GCM has instructions of its own on every CPU we meet; the default cipher has not.
    "-oCiphers=^aes128-gcm@openssh.com",
)
_POLL_SECONDS = 0.01
_SLOW_SECONDS = 3
_CHATTER = ("@", "Warning: Permanently added", "Permission denied, please try again", "debug")
_KEY_TROUBLES = ("Load key ", "Warning: Identity file ", "no such identity")
_AFTERMATH = ("Connection closed by UNKNOWN", "kex_exchange_identification: Connection closed by remote")

_second_attempt = Semaphore()


class LoginFailed(SparkfleetError):
    """In the words of ssh, with a remedy."""


class LoginRefused(LoginFailed):
    """Another attempt would fail too, and might lock the account."""


class Master:
    def __init__(self, name: str, target: Target, options: list[str]) -> None:
        self._name = name
        self._lines: list[str] = []
        self._ended = Event()
        # Not in TMPDIR, since a socket's path may have only about 100 bytes.
        folder = Path(tempfile.mkdtemp(prefix="sparkfleet-ssh-", dir="/tmp"))
        self._socket = folder / "control"
        self.prompts = Prompts(name, target, folder, give_up=self.close)
        # No option undoes -C, which makes an upload several times slower.
        arguments = [word for word in target.arguments if word != "-C"]
        ssh = [program(), *_FIXED, *options, *arguments, *_DEFAULTS]
        if target.connect_timeout:
            ssh.append(f"-oConnectTimeout={target.connect_timeout}")
        ssh += ["-N", "-S", str(self._socket), "--", target.host]
        self._process = Child(["sh", "-c", _TETHER, "sh", str(folder), *ssh], self.prompts.environment())
        self._process.output.close()
        gevent.spawn(self._watch)

    def wait_for_login(self) -> bool:
        """ssh opens its socket once it has logged in."""
        slow_from = time.monotonic() + _SLOW_SECONDS
        shown = 0
        while not self._socket.exists() and not self._ended.wait(_POLL_SECONDS):
            if time.monotonic() > slow_from and not self.prompts.has_waited:
                for line in self._lines[shown:]:
                    logger.info(f"[{self._name}] {line}")
                    shown += 1
        self.prompts.close()
        if self._ended.is_set():
            return False
        for line in self._lines[shown:]:
            if line.lower().startswith("warning:"):
                logger.warning(f"[{self._name}] {line}")
        self._lines.clear()
        return True

    def client(self) -> list[str]:
        """An `ssh` that lacks only a host, whose name plays no part, and a command. It never logs in."""
        return [program(), "-F/dev/null", f"-S{self._socket}", "-oProxyCommand=false", "-enone"]

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def last_words(self) -> str:
        lines = [line for line in self._lines if not line.startswith(_CHATTER)]
        causes = [line for line in lines if not line.startswith(_AFTERMATH)] or lines
        return ". ".join(line.rstrip(".") for line in causes[-3:])

    def unusable_keys(self) -> list[str]:
        """What ssh has said of keys that are missing or that others may read, before it tried a password."""
        return [line.rstrip(".") for line in self._lines if line.startswith(_KEY_TROUBLES)]

    def has_said(self, text: str) -> bool:
        return any(text in line for line in self._lines)

    def close(self) -> None:
        self._process.input.close()

    def _watch(self) -> None:
        reader = gevent.spawn(self._read_errors)
        self._process.wait()
        # A proxy command may keep standard error open for longer.
        reader.join(0.5)
        self.close()
        self._ended.set()

    def _read_errors(self) -> None:
        with self._process.errors, self._process.errors.makefile("rb") as errors:
            for line in errors:
                if text := line.decode(errors="replace").strip():
                    self._lines.append(text)


def log_in(name: str, target: Target, forward_agent: bool) -> Master:
    if not target.host_key_checking:
        target = _with_defaults(target)
    options = [f"-oStrictHostKeyChecking={target.host_key_checking}"]
    if target.password or target.passphrase:
        options.append("-oBatchMode=no")
    if forward_agent:
        options.append("-A")
    master = Master(name, target, options)
    if master.wait_for_login():
        return master

    # An agent that holds many keys offers them before the one that is named.
    is_crowded = master.has_said("Too many authentication failures") and "-i" in target.arguments
    if is_crowded:
        options.append("-oIdentitiesOnly=yes")
    # A hardware key signs for one host at a time.
    was_busy = master.has_said("signing failed")
    if is_crowded or was_busy or _ran_out_of_time(master):
        with _second_attempt:
            master = Master(name, target, options)
            if master.wait_for_login():
                return master
    raise _failure(master)


def _with_defaults(target: Target) -> Target:
    """pyinfra's defaults count only where the SSH config leaves those of OpenSSH."""
    configured = target.resolve()
    checking = configured["stricthostkeychecking"]
    target = replace(target, host_key_checking="accept-new" if checking == "ask" else checking)
    if configured["connecttimeout"] != "none":
        target = replace(target, connect_timeout=None)
    return target


def _ran_out_of_time(master: Master) -> bool:
    """The clocks of ssh and sshd run on while a person types, also for another host."""
    return master.prompts.has_waited and not isinstance(_failure(master), LoginRefused)


def _failure(master: Master) -> LoginFailed:
    if master.prompts.unanswered:
        return LoginRefused(". ".join([*master.unusable_keys(), master.prompts.unanswered]) + ".")
    cause = master.last_words() or "ssh ended without a message"
    if master.has_said("REMOTE HOST IDENTIFICATION HAS CHANGED"):
        return LoginRefused(f"{cause}. If the host was reinstalled, remove its old key with ssh-keygen -R.")
    if master.has_said("Host key verification failed"):
        return LoginRefused(f"{cause}. Log in once with ssh, to accept the host's key.")
    if master.has_said("Permission denied") or master.has_said("Too many authentication failures"):
        return LoginRefused(f"{cause}. Check the user and the key, or install one with ssh-copy-id.")
    return LoginFailed(f"{cause}. Check that the host is up, and that ssh reaches it.")
