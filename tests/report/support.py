"""Taking a report with the real deploy, and reading it."""

import json
import re
from pathlib import Path

from tests.sandbox.lab import PROJECT

DEPLOY = PROJECT / "deploys/report.py"


class Report:
    def __init__(self, output):
        assert "\nTraceback" not in output, output
        self.output = output
        self.path = Path(re.search(r"Wrote (.*\.json) \(", output)[1])
        self.text = self.path.read_text()
        self.data = json.loads(self.text)
        self.hosts = self.data["clusters"][0]["hosts"]

    def with_verdict(self, word):
        """The names of those checks, for each host."""
        return [[name for name, found in host["checks"].items() if found == word] for host in self.hosts]

    def leaks(self, private):
        return [word for word in private if word.lower() in self.text.lower()]


def take_report(lab, folder, *args, **options):
    """The file goes into `folder`."""
    (folder / "inventories").mkdir(exist_ok=True)
    (folder / "inventories/lab.py").write_text((PROJECT / "inventories/lab.py").read_text())
    return Report(lab.deploy(DEPLOY, *args, cwd=folder, timeout=400, **options).stdout)
