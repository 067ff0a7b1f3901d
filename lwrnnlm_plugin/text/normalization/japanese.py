"""Written Japanese in transcript form: segmented, and without punctuation."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

from lwrnnlm_plugin.core.errors import import_optional

Words = tuple[str, ...]

_MARKER = re.compile(r"<[!-;=?-~]+>|\[[!-Z^-~]+\]")
_NUMBER = re.compile(r"(?<![A-Za-z0-9])([0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(\.[0-9]+)?")
_JAPANESE_SPACE = re.compile(r"(?<=[^\0-\x7f])\s+(?=[^\0-\x7f])")
_PUNCTUATION = re.compile(r"(?:[^\w%&．]|_)+")
_FULL_WIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}
_DIGITS = ("ゼロ", *"一二三四五六七八九")
_MYRIADS = ("", "万", "億", "兆")
_MAX_RULE_WORDS = 4


def _verbalize_digits(digits: str) -> str:
    return "".join(_DIGITS[int(digit)] for digit in digits)


def _verbalize_integer(digits: str) -> str:
    """Writes 12010 as 一万二千十, and a code such as 03 as ゼロ三."""
    if digits[0] == "0" or len(digits) > 4 * len(_MYRIADS):
        return _verbalize_digits(digits)
    text = ""
    for exponent, digit in zip(range(len(digits) - 1, -1, -1), digits, strict=True):
        unit = ("", "十", "百", "千")[exponent % 4]
        if digit != "0":
            text += unit if digit == "1" and unit else _DIGITS[int(digit)] + unit
        if not unit and int(digits) // 10**exponent % 10_000:
            text += _MYRIADS[exponent // 4]
    return text


def _verbalize_number(match: re.Match[str]) -> str:
    fraction = f"．{_verbalize_digits(match[2][1:])}" if match[2] else ""
    return _verbalize_integer(match[1].replace(",", "")) + fraction


def normalize(text: str) -> str:
    """Returns text in CSJ's spelling, with a space in place of punctuation.

    Numbers become kanji, and Latin letters full-width. Symbols other than ％ and ＆ are
    removed, as are markers such as ``<noise>`` and an earlier segmentation's spaces.
    """
    text = _MARKER.sub(",", unicodedata.normalize("NFKC", text))
    text = _JAPANESE_SPACE.sub("", _NUMBER.sub(_verbalize_number, text))
    return _PUNCTUATION.sub(" ", text).strip().translate(_FULL_WIDTH)


def _compute_offsets(words: Sequence[str]) -> list[int]:
    return [0, *accumulate(map(len, words))]


def _find_differences(actual: Words, expected: Words) -> Iterator[tuple[Words, Words]]:
    """Yields the shortest spans in which two segmentations of one text differ."""
    indices = {offset: i for i, offset in enumerate(_compute_offsets(expected))}
    shared = [
        (i, indices[offset])
        for i, offset in enumerate(_compute_offsets(actual))
        if offset in indices
    ]
    for (start, expected_start), (end, expected_end) in pairwise(shared):
        if actual[start:end] != expected[expected_start:expected_end]:
            yield actual[start:end], expected[expected_start:expected_end]


class Segmenter:
    """Segments text into UniDic's short units, adjusted to agree with some examples.

    CSJ's units are close to UniDic's but not the same. If the examples resegment a
    sequence of UniDic words in one way in most of its occurrences, so does this class.

    Args:
        examples: Sentences with spaces between their words.
    """

    def __init__(self, examples: Iterable[str] = ()) -> None:
        directory = import_optional("unidic_lite", "Segmenting Japanese").DICDIR
        self._tagger = import_optional("fugashi", "Segmenting Japanese").GenericTagger(
            f'-Owakati -d "{directory}" -r "{directory}/mecabrc"'
        )
        changes: Counter[tuple[Words, Words]] = Counter()
        tagged = []
        for expected in (tuple(sentence.split()) for sentence in examples):
            tagged.append(self._tagger.parse("".join(expected)))
            changes.update(_find_differences(tuple(tagged[-1].split()), expected))
        runs = {run for run, _ in changes}
        run_counts = Counter(
            run
            for words in map(str.split, tagged)
            for size in range(1, _MAX_RULE_WORDS + 1)
            for run in zip(*(words[i:] for i in range(size)), strict=False)
            if run in runs
        )
        self._rules = {
            run: replacement
            for (run, replacement), count in changes.items()
            if 0 < run_counts[run] < 2 * count
        }

    def _segment(self, text: str) -> list[str]:
        actual, index = tuple(self._tagger.parse(text).split()), 0
        words: list[str] = []
        while index < len(actual):
            window = actual[index : index + _MAX_RULE_WORDS]
            runs = (window[:size] for size in range(len(window), 0, -1))
            run = next(filter(self._rules.__contains__, runs), window[:1])
            words += self._rules.get(run, run)
            index += len(run)
        return words

    def __call__(self, text: str) -> str:
        """Returns :func:`normalize`'s text, with spaces between its words."""
        return " ".join(
            word for part in normalize(text).split() for word in self._segment(part)
        )

    def agreement(self, sentences: Iterable[str]) -> float:
        """Returns the fraction of words in ``sentences`` that are segmented alike."""
        match_count = total = 0
        for expected in map(str.split, sentences):
            actual = self._segment("".join(expected))
            spans = set(pairwise(_compute_offsets(actual)))
            match_count += len(spans.intersection(pairwise(_compute_offsets(expected))))
            total += len(expected)
        return match_count / max(1, total)
