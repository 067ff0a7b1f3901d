"""One Gibbs chain over the latent words of a training text."""

from collections.abc import Callable

import numpy as np

from lwrnnlm_plugin.core.arrays import compute_row_splits
from lwrnnlm_plugin.core.counting_sort import argsort_by_counts
from lwrnnlm_plugin.core.jit import create_kernel_rng
from lwrnnlm_plugin.core.storage import Record
from lwrnnlm_plugin.core.symbols import BOS, EOS
from lwrnnlm_plugin.lm.latent import gibbs
from lwrnnlm_plugin.lm.latent.count_table import (
    LENGTH,
    create_count_table,
    extract_used_rows,
    rebuild_count_table,
)
from lwrnnlm_plugin.lm.latent.emission import create_emission_prior
from lwrnnlm_plugin.lm.ngram.counting import insert_sentence_starts
from lwrnnlm_plugin.lm.ngram.hyperparameters import resample_hyperparameters
from lwrnnlm_plugin.lm.ngram.restaurants import COUNT, create_franchise
from lwrnnlm_plugin.text.corpus import Corpus

# A kernel cannot be interrupted, so short calls let Python handle SIGINT.
_POSITIONS_PER_CALL = 200_000


def _sample_equal_key_indices(
    keys: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """For each key, returns a random index with an equal key, and their number."""
    order = np.argsort(keys, kind="stable")
    sorted_keys = keys[order]
    group_starts = np.flatnonzero(np.diff(sorted_keys, prepend=-1))
    group_sizes = np.diff(group_starts, append=len(keys))
    indices, counts = np.empty_like(order), np.empty_like(order)
    counts[order] = np.repeat(group_sizes, group_sizes)
    choices = np.repeat(group_starts, group_sizes) + rng.integers(counts[order])
    indices[order] = order[choices]
    return indices, counts


def initialize_latent_words(
    words: np.ndarray, vocab_size: int, rng: np.random.Generator
) -> np.ndarray:
    """Replaces each word by a random one that occurs between the same neighbors.

    If that pair of neighbors occurs only once, the left one alone is matched. Chains
    with such different initial states end in different modes, which improves the
    ensemble.
    """
    positions = np.flatnonzero(words > EOS)
    left = words[positions - 1].astype(np.int64)
    contexts = left * vocab_size + words[positions + 1]
    by_context, context_counts = _sample_equal_key_indices(contexts, rng)
    by_left, _ = _sample_equal_key_indices(left, rng)
    sources = positions[np.where(context_counts > 1, by_context, by_left)]
    latent = words.copy()
    latent[positions] = words[sources]
    return latent


class GibbsChain:
    """The state of the sampler.

    Args:
        corpus: The training text.
        order: The order of the transitions while sampling.
        alpha: The strength of the emissions' unigram prior.
        beta: The strength of their prior on the word itself.
        rng: The chain's own generator.
        checkpoint: A result of :meth:`to_record` to resume from.
    """

    def __init__(
        self,
        corpus: Corpus,
        order: int,
        alpha: float,
        beta: float,
        rng: np.random.Generator,
        checkpoint: Record | None = None,
    ) -> None:
        words, vocab_size = insert_sentence_starts(corpus), len(corpus.vocab)
        starts = compute_row_splits(np.bincount(words, minlength=vocab_size))
        self.rng, self.sweeps = rng, 0
        self.prior = create_emission_prior(corpus.counts(), alpha, beta)
        if checkpoint is None:
            latent = initialize_latent_words(words, vocab_size, rng)
            totals = np.zeros(vocab_size, np.int64)
            self.table = create_count_table(vocab_size, (order + 1) * len(words) + 1000)
        else:
            latent = checkpoint.arrays["latent"].copy()
            totals = checkpoint.arrays["totals"].copy()
            self.table = rebuild_count_table(checkpoint.arrays["rows"], vocab_size)
        positions = argsort_by_counts(words, starts)
        self.text = gibbs.ChainText(words, latent, starts, positions, totals)
        self.franchise = franchise = create_franchise(
            self.table.seating, order, vocab_size, len(words)
        )
        if checkpoint is None:
            self._run_kernel(gibbs.add_positions, len(words))
        else:
            arrays = checkpoint.arrays
            franchise.bins[: len(arrays["bins"])] = arrays["bins"]
            franchise.discount[:], franchise.strength[:] = arrays["hyperparameters"]
            self.sweeps = checkpoint.settings["sweeps"]
            rng.bit_generator.state = checkpoint.settings["rng"]

    def _run_kernel(
        self, kernel: Callable[..., int], end: int, *arguments: object
    ) -> None:
        """Runs ``kernel`` up to position ``end``, and rebuilds the table when full."""
        position, kernel_rng = 0, create_kernel_rng(self.rng)
        while position < end:
            stop = min(end, position + _POSITIONS_PER_CALL)
            state = self.franchise, self.table, self.text
            position = kernel(*state, position, stop, kernel_rng, *arguments)
            if position < stop:
                self.table = rebuild_count_table(
                    extract_used_rows(self.table), len(self.text.totals)
                )
                self.franchise = self.franchise._replace(seating=self.table.seating)

    def resample_words(self, draws: int, positions: int | None = None) -> None:
        """Resamples each latent word once.

        Args:
            draws: Candidates for each token, or 0 to score the whole vocabulary.
            positions: The number of text positions to visit. By default, all.
        """
        scratch_size = max(draws + 1, len(self.text.totals))
        scratch = np.empty(scratch_size, np.int32), np.empty(scratch_size)
        end = min(positions or len(self.text.words), len(self.text.words))
        self._run_kernel(gibbs.resample_positions, end, self.prior, draws, *scratch)

    def sweep(self, draws: int) -> None:
        """Resamples the hyperparameters, then each latent word."""
        orders = self.table.seating[:, LENGTH].astype(np.int8)
        resample_hyperparameters(self.franchise, orders, self.rng)
        self.resample_words(draws)
        self.sweeps += 1

    def get_latent_words(self) -> np.ndarray:
        """Returns the current latent word of each token of the corpus."""
        return self.text.latent[self.text.words != BOS]

    def to_record(self) -> Record:
        """Returns the state from which the chain resumes with identical results."""
        franchise = self.franchise
        arrays = {
            "latent": self.text.latent,
            "totals": self.text.totals,
            "rows": extract_used_rows(self.table),
            "bins": franchise.bins[: franchise.bins[0, COUNT] + 1],
            "hyperparameters": np.stack([franchise.discount, franchise.strength]),
        }
        settings = {"sweeps": self.sweeps, "rng": self.rng.bit_generator.state}
        return Record("chain", settings, arrays)
