"""A student network that approximates another model, on histories of a few words.

An n-gram needs P(word | the last few words), averaged over all that came before them.
A recurrent model does not offer that: its start state means the start of a sentence.
The student is therefore tuned on short windows cut anywhere from the model's own
sampled text. Its start state then means "anything before", and it reads a sentence
start as the ``</s>`` before it.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lwrnnlm_plugin.core.symbols import EOS
from lwrnnlm_plugin.lm.protocol import State
from lwrnnlm_plugin.neural.backends import open_network
from lwrnnlm_plugin.neural.batches import Batch, Batcher
from lwrnnlm_plugin.neural.classes import Layout
from lwrnnlm_plugin.neural.model import NeuralModel
from lwrnnlm_plugin.neural.network import append_class_counts, initialize_moments
from lwrnnlm_plugin.neural.output import OutputLayer
from lwrnnlm_plugin.neural.training import Schedule, run_epoch
from lwrnnlm_plugin.text.corpus import Corpus

_RATE = 0.2
_BATCH_TOKENS = 1024


class _WindowBatcher(Batcher):
    """Batches a text as windows of equal width that ignore sentence ends."""

    def __init__(self, corpus: Corpus, layout: Layout, width: int) -> None:
        super().__init__(corpus, layout, _BATCH_TOKENS)
        self._width, self._start = width, layout.rows[EOS]

    def epoch(self, rng: np.random.Generator) -> Iterator[Batch]:
        size, steps = _BATCH_TOKENS // self._width, np.arange(self._width)[:, None]
        for _ in range(len(self)):
            positions = (rng.integers(len(self._rows), size=size) + steps) % len(
                self._rows
            )
            inputs = self._rows[positions - 1]
            inputs[0] = self._start
            yield Batch(
                inputs.ravel(),
                self._rows[positions].ravel(),
                np.full(len(positions), size),
            )


def train_student(
    init: NeuralModel, text: Corpus, order: int, seed: int
) -> NeuralModel:
    """Tunes a copy of ``init`` for one pass over windows of ``order`` tokens."""
    # Sampled text is never seen twice, so there is nothing to overfit.
    settings = replace(init.settings, dropout=0.0, weight_decay=0.0, averaging=False)
    windows = _WindowBatcher(text, init.layout, order)
    weights = {name: array.copy() for name, array in init.weights.items()}
    moments = initialize_moments(
        weights, 5 * append_class_counts(windows.counts, init.layout)
    )
    network = open_network(init.device, settings, init.layout, weights, moments)
    schedule = Schedule(windows, 1, _RATE * settings.learning_rate, seed)
    (weights,) = run_epoch(network, schedule, 0, "Student")
    return NeuralModel(
        init.vocab, replace(settings, device="cpu"), init.layout, weights
    )


def find_likely_words(
    model: NeuralModel, state: State, thresholds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Finds every next word whose log probability reaches its row's threshold.

    Classes below the threshold, which are most, are skipped. Words that training never
    saw are left out.

    Returns:
        The rows, the words and their log probabilities, in no particular order.
    """
    layout, hidden = model.layout, state[-1]
    output = OutputLayer(layout, model.weights["output"], model.weights["output_bias"])
    words = np.full(layout.word_rows, -1, np.int32)
    seen_words = np.flatnonzero(model.layout.log_shares == 0)
    words[layout.rows[seen_words]] = seen_words
    by_class, parts = output.block_log_probs(hidden, layout.classes), []
    for block in range(layout.classes):
        rows = np.flatnonzero(by_class[:, block] >= thresholds)
        within = output.block_log_probs(hidden[rows], block, block + 1)
        class_scores = by_class[rows, block]
        positions = np.flatnonzero(within >= (thresholds[rows] - class_scores)[:, None])
        row_indices, column = np.divmod(positions, within.shape[1])
        word_ids = words[layout.starts[block] + column]
        parts.append(
            (
                rows[row_indices],
                word_ids,
                within.ravel()[positions] + class_scores[row_indices],
            )
        )
    rows, word_ids, scores = (np.concatenate(x) for x in zip(*parts, strict=True))
    return rows[word_ids >= 0], word_ids[word_ids >= 0], scores[word_ids >= 0]
