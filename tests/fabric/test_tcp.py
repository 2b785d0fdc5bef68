"""Telling which tool filters a host's traffic. tests/spark has real connections through a real firewall."""

from subprocess import CompletedProcess

import pytest

from sparkfleet_runtime.node.fabric import tcp
from sparkfleet_runtime.node.process import MISSING


def chain(table, name):
    return f"table {table} {{\n\tchain {name} {{\n\t\ttype filter hook input priority filter;\n\t}}\n}}\n"


HARMLESS = {
    "ufw": "Status: inactive\n",
    "iptables": "-P INPUT ACCEPT\n-A INPUT -j ts-input\n",
    "nft": chain("ip filter", "INPUT") + chain("inet sparkfleet", "input"),
}


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ({}, None),
        ({"ufw": "Status: active\n", "iptables": "-P INPUT DROP\n"}, "ufw"),
        ({"firewall-cmd": "running\n", "nft": chain("inet firewalld", "filter_INPUT")}, "firewalld"),
        ({"iptables": "-P INPUT ACCEPT\n-A INPUT -j REJECT\n"}, "iptables"),
        ({"nft": HARMLESS["nft"] + chain("inet filter", "input")}, "nftables"),
    ],
)
def test_the_tool_that_owns_the_rules_is_named(monkeypatch, outputs, expected):
    def run(argv, check):
        output = (HARMLESS | outputs).get(argv[0], "")
        return CompletedProcess(argv, 0 if output else MISSING, output, "")

    monkeypatch.setattr(tcp, "run", run)
    assert tcp.firewall(None) == expected
