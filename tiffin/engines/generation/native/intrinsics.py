"""What numba cannot say in Python: a matrix product held in vector registers, and atomic counters."""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

FEATURES = {name for name, present in binding.get_host_cpu_features().items() if present}
# Six rows of two vectors fill the sixteen registers of AVX2.
TILE_ROWS = 6
PANEL_COLUMNS = 32 if "avx512f" in FEATURES else 16

_I32, _I64, _FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()
_BYTES = ir.IntType(8).as_pointer()


def tile_product(width: int) -> Any:
    """Makes `product(out, x, weights, bias, keep, upcoming, parts)`, for up to TILE_ROWS rows and `width` columns.

    It sets `out` to `x @ weights + bias`, plus what it held if `keep`. Each sum runs in order, in float32, so a row's
    result is the same to the last bit in any tile. Meanwhile it fetches one of `parts` shares of `upcoming`.

    numba has no 16-bit floats: uint16 weights are bfloat16, each beside its twin from the panel's second half, and
    int16 weights are float16.
    """
    vector = ir.VectorType(_FLOAT, width)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, x, weights, bias, upcoming = (
            context.make_array(signature.args[at])(context, builder, arguments[at]) for at in (0, 1, 2, 3, 5)
        )
        keep, parts = arguments[4], arguments[6]

        def row(array: Any, index: Any, kind: Any, stride: Any = None) -> Any:
            offset = builder.mul(index, stride or builder.extract_value(array.strides, 0))
            return builder.bitcast(builder.gep(builder.bitcast(array.data, _BYTES), [offset]), kind.as_pointer())

        def call(name: str, result: Any, *given: Any) -> Any:
            kind = ir.FunctionType(result, [each.type for each in given])
            return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), given)

        def lanes(count: int, first: Any, second: Any, order: Any) -> Any:
            return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, count), order))

        def weight_row(index: Any) -> Any:
            if signature.args[2].dtype == types.float32:
                return builder.load(row(weights, index, vector), align=4)
            if signature.args[2].dtype == types.int16:
                halves = ir.VectorType(ir.HalfType(), width)
                return builder.fpext(builder.load(row(weights, index, halves), align=2), vector)
            pairs = ir.VectorType(_I32, width // 2)
            both = builder.load(row(weights, index, pairs), align=2)
            first = builder.shl(both, ir.Constant(pairs, [16] * pairs.count))
            second = builder.and_(both, ir.Constant(pairs, [-(1 << 16)] * pairs.count))
            return builder.bitcast(lanes(width, first, second, list(range(width))), vector)

        pace = builder.udiv(builder.extract_value(upcoming.strides, 0), parts)
        end = builder.append_basic_block()
        by_height = builder.switch(builder.extract_value(out.shape, 0), end)
        for height in range(1, TILE_ROWS + 1):
            by_height.add_case(_I64(height), block := builder.append_basic_block())
            builder.position_at_end(block)
            sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in range(height)]
            starts = [row(x, _I64(at), _FLOAT) for at in range(height)]
            with cgutils.for_range(builder, builder.extract_value(weights.shape, 0)) as loop:
                ahead = row(upcoming, loop.index, _BYTES.pointee, pace)
                call("llvm.prefetch.p0", ir.VoidType(), ahead, _I32(0), _I32(2), _I32(1))
                factors = weight_row(loop.index)
                for total, start in zip(sums, starts, strict=True):
                    one = builder.insert_element(vector(None), builder.load(builder.gep(start, [loop.index])), _I32(0))
                    spread = lanes(width, one, one, None)
                    builder.store(
                        call(f"llvm.fmuladd.v{width}f32", vector, spread, factors, builder.load(total)), total
                    )
            offsets = builder.load(row(bias, _I64(0), vector), align=4)
            for at, total in enumerate(sums):
                target = row(out, _I64(at), vector)
                builder.store(builder.fadd(builder.load(total), offsets), total)
                with builder.if_then(keep):
                    builder.store(builder.fadd(builder.load(total), builder.load(target, align=4)), total)
                builder.store(builder.load(total), target, align=4)
            builder.branch(end)
        builder.position_at_end(end)

    @intrinsic
    def product(_: Any, out: Any, x: Any, weights: Any, bias: Any, keep: Any, upcoming: Any, parts: Any) -> Any:
        return types.void(out, x, weights, bias, types.boolean, upcoming, types.int64), generate

    return product


@intrinsic
def count_up(_: Any, counter: Any) -> Any:
    """Adds one to an array's first element, and returns what it was."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", data, _I64(1), "acq_rel")

    return types.int64(counter), generate


@intrinsic
def read_count(_: Any, counter: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        return builder.load_atomic(data, "acquire", 8)

    return types.int64(counter), generate


give_way = types.ExternalFunction("sched_yield", types.intc())
