"""Dictionary-based word segmentation of text that has no spaces."""

import re
from collections.abc import Callable
from typing import Protocol

# CJK radicals and punctuation, kana, bopomofo, ideographs, and width variants.
CJK_RANGES = (
    "\u2e80-\u2fdf\u3001-\u312f\u3190-\u9fff\uf900-\ufaff\uff01-\uff9f"
    "\U00020000-\U0003ffff"
)
CJK_CHARACTER = re.compile(f"[{CJK_RANGES}]")
_MAX_WORD_LENGTH = 20


class WordSet(Protocol):
    """A set, a dict or a :class:`Vocabulary`."""

    def __contains__(self, word: str, /) -> bool: ...


def segment_words(
    text: str, words: WordSet, is_prefix: Callable[[str], bool] | None = None
) -> list[str]:
    """Splits text into known words and, only where necessary, single characters.

    Args:
        text: Text without spaces.
        words: The known words.
        is_prefix: For incomplete text, tests whether some word starts with a string.
            The last segment may then be such a string.
    """
    # For each prefix: its unknown characters, its segments, and the last one's start.
    best = [(0, 0, 0)]
    for end in range(1, len(text) + 1):
        is_known = is_prefix if is_prefix and end == len(text) else words.__contains__
        best.append(
            min(
                (best[start][0] + (not known), best[start][1] + 1, start)
                for start in range(max(0, end - _MAX_WORD_LENGTH), end)
                if (known := is_known(text[start:end])) or start == end - 1
            )
        )
    segments, end = [], len(text)
    while end:
        segments.append(text[best[end][2] : end])
        end = best[end][2]
    return segments[::-1]
