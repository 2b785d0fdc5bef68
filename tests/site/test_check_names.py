"""The names that sparkfleet_skip_checks takes are those that the code asks for."""

import re
from pathlib import Path

import sparkfleet
from sparkfleet.cuda.boot_flags import QUIRKS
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
