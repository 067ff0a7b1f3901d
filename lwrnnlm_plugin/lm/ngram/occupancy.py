"""The stationary distribution of a back-off model over its states and n-grams.

Pruning needs each history's probability. The chain rule over lower orders gives wrong
ones for Kneser-Ney and Pitman-Yor models, whose lower orders are not relative
frequencies (Chelba et al. 2010). Here, the occupancy of a state or an n-gram is its
relative frequency in an infinite sample from the model, found by power iteration.
"""

import numpy as np

from lwrnnlm_plugin.core.jit import native
from lwrnnlm_plugin.core.symbols import EOS
from lwrnnlm_plugin.lm.ngram.model import NgramModel
from lwrnnlm_plugin.lm.ngram.queries import NgramArrays
from lwrnnlm_plugin.lm.ngram.trie import (
    PREFETCH_DISTANCE,
    ROOT,
    Trie,
    get_next_state,
    prefetch_suffix,
)

_TOLERANCE = 2e-3
_MAX_ITERATIONS = 60


@native
def _distribute_state_mass(
    trie: Trie,
    probabilities: np.ndarray,
    backoff_weights: np.ndarray,
    state_mass: np.ndarray,
    ngram_occupancy: np.ndarray,
) -> None:
    """Fills ``ngram_occupancy``, and adds backed-off mass to ``state_mass``.

    Histories are visited from long to short. Until its history is visited, an n-gram's
    entry accumulates the mass that it loses to longer n-grams with the same last word.
    """
    for node in range(len(state_mass) - 1, -1, -1):
        backoff_mass = state_mass[node] * backoff_weights[node]
        for child in range(trie.children[node], trie.children[node + 1]):
            prefetch_suffix(trie, ngram_occupancy, child - PREFETCH_DISTANCE)
            remaining = state_mass[node]
            if child < len(state_mass):
                remaining -= ngram_occupancy[child]
            ngram_occupancy[child] = probabilities[child] * max(remaining, 0.0)
            if node != ROOT:
                excluded = backoff_mass
                history = trie.suffix[node]
                ngram = trie.suffix[child]
                while ngram < trie.children[history]:
                    excluded *= backoff_weights[history]
                    history = trie.suffix[history]
                ngram_occupancy[ngram] += excluded
        if node != ROOT:
            state_mass[trie.suffix[node]] += backoff_mass


@native
def _accumulate_state_occupancy(
    arrays: NgramArrays, ngram_occupancy: np.ndarray, state_occupancy: np.ndarray
) -> None:
    trie = arrays.trie
    for node in range(1, len(ngram_occupancy)):
        prefetch_suffix(trie, state_occupancy, node + PREFETCH_DISTANCE)
        state = arrays.start if trie.word[node] == EOS else get_next_state(trie, node)
        state_occupancy[state] += ngram_occupancy[node]


@native
def _update_state_occupancy(
    state_occupancy: np.ndarray, next_occupancy: np.ndarray, total: float
) -> float:
    """Moves toward ``next_occupancy / total``, and returns the L1 distance to it."""
    change = 0.0
    for node in range(len(state_occupancy)):
        target = next_occupancy[node] / total
        change += abs(target - state_occupancy[node])
        # Damping makes the iteration converge on periodic models too.
        state_occupancy[node] = 0.9 * target + 0.1 * state_occupancy[node]
    return change


def compute_state_occupancy(
    model: NgramModel, ngram_occupancy: np.ndarray
) -> np.ndarray:
    """Returns how often each state is entered, given how often each n-gram is used."""
    state_occupancy = np.zeros(len(model.backoff))
    _accumulate_state_occupancy(model.arrays, ngram_occupancy, state_occupancy)
    return state_occupancy


def compute_ngram_occupancy(model: NgramModel) -> np.ndarray:
    """Returns the fraction of tokens whose longest listed n-gram is each node."""
    probabilities, backoff_weights = np.exp(model.logp), np.exp(model.backoff)
    state_occupancy, scratch = np.zeros((2, len(backoff_weights)))
    ngram_occupancy = np.empty(len(probabilities))
    state_occupancy[ROOT] = 1
    for _ in range(_MAX_ITERATIONS):
        ngram_occupancy[: len(backoff_weights)], scratch[:] = 0, state_occupancy
        _distribute_state_mass(
            model.trie, probabilities, backoff_weights, scratch, ngram_occupancy
        )
        scratch[:] = 0
        _accumulate_state_occupancy(model.arrays, ngram_occupancy, scratch)
        total = scratch.sum()
        if _update_state_occupancy(state_occupancy, scratch, total) < _TOLERANCE:
            break
    ngram_occupancy /= total
    return ngram_occupancy
