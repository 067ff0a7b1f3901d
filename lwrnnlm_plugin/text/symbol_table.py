"""An acoustic model's tokens: special tokens, word boundaries, bytes and the blank."""

from __future__ import annotations

import math
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property, partial
from itertools import count, filterfalse
from typing import Any

from lwrnnlm_plugin.core.errors import LwrnnlmError, create_file_error
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.text.symbol_table_files import SPACE_TOKEN, read_symbol_file

WORD_START_MARK = "▁"
WORD_BOUNDARY = "|"
# By priority: NeMo's tables can have <pad> as well as <blk>.
BLANK_TOKENS = ("<blk>", "<blank>", "<eps>", "<pad>", "[PAD]")
UNKNOWN_TOKENS = ("<unk>", "<UNK>", "[UNK]")
SENTENCE_TOKENS = ("<sos/eos>", "<s>", "<sos>", "</s>", "<eos>")

_CONTINUATION_MARK = "##"
_DISAMBIGUATION_SYMBOL = re.compile(r"#\d+")
_SPECIAL_TOKEN = re.compile(r"<.+>|\[.+\]|#\d+|")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A byte of a multibyte character, as Python's surrogateescape handler stores it.
_RAW_BYTE = re.compile("[\udc80-\udcff]")
# Thai, Lao, kana and Han: scripts that are written without spaces.
_UNSPACED_CHARACTER = re.compile(
    "[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
)
_MIN_CHARACTER_FRACTION = 0.8
# UTF-8 has 64 continuation bytes, and byte-level BPE has a character for each.
_MIN_BYTE_CHARACTERS = 64


def _to_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def merge_bytes(text: str, complete: bool = True) -> str:
    """Decodes the raw bytes in a concatenation of :attr:`SymbolTable.texts`.

    Args:
        text: The concatenation.
        complete: If false, more bytes may follow, so a truncated last character is
            omitted. All other invalid UTF-8 becomes U+FFFD.
    """
    if not _RAW_BYTE.search(text):
        return text
    merged = _to_bytes(text).decode(errors="replace")
    return merged if complete else merged.removesuffix("\ufffd")


def split_bytes(text: str) -> str:
    """Replaces each non-ASCII character by its raw bytes."""
    return _to_bytes(text).decode("ascii", "surrogateescape")


def escape_bytes(text: str) -> str:
    """Writes each raw byte as ``<0xNN>``, so that ``text`` is valid in a file."""
    return _RAW_BYTE.sub(lambda match: f"<0x{_to_bytes(match[0])[0]:02X}>", text)


def unescape_bytes(text: str) -> str:
    """Replaces each ``<0xNN>`` by its raw byte."""
    return _BYTE_TOKEN.sub(lambda match: _to_text(bytes.fromhex(match[1])), text)


def is_continuation_byte(text: str) -> bool:
    """Returns whether a token's text starts in the middle of a character."""
    return "\udc80" <= text[:1] <= "\udcbf"


def is_special_token(symbol: str) -> bool:
    """Returns whether a token has no text, like ``<blk>``, ``[UNK]`` and ``#0``."""
    return bool(_SPECIAL_TOKEN.fullmatch(symbol)) and not (
        symbol == SPACE_TOKEN or _BYTE_TOKEN.fullmatch(symbol)
    )


def _get_token_text(symbol: str, boundary: str) -> str:
    if boundary == WORD_START_MARK:
        symbol = symbol.replace(boundary, " ")
    elif boundary and symbol == boundary:
        return " "
    return unescape_bytes(symbol)


def join_tokens(tokens: Iterable[str], boundary: str) -> str:
    """Returns the text of a language model's tokens, in which ``<unk>`` is kept.

    Args:
        tokens: Characters, pieces and byte tokens.
        boundary: ``"▁"`` for pieces, the token that ends a word, or ``""``.
    """
    text = "".join(_get_token_text(token, boundary) for token in tokens)
    return " ".join(merge_bytes(text).split())


