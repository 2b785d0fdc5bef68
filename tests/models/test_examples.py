"""The manual's stacks and settings for other models, read as a lab's own files."""

import re

import pytest
import yaml

from sparkfleet.site import engine_flags
from sparkfleet.site.fleet import load_fleet
from sparkfleet_runtime.node import state
from tests.artifact.plain import write_plain
from tests.sandbox.lab import PROJECT

EXAMPLE = re.compile(
    r"```toml\n(# (inventories/\S+)\n.*?)```\s+```yaml\n(# \S+ for (\d) hosts\n.*?)```", re.DOTALL
)


@pytest.mark.parametrize(
    ("patch", "backend"), [("vllm-b12x-swigluoai", "flashinfer_b12x"), ("vllm-b12x-c128a-import", "b12x")]
)
def test_an_example_loads_and_plans(plan, tmp_path, monkeypatch, patch, backend):
    examples = EXAMPLE.findall((PROJECT / "docs/patches.md").read_text())
    ((stack_text, path, variables, hosts),) = [found for found in examples if patch in found[0]]
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text(stack_text)
    monkeypatch.chdir(tmp_path)
    # The example's commit is a placeholder, so a checkout with no files stands in for the fork.
    monkeypatch.setattr("sparkfleet.cluster.engine_traits.fetch", lambda *_: tmp_path)

    (cluster,) = load_fleet({f"spark-{rank}": yaml.safe_load(variables) for rank in range(int(hosts))})
    assert cluster.stack.path.samefile(tmp_path / path)
    assert [entry.name for entry in cluster.stack.patches] == [patch]

    arguments = cluster.members["spark-0"].engine_args
    planned = plan(
        write_plain(tmp_path / "model"), hosts=int(hosts), stack=cluster.stack, engine_args=arguments
    )
    assert (planned.problems, state.parallelism(planned.launch)) == ("", (int(hosts), 1))
    assert planned.flag("--moe-backend") == backend
    # A fork's flags are not held to the release's when they are read.
    assert {
        flag.name for flag in engine_flags.parse(planned.launch["args"])
    } <= engine_flags.known().counts.keys()
