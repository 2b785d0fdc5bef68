"""The manual's own deploy, on the manual's plain pyinfra inventory."""

import re

from tests.sandbox.lab import PROJECT
from tests.serving.fleet import standin_stack


def example(page):
    return re.search(r"```python\n(.*?)```", (PROJECT / "docs" / page).read_text(), re.DOTALL)[1]


DEPLOY = example("deploys.md")
INVENTORY = example("inventory.md")


def test_roles_run_in_somebody_elses_deploy_and_plain_data_is_validated(new_lab, tmp_path):
    lab = new_lab()
    data = {
        "ssh_config_file": str(lab.folder / "ssh_config"),
        "sparkfleet_stack": str(standin_stack(tmp_path, lab.wheelhouse)),
        "sparkfleet_wheelhouse": "/mirror/wheels",
    }
    (tmp_path / "deploy.py").write_text(DEPLOY)

    def deploy(**more):
        (tmp_path / "hosts.py").write_text(f"{INVENTORY}sparks[1].update({data | more!r})\n")
        return lab.pyinfra("hosts.py", "deploy.py", "-y", cwd=tmp_path, check=False)

    refused = deploy(sparkfleet_api_prot=8001)
    assert (refused.returncode, "Did you mean sparkfleet_api_port?" in refused.stdout) == (1, True)
    done = deploy()
    assert done.returncode == 0, done.stdout
    assert "Part of a sparkfleet cluster" in lab.on("spark-4", "cat /etc/motd").stdout
    assert lab.on("spark-4", "cat /opt/sparkfleet/releases/*/venv/bin/vllm").stdout
