"""What `sparkfleet check` and `config` make of keys and certificates, with the vault and without it."""

import base64
import json

import pytest

from sparkfleet.site.certificates import read_pair
from sparkfleet.site.engine_rules import settle
from sparkfleet.site.profiles import rules
from sparkfleet.site.project import template_dir
from sparkfleet.site.settings import Settings
from sparkfleet.site.stack import load_stack
from sparkfleet_runtime.errors import InputError
from tests.access.issuing import NAME, issue
from tests.lab.conftest import fork_server, lab  # noqa: F401
from tests.lab.labs import SETTINGS, VARIABLES, messages
from tests.site.project import SECRET, VAULT

pytestmark = pytest.mark.slow

GOOD = issue()
FILES = "sparkfleet_tls_certificate: {}\nsparkfleet_tls_key: {}\n"


def test_check_names_each_mistake_at_its_line(lab):  # noqa: F811
    old = issue(days=(-90, -1))
    lab.write({"a.crt": GOOD.pem, "a.key": GOOD.key, "old.crt": old.pem, "old.key": old.key})
    lab.write({"inventories/profiles/open.yml": "sparkfleet_tls_certificate: a.crt\n"})
    mistakes = {
        "expired": (FILES.format("old.crt", "old.key"), 1, "expired on"),
        "other": (FILES.format("a.crt", "old.key"), 2, "is not the key of"),
        "half": ("sparkfleet_tls_key: a.key\n", 1, "TLS needs both"),
        "mutual": (
            FILES.format("a.crt", "a.key") + "sparkfleet_engine_args: --ssl-cert-reqs 2\n",
            3,
            "take out",
        ),
    }
    for name, (settings, _, _) in mistakes.items():
        lab.inventory(name, settings, hosts=1)
    findings = {finding["file"]: finding for finding in lab.check(status=1)["findings"]}
    assert (
        "a profile does not decide who can reach" in findings.pop("inventories/profiles/open.yml")["message"]
    )
    assert len(findings) == len(mistakes)
    for name, (_, line, part) in mistakes.items():
        finding = findings[VARIABLES.format(name)]
        assert (finding["line"], part in finding["message"]) == (line, True), finding


def test_a_key_in_the_vault_is_checked_if_that_is_open_and_never_shown(lab):  # noqa: F811
    keys = f"sparkfleet_api_host: 0.0.0.0\nsparkfleet_api_keys:\n  ci: {lab.inline(SECRET)}\n"
    lab.write({"a.crt": GOOD.pem, "a.key": lab.encrypted(issue().key)})
    lab.write({SETTINGS: FILES.format("a.crt", "a.key") + keys})
    assert "is not the key of" in messages(lab.check(status=1, **VAULT)["findings"])
    assert "sparkfleet_tls_key, since the vault is closed" in messages(lab.check()["unchecked"])

    [opened] = lab.config(**VAULT)["clusters"].values()
    assert opened["settings"]["sparkfleet_api_keys"]["value"] == {"ci": "****"}
    assert opened["settings"]["sparkfleet_tls_key"]["value"] == "****"
    assert opened["settings"]["sparkfleet_tls_certificate"]["value"] == str(lab.root / "a.crt")
    assert opened["endpoint"]["url"] == f"https://{NAME}:8000/v1"
    assert "PRIVATE" not in json.dumps([opened, lab.hosts(file="inventories/lab.py", **VAULT)])


def test_check_refuses_a_key_that_yaml_does_not_read_as_text_as_a_deploy_does(lab):  # noqa: F811
    lab.write(
        {SETTINGS: "sparkfleet_api_keys:\n  ci:\nsparkfleet_metrics_key: 0123\nsparkfleet_api_key: no\n"}
    )
    said = messages(lab.check(status=1)["findings"])
    assert "the key ci is empty" in said
    assert said.count("Put it in quotes") == 2


@pytest.mark.parametrize(
    "given",
    ["".join(GOOD.key.splitlines()[1:-1]), base64.b64encode(GOOD.key.encode()).decode()],
    ids=["body", "whole"],
)
def test_a_private_key_in_bare_base64_is_not_printed_as_the_name_of_a_file(given):
    with pytest.raises(InputError, match="holds no private key in PEM"):
        read_pair(Settings(tls_certificate=GOOD.pem, tls_key=given))


@pytest.mark.parametrize("flag", ["--disable-ssl-refresh", "--ssl_cert_reqs=2"])
def test_flags_that_would_break_tls_are_refused_only_with_it(flag):
    stack = load_stack(template_dir() / "inventories/stacks/gb10.toml")
    assert settle(stack, Settings(engine_args=flag))[1] == []
    [mistake] = settle(stack, Settings(engine_args=flag, tls_certificate="a.crt", tls_key="a.key"))[1]
    assert "take out --" in mistake


def test_a_profile_holds_no_option_of_another_deploy_and_nothing_on_exposure():
    starts = ("logs_", "bench_", "maintain_", "remove_", "metrics_", "notify_", "tls_", "api_key")
    entries = {f"sparkfleet_{name}": "1" for name in Settings.model_fields if name.startswith(starts)}
    refusals = rules.mistakes(entries)
    assert [refusal.partition(":")[0] for refusal in refusals] == list(entries)
    assert all(refusal.endswith(("in the inventory.", "with --data.")) for refusal in refusals)
