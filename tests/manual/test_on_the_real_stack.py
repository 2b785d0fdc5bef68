"""The steps that need no hosts, with the pages' own models and the stack for Sparks.

test_tasks.py puts a stand-in in place of vLLM. Here the examples meet its real flags and files.
"""

import os
import subprocess

import pytest

from tests.manual.owner import MOD, write_file
from tests.manual.page import Page
from tests.site.project import BIN

pytestmark = pytest.mark.slow


class Desk:
    def __init__(self, home):
        self.home = self.folder = home
        self.type("sparkfleet init my-lab").check_returncode()
        self.folder = home / "my-lab"
        Page("pair.md", self).save("hosts.yml")

    def adapted(self, text):
        return text.replace("~/recipe", f"{self.home}/recipe")

    def type(self, commands, typed=""):
        script = f"unset ANSIBLE_INVENTORY\nexec 2>&1\n{commands}"
        env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
        return subprocess.run(
            ["bash", "-ec", script], cwd=self.folder, env=env, input=typed, stdout=subprocess.PIPE, text=True
        )

    def check(self):
        done = self.type("sparkfleet check")
        assert done.returncode == 0, done.stdout
        return done.stdout


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def test_a_recipes_flags_and_its_mod_suit_vllm(desk):
    write_file(desk.home / "recipe/mods/longer-handshake/run.sh", MOD)
    page = Page("from-a-recipe.md", desk)
    page.save("sparks.yml")
    page.run("cp -r")
    page.save("gb10.toml")
    assert "is left out" not in desk.check()


def test_the_other_models_flags_and_the_profile_suit_vllm(desk):
    page = Page("another-model.md", desk)
    page.save("sparks.yml")
    page.turn_to("profiles/glm.yml")
    page.save("glm.yml")
    assert "profiles: glm" in desk.check()


def test_the_patch_is_made_and_the_bump_carries_it(desk):
    page = Page("carrying-a-patch.md", desk)
    page.turn_to("patch edit")
    page.run("patch save")
    patch = desk.folder / "inventories/stacks/patches/vllm-wait-longer.diff"
    assert "+HANDSHAKE_TIMEOUT_MINS = 30" in patch.read_text()

    bump = desk.type(Page("upgrading.md", desk).take(("sh",), "sparkfleet bump"))
    assert bump.returncode == 0, bump.stdout
    assert f"{patch.name} applies applies" in " ".join(bump.stdout.split())