@cache
def _get_byte_alphabet() -> dict[str, int]:
    """Returns the byte that each character encodes in icefall's byte-level BPE.

    Printable ASCII encodes itself. The other bytes take, in order, the code points
    from U+0100 that NFKC normalization does not change.
    """
    printable = range(0x20, 0x7F)
    other_bytes = [byte for byte in range(256) if byte not in printable]
    is_stable = partial(unicodedata.is_normalized, "NFKC")
    characters = filter(is_stable, map(chr, count(256)))
    alphabet = dict(zip(characters, other_bytes, strict=False))
    return alphabet | {chr(byte): byte for byte in printable} | {WORD_START_MARK: 0x20}


def list_symbols(table: Any, encoding: str = "utf-8") -> list[str]:
    """Returns the symbol of each id, with ``""`` for an unused id.

    Args:
        table: A :class:`SymbolTable`, a ``k2.SymbolTable``, a sentencepiece processor
            or icefall's ``CharTokenizer``, a list by id, a dict in either direction,
            or the path of a file that :meth:`SymbolTable.from_file` reads.
        encoding: The encoding of that file.
    """
    if isinstance(table, SymbolTable):
        return list(table.symbols)
    if isinstance(table, str | os.PathLike):
        symbols, has_ids = read_symbol_file(table, encoding)
        if not has_ids and set(BLANK_TOKENS).isdisjoint(symbols):
            raise create_file_error(
                table,
                None,
                "this token list has no blank, so its ids are ambiguous. Add <blk> at "
                "the blank's index: NeMo's is last, and most others' is first.",
            )
        return symbols
    if hasattr(table, "id_to_piece"):
        return [table.id_to_piece(i) for i in range(table.get_piece_size())]
    if hasattr(table, "symbols"):
        table = {symbol: table[symbol] for symbol in table.symbols}
    if isinstance(table, Mapping):
        pairs = (
            pair[::-1] if isinstance(pair[0], str) else pair for pair in table.items()
        )
        by_id = dict(pairs)
        return [by_id.get(i, "") for i in range(max(by_id, default=0) + 1)]
    if isinstance(table, Sequence) and all(isinstance(symbol, str) for symbol in table):
        return list(table)
    raise LwrnnlmError(
        f"A {type(table).__name__} is not a symbol table. Pass lexicon.word_table, "
        "a sentencepiece processor, or the path of words.txt or tokens.txt."
    )


