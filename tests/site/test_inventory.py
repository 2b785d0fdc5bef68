"""inventories/lab.py under the real pyinfra and ansible-core. `debug-inventory` connects to nothing."""

import pytest

from sparkfleet.sandbox.host import generate_key
from sparkfleet.site.project import template_dir
from tests.sandbox.lab import wait_until
from tests.site.project import SECRET

pytestmark = pytest.mark.slow

FOUR = "[sparks]\nspark-[1:4]\n"
OTHER_GROUP = "[spark0]\na\n[spark1]\nb\n[rest]\nc\nd\n[lab:children]\nspark0\nspark1\nrest\n"


def column(hosts, key):
    return [host["data"].get(key) for host in hosts.values()]


def test_the_shipped_example_is_valid(project):
    forwarded = {"LC_ALL": "", "LANG": "C.UTF-8", "LC_TIME": "xx_XX.UTF-8"}  # which this machine lacks
    hosts = project.hosts(ANSIBLE_INVENTORY=str(template_dir() / "inventories/lab"), **forwarded)
    assert column(hosts, "ssh_hostname") == [f"192.0.2.1{n}" for n in (1, 2, 3, 4)]
    assert column(hosts, "ssh_strict_host_key_checking") == ["ask"] * 4


def test_a_run_leaves_no_folder_of_ansibles_behind(project):
    scratch = project.root / "scratch"
    project.hosts(ANSIBLE_INVENTORY=str(template_dir() / "inventories/lab"), ANSIBLE_LOCAL_TEMP=str(scratch))
    # The reader ends a moment after the run.
    wait_until(lambda: not any(scratch.iterdir()))


INI = """\
[web]
www ansible_connection=local sparkfleet_nonsense=1
[left]
spark-[01:02] ansible_port=2222
[right]
spark-03
spark-04 ansible_host=192.0.2.4
[sparks:children]
left
right
[sparks:vars]
ansible_user=ops
sparkfleet_keep=3  # Ansible drops a comment after a number or a quote.
sparkfleet_cuda_home='/opt/cuda # 13'
"""
YAML = """\
web: {hosts: {www: {ansible_connection: local, sparkfleet_nonsense: 1}}}
sparks:
  vars: {ansible_user: ops}
  children:
    left:
      hosts:
        spark-[01:02]: {ansible_port: 2222}
    right:
      hosts:
        spark-03:
        spark-04: {ansible_host: 192.0.2.4}
"""
VARIABLES = {
    "lab/group_vars/all.yml": 'models: /srv/my models\nunrelated: "{{ never_defined }}"\n',
    "lab/group_vars/sparks/main.yml": """\
sparkfleet_model: "{{ models }}/glm"
sparkfleet_api_port: "{{ hostvars[groups.left[0]].ansible_port + 1 }}"
sparkfleet_served_name: "{{ lookup('env', 'NAME') }}"
sparkfleet_engine_env: {KEPT: 1, DROPPED: "{{ unset | default(omit) }}"}
""",
    "lab/host_vars/spark-03.yml": "sparkfleet_rank: 0\nansible_ssh_private_key_file: ~/my key\n",
}


@pytest.mark.parametrize(
    ("name", "text"),
    [("hosts.ini", f"\ufeff{INI}".replace("\n", "\r\n")), ("hosts.yml", f"\ufeff{YAML}")],
    ids=["ini", "yaml"],
)
def test_an_inventory_as_ansible_users_write_it(project, name, text):
    project.write({f"lab/{name}": text, **VARIABLES})
    generate_key(project.root / "my key")
    hosts = project.hosts("--limit", "left", "--limit", "spark-0[34]", NAME="glm é", LC_ALL="C")
    assert list(hosts) == ["spark-01", "spark-02", "spark-03", "spark-04"]
    assert column(hosts, "ssh_hostname") == ["spark-01", "spark-02", "spark-03", "192.0.2.4"]
    assert column(hosts, "ssh_port") == [2222, 2222, 22, 22]
    assert column(hosts, "ssh_user") == ["ops"] * 4
    assert column(hosts, "ssh_key") == [None, None, f"{project.root}/my key", None]
    assert column(hosts, "sparkfleet_rank") == [None, None, 0, None]
    data = hosts["spark-04"]["data"]
    assert [data[f"sparkfleet_{key}"] for key in ("model", "api_port", "served_name")] == [
        *("/srv/my models/glm", 2223, "glm é")
    ]
    assert sorted(hosts["spark-04"]["groups"]) == ["lab", "right", "sparks"]
    assert data["unrelated"].startswith("(not rendered: ")
    assert list(data["sparkfleet_engine_env"]) == ["KEPT"]


