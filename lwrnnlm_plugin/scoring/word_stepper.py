"""Running an incremental scorer on a lattice's words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lwrnnlm_plugin.core.arrays import Ragged, compute_row_splits, concatenate_ranges
from lwrnnlm_plugin.lm.protocol import State
from lwrnnlm_plugin.scoring.incremental import IncrementalScorer


class WordStep(NamedTuple):
    """The result of reading a batch of words.

    Attributes:
        splits: Word ``i`` has ``values[splits[i] : splits[i + 1]]``.
        values: The (labels, features) values.
        state: The distinct new states.
        rows: Each word's row in ``state``.
    """

    splits: np.ndarray
    values: np.ndarray
    state: State
    rows: np.ndarray

    def sum_by_word(self, values: np.ndarray) -> np.ndarray:
        """Sums per-label values within each word."""
        word_ids = np.repeat(np.arange(len(self.rows)), np.diff(self.splits))
        return np.bincount(word_ids, values, len(self.rows))


class WordStepper:
    """Reads whole words, each of which is any number of a scorer's labels.

    A state is the scorer's own with one more array, the *history*. Two states with
    equal histories may be merged: exactly if the scorer has a ``context_length``, and
    otherwise as an approximation.

    Args:
        scorer: The scorer.
        words: The scorer's labels for each word, in the order of the word ids.
        history_length: The words in a history, if the scorer's context is unlimited.

    Attributes:
        class_ids: An id for each word, shared by words that have the same labels.
    """

    def __init__(
        self,
        scorer: IncrementalScorer,
        words: Sequence[tuple[int, ...]],
        history_length: int,
    ) -> None:
        self.scorer = scorer
        classes: dict[tuple[int, ...], int] = {}
        self.class_ids = np.array([classes.setdefault(x, len(classes)) for x in words])
        self._labels = Ragged.from_rows(list(classes))
        context_length = scorer.context_length
        self._width = history_length if context_length is None else context_length

    def start(self) -> State:
        """Returns a batch of one state: the start of a sentence."""
        return (*self.scorer.start(), np.full((1, self._width), -1, np.int32))

    def step(self, state: State, rows: np.ndarray, words: np.ndarray) -> WordStep:
        """Reads ``words[i]`` after ``rows[i]``. Equal pairs are scored once."""
        stride = len(self._labels.splits)
        keys = rows * stride + self.class_ids[words]
        keys, inverse = np.unique(keys, return_inverse=True)
        rows, class_ids = np.divmod(keys, stride)
        sequences = self._labels.take(class_ids)
        values, next_state = self.scorer.step_sequences(state[:-1], rows, sequences)
        (splits, labels), history = sequences, state[-1][rows]
        lengths = np.diff(splits)
        if self.scorer.context_length is None:
            active = np.flatnonzero(lengths)
            _append_to_history(history, active, class_ids[active])
        else:
            for position in range(lengths.max()):
                active = np.flatnonzero(lengths > position)
                _append_to_history(history, active, labels[splits[active] + position])
        indices = concatenate_ranges(splits[inverse], lengths[inverse])
        splits = compute_row_splits(lengths[inverse])
        return WordStep(splits, values[indices], (*next_state, history), inverse)


def _append_to_history(history: np.ndarray, rows: np.ndarray, ids: np.ndarray) -> None:
    history[rows] = np.column_stack([history[rows], ids])[:, 1:]
