from sparkfleet_runtime.node.fabric import netplan


def test_a_file_about_an_interface_with_a_longer_name_is_not_the_fabrics(tmp_path, monkeypatch):
    monkeypatch.setattr(netplan, "OWN", tmp_path / netplan.OWN.name)
    for name in ("eth1", "eth10", "veth1", "eth1.100"):
        (tmp_path / f"{name}.yaml").write_text(f"network:\n  ethernets:\n    {name}: {{dhcp4: true}}\n")
    found = netplan.mentioning([{"name": "eth1", "mac": ""}])
    assert set(found) == {str(tmp_path / "eth1.yaml"), str(tmp_path / "eth1.100.yaml")}
