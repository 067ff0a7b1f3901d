"""An instance's emissions, truncated so that a sum over latent words is short.

Each observed word w keeps its exact P(w | h) for a few latent words h. The remaining
mass of each h, ``residual[h]``, is spread over the words by one shared
``residual_distribution``. The result is again a normalized P(w | h), and the sum over
all h needs only the expectation of ``residual`` under the transitions.
"""

from typing import NamedTuple

import numpy as np

from lwrnnlm_plugin.core.symbols import BOS, EOS, UNK
from lwrnnlm_plugin.lm.latent.emission import Emission


class Shortlist(NamedTuple):
    """The kept pairs, sorted by observed word. The pair (w, w) comes first for w.

    Attributes:
        starts: Word ``w`` has the pairs ``starts[w]`` up to ``starts[w + 1]``.
        latent: The latent word of each pair.
        probabilities: P(w | h) for each pair.
        residual: For each latent word, the emission mass outside the pairs.
        residual_distribution: For each observed word, its fraction of that mass.
    """

    starts: np.ndarray
    latent: np.ndarray
    probabilities: np.ndarray
    residual: np.ndarray
    residual_distribution: np.ndarray


def _select_pairs(
    emission: Emission, shortlist_size: int
) -> tuple[np.ndarray, np.ndarray]:
    vocab_size = len(emission.totals)
    if shortlist_size >= vocab_size - UNK:
        words, latent = np.indices([vocab_size - UNK] * 2).reshape(2, -1) + UNK
        priority = np.zeros(len(words))
    else:
        words, latent = emission.words, emission.latent
        priority = emission.counts.astype(np.float64)
    is_different, all_words = words != latent, np.arange(vocab_size)
    words = np.append(all_words, words[is_different])
    latent = np.append(all_words, latent[is_different])
    priority = np.append(np.full(vocab_size, np.inf), priority[is_different])
    # Ties in count go to the rarer latent word, which is more informative.
    order = np.lexsort((emission.totals[latent], -priority, words))
    words, latent = words[order], latent[order]
    ranks = np.arange(len(words)) - np.searchsorted(words, all_words)[words]
    keep = ranks < shortlist_size
    return words[keep], latent[keep].astype(np.int32)


def build_shortlist(
    emission: Emission, shortlist_size: int, classes: np.ndarray | None = None
) -> Shortlist:
    """Keeps the most frequent latent words of each observed word.

    Args:
        emission: The instance's emissions.
        shortlist_size: The maximum number of latent words for one observed word.
        classes: A class for each latent word. ``residual`` is then made equal within
            each class, so that a class-factored network computes its expectation
            cheaply.
    """
    vocab_size = len(emission.totals)
    words, latent = _select_pairs(emission, shortlist_size)
    probabilities = emission.compute_probabilities(words, latent)
    latent_counts = emission.totals + 0.01
    kept_mass = np.bincount(latent, probabilities, vocab_size)
    dropped_mass = emission.marginalize(latent_counts)
    dropped_mass -= np.bincount(words, latent_counts[latent] * probabilities)
    dropped_mass[:UNK] = 0
    pooled = dropped_mass.clip(0) + 1e-12 * emission.prior.unigram
    if classes is not None:
        latent_counts[:UNK] = 0
        class_counts = np.bincount(classes, latent_counts).clip(1e-12)
        kept_counts = np.bincount(classes, latent_counts * kept_mass)
        class_mass = (kept_counts / class_counts)[classes]
        # A sentence end emits only itself, so its whole class must keep everything.
        class_mass[classes == classes[EOS]] = 1
        probabilities *= (class_mass / kept_mass)[latent]
        kept_mass = class_mass
    probabilities[words == BOS] = 0
    starts = np.searchsorted(words, np.arange(vocab_size + 1))
    residual = (1 - kept_mass).clip(0)
    return Shortlist(starts, latent, probabilities, residual, pooled / pooled.sum())
