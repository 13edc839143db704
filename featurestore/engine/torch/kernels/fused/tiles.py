"""Products and transposes of tiles. A tile is 16 rows in a stack, which is an array of 16 columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from featurestore.engine.torch.kernels.fused.launching import inlined
from featurestore.engine.torch.kernels.fused.vectors import FEATURES, FLOATS, INTEGERS, LANES, address, call, repeated

HAS_PAIR_PRODUCTS = "+avx512bf16" in FEATURES
# The rows whose sums are kept in registers together. AVX2 has room for six.
ROW_GROUPS = [range(16)] if "+avx512f" in FEATURES else [range(6), range(6, 11), range(11, 16)]
CACHE_LINE = 64


@inlined
def new_stack(rows: int, dtype: Any) -> Any:
    """A stack whose rows each lie in one cache line."""
    room = np.empty((rows + 1) * LANES, dtype)
    start = -np.int64(room.ctypes.data) % CACHE_LINE // room.itemsize
    return room[start : start + rows * LANES].reshape(rows, LANES)


@intrinsic
def holds_pairs(typing: Any, array: Any) -> Any:
    """Whether an array holds pairs of bf16. It is a constant, so a branch on it costs nothing."""
    return types.boolean(array), lambda *_: ir.IntType(1)(array.dtype == types.uint32)


@intrinsic
def multiply(typing: Any, sums: Any, at: Any, left: Any, left_at: Any, right: Any, right_at: Any, depth: Any) -> Any:
    """Set the tile of `sums` at a row to `left.T @ right`, over `depth` rows of each from the given ones on."""

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> None:
        number = context.get_value_type(types.intp)

        def place(argument: int, row: Any, column: int, target: Any) -> Any:
            index = [builder.add(values[argument + 1], row), number(column)]
            return address(context, builder, signature.args[argument], values[argument], index, target)

        for rows in ROW_GROUPS:
            running = {row: cgutils.alloca_once_value(builder, FLOATS(0.0)) for row in rows}
            with cgutils.for_range(builder, values[-1]) as loop:
                lanes = builder.load(place(4, loop.index, 0, FLOATS), align=4, typ=FLOATS)
                for row, so_far in running.items():
                    factor = builder.load(place(2, loop.index, row, ir.FloatType()), typ=ir.FloatType())
                    summed = _add_product(builder, builder.load(so_far), lanes, repeated(builder, factor), left.dtype)
                    builder.store(summed, so_far)
            for row, so_far in running.items():
                builder.store(builder.load(so_far), place(0, number(row), 0, FLOATS), align=4)

    return types.none(sums, types.intp, left, types.intp, right, types.intp, types.intp), generate


def _add_product(builder: Any, sums: Any, left: Any, right: Any, dtype: Any) -> Any:
    if dtype != types.uint32:
        return call(builder, "llvm.fmuladd.v16f32", FLOATS, left, right, sums)
    # llvmlite has no bf16 type. LLVM reads this older spelling, with integers, as the one with bf16.
    pairs = (builder.bitcast(each, INTEGERS) for each in (left, right))
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)


@intrinsic
def transpose(typing: Any, stack: Any, at: Any) -> Any:
    """Transpose the tile at a row, in place."""

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> None:
        number = context.get_value_type(types.intp)
        indices = [[builder.add(values[1], number(row)), number(0)] for row in range(LANES)]
        places = [address(context, builder, stack, values[0], index, FLOATS) for index in indices]
        rows = [builder.load(place, align=4, typ=FLOATS) for place in places]
        # Each round exchanges one bit of the row's number with that bit of the column's.
        for bit in (1, 2, 4, 8):
            upper = INTEGERS([LANES + lane - bit if lane & bit else lane for lane in range(LANES)])
            lower = INTEGERS([LANES + lane if lane & bit else lane + bit for lane in range(LANES)])
            rows = [
                builder.shuffle_vector(rows[row & ~bit], rows[row | bit], lower if row & bit else upper)
                for row in range(LANES)
            ]
        for row, place in zip(rows, places, strict=True):
            builder.store(row, place, align=4)

    return types.none(stack, types.intp), generate
