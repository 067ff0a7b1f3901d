"""Text as one array of word ids."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.core.jit import native
from lwrnnlm_plugin.core.symbols import BOS, EOS, MAX_TEXT_TOKENS

if TYPE_CHECKING:
    from lwrnnlm_plugin.text.vocabulary import Vocabulary


def check_token_count(token_count: int) -> None:
    """Refuses more words and sentence ends than one corpus can hold."""
    if token_count > MAX_TEXT_TOKENS:
        raise LwrnnlmError(
            f"The text has more than the limit of {MAX_TEXT_TOKENS:,} tokens. Split "
            "it, and mix the models."
        )


@native
def _sum_by_sentence(values: np.ndarray, offsets: np.ndarray, sums: np.ndarray) -> None:
    for sentence in range(len(sums)):
        total = 0.0
        for i in range(offsets[sentence], offsets[sentence + 1]):
            total += values[i]
        sums[sentence] = total


@dataclass(frozen=True, eq=False)
class Corpus:
    """Sentences as one concatenated array of token ids.

    Attributes:
        vocab: The vocabulary of the ids.
        tokens: int32 ids. Each sentence ends with ``</s>``; ``<s>`` is omitted.
        oov: True where a word outside the vocabulary became ``<unk>``. A literal
            ``<unk>`` in the text is an ordinary word. None means all false.
        source_word_count: For characters or pieces, the number of space-separated
            words in the text that they were read from, if it is known.
    """

    vocab: Vocabulary
    tokens: np.ndarray
    oov: np.ndarray | None = None
    source_word_count: int | None = None

    def __post_init__(self) -> None:
        tokens = self.tokens
        if tokens.dtype != np.int32 or tokens.ndim != 1:
            raise LwrnnlmError(
                f"`tokens` must be a 1-D int32 array, but is {tokens.ndim}-D "
                f"{tokens.dtype}."
            )
        if len(tokens) and (
            tokens[-1] != EOS or tokens.min() <= BOS or tokens.max() >= len(self.vocab)
        ):
            raise LwrnnlmError(
                f"Word ids must be from 1 to {len(self.vocab) - 1}, and the last one "
                f"must be {EOS} (</s>). Encode the text with this vocabulary."
            )
        check_token_count(len(tokens))

    @classmethod
    def from_ids(cls, vocab: Vocabulary, sentences: Iterable[Sequence[int]]) -> Corpus:
        """Creates a corpus from id lists without ``<s>`` and ``</s>``."""
        tokens = [token for sentence in sentences for token in (*sentence, EOS)]
        return cls(vocab, np.array(tokens, np.int32))

    @cached_property
    def offsets(self) -> np.ndarray:
        """Sentence ``i`` is ``tokens[offsets[i] : offsets[i + 1]]``."""
        return np.concatenate([[0], np.flatnonzero(self.tokens == EOS) + 1])

    @cached_property
    def known(self) -> np.ndarray:
        """True for each token that counts in a perplexity."""
        return np.ones(len(self.tokens), bool) if self.oov is None else ~self.oov

    @property
    def num_words(self) -> int:
        """The number of tokens that are not sentence ends."""
        return len(self.tokens) - len(self)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def counts(self) -> np.ndarray:
        """Returns how often each word of the vocabulary occurs."""
        return np.bincount(self.tokens, minlength=len(self.vocab))

    def sentence_sums(self, values: np.ndarray) -> np.ndarray:
        """Sums per-token values within each sentence, in float64."""
        if values.shape != self.tokens.shape:
            raise LwrnnlmError(
                f"`values` has shape {values.shape}, but must have {self.tokens.shape}."
            )
        sums, dtype = np.empty(len(self)), np.result_type(values, np.float32)
        _sum_by_sentence(np.ascontiguousarray(values, dtype), self.offsets, sums)
        return sums

    def positions(self, sentences: np.ndarray) -> np.ndarray:
        """Returns the token indices of the given sentences, in that order."""
        starts = self.offsets[sentences]
        lengths = self.offsets[sentences + 1] - starts
        shifts = starts - (np.cumsum(lengths) - lengths)
        return np.arange(lengths.sum()) + np.repeat(shifts, lengths)

    def subset(self, sentences: np.ndarray) -> Corpus:
        """Returns the sentences with the given indices, in that order."""
        indices = self.positions(sentences)
        oov = None if self.oov is None else self.oov[indices]
        return Corpus(self.vocab, self.tokens[indices], oov)

    def sentences(self) -> Iterator[list[str]]:
        """Yields each sentence's words."""
        words = np.array(self.vocab.words, object)[self.tokens]
        for start, end in pairwise(self.offsets.tolist()):
            yield words[start : end - 1].tolist()
