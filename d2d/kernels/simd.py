"""A vector of 16 floats for numba, whose own vectoriser cannot keep a block of sums in registers.

LLVM maps it to whatever the CPU has: one AVX-512 register, two AVX2 ones or four on Arm.
Pointers are unchecked and keep nothing alive, so take them only from a kernel's arguments.
"""

import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

from llvmlite import ir
from numba import config, extending, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import lower_builtin, models, register_model, type_callable

intrinsic: Any = extending.intrinsic  # numba's stubs count the typing context among a caller's arguments

_CONFIG: Any = config

LANES = 16
_LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INT = ir.IntType(32)
_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name="d2d.Vector")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: Any) -> None:
        super().__init__(manager, vector_type, _LLVM_VECTOR)


_VECTOR = _Vector()
_POINTER = types.CPointer(types.float32)


def _shuffle(builder: Any, vector: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT, len(lanes)), list(lanes)))


def _vector_at(builder: Any, base: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(base, [index]), _LLVM_VECTOR.as_pointer())


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@intrinsic
def pointer(_typing: Any, array: Any) -> Any:
    """The first element of a float32 array."""
    if array.dtype != types.float32:
        return None
    return _POINTER(array), lambda context, builder, _, args: context.make_array(array)(context, builder, args[0]).data


@intrinsic
def advance(_typing: Any, base: Any, floats: Any) -> Any:
    return _POINTER(_POINTER, types.intp), lambda _c, builder, _s, args: builder.gep(args[0], [args[1]])


@intrinsic
def load(_typing: Any, base: Any, index: Any) -> Any:
    return _VECTOR(_POINTER, types.intp), lambda _c, builder, _s, args: builder.load(
        _vector_at(builder, *args), align=4
    )


@intrinsic
def store(_typing: Any, base: Any, index: Any, vector: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        builder.store(args[2], _vector_at(builder, args[0], args[1]), align=4)

    return types.void(_POINTER, types.intp, _VECTOR), generate


@intrinsic
def splat(_typing: Any, value: Any) -> Any:
    """The same number in every lane."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        first = builder.insert_element(ir.Constant(_LLVM_VECTOR, ir.Undefined), args[0], _INT(0))
        return _shuffle(builder, first, [0] * LANES)

    return _VECTOR(types.float32), generate


@intrinsic
def fma(_typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a · b + c, in one instruction where the CPU has it."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_LLVM_VECTOR, [_LLVM_VECTOR] * 3)
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32"), args)

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), generate


@intrinsic
def maximum(_typing: Any, a: Any, b: Any) -> Any:
    return _VECTOR(_VECTOR, _VECTOR), lambda _c, builder, _s, args: _larger(builder, *args)


@intrinsic
def where_greater(_typing: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Per lane, `then` if a > b."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", args[0], args[1]), args[2], args[3])

    return _VECTOR(*[_VECTOR] * 4), generate


@intrinsic
def swap_halves(_typing: Any, vector: Any) -> Any:
    lanes = [lane ^ LANES // 2 for lane in range(LANES)]
    return _VECTOR(_VECTOR), lambda _c, builder, _s, args: _shuffle(builder, args[0], lanes)


@intrinsic
def total(_typing: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        sums = args[0]
        for half in (8, 4, 2, 1):
            sums = builder.fadd(sums, _shuffle(builder, sums, [lane ^ half for lane in range(LANES)]))
        return builder.extract_element(sums, _INT(0))

    return types.float32(_VECTOR), generate


@intrinsic
def add_byte_products(_typing: Any, a: Any, b: Any, sums: Any) -> Any:
    """Needs AVX2. The 64 bytes of `a` are unsigned, those of `b` signed, and `sums` is 32 int16.

    sums[i] += a[2i] · b[2i] + a[2i + 1] · b[2i + 1]. That pair saturates at ±32,767, and the sum wraps around.
    """

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        half = ir.VectorType(ir.IntType(8), 2 * LANES)
        kind = ir.FunctionType(ir.VectorType(_SHORTS.element, LANES), [half, half])
        product = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx2.pmadd.ub.sw")
        low, high = (
            builder.call(product, [builder.bitcast(_shuffle(builder, each, lanes), half) for each in args[:2]])
            for lanes in (range(LANES // 2), range(LANES // 2, LANES))
        )
        both = builder.shuffle_vector(low, high, ir.Constant(ir.VectorType(_INT, 2 * LANES), list(range(2 * LANES))))
        return builder.bitcast(builder.add(builder.bitcast(args[2], _SHORTS), both), _LLVM_VECTOR)

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), generate


@intrinsic
def widen(_typing: Any, shorts: Any) -> Any:
    """32 int16 as two vectors of floats: the even ones, and the odd ones."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs, bits = builder.bitcast(args[0], ir.VectorType(_INT, LANES)), ir.VectorType(_INT, LANES)([16] * LANES)
        halves = (builder.ashr(each, bits) for each in (builder.shl(pairs, bits), pairs))
        return context.make_tuple(
            builder, signature.return_type, [builder.sitofp(each, _LLVM_VECTOR) for each in halves]
        )

    return types.UniTuple(_VECTOR, 2)(_VECTOR), generate


@cache
def cpu_has(feature: str) -> bool:
    """Of the CPU that numba compiles for, by LLVM's names."""
    return f"+{feature}" in (
        _CONFIG.CPU_FEATURES if _CONFIG.CPU_FEATURES is not None else get_host_cpu_features()
    ).split(",")


def _define(operation: Any, instruction: str) -> None:
    type_callable(operation)(lambda _context: lambda a, b: _VECTOR if a == b == _VECTOR else None)
    lower_builtin(operation, _Vector, _Vector)(lambda _c, builder, _s, args: getattr(builder, instruction)(*args))


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
