"""The interface of a score term, and the registry of the terms that are not LMs.

To add a term, subclass :class:`IncrementalScorer` and decorate it with
:func:`register_scorer`. Tuning then fits a weight for each of its features and saves it
in :attr:`Weights.extra`. N-best rescoring, lattice rescoring and shallow fusion compute
the features that have a weight.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np

from lwrnnlm_plugin.core.arrays import Ragged
from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.core.score_weights import Feature
from lwrnnlm_plugin.core.symbols import FINAL
from lwrnnlm_plugin.lm.protocol import State, select_states


class FeatureSpec(NamedTuple):
    """How tuning treats a feature's weight, in log odds per unit of the feature.

    Attributes:
        prior_mean: The mode of the weight's prior.
        prior_scale: The prior's scale. By default it is inversely proportional to the
            feature's standard deviation, which suits a feature in unknown units.
        lower_bound: The smallest weight.
        is_count: Whether to floor the standard deviation, so that a count that rarely
            varies cannot get a large weight from one or two lists.
    """

    prior_mean: float = 0.0
    prior_scale: float | None = None
    lower_bound: float = -math.inf
    is_count: bool = False


class IncrementalScorer(ABC):
    """A group of named features, computed left to right on batches of hypotheses.

    A scorer encodes each word as any number of its own labels, which are not negative.
    The label -1 ends a sentence. A hypothesis's features are the sums over its labels.
    States are batched as for :class:`LanguageModel`.

    Attributes:
        features: The name and spec of each column of the scorer's values.
        context_length: How many of the latest labels determine the state, or None if
            all may. Lattice rescoring merges paths that agree on those labels.
        batch_size: The most labels in one call of :meth:`step`, where it is limited.
    """

    features: ClassVar[Mapping[str, FeatureSpec]]
    context_length: int | None = None
    batch_size = 1024

    @abstractmethod
    def encode_word(self, word: str) -> Sequence[int]:
        """Returns a word's labels. Words with equal labels are interchangeable."""

    @abstractmethod
    def start(self) -> State:
        """Returns a batch of one state: the start of a sentence."""

    @abstractmethod
    def step(
        self, state: State, rows: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, State]:
        """Reads ``labels[i]`` after ``rows[i]`` of ``state``, which is not modified.

        Returns:
            The (labels, features) values, and a new state for each label.
        """

    def encode_partial_word(self, word: str) -> Sequence[int]:
        """Returns the labels to read for an unfinished word. By default, none."""
        return ()

    def look_ahead(
        self, state: State, rows: np.ndarray, partial_words: Sequence[str]
    ) -> np.ndarray:
        """Returns (words, features) estimates for unfinished words, to guide pruning.

        They are not part of any final score. By default they are 0.
        """
        return np.zeros((len(rows), len(self.features)))

    def encode_text(self, text: str) -> tuple[int, ...]:
        """Returns the labels of any number of whole words."""
        return tuple(label for word in text.split() for label in self.encode_word(word))

    def step_sequences(
        self, state: State, rows: np.ndarray, sequences: Ragged
    ) -> tuple[np.ndarray, State]:
        """Like :meth:`step`, but reads a row of labels after each of ``rows``.

        Returns:
            The values of each of ``sequences.values``, and a new state for each row.
        """
        splits, labels = sequences
        lengths, values = np.diff(splits), np.empty((len(labels), len(self.features)))
        next_state, size = select_states(state, rows), self.batch_size
        for position in range(lengths.max(initial=0)):
            active = np.flatnonzero(lengths > position)
            for begin in range(0, len(active), size):
                batch = active[begin : begin + size]
                indices = splits[batch] + position
                values[indices], result = self.step(state, rows[batch], labels[indices])
                for array, new_rows in zip(next_state, result, strict=True):
                    array[batch] = new_rows
            # Only the first label is read from the given states, so that a model can
            # share its work among the labels that follow one of them.
            state, rows = next_state, np.arange(len(rows))
        return values, next_state

    def score_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Returns the (texts, features) totals of whole sentences."""
        sequences = Ragged.from_rows([(*self.encode_text(x), FINAL) for x in texts])
        rows = np.zeros(len(texts), np.int64)
        values, _ = self.step_sequences(self.start(), rows, sequences)
        return np.add.reduceat(values, sequences.splits[:-1])

    def name_columns(self, values: np.ndarray) -> dict[Feature, np.ndarray]:
        """Returns a registered scorer's (rows, features) values by feature."""
        names = [Feature("extra", name) for name in self.features]
        return dict(zip(names, values.T, strict=True))


ScorerClass = TypeVar("ScorerClass", bound=type[IncrementalScorer])

# The scorer of each registered feature, by the feature's name.
REGISTERED_FEATURES: dict[str, type[IncrementalScorer]] = {}
# Hypotheses' own fields, and the built-in features that `ignore_scores` can name.
_RESERVED_NAMES = "text", "score", "first_pass_lm", "letters", "spelling"


def register_scorer(scorer_class: ScorerClass) -> ScorerClass:
    """Makes a scorer's features available to tuning, rescoring and fusion.

    Args:
        scorer_class: A subclass of :class:`IncrementalScorer` that needs no arguments.
    """
    for name in scorer_class.features:
        if name in REGISTERED_FEATURES or name in _RESERVED_NAMES:
            raise LwrnnlmError(f"The feature name {name!r} is in use. Choose another.")
    REGISTERED_FEATURES.update(dict.fromkeys(scorer_class.features, scorer_class))
    return scorer_class


def create_scorers(names: Iterable[str]) -> list[IncrementalScorer]:
    """Returns one instance of each scorer that computes any of the named features."""
    names = list(names)
    for name in names:
        if name not in REGISTERED_FEATURES:
            raise LwrnnlmError(
                f"The weights use the score {name!r}, which these hypotheses lack and "
                "no registered scorer computes. Tune the weights on hypotheses from "
                "the same first pass."
            )
    return [create() for create in dict.fromkeys(REGISTERED_FEATURES[x] for x in names)]


def compute_extra_features(
    names: Iterable[str], texts: Sequence[str]
) -> dict[Feature, np.ndarray]:
    """Runs the scorers of the named features on whole sentences."""
    features: dict[Feature, np.ndarray] = {}
    for scorer in create_scorers(names):
        features |= scorer.name_columns(scorer.score_texts(texts))
    return features