class SymbolTable:
    """The tokens of an acoustic model, in the order of its outputs.

    Args:
        symbols: The token of each id, with ``""`` for an unused id.

    Attributes:
        symbols: The same as a tuple, in which a literal space is ``<space>``.
        ids: The id of each token.
        blank_id: The id of the blank. It is 0 if no token has a blank's name.
    """

    def __init__(self, symbols: Iterable[str]) -> None:
        self.symbols = tuple(
            SPACE_TOKEN if symbol == " " else symbol for symbol in symbols
        )
        self.ids = {symbol: i for i, symbol in enumerate(self.symbols) if symbol}
        self.blank_id = next(iter(self._find_ids(BLANK_TOKENS)), 0)

    @classmethod
    def from_file(cls, path: PathLike, encoding: str = "utf-8") -> SymbolTable:
        """Reads ``symbol id`` lines, one token per line, or a ``vocab.json``.

        The disambiguation symbols ``#0``, ``#1``... at the end are not tokens.

        Args:
            path: A plain or compressed file.
            encoding: The file's encoding.
        """
        symbols = list_symbols(path, encoding)
        while symbols and _DISAMBIGUATION_SYMBOL.fullmatch(symbols[-1] or "#0"):
            symbols.pop()
        table = cls(symbols)
        if len(table.ids) < 2 or not symbols[table.blank_id]:
            raise create_file_error(
                path,
                None,
                "expected a blank and at least one other token. Name the blank <blk>, "
                "or give it id 0.",
            )
        return table

    def __len__(self) -> int:
        return len(self.symbols)

    def _find_ids(self, names: Iterable[str]) -> list[int]:
        return [self.ids[name] for name in names if name in self.ids]

    @property
    def unknown_id(self) -> int | None:
        """The id of ``<unk>``, ``<UNK>`` or ``[UNK]``, if there is one."""
        return next(iter(self._find_ids(UNKNOWN_TOKENS)), None)

    @property
    def sentence_ids(self) -> list[int]:
        """The ids that start or end a sentence, the start first; else the blank's."""
        return self._find_ids(SENTENCE_TOKENS) or [self.blank_id]

    @property
    def blank_first_ids(self) -> list[int]:
        """All ids, with 0 and ``blank_id`` swapped. The permutation is self-inverse.

        It maps token ids to the labels of L and LG, in which 0 is epsilon, and back.
        """
        ids = list(range(len(self)))
        ids[0], ids[self.blank_id] = self.blank_id, 0
        return ids

    def check_blank_first(self, path: PathLike, consumer: str) -> None:
        """Refuses the table in ``path`` if ``consumer`` would misread its blank."""
        if self.blank_id:
            raise create_file_error(
                path,
                None,
                f"the blank has id {self.blank_id}, but icefall and sherpa-onnx run "
                f"{consumer} only with blank id 0. Give the tokens.txt of such a "
                "transducer.",
            )

    def get_lm_symbols(self, lm_boundary: str) -> list[str]:
        """Returns the tokens by id, as a language model of them names them.

        Args:
            lm_boundary: The word boundary of a character LM, or ``""``.
        """
        is_renamed = self.kind == "char" and lm_boundary and lm_boundary not in self.ids
        return [
            lm_boundary if is_renamed and symbol and symbol == self.boundary else symbol
            for symbol in self.symbols
        ]

    @cached_property
    def _text_symbols(self) -> list[str]:
        """The tokens that have text, without the byte tokens."""
        return list(filterfalse(_SPECIAL_TOKEN.fullmatch, self.symbols))

    def _compute_fraction(self, matches: Iterable[object]) -> float:
        return sum(map(bool, matches)) / max(1, len(self._text_symbols))

    @cached_property
    def _is_wordpiece(self) -> bool:
        marked = (
            symbol.startswith(_CONTINUATION_MARK) for symbol in self._text_symbols
        )
        return self._compute_fraction(marked) > 0.1

    @cached_property
    def _is_byte_level(self) -> bool:
        alphabet, characters = _get_byte_alphabet(), set("".join(self._text_symbols))
        encoded_count = sum(not character.isascii() for character in characters)
        return encoded_count >= _MIN_BYTE_CHARACTERS and characters <= alphabet.keys()

    @cached_property
    def _is_unspaced_script(self) -> bool:
        matches = map(_UNSPACED_CHARACTER.search, self._text_symbols)
        return self._compute_fraction(matches) > 0.5

    @cached_property
    def kind(self) -> str:
        """``"piece"``, ``"char"``, or ``"word"`` for whole words and for phones."""
        symbols = self._text_symbols
        if self._is_wordpiece or any(
            symbol.startswith(WORD_START_MARK) for symbol in symbols
        ):
            return "piece"
        single_fraction = self._compute_fraction(len(symbol) == 1 for symbol in symbols)
        has_boundary = SPACE_TOKEN in self.ids or WORD_BOUNDARY in self.ids
        # Either is evidence for characters, so more tokens may be digraphs or words.
        has_characters = single_fraction >= _MIN_CHARACTER_FRACTION or (
            (has_boundary or self._is_unspaced_script) and single_fraction > 0.5
        )
        return "char" if has_characters else "word"

    @cached_property
    def boundary(self) -> str:
        """``"▁"`` for pieces, the token between words for characters, or ``""``."""
        if self.kind != "char":
            return WORD_START_MARK * (self.kind == "piece")
        return next(filter(self.ids.__contains__, (SPACE_TOKEN, WORD_BOUNDARY)), "")

    @property
    def is_segmented(self) -> bool:
        """Whether decoded text has a space between words, unlike Japanese."""
        if self.kind == "word":
            return True
        return bool(self.boundary) and not self._is_unspaced_script

    @cached_property
    def texts(self) -> tuple[str, ...]:
        """Each token's text, with a space at a word boundary; ``""`` if it has none.

        Part of a character is stored as raw bytes, which :func:`merge_bytes` decodes.
        """
        return tuple(
            ""
            if i == self.blank_id or is_special_token(symbol)
            else self._get_text(symbol)
            for i, symbol in enumerate(self.symbols)
        )

    def _get_text(self, symbol: str) -> str:
        if self.kind == "word":
            return f" {symbol} "
        if symbol == SPACE_TOKEN:
            return " "
        if self._is_wordpiece:
            suffix = symbol.removeprefix(_CONTINUATION_MARK)
            return f" {symbol}" if suffix == symbol else suffix
        if self._is_byte_level and not _BYTE_TOKEN.fullmatch(symbol):
            return _to_text(bytes(map(_get_byte_alphabet().__getitem__, symbol)))
        return _get_token_text(symbol, self.boundary)

    @cached_property
    def has_bytes(self) -> bool:
        """Whether some tokens are parts of characters."""
        return any(map(_RAW_BYTE.search, self.texts))

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of a token sequence. Special tokens add nothing to it.

        Args:
            ids: The token ids.
        """
        texts, parts = self.texts, []
        for token_id in ids:
            if not 0 <= token_id < len(texts):
                raise LwrnnlmError(
                    f"Token id {token_id} is outside the table of {len(texts):,} "
                    "tokens. Use the acoustic model's own tokens.txt."
                )
            parts.append(texts[token_id])
        return " ".join(merge_bytes("".join(parts)).split())

    @cached_property
    def ids_by_bytes(self) -> dict[bytes, int]:
        """The id that encodes each token's UTF-8. A byte token is the last choice."""
        ids = sorted(range(len(self)), key=lambda i: not self._is_byte_token(i))
        return {_to_bytes(self.texts[i]): i for i in ids if self.texts[i]}

    @cached_property
    def _character_ids(self) -> dict[str, int]:
        return {_to_text(data): i for data, i in self.ids_by_bytes.items()}

    def _is_byte_token(self, token_id: int) -> bool:
        return bool(_BYTE_TOKEN.fullmatch(self.symbols[token_id]))

    @cached_property
    def has_unique_encoding(self) -> bool:
        """Whether no token spans several characters, so a word has one encoding."""
        return all(len(text) <= 1 for text in self.texts)

    def encode_word(self, word: str) -> list[list[int]]:
        """Returns the token sequences that can stand for a word and its boundary.

        There are none if the tokens cannot spell it. There are several for Chinese or
        Japanese, where models differ in which boundaries they output.
        """
        if self.kind == "word":
            return [[self.ids[word]]] if word in self.ids else []
        texts = [word]
        if self.boundary:
            if _UNSPACED_CHARACTER.search(word):
                # icefall's recipes make each Chinese character a word before BPE.
                characters = " ".join(_UNSPACED_CHARACTER.sub(r" \g<0> ", word).split())
                texts += [characters] * (self.kind == "piece")
            texts = [
                f" {text}" if self.kind == "piece" else f"{text} " for text in texts
            ]
            if not self.is_segmented and _UNSPACED_CHARACTER.search(word):
                texts.append(word)
        return [ids for ids in map(self._encode_text, dict.fromkeys(texts)) if ids]

    def _encode_text(self, text: str) -> list[int] | None:
        """Returns the most probable sequence, with probabilities that decrease by id.

        Unless :attr:`has_unique_encoding`, that estimates the tokenizer's choice.
        """
        if self.has_unique_encoding and self._character_ids.keys() >= set(text):
            return [self._character_ids[character] for character in text]
        data = _to_bytes(text)
        # For each prefix of data: its byte token count, its cost and its ids.
        best: dict[int, tuple[int, float, list[int]]] = {0: (0, 0.0, [])}
        for start in (i for i in range(len(data)) if i in best):
            byte_count, cost, ids = best[start]
            for end in range(start + 1, len(data) + 1):
                if (token_id := self.ids_by_bytes.get(data[start:end])) is not None:
                    candidate = (
                        byte_count + self._is_byte_token(token_id),
                        cost + math.log(len(self) + 10 * token_id),
                        [*ids, token_id],
                    )
                    best[end] = min(best.get(end, candidate), candidate)
        return best[len(data)][2] if len(data) in best else None
