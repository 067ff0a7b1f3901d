"""Incremental decoding of a decoder's tokens into words."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lwrnnlm_plugin.text.symbol_table import SymbolTable, list_symbols, merge_bytes


class Prefix(NamedTuple):
    """The beginning of a transcript, or all of it.

    Attributes:
        words: The finished words.
        partial: The characters of the incomplete last word.
        ended: Whether the sentence has ended.
        is_segmented: If false, each of these words may be several, without spaces.
    """

    words: tuple[str, ...] = ()
    partial: str = ""
    ended: bool = False
    is_segmented: bool = True

    @property
    def length(self) -> int:
        """The number of words or, in unsegmented text, of characters."""
        if self.is_segmented:
            return len(self.words) + bool(self.partial)
        return sum(map(len, self.words)) + len(self.partial)


class SpellerState(NamedTuple):
    """Normalized words up to the last space, and the decoder's own text after it."""

    words: tuple[str, ...] = ()
    tail: str = ""


class Speller:
    """Reads a decoder's output one token at a time.

    Args:
        texts: The text of each token, with a space at a word boundary.
        normalise: Converts text without spaces into any number of words.
        is_segmented: Whether the texts have a space between all words.
    """

    def __init__(
        self,
        texts: Sequence[str],
        normalise: Callable[[str], Sequence[str]] = str.split,
        is_segmented: bool = True,
    ) -> None:
        self.texts, self._normalize = texts, normalise
        self.is_segmented = is_segmented

    @classmethod
    def of_tokens(cls, tokens: Any) -> Speller:
        """Reads the tokens of a :class:`SymbolTable`, or of a list by id.

        Args:
            tokens: A table, or the path of ``tokens.txt``. See :func:`list_symbols`.
        """
        table = SymbolTable(list_symbols(tokens))
        return cls(table.texts, is_segmented=table.is_segmented)

    def letters(self) -> set[str]:
        """Returns the characters and raw bytes that words can be made of."""
        characters = set("".join(self.texts))
        return set(
            "".join(
                word for character in characters for word in self._normalize(character)
            )
        )

    def extend(self, draft: SpellerState, token: int) -> SpellerState:
        """Returns a draft with one more token."""
        *finished, tail = (draft.tail + self.texts[token]).split(" ")
        words = draft.words
        for text in finished:
            words = (*words, *self._normalize(merge_bytes(text)))
        return SpellerState(words, tail)

    def prefix(self, draft: SpellerState, ended: bool = False) -> Prefix:
        """Returns a draft's words. Unless ``ended``, its tail's words may change."""
        tail_words = self._normalize(merge_bytes(draft.tail, complete=ended))
        if ended or not tail_words:
            return Prefix((*draft.words, *tail_words), "", ended, self.is_segmented)
        return Prefix(
            (*draft.words, *tail_words[:-1]), tail_words[-1], False, self.is_segmented
        )
