"""docs/api.md, followed on two hosts, with curl as the client."""

import json
import re

import pytest

from tests.access.issuing import NAME, authority, issue
from tests.manual.reader import Reader, blocks
from tests.serving.fleet import standin_fleet

HOSTS = ["spark-1", "spark-2"]
MAKE_KEYS, OPEN, UPDATE = blocks("api.md", "sh")
[SETTINGS] = blocks("api.md", "yaml")
DEPLOY = "pyinfra inventories/lab.py deploys/{}.py"
OUTCOME = """\
from pyinfra.operations import python

from sparkfleet.serving import outcome

cluster = outcome.cluster()
python.call(function=lambda: print(f"[{cluster.url} {cluster.model_name} {cluster.api_key is not None}]"))
"""
ROOT_CA = authority()
ISSUER = authority("issuer", ROOT_CA)


class Owner(Reader):
    def with_vault(self, commands, status=0):
        home = self.folder.parent
        # The examples must leave nothing in the developer's own home.
        commands = commands.replace("~/", f"{home}/")
        said = self.type(f"export ANSIBLE_VAULT_PASSWORD_FILE=password\n{commands}", status)
        for secret in (self.key("laptop"), self.key("ci"), self.issued.key.splitlines()[1]):
            assert secret not in said
        return said

    def key(self, name):
        return (self.folder.parent / f"{name}.key").read_text()

    def get_certificate(self, days):
        self.issued = issue(by=ISSUER, days=days)
        self.save("tls/chain.pem", self.issued.pem + ISSUER.pem)
        self.save("tls/key.pem", self.issued.key)

    def ask(self, said, key):
        """Runs the closing line on a worker. Returns the status, and if it met the newest certificate."""
        [line] = re.findall(r"^ *(curl .*)", said, re.MULTILINE)
        options = "--cacert /run/ca.pem -sSo /dev/null -w '%{http_code} %{certs}'"
        answer = self.fleet.lab.on(
            "spark-2", "bash", "-c", f"API_KEY={self.key(key)}\n{line} {options}"
        ).stdout
        return int(answer.split()[0]), self.issued.pem in answer

    def delete_line(self, start):
        self.variables.write_text(re.sub(rf"(?m)^ *{start}.*\n", "", self.variables.read_text()))


@pytest.fixture
def owner(new_lab, tmp_path):
    found = Owner(standin_fleet(new_lab, tmp_path, hosts=2), tmp_path)
    found.save("password", "sesame\n")
    found.fleet.lab.on("spark-2", "cat > /run/ca.pem", input=ROOT_CA.pem)
    found.get_certificate((-1, 90))
    return found


def test_an_owner_opens_the_api_withdraws_a_key_renews_and_goes_back(owner):
    fleet = owner.fleet
    owner.with_vault(MAKE_KEYS)
    owner.add_variables(SETTINGS)
    opened = owner.with_vault(OPEN)
    assert f"at https://{NAME}:8000/v1" in opened
    assert [owner.ask(opened, key) for key in ("laptop", "ci")] == [(200, True)] * 2
    modes = fleet.lab.on("spark-2", f"stat -c '%a %U %G' {fleet.root}/secrets/*").stdout
    assert set(modes.splitlines()) == {"640 root sparkfleet"}
    [closed] = json.loads(owner.type(DEPLOY.format("status") + " --json 2>/dev/null"))["clusters"]
    assert (closed["drift_checked"], closed["endpoint"]["healthy"]) == (True, True)
    assert "sparkfleet_api_keys" in closed["unchecked"]

    owner.save("deploys/ask.py", OUTCOME)
    assert f"[https://{NAME}:8000/v1 small-model True]" in owner.with_vault(DEPLOY.format("ask") + " -y")

    pids = fleet.pids(HOSTS)
    owner.delete_line("laptop:")
    owner.get_certificate((-1, 120))
    assert "withdraw the API key laptop" in owner.with_vault(UPDATE)
    assert [owner.ask(opened, key) for key in ("laptop", "ci")] == [(401, True), (200, True)]

    # A second renewal, since vLLM left to itself notices only the first.
    owner.get_certificate((-85, 5))
    owner.with_vault(UPDATE)
    assert owner.ask(opened, "ci") == (200, True)
    assert fleet.pids(HOSTS) == pids
    assert "The TLS certificate expires on" in owner.type(DEPLOY.format("status"), status=1)

    owner.delete_line("sparkfleet_tls_")
    fault = """ -y --data 'sparkfleet_engine_env={"STANDIN_FAULT": "wrong"}'"""
    assert "serves again" in owner.with_vault(DEPLOY.format("serve") + fault, status=1)
    assert owner.ask(opened, "ci") == (200, True)
    plain = owner.with_vault(DEPLOY.format("serve") + " -y")
    assert "turns TLS off" in plain
    assert owner.ask(plain, "ci") == (200, False)
    back = owner.with_vault(DEPLOY.format("rollback") + " -y")
    assert [owner.ask(back, key) for key in ("laptop", "ci")] == [(401, True), (200, True)]

    owner.with_vault(DEPLOY.format("report") + " -y")
    [report] = [path.read_text() for path in owner.folder.glob("sparkfleet-report-*.json")]
    assert "api_keys" in report
    assert owner.key("ci") not in report and owner.issued.key.splitlines()[1] not in report
