"""Building a lang dir in icefall's layout."""

from __future__ import annotations

import math
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np

from lwrnnlm_plugin.core.arrays import Ragged
from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.core.files import PathLike, atomic_path
from lwrnnlm_plugin.core.outputs import check_output_files
from lwrnnlm_plugin.core.symbols import FINAL
from lwrnnlm_plugin.fst.fsa import Fsa, pack_arcs
from lwrnnlm_plugin.fst.k2_files import write_pt
from lwrnnlm_plugin.graphs.lang import (
    BACKOFF,
    PROBABILITIES_NAME,
    RESERVED_SYMBOLS,
    Lang,
    Silence,
    index_symbols,
)
from lwrnnlm_plugin.graphs.lexicon_building import (
    Lexicon,
    append_boundary,
    create_fragments,
    encode_words,
    is_orthographic,
    remove_unencodable,
    select_entries,
)
from lwrnnlm_plugin.graphs.lexicon_files import Entry
from lwrnnlm_plugin.text.symbol_table import SymbolTable, list_symbols
from lwrnnlm_plugin.text.units import Units
from lwrnnlm_plugin.text.word_fragments import UNKNOWN_WORDS

_TABLES = ("words.txt", "tokens.txt", "lexicon.txt", "lexicon_disambig.txt")


def _add_disambiguation_symbols(entries: list[Entry]) -> tuple[list[Entry], int]:
    """Appends ``#1``, ``#2``... to homophones and prefixes, and returns the highest."""
    pronunciations = sorted(tokens for _, tokens in entries)
    ambiguous = {
        tokens
        for tokens, following in pairwise(pronunciations)
        if following[: len(tokens)] == tokens
    }
    counts: Counter[tuple[str, ...]] = Counter()
    disambiguated = []
    for word, tokens in entries:
        if tokens in ambiguous:
            counts[tokens] += 1
            tokens = (*tokens, f"#{counts[tokens]}")
        disambiguated.append((word, tokens))
    return disambiguated, max(counts.values(), default=0)


def _build_lexicon_fsa(
    entries: list[Entry],
    entry_scores: np.ndarray,
    token_ids: dict[str, int],
    word_ids: dict[str, int],
    silence: Silence | None,
    has_backoff_loop: bool,
) -> Fsa:
    """Returns L: a chain of arcs for each entry, from and to one loop state."""
    splits, labels = Ragged.from_rows(
        [[token_ids[token] for token in tokens] for _, tokens in entries]
    )
    loop_state, first_new_state = (1, 3) if silence else (0, 1)
    is_inner = np.ones(len(labels), bool)
    is_inner[splits[1:] - 1] = False
    targets = np.where(is_inner, first_new_state - 1 + np.cumsum(is_inner), loop_state)
    sources = np.roll(targets, 1)
    words = np.zeros(len(labels), np.int32)
    words[splits[:-1]] = [word_ids[word] for word, _ in entries]
    scores = np.zeros(len(labels))
    scores[splits[:-1]] = entry_scores
    skip_scores = scores + np.where(is_inner, 0, silence.skip_score if silence else 0)
    parts = [
        (pack_arcs(sources, targets, labels, skip_scores), words),
        (pack_arcs(loop_state, first_new_state + is_inner.sum(), FINAL, 0), [FINAL]),
    ]
    if silence:
        is_last = ~is_inner
        take_scores = scores[is_last] + silence.take_score
        initial_scores = [silence.skip_score, silence.take_score, 0]
        parts += [
            (
                pack_arcs(sources[is_last], 2, labels[is_last], take_scores),
                words[is_last],
            ),
            (
                pack_arcs([0, 0, 2], [1, 2, 1], [0, 0, silence.token], initial_scores),
                [0] * 3,
            ),
        ]
    if has_backoff_loop:
        parts += [
            (
                pack_arcs(loop_state, loop_state, token_ids[BACKOFF], 0),
                [word_ids[BACKOFF]],
            )
        ]
    arcs, words = (np.concatenate(column) for column in zip(*parts, strict=True))
    order = np.argsort(arcs[:, 0], kind="stable")
    return Fsa(arcs[order], Ragged.from_labels(words[order]))


