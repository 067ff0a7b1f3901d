"""Pronunciation lexicons: Kaldi's lexicon.txt and lexiconp.txt, and CMUdict."""

import re
from collections.abc import Iterable, Iterator

from lwrnnlm_plugin.core.errors import create_file_error
from lwrnnlm_plugin.core.files import PathLike, read_lines

# A word and its tokens.
Entry = tuple[str, tuple[str, ...]]
_Row = tuple[int, str, list[str]]

_VARIANT = re.compile(r"(.+)\(\d+\)")
_NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def _split_lines(path: PathLike, encoding: str) -> Iterator[_Row]:
    for line_number, line in read_lines(path, encoding):
        word, *fields = line.split()
        yield line_number, word, fields


def _check_tokens(path: PathLike, rows: Iterable[_Row]) -> Iterator[_Row]:
    for line_number, word, tokens in rows:
        if not tokens:
            raise create_file_error(
                path, line_number, f"{word!r} has no tokens. Write them after the word."
            )
        yield line_number, word, tokens


def read_lexicon_rows(path: PathLike, encoding: str = "utf-8") -> Iterator[_Row]:
    """Yields the number, the word and the other fields of each line, verbatim."""
    return _check_tokens(path, _split_lines(path, encoding))


def _remove_comments(rows: Iterable[_Row]) -> list[_Row]:
    """Removes ``;;;`` and ``#`` comments. A word with ``#`` may have it as a token."""
    kept = []
    for line_number, word, fields in rows:
        if "#" in fields and "#" not in word:
            fields = fields[: fields.index("#")]
        if not word.startswith(";;;"):
            kept.append((line_number, word, fields))
    used_tokens = {"#"}.union(*(fields for _, word, fields in kept if word[0] != "#"))
    return [
        (line_number, word, fields)
        for line_number, word, fields in kept
        if word.strip("#") or (fields and used_tokens.issuperset(fields[-2:]))
    ]


def _has_probabilities(path: PathLike, rows: list[_Row]) -> bool:
    """Returns whether all lines have a probability. Raises if only some do."""
    has_numbers = [
        len(fields) > 1 and bool(_NUMBER.fullmatch(fields[0])) for _, _, fields in rows
    ]
    if all(has_numbers):
        if all(
            len(fields) > 4 and all(map(_NUMBER.fullmatch, fields[:4]))
            for _, _, fields in rows
        ):
            raise create_file_error(
                path,
                None,
                "this is a lexiconp_silprob.txt, whose silence probabilities are not "
                "supported. Use lexiconp.txt and `silence_probability`.",
            )
        return True
    # An integer can be the first token of a word such as 747.
    for (line_number, _, fields), has_number in zip(rows, has_numbers, strict=True):
        if has_number and "." in fields[0]:
            raise create_file_error(
                path,
                rows[has_numbers.index(False)][0],
                f"expected a probability and tokens after the word, as on line "
                f"{line_number}. Give a probability on every line or on none.",
            )
    return False


def read_lexicon(path: PathLike, encoding: str = "utf-8") -> dict[Entry, float]:
    """Returns each pronunciation with its probability, which is 1 unless it is stated.

    Comments are skipped, and CMUdict's ``WORD(2)`` is a pronunciation of ``WORD``.
    """
    rows = list(_check_tokens(path, _remove_comments(_split_lines(path, encoding))))
    if not rows:
        raise create_file_error(
            path, None, "this lexicon has no entries. Check the path."
        )
    has_probabilities = _has_probabilities(path, rows)
    lexicon: dict[Entry, float] = {}
    for line_number, word, tokens in rows:
        probability = float(tokens.pop(0)) if has_probabilities else 1.0
        if not 0 < probability <= 1:
            raise create_file_error(
                path,
                line_number,
                f"the probability of {word!r} is {probability:g}, but must be above 0 "
                "and at most 1.",
            )
        if (variant := _VARIANT.fullmatch(word)) and ")" not in "".join(tokens):
            word = variant[1]
        entry = word, tuple(tokens)
        lexicon[entry] = max(probability, lexicon.get(entry, 0.0))
    return lexicon
