"""A product of small matrices inside a numba kernel, where a call into a BLAS would start threads of its own."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from bertsmith.kernels.compiled import inner_jit

ROWS, LANES = 4, 16  # a tile's sums fit into the registers of AVX2 and NEON too


@inner_jit()
def round_up(size: int) -> int:
    """Round a size up to whole tiles."""
    return -(-size // LANES) * LANES


@inner_jit()
def multiply(a: np.ndarray, b: np.ndarray, result: np.ndarray, rows: int, depth: int, columns: int) -> None:
    """Set result[:rows, :columns] = a[:rows, :depth] @ b[:depth, :columns], in fp32. Only `a` may be transposed.

    It reads and writes whole tiles, so the arrays must have room for them.
    """
    for row in range(0, rows, ROWS):
        for column in range(0, columns, LANES):
            _tile(a, b, result, row, column, depth)


@intrinsic
def _tile(_: Any, *types: Any) -> Any:
    """Compute one tile in LLVM vectors. With loops over arrays, numba would keep the sums in memory."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        *arrays, row, column, depth = cgutils.unpack_tuple(builder, arguments[0])
        vector = ir.VectorType(ir.FloatType(), LANES)

        def address(which: int, *index: Any) -> Any:
            kind = types[which]
            array = context.make_array(kind)(context, builder, arrays[which])
            return cgutils.get_item_pointer(context, builder, kind, array, index)

        def vector_at(which: int, row: Any) -> Any:
            return builder.bitcast(address(which, row, column), vector.as_pointer())

        rows = [builder.add(row, row.type(offset)) for offset in range(ROWS)]
        sums = [cgutils.alloca_once(builder, vector) for _ in rows]
        for total in sums:
            builder.store(vector(None), total)
        with cgutils.for_range(builder, depth) as loop:
            right = builder.load(vector_at(1, loop.index), align=4)
            for each, total in zip(rows, sums, strict=True):
                left = builder.insert_element(vector(None), builder.load(address(0, each, loop.index)), row.type(0))
                left = builder.shuffle_vector(left, left, ir.VectorType(ir.IntType(32), LANES)(None))
                term = builder.fmul(left, right, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        for each, total in zip(rows, sums, strict=True):
            builder.store(builder.load(total), vector_at(2, each), align=4)

    return numba.void(numba.types.StarArgTuple(types)), generate
