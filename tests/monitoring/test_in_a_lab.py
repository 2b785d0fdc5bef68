"""`sparkfleet prometheus`, and an owner's mistakes in the settings."""

import subprocess

import pytest
import yaml
from pydantic import SecretStr

from sparkfleet.monitoring import prometheus
from sparkfleet.site.host_settings import read_settings
from tests.monitoring.certificates import self_signed
from tests.monitoring.programs import promtool
from tests.site.project import SECRET, VAULT

HOSTS = """\
sparks:
  hosts:
    spark-1: {ansible_host: 192.0.2.1}
    spark-2: {ansible_host: 192.0.2.2, sparkfleet_metrics_host: "2001:db8::2"}
    other: {sparkfleet_cluster: bare, sparkfleet_metrics_key: ""}
"""


@pytest.mark.slow
def test_it_writes_what_promtool_accepts_and_keeps_the_key_out_of_git(lab):
    chain, key = self_signed(lab.root, "*.lab.example")
    tls = f"sparkfleet_tls_certificate: {chain}\nsparkfleet_tls_key: {key}\n"
    lab.inventory("lab", f"sparkfleet_metrics_key: {lab.inline(SECRET)}\n{tls}", HOSTS)
    assert "ANSIBLE_VAULT_PASSWORD_FILE" in lab.sparkfleet("prometheus", status=2).stderr

    printed = lab.sparkfleet("prometheus", folder="inventories", **VAULT).stdout
    assert "bare is left out" in printed
    folder = lab.root / "prometheus"
    assert "9 rules found" in promtool("check", "config", folder / "sparkfleet.yml")
    promtool("check", "rules", folder / "sparkfleet-alerts.yml")
    ours, engines = yaml.safe_load((folder / "sparkfleet.yml").read_text())["scrape_configs"]
    assert [found["targets"] for found in ours["static_configs"]] == [
        ["192.0.2.1:29511"],
        ["[2001:db8::2]:29511"],
    ]
    assert (engines["metrics_path"], engines["scheme"]) == ("/metrics/vllm", "https")
    assert ours["tls_config"]["server_name"] == "metrics.lab.example"

    [holder] = [path for path in folder.rglob("*") if path.is_file() and SECRET in path.read_text()]
    assert holder == folder / ours["authorization"]["credentials_file"]
    assert (holder.read_text(), holder.stat().st_mode & 0o777) == (SECRET, 0o600)
    subprocess.run(f"git init -q . && git check-ignore -q {holder}", shell=True, cwd=lab.root, check=True)


def test_it_needs_a_key_and_replaces_only_its_own_files(lab):
    assert "no cluster has a sparkfleet_metrics_key" in lab.sparkfleet("prometheus", status=2).stderr
    lab.inventory("lab", f"sparkfleet_metrics_key: {SECRET}\n", hosts=1)
    lab.write({"etc/sparkfleet-alerts.yml": "groups: []\n"})
    assert "is yours" in lab.sparkfleet("prometheus", "--output", "etc", status=2).stderr
    assert [path.read_text() for path in (lab.root / "etc").iterdir()] == ["groups: []\n"]


def test_a_key_file_that_was_given_to_prometheus_stays_its_own(tmp_path, monkeypatch):
    def write(key):
        return prometheus.write(tmp_path, [prometheus.Scraped("lab", {"spark-1": "192.0.2.1:29511"}, key)])

    write("first-key")
    [file] = tmp_path.glob("*/lab.key")
    file.chmod(0o640)
    write("second-key")
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("second-key", 0o640)

    # As after a chown, which would not keep root out.
    monkeypatch.setattr(prometheus.os, "access", lambda *_: False)
    written, [note] = write("third-key")
    assert (file.read_text(), file in written) == ("second-key", False)
    assert f"{file} is not yours" in note


def settings_of(**values):
    return read_settings({f"sparkfleet_{name}": value for name, value in values.items()})


@pytest.mark.parametrize(
    ("values", "mistake"),
    [
        ({"api_key": SECRET}, "sparkfleet_metrics_key is also in sparkfleet_api_key,"),
        ({"api_keys": {"laptop": f"{SECRET}\n"}}, "sparkfleet_metrics_key is also in sparkfleet_api_keys,"),
        ({"metrics_port": 8000}, "sparkfleet_metrics_port and sparkfleet_api_port are both 8000"),
        ({"sync_port": 29511}, "sparkfleet_metrics_port and sparkfleet_sync_port are both 29511"),
        ({"metrics_host": "spark-1"}, "expected one of the host's IP addresses"),
        ({"notify_command": ["curl", SECRET]}, "sparkfleet_notify_command: expected text, found a list"),
        ({"notify_command": f"{SECRET}\0"}, "control character"),
        ({"notify_command": SECRET * 2000}, "Put a script on the hosts"),
    ],
)
def test_mistakes(values, mistake):
    [found] = settings_of(metrics_key=SECRET, **values)[1]
    assert mistake in found and SECRET not in found


def test_a_command_from_a_file_of_windows_and_an_old_lab_on_our_port():
    settings, mistakes = settings_of(notify_command="\ufeffecho first\r\n\techo second\r\n", watch_port=29511)
    assert (settings.notify_command, mistakes) == (SecretStr("echo first\n\techo second"), [])
