"""`sparkfleet check`, beside the deploys whose refusals it foretells."""

import json
import os
import shutil

import pytest

from sparkfleet.site.project import find_lab
from sparkfleet.synth import synthesize
from tests.lab.labs import SETTINGS, TUNING, VARIABLES, diff, messages, places
from tests.site.project import SECRET, VAULT

pytestmark = pytest.mark.slow

# By the name of an inventory: the second line of its settings, and a part of the message.
MISTAKES = {
    "misspelt": ("sparkfleet_modle: /data/glm", "Did you mean sparkfleet_model?"),
    "prefix": ("sparkflet_model: /data/glm", "Did you mean sparkfleet_model?"),
    "port": ("sparkfleet_api_port: eighty", "expected a whole number"),
    "flag": (f"sparkfleet_engine_args: --api-key {SECRET}", "take out --api-key"),
    "variable": ("sparkfleet_engine_env: {VLLM_HOST_IP: 10.0.0.1}", "take out VLLM_HOST_IP"),
    "stack": ("sparkfleet_stack: gb1", "no such stack"),
    "profile": ("sparkfleet_profile: fast", "no such profile"),
    "rank": ("sparkfleet_rank: 0", "Give each host its own"),
    "template": ("sparkfleet_api_key: '{{ vault_kye }}'", "is undefined"),
    "yaml": ("sparkfleet_model: a: b", "YAML"),
    "connection": ("ansible_connection: winrm", "Deploys need ssh or local"),
}
PATCH = '[[patches]]\npath = "{}"\nsource = "vllm"\n'
OWNERS_CONFIG = """\
[defaults]
vault_password_file = mine
ask_vault_pass = true
become_password_file = sudo

[privilege_escalation]
become_ask_pass = true
"""
EARLY_ROLES = """\
from sparkfleet import artifacts, patches
from sparkfleet.release.apply import apply

apply({})
"""


def test_a_newcomers_mistakes_are_named_in_one_run_in_a_deploys_words(lab):
    for name, (line, _) in MISTAKES.items():
        lab.inventory(name, f"# Ours.\n{line}\n")
    found = lab.check(status=1, folder="inventories/lab/group_vars")
    assert not found["ok"]
    assert places(found["findings"]) == sorted((VARIABLES.format(name), 2) for name in MISTAKES)
    for name, (_, part) in MISTAKES.items():
        (finding,) = [each for each in found["findings"] if each["file"] == VARIABLES.format(name)]
        assert part in finding["message"]
        assert finding["message"] in lab.deploy(name)
    assert not (lab.root / "calls.log").exists()


def test_a_role_that_is_missing_or_does_not_load_is_named_with_its_place(lab):
    lab.write({SETTINGS: "sparkfleet_roles: [fans, clocs]\n", "roles/clocks.py": ""})
    lab.write({"roles/fans.py": "import json\nimport jsno\n"})
    findings = lab.check(status=1)["findings"]
    assert places(findings) == [(SETTINGS, 1), ("roles/fans.py", 2)]
    assert "Did you mean clocks?" in messages(findings)


def test_one_mistake_hides_no_other(lab):
    lab.write({SETTINGS: "sparkfleet_keep: many\nsparkfleet_kep: 1\nsparkfleet_engine_args: -tp 8\n"})
    lab.write({"deploys/early.py": EARLY_ROLES.format("artifacts.model")})
    findings = lab.check(status=1)["findings"]
    assert places(findings) == [(SETTINGS, 1), (SETTINGS, 2), (SETTINGS, 3)]
    lab.write({SETTINGS: "sparkfleet_engine_args: -tp 8\n"})
    assert findings[-1]["message"] in lab.deploy("lab", file="deploys/early.py")


