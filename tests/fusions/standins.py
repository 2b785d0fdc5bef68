"""What stands for a CPU Triton and FlagGems' compiled kernels, which need an ARM host.

The kernels have the real ones' contracts, writing in place included. test_interpreted.py runs the real ones.
"""

from pathlib import Path

FUSED = "flag_gems/runtime/backend/_arm/fused"
ROPE = """
import torch
def _rope_bf16_jit(q, k, cos, sin, q_heads, k_heads, width):
    cos, sin = (t.flatten()[: width // 2].float() for t in (cos, sin))
    for rows in (q.view(q_heads, width), k.view(k_heads, width)):
        low, high = rows.float().chunk(2, -1)
        rows.copy_(torch.cat([low * cos - high * sin, low * sin + high * cos], -1))
"""
RMSNORM = """
import torch
def _rms_norm(x, weight, eps):
    return torch.rms_norm(x.float(), weight.shape, eps=eps).bfloat16() * weight
"""
ADD_RMSNORM = """
from flag_gems.runtime.backend._arm.fused.patch_qwen3_rmsnorm import _rms_norm
def fused_add_rms_norm(x, residual, shape, weight, eps):
    residual += x
    return x.copy_(_rms_norm(residual, weight, eps)), residual
"""
_WHOLE_LIBRARY = "raise RuntimeError('no driver')\n"
FLAGGEMS = {
    "flag_gems/__init__.py": _WHOLE_LIBRARY,
    f"{FUSED}/__init__.py": _WHOLE_LIBRARY,
    f"{FUSED}/patch_qwen3_rope.py": ROPE,
    f"{FUSED}/patch_qwen3_rmsnorm.py": RMSNORM,
    f"{FUSED}/fused_add_rms_norm.py": ADD_RMSNORM,
}


def write(folder, files):
    for path, text in files.items():
        Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, path).write_text(text)
    return folder
