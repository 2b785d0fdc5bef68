"""Stands for SSH and the agents, so that pyinfra's own command can run a deploy with no hosts.

A test's config.py calls `install()`. Each call of a node is noted in calls.log, as "HOST FUNCTION ROOT".
past.json, if it is there, holds for each host what earlier deploys left on it.
"""

import json
from pathlib import Path

from pyinfra.api.exceptions import ConnectError

from sparkfleet.remote import login
from sparkfleet.ssh.connector import OpenSSHConnector, ParamikoConnector

DOWN = set()  # the hosts that refuse a login
_NO_PAST = {"root": None, "rank": None, "args": [], "env": []}


class _Channel:
    ssh_connection = ""

    def __init__(self, state, host, progress, anew):
        self._name = host.name

    def call(self, module, function, root, args, kwargs):
        with open("calls.log", "a") as log:
            log.write(f"{self._name} {function} {root}\n")
        if module.endswith(".past"):
            pasts = json.loads(Path("past.json").read_text()) if Path("past.json").exists() else {}
            return _NO_PAST | pasts.get(self._name, {})
        return {}


def _connect(connector):
    if connector.host.name in DOWN:
        raise ConnectError("Could not connect")


def install():
    for kind in (OpenSSHConnector, ParamikoConnector):
        kind.connect = _connect
        kind.disconnect = lambda connector: None
    login.open_channel = _Channel
