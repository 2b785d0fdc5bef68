"""Renews site/vllm_flags.txt from the vLLM that the gb10 stack pins: `python -m tests.plugin.flag_table`."""

from sparkfleet.site.engine_flags import TABLE
from sparkfleet.site.stack import load_stack
from tests.plugin import official


def table(rows):
    """`rows` come from `flag_rows` in tests/plugin/inside.py."""
    version = load_stack(official.STACKS / "gb10.toml").source("vllm").version
    header = [
        "# The flags of `vllm serve`. Written by `python -m tests.plugin.flag_table`, after a bump of vLLM.",
        "# After the version, each line has how many values a flag takes, its name, and its other names.",
        version,
    ]
    return "\n".join([*header, *rows, ""])


if __name__ == "__main__":
    TABLE.write_text(table(official.run("from tests.plugin.inside import flag_rows; result = flag_rows()")))
