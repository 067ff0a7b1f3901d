"""Gibbs sampling of latent paths under one trained LW instance.

The parameters are frozen here, so the sampler is exact. As in training, each token's
value is chosen among a few proposed candidates and its current one.
"""

import numpy as np

from lwrnnlm_plugin.core.jit import (
    hash_splitmix64,
    kernel,
    leaf,
    sample_categorical,
    sample_uniform,
)
from lwrnnlm_plugin.core.jobs import run_spans
from lwrnnlm_plugin.core.symbols import EOS, MAX_ORDER
from lwrnnlm_plugin.lm.latent.emission import (
    EmissionArrays,
    compute_emission,
    get_pair_count,
    smooth_emission,
)
from lwrnnlm_plugin.lm.latent.instance import Instance
from lwrnnlm_plugin.lm.ngram.queries import (
    NgramArrays,
    find_upper_bound,
    sample_word,
    score_word,
)
from lwrnnlm_plugin.text.corpus import Corpus

_DRAWS = 5
# The proposal is a mixture of the latent words that emitted this word in training, the
# transition distribution, and the observed word itself.
_EMISSION_WEIGHT, _TRANSITION_WEIGHT = 0.75, 0.2


@leaf
def _sample_proposal(
    ngram: NgramArrays,
    cumulative: np.ndarray,
    pairs: EmissionArrays,
    word: int,
    backoff_chain: np.ndarray,
    rng: np.ndarray,
) -> int:
    point, low, high = sample_uniform(rng), pairs.starts[word], pairs.starts[word + 1]
    if point < _TRANSITION_WEIGHT:
        return sample_word(ngram.trie, cumulative, backoff_chain, rng)
    if point >= _TRANSITION_WEIGHT + _EMISSION_WEIGHT or low == high:
        return word
    offsets = pairs.count_offsets
    token = offsets[low] + int(sample_uniform(rng) * (offsets[high] - offsets[low]))
    return pairs.latent[find_upper_bound(offsets, low + 1, high + 1, token) - 1]


@leaf
def _compute_candidate_weight(
    ngram: NgramArrays,
    pairs: EmissionArrays,
    node: int,
    word: int,
    path: np.ndarray,
    position: int,
) -> float:
    """Returns (Equation 4) / q for ``path[position]``, in n-gram state ``node``."""
    latent = path[position]
    if latent <= EOS:
        return 0.0
    count = get_pair_count(pairs, word, latent)
    offsets = pairs.count_offsets
    word_count = offsets[pairs.starts[word + 1]] - offsets[pairs.starts[word]]
    logp, node = score_word(ngram, node, latent)
    emitter_fraction = count / word_count if word_count else 1.0 * (latent == word)
    proposal = _TRANSITION_WEIGHT * np.exp(logp) + _EMISSION_WEIGHT * emitter_fraction
    proposal += (1 - _TRANSITION_WEIGHT - _EMISSION_WEIGHT) * (latent == word)
    for j in range(position + 1, position + len(ngram.trie.levels) - 2):
        score, node = score_word(ngram, node, path[j])
        logp += score
        if path[j] == EOS:
            break
    emission = smooth_emission(pairs.prior, word, latent, count, pairs.totals[latent])
    return emission * np.exp(logp) / proposal


@kernel
def _sample_best_paths(
    ngram: NgramArrays,
    cumulative: np.ndarray,
    pairs: EmissionArrays,
    words: np.ndarray,
    offsets: np.ndarray,
    keys: np.ndarray,
    seeds: np.ndarray,
    path: np.ndarray,
    best: np.ndarray,
) -> None:
    """Sweeps ``path`` once per seed, and leaves each sentence's best in ``best``."""
    rng, backoff_chain = np.zeros(1, np.uint64), np.empty(MAX_ORDER + 1, np.int32)
    candidates, weights = np.empty(_DRAWS + 1, np.int32), np.empty(_DRAWS + 1)
    for sentence in range(len(offsets) - 1):
        first, end, best_logp = offsets[sentence], offsets[sentence + 1], -np.inf
        for seed in seeds:
            node, joint_logp = ngram.start, 0.0
            for position in range(first, end - 1):
                word = words[position]
                candidates[0] = path[position]
                has_alternatives = False
                rng[0] = hash_splitmix64(keys[position]) + seed
                for i in range(1, _DRAWS + 1):
                    backoff_chain[0] = node
                    candidates[i] = _sample_proposal(
                        ngram, cumulative, pairs, word, backoff_chain, rng
                    )
                    has_alternatives |= candidates[i] != candidates[0]
                for i in range(_DRAWS + 1 if has_alternatives else 0):
                    first_equal = 0
                    while candidates[first_equal] != candidates[i]:
                        first_equal += 1
                    path[position] = candidates[i]
                    if first_equal < i:
                        weights[i] = weights[first_equal]
                    else:
                        weights[i] = _compute_candidate_weight(
                            ngram, pairs, node, word, path, position
                        )
                choice = 0
                if has_alternatives:
                    choice = sample_categorical(weights, _DRAWS + 1, rng)
                latent = path[position] = candidates[choice]
                score, node = score_word(ngram, node, latent)
                joint_logp += score + np.log(compute_emission(pairs, word, latent))
            joint_logp += score_word(ngram, node, words[end - 1])[0]
            if joint_logp > best_logp:
                best_logp = joint_logp
                for position in range(first, end):
                    best[position] = path[position]


def sample_best_paths(
    instance: Instance,
    corpus: Corpus,
    path: np.ndarray,
    keys: np.ndarray,
    sweeps: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Returns each sentence's most probable of ``sweeps`` Gibbs samples (Equation 6).

    Args:
        instance: Its n-gram and its emissions are used.
        corpus: The observed words.
        path: The initial latent words, as int32. The last sample overwrites them.
        keys: An int64 for each token, distinct within a sentence. With ``rng``, they
            determine a sentence's random numbers independently of other sentences.
        sweeps: The number of samples.
        rng: The source of one seed for each sweep.
    """
    seeds, best = rng.integers(2**64, size=sweeps, dtype=np.uint64), path.copy()
    ngram = instance.ngram
    model = ngram.arrays, ngram.cumulative_probabilities, instance.emission.pairs
    words = np.require(corpus.tokens, requirements="W")

    def sample_sentences(first: int, end: int) -> None:
        _sample_best_paths(
            *model, words, corpus.offsets[first : end + 1], keys, seeds, path, best
        )

    run_spans(sample_sentences, 0, len(corpus), grain=200)
    return best
