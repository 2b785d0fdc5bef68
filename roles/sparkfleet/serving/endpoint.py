"""Where a cluster serves, and how to ask it."""

import json
import shlex
from ipaddress import ip_address
from pathlib import Path

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.remote.node import Node
from sparkfleet.remote.openssh import tunnel_command
from sparkfleet.serving import certificate, exam
from sparkfleet.site.certificates import Certificate, is_address
from sparkfleet_runtime.node.serving import api, keys
from sparkfleet_runtime.node.serving.client import base_url
from sparkfleet_runtime.node.state import Launch


def endpoint(cluster: Cluster, launch: Launch, head: Node | None = None) -> str:
    """`head` is the node of rank 0, for a launch that may not follow the inventory's order."""
    head = head or cluster.nodes[0]
    address = address_of(head, launch)
    presented = certificate.on(head) if launch.get("tls") else None
    host = host_for(head, address, presented)
    url = url_of(launch, host)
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
    if is_address(address) and not is_address(host):
        # The name may be in no DNS, or lead elsewhere.
        curl += " --resolve " + shlex.quote(f"{host}:{launch['api_port']}:{_bracketed(address)}")
    if presented and presented.is_self_signed:
        file = cluster.settings.tls_certificate
        curl += f" --cacert {shlex.quote(str(file)) if isinstance(file, Path) else 'CERTIFICATE.pem'}"
    if cluster.settings.api_keys:
        # Not the variable that a deploy reads, which is no place for a named key.
        curl += ' -H @- <<< "Authorization: Bearer $API_KEY"'
    elif api.is_public(launch) or _has_key(cluster, head):
        curl += ' -H @- <<< "Authorization: Bearer $SPARKFLEET_API_KEY"'
    lines = [f"{cluster.name} serves {launch['served_name']} at {url}", f"  {curl}"]
    if presented and not presented.is_self_signed:
        lines.append("  If the certificate is from a CA of your own, add --cacert with that CA's file.")
    if not api.is_public(launch):
        forward = f"{launch['api_port']}:{_bracketed(address)}:{launch['api_port']}"
        if tunnel := tunnel_command(head, forward):
            lines[0] += f" on {head}. To reach it from here: {shlex.join(tunnel)}"
    return "\n".join(lines)


def url_of(launch: Launch, host: str) -> str:
    return base_url(host, launch["api_port"], launch.get("tls", False)) + "/v1"


def address_of(head: Node, launch: Launch) -> str:
    address = ip_address(launch["api_host"])
    return _address_from_here(head, address.version) if address.is_unspecified else str(address)


def host_for(head: Node, address: str, presented: Certificate | None) -> str:
    """What a client must call rank 0."""
    if not presented:
        return address
    return presented.host_for(address, head.facts["hostname"], head.facts["ssh_address"] or "", head.name)


def _has_key(cluster: Cluster, head: Node) -> bool:
    """A run without the vault has to ask the node."""
    if "api_key" in cluster.unknown:
        return bool(head.call(keys.held)["digests"])
    return bool(cluster.settings.api_key)


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _address_from_here(head: Node, ip_version: int) -> str:
    """For an API that listens on every address of one version of IP."""
    if head.facts["entry_address"]:
        entry = ip_address(head.facts["entry_address"])
        if entry.version == ip_version and not (entry.is_loopback or entry.is_link_local):
            return str(entry)
    return head.facts["ssh_address"] or head.facts["hostname"]
