"""Re-estimating the probabilities of a fixed set of n-grams from their occupancy.

A lower order is used only for words that the longer history does not list, so its
events are a censored sample. EM imputes the censored part, and the result minimizes the
KL divergence from the model that produced the occupancy (the objective of Suresh et al.
2021, "Approximating probabilistic models as weighted finite automata").
"""

import numpy as np

from lwrnnlm_plugin.core.jit import native
from lwrnnlm_plugin.lm.ngram.model import NgramModel
from lwrnnlm_plugin.lm.ngram.normalization import build_normalized_model
from lwrnnlm_plugin.lm.ngram.occupancy import compute_state_occupancy
from lwrnnlm_plugin.lm.ngram.trie import PREFETCH_DISTANCE, ROOT, Trie, prefetch_suffix

_ITERATIONS = 10
# The weight of the initial probabilities, which matter only where occupancy is zero.
_PRIOR_WEIGHT = 1e-13


@native
def _compute_backoff_mass(trie: Trie, occupancy: np.ndarray, mass: np.ndarray) -> None:
    """Replaces each state's occupancy in ``mass`` by the mass on its back-off arc."""
    for node in range(len(mass) - 1, 0, -1):
        for child in range(trie.children[node], trie.children[node + 1]):
            mass[node] -= occupancy[child]
        mass[node] = max(mass[node], 0.0)
        mass[trie.suffix[node]] += mass[node]
    mass[ROOT] = 0


@native
def _run_em_step(
    trie: Trie,
    occupancy: np.ndarray,
    backoff_mass: np.ndarray,
    probabilities: np.ndarray,
    censored_counts: np.ndarray,
) -> None:
    """Updates ``probabilities`` in place. ``censored_counts`` must start at zero."""
    for node in range(len(backoff_mass) - 1, -1, -1):
        first, end = trie.children[node], trie.children[node + 1]
        total, unlisted_mass = backoff_mass[node] + _PRIOR_WEIGHT, 1.0
        for child in range(first, end):
            prefetch_suffix(trie, probabilities, child - PREFETCH_DISTANCE)
            prefetch_suffix(trie, censored_counts, child - PREFETCH_DISTANCE)
            imputed = probabilities[child] * (censored_counts[child] + _PRIOR_WEIGHT)
            probabilities[child] = occupancy[child] + imputed
            total += probabilities[child]
            unlisted_mass -= probabilities[trie.suffix[child]]
        draw_count = backoff_mass[node] / max(unlisted_mass, 1e-9)
        for child in range(first, end):
            probabilities[child] /= total
            censored_counts[trie.suffix[child]] += draw_count


def reestimate_model(model: NgramModel, occupancy: np.ndarray) -> NgramModel:
    """Returns a model with the same n-grams and re-estimated probabilities.

    Args:
        model: The initial model. It lists the suffix of each of its n-grams.
        occupancy: The fraction of tokens whose longest listed n-gram is each node.
    """
    backoff_mass = compute_state_occupancy(model, occupancy)
    _compute_backoff_mass(model.trie, occupancy, backoff_mass)
    probabilities = np.exp(model.logp, dtype=np.float64)
    censored_counts = np.empty(len(occupancy))
    for _ in range(_ITERATIONS):
        censored_counts[:] = 0
        _run_em_step(
            model.trie, occupancy, backoff_mass, probabilities, censored_counts
        )
    with np.errstate(divide="ignore"):
        logp = np.log(probabilities)
    return build_normalized_model(model.vocab, model.trie, logp, model.settings)
