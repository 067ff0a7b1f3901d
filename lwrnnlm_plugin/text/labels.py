"""The text of a lattice's output labels: words, word fragments or tokens."""

from __future__ import annotations

from functools import cached_property, lru_cache
from itertools import compress
from typing import Any

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.core.symbols import (
    CLOSES,
    CONTINUES,
    FINAL,
    OPENS,
    SPECIAL_WORDS,
    WHOLE,
)
from lwrnnlm_plugin.text.symbol_table import (
    BLANK_TOKENS,
    SENTENCE_TOKENS,
    WORD_START_MARK,
    SymbolTable,
    is_continuation_byte,
    list_symbols,
)
from lwrnnlm_plugin.text.vocabulary import Vocabulary
from lwrnnlm_plugin.text.word_fragments import UNKNOWN_WORDS, is_fragment, join_spelled

# The labels that make up one word.
LabelSequence = tuple[int, ...]
SENTENCE_END: LabelSequence = (FINAL,)

_NO_TEXT = frozenset(["", *BLANK_TOKENS, *SENTENCE_TOKENS])
_TOKEN_BLANKS = frozenset(BLANK_TOKENS) - {"<eps>"}


def _get_token_role(text: str, kind: str) -> int:
    if kind == "piece":
        return OPENS if text.startswith(" ") else CONTINUES
    return CLOSES if text == " " else CONTINUES


class Labels:
    """A symbol table, and how its labels join into words.

    Pieces, and characters with a word boundary, join as :class:`SymbolTable` decodes
    them. In any other table each label is a word, except for the fragments of
    spelled-out words.

    Args:
        table: As :func:`list_symbols` takes it.

    Attributes:
        table: The symbols as a :class:`SymbolTable`.
        symbols: The symbol of each label.
        kind: ``"word"``, ``"char"`` or ``"piece"``.
        roles: Each label's position in a word.
        text: Returns the word that a tuple of labels encodes, which may be empty.
    """

    def __init__(self, table: Any) -> None:
        self.table = SymbolTable(list_symbols(table))
        self.symbols = symbols = list(self.table.symbols)
        self.text = lru_cache(maxsize=1 << 16)(self._decode_labels)
        roles = [CONTINUES if is_fragment(symbol) else WHOLE for symbol in symbols]
        self.kind = "word"
        if CONTINUES in roles:
            for unknown_word in self.table.ids.keys() & UNKNOWN_WORDS:
                roles[self.table.ids[unknown_word]] = OPENS
        elif self.table.boundary:
            self.kind = self.table.kind
            roles = [_get_token_role(text, self.kind) for text in self.table.texts]
        elif self.table.kind == "char" and self.table.has_bytes:
            roles = [
                CONTINUES if is_continuation_byte(text) else OPENS
                for text in self.table.texts
            ]
        self.roles = np.array(roles, np.int8)
        # A table of words starts with <eps>, and may list words such as <UNK>.
        self._are_tokens = self.kind != "word" or (
            symbols[self.table.blank_id] in _TOKEN_BLANKS and self.table.kind == "char"
        )

    @cached_property
    def ordinary(self) -> frozenset[str]:
        """The symbols that stand for text, without fragments and graph symbols."""
        if self._are_tokens:
            return frozenset(compress(self.symbols, self.table.texts))
        return frozenset(
            symbol
            for symbol in self.symbols
            if symbol not in _NO_TEXT and not (symbol[0] in "<#!" and len(symbol) > 1)
        )

    @cached_property
    def are_characters(self) -> bool:
        """Whether the symbols are a table of characters, or one-character words."""
        if self._are_tokens:
            return self.table.kind == "char"
        return all(len(symbol) == 1 for symbol in self.ordinary)

    def check(self, labels: np.ndarray) -> None:
        """Refuses labels that this table lacks."""
        if (max_label := labels.max(initial=0)) >= len(self.symbols):
            raise LwrnnlmError(
                f"The lattice has label {max_label}, but the table of {self.kind}s "
                f"ends at {len(self.symbols) - 1}. The units differ: pass words.txt "
                "for a lattice from HLG or LG, and tokens.txt for a token lattice."
            )

    def _decode_labels(self, spelling: LabelSequence) -> str:
        labels = [label for label in spelling if label != FINAL]
        if self._are_tokens:
            return self.table.decode(labels)
        symbols = (self.symbols[label] for label in labels)
        return " ".join(
            join_spelled(symbol for symbol in symbols if symbol not in _NO_TEXT)
        )

    def are_tokens_of(self, vocab: Vocabulary) -> bool:
        """Returns whether ``vocab`` consists of these tokens, whatever its unit."""
        words = vocab.words[len(SPECIAL_WORDS) :]
        if self.kind == "word" or len(words) > 2 * len(self.symbols):
            return False
        has_boundary = self.kind == "piece" or self.table.boundary in vocab
        shared_count = len(self.ordinary.intersection(words))
        return has_boundary and shared_count >= 0.9 * len(words)

    def check_model(self, vocab: Vocabulary) -> None:
        """Refuses an LM whose units cannot be derived from these labels."""
        words = set(vocab.words[len(SPECIAL_WORDS) :])
        symbols: frozenset[str] | set[str] = self.ordinary
        unit, entry_name = vocab.units.kind, "entries"
        if self.are_tokens_of(vocab):
            return
        if unit == "word" and any(word.startswith(WORD_START_MARK) for word in words):
            raise LwrnnlmError(
                f"Unit mismatch: the lattice holds {self.kind}s, and the LM holds "
                "other pieces but not their sentencepiece model. Save the LM as a "
                "model directory, or load it with units=Units.from_bpe_model(...)."
            )
        if unit == self.kind == "word":
            long_word_count = sum(len(word) > 1 for word in words)
            if self.are_characters and 2 * long_word_count > len(words):
                raise LwrnnlmError(
                    "Unit mismatch: the lattice holds characters with no word "
                    "boundary, and the LM predicts words. Train a character LM, or "
                    "decode with a graph that outputs words."
                )
        else:
            symbols, words = set("".join(symbols)), set("".join(words))
            entry_name = "letters"
        overlap = len(words & symbols) / max(1, min(len(words), len(symbols)))
        if overlap < 0.3:
            raise LwrnnlmError(
                f"Unit mismatch: the lattice's table of {self.kind}s and the LM's "
                f"{unit}s share {overlap:.0%} of their {entry_name}. Pass the table "
                "of the lattice's aux_labels, and an LM of the same case and script."
            )


def as_labels(table: Any) -> Labels:
    """Returns :class:`Labels` as they are, or creates them from a symbol table."""
    return table if isinstance(table, Labels) else Labels(table)
