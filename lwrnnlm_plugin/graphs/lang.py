"""Reading a lang dir in icefall's layout."""

from __future__ import annotations

import math
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lwrnnlm_plugin.core.arrays import Ragged
from lwrnnlm_plugin.core.checkpoints import compute_cache_key
from lwrnnlm_plugin.core.errors import create_file_error
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.fst.k2_files import read_graph
from lwrnnlm_plugin.graphs.lexicon_files import read_lexicon_rows
from lwrnnlm_plugin.text.symbol_table import SymbolTable, list_symbols
from lwrnnlm_plugin.text.word_fragments import UNKNOWN_WORDS, is_fragment

BACKOFF = "#0"
# The symbols of words.txt that are not words.
RESERVED_SYMBOLS = ("<eps>", BACKOFF, "<s>", "</s>")
# The entries whose probability is below 1, in the format of Kaldi's lexiconp.txt.
PROBABILITIES_NAME = "lexicon_probabilities.txt"


class Silence(NamedTuple):
    """The optional silence token, and the scores of taking and skipping it."""

    token: int
    take_score: float
    skip_score: float


def index_symbols(symbols: list[str]) -> dict[str, int]:
    """Maps each non-empty symbol to its index."""
    return {symbol: label for label, symbol in enumerate(symbols) if symbol}


def read_tokens(path: PathLike, encoding: str = "utf-8") -> list[str]:
    """Returns the acoustic model's tokens in the order of its outputs."""
    return list(SymbolTable.from_file(path, encoding).symbols)


class Lang:
    """A lang dir. Each file is read when it is first needed.

    ``tokens.txt`` and the input labels of HLG have the acoustic model's ids, with the
    blank at ``symbol_table.blank_id``. In L and LG label 0 is epsilon, so their
    *token labels* are those ids mapped through ``symbol_table.blank_first_ids``.
    """

    def __init__(self, directory: PathLike, encoding: str = "utf-8") -> None:
        self.directory, self._encoding = Path(directory), encoding

    @cached_property
    def symbol_table(self) -> SymbolTable:
        """The acoustic model's tokens."""
        return SymbolTable.from_file(self.directory / "tokens.txt", self._encoding)

    @cached_property
    def tokens(self) -> list[str]:
        """The acoustic model's tokens by id."""
        return list(self.symbol_table.symbols)

    @property
    def boundary_label(self) -> int:
        """The token label of the boundary in a table of characters, or 0."""
        table = self.symbol_table
        if table.kind != "char" or not table.boundary:
            return 0
        return table.blank_first_ids[table.ids[table.boundary]]

    @cached_property
    def words(self) -> list[str]:
        """The symbols of ``words.txt`` by id."""
        path = self.directory / "words.txt"
        words = list_symbols(path, self._encoding)
        if words[0] not in ("<eps>", ""):
            raise create_file_error(
                path,
                None,
                f"id 0 is {words[0]!r}, but a table of words starts with <eps>. If "
                "these are tokens, the units do not match: use a words.txt.",
            )
        return words

    @cached_property
    def word_ids(self) -> dict[str, int]:
        """The id of each symbol of ``words.txt``."""
        return index_symbols(self.words)

    @property
    def unknown(self) -> int:
        """The id of ``<unk>`` or ``<UNK>``, or 0 if there is none."""
        return next(filter(None, map(self.word_ids.get, UNKNOWN_WORDS)), 0)

    @property
    def checksum(self) -> str:
        """A hash of ``words.txt``, which a graph stores to detect a changed table."""
        return compute_cache_key(self.words)

    @cached_property
    def _entries(self) -> list[tuple[tuple[int, ...], int]]:
        path, table = self.directory / "lexicon.txt", self.symbol_table
        token_ids = index_symbols([table.symbols[i] for i in table.blank_first_ids])
        del token_ids[table.symbols[table.blank_id]]
        entries, get_token_id = set(), token_ids.__getitem__
        for line_number, word, tokens in read_lexicon_rows(path, self._encoding):
            try:
                if word not in RESERVED_SYMBOLS:
                    entries.add((tuple(map(get_token_id, tokens)), self.word_ids[word]))
            except KeyError as error:
                name = "tokens.txt" if error.args[0] in tokens else "words.txt"
                raise create_file_error(
                    path,
                    line_number,
                    f"{error} is not in {name}, or is the blank or a disambiguation "
                    "symbol there. Build the lang dir again with `lwrnnlm lang`.",
                ) from None
        if not entries:
            raise create_file_error(
                path, None, "there are no words here. Check the path."
            )
        return sorted(entries)

    @cached_property
    def pronunciations(self) -> list[tuple[tuple[int, ...], int]]:
        """Token labels and a word's id, sorted. Fragments are left out."""
        return [
            entry for entry in self._entries if not is_fragment(self.words[entry[1]])
        ]

    @cached_property
    def token_labels(self) -> Ragged:
        """The token labels of :attr:`pronunciations`, one row for each."""
        return Ragged.from_rows([tokens for tokens, _ in self.pronunciations])

    @cached_property
    def pronunciation_scores(self) -> np.ndarray:
        """The log probability of each of :attr:`pronunciations`."""
        path = self.directory / PROBABILITIES_NAME
        if not path.exists():
            return np.zeros(len(self.pronunciations), np.float32)
        scores = {}
        for line_number, word, (field, *tokens) in read_lexicon_rows(
            path, self._encoding
        ):
            try:
                scores[(word, *tokens)] = math.log(float(field))
            except ValueError:
                raise create_file_error(
                    path,
                    line_number,
                    f"{field!r} is not a probability. Build the lang dir again with "
                    "`lwrnnlm lang`.",
                ) from None
        names = [self.tokens[i] for i in self.symbol_table.blank_first_ids]
        keys = (
            (self.words[word], *(names[label] for label in labels))
            for labels, word in self.pronunciations
        )
        return np.array([scores.get(key, 0.0) for key in keys], np.float32)

    @cached_property
    def fragments(self) -> dict[int, int]:
        """Maps token labels to their output labels within OOV words."""
        return {
            tokens[0]: label
            for tokens, label in self._entries
            if self.unknown and len(tokens) == 1 and is_fragment(self.words[label])
        }

    @cached_property
    def silence(self) -> Silence | None:
        """The optional silence of a phone lexicon, which only ``L.pt`` records."""
        paths = [self.directory / name for name in ("L.pt", "L_disambig.pt")]
        if (path := next(filter(Path.exists, paths), None)) is None:
            return None
        graph = read_graph(path)[0]
        source, target, label, _ = graph.arcs.T
        start_arcs = np.flatnonzero(source == 0)
        if not (label[start_arcs] == 0).any():
            return None
        # One epsilon arc skips the silence. The other leads to its only arc.
        for skip, take in (
            (start_arcs, start_arcs[::-1]) if len(start_arcs) == 2 else ()
        ):
            next_arcs = np.flatnonzero(source == target[take])
            if len(next_arcs) == 1 and target[next_arcs[0]] == target[skip]:
                scores = graph.scores[[take, skip]].tolist()
                return Silence(int(label[next_arcs[0]]), *scores)
        raise create_file_error(
            path,
            None,
            "this lexicon starts with epsilon arcs that are not icefall's optional "
            "silence. Build it again with `lwrnnlm lang --lexicon`.",
        )