def test_every_stack_is_checked_and_a_mistake_in_one_is_named_once(lab):
    lab.stack("gb10", PATCH.format("stale.diff") + '[engine]\nargs = ["--headless"]\n')
    lab.stack("unused", PATCH.format("good.diff"))
    lab.stack("far", folder="elsewhere")
    lab.inventory("prod", "sparkfleet_stack: elsewhere/far.toml\n")
    lab.inventory("twin")
    lab.write(
        {
            "inventories/stacks/stale.diff": diff("BLOCK = 128\n"),
            "inventories/stacks/good.diff": diff(TUNING),
            "inventories/stacks/unused.lock": "",
            "inventories/stacks/child.toml": 'extends = "gb10"\n',
            "deploys/early.py": EARLY_ROLES.format("patches.series"),
        }
    )
    (lab.root / "elsewhere/far.lock").unlink()
    findings = lab.check(status=1, folder="deploys")["findings"]
    files = ["elsewhere/far.lock", *["inventories/stacks/gb10.toml"] * 2, "inventories/stacks/unused.lock"]
    assert [file for file, _ in places(findings)] == files
    lab.stack("gb10", PATCH.format("stale.diff"))
    (verdict,) = [finding["message"] for finding in findings if "verdict" in finding["message"]]
    assert verdict.splitlines()[0] in lab.deploy("lab", file="deploys/early.py")


def test_wheels_come_from_where_the_inventory_says(lab):
    lab.stack("gb10", PATCH.format("good.diff"))
    lab.write({"inventories/stacks/good.diff": diff(TUNING)})
    del lab.env["PIP_FIND_LINKS"]
    (finding,) = lab.check(status=1)["findings"]
    assert "Cannot download vllm==0.21.0" in finding["message"]
    lab.write({SETTINGS: "sparkfleet_supplies: only/on/one/laptop\n"})
    assert "its sources and patches" in messages(lab.check()["unchecked"])
    lab.write({SETTINGS: f"sparkfleet_wheelhouse: {lab.wheels}\n"})
    assert lab.check()["ok"]


def test_a_closed_vault_excuses_no_wrong_hash(lab):
    lab.stack("gb10", PATCH.format("good.diff"))
    lab.write(
        {
            "inventories/stacks/good.diff": diff(TUNING),
            "inventories/stacks/gb10.lock": f"vllm==0.21.0 --hash=sha256:{'0' * 64}\n",
            "inventories/lab/group_vars/all.yml": lab.encrypted("vault_key: x\n"),
        }
    )
    assert "sha256" in messages(lab.check(status=1)["findings"])


def test_the_fusions_stack_counts_when_they_are_on(lab):
    lab.stack("side", folder="elsewhere")
    lab.write({"elsewhere/side.lock": "", SETTINGS: "sparkfleet_fusions_stack: elsewhere/side.toml\n"})
    assert lab.check()["ok"]
    lab.inventory("on", "sparkfleet_fusions_stack: elsewhere/side.toml\nsparkfleet_fusions: true\n")
    lab.inventory("typo", "sparkfleet_fusions_stack: fusion\nsparkfleet_fusions: true\n")
    expected = [("elsewhere/side.lock", None), (VARIABLES.format("typo"), 1)]
    assert places(lab.check(status=1)["findings"]) == expected


def test_every_profile_meets_every_inventory(lab):
    lab.inventory("staging", "sparkfleet_kep: 1\n", hosts=2)
    lab.write(
        {
            "inventories/profiles/wide.yml": "# Four ranks.\nsparkfleet_engine_args: -tp 4\n",
            "inventories/profiles/next.yml": "sparkfleet_stack: nxet\n",
            "inventories/profiles/typo.yml": "sparkfleet_modle: x\n",
        }
    )
    findings = lab.check(status=1)["findings"]
    assert sorted((each["file"], each["profile"]) for each in findings) == [
        ("inventories/profiles/next.yml", "next"),
        ("inventories/profiles/typo.yml", None),
        ("inventories/profiles/wide.yml", "wide"),
        (VARIABLES.format("staging"), None),
    ]
    (wide,) = [each for each in findings if each["profile"] == "wide"]
    assert (wide["line"], wide["inventory"]) == (2, "inventories/staging.py")


