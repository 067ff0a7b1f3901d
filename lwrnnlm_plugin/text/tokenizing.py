"""From files or strings to arrays of token ids, independent of any vocabulary."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError, create_file_error
from lwrnnlm_plugin.core.files import PathLike, count_lines, normalize_spaces
from lwrnnlm_plugin.core.jit import native
from lwrnnlm_plugin.core.jobs import run_threads
from lwrnnlm_plugin.core.symbols import BOS, EOS, MAX_SENTENCE_TOKENS, UNK
from lwrnnlm_plugin.text.corpus import Corpus, check_token_count
from lwrnnlm_plugin.text.interning import Interner
from lwrnnlm_plugin.text.transcripts import TextFile
from lwrnnlm_plugin.text.units import Units

if TYPE_CHECKING:
    from lwrnnlm_plugin.text.vocabulary import Vocabulary

_BATCH_LINES = 20_000


class _Batch(NamedTuple):
    """Consecutive lines of one source.

    Attributes:
        line_numbers: The number of each line.
        text: The lines' tokens, separated by white space, as UTF-8.
        word_count: The number of words that were split into characters or pieces.
    """

    line_numbers: Sequence[int]
    text: bytes
    word_count: int = 0


def _intern_batch(batch: _Batch) -> tuple[_Batch, Interner, np.ndarray, np.ndarray]:
    """Returns the batch, its own interner, its ids and the length of each line."""
    interner = Interner(capacity=min(len(batch.text) // 4, 50_000))
    ids = interner.encode(batch.text)
    return batch, interner, ids, np.diff(np.flatnonzero(ids < 0), prepend=-1)


def _join_tokens(texts: list[str], units: Units) -> bytes:
    if units.kind != "word":
        texts = [text.replace("\n", " ") for text in texts]
        texts = [" ".join(tokens) for tokens in units.split(texts)]
    block = "\n".join([*texts, ""]).encode(errors="replace")
    if count_lines(block) == len(texts):
        return block
    return _join_tokens([text.replace("\n", " ") for text in texts], Units())


def _create_batches(lines: Iterator[tuple[int, str]], units: Units) -> Iterator[_Batch]:
    while batch := list(islice(lines, _BATCH_LINES)):
        texts = [text for _, text in batch]
        words = [] if units.kind == "word" else " ".join(texts).split()
        word_count = len(words) - words.count("<s>") - words.count("</s>")
        line_numbers = [line_number for line_number, _ in batch]
        yield _Batch(line_numbers, _join_tokens(texts, units), word_count)


def _normalize_block(_line_number: int, block: bytes) -> str:
    return normalize_spaces(block.decode())


@native
def _append_tokens(
    ids: np.ndarray,
    id_map: np.ndarray,
    keep_blank: bool,
    tokens: np.ndarray,
    oov: np.ndarray,
    size: int,
) -> int:
    """Appends lines to ``tokens[:size]``. ``id_map`` has ``<s>`` for words to drop."""
    is_blank = True
    for i in range(len(ids)):
        token = id_map[ids[i]]
        if token == BOS or (is_blank and token == EOS and not keep_blank):
            continue
        if token < 0:
            token, oov[size] = UNK, True
        tokens[size], is_blank = token, token == EOS
        size += 1
    return size


class CorpusBuilder:
    """Tokenizes text in threads, and maps it to a vocabulary afterwards.

    Args:
        units: How the text is split into tokens.

    Attributes:
        interner: The distinct tokens so far, and their counts.
    """

    def __init__(self, units: Units) -> None:
        self._units, self.interner = units, Interner()
        # For each batch: its own ids, and the id in self.interner for each of those.
        self._chunks = deque[tuple[np.ndarray, np.ndarray]]()
        self._token_count = self._word_count = 0

    def add_sentences(self, sentences: Iterable[str]) -> None:
        """Appends one sentence for each string."""
        self._add_batches(_create_batches(enumerate(sentences, 1), self._units), "text")

    def add_file(self, path: PathLike, text_format: str, encoding: str) -> None:
        """Appends the sentences of a file. See :class:`TextFile`."""
        file, name = TextFile(path, text_format, encoding), os.fspath(path)
        if (file.text_format, self._units.kind) == ("plain", "word"):
            file.check_format()
            batches = (
                _Batch(range(first_number, first_number + len(block)), block)
                for first_number, block in file.read_blocks()
            )
            self._add_batches(batches, name, file.decode_block)
        else:
            lines = file.read_sentences(keep_blank=True)
            self._add_batches(_create_batches(lines, self._units), name)

    def _add_batches(
        self,
        batches: Iterator[_Batch],
        source_name: str,
        decode_block: Callable[[int, bytes], str] = _normalize_block,
    ) -> None:
        for batch, interner, ids, lengths in run_threads(_intern_batch, batches):
            # Validating the distinct words is much faster than validating the batch.
            words, is_normalized = interner.get_word_bytes().tobytes(), False
            # The whole batch raises the error again, with the correct line number.
            with suppress(LwrnnlmError):
                is_normalized = decode_block(0, words).encode() == words
            if not is_normalized:
                text = decode_block(batch.line_numbers[0], batch.text).encode()
                _, interner, ids, lengths = _intern_batch(batch._replace(text=text))
            if lengths.max() > MAX_SENTENCE_TOKENS:
                raise create_file_error(
                    source_name,
                    batch.line_numbers[int(lengths.argmax())],
                    f"this line has {lengths.max() - 1:,} tokens, and the limit is "
                    f"{MAX_SENTENCE_TOKENS - 1:,}. Put one sentence on each line.",
                )
            self._chunks.append((ids, self.interner.merge(interner)))
            self._word_count += batch.word_count
            self._token_count += len(ids)
            check_token_count(self._token_count)

    @cached_property
    def words(self) -> list[str]:
        """The distinct tokens by id. Read this only after adding all text."""
        return self.interner.words()

    def build_corpus(self, vocab: Vocabulary, keep_blank: bool) -> Corpus:
        """Returns the text in the ids of ``vocab``, and frees the builder's copy."""
        vocab_ids = vocab.ids(self.words, missing=-1)
        vocab_ids[vocab_ids == EOS] = BOS
        tokens = np.empty(self._token_count, np.int32)
        oov, size = np.zeros(self._token_count, bool), 0
        while self._chunks:
            ids, merged_ids = self._chunks.popleft()
            # A line end is -1, so it selects the last entry.
            id_map = np.append(vocab_ids[merged_ids], np.int32(EOS))
            size = _append_tokens(ids, id_map, bool(keep_blank), tokens, oov, size)
        return Corpus(vocab, tokens[:size], oov[:size], self._word_count or None)
