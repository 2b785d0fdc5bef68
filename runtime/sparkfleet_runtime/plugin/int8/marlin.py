"""vLLM's Marlin kernel, where this GPU can run it.

vLLM 0.35.0's wheels hold Marlin's machine code for an A100 and an H100. For a GB10 they hold only PTX from
CUDA 13.2, which a driver as old as 580 refuses.
"""

from functools import cache

import torch
from torch import Tensor
from vllm.model_executor.layers.quantization.utils.marlin_utils import apply_gptq_marlin_linear
from vllm.scalar_type import scalar_types

from sparkfleet_runtime.plugin.engine import logger
from sparkfleet_runtime.plugin.int8 import packing
from sparkfleet_runtime.plugin.int8.packing import GROUP, Packed


def multiply(x: Tensor, packed: Packed) -> Tensor:
    """[rows, inputs] to [rows, padded outputs]."""
    groups, outputs = packed.scales.shape
    out: Tensor = apply_gptq_marlin_linear(
        input=x.contiguous(),
        weight=packed.codes,
        weight_scale=packed.scales,
        weight_zp=packed.codes.new_empty(0),
        workspace=None,
        wtype=scalar_types.uint8b128,
        output_size_per_partition=outputs,
        input_size_per_partition=groups * GROUP,
    )
    return out


@cache
def runs(device: torch.device, dtype: torch.dtype) -> bool:
    """Tries it, since Marlin does not look at whether its launch succeeded."""
    generator = torch.Generator(device).manual_seed(0)
    packed = packing.pack(torch.randn(256, 256, generator=generator, device=device).to(dtype))
    # A product with one entry of 1 in each row is exact.
    expected = packing.widen(packed).T[:8].cpu()
    x = torch.eye(8, 256, dtype=dtype, device=device)
    try:
        # The kernel after a refused launch reports it, and that clears the error.
        found = multiply(x, packed).neg().cpu()
        fault = None if torch.equal(found, -expected) else "it gave a wrong product"
    except RuntimeError as error:
        fault = str(error).partition("\n")[0]
    if fault:
        logger.warning("The 8-bit layers run on Triton, since Marlin fails on this GPU: %s", fault)
    else:
        logger.info("The 8-bit layers run on Marlin.")
    return fault is None
