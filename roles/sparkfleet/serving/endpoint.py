"""Where a cluster serves, and how to ask it."""

import json
import shlex
from ipaddress import ip_address

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.remote.node import Node
from sparkfleet.remote.openssh import tunnel_command
from sparkfleet.serving import exam
from sparkfleet_runtime.node.serving import api
from sparkfleet_runtime.node.state import Launch


def endpoint(cluster: Cluster, launch: Launch, head: Node | None = None) -> str:
    """`head` is the node of rank 0, for a launch that may not follow the inventory's order."""
    head = head or cluster.nodes[0]
    address = ip_address(launch["api_host"])
    host = address_from_here(head, address.version) if address.is_unspecified else str(address)
    if ":" in host:
        host = f"[{host}]"
    url = f"http://{host}:{launch['api_port']}/v1"
    request: dict[str, object] = {"model": launch["served_name"]}
    template = exam.template_of(head, launch)
    if template:
        route = "chat/completions"
        request["messages"] = [{"role": "user", "content": "Hello"}]
    else:
        route = "completions"
        request["prompt"] = "Once upon a time"
    request |= exam.chat_fields(template)
    curl = f"curl {url}/{route} --json {shlex.quote(json.dumps(request))}"
    if cluster.settings.api_key or api.is_public(launch):
        curl += ' -H @- <<< "Authorization: Bearer $SPARKFLEET_API_KEY"'
    lines = [f"{cluster.name} serves {launch['served_name']} at {url}", f"  {curl}"]
    if not api.is_public(launch):
        forward = f"{launch['api_port']}:{host}:{launch['api_port']}"
        if tunnel := tunnel_command(head, forward):
            lines[0] += f" on {head}. To reach it from here: {shlex.join(tunnel)}"
    return "\n".join(lines)


def address_from_here(head: Node, ip_version: int) -> str:
    """For an API that listens on every address of one version of IP."""
    if head.facts["entry_address"]:
        entry = ip_address(head.facts["entry_address"])
        if entry.version == ip_version and not (entry.is_loopback or entry.is_link_local):
            return str(entry)
    return head.facts["ssh_address"] or head.facts["hostname"]
