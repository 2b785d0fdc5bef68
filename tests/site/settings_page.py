"""Writes docs/settings.md from the settings themselves: `python -m tests.site.settings_page`."""

from pathlib import Path

from sparkfleet.site.settings import PREFIX, Settings
from sparkfleet.site.settings.fields import PER_HOST, FromEnvironment

PAGE = Path(__file__).parents[2] / "docs/settings.md"
_TOP = """\
# Settings

<!-- Written by `python -m tests.site.settings_page` from roles/sparkfleet/site/settings/. Edit there. -->

Each setting is a variable of the [inventory](inventory.md), usually in `group_vars/sparks.yml`. It must be
the same on all hosts of a cluster unless it is marked *per host*. An empty value counts as not set.
`pyinfra --data sparkfleet_NAME=VALUE` overrides one for a run; keep secrets off that command line.
"""


def render():
    parts = [_TOP]
    for section in Settings.__bases__:
        title, _, introduction = section.__doc__.partition("\n")
        parts += [f"## {title}\n", *([f"{' '.join(introduction.split())}\n"] if introduction.strip() else [])]
        rows = [_row(name, Settings.model_fields[name]) for name in section.model_fields]
        parts.append("| Setting | Default | Meaning |\n|---|---|---|\n" + "".join(rows))
    return "\n".join(parts)


def _row(name, field):
    meaning = " ".join(field.description.split()).replace("|", r"\|")
    scope = " *Per host.*" if PER_HOST in field.metadata else ""
    return f"| `{PREFIX}{name}` | {_default(field)} | {meaning}{scope} |\n"


def _default(field):
    for mark in field.metadata:
        if isinstance(mark, FromEnvironment):
            return f"`${mark.variable}`"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    if value in (None, (), {}):
        return ""
    return f"`{' '.join(map(str, value)) if isinstance(value, tuple) else value}`"


if __name__ == "__main__":
    PAGE.write_text(render())
