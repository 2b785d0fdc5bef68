"""The manual's pages by task, followed in their order as one owner's story, on three hosts.

The story is told once, and goes on after a page that fails. Each test then reports its own page.
"""

import sys
from contextlib import contextmanager

import pytest

from tests.manual.owner import CORE, FORGE_PORT, NOTICE_PORT, PASSWORD, Owner
from tests.manual.page import Page
from tests.monitoring.programs import promtool_path
from tests.sandbox.lab import wait_until

PAIR = ("spark-1", "spark-2")
DEPLOY = "pyinfra inventories/lab.py deploys/{}.py"
GLM, QWEN = "glm-5.3-flash", "Qwen/Qwen3-32B"
CACHE = "/home/spark/.cache/huggingface/hub"
LISTENER = f"""\
from http.server import BaseHTTPRequestHandler, HTTPServer

class Notices(BaseHTTPRequestHandler):
    def do_POST(self):
        with open("/tmp/notices", "ab") as file:
            file.write(self.rfile.read(int(self.headers["Content-Length"])) + b"\\n")
        self.send_response(200)
        self.end_headers()

HTTPServer(("127.0.0.1", {NOTICE_PORT}), Notices).serve_forever()
"""
# The hosts have no Docker. A unit of the container's name stands for it.
DOCKER = """\
#!/bin/sh
case "$*" in
    "update --restart=no "*) systemctl --quiet is-active "$3" ;;
    "stop "*)
        kill "$(systemctl show --property=MainPID --value "$2")"
        while systemctl --quiet is-active "$2"; do sleep 0.1; done ;;
    *) exit 1 ;;
esac
"""


def first_deploy(page, owner):
    page.run("sparkfleet init")
    owner.enter(owner.desk / "my-lab")
    page.save("hosts.yml")
    page.save("sparks.yml")
    page.run("ansible-vault", typed=f"{PASSWORD}\n")
    page.run("--dry")
    assert owner.lab.on("spark-1", "test -e /opt/sparkfleet/state.json", check=False).returncode == 1
    assert "Make these changes?" in page.run("serve.py")
    assert serving(owner, ["spark-1"]) == ("Qwen/Qwen3-8B", "0.35.0")
    assert '"choices"' in page.run("curl")
    page.run("git init")
    assert owner.type("git status --porcelain").stdout == ""


def pair(page, owner):
    page.save("hosts.yml")
    page.save("sparks.yml")
    page.run("serve.py")
    assert serving(owner, PAIR) == (GLM, "0.35.0")
    page.run("status.py")


def another_model(page, owner):
    page.save("sparks.yml")
    page.run("serve.py")
    assert serving(owner, PAIR) == (QWEN, "0.35.0")
    assert "hermes" in launch(owner)["args"]

    page.save("glm.yml")
    page.run("profile=glm")
    assert serving(owner, PAIR) == (GLM, "0.35.0")
    assert "hermes" not in launch(owner)["args"]
    page.run("profile=none")
    assert serving(owner, PAIR) == (QWEN, "0.35.0")


def carrying_a_patch(page, owner):
    with forge(owner):
        page.run("patch add")
    page.run("patch save")
    assert page.take(("toml",)) in (owner.folder / "inventories/stacks/gb10.toml").read_text()
    page.run("upgrade.py")
    assert serving(owner, PAIR) == (QWEN, "0.35.0")
    assert installed(owner, CORE) == "HANDSHAKE_TIMEOUT_MINS = 30\n"
    assert installed(owner, "vllm/fix.py") == "FIXED = True\n"
    committed = page.run("git commit")
    assert "vllm-wait-longer.diff" in committed
    assert "edits/" not in committed


def upgrading(page, owner):
    before = launch(owner)["release"]
    page.run("bump")
    assert owner.type("git status --porcelain").stdout == ""
    page.run("--write")
    assert "12345" not in (owner.folder / "inventories/stacks/gb10.toml").read_text()
    page.run("upgrade.py")
    assert serving(owner, PAIR) == (QWEN, "0.36.0")
    assert installed(owner, CORE) == "HANDSHAKE_TIMEOUT_MINS = 30\n"

    page.run("rollback.py")
    assert serving(owner, PAIR) == (QWEN, "0.35.0")
    assert launch(owner)["release"] == before
    assert "sparkfleet_release_retry" in owner.type(DEPLOY.format("upgrade") + " --dry").stdout
    page.run("git revert")


