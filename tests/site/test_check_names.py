"""The names that sparkfleet_skip_checks takes are those that the code asks for."""

import re
from pathlib import Path

import sparkfleet
from sparkfleet.cuda.boot_flags import QUIRKS
from sparkfleet.report import host_checks
from sparkfleet.serving.exam import TITLES
from sparkfleet.site.check_names import CHECK_NAMES
from sparkfleet_runtime.node.builds.stamps import CHECKS

NAME = r'"([a-z][a-z-]*)"'
USES = (
    rf"Problem\(\s*[\w.]+,\s*{NAME}",
    rf"{NAME} (?:not )?in [\w.]*skip_checks",
    rf"_checks\(\w+, {NAME}\)",
)


def names_in_the_code():
    folder = Path(sparkfleet.__file__).parent
    # These yield a name and a message, of which their caller makes a problem.
    names = {*CHECKS, *TITLES, *re.findall(rf"yield {NAME}, ", (folder / "cuda/checks.py").read_text())}
    names.update(quirk.check for quirk in QUIRKS)
    for path in folder.rglob("*.py"):
        for use in USES:
            names.update(re.findall(use, path.read_text()))
    return names


def test_every_check_can_be_skipped_and_every_name_skips_one():
    assert names_in_the_code() == set(CHECK_NAMES)


def test_a_report_knows_which_role_decides_each_check_of_the_hosts():
    assert list(host_checks.JUDGED) == [role.title for role in host_checks.ROLES]
    judged = {name for names in host_checks.JUDGED.values() for name in names}
    of_later_roles = {*CHECKS, *TITLES, "disk", "firewall", "memory", "wheelhouse"}
    switches = {"arp", "hold", "persist"}
    assert judged == set(CHECK_NAMES) - of_later_roles - switches
