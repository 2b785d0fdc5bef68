"""Keeps all but the cluster's own nodes from the ranks' ports, which have no authentication.

Ranks listen on ports of their own choosing, so the rule goes by user: the service user's sockets may not
accept a stranger. No rule can match SSH, and other tables are left alone.
"""

import pwd
from collections.abc import Iterable
from ipaddress import ip_address

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.fabric.addresses import is_own
from sparkfleet_runtime.node.layout import USER, Layout
from sparkfleet_runtime.node.process import run
from sparkfleet_runtime.node.state import Launch

_DELETE = "table inet sparkfleet\ndelete table inet sparkfleet\n"
_RULES = """\
table inet sparkfleet {{
  set peers {{ type ipv4_addr; elements = {{ {peers} }}; }}
  chain input {{
    type filter hook input priority -10; policy accept;
    iifname != "lo" tcp dport {{ {ports} }} tcp flags & (syn | ack) == syn jump callers
  }}
  chain callers {{
    ip saddr @peers return
    drop
  }}
  chain output {{
    type filter hook output priority -10; policy accept;
    oifname != "lo" meta skuid {uid} tcp sport != {api_port} tcp flags & (syn | ack) == syn | ack jump replies
  }}
  chain replies {{
    ip daddr @peers return
    drop
  }}
}}
"""


def load(layout: Layout, launch: Launch, peers: Iterable[str]) -> None:
    addresses = sorted({a for a in (*launch["addresses"], *peers) if ip_address(a).version == 4})
    ports = [launch["watch_port"]]
    # Only rank 0 listens on the master port. On a worker it may be another program's.
    if not _is_worker(launch):
        ports.append(launch["master_port"])
    rules = _RULES.format(
        peers=", ".join(addresses),
        ports=", ".join(map(str, ports)),
        api_port=launch["api_port"],
        uid=pwd.getpwnam(USER).pw_uid,
    )
    try:
        run(["nft", "--file", "-"], input=_DELETE + rules)
    except SparkfleetError as error:
        remedy = "To serve with the ranks' ports open, add firewall to sparkfleet_skip_checks"
        raise SparkfleetError(f"the firewall did not load. {remedy}. {error}") from None


def unload() -> None:
    run(["nft", "--file", "-"], input=_DELETE, check=False)


def _is_worker(launch: Launch) -> bool:
    return any(map(is_own, launch["addresses"][1:]))
