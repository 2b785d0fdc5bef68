import json
from types import SimpleNamespace

from sparkfleet_runtime.node.fabric import transient

ADDRESSES = {
    "172.16.0.1": {"scope": "global"},
    "172.16.1.1": {"scope": "global"},
    "172.16.2.1": {"scope": "global"},
    "172.16.3.1": {"scope": "global", "dynamic": True},
    "169.254.35.62": {"scope": "link"},
}
FILES = {
    "netplan/40-cx7.yaml": "addresses: [172.16.0.10/24]  # It was 172.16.0.1.",
    "NetworkManager/system-connections/cx7.nmconnection": "address1=172.16.1.1/24",
    "systemd/system/ring.service": "ExecStart=ip address add 172.16.2.1/24 dev enp1s0f0np0",
}


def test_only_a_static_address_that_no_file_names_is_lost_in_a_reboot(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    links = [{"addr_info": [{"local": address, **fields} for address, fields in ADDRESSES.items()]}]
    monkeypatch.setattr(transient, "ETC", tmp_path)
    monkeypatch.setattr(transient, "run", lambda argv: SimpleNamespace(stdout=json.dumps(links)))
    ports = [{"addresses": [f"{address}/24"]} for address in ADDRESSES]
    assert transient.addresses(ports) == ["172.16.0.1/24"]
