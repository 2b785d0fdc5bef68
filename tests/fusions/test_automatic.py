"""A script that knows nothing of the fusions, in a Python that has the role's .pth file."""

import os
import subprocess
import sys

import pytest

from sparkfleet_runtime.node.fusions import HOOK_LINE
from tests.fusions import standins

# The real imports take seconds each time. Without FlagGems, an attempt to switch shows as a message.
LIGHT = {
    f"transformers/{path}.py": "" for path in ("__init__", "models/llama/modeling_llama", "models/gpt2/code")
}
LLAMA = "import transformers.models.llama.modeling_llama"
DECODE = """
import torch, transformers
for name in ("llama", "qwen3"):
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, vocab_size=8, head_dim=8)
    config = transformers.AutoConfig.for_model(name, num_attention_heads=2, num_key_value_heads=2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.generate(torch.tensor([[3, 4]]), min_new_tokens=2, max_new_tokens=2)
from sparkfleet_runtime.fusions.guards import launches
print(launches["rope"], launches["add_rmsnorm"])
"""


def run(folder, files, script, **variables):
    standins.write(folder, files | {"hook.pth": HOOK_LINE})
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(("FLAGGEMS", "TRITON", "SPARKFLEET"))
    }
    argv = [sys.executable, "-c", f"import site; site.addsitedir('.')\n{script}"]
    return subprocess.run(
        argv, cwd=folder, env=inherited | variables, capture_output=True, text=True, check=True
    )


@pytest.mark.slow
def test_generating_uses_the_fusions_in_both_architectures(tmp_path):
    # Only the one module: torch would take a whole package for the real Triton.
    triton = "import sys, types; sys.modules['triton.backends'] = types.SimpleNamespace(backends=['cpu'])"
    assert run(tmp_path, standins.FLAGGEMS, triton + DECODE).stdout == "2 2\n"


def test_a_script_goes_on_without_them_and_is_told_once(tmp_path):
    done = run(tmp_path, LIGHT, f"{LLAMA}; print('ran')")
    assert done.stdout == "ran\n"
    assert done.stderr.count("unavailable: this Python has no FlagGems") == 1


@pytest.mark.parametrize("value", ["0", "Off", " false"])
def test_the_variable_turns_it_off(tmp_path, value):
    assert run(tmp_path, LIGHT, LLAMA, SPARKFLEET_FUSIONS=value).stderr == ""


def test_disable_holds_for_later_imports(tmp_path):
    script = f"from sparkfleet_runtime import fusions; fusions.disable(); {LLAMA}"
    assert run(tmp_path, LIGHT, script).stderr == ""


def test_other_scripts_load_nothing(tmp_path):
    done = run(tmp_path, LIGHT, "import sys, transformers.models.gpt2.code; print('torch' in sys.modules)")
    assert (done.stdout, done.stderr) == ("False\n", "")
