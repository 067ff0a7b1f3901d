"""Compiling a kernel to the object code that :mod:`machine_code` runs."""

import ctypes
from collections.abc import Iterator
from itertools import count
from typing import Any, cast

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic

_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}


def _get_numba_type(description: Any) -> Any:
    if description in _SCALARS:
        return _SCALARS[description]
    container, *items = description
    if isinstance(container, str):
        return types.Array(numba.from_dtype(np.dtype(container)), items[0], "C")
    return types.BaseTuple.from_types(
        [_get_numba_type(item) for item in items], container
    )


def _load_value(
    context: Any, builder: Any, value_type: Any, slots: Iterator[Any]
) -> Any:
    """Builds a value from the next 8-byte slots."""
    if isinstance(value_type, types.BaseTuple):
        items = [
            _load_value(context, builder, item, slots) for item in cast(Any, value_type)
        ]
        return context.make_tuple(builder, value_type, items)
    value = builder.load(next(slots))
    if value_type == types.float64:
        return builder.bitcast(value, ir.DoubleType())
    if not isinstance(value_type, types.Array):
        return context.cast(builder, value, types.int64, value_type)
    array = context.make_array(value_type)(context, builder)
    shape = [builder.load(next(slots)) for _ in range(value_type.ndim)]
    strides = [cgutils.intp_t(context.get_abi_sizeof(array.data.type.pointee))]
    for size in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], size))
    data = builder.inttoptr(value, array.data.type)
    context.populate_array(
        array,
        data=data,
        shape=shape,
        strides=strides,
        itemsize=strides[-1],
        meminfo=None,
    )
    return array._getvalue()


def _iterate_slots(builder: Any, buffer: Any) -> Iterator[Any]:
    return (builder.gep(buffer, [cgutils.intp_t(i)]) for i in count())


def _create_callback(
    kernel: Any, arguments: Any, options: dict[str, Any]
) -> tuple[Any, str]:
    """Returns the kernel as a C function of its buffer, and its result's format."""
    formats = [""]

    @intrinsic
    def unpack(_: Any, buffer: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            return _load_value(
                context, builder, arguments, _iterate_slots(builder, args[0])
            )

        return arguments(buffer), generate

    @intrinsic
    def pack(_: Any, buffer: Any, result: Any) -> Any:
        is_tuple = isinstance(result, types.BaseTuple)
        value_types = (
            list(result) if is_tuple else [] if result == types.none else [result]
        )
        formats[0] = "".join(
            "d" if isinstance(item, types.Float) else "q" for item in value_types
        )

        def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
            values = cgutils.unpack_tuple(builder, args[1]) if is_tuple else args[1:]
            slots = _iterate_slots(builder, args[0])
            for value_type, value, slot in zip(
                value_types, values, slots, strict=False
            ):
                slot_type = (
                    types.float64
                    if isinstance(value_type, types.Float)
                    else types.int64
                )
                value = context.cast(builder, value, value_type, slot_type)
                builder.store(builder.bitcast(value, slot.type.pointee), slot)

        return types.void(buffer, result), generate

    def entry(buffer: Any) -> None:
        pack(buffer, kernel(*unpack(buffer)))  # type: ignore[call-arg]

    signature = types.void(types.CPointer(types.int64))
    return numba.cfunc(signature, **options)(entry), formats[0]


def compile_object_code(
    kernel: Any,
    argument_types: Any,
    options: dict[str, Any],
    symbol: str,
    target_machine: Any,
) -> tuple[str, bytes]:
    """Returns the ``struct`` format of a kernel's result, and its object code.

    The object code is empty if it would need Numba's run-time library.
    """
    callback, result_format = _create_callback(
        kernel, _get_numba_type(argument_types), options
    )
    module, process = binding.parse_assembly(callback.inspect_llvm()), ctypes.CDLL(None)
    for item in (*module.functions, *module.global_variables):
        if not item.is_declaration:
            item.linkage = "private"
        elif not (item.name.startswith("llvm.") or hasattr(process, item.name)):
            return result_format, b""
    entry = module.get_function(callback.native_name)
    entry.name, entry.linkage = symbol, "external"
    return result_format, target_machine.emit_object(module)
