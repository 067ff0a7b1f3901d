"""The entries of a lang dir's lexicon: each word's tokens, and the fragments."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.graphs.coverage import check_coverage
from lwrnnlm_plugin.graphs.lang import RESERVED_SYMBOLS
from lwrnnlm_plugin.graphs.lexicon_files import Entry
from lwrnnlm_plugin.text.symbol_table import SymbolTable, is_special_token
from lwrnnlm_plugin.text.units import Units
from lwrnnlm_plugin.text.word_fragments import UNKNOWN_WORDS, is_fragment, make_fragment

# Each entry's pronunciation probability.
Lexicon = dict[Entry, float]

# Below 1, as an orthographic lexicon may have entries such as !SIL and <UNK>.
_MIN_ORTHOGRAPHIC_SHARE = 0.8


def _is_word(symbol: str) -> bool:
    return symbol not in RESERVED_SYMBOLS and not is_fragment(symbol)


def encode_words(
    words: Iterable[str], table: SymbolTable | None, units: Units | None
) -> Lexicon:
    """Splits words into tokens with ``units``, or else with ``table``.

    A word that ``table`` cannot encode gets an empty pronunciation.
    """
    words = sorted(set(filter(_is_word, words)).difference(UNKNOWN_WORDS))
    if table is None or units:
        pronunciations = (units or Units("char")).split(words)
        return dict.fromkeys(zip(words, map(tuple, pronunciations), strict=True), 1.0)
    if table.kind == "piece" and not table.has_unique_encoding:
        log.warning(
            "Without a sentencepiece model, each word's pieces are estimated from the "
            "table, and may not be those that the acoustic model outputs."
        )
    return {
        (word, tuple(table.symbols[i] for i in ids)): 1.0
        for word in words
        for ids in table.encode_word(word) or [[]]
    }


def select_entries(
    lexicon: Mapping[Entry, float], words: Iterable[str] | None
) -> Lexicon:
    """Returns the entries of ``words``, unless the lexicon lacks most of them."""
    entries = {entry: value for entry, value in lexicon.items() if _is_word(entry[0])}
    if words is None:
        return entries
    selected, known = {*words, *UNKNOWN_WORDS}, {word for word, _ in lexicon}
    if required := sorted(selected.difference(UNKNOWN_WORDS, RESERVED_SYMBOLS)):
        is_covered = [word in known for word in required]
        remedy = "Use the same case and script in both."
        check_coverage(required, is_covered, "The lexicon", "the words", remedy)
    return {entry: value for entry, value in entries.items() if entry[0] in selected}


def append_boundary(lexicon: Lexicon, boundary: str) -> Lexicon:
    """Ends each pronunciation with ``boundary``, unless it has that token already."""
    return {
        (word, tokens if boundary in tokens else (*tokens, boundary)): probability
        for (word, tokens), probability in lexicon.items()
    }


def is_orthographic(lexicon: Lexicon, table: SymbolTable, boundary: str) -> bool:
    """Returns whether the tokens concatenate to their words, unlike phones."""
    matches = [
        word
        == table.decode(
            table.ids[token] for token in tokens if token != boundary
        ).replace(" ", "")
        for word, tokens in lexicon
        if not is_special_token(word)
    ]
    return sum(matches) >= _MIN_ORTHOGRAPHIC_SHARE * len(matches)


def remove_unencodable(lexicon: Lexicon, table: SymbolTable) -> Lexicon:
    """Drops the entries that need tokens outside ``table``, unless most of them do."""
    tokens = table.ids.keys() - {table.symbols[table.blank_id]}
    known = tokens - set(UNKNOWN_WORDS)
    kept = {
        (word, pronunciation): probability
        for (word, pronunciation), probability in lexicon.items()
        if pronunciation
        and (tokens if word in UNKNOWN_WORDS else known).issuperset(pronunciation)
    }
    if entries := sorted(entry for entry in lexicon if entry[0] not in UNKNOWN_WORDS):
        check_coverage(
            [word for word, _ in entries],
            [entry in kept for entry in entries],
            "The token table",
            "the words",
            f"Its tokens include {' '.join(table.symbols[-7:])!r}. Use words in their "
            "case and script, or pass their sentencepiece model or a `lexicon`.",
        )
    return kept


def create_fragments(table: SymbolTable, boundary: str) -> Lexicon:
    """Returns an entry for each token that may be part of an OOV word."""
    entries: Lexicon = {}
    for token_id in table.ids_by_bytes.values():
        token, text = table.symbols[token_id], table.texts[token_id]
        if token == boundary or (table.kind != "piece" and text == " "):
            text = ""
        elif table.kind == "word":
            text = token
        # A fragment is one field of a line, and part of one word.
        if not any(
            character.isspace() or character < " "
            for character in text.removeprefix(" ")
        ):
            entries[make_fragment(text), (token,)] = 1.0
    if boundary in table.ids:
        entries[make_fragment(""), (boundary,)] = 1.0
    return entries
