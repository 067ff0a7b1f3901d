"""Written English as speech corpora transcribe it: no punctuation and no digits."""

from __future__ import annotations

import re
import unicodedata
from functools import lru_cache
from itertools import filterfalse

from lwrnnlm_plugin.core.errors import import_optional

_TITLES = {"MR": "MISTER", "MRS": "MISSUS", "DR": "DOCTOR", "ST": "SAINT"}
_SYMBOL_WORDS = str.maketrans({"%": " PERCENT ", "&": " AND ", "’": "'"})
_CURRENCIES = {"$": "DOLLAR", "£": "POUND", "€": "EURO"}
_NUMBER = re.compile(
    r"([$£€])?([0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.([0-9]+))?(ST\b|ND\b|RD\b|TH\b|'?S\b)?"
)
_YEAR = re.compile(r"1[1-9]\d\d|20[1-9]\d")
_WORD = re.compile(r"[^\W_]+(?:'[^\W_]+)*")
_MAX_DIGITS = 15


def _verbalize_digits(digits: str, form: str = "cardinal") -> str:
    if len(digits) > _MAX_DIGITS or (digits[0] == "0" and len(digits) > 1):
        return " ".join(map(_verbalize_digits, digits))
    num2words = import_optional("num2words", "Spelling out numbers")
    return num2words.num2words(int(digits), to=form).upper()


def _verbalize_number(number: re.Match[str]) -> str:
    currency, integer, decimals, suffix = number.groups("")
    is_year = _YEAR.fullmatch(integer) and not (currency or decimals)
    is_plural = suffix.endswith("S")
    form = "ordinal" if suffix and not is_plural else "year" if is_year else "cardinal"
    words = _verbalize_digits(integer.replace(",", ""), form)
    unit = f" {_CURRENCIES[currency]}{'S' * (integer != '1')}" if currency else ""
    if currency and len(decimals) == 2:
        cents = _verbalize_digits(decimals.lstrip("0")) if int(decimals) else ""
        return f" {words}{unit} {cents} "
    if decimals:
        words += f" POINT {' '.join(map(_verbalize_digits, decimals))}"
    if is_plural:
        words = re.sub("(?<=X)$", "E", re.sub("Y$", "IE", words)) + "S"
    return f" {words}{unit} "


@lru_cache(maxsize=1 << 16)
def normalize_english(text: str, upper: bool = True) -> tuple[str, ...]:
    """Returns the words of a text, as LibriSpeech would write them.

    ``"Mr. O'Neil's café, 1890"`` gives ``MISTER O'NEIL'S CAFE EIGHTEEN NINETY``. No
    rule spans a space.

    Args:
        text: Cased and punctuated text.
        upper: Whether the words are in upper case, or else in lower case.
    """
    decomposed = unicodedata.normalize("NFKD", text.translate(_SYMBOL_WORDS)).upper()
    unaccented = "".join(filterfalse(unicodedata.combining, decomposed))
    tokens = _WORD.findall(_NUMBER.sub(_verbalize_number, unaccented))
    words = (_TITLES.get(token, token) for token in tokens)
    return tuple(word if upper else word.lower() for word in words)
