"""The innermost step of a matrix product, written as LLVM IR.

Numba cannot hold a block of sums in vector registers, and a product needs that to
run at the processor's speed. LLVM fits the vectors to whatever processor it finds.
"""

from itertools import chain, product
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, codegen, types

from lwrnnlm_plugin.core.jit import lowered

_FEATURES = numba.core.config.CPU_FEATURES  # type: ignore[attr-defined]
if _FEATURES is None:
    _FEATURES = codegen.get_host_cpu_features()
# Only on AMD's processors (the ones with SSE4a) is this twice as fast as float32.
HAS_BFLOAT16 = "+avx512bf16" in _FEATURES and "+sse4a" in _FEATURES

# A tile of HEIGHT x WIDTH sums fills most of the vector registers, and a panel of
# DEPTH x WIDTH factors fits the first-level cache.
HEIGHT = 6
_LANES = 16
WIDTH = 64 if "+avx512f" in _FEATURES else 16
DEPTH = 128
REGISTER_LANES = 16 if "+avx512f" in _FEATURES else 8
_FLOATS = types.CPointer(types.float32)


@lowered
def as_float_pointer(_: Any, address: Any) -> Any:
    """Views an address as float32 values."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(_FLOATS))

    return _FLOATS(types.intp), generate


@lowered
def allocate_stack_buffer(_: Any) -> Any:
    """Returns the address of an aligned buffer for one panel and one tile."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        size = (DEPTH + HEIGHT) * WIDTH
        space = cgutils.alloca_once(builder, ir.FloatType(), size)
        space.align = 64
        return builder.ptrtoint(space, cgutils.intp_t)

    return types.intp(), generate


def emit_multiply_add(
    builder: Any, x: Any, y: Any, total: Any, paired: bool = False
) -> Any:
    """Emits ``x * y + total`` for float32 scalars or vectors, fused where possible.

    With ``paired``, each lane of ``x`` and ``y`` holds two bfloat16 values.
    """
    is_vector = isinstance(total.type, ir.VectorType)
    name = f"llvm.fmuladd.v{total.type.count}f32" if is_vector else "llvm.fmuladd.f32"
    if paired:
        # LLVM 16 and later turn these integers into their own bfloat type.
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        bits = ir.VectorType(cgutils.int32_t, _LANES)
        args = [total, builder.bitcast(x, bits), builder.bitcast(y, bits)]
    else:
        args = [x, y, total]
    function_type = ir.FunctionType(total.type, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, args)


@lowered
def multiply_add(_: Any, x: Any, y: Any, total: Any) -> Any:
    """Within a kernel, returns ``x * y + total`` in float32, fused where possible."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return emit_multiply_add(builder, *args)

    return types.float32(types.float32, types.float32, types.float32), generate


def _emit_tile(builder: Any, args: Any, height: int, paired: bool) -> None:
    *matrices, depth, add = args
    fields = (cgutils.unpack_tuple(builder, matrix) for matrix in matrices)
    (a, a_row, a_step), (b, b_row), (c, c_row) = fields
    scalar, constant = ir.FloatType(), cgutils.intp_t
    vector = ir.VectorType(scalar, _LANES)
    zeros = ir.Constant(vector, None)
    first_lane = ir.Constant(ir.VectorType(cgutils.int32_t, _LANES), None)

    def offset(base: Any, index: Any, stride: Any) -> Any:
        return builder.add(base, builder.mul(index, stride))

    def vectors(address: Any) -> list[Any]:
        first = builder.inttoptr(address, vector.as_pointer())
        return [builder.gep(first, [constant(j)]) for j in range(WIDTH // _LANES)]

    targets = [vectors(offset(c, constant(i), c_row)) for i in range(height)]
    sums = [[cgutils.alloca_once_value(builder, zeros) for _ in x] for x in targets]
    with cgutils.for_range(builder, depth) as loop:
        line = vectors(offset(b, loop.index, b_row))
        factors = [builder.load(pointer, align=4) for pointer in line]
        for i, totals in enumerate(sums):
            address = offset(offset(a, loop.index, a_step), constant(i), a_row)
            value = builder.load(builder.inttoptr(address, scalar.as_pointer()))
            lanes = builder.insert_element(zeros, value, cgutils.int32_t(0))
            lanes = builder.shuffle_vector(lanes, zeros, first_lane)
            for factor, total in zip(factors, totals, strict=True):
                old = builder.load(total)
                new = emit_multiply_add(builder, lanes, factor, old, paired)
                builder.store(new, total)
    results = list(zip(chain(*targets), chain(*sums), strict=True))
    with builder.if_then(add):
        for target, total in results:
            old = builder.load(target, align=4)
            builder.store(builder.fadd(old, builder.load(total)), total)
    for target, total in results:
        builder.store(builder.load(total), target, align=4)


@lowered
def multiply_tile(
    _: Any, height: Any, paired: Any, a: Any, b: Any, c: Any, depth: Any, add: Any
) -> Any:
    """Does ``c[:height, :WIDTH] (+)= a[:height, :depth] @ b[:depth, :WIDTH]``.

    ``a`` is (address, row stride, column stride) in bytes; ``b`` and ``c`` lack the
    last. ``height`` is 1, 2 or ``HEIGHT``. ``paired`` factors are bfloat16 pairs.
    """

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        for rows, pairs in product((HEIGHT, 2, 1), {False, HAS_BFLOAT16}):
            is_selected = builder.and_(
                builder.icmp_signed("==", args[0], cgutils.intp_t(rows)),
                args[1] if pairs else builder.not_(args[1]),
            )
            with builder.if_then(is_selected):
                _emit_tile(builder, args[2:], rows, pairs)
        return context.get_dummy_value()

    flag = types.boolean
    return types.void(types.intp, flag, a, b, c, types.intp, flag), generate