def test_a_mistake_is_laid_to_the_profile_or_the_cluster_that_has_it(lab):
    hosts = "sparks:\n  hosts:\n    a:\n    b: {sparkfleet_cluster: west, sparkfleet_pipeline_stages: 2}\n"
    lab.inventory("lab", "sparkfleet_profile: ports\nsparkfleet_watch_port: 9000\n", hosts)
    lab.inventory("two", "", hosts)
    lab.write({"inventories/profiles/ports.yml": "sparkfleet_engine_args: --port 9000\n"})
    findings = lab.check(status=1)["findings"]
    assert [each["profile"] for each in findings if "must all differ" in each["message"]] == ["ports"]
    assert ("inventories/two/hosts.yml", 4) in places(findings)


def test_flags_are_held_to_a_model_that_is_here(lab):
    synthesize(lab.root / "models/glm", experts=8)
    settings = "sparkfleet_model: models/glm\nsparkfleet_engine_args: --enable-expert-parallel\n"
    lab.write({SETTINGS: settings})
    found = lab.check(status=1, folder="models")
    assert places(found["findings"]) == [(SETTINGS, 2)] and not found["unchecked"]
    assert "each rank holds a slice of every EXL3 expert" in messages(found["findings"])
    shutil.rmtree(lab.root / "models")
    assert "no such folder on this machine" in messages(lab.check()["unchecked"])


def test_plain_inventories_are_checked_and_whatever_they_print_stays_out_of_the_json(lab):
    lab.write(
        {
            "inventories/plain.py": 'import os\nos.system("echo hello")\nsparks = ["a", "b"]\n',
            "inventories/group_data/plain.py": "\nsparkfleet_api_port = 80\n",
            "inventories/broken.py": "sparks = [\n",
            "inventories/asking.py": "\nsparks = [input()]\n",
            "inventories/helpers.py": "def double(x):\n    return 2 * x\n",
        }
    )
    found = lab.check(status=1)
    expected = [
        ("inventories/asking.py", 2),
        ("inventories/broken.py", 1),
        ("inventories/group_data/plain.py", 2),
    ]
    assert places(found["findings"]) == expected
    assert "inventories/helpers.py" not in found["inventories"]


@pytest.fixture
def owners(lab):
    """A lab that leans on all that only its owner's laptop has."""
    settings = (
        "sparkfleet_model: hf://org/name\n"
        "sparkfleet_api_host: 0.0.0.0\n"
        f"sparkfleet_hub_token: {lab.inline(SECRET)}\n"
        "sparkfleet_api_key: '{{ vault_key }}'\n"
        "sparkfleet_index_url: \"{{ lookup('file', '~/index') }}\"\n"
        "ansible_user: '{{ vault_user }}'\n"
        "ansible_ssh_private_key_file: ~/.ssh/sparks\n"
    )
    vault = lab.encrypted(f"vault_key: {SECRET}\nvault_user: nvidia\n")
    lab.write({SETTINGS: settings, "inventories/lab/group_vars/all/vault.yml": vault})
    lab.inventory("open", "sparkfleet_api_host: 0.0.0.0\nansible_ssh_common_args: -F ssh.cfg\n")
    lab.write({"ansible.cfg": OWNERS_CONFIG})
    return lab


def test_ci_passes_without_the_owners_secrets_and_says_what_it_left_out(owners):
    found = owners.check(folder="inventories")
    left_out = messages(found["unchecked"])
    for part in (
        "what it holds",
        "sparkfleet_hub_token",
        "ansible_user",
        "hf://org/name",
        "API key",
        "ssh.cfg",
    ):
        assert part in left_out
    assert "mine" in messages(found["notes"])

    with (owners.root / SETTINGS).open("a") as file:
        file.write("sparkfleet_kep: 1\nsparkfleet_engine_args: --headless\n")
    assert places(owners.check(status=1)["findings"]) == [(SETTINGS, 8), (SETTINGS, 9)]


