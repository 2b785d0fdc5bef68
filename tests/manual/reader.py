"""Somebody who follows the manual: a lab from `sparkfleet init`, whose inventory lists sandbox hosts."""

import re
import textwrap

from sparkfleet.packages.archives import fetch
from sparkfleet.sandbox import access
from sparkfleet.site.stack import load_stack
from tests.sandbox.lab import PROJECT


def examples(page):
    """The language and the text of each block, in their order. Those in a list lose their indent."""
    text = (PROJECT / "docs" / page).read_text()
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE)
    return [(language, textwrap.dedent(block)) for language, block in found]


def blocks(page, language):
    """The page's examples in one language, in their order."""
    return [block for kind, block in examples(page) if kind == language]


class Reader:
    def __init__(self, fleet, folder):
        self.fleet = fleet
        self.folder = folder / "my-lab"
        lab = fleet.lab
        lab.run("sparkfleet", "init", self.folder)
        # `sparkfleet check` reads these sources, and the sandbox's controller has no route to an index.
        stack = load_stack(self.folder / "inventories/stacks/gb10.toml")
        for name in stack.sources:
            fetch(stack, name)
        inventory = self.folder / "inventories/lab"
        access.write_inventory(inventory / "hosts.yml", lab.folder, lab.hosts, {}, {})
        self.variables = inventory / "group_vars/sparks.yml"
        self.variables.write_text("".join(f"{name}: {value}\n" for name, value in lab.variables.items()))

    def save(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def add_variables(self, text):
        self.variables.write_text(self.variables.read_text() + text)

    def type(self, commands, status=0):
        """Returns all that they print. The first that fails ends them."""
        script = f"unset ANSIBLE_INVENTORY\n{commands}"
        done = self.fleet.lab.run("bash", "-e", "-c", script, cwd=self.folder, check=False)
        assert done.returncode == status, done.stdout
        assert "Traceback" not in done.stdout
        return done.stdout
