"""The manual's register.py, in a lab from `sparkfleet init`: two clusters of one host, and a proxy's host."""

import json
import re
import shlex
from pathlib import Path

from sparkfleet.sandbox import access
from tests.sandbox.lab import PROJECT, wait_until
from tests.serving.fleet import standin_fleet
from tests.site.project import Project

TOKEN, KEY = "proxy-7c41e9d0", "key-5f2c0a9d81"
REGISTER = re.findall(r"```python\n(.*?)```", (PROJECT / "docs/deploys.md").read_text(), re.DOTALL)[1]
# On the proxy's host, it writes down what each way of asking gives.
NOTES = """\
from io import StringIO

from pyinfra import host
from pyinfra.operations import files, python, server

from sparkfleet.serving import outcome

TEMPLATE = "{{ c.url }} {{ c.serves }} {{ c.api_key.get_secret_value() }} {{ c.model }} {{ c.profile }}"

def note(cluster):
    server.shell(f"echo {cluster.name} {cluster.served_name} >> switches")

if "proxies" in host.groups:
    files.template(src=StringIO(TEMPLATE), dest="upstream", c=outcome.cluster("east"))
    for cluster in host.loop(outcome.clusters()):
        python.call(function=note, cluster=cluster, _if=lambda cluster=cluster: cluster.switched)
"""
TOO_EARLY = "from sparkfleet.serving import outcome\nprint(outcome.cluster('east').url)\n"


class Owner:
    def __init__(self, fleet, folder):
        self.lab = fleet.lab
        self.east, self.west, self.proxy = self.lab.hosts
        project = Project(folder / "scratch")
        folder = self.folder = folder / "lab"
        self.lab.run("sparkfleet", "init", folder)
        file = folder / "inventories/lab.py"
        file.write_text(file.read_text().replace("(__file__)", '(__file__, also=["proxies"])'))
        files = {"register.py": REGISTER, "notes.py": NOTES, "early.py": TOO_EARLY, "password": "sesame\n"}
        for name, text in files.items():
            (folder / name).write_text(text)
        self.inventory = folder / "inventories/lab"
        (self.inventory / "group_vars/sparks.yml").write_text(
            f"sparkfleet_api_host: 0.0.0.0\nsparkfleet_api_key: {project.inline(KEY)}\n"
        )
        (self.inventory / "group_vars/proxies.yml").write_text(
            f"proxy_port: 4000\nproxy_token: {project.inline(TOKEN)}\n"
        )
        access.write_inventory(self.inventory / "proxy.yml", self.lab.folder, [self.proxy], {}, {})
        text = (self.inventory / "proxy.yml").read_text()
        (self.inventory / "proxy.yml").write_text(text.replace("sparks:", "proxies:", 1))
        self.set_east()

        script = Path(__file__).with_name("mock_proxy.py").read_text()
        self.lab.on(self.proxy.name, "cat > /run/proxy.py; touch /run/proxy.log", input=script)
        self.on_proxy(f"systemd-run --unit proxy python3 /run/proxy.py 4000 {TOKEN} /run/proxy.log")
        wait_until(lambda: ":4000" in self.on_proxy("ss -ltn"))

    def set_east(self, **settings):
        east = {f"sparkfleet_{name}": value for name, value in {"cluster": "east", **settings}.items()}
        own = {self.east.name: east, self.west.name: {"sparkfleet_cluster": "west"}}
        sparks = [self.east, self.west]
        access.write_inventory(self.inventory / "hosts.yml", self.lab.folder, sparks, self.lab.variables, own)

    def run(self, *args, status=0, input=""):
        env = {"ANSIBLE_INVENTORY": "", "ANSIBLE_VAULT_PASSWORD_FILE": "password"}
        done = self.lab.pyinfra(
            "inventories/lab.py", *args, cwd=self.folder, env=env, check=False, input=input
        )
        assert done.returncode == status, done.stdout
        assert TOKEN not in done.stdout and KEY not in done.stdout and "Traceback" not in done.stdout
        return done.stdout

    def deploy(self, name, *args, **options):
        return self.run(f"deploys/{name}.py", "register.py", "notes.py", *args, **options)

    def on_proxy(self, line):
        return self.lab.on(self.proxy.name, f"cd ~{access.USER} && {line}").stdout

    def news(self):
        """What was registered, and which switches were noted, since the last call."""
        lines = self.on_proxy("cat /run/proxy.log; : > /run/proxy.log").splitlines()
        switches = self.on_proxy("cat switches 2>/dev/null; rm -f switches").splitlines()
        return dict(map(json.loads, lines)), switches


def test_the_endpoint_is_registered_only_when_it_changed(new_lab, tmp_path):
    fleet = standin_fleet(new_lab, tmp_path, hosts=3)
    fleet.use(served_name="first")
    owner = Owner(fleet, tmp_path)
    nothing = ({}, [])

    assert "url is not known yet" in owner.run("deploys/serve.py", "early.py", "-y", status=1)
    owner.deploy("serve", "--diff", input="\n")
    launch = fleet.state()["current"]
    url = f"http://{owner.east.address}:8000/v1"
    east = {"url": url, "name": "first", "release": launch["release"], "up": True}
    west = east | {"url": f"http://{owner.west.address}:8000/v1"}
    assert owner.news() == ({"/endpoints/east": east, "/endpoints/west": west}, ["east first", "west first"])
    assert owner.on_proxy("cat upstream").split() == [url, "True", KEY, launch["artifact"], "None"]
    ask = f"r.urlopen(r.Request('{url}/models', headers={{'Authorization': 'Bearer {KEY}'}}))"
    owner.on_proxy(shlex.join(["python3", "-c", f"import urllib.request as r; {ask}"]))
    owner.on_proxy("test ! -e /opt/sparkfleet")

    # This profile needs no restart.
    (owner.folder / "inventories/profiles/patient.yml").write_text("sparkfleet_start_timeout: 999\n")
    owner.set_east(profile="patient")
    owner.deploy("serve", "-y", "-vvv", "--debug")
    assert owner.on_proxy("cat upstream").split()[-1] == "patient"
    assert owner.news() == nothing

    owner.set_east(served_name="second")
    assert "switch to new settings" in owner.deploy("serve", "--dry")
    assert owner.news() == nothing
    owner.deploy("serve", "-y", "--json")
    assert owner.news() == ({"/endpoints/east": east | {"name": "second"}}, ["east second"])

    owner.set_east(served_name="second", engine_env={"STANDIN_FAULT": "wrong"})
    failed = owner.deploy("serve", "-y", status=1)
    assert "Serving failed" in failed and "Register the endpoint" not in failed
    assert "files.template" not in failed
    assert owner.news() == nothing

    # As if a run had died after its switch: the next one has not switched, and still registers.
    owner.run("deploys/rollback.py", "-y", "--limit", "east")
    owner.run("register.py", "notes.py", "-y")
    assert owner.news() == ({"/endpoints/east": east}, [])

    owner.deploy("stop", "-y", "--limit", "east", "--limit", "proxies")
    assert owner.news() == ({"/endpoints/east": east | {"up": False}}, ["east first"])

    owner.on_proxy("systemctl stop proxy ssh")
    assert "The proxy spark-3 failed" in owner.run("register.py", "-y", status=1)
    assert "Could not connect" in owner.run("exec", "--limit", "proxies", "--", "true", status=1)
    assert "Could not connect" not in owner.run("deploys/stop.py", input="\n")
    assert fleet.state("spark-2")["wanted"] == "stopped"