def watching(page, owner):
    lab, ranks = owner.lab, owner.fleet.pids(PAIR)
    owner.exports.append(f'export PATH="$PATH:{promtool_path().parent}"')
    page.run("status.py")
    page.run("sparkfleet_metrics_key")
    assert "SUCCESS" in page.run("promtool")
    scrape = f'curl -sS -H "Authorization: Bearer $(cat)" {lab.hosts[0].address}:29511/metrics'
    [key] = (owner.folder / "prometheus/sparkfleet-keys").glob("[!.]*")
    assert 'phase="serving"} 1' in lab.on("spark-2", scrape, input=key.read_text()).stdout

    start_unit(lab, "spark-1", "listener", NOTICE_PORT, "python3", "-c", LISTENER)
    page.save("sparks.yml")
    page.run("serve.py")
    with sudo_without_a_password(lab, "spark-1"):
        page.run("try_command")
    assert "lab is test" in notices(owner)
    assert owner.fleet.pids(PAIR) == ranks


def dead_node(page, owner):
    lab, fleet = owner.lab, owner.fleet
    # An outage is told once the notifier has seen the cluster serve, a moment after the command was set.
    last_notice = f"cat {fleet.root}/monitoring/notice.json"
    wait_until(lambda: '"up"' in lab.on("spark-1", last_notice, check=False).stdout)
    # Its processes end one by one, and its watchdog must not get to report the end of its rank.
    lab.cut("spark-2")
    lab.host("spark-2").power_off()
    lab.restore("spark-2")
    wait_until(lambda: "does not answer" in (fleet.watch().get("waiting_for") or ""), timeout=120)
    wait_until(lambda: fleet.pids(["spark-1"]) == [0])
    page.run("status.py", status=1)
    page.run("logs.py")
    wait_until(lambda: "lab is down" in notices(owner))

    page.save("hosts.yml")
    page.run("serve.py")
    assert serving(owner, ["spark-1"]) == (QWEN, "0.35.0")
    page.save("hosts.yml")
    page.run("serve.py")
    assert serving(owner, ["spark-1", "spark-3"]) == (QWEN, "0.35.0")


def from_a_recipe(page, owner):
    """Another owner's story, on hosts that sparkfleet has not touched."""
    lab = owner.lab
    owner.get_bare_hosts()
    for host in PAIR:
        run_a_recipe(owner, host)
    start_a_second_lab(owner)

    page.save("sparks.yml")
    page.run("cp -r")
    page.save("gb10.toml")
    page.run("patch.py")
    assert "[check: port]" in owner.type(DEPLOY.format("serve") + " --dry").stdout
    page.run("docker stop")
    wait_until(lambda: owner.fleet.watch().get("phase") == "serving")
    assert launch(owner)["served_name"] == QWEN
    reply = lab.on("spark-1", "curl", "--json", '{"max_tokens": 1}', "127.0.0.1:8888/v1/completions")
    assert '"choices"' in reply.stdout
    [worker] = owner.fleet.pids(["spark-2"])
    assert "VLLM_USE_DEEP_GEMM=0" in lab.on("spark-2", f"cat /proc/{worker}/environ").stdout
    assert "32768" in lab.on("spark-2", f"cat /proc/{worker}/cmdline").stdout
    assert installed(owner, CORE) == "HANDSHAKE_TIMEOUT_MINS = 30\n"

    page.run("stop.py")
    wait_until(lambda: owner.fleet.pids(PAIR) == [0, 0])


STORY = {
    "first-deploy.md": first_deploy,
    "pair.md": pair,
    "another-model.md": another_model,
    "carrying-a-patch.md": carrying_a_patch,
    "upgrading.md": upgrading,
    "watching.md": watching,
    "dead-node.md": dead_node,
    "from-a-recipe.md": from_a_recipe,
}


