"""Vectors of eight doubles and raw pointers for numba kernels.

LLVM does not vectorise a running minimum with its index by itself. These are generic LLVM vectors,
so each processor gets its own widest instructions (AVX, NEON).
Pointers spare the inner loops numba's reference counts and index checks.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 8
Pointer = Any

intrinsic: Any = extending.intrinsic  # kernels call these without the first argument

_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_INT32 = ir.IntType(32)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="pyro_localw2.vector")


_vector = _VectorType()
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _define_operator(symbol: Callable[[Any, Any], Any], instruction: str) -> None:
    type_callable(symbol)(lambda _: lambda a, b: _vector if a == b == _vector else None)
    lower_builtin(symbol, _VectorType, _VectorType)(
        lambda _, builder, __, args: getattr(builder, instruction)(*args)
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


def _emit(signature: Any, build: Callable[..., Any]) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        builder.function.attributes.add("optsize")  # see keep_small
        return build(builder, *args)

    return signature, generate


def _shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, LANES)(lanes))


def _address(builder: Any, base: Any, offset: Any) -> Any:
    return builder.bitcast(builder.gep(base, [offset]), _VECTOR.as_pointer())


def _lesser(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _lane_bits(builder: Any, comparison: str, a: Any, b: Any) -> Any:
    bits = builder.bitcast(builder.fcmp_ordered(comparison, a, b), ir.IntType(LANES))
    return builder.zext(bits, cgutils.intp_t)


@intrinsic
def keep_small(_: Any) -> Any:
    """Stop LLVM from unrolling the calling function, as using any vector or `at` in it does too.

    The loops here are short, so unrolling gains nothing and nearly doubles the time to compile.
    """
    return _emit(types.void(), lambda builder: None)


@intrinsic
def pointer(_: Any, array: Any) -> Any:
    """The first element of a contiguous array, which the caller must keep alive."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), build


@intrinsic
def at(_: Any, base: Any, offset: Any) -> Any:
    """The pointer ``offset`` elements after ``base``."""
    return _emit(base(base, types.intp), lambda builder, p, k: builder.gep(p, [k]))


@intrinsic
def load(_: Any, base: Any, offset: Any) -> Any:
    def build(builder: Any, p: Any, k: Any) -> Any:
        return builder.load(_address(builder, p, k), align=8, typ=_VECTOR)

    return _emit(_vector(base, types.intp), build)


@intrinsic
def strided(_: Any, base: Any, stride: Any, count: Any) -> Any:
    """``count`` numbers that lie ``stride`` apart, of which the last fills any other lanes."""

    def build(builder: Any, p: Any, step: Any, count: Any) -> Any:
        vector, last = _VECTOR(None), builder.sub(count, count.type(1))
        for k in map(count.type, range(LANES)):
            index = builder.select(builder.icmp_signed("<", k, last), k, last)
            number = builder.load(builder.gep(p, [builder.mul(index, step)]), typ=ir.DoubleType())
            vector = builder.insert_element(vector, number, k)
        return vector

    return _emit(_vector(base, types.intp, types.intp), build)


@intrinsic
def store(_: Any, base: Any, offset: Any, vector: Any) -> Any:
    def build(builder: Any, p: Any, k: Any, value: Any) -> None:
        builder.store(value, _address(builder, p, k), align=8)

    return _emit(types.void(base, types.intp, _vector), build)


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """``number`` in every lane."""

    def build(builder: Any, value: Any) -> Any:
        return _shuffle(
            builder, builder.insert_element(_VECTOR(None), value, _INT32(0)), [0] * LANES
        )

    return _emit(_vector(types.float64), build)


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Any:
    return _emit(types.float64(_vector, types.intp), ir.IRBuilder.extract_element)


@intrinsic
def with_lane(_: Any, vector: Any, index: Any, other: Any) -> Any:
    """``vector`` with one lane taken from ``other``, without a trip through memory."""

    def build(builder: Any, a: Any, k: Any, b: Any) -> Any:
        indices = ir.VectorType(cgutils.intp_t, LANES)
        wanted = _shuffle(builder, builder.insert_element(indices(None), k, _INT32(0)), [0] * LANES)
        return builder.select(builder.icmp_signed("==", wanted, indices(list(range(LANES)))), b, a)

    return _emit(_vector(_vector, types.intp, _vector), build)


@intrinsic
def lesser(_: Any, a: Any, b: Any) -> Any:
    """``a`` where ``a < b``, else ``b``: a NaN in ``a`` is ignored and a NaN in ``b`` is kept."""
    return _emit(_vector(_vector, _vector), _lesser)


@intrinsic
def lower(_: Any, base: Any, offset: Any, vector: Any) -> Any:
    """Replace the stored vector by ``lesser(vector, stored)``, and return that."""

    def build(builder: Any, p: Any, k: Any, value: Any) -> Any:
        address = _address(builder, p, k)
        result = _lesser(builder, value, builder.load(address, align=8, typ=_VECTOR))
        # Adding zero stops LLVM from using a masked store, which is very slow on AMD processors.
        builder.store(builder.fadd(result, _VECTOR([0.0] * LANES)), address, align=8)
        return result

    return _emit(_vector(base, types.intp, _vector), build)


@intrinsic
def add_square(_: Any, total: Any, vector: Any) -> Any:
    """``total + vector * vector``, fused where the processor can."""

    def build(builder: Any, total: Any, value: Any) -> Any:
        kind, name = ir.FunctionType(_VECTOR, [_VECTOR] * 3), f"llvm.fmuladd.v{LANES}f64"
        function = cgutils.get_or_insert_function(builder.module, kind, name)
        return builder.call(function, [value, value, total])

    return _emit(_vector(_vector, _vector), build)


@intrinsic
def where_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    def build(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return _emit(_vector(_vector, _vector, _vector, _vector), build)


@intrinsic
def least(_: Any, vector: Any) -> Any:
    """The smallest lane, in every lane."""

    def build(builder: Any, value: Any) -> Any:
        for step in (4, 2, 1):
            swapped = _shuffle(builder, value, [k ^ step for k in range(LANES)])
            value = _lesser(builder, swapped, value)
        return value

    return _emit(_vector(_vector), build)


@intrinsic
def first_equal(_: Any, a: Any, b: Any) -> Any:
    """The first lane in which ``a == b``. There must be one."""

    def build(builder: Any, a: Any, b: Any) -> Any:
        return builder.cttz(_lane_bits(builder, "==", a, b), cgutils.false_bit)

    return _emit(types.intp(_vector, _vector), build)


@intrinsic
def count_less(_: Any, a: Any, b: Any) -> Any:
    """The number of lanes in which ``a < b``."""
    return _emit(
        types.intp(_vector, _vector),
        lambda builder, a, b: builder.ctpop(_lane_bits(builder, "<", a, b)),
    )
