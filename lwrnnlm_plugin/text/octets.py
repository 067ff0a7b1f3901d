"""Text eight bytes at a time, as a uint64 whose lowest byte is the first."""

from typing import Any

import numpy as np

from lwrnnlm_plugin.core.jit import leaf, lowered

_UINT64 = np.uint64
_LOW_BITS = _UINT64(0x0101010101010101)
_HIGH_BITS = _UINT64(0x8080808080808080)


def _get_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    from llvmlite import ir

    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), ir.IntType(64).as_pointer())


@lowered
def load_octet(_context: Any, text: Any, offset: Any) -> Any:
    """Returns ``text[at : at + 8]``, all of which must exist."""
    from numba import int64, uint64

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_get_address(context, builder, signature, args), align=1)

    return uint64(text, int64), generate


@lowered
def store_octet(_context: Any, text: Any, offset: Any, value: Any) -> Any:
    """Sets ``text[at : at + 8]``, all of which must exist."""
    from numba import int64, uint64, void

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _get_address(context, builder, signature, args), align=1)

    return void(text, int64, uint64), generate


@lowered
def _count_trailing_zeros(_context: Any, value: Any) -> Any:
    from numba import int64, uint64
    from numba.core.cgutils import false_bit

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], false_bit)

    return int64(uint64), generate


@leaf
def load_padded_octet(text: np.ndarray, offset: int) -> Any:
    """Like :func:`load_octet`, with zeros for any bytes beyond the end."""
    if offset + 8 <= len(text):
        return load_octet(text, offset)
    value = _UINT64(0)
    while offset < len(text):
        value = value << _UINT64(8) | _UINT64(text[-1])
        text = text[:-1]
    return value


@leaf
def extract_leading_word(value: Any) -> tuple[Any, int]:
    """Returns the bytes before the first space or control code, and their count."""
    delimiter_bits = (value - _LOW_BITS * _UINT64(33)) & ~value & _HIGH_BITS
    first_bit = delimiter_bits & (~delimiter_bits + _UINT64(1))
    return value & ((first_bit >> _UINT64(7)) - _UINT64(1)), _count_trailing_zeros(
        delimiter_bits
    ) >> 3


@leaf
def parse_leading_digits(value: Any) -> tuple[int, int]:
    """Returns the number that the leading digits encode, and the digit count."""
    digits = value ^ (_LOW_BITS * _UINT64(48))
    size = (
        _count_trailing_zeros(
            ((digits + _LOW_BITS * _UINT64(118)) | digits) & _HIGH_BITS
        )
        >> 3
    )
    # Shifting pads with leading zeros. Neighbors then merge into 2, 4 and 8 digits.
    digits = digits << _UINT64(32 - 4 * size) << _UINT64(32 - 4 * size)
    digits = (digits * _UINT64(10) + (digits >> _UINT64(8))) & _UINT64(
        0x00FF00FF00FF00FF
    )
    digits = (digits * _UINT64(100) + (digits >> _UINT64(16))) & _UINT64(
        0x0000FFFF0000FFFF
    )
    digits = (digits * _UINT64(10_000) + (digits >> _UINT64(32))) & _UINT64(0xFFFFFFFF)
    return np.int64(digits), size  # type: ignore[return-value]
