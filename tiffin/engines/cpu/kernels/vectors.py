"""The primitives that numba lacks: raw memory, vectors of sixteen floats, and atomic counters.

An address counts four-byte words, so that adding an index to it needs no scaling.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from tiffin.engines.cpu.kernels.features import LANES

F = TypeVar("F", bound=Callable[..., Any])
Vector = Any

I8, I32, I64, FLOAT = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(I32, LANES)


class _VectorType(types.Type):
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


_vector, _int, _float = _VectorType("vector"), types.int64, types.float32


def kernel(function: F, **options: Any) -> F:
    # Without `_nrt=False`, threads would fight over the reference count of every array.
    defaults = {
        "nogil": True,
        "error_model": "numpy",
        "_nrt": False,
        "no_cpython_wrapper": True,
        "no_cfunc_wrapper": True,
    }
    return numba.njit(function, **defaults | options)


def inlined(function: F) -> F:
    return kernel(function, forceinline=True)


def instruction(result: Any, *takes: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turns a function that emits LLVM IR, given a builder and the arguments, into one that kernels can call."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            given = zip(cgutils.unpack_tuple(builder, arguments[0]), signature.args[0], takes, strict=True)
            return emit(builder, *(_converted(context, builder, *each) for each in given))

        def typed(_: Any, *given: Any) -> Any:
            return result(types.StarArgTuple.from_types(given)), generate

        typed.__name__ = emit.__name__
        return intrinsic(typed)

    return decorate


def _converted(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
    if wanted == _vector and given != _vector:
        return spread(builder, context.cast(builder, value, given, _float))
    return context.cast(builder, value, given, wanted)


def pointer(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(builder.shl(address, I64(2)), kind.as_pointer())


def call(builder: Any, name: str, result: Any, *given: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in given])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), given)


def shuffled(builder: Any, first: Any, second: Any, order: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(order)), list(order)))


def spread(builder: Any, value: Any, count: int = LANES) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, count)(None), value, I32(0))
    return shuffled(builder, one, one, [0] * count)


@instruction(_vector, _int)
def load(builder: Any, address: Any) -> Any:
    return builder.load(pointer(builder, address, FLOATS), align=4)


@instruction(types.void, _int, _vector)
def store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, pointer(builder, address, FLOATS), align=4)


@instruction(types.void, _int, _vector)
def store_bytes(builder: Any, address: Any, value: Any) -> None:
    narrow = ir.VectorType(I8, LANES)
    builder.store(builder.trunc(builder.fptosi(value, INTS), narrow), pointer(builder, address, narrow), align=4)


@instruction(_float, _int)
def load_float(builder: Any, address: Any) -> Any:
    return builder.load(pointer(builder, address, FLOAT))


@instruction(types.void, _int, _float)
def store_float(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, pointer(builder, address, FLOAT))


@instruction(_int, _int)
def load_int(builder: Any, address: Any) -> Any:
    return builder.sext(builder.load(pointer(builder, address, I32)), I64)


@instruction(types.void, _int, types.int32)
def store_int(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, pointer(builder, address, I32))


def emit_prefetch(builder: Any, byte: Any) -> None:
    """Emits a prefetch into the L2 cache."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), byte, I32(0), I32(2), I32(1))


@instruction(_vector, _vector)
def splat(_: Any, value: Any) -> Any:
    return value


@instruction(_vector, _vector, _vector, _vector)
def fma(builder: Any, x: Any, y: Any, added: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, y, added)


def _greater(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


# In `maximum` and `minimum`, a NaN survives only as the second argument.
maximum = instruction(_vector, _vector, _vector)(_greater)


@instruction(_vector, _vector, _vector)
def minimum(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", x, y), x, y)


@instruction(_vector, _vector)
def magnitude(builder: Any, x: Any) -> Any:
    return call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, x)


@instruction(_vector, _vector)
def partners(builder: Any, x: Any) -> Any:
    """Swaps each even lane with the next one."""
    return shuffled(builder, x, x, [lane ^ 1 for lane in range(LANES)])


@instruction(_vector, _vector)
def rounded(builder: Any, x: Any) -> Any:
    return call(builder, f"llvm.rint.v{LANES}f32", FLOATS, x)


@instruction(_vector, _vector)
def two_to_the(builder: Any, whole: Any) -> Any:
    """Returns 2 ** `whole`, for -126 to 127. Adding 2 ** 23 leaves a whole number in the low bits."""
    low = builder.bitcast(builder.fadd(whole, spread(builder, FLOAT(2**23 + 127))), INTS)
    return builder.bitcast(builder.shl(low, spread(builder, I32(23))), FLOATS)


@instruction(_vector, _vector, types.int32, types.int32, _vector)
def between(builder: Any, x: Any, start: Any, stop: Any, otherwise: Any) -> Any:
    """Keeps the lanes of `x` from `start` to `stop`, and fills the others from `otherwise`."""
    lanes = ir.Constant(INTS, list(range(LANES)))
    after = builder.icmp_signed(">=", lanes, spread(builder, start))
    return builder.select(builder.and_(after, builder.icmp_signed("<", lanes, spread(builder, stop))), x, otherwise)


def _folded(builder: Any, x: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (half := x.type.count // 2) > 0:
        x = combine(shuffled(builder, x, x, range(half)), shuffled(builder, x, x, range(half, 2 * half)))
    return builder.extract_element(x, I32(0))


@instruction(_float, _vector)
def total(builder: Any, x: Any) -> Any:
    return _folded(builder, x, builder.fadd)


@instruction(_float, _vector)
def largest(builder: Any, x: Any) -> Any:
    return _folded(builder, x, functools.partial(_greater, builder))


def _define(symbol: Any, name: str) -> None:
    apply = instruction(_vector, _vector, _vector)(lambda builder, x, y: getattr(builder, name)(x, y))
    overload(symbol, inline="always")(lambda x, y: (lambda x, y: apply(x, y)) if _vector in (x, y) else None)


for _symbol, _name in {
    operator.add: "fadd",
    operator.sub: "fsub",
    operator.mul: "fmul",
    operator.truediv: "fdiv",
}.items():
    _define(_symbol, _name)


@instruction(_int, _int, types.int32)
def count_up(builder: Any, address: Any, amount: Any) -> Any:
    """Adds to a counter atomically, and returns its earlier value."""
    return builder.sext(builder.atomic_rmw("add", pointer(builder, address, I32), amount, "acq_rel"), I64)


@instruction(_int, _int)
def read_count(builder: Any, address: Any) -> Any:
    return builder.sext(builder.load_atomic(pointer(builder, address, I32), "acquire", 4), I64)


yield_core = types.ExternalFunction("sched_yield", types.intc())
sleep_microseconds = types.ExternalFunction("usleep", types.intc(types.uintc))