@pytest.fixture(scope="module")
def failures(new_module_lab, tmp_path_factory):
    lab = new_module_lab(3)
    ask_for_a_password = "chpasswd && echo 'spark ALL=(ALL) ALL' > /etc/sudoers.d/spark"
    lab.each(lambda host: lab.on(host.name, ask_for_a_password, input=f"spark:{PASSWORD}\n"))
    owner = Owner(lab, tmp_path_factory.mktemp("desk"))

    found = {}
    for name, follow in STORY.items():
        print(f"===== {name}")
        page = Page(name, owner)
        try:
            follow(page, owner)
            page.finish()
        except (Exception, pytest.skip.Exception) as failure:
            found[name] = failure
    return found


@pytest.mark.parametrize("name", STORY)
def test_the_page_does_what_it_says(failures, name):
    if name in failures:
        raise failures[name]


def launch(owner):
    return owner.fleet.state()["current"]


def serving(owner, hosts):
    """The model's name and the engine's version, once these hosts serve together."""
    fleet = owner.fleet
    wait_until(lambda: fleet.watch().get("phase") == "serving")
    for rank, (host, pid) in enumerate(zip(hosts, fleet.pids(hosts), strict=True)):
        command = owner.lab.on(host, f"cat /proc/{pid}/cmdline").stdout.split("\0")
        assert {f"--nnodes={len(hosts)}", f"--node-rank={rank}"} <= set(command)
    return launch(owner)["served_name"], fleet.version()


def installed(owner, path):
    """A file of the release that the worker runs."""
    release = f"{owner.fleet.root}/releases/{launch(owner)['release']}"
    return owner.lab.on("spark-2", f"cat {release}/venv/lib/python3*/site-packages/{path}").stdout


def notices(owner):
    return owner.lab.on("spark-1", "cat /tmp/notices", check=False).stdout


def start_unit(lab, host, name, port, *command):
    lab.on(host, "systemd-run", "--uid=spark", f"--unit={name}", *command)
    wait_until(lambda: lab.on(host, f"curl -s 127.0.0.1:{port}", check=False).returncode == 0)


@contextmanager
def sudo_without_a_password(lab, host):
    """For `ssh -t`, which has no terminal here on which sudo could ask."""
    lab.on(host, "echo 'spark ALL=(ALL) NOPASSWD:ALL' > /etc/sudoers.d/zz-free")
    try:
        yield
    finally:
        lab.on(host, "rm /etc/sudoers.d/zz-free")


@contextmanager
def forge(owner):
    """Serves the pull request on the controller's loopback."""
    command = [sys.executable, "-um", "http.server", "--bind=127.0.0.1", FORGE_PORT]
    with owner.lab.popen(*command, cwd=owner.desk / "forge") as server:
        try:
            assert "Serving HTTP" in server.stdout.readline()
            yield
        finally:
            owner.lab.signal(server, 15)


def run_a_recipe(owner, host):
    """Leaves the weights in the user's cache, and a container on the API's port."""
    lab = owner.lab
    lab.on(host, "cat > /usr/local/bin/docker && chmod +x /usr/local/bin/docker", input=DOCKER)
    copy = (
        f"tar -C {owner.desk} -c models--Qwen--Qwen3-32B | ssh {host} 'mkdir -p {CACHE} && tar -C {CACHE} -x'"
    )
    lab.run("sh", "-c", copy)
    start_unit(lab, host, "vllm_node", 8888, "python3", "-m", "http.server", "--directory=/srv", "8888")


def start_a_second_lab(owner):
    """The page's first step. The vault is the first lab's."""
    first, second = owner.folder, owner.desk / "second-lab"
    owner.lab.run("sparkfleet", "init", second)
    owner.enter(second)
    vault = "inventories/lab/group_vars/all.yml"
    (second / vault).write_text((first / vault).read_text().partition("sparkfleet_metrics_key")[0])
    Page("pair.md", owner).save("hosts.yml")