def test_vaulted_files_and_values_are_opened_and_never_shown(project):
    project.write(
        {
            "password": "sesame\n",
            "wrong": "barley\n",
            "lab/hosts": FOUR,
            "lab/group_vars/all.yml": f"vault_key: {SECRET}-key\nansible_become_pass: {SECRET}-sudo\n",
        }
    )
    vault = {"ANSIBLE_VAULT_PASSWORD_FILE": "password"}
    project.run("ansible-vault", "encrypt", "lab/group_vars/all.yml", **vault).check_returncode()
    arguments = ("encrypt_string", "--stdin-name", "sparkfleet_hub_token")
    inline = project.run("ansible-vault", *arguments, input=f"{SECRET}-hub\n", **vault).stdout
    rest = 'sparkfleet_api_key: "{{ vault_key }}"\nsparkfleet_engine_env: {TOKEN: "{{ vault_key }}"}\n'
    project.write({"lab/group_vars/sparks.yml": f"{inline}\n{rest}"})
    assert set(column(project.hosts("--debug", **vault), "sparkfleet_api_key")) == {"**********"}

    show = """
from sparkfleet.site.fleet import load_fleet
from sparkfleet.site.inventory import ansible_groups
hosts = dict(ansible_groups("lab.py")["sparks"])
settings = load_fleet(hosts)[0].members["spark-2"]
secrets = settings.api_key, settings.hub_token, hosts["spark-2"]["become_password"]
print(*(secret.get_secret_value() for secret in secrets), settings.engine_env["TOKEN"])
"""
    opened = project.run("python", "-c", show, **vault).stdout.split()
    assert opened == [f"{SECRET}-{name}" for name in ("key", "hub", "sudo", "key")]
    assert "vault cannot be opened" in project.refusal(ANSIBLE_VAULT_PASSWORD_FILE="wrong")
    (project.root / "lab/group_vars/all.yml").write_text("vault_key: plain\n")
    assert (
        "sparkfleet_hub_token: " in (message := project.refusal())
        and "ANSIBLE_VAULT_PASSWORD_FILE" in message
    )


def test_all_mistakes_come_at_once(project):
    project.write(
        {
            "lab/hosts": "[sparks]\nspark-[1:7]\nspark-2\nfifth\nsixth ansible_ssh_extra_args=-oNonsense=1\n",
            "lab/group_vars/sparks.yml": "sparkfleet_modle: x\nsparkfleet_model_revision: 1234567\n"
            "sparkfleet_keep: 1\nsparkfleet_keep: 2\n",
            ".ssh/config": "Host fifth\n  HostName spark-1\n",
        }
    )
    message = project.refusal()
    for part in (
        "spark-2 is listed twice",
        "sparks.yml:4: sparkfleet_keep is there twice",
        "fifth: one machine is listed twice: spark-1",
        "sixth: ssh refuses its settings",
        "Did you mean sparkfleet_model?",
        "sparkfleet_model_revision: expected text, but it was read as a number",
        "at most 8 hosts, and this has 9",
    ):
        assert message.count(part) == 1, message


