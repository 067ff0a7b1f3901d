"""Training batches of whole sentences, with no padding."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lwrnnlm_plugin.neural.classes import Layout
from lwrnnlm_plugin.text.corpus import Corpus

# Batches are sorted by noisy length: exact sorting would make </s> predictable.
_LOG_LENGTH_NOISE = 0.4


@dataclass(frozen=True)
class Batch:
    """Sentences, longest first, laid out step by step as torch packs them.

    "a b" and "c" have ``inputs`` <s> <s> a c b, ``targets`` a c b </s> </s>, and
    ``sizes`` 2 2 1.

    Attributes:
        inputs: The table row that each token's step reads.
        targets: The table row that it predicts.
        sizes: How many sentences reach each step.
    """

    inputs: np.ndarray
    targets: np.ndarray
    sizes: np.ndarray


class Batcher:
    """Partitions a text into a fixed number of batches, differently for each epoch.

    Args:
        corpus: The text.
        layout: Each word's table row.
        batch_tokens: About how many tokens a batch holds.
        min_batch_count: Batches are smaller where an epoch would otherwise have fewer.

    Attributes:
        counts: How often each word's row is expected as a target in an epoch.
    """

    def __init__(
        self,
        corpus: Corpus,
        layout: Layout,
        batch_tokens: int,
        min_batch_count: int = 100,
    ) -> None:
        self._offsets = corpus.offsets
        self._rows = layout.rows[corpus.tokens]
        batch_count = max(min_batch_count, len(self._rows) // batch_tokens)
        self._batches = min(len(corpus), batch_count)
        self.counts = np.bincount(self._rows, minlength=layout.word_rows).astype(float)
        # Singletons are randomly replaced by the row of unseen words. Otherwise the
        # network would learn that the rest of the vocabulary cannot occur.
        self._shared_row = layout.word_counts.argmax()
        self._singleton_positions = np.flatnonzero((self.counts == 1)[self._rows])
        unseen = layout.word_counts.max() - 1
        self._replacement_rate = (
            0.5 * unseen / max(1, unseen + len(self._singleton_positions))
        )
        self.counts[self._shared_row] += self._replacement_rate * len(
            self._singleton_positions
        )

    def __len__(self) -> int:
        return self._batches

    def epoch(self, rng: np.random.Generator) -> Iterator[Batch]:
        """Yields every sentence once."""
        rows = self._rows.copy()
        is_replaced = (
            rng.random(len(self._singleton_positions)) < self._replacement_rate
        )
        rows[self._singleton_positions[is_replaced]] = self._shared_row
        lengths = np.diff(self._offsets)
        order = np.argsort(
            np.log(lengths) + rng.normal(0, _LOG_LENGTH_NOISE, len(lengths))
        )
        token_edges = np.linspace(0, len(rows), len(self), endpoint=False)
        # A sentence longer than a batch's share leaves the next batch one sentence.
        index = np.arange(len(self))
        extra_sentences = (
            np.searchsorted(np.cumsum(lengths[order]), token_edges, "right") - index
        )
        edges = (
            np.minimum(np.maximum.accumulate(extra_sentences), len(order) - len(self))
            + index
        )
        groups = np.split(order, edges[1:])
        for group in rng.permutation(len(self)):
            sentences = groups[group][
                np.argsort(-lengths[groups[group]], kind="stable")
            ]
            steps = np.arange(lengths[sentences[0]])[:, None]
            is_token = steps < lengths[sentences]
            positions = (self._offsets[sentences] + steps)[is_token]
            # Each sentence is preceded by </s>, whose row is also that of <s>.
            yield Batch(rows[positions - 1], rows[positions], is_token.sum(axis=1))
