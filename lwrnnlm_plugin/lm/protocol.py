"""The interface of every language model. All scores are natural logs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.core.storage import Record, write_record
from lwrnnlm_plugin.lm.streams import State, sample_streams, score_prefix_tree

if TYPE_CHECKING:
    from lwrnnlm_plugin.text.corpus import Corpus
    from lwrnnlm_plugin.text.vocabulary import Vocabulary

SCORINGS = ("marginal", "viterbi")


def select_states(state: State, rows: np.ndarray) -> State:
    """Returns the given rows of a batch of states, in that order."""
    return tuple(array[rows] for array in state)


def concatenate_states(states: Sequence[State]) -> State:
    """Joins batches of one model's states."""
    return tuple(np.concatenate(arrays) for arrays in zip(*states, strict=True))


class Scorer(ABC):
    """Scores whole sentences, each on its own.

    Attributes:
        vocab: The mapping between words and ids.
        is_probability: False if scores are joint with the best latent path of the
            whole sentence, and so give no true perplexity.
        releases_gil: True if nearly all the time is spent without the GIL, so that
            threads are as fast as processes, without their start-up cost.
    """

    vocab: Vocabulary
    is_probability = True
    releases_gil = False

    @abstractmethod
    def token_scores(self, corpus: Corpus) -> np.ndarray:
        """Returns a score for each of ``corpus.tokens``, sentence ends included.

        The corpus is encoded with :attr:`vocab`. Unknown words score as ``<unk>``.
        """

    @abstractmethod
    def to_record(self) -> Record:
        """Returns everything that is saved, except the vocabulary."""

    def score(self, sentences: Iterable[str]) -> np.ndarray:
        """Returns each sentence's total score, its end included.

        Args:
            sentences: The sentences, as strings.
        """
        corpus = self.vocab.encode(sentences)
        return corpus.sentence_sums(self.token_scores(corpus))

    def with_scoring(self, scoring: str, **search: Any) -> Scorer:
        """Returns the scorer for one of :data:`SCORINGS`.

        Only models with latent words have more than one. For them, ``search`` changes
        fields of ``MarginalSettings`` or of ``ViterbiSettings``.
        """
        return self

    @track_inputs("self")
    def save(self, path: PathLike) -> None:
        """Writes a model directory at ``path``."""
        record = self.to_record()
        record.parts["vocabulary"] = self.vocab.to_record()
        write_record(path, record)


class LanguageModel(Scorer):
    """A distribution over the next word, given the words before it.

    A batch of states is a tuple of NumPy arrays whose first axis is the batch and
    whose other axes are fixed for the model, so :func:`select_states` and
    :func:`concatenate_states` serve all models. An object array can hold references,
    as to a key-value cache.

    No method changes a state that it is given. ``rows`` and ``words`` are integer
    arrays of one length: ``words[i]`` follows the history in row ``rows[i]``. ``<s>``
    is never predicted.

    Attributes:
        context_length: How many of the last words determine the state, or None if
            there is no limit.
        batch_size: The number of states to process in one call.
        words_per_shard: For a model on a GPU, how many words to sample in each call.
    """

    context_length: int | None = None
    batch_size = 1024
    words_per_shard: int | None = None

    @abstractmethod
    def start(self) -> State:
        """Returns a batch of one state: the start of a sentence."""

    @abstractmethod
    def log_probs(
        self, state: State, rows: np.ndarray, words: np.ndarray
    ) -> np.ndarray:
        """Returns the log probability of each word after its row."""

    @abstractmethod
    def advance(self, state: State, rows: np.ndarray, words: np.ndarray) -> State:
        """Returns one new state for each word: its row, followed by the word."""

    @abstractmethod
    def draw(
        self, state: State, rows: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Returns one random next word for each of ``rows``."""

    def step(
        self, state: State, rows: np.ndarray, words: np.ndarray
    ) -> tuple[np.ndarray, State]:
        """Returns :meth:`log_probs` and :meth:`advance`, sharing work if possible."""
        return self.log_probs(state, rows, words), self.advance(state, rows, words)

    def distribution(self, state: State) -> np.ndarray:
        """Returns the log probability of every next word, as (batch, vocabulary)."""
        shape = len(state[0]), len(self.vocab)
        rows, words = np.indices(shape).reshape(2, -1)
        return self.log_probs(state, rows, words).reshape(shape)

    def expectation(
        self, values: np.ndarray
    ) -> Callable[[State, np.ndarray], np.ndarray]:
        """Returns a function of state and rows that computes E[``values[next word]``].

        Models override this if they can avoid a sum over the whole vocabulary.
        """
        chunk_size = max(1, 4_000_000 // len(values))

        def compute_expectation(state: State, rows: np.ndarray) -> np.ndarray:
            means = np.empty(len(rows))
            for i in range(0, len(rows), chunk_size):
                chunk = slice(i, i + chunk_size)
                scores = self.distribution(select_states(state, rows[chunk]))
                means[chunk] = np.exp(scores) @ values
            return means

        return compute_expectation

    def token_scores(self, corpus: Corpus) -> np.ndarray:
        return score_prefix_tree(self.start(), self.step, corpus, self.batch_size)

    def sample(self, words: int, rng: np.random.Generator) -> np.ndarray:
        """Samples whole sentences.

        Args:
            words: The minimum total number of words, excluding sentence ends.
            rng: The random generator.

        Returns:
            The int32 word ids, with ``</s>`` after each sentence.
        """

        def sample_step(state: State) -> tuple[np.ndarray, State]:
            rows = np.arange(len(state[0]))
            next_words = self.draw(state, rows, rng)
            return next_words, self.advance(state, rows, next_words)

        return sample_streams(self.start(), sample_step, words, self.batch_size)