def test_the_password_is_used_and_a_wrong_one_is_a_finding(owners):
    assert "vault is closed" not in messages(owners.check(folder="deploys", **VAULT)["unchecked"])
    owners.write({"mine": "wrong\n"})
    (finding,) = owners.check(status=1, folder="deploys")["findings"]
    assert "does not open the vault" in finding["message"]
    assert finding["file"] == "inventories/lab/group_vars/all/vault.yml"


def test_variables_left_in_the_shell_hide_nothing(lab):
    lab.write({SETTINGS: "sparkfleet_kep: 1\n", "other.ini": "[sparks]\nspark-1 sparkfleet_keep=x\n"})
    found = lab.check(
        status=1, ANSIBLE_INVENTORY="other.ini", SPARKFLEET_API_KEY=SECRET, SPARKFLEET_STACK="x"
    )
    assert [file for file, _ in places(found["findings"])] == [SETTINGS, "other.ini"]
    for name in ("ANSIBLE_INVENTORY", "SPARKFLEET_API_KEY", "SPARKFLEET_STACK"):
        assert name in messages(found["notes"])


def test_a_lab_of_a_newer_version_is_a_finding(lab):
    record = {"format": 1, "version": "99.0", "files_version": "99.0", "files": {}, "stacks": {}}
    lab.write({"sparkfleet.json": json.dumps(record)})
    (finding,) = lab.check(status=1)["findings"]
    assert finding["file"] == "sparkfleet.json" and finding["message"] in lab.deploy("lab")


def test_a_new_lab_passes(lab, tmp_path):
    """Its patches are planned against the real vLLM, so this takes the user's own cache and index."""
    lab.env = {name: value for name, value in os.environ.items() if not name.startswith("ANSIBLE_")}
    lab.sparkfleet("init", "../new")
    lab.root = tmp_path / "new"
    said = lab.sparkfleet("check", folder="deploys").stdout
    assert "placeholder" in said and said.endswith("\nok, apart from what was not checked\n")


@pytest.mark.parametrize("command", ["check", "config"])
def test_outside_a_lab_the_call_is_wrong(lab, command):
    done = lab.sparkfleet(command, "--json", status=2, folder="../wheels")
    assert "is in no lab" in done.stderr and "is in no lab" in json.loads(done.stdout)["error"]


def test_a_lab_needs_no_stacks_and_none_is_taken_from_a_public_folder(lab):
    shutil.rmtree(lab.root / "inventories/stacks")
    assert find_lab(lab.root / "inventories/lab/group_vars") == lab.root
    lab.root.chmod(0o1777)
    assert find_lab(lab.root / "deploys") is None


def test_a_wrong_flag_is_blamed_on_the_stack_that_gives_it(lab):
    lab.stack("gb10", '[engine]\nargs = ["--config", "more.yml"]\nenv = {VLLM_HOST_IP = "10.0.0.1"}\n')
    lab.write(
        {
            "inventories/stacks/mine.toml": f'extends = "gb10"\n[engine]\nargs = ["--api-key", "{SECRET}"]\n',
            SETTINGS: "sparkfleet_stack: mine\n",
        }
    )
    found = {(entry["file"], entry["message"]) for entry in lab.check(status=1)["findings"]}
    for name, word in (("gb10", "--config"), ("gb10", "VLLM_HOST_IP"), ("mine", "--api-key")):
        assert {file for file, message in found if word in message} == {f"inventories/stacks/{name}.toml"}


def test_an_inventory_without_its_file_is_not_passed_in_silence(lab):
    lab.inventory("prod", "sparkfleet_kep: 1\n")
    (lab.root / "inventories/prod.py").unlink()
    unchecked = [entry for entry in lab.check()["unchecked"] if entry["file"] == "inventories/prod"]
    assert "copy inventories/lab.py to inventories/prod.py" in messages(unchecked)
