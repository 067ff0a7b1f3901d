"""The collapsed Gibbs sampler that trains a latent words model.

The paper's Equation 4 scores every word of the vocabulary at every token. Here a few
candidates are sampled from a cheap proposal q that excludes the token, the current
value is added to them, and one is chosen in proportion to (Equation 4) / q. That step
leaves Equation 4 invariant for any q.
"""

from typing import Any, NamedTuple

import numpy as np

from lwrnnlm_plugin.core.jit import leaf, sample_categorical, sample_uniform
from lwrnnlm_plugin.core.symbols import BOS, EOS, UNK
from lwrnnlm_plugin.lm.latent.count_table import (
    CountTable,
    extend_key,
    find_or_insert_row,
    find_row,
    prefetch_row,
)
from lwrnnlm_plugin.lm.latent.emission import EmissionPrior, smooth_emission
from lwrnnlm_plugin.lm.ngram.restaurants import (
    CUSTOMERS,
    Franchise,
    add_customer,
    compute_predictive_probability,
    remove_customer,
)
from lwrnnlm_plugin.lm.ngram.trie import ROOT

# The proposal is a mixture. It copies the latent word from another position that has
# the same observed word on the left, in the middle or on the right; or it takes the
# observed word itself; or it samples a word uniformly.
_LEFT, _MIDDLE, _RIGHT = range(3)
_COPY_WEIGHTS = (0.13, 0.66, 0.13)
_IDENTITY_WEIGHT, _UNIFORM_WEIGHT = 0.05, 0.03
# More rows than one position can insert into the count table.
_MIN_FREE_ROWS = 100


class ChainText(NamedTuple):
    """The training text, with ``<s>`` before each sentence.

    Attributes:
        words: The observed words.
        latent: The latent words, which the sampler changes.
        starts: Word ``w`` is observed at ``positions[starts[w] : starts[w + 1]]``.
        positions: The text positions, sorted by observed word.
        totals: How often each latent word occurs.
    """

    words: np.ndarray
    latent: np.ndarray
    starts: np.ndarray
    positions: np.ndarray
    totals: np.ndarray


@leaf
def _get_depth(franchise: Franchise, latent: np.ndarray, position: int) -> int:
    """Returns the history length of the n-gram that ends at ``position``."""
    depth = 0
    while depth + 1 < len(franchise.discount) and latent[position - depth] != BOS:
        depth += 1
    return depth


@leaf
def _set_path(
    franchise: Franchise, table: CountTable, latent: np.ndarray, position: int
) -> int:
    """Sets ``franchise.path`` to the n-gram at ``position``; returns its depth."""
    depth, path = _get_depth(franchise, latent, position), franchise.path
    path[0, 0], path[1, 0] = 1 + latent[position], ROOT
    dish_key, restaurant_key = extend_key(np.uint64(0), latent[position]), np.uint64(0)
    for k in range(1, depth + 1):
        word = latent[position - k]
        dish_key = extend_key(dish_key, word)
        restaurant_key = extend_key(restaurant_key, word)
        path[0, k] = find_or_insert_row(table, dish_key, k + 1)
        path[1, k] = find_or_insert_row(table, restaurant_key, k) if k > 1 else 1 + word
    return depth


@leaf
def _multiply_transitions(
    franchise: Franchise,
    table: CountTable,
    latent: np.ndarray,
    position: int,
    last: int,
) -> float:
    """Multiplies the latent words' probabilities from ``position`` to ``last``."""
    product = 1.0
    # One position's dishes are the next one's restaurants; `path` carries them over.
    for j in range(position - 1, last + 1):
        key, dish, restaurant = extend_key(np.uint64(0), latent[j]), 1 + latent[j], ROOT
        depth, probability = _get_depth(franchise, latent, j), franchise.base
        for k in range(depth + (j >= position or depth + 1 < len(franchise.discount))):
            if k and dish != table.empty_row:
                key = extend_key(key, latent[j - k])
                is_absent = j >= position and restaurant == table.empty_row
                dish = table.empty_row if is_absent else find_row(table, key)
            if j >= position and restaurant != table.empty_row:
                probability = compute_predictive_probability(
                    franchise, k, dish, restaurant, probability
                )
            restaurant, franchise.path[0, k] = franchise.path[0, k], dish
        if j >= position:
            product *= probability
    return product


@leaf
def _compute_pair_key(text: ChainText, position: int, side: int, latent: int) -> Any:
    word = text.words[position + side - _MIDDLE]
    return extend_key(extend_key(np.uint64(side + 1) << np.uint64(40), word), latent)


@leaf
def _update_pair_counts(
    text: ChainText, table: CountTable, position: int, increment: int
) -> None:
    text.totals[text.latent[position]] += increment
    for side in range(3):
        key = _compute_pair_key(text, position, side, text.latent[position])
        table.seating[find_or_insert_row(table, key, 0), CUSTOMERS] += increment


@leaf
def _sample_proposal(text: ChainText, position: int, rng: np.ndarray) -> int:
    """Samples from q. The result may be ``<s>`` or ``</s>``, which callers discard."""
    point = sample_uniform(rng)
    for side in range(3):
        point -= _COPY_WEIGHTS[side]
        if point < 0:
            anchor = position + side - _MIDDLE
            word = text.words[anchor]
            low, high = text.starts[word], text.starts[word + 1]
            if high - low == 1:
                return EOS
            source = text.positions[low + int(sample_uniform(rng) * (high - low - 1))]
            if source == anchor:
                source = text.positions[high - 1]
            return text.latent[source + position - anchor]
    if point < _IDENTITY_WEIGHT:
        return text.words[position]
    return UNK + int(sample_uniform(rng) * (len(text.totals) - UNK))


