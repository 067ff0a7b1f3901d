"""The weights of a graph's scores, relative to the acoustic model's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lwrnnlm_plugin.core.arrays import Ragged
from lwrnnlm_plugin.core.errors import check_range
from lwrnnlm_plugin.core.score_weights import FIRST_PASS_LM, Feature, ScoreWeights
from lwrnnlm_plugin.text.word_fragments import UNKNOWN_WORDS, is_fragment

# The counts of a graph's word labels, and of its <unk> labels.
GRAPH_WORDS, GRAPH_UNKNOWNS = Feature("graph_words"), Feature("graph_unknowns")


def classify_labels(words: Sequence[str]) -> np.ndarray:
    """Returns a (2, labels + 1) array: row 0 marks words, and row 1 marks ``<unk>``.

    The last column is zero, for the final label -1.
    """
    counts = np.zeros((2, len(words) + 1), np.float32)
    counts[0, 1:-1] = [not is_fragment(word) for word in words[1:]]
    counts[1, :-1] = [word in UNKNOWN_WORDS for word in words]
    return counts


@dataclass(frozen=True)
class GraphWeights:
    """The weights of a first pass.

    Attributes:
        lm_scale: Multiplies the graph's scores.
        word_penalty: Subtracted for each word. A negative one favors longer texts.
        unk_penalty: Also subtracted for each unknown word.
    """

    lm_scale: float = 1.0
    word_penalty: float = 0.0
    unk_penalty: float = 0.0

    def __post_init__(self) -> None:
        check_range("`lm_scale`", self.lm_scale, 0, 1000)
        check_range("`word_penalty`", self.word_penalty, -1000, 1000)
        check_range("`unk_penalty`", self.unk_penalty, -1000, 1000)

    def to_score_weights(self) -> ScoreWeights:
        """Returns the weight of each feature."""
        return ScoreWeights(
            {
                FIRST_PASS_LM: float(self.lm_scale),
                GRAPH_WORDS: -float(self.word_penalty),
                GRAPH_UNKNOWNS: -float(self.unk_penalty),
            }
        )

    def apply(self, scores: np.ndarray, words: Ragged, kinds: np.ndarray) -> np.ndarray:
        """Returns each arc's weighted float32 score.

        Args:
            scores: Each arc's unscaled score.
            words: Each arc's output labels.
            kinds: The result of :func:`classify_labels`.
        """
        weights = self.to_score_weights()
        totals = weights.compute_total({FIRST_PASS_LM: scores})
        if self.word_penalty or self.unk_penalty:
            word_counts, unknown_counts = kinds[:, words.values]
            counts = {GRAPH_WORDS: word_counts, GRAPH_UNKNOWNS: unknown_counts}
            totals += words.row_sums(weights.compute_total(counts))
        return totals
