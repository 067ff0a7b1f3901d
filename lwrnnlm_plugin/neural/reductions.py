"""Vectorized float32 sums with a fixed order of additions, written as LLVM IR.

LLVM vectorizes a sum only if it may reorder the additions. The order then depends on
inlining, on which copy of a function the linker picks and on the arrays' addresses.
Here the order depends only on the length and on the processor's vector width.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from lwrnnlm_plugin.core.jit import lowered
from lwrnnlm_plugin.neural.tiles import REGISTER_LANES, emit_multiply_add

# A single sum uses several registers, to hide the latency of each addition.
_SINGLE_SUM_LANES = 32


def _emit_masked_load(builder: Any, pointer: Any, count: Any) -> Any:
    """Loads the first ``count`` lanes of a vector, and sets the others to zero."""
    vector = pointer.type.pointee
    indices = ir.VectorType(cgutils.int32_t, vector.count)
    zeros = ir.Constant(indices, None)
    limit = builder.trunc(count, cgutils.int32_t)
    limit = builder.insert_element(zeros, limit, cgutils.int32_t(0))
    mask = builder.icmp_signed(
        "<",
        ir.Constant(indices, list(range(vector.count))),
        builder.shuffle_vector(limit, zeros, zeros),
    )
    args = [pointer, cgutils.int32_t(4), mask, ir.Constant(vector, None)]
    function = cgutils.get_or_insert_function(
        builder.module,
        ir.FunctionType(vector, [arg.type for arg in args]),
        f"llvm.masked.load.v{vector.count}f32.p0",
    )
    return builder.call(function, args)


def _emit_lane_sum(builder: Any, vector: Any) -> Any:
    """Adds a vector's upper half to its lower half until one lane is left."""
    while (half := vector.type.count // 2) > 0:
        indices = ir.VectorType(cgutils.int32_t, half)
        lower, upper = (
            builder.shuffle_vector(vector, vector, ir.Constant(indices, list(lanes)))
            for lanes in (range(half), range(half, 2 * half))
        )
        vector = builder.fadd(lower, upper)
    return builder.extract_element(vector, cgutils.int32_t(0))


def _emit_sums(
    builder: Any,
    addresses: list[Any],
    length: Any,
    sum_count: int,
    accumulate: Callable[[list[Any], list[Any]], list[Any]],
) -> list[Any]:
    """Emits one loop over several float32 arrays, and returns ``sum_count`` scalars.

    Args:
        builder: The IR builder.
        addresses: Where each array starts, as an integer.
        length: The number of elements in each array.
        sum_count: The number of sums.
        accumulate: Takes one vector of each array and the partial sums, and returns
            the new partial sums. Lanes past ``length`` are zero.
    """
    lane_count = _SINGLE_SUM_LANES if sum_count == 1 else REGISTER_LANES
    vector = ir.VectorType(ir.FloatType(), lane_count)
    starts = [builder.inttoptr(x, vector.as_pointer()) for x in addresses]
    zeros = ir.Constant(vector, None)
    sums = [cgutils.alloca_once_value(builder, zeros) for _ in range(sum_count)]

    def emit_step(index: Any, load: Callable[[Any], Any]) -> None:
        values = [load(builder.gep(start, [index])) for start in starts]
        updated = accumulate(values, [builder.load(x) for x in sums])
        for value, pointer in zip(updated, sums, strict=True):
            builder.store(value, pointer)

    step_count = builder.udiv(length, cgutils.intp_t(lane_count))
    remainder = builder.urem(length, cgutils.intp_t(lane_count))
    with cgutils.for_range(builder, step_count) as loop:
        emit_step(loop.index, lambda pointer: builder.load(pointer, align=4))
    with builder.if_then(cgutils.is_true(builder, remainder)):
        emit_step(step_count, lambda x: _emit_masked_load(builder, x, remainder))
    return [_emit_lane_sum(builder, builder.load(x)) for x in sums]


@lowered
def compute_sum(_: Any, address: Any, length: Any) -> Any:
    """Within a kernel, returns the sum of ``length`` float32 values at ``address``."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        def accumulate(values: list[Any], sums: list[Any]) -> list[Any]:
            return [builder.fadd(sums[0], values[0])]

        return _emit_sums(builder, [args[0]], args[1], 1, accumulate)[0]

    return types.float32(types.intp, types.intp), generate


@lowered
def compute_dot_products(_: Any, rows: Any, columns: Any, length: Any) -> Any:
    """Within a kernel, returns the dot product of each row with each column.

    ``rows`` and ``columns`` are tuples of the addresses of ``length`` float32 values.
    The result is a flat tuple in row-major order.
    """
    result = types.UniTuple(types.float32, len(rows) * len(columns))

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        def accumulate(values: list[Any], sums: list[Any]) -> list[Any]:
            pairs = product(values[: len(rows)], values[len(rows) :])
            return [
                emit_multiply_add(builder, *pair, total)
                for pair, total in zip(pairs, sums, strict=True)
            ]

        addresses = [x for arg in args[:2] for x in cgutils.unpack_tuple(builder, arg)]
        sums = _emit_sums(builder, addresses, args[2], len(result), accumulate)
        return context.make_tuple(builder, result, sums)

    return result(rows, columns, types.intp), generate
