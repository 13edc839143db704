"""Vectors of 16 floats, for kernels. LLVM maps each to one register of AVX-512, or to two of AVX2.

Numba's own vectorizer neither keeps a tile in registers nor takes a maximum that honours NaN, hence this type.
An array's dtype says what it holds: float32; uint16 for bf16; uint32 for pairs of bf16; uint8 for levels.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from featurestore.engine.torch.kernels.fused.launching import inlined

LANES = 16
INTEGER = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTEGERS = ir.VectorType(INTEGER, LANES)
HALVES = ir.VectorType(ir.IntType(16), LANES)
BYTES = ir.VectorType(ir.IntType(8), LANES)
FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES

# 2^x on [-1/2, 1/2], fitted for the least relative error, which is 1e-7.
POWER_OF_TWO = (1.0, 0.693146978, 0.24022242, 0.0555073377, 0.00967152039, 0.00132647461)
ROUNDING = 1.5 * 2**23 + 127  # adding it leaves a float's nearest integer, as an exponent, in its last bits
LARGEST_POWER = 80.0  # past ±this, a power would lead to subnormal numbers, which are slow


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


vector = Vector()
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def address(context: Any, builder: Any, kind: Any, array: Any, index: Sequence[Any], target: Any) -> Any:
    """A pointer to `target`, at an index of an array."""
    pointer = cgutils.get_item_pointer(context, builder, kind, context.make_array(kind)(context, builder, array), index)
    return builder.bitcast(pointer, target.as_pointer())


def repeated(builder: Any, number: Any) -> Any:
    """A vector with a float in each lane."""
    first = builder.insert_element(FLOATS(None), number, INTEGER(0))
    return builder.shuffle_vector(first, first, INTEGERS(0))


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call one of LLVM's own functions."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _rounded_bits(builder: Any, values: Any) -> Any:
    """Floats' bits, with the nearest bf16 in the upper half of each."""
    return builder.add(builder.bitcast(values, INTEGERS), INTEGERS(0x8000))


def _operands(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> list[Any]:
    """The arguments as vectors, with any number repeated."""
    return [
        value if kind == vector else repeated(builder, context.cast(builder, value, kind, types.float32))
        for kind, value in zip(signature.args, values, strict=True)
    ]


def _lanewise(emit: Callable[..., Any], *kinds: Any, result: Any = vector) -> tuple[Any, Any]:
    """An intrinsic's signature and code, for an operation on vectors and numbers."""

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        return emit(builder, *_operands(context, builder, signature, values))

    return result(*kinds), generate


def _define_operator(symbol: Callable[..., Any], instruction: str) -> None:
    type_callable(symbol)(lambda context: lambda left, right: vector if vector in (left, right) else None)
    _, generate = _lanewise(lambda builder, *pair: getattr(builder, instruction)(*pair, flags=["contract"]))
    for kinds in [(Vector, Vector), (Vector, types.Number), (types.Number, Vector)]:
        lower_builtin(symbol, *kinds)(generate)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def full(typing: Any, number: Any) -> Any:
    return _lanewise(lambda builder, lanes: lanes, number)


@intrinsic
def if_less(typing: Any, left: Any, right: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen` where `left < right`. Elsewhere, and where either is NaN, `otherwise`."""

    def emit(builder: Any, left: Any, right: Any, chosen: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", left, right), chosen, otherwise)

    return _lanewise(emit, left, right, chosen, otherwise)


@intrinsic
def larger_magnitude(typing: Any, peaks: Any, values: Any) -> Any:
    """The larger of `peaks` and `abs(values)`. They are compared by their bits, among which NaN's are the largest."""

    def emit(builder: Any, peaks: Any, values: Any) -> Any:
        magnitudes = builder.and_(builder.bitcast(values, INTEGERS), INTEGERS(0x7FFFFFFF))
        larger = call(builder, "llvm.smax.v16i32", INTEGERS, builder.bitcast(peaks, INTEGERS), magnitudes)
        return builder.bitcast(larger, FLOATS)

    return _lanewise(emit, peaks, values)


@intrinsic
def largest(typing: Any, magnitudes: Any) -> Any:
    """The largest lane of what `larger_magnitude` gave."""

    def emit(builder: Any, magnitudes: Any) -> Any:
        bits = call(builder, "llvm.vector.reduce.smax.v16i32", INTEGER, builder.bitcast(magnitudes, INTEGERS))
        return builder.bitcast(bits, ir.FloatType())

    return _lanewise(emit, magnitudes, result=types.float32)


@intrinsic
def total(typing: Any, values: Any) -> Any:
    """The sum of the lanes."""

    def emit(builder: Any, values: Any) -> Any:
        for step in (8, 4, 2, 1):
            partners = INTEGERS([lane ^ step for lane in range(LANES)])
            values = builder.fadd(values, builder.shuffle_vector(values, values, partners))
        return builder.extract_element(values, INTEGER(0))

    return _lanewise(emit, values, result=types.float32)


@intrinsic
def paired(typing: Any, first: Any, second: Any) -> Any:
    """Two vectors rounded to bf16, in the lower and the upper half of each lane."""

    def emit(builder: Any, first: Any, second: Any) -> Any:
        lower, upper = (_rounded_bits(builder, each) for each in (first, second))
        halves = builder.or_(builder.lshr(lower, INTEGERS(16)), builder.and_(upper, INTEGERS(-0x10000)))
        return builder.bitcast(halves, FLOATS)

    return _lanewise(emit, first, second)


@intrinsic
def _from_exponent(typing: Any, rounded: Any) -> Any:
    def emit(builder: Any, rounded: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(rounded, INTEGERS), INTEGERS(23)), FLOATS)

    return _lanewise(emit, rounded)


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """The 16 numbers from an index on, along the last axis."""

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        stored = HALVES if array.dtype == types.uint16 else FLOATS
        pointer = address(context, builder, array, values[0], cgutils.unpack_tuple(builder, values[1]), stored)
        lanes = builder.load(pointer, align=1, typ=stored)
        if stored is FLOATS:
            return lanes
        return builder.bitcast(builder.shl(builder.zext(lanes, INTEGERS), INTEGERS(16)), FLOATS)

    return vector(array, types.UniTuple(types.intp, array.ndim)), generate


@intrinsic
def store(typing: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Write 16 numbers from an index on. bf16 is rounded to the nearest, and levels are rounded down."""

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> None:
        stored = values[2]
        if array.dtype == types.uint16:
            stored = builder.trunc(builder.lshr(_rounded_bits(builder, stored), INTEGERS(16)), HALVES)
        elif array.dtype == types.uint8:
            stored = builder.trunc(builder.fptosi(stored, INTEGERS), BYTES)
        pointer = address(context, builder, array, values[0], cgutils.unpack_tuple(builder, values[1]), stored.type)
        builder.store(stored, pointer, align=1)

    return types.none(array, types.UniTuple(types.intp, array.ndim), vector), generate


@inlined
def polynomial(coefficients: Any, at: Any) -> Any:
    """The coefficients start with the constant."""
    value = full(coefficients[-1])
    for power in range(len(coefficients) - 2, -1, -1):
        value = value * at + coefficients[power]
    return value


@inlined
def exp2(powers: Any) -> Any:
    """2 to each power, which must not pass LARGEST_POWER. Below its negative, 0."""
    rounded = powers + ROUNDING
    values = polynomial(POWER_OF_TWO, powers - (rounded - ROUNDING)) * _from_exponent(rounded)
    return if_less(powers, -LARGEST_POWER, 0, values)
