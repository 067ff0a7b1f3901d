"""The kernel that parses the n-gram lines of an ARPA file."""

import math

import numpy as np

from lwrnnlm_plugin.core.jit import leaf, native
from lwrnnlm_plugin.core.symbols import BOS, EOS
from lwrnnlm_plugin.text.interning import (
    NEWLINE,
    QUEUE,
    TAG,
    WordHashTable,
    find_slot,
    is_space,
    prefetch_queued,
    queue_word,
)
from lwrnnlm_plugin.text.octets import load_padded_octet, parse_leading_digits

SUCCESS, BAD_NUMBER, BAD_FIELDS, UNLISTED_WORD, POSITIVE_LOGP = range(5)

_MINUS, _PLUS, _POINT, _ZERO, _E, _I, _N, _F, _A, _Z = b"-+.0einfaz"
_LOWERCASE_BIT = 32
_POWERS_OF_TEN = 10.0 ** np.arange(9)
_LN10 = math.log(10)


@leaf
def _skip_blanks(text: np.ndarray, position: int) -> int:
    while text[position] != NEWLINE and is_space(text[position]):
        position += 1
    return position


@leaf
def _read_digits(
    text: np.ndarray, position: int, value: float
) -> tuple[float, float, int]:
    """Appends digits to ``value``; returns it, 10 ** digits and the end position."""
    scale = 1.0
    while True:
        number, digit_count = parse_leading_digits(load_padded_octet(text, position))
        value = value * _POWERS_OF_TEN[digit_count] + number
        scale *= _POWERS_OF_TEN[digit_count]
        position += digit_count
        if not _ZERO <= text[position] <= _ZERO + 9:
            return value, scale, position


@leaf
def _read_sign(text: np.ndarray, position: int) -> tuple[float, int]:
    if text[position] == _MINUS:
        return -1.0, position + 1
    return 1.0, position + (text[position] == _PLUS)


@leaf
def _read_log10(text: np.ndarray, position: int) -> tuple[float, int]:
    """Returns a log10 field as a natural log, or NaN, and the next field's position."""
    sign, position = _read_sign(text, position)
    value, integer_scale, position = _read_digits(text, position, 0.0)
    fraction_scale = 1.0
    if text[position] == _POINT:
        value, fraction_scale, position = _read_digits(text, position + 1, value)
    if integer_scale * fraction_scale == 1:
        if not (
            text[position] | _LOWERCASE_BIT == _I
            and text[position + 1] | _LOWERCASE_BIT == _N
            and text[position + 2] | _LOWERCASE_BIT == _F
        ):
            return np.nan, position
        value = 99.0
        while _A <= text[position] | _LOWERCASE_BIT <= _Z:
            position += 1
    elif text[position] | _LOWERCASE_BIT == _E:
        exponent_sign, position = _read_sign(text, position + 1)
        exponent, exponent_scale, position = _read_digits(text, position, 0.0)
        value *= 10.0 ** (exponent_sign * exponent) if exponent_scale > 1 else np.nan
    value /= fraction_scale
    if not is_space(text[position]) or np.isnan(value):
        return np.nan, position
    return sign * min(value, 99.0) * _LN10, _skip_blanks(text, position)


@leaf
def _read_line(
    text: np.ndarray, position: int, table: WordHashTable, entries: np.ndarray
) -> tuple[int, float, float, int]:
    """Queues a line's words; returns a status, logp, back-off and end position."""
    score, position = _read_log10(text, position)
    if np.isnan(score):
        return BAD_NUMBER, 0.0, 0.0, position
    for column in range(len(entries)):
        if text[position] == NEWLINE:
            return BAD_FIELDS, 0.0, 0.0, position
        word_end = queue_word(table, text, position, entries[column])
        position = _skip_blanks(text, word_end)
    weight = 0.0
    if text[position] != NEWLINE:
        weight, position = _read_log10(text, position)
        if np.isnan(weight) or text[position] != NEWLINE:
            return BAD_FIELDS, 0.0, 0.0, position
    status = POSITIVE_LOGP if score > 1e-3 else SUCCESS
    return status, min(score, 0.0), weight, position


@native
def parse_lines(
    text: np.ndarray,
    table: WordHashTable,
    id_map: np.ndarray,
    queue: np.ndarray,
    words: np.ndarray,
    logp: np.ndarray,
    backoff: np.ndarray,
) -> tuple[int, int, int, int]:
    """Parses as many lines of one order as ``words`` has rows.

    N-grams that no sentence can use are skipped: those with ``<s>`` or ``</s>`` inside,
    and those with a word that ``id_map`` maps to -1.

    Returns:
        The number of rows filled in ``words``, ``logp`` and ``backoff``; the number of
        entries read; a status; and the index of the line that it refers to.
    """
    line_count, order = words.shape
    position = row_count = entry_count = line = 0
    status = SUCCESS
    while line < line_count and not status:
        first, count = row_count, 0
        while line < line_count and (count + 1) * order <= QUEUE:
            position = _skip_blanks(text, position)
            if text[position] != NEWLINE:
                row = queue[count * order : (count + 1) * order]
                status, score, weight, position = _read_line(text, position, table, row)
                if status:
                    break
                logp[first + count], backoff[first + count] = score, weight
                row[0, TAG] = line
                count += 1
            position, line = position + 1, line + 1
        prefetch_queued(table, queue[: count * order], id_map)
        for i in range(count):
            is_usable = True
            for column in range(order):
                word = table.slots[find_slot(table, text, queue[i * order + column])]
                if word < 0:
                    return row_count, entry_count, UNLISTED_WORD, queue[i * order, TAG]
                word = words[row_count, column] = id_map[word]
                is_usable &= word >= 0 and not (word == BOS and column > 0)
                is_usable &= not (word == EOS and column < order - 1)
            logp[row_count], backoff[row_count] = logp[first + i], backoff[first + i]
            row_count += is_usable
        entry_count += count
    return row_count, entry_count, status, line
