"""Comparing 64 floats at once, for numba kernels."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir  # the half of numba that its intrinsics are written in
from numba.extending import intrinsic

WORD = 64
# Without the sign, a float's bits order as its magnitude does, with inf and NaN on top.
MAGNITUDE, INFINITY = 0x7FFFFFFF, 0x7F800000


@numba.njit(inline="always")
def bits_above(values: np.ndarray, start: int, mask: int, floor: int) -> np.uint64:
    """Return a word whose bit i says whether the bits of values[start + i] & mask exceed `floor`; 0 past the end."""
    if start + WORD <= len(values):
        return _compare(values, start, mask, floor)
    word = np.uint64(0)
    for i in range(len(values) - start):
        word |= np.uint64(np.float32(values[start + i]).view(np.uint32) & mask > floor) << np.uint64(i)
    return word


@intrinsic
def _compare(_: Any, values: Any, start: Any, mask: Any, floor: Any) -> Any:
    """Compare 64 values as one vector. LLVM emits compare and move-mask instructions for this, but for no loop."""
    if values.dtype != numba.float32 or values.layout != "C":
        raise numba.TypingError("Expected contiguous float32.")

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(32), WORD)
        first = builder.gep(context.make_array(values)(context, builder, arguments[0]).data, [arguments[1]])
        bits = builder.load(builder.bitcast(first, vector.as_pointer()), align=4)
        masks, floors = (
            builder.shuffle_vector(builder.insert_element(vector(None), x, x.type(0)), vector(None), vector(None))
            for x in arguments[2:]
        )
        return builder.bitcast(builder.icmp_unsigned(">", builder.and_(bits, masks), floors), ir.IntType(WORD))

    return numba.uint64(values, numba.intp, numba.uint32, numba.uint32), generate
