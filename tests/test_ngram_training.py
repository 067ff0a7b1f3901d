"""Counting and smoothing, against direct definitions and published figures."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
from fixtures import PlainArpa, toy_sentences

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin.core.jit import create_kernel_rng
from lwrnnlm_plugin.core.symbols import BOS
from lwrnnlm_plugin.lm.ngram import pitman_yor, restaurants
from lwrnnlm_plugin.lm.ngram.counting import count_ngrams
from lwrnnlm_plugin.lm.ngram.hyperparameters import resample_hyperparameters
from lwrnnlm_plugin.lm.ngram.trie import list_ngrams


@pytest.mark.parametrize("order", [*range(1, 7), 9])
def test_counts_match_a_counter(order):
    rng = np.random.default_rng(order)
    corpus = lwrnnlm.read_corpus([*toy_sentences(rng, 80, 5), ""], keep_blank=True)
    trie, direct, _ = count_ngrams(corpus, order)
    seen, longest = set(), Counter()
    for sentence in corpus.sentences():
        ids = tuple(corpus.vocab.ids(["<s>", *sentence, "</s>"]))
        for end in range(2, len(ids) + 1):
            longest[ids[max(0, end - order) : end]] += 1
            seen.update(ids[start:end] for start in range(max(0, end - order), end - 1))
    ngrams = [()] + [
        tuple(row) for n in range(1, order + 1) for row in list_ngrams(trie, n)
    ]
    assert ngrams == sorted(ngrams, key=lambda ngram: (len(ngram), ngram))
    assert set(ngrams[trie.get_level(1).stop :]) == seen
    assert {ngram: n for ngram, n in zip(ngrams, direct, strict=True) if n} == longest
    assert [ngrams[node] for node in trie.suffix] == [ngram[1:] for ngram in ngrams]


@pytest.mark.parametrize("smoothing", ["mkn", "hpy"])
@pytest.mark.parametrize("order", [*range(1, 7), 9])
@pytest.mark.parametrize("sentences", [1, 60])
def test_every_written_history_sums_to_one(tmp_path, smoothing, order, sentences):
    text = toy_sentences(np.random.default_rng(order), sentences, 6)
    lwrnnlm.train_ngram(text, order, smoothing).save(tmp_path / "m.arpa")
    np.testing.assert_allclose(
        PlainArpa(tmp_path / "m.arpa").history_sums(), 1, atol=1e-5
    )


def test_penn_treebank_perplexities_match_the_paper(penn):
    model = lwrnnlm.train_ngram(penn["train"], 5)
    valid, test = (lwrnnlm.perplexity(model, penn[name]) for name in ("valid", "test"))
    assert (valid.ppl, test.ppl) == pytest.approx((148.0, 141.2), abs=0.1)
    assert (test.tokens, test.oovs) == (82_430, 0)


def test_pitman_yor_has_lower_perplexity_than_kneser_ney(penn):
    corpus = lwrnnlm.read_corpus(penn["train"][:6000])
    mkn, hpy = (
        lwrnnlm.perplexity(lwrnnlm.train_ngram(corpus, 3, name), penn["valid"]).ppl
        for name in ("mkn", "hpy")
    )
    assert 0.95 * mkn < hpy < mkn


def compute_generalized_stirling(customers, tables, discount):
    """Returns the total weight of all seatings of ``customers`` at ``tables``."""
    if tables > customers or tables <= 0:
        return float(customers == tables)
    existing_table_weight = (
        customers - 1 - tables * discount
    ) * compute_generalized_stirling(customers - 1, tables, discount)
    return (
        compute_generalized_stirling(customers - 1, tables - 1, discount)
        + existing_table_weight
    )


def create_empty_franchise(text, order):
    corpus = lwrnnlm.read_corpus(text)
    counts = count_ngrams(corpus, order)
    rng = create_kernel_rng(np.random.default_rng(0))
    seating = np.zeros((len(counts.direct), 5), np.int32)
    franchise = restaurants.create_franchise(
        seating, order, len(corpus.vocab), len(corpus.tokens)
    )
    return franchise, counts, rng


def test_table_counts_follow_their_exact_posterior():
    franchise, counts, rng = create_empty_franchise(["a a a a a a"], 1)
    discount, strength = franchise.discount[0], franchise.strength[0] = 0.6, 1.5
    pitman_yor._run_sweep(franchise, counts, True, rng)
    actual = np.zeros(7)
    for _ in range(20_000):
        pitman_yor._run_sweep(franchise, counts, False, rng)
        actual[franchise.seating[-1, restaurants.TABLES]] += 1
    # The sentence end has one more table in the same restaurant.
    expected = [
        compute_generalized_stirling(6, t, discount)
        * franchise.base**t
        * math.prod(strength + i * discount for i in range(t + 1))
        for t in range(7)
    ]
    np.testing.assert_allclose(
        actual / actual.sum(), expected / np.sum(expected), atol=0.015
    )


def test_sampled_discount_and_strength_follow_their_exact_posterior():
    franchise, counts, rng = create_empty_franchise(["a a a a a a a a b b b c d"], 1)
    pitman_yor._run_sweep(franchise, counts, True, rng)
    tables = int(franchise.seating[0, restaurants.TOTAL_TABLES])
    sizes = []
    for bin_index in franchise.seating[:, restaurants.FIRST_BIN]:
        while bin_index:
            size, count, bin_index = franchise.bins[bin_index]
            sizes += [size] * count
    d, s = np.meshgrid(np.arange(0.005, 1, 0.01), np.arange(0.01, 20, 0.02))
    density = np.exp(-s) * np.prod([s + i * d for i in range(1, tables)], axis=0)
    density /= np.prod([s + i for i in range(1, 14)], axis=0)
    for j in itertools.chain.from_iterable(range(1, size) for size in sizes):
        density *= j - d
    orders = np.sign(np.arange(len(franchise.seating))).astype(np.int8)
    generator, draws = np.random.default_rng(0), []
    for _ in range(2000):
        resample_hyperparameters(franchise, orders, generator)
        draws.append((franchise.discount[0], franchise.strength[0]))
    expected = [np.average(grid, weights=density) for grid in (d, s)]
    np.testing.assert_allclose(np.mean(draws, axis=0), expected, rtol=0.08)


@pytest.mark.parametrize("max_singleton_order", [1, 2, 3])
def test_omitting_singletons_preserves_other_counts(toy_corpus, max_singleton_order):
    trie, direct, unlisted = count_ngrams(toy_corpus, 4, max_singleton_order)
    seen = Counter(
        tuple(ids[i : i + n])
        for sentence in np.split(toy_corpus.tokens, toy_corpus.offsets[1:-1])
        for ids in [[BOS, *sentence.tolist()]]
        for n in range(1, 5)
        for i in range(len(ids) - n + 1)
    )
    dropped = {
        ngram
        for ngram, n in seen.items()
        if n == 1 and len(ngram) > max_singleton_order
    }
    ngrams = [
        (),
        *(tuple(row) for n in range(1, 5) for row in list_ngrams(trie, n).tolist()),
    ]
    assert {ngram for ngram in ngrams if len(ngram) > 1} == {
        ngram for ngram in seen if ngram[1:]
    } - dropped
    omitted_counts = Counter(ngram[:-1] for ngram in dropped)
    assert unlisted.tolist() == [
        omitted_counts[ngram] for ngram in ngrams[: len(unlisted)]
    ]
    longer = Counter()
    for ngram in ngrams[trie.levels[2] :]:
        longer[ngram[1:]] += seen[ngram]
    assert direct[2:].tolist() == [seen[ngram] - longer[ngram] for ngram in ngrams[2:]]