def build_lang(
    out: PathLike,
    words: Iterable[str] | None = None,
    tokens: Sequence[str] | SymbolTable | None = None,
    *,
    units: Units | None = None,
    lexicon: Iterable[Entry] | Mapping[Entry, float] | None = None,
    open_vocabulary: bool | None = None,
    silence_token: str | None = None,
    silence_probability: float = 0.5,
) -> Lang:
    """Writes a lang dir atomically. Other files in ``out`` are preserved.

    Args:
        out: The output directory.
        words: The vocabulary. By default, that of ``lexicon``.
        tokens: The acoustic model's tokens by id. By default, the
            sentencepiece model's pieces, or a blank and the tokens in use.
        units: Splits words into tokens. The default uses ``tokens`` and their word
            boundary. A ``lexicon`` takes only the boundary from it.
        lexicon: Words with their tokens, or a mapping from those to pronunciation
            probabilities. A word may have several entries.
        open_vocabulary: Whether graphs can output OOV words token by token. By default
            they can, unless ``lexicon`` is not orthographic, as with phones.
        silence_token: A token that may come first and after each word.
        silence_probability: Its probability at each of those positions.

    Returns:
        The lang dir that was written.
    """
    if tokens is None and units and units.kind == "piece":
        tokens = units.pieces()
    table = None if tokens is None else SymbolTable(list_symbols(tokens))
    boundary = units.boundary if units else ""
    if lexicon is None:
        entries = encode_words(words or (), table, units)
    else:
        if not isinstance(lexicon, Mapping):
            lexicon = dict.fromkeys(lexicon, 1.0)
        entries = select_entries(lexicon, words)
        entries = append_boundary(entries, boundary) if boundary else entries
    if table is None:
        used = {token for _, row in entries for token in row} | {silence_token or ""}
        blank = "<blk>" if lexicon is None else "<eps>"
        table = SymbolTable([blank, *sorted(used - {"", blank})])
    entries = remove_unencodable(entries, table)
    if all(word in UNKNOWN_WORDS for word, _ in entries):
        raise LwrnnlmError("There are no words. Pass `words` or `lexicon`.")
    has_orthography = lexicon is None or is_orthographic(entries, table, boundary)
    # The acoustic model outputs its boundary token, whether or not the lexicon has it.
    if (
        has_orthography
        and tokens is not None
        and not units
        and table.kind == "char"
        and table.is_segmented
        and table.boundary != silence_token
    ):
        entries = append_boundary(entries, table.boundary)
    entries = dict(sorted(entries.items()))
    if has_orthography if open_vocabulary is None else open_vocabulary:
        fragments = create_fragments(table, boundary)
        entries |= {
            entry: 1.0 for entry in sorted(fragments) if entry[1] != (silence_token,)
        }
    silence = None
    if silence_token is not None:
        label = table.blank_first_ids[table.ids.get(silence_token, table.blank_id)]
        if not label or not 0 < silence_probability < 1:
            raise LwrnnlmError(
                f"`silence_token` is {silence_token!r} and `silence_probability` is "
                f"{silence_probability}, but they must be one of the tokens, and above "
                "0 and below 1."
            )
        scores = math.log(silence_probability), math.log1p(-silence_probability)
        silence = Silence(label, *scores)
    with atomic_path(out) as temporary_directory:
        temporary_directory.mkdir()
        _write_files(temporary_directory, entries, table, silence)
        if units and units.piece_model:
            (temporary_directory / "bpe.model").write_bytes(units.piece_model)
        if _is_protected_table(Path(out) / "tokens.txt", table):
            shutil.copyfile(
                Path(out) / "tokens.txt", temporary_directory / "tokens.txt"
            )
    return Lang(out)


def _is_protected_table(path: Path, table: SymbolTable) -> bool:
    """Returns whether ``path`` holds ``table`` already, and must not be replaced."""
    try:
        check_output_files([path])
    except LwrnnlmError:
        with suppress(LwrnnlmError):
            return SymbolTable.from_file(path).symbols == table.symbols
    return False


def _write_rows(path: Path, rows: Iterable[Iterable[object]]) -> None:
    path.write_bytes("".join(" ".join(map(str, row)) + "\n" for row in rows).encode())


def _write_files(
    directory: Path, lexicon: Lexicon, table: SymbolTable, silence: Silence | None
) -> None:
    entries = list(lexicon)
    disambiguated, max_disambiguation = _add_disambiguation_symbols(entries)
    words = list(dict.fromkeys(word for word, _ in entries))
    unknown = ["<unk>"] if set(UNKNOWN_WORDS).isdisjoint(words) else []
    word_ids = index_symbols(
        [RESERVED_SYMBOLS[0], *unknown, *words, *RESERVED_SYMBOLS[1:]]
    )
    disambiguation_symbols = [f"#{i}" for i in range(max_disambiguation + 1)]
    if conflicts := set(disambiguation_symbols).intersection(table.symbols):
        raise LwrnnlmError(
            f"{min(conflicts)} is a disambiguation symbol, not a token. Remove it."
        )
    tables = (
        word_ids.items(),
        index_symbols([*table.symbols, *disambiguation_symbols]).items(),
        *(
            ((word, *tokens) for word, tokens in rows)
            for rows in (entries, disambiguated)
        ),
    )
    for name, rows in zip(_TABLES, tables, strict=True):
        _write_rows(directory / name, rows)
    if weighted := [
        (word, probability, *tokens)
        for (word, tokens), probability in lexicon.items()
        if probability != 1
    ]:
        _write_rows(directory / PROBABILITIES_NAME, weighted)
    labels = index_symbols(
        [*(table.symbols[i] for i in table.blank_first_ids), *disambiguation_symbols]
    )
    scores = np.log(list(lexicon.values()))
    for name, has_disambiguation in (("L.pt", False), ("L_disambig.pt", True)):
        lexicon_entries = disambiguated if has_disambiguation else entries
        graph = _build_lexicon_fsa(
            lexicon_entries, scores, labels, word_ids, silence, has_disambiguation
        )
        write_pt(directory / name, graph, ragged=False)
