"""The emission distribution P(observed word | latent word) of one instance."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lwrnnlm_plugin.core.arrays import compute_row_splits
from lwrnnlm_plugin.core.jit import kernel, leaf, make_read_only
from lwrnnlm_plugin.core.storage import Record
from lwrnnlm_plugin.core.symbols import BOS, EOS, UNK
from lwrnnlm_plugin.lm.ngram.queries import find_upper_bound
from lwrnnlm_plugin.text.corpus import Corpus


class EmissionPrior(NamedTuple):
    """The Dirichlet prior: ``alpha`` times the unigram, plus ``beta`` on w = h."""

    alpha: float
    beta: float
    unigram: np.ndarray


def create_emission_prior(
    counts: np.ndarray, alpha: float, beta: float
) -> EmissionPrior:
    """Builds the prior from word counts, with add-0.5 smoothing of the unigram."""
    unigram = counts + 0.5
    unigram[:UNK] = 0
    return EmissionPrior(
        float(alpha), float(beta), make_read_only(unigram / unigram.sum(), np.float64)
    )


@leaf
def smooth_emission(
    prior: EmissionPrior, word: int, latent: int, count: int, total: int
) -> float:
    """Returns P(word | latent), given their joint ``count`` and latent's ``total``."""
    if word <= EOS or latent <= EOS:
        return 1.0 if word == latent else 0.0
    pseudocount = prior.alpha * prior.unigram[word] + prior.beta * (word == latent)
    return (count + pseudocount) / (total + prior.alpha + prior.beta)


class EmissionArrays(NamedTuple):
    """An :class:`Emission` as kernels take it.

    Attributes:
        starts: Word ``w`` was emitted by ``latent[starts[w] : starts[w + 1]]``.
        latent: Sorted within each word.
        count_offsets: The running sum of the pairs' counts, starting at 0.
        totals: How often each latent word occurs.
        prior: The prior.
    """

    starts: np.ndarray
    latent: np.ndarray
    count_offsets: np.ndarray
    totals: np.ndarray
    prior: EmissionPrior


@leaf
def get_pair_count(pairs: EmissionArrays, word: int, latent: int) -> int:
    """Returns how often ``latent`` emitted ``word``."""
    low, high = pairs.starts[word], pairs.starts[word + 1]
    if low == high:
        return 0
    index = find_upper_bound(pairs.latent, low, high, latent - 1)
    count = pairs.count_offsets[index + 1] - pairs.count_offsets[index]
    return count if pairs.latent[index] == latent else 0


@leaf
def compute_emission(pairs: EmissionArrays, word: int, latent: int) -> float:
    """Returns P(word | latent)."""
    count = get_pair_count(pairs, word, latent)
    return smooth_emission(pairs.prior, word, latent, count, pairs.totals[latent])


@kernel
def _compute_probabilities(
    pairs: EmissionArrays, words: np.ndarray, latent_words: np.ndarray
) -> np.ndarray:
    result = np.empty(len(words))
    for i in range(len(words)):
        result[i] = compute_emission(pairs, words[i], latent_words[i])
    return result


class Emission:
    """P(w | h) = (c(w, h) + alpha P_unigram(w) + beta [w = h]) / (c(h) + alpha + beta).

    Sentence ends are not latent: ``</s>`` emits itself, and nothing else emits it.

    Args:
        words: The observed word of each counted pair, sorted.
        latent: Its latent word, sorted within each observed word.
        counts: Its count.
        vocab_size: The size of the vocabulary.
        alpha: The strength of the unigram prior.
        beta: The strength of the prior on the word itself.
    """

    def __init__(
        self,
        words: np.ndarray,
        latent: np.ndarray,
        counts: np.ndarray,
        vocab_size: int,
        alpha: float,
        beta: float,
    ) -> None:
        self.words, self.latent, self.counts = words, latent, counts
        self.prior = create_emission_prior(
            np.bincount(words, counts, vocab_size), alpha, beta
        )
        self.totals = np.bincount(latent, counts, vocab_size).astype(np.int64)
        self.pairs = EmissionArrays(
            np.searchsorted(words, np.arange(vocab_size + 1)),
            make_read_only(latent, np.int32),
            compute_row_splits(counts),
            self.totals,
            self.prior,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_record, (self.to_record(),)

    @classmethod
    def from_assignment(
        cls, corpus: Corpus, latent: np.ndarray, alpha: float, beta: float
    ) -> Emission:
        """Counts the pairs of observed and ``latent`` words in ``corpus``."""
        vocab_size, is_word = len(corpus.vocab), corpus.tokens != EOS
        keys = corpus.tokens[is_word].astype(np.int64) * vocab_size + latent[is_word]
        keys, pair_counts = np.unique(keys, return_counts=True)
        words, latent, counts = (
            array.astype(np.int32) for array in (*divmod(keys, vocab_size), pair_counts)
        )
        return cls(words, latent, counts, vocab_size, alpha, beta)

    def compute_probabilities(
        self, words: np.ndarray, latent_words: np.ndarray
    ) -> np.ndarray:
        """Returns P(words[i] | latent_words[i]). The ids are not validated."""
        return _compute_probabilities(
            self.pairs, words.astype(np.int32), latent_words.astype(np.int32)
        )

    def marginalize(self, weights: np.ndarray) -> np.ndarray:
        """Returns the sum over h of ``weights[h]`` P(w | h), for every w."""
        alpha, beta, unigram = self.prior
        scaled = weights / (self.totals + alpha + beta)
        scaled[:UNK] = 0
        result = np.bincount(self.words, self.counts * scaled[self.latent], len(scaled))
        result += alpha * scaled.sum() * unigram + beta * scaled
        result[BOS], result[EOS] = 0, weights[EOS]
        return result

    @cached_property
    def _sampling_arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The training tokens by latent word, their offsets, and the unigram CDF."""
        order = np.argsort(self.latent, kind="stable")
        tokens = np.repeat(self.words[order], self.counts[order])
        unigram = np.cumsum(self.prior.unigram)
        return tokens, compute_row_splits(self.totals), unigram / unigram[-1]

    def draw(self, latent_words: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Samples an observed word for each of ``latent_words``."""
        tokens, starts, unigram_cdf = self._sampling_arrays
        alpha, beta, _ = self.prior
        totals, words = self.totals[latent_words], latent_words.copy()
        point = rng.random(len(latent_words)) * (totals + alpha + beta)
        is_from_counts = point < totals
        offsets = point[is_from_counts].astype(np.int64)
        words[is_from_counts] = tokens[starts[latent_words[is_from_counts]] + offsets]
        is_from_unigram = (point >= totals + beta) & (latent_words != EOS)
        quantiles = rng.random(is_from_unigram.sum())
        words[is_from_unigram] = np.searchsorted(unigram_cdf, quantiles, side="right")
        return words

    def to_record(self) -> Record:
        """Returns the counts and the prior's strengths."""
        alpha, beta, unigram = self.prior
        settings = {"size": len(unigram), "alpha": alpha, "beta": beta}
        arrays = {"words": self.words, "latent": self.latent, "counts": self.counts}
        return Record("emission", settings, arrays)

    @classmethod
    def from_record(cls, record: Record) -> Emission:
        """Returns the emission that :meth:`to_record` serialized."""
        arrays, settings = record.arrays, record.settings
        pairs = arrays["words"], arrays["latent"], arrays["counts"]
        return cls(*pairs, settings["size"], settings["alpha"], settings["beta"])
