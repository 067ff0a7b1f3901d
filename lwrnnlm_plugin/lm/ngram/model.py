"""The back-off n-gram model."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from lwrnnlm_plugin.core.arrays import validate_ids
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.jit import create_kernel_rng, make_read_only
from lwrnnlm_plugin.core.jobs import run_spans
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.core.storage import Record, is_arpa_name
from lwrnnlm_plugin.core.symbols import BOS
from lwrnnlm_plugin.lm.ngram import queries
from lwrnnlm_plugin.lm.ngram.arpa_writer import write_arpa
from lwrnnlm_plugin.lm.ngram.queries import NgramArrays
from lwrnnlm_plugin.lm.ngram.trie import BATCH_SIZE, ROOT, Trie, create_lookup_batch
from lwrnnlm_plugin.lm.protocol import LanguageModel, State
from lwrnnlm_plugin.text.corpus import Corpus
from lwrnnlm_plugin.text.vocabulary import Vocabulary


class NgramModel(LanguageModel):
    """An n-gram model with exact back-off. A state is one node of the trie.

    Attributes:
        trie: The listed n-grams.
        logp: Each n-gram's natural-log probability, as float32. ``<s>`` has -inf.
        backoff: The natural-log back-off weight of each node below the top order.
        settings: The training settings, which are saved with the model.
    """

    batch_size = 16384

    def __init__(
        self,
        vocab: Vocabulary,
        trie: Trie,
        logp: np.ndarray,
        backoff: np.ndarray,
        settings: dict[str, Any] | None = None,
    ) -> None:
        self.vocab = vocab
        self.trie = Trie(*(make_read_only(array, np.int32) for array in trie))
        self.logp = make_read_only(logp, np.float32)
        self.backoff = make_read_only(backoff, np.float32)
        self.settings = settings or {}
        self.order = self.trie.order
        self.context_length = self.order - 1
        start = 1 + BOS if self.order > 1 else ROOT
        self.arrays = NgramArrays(self.trie, self.logp, self.backoff, start)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.vocab, *self.arrays[:3], self.settings)

    @property
    def counts(self) -> list[int]:
        """The number of n-grams of each order, from unigrams up."""
        return self.trie.ngram_counts

    def token_scores(self, corpus: Corpus) -> np.ndarray:
        tokens = validate_ids(corpus.tokens, len(self.vocab))
        scores, offsets = np.empty(len(tokens), np.float32), corpus.offsets

        def score_sentences(first: int, end: int) -> None:
            span = slice(offsets[first], offsets[end])
            scratch = np.empty((3, BATCH_SIZE), np.int32), np.empty(BATCH_SIZE)
            queries.score_tokens(
                self.arrays, tokens[span], scores[span], create_lookup_batch(), *scratch
            )

        run_spans(score_sentences, 0, len(corpus), grain=2000)
        return scores

    def start(self) -> State:
        return (np.array([self.arrays.start], np.int32),)

    def step(
        self, state: State, rows: np.ndarray, words: np.ndarray
    ) -> tuple[np.ndarray, State]:
        words = validate_ids(words, len(self.vocab), len(rows))
        scores, nodes = np.empty(len(words), np.float32), np.empty_like(words)
        queries.score_words(
            self.arrays, self._get_nodes(state, rows), words, scores, nodes
        )
        return scores, (nodes,)

    def log_probs(
        self, state: State, rows: np.ndarray, words: np.ndarray
    ) -> np.ndarray:
        return self.step(state, rows, words)[0]

    def advance(self, state: State, rows: np.ndarray, words: np.ndarray) -> State:
        return self.step(state, rows, words)[1]

    def draw(
        self, state: State, rows: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        words = self._get_nodes(state, rows).copy()
        backoff_chain = np.empty(self.order + 1, np.int32)
        cumulative, kernel_rng = self.cumulative_probabilities, create_kernel_rng(rng)
        queries.sample_words(self.trie, cumulative, words, backoff_chain, kernel_rng)
        return words

    def expectation(
        self, values: np.ndarray
    ) -> Callable[[State, np.ndarray], np.ndarray]:
        word_values = np.array(values, np.float64).reshape(len(self.vocab))
        means = np.zeros(len(self.backoff))
        queries.compute_expectations(self.arrays, word_values, means)
        return lambda state, rows: means[state[0][rows]]

    def _get_nodes(self, state: State, rows: np.ndarray) -> np.ndarray:
        return validate_ids(state[0][rows], len(self.backoff))

    @cached_property
    def cumulative_probabilities(self) -> np.ndarray:
        """For each n-gram, its probability plus those of its earlier siblings."""
        sums = np.zeros(len(self.logp))
        queries.accumulate_probabilities(self.arrays, sums)
        return sums

    def to_record(self) -> Record:
        arrays = {
            "levels": self.trie.levels,
            "word": self.trie.word,
            "children": self.trie.children,
            "suffix": self.trie.suffix,
            "logp": self.logp,
            "backoff": self.backoff,
        }
        return Record("ngram", self.settings, arrays)

    @classmethod
    def from_record(cls, record: Record, vocab: Vocabulary) -> NgramModel:
        """Returns the model that :meth:`to_record` serialized."""
        arrays = record.arrays
        trie = Trie(
            arrays["levels"], arrays["word"], arrays["children"], arrays["suffix"]
        )
        return cls(vocab, trie, arrays["logp"], arrays["backoff"], record.settings)

    @track_inputs("self")
    def save(self, path: PathLike) -> None:
        """Writes an ARPA file if ``path`` is like ``*.arpa[.gz]``, else a directory."""
        if is_arpa_name(path):
            write_arpa(self.arrays, self.vocab, path)
        else:
            super().save(path)
