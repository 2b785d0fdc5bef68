"""Renews models/no_pipeline.txt from the vLLM that the gb10 stack pins.

    python -m tests.models.pipeline_table

Importing every model would take minutes and a GPU's libraries, so classes are followed by their names.
"""

import re
from collections import defaultdict

from sparkfleet.models.parallelism import NO_PIPELINE
from tests.plugin import official

_HEADER = [
    "# Architectures whose class in vLLM lacks SupportsPP.",
    "# Written by `python -m tests.models.pipeline_table`, after a bump of vLLM.",
]
_TABLE = re.compile(r"^_(?:TEXT_GENERATION|MULTIMODAL)_MODELS = \{$(.*?)^\}", re.MULTILINE | re.DOTALL)
_ENTRY = re.compile(r'"(\w+)": \(\s*"[\w.]+",\s*"(\w+)",?\s*\)')
_CLASS = re.compile(r"^class (\w+)\((.*?)\):", re.MULTILINE | re.DOTALL)
_ALIAS = re.compile(r"(\w+) as (\w+)")


def table():
    vllm = official.sources()
    parents = _parents(vllm)
    registry = (vllm / "model_executor/models/registry.py").read_text()
    entries = _ENTRY.findall("".join(_TABLE.findall(registry)))
    lacking = {name for name, kind in entries if kind in parents and not _has_pipeline(kind, parents)}
    return "\n".join([*_HEADER, *sorted(lacking), ""])


def _parents(vllm):
    """Classes of one name are taken together, so that a doubt counts for the pipeline."""
    parents = defaultdict(set)
    for folder in ("model_executor/models", "models"):
        for path in (vllm / folder).rglob("*.py"):
            text = path.read_text()
            aliases = {alias: name for name, alias in _ALIAS.findall(text)} if "\nclass " in text else {}
            for name, bases in _CLASS.findall(text):
                parents[name].update(aliases.get(base, base) for base in re.findall(r"\w+", bases))
    return dict(parents)


def _has_pipeline(name, parents):
    seen, waiting = set(), [name]
    while waiting:
        new = parents.get(waiting.pop(), set()) - seen
        seen |= new
        waiting += new
    return "SupportsPP" in seen


if __name__ == "__main__":
    NO_PIPELINE.write_text(table())
