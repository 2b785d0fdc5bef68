"""BF16 for Triton's interpreter, which computes on the raw bits and truncates where a processor rounds."""

from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


@cache
def teach_bfloat16() -> None:
    plain_operation, plain_cast = InterpreterBuilder.binary_op, InterpreterBuilder.cast_impl

    def binary_op(builder: Any, left: Any, right: Any, operation: Any) -> Any:
        if left.dtype.scalar != tl.bfloat16:
            return plain_operation(builder, left, right, operation)
        result = operation(_widen(left).data, _widen(right).data)
        return TensorHandle(result, tl.int1) if result.dtype == bool else _narrow(result)

    def cast_impl(builder: Any, value: Any, to: Any) -> Any:
        if (value.dtype.scalar, to.scalar) == (tl.float32, tl.bfloat16):
            return _narrow(value.data)
        return plain_cast(builder, _widen(value) if value.dtype.scalar == tl.bfloat16 else value, to)

    InterpreterBuilder.binary_op, InterpreterBuilder.cast_impl = binary_op, cast_impl


def _widen(value: Any) -> Any:
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(values: Any) -> Any:
    """To the nearest, and on a tie to the even one."""
    bits = values.view(np.uint32)
    return TensorHandle(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), tl.bfloat16)