def test_values_that_cannot_be_read_are_named(project):
    bomb = "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 6))
    variables = f"""\
sparkfleet_model: "{{{{ modles }}}}"
ansible_become_password: "{{{{ a {SECRET}"
ansible_port: ssh
ansible_connection: winrm
a0: &a0 x
{bomb}sparkfleet_engine_args: *a5
"""
    hosts = "sparks:\n  hosts:\n    a:\n    a:\n  var:\n    sparkfleet_keep: 1\n"
    project.write({"lab/hosts.yml": hosts, "lab/group_vars/all.yml": variables})
    message = project.refusal()
    for part in (
        "hosts.yml:4: a is listed twice",
        "has a key var",
        "all.yml:1: 'modles' is undefined",
        "all.yml:2: not a valid template",
        "ansible_port: expected a whole number",
        "ansible_connection is winrm",
        "sparkfleet_engine_args: holds over 10000 values",
    ):
        assert part in message


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "lab: no such inventory"),
        ({"lab/hosts": f"{FOUR}[sparks:vars]\nAnsible_User=ops\n"}, "Write ansible_user"),
        ({"lab/hosts": "[spark]\na\n"}, "Did you mean sparks where it says spark?"),
        ({"lab/hosts": f"{FOUR}a ansible_ssh_private_key_file='PRIVATE KEY {SECRET}'\n"}, "Name the file"),
        (
            {"lab/hosts": f"{FOUR}[sparks:vars]\nsparkfleet_api_key={SECRET}  # ours\n"},
            "hosts:4: Ansible takes the comment for a part of sparkfleet_api_key",
        ),
        ({"lab/hosts": OTHER_GROUP}, "add the lines `[sparks:children]` and `lab`"),
        ({"lab/hosts": f"{FOUR}[sparks:vars]\nansible_connection=local\n"}, "spark-1 is this machine too"),
        ({"lab/hosts": "[sparks]\nspark-[1:999999999]\n"}, "names over 50000 hosts"),
        ({"lab/hosts.yml": "sparks:\n  hosts:\n    a[1:999]b[1:999][a:z]:\n"}, "names over 50000 hosts"),
        ({"lab/hosts": FOUR.encode("utf-16")}, "not UTF-8"),
        ({"lab/hosts": f"{FOUR}a ansible_become_pass=my {SECRET}\n"}, "hosts:3: Expected key=value"),
        ({"lab/hosts": f"{FOUR}a ansible_become_pass='{SECRET}\n"}, "hosts:3: a host's line: No closing"),
        ({"lab/hosts": "[sparks]\nspark-[1:2000]\n"}, "Check its host ranges"),
        ({"lab/hosts.yml": "sparks:\n  hosts:\n    - a\n"}, "must be a mapping"),
        ({"lab/hosts": FOUR, "lab/group_vars/all.yml": f"a: 1\nkey: '{SECRET}' b\n"}, "all.yml:2: YAML"),
    ],
)
def test_a_file_that_cannot_be_read(project, files, message):
    project.write(files)
    assert message in project.refusal()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["--limit", "spark-1", "--limit", "sprak-2"],
            "sprak-2 matches no host or group. Did you mean spark-2?",
        ),
        (["--exclude", "sparks"], "leaves no host"),
        (["--data", "sparkfleet_api_host=0.0.0.0"], "needs a key"),
    ],
)
def test_the_command_line_is_checked_too(project, arguments, message):
    project.write({"lab/hosts": FOUR})
    assert message in project.refusal(*arguments)


@pytest.mark.parametrize(
    "line",
    [
        "ansible_become_password: !Sup3r",
        "ansible_become_password: !Sup3r!x",
        "ansible_become_password: *Sup3r",
        "ansible_become_password: !!int Sup3r",
        "ansible_become_password: 'a{{Sup3r}}b'",
        "sparkfleet_api_key: '{{ 1 | Sup3r }}'",
        "sparkfleet_engine_env: {MY_TOKEN2: '{{ Sup3r.x }}'}",
        "sparkfleet_index_url: https://me:a{{Sup3r}}@index.example/",
        "sparkfleet_api_key Sup3r",
    ],
)
def test_no_error_quotes_a_password_that_was_read_as_yaml_or_jinja(project, line):
    project.write({"lab/hosts": FOUR, "lab/group_vars/all.yml": f"{line}\n"})
    message = project.refusal()
    assert "all.yml" in message
    assert "Sup3r" not in message


def test_a_copy_of_the_inventory_file_never_gets_another_inventorys_hosts(project):
    copy = (project.root / "lab.py").read_text()
    project.write(
        {
            "staging.py": copy,
            "staging/hosts": "[sparks]\nstage-[1:4]\n",
            "prod.py": copy,
            "prod/hosts": "[sparks]\nprod-[1:4]\n",
            "ansible.cfg": "[defaults]\ninventory = prod\n",
            "test.py": copy,
            "elsewhere/test.ini": "[sparks]\ntest-[1:4]\n",
        }
    )
    assert "stage-1" in project.hosts("--limit", "staging", file="staging.py", ANSIBLE_INVENTORY="prod")
    assert "test-1" in project.hosts(file="test.py", ANSIBLE_INVENTORY="elsewhere/test.ini")
    assert "test: no such inventory" in project.refusal(file="test.py", ANSIBLE_INVENTORY="prod")
    assert "the inventory of prod.py" in project.refusal(ANSIBLE_INVENTORY="prod/hosts")