@leaf
def _evaluate_proposal(
    text: ChainText, table: CountTable, position: int, latent: int
) -> float:
    """Returns q(latent), once the counts of ``position`` have been removed."""
    total = _IDENTITY_WEIGHT * (latent == text.words[position])
    total += _UNIFORM_WEIGHT / (len(text.totals) - UNK)
    for side in range(3):
        key = _compute_pair_key(text, position, side, latent)
        count = table.seating[find_row(table, key), CUSTOMERS]
        if count:
            word = text.words[position + side - _MIDDLE]
            other_count = text.starts[word + 1] - text.starts[word] - 1
            total += _COPY_WEIGHTS[side] * count / other_count
    return total


@leaf
def _prefetch_candidate(
    franchise: Franchise, table: CountTable, text: ChainText, position: int, last: int
) -> None:
    """Prefetches the rows that scoring the latent word at ``position`` reads."""
    latent = text.latent
    for side in range(3):
        prefetch_row(table, _compute_pair_key(text, position, side, latent[position]))
    for j in range(position, last + 1):
        key = extend_key(np.uint64(0), latent[j])
        for k in range(1, _get_depth(franchise, latent, j) + 1):
            key = extend_key(key, latent[j - k])
            if k >= j - position:
                prefetch_row(table, key)


@leaf
def _collect_candidates(
    text: ChainText,
    position: int,
    draws: int,
    candidates: np.ndarray,
    multiplicities: np.ndarray,
    rng: np.ndarray,
) -> int:
    """Fills in the distinct candidates and their multiplicities; returns how many."""
    if not draws:
        for i in range(len(text.totals) - UNK):
            candidates[i], multiplicities[i] = UNK + i, 1
        return len(text.totals) - UNK
    # Sampling all candidates first lets their cache misses overlap.
    candidates[0] = text.latent[position]
    for i in range(1, draws + 1):
        candidates[i] = _sample_proposal(text, position, rng)
    count = 0
    for i in range(draws + 1):
        candidate, slot = candidates[i], 0
        while slot < count and candidates[slot] != candidate:
            slot += 1
        if slot < count:
            multiplicities[slot] += 1
        elif candidate > EOS:
            candidates[count], multiplicities[count] = candidate, 1
            count += 1
    return count


@leaf
def add_positions(
    franchise: Franchise,
    table: CountTable,
    text: ChainText,
    first: int,
    end: int,
    rng: np.ndarray,
) -> int:
    """Adds the counts of the positions from ``first`` to ``end``.

    Returns:
        ``end``, or the position at which ``table`` became full.
    """
    for position in range(first, end):
        if table.free_row_count[0] < _MIN_FREE_ROWS:
            return position
        if text.words[position] != BOS:
            depth = _set_path(franchise, table, text.latent, position)
            add_customer(franchise, depth, rng)
        if text.words[position] > EOS:
            _update_pair_counts(text, table, position, 1)
    return end


@leaf
def resample_positions(
    franchise: Franchise,
    table: CountTable,
    text: ChainText,
    first: int,
    end: int,
    rng: np.ndarray,
    prior: EmissionPrior,
    draws: int,
    candidates: np.ndarray,
    weights: np.ndarray,
) -> int:
    """Resamples the latent words of the positions from ``first`` to ``end``.

    If ``draws`` is 0, every word of the vocabulary is scored, as in the paper.

    Returns:
        ``end``, or the position at which ``table`` became full.
    """
    latent = text.latent
    for position in range(first, end):
        word, current, last = text.words[position], latent[position], position
        if word <= EOS:
            continue
        if table.free_row_count[0] < _MIN_FREE_ROWS:
            return position
        while last + 1 < position + len(franchise.discount) and latent[last] != EOS:
            last += 1
        count = _collect_candidates(text, position, draws, candidates, weights, rng)
        for i in range(count if draws else 0):
            latent[position] = candidates[i]
            _prefetch_candidate(franchise, table, text, position, last)
        latent[position] = current
        _update_pair_counts(text, table, position, -1)
        for j in range(position, last + 1):
            remove_customer(franchise, _set_path(franchise, table, latent, j), rng)
        for i in range(count if count > 1 else 0):
            candidate = latent[position] = candidates[i]
            key = _compute_pair_key(text, position, _MIDDLE, candidate)
            row = find_row(table, key)
            transition = _multiply_transitions(franchise, table, latent, position, last)
            pair_count, total = table.seating[row, CUSTOMERS], text.totals[candidate]
            emission = smooth_emission(prior, word, candidate, pair_count, total)
            weights[i] *= transition * emission
            if draws:
                weights[i] /= _evaluate_proposal(text, table, position, candidate)
        latent[position] = candidates[sample_categorical(weights, count, rng)]
        _update_pair_counts(text, table, position, 1)
        for j in range(position, last + 1):
            add_customer(franchise, _set_path(franchise, table, latent, j), rng)
    return end
