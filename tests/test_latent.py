"""Latent words models against enumeration on tiny cases."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from fixtures import toy_sentences

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin.core.symbols import EOS, UNK
from lwrnnlm_plugin.lm.ensemble_state import EnsembleState
from lwrnnlm_plugin.lm.latent import gibbs, lw_training
from lwrnnlm_plugin.lm.latent.chain import GibbsChain
from lwrnnlm_plugin.lm.latent.lrn_training import infer_latent_text
from lwrnnlm_plugin.lm.latent.path_sampling import sample_best_paths
from lwrnnlm_plugin.lm.latent.window_state import WindowState, create_sampling_ensemble
from lwrnnlm_plugin.lm.ngram import restaurants
from lwrnnlm_plugin.lm.ngram.counting import count_ngrams
from lwrnnlm_plugin.lm.ngram.trie import list_ngrams

SENTENCES = ["w0", "w1 w2", "w2 w0 w0", "w0 w1 w2 w1"]
TINY = lwrnnlm.LwSettings(instances=2, sweeps=3, alpha=8, beta=2)


@pytest.fixture(scope="module")
def corpus():
    return lwrnnlm.read_corpus(toy_sentences(np.random.default_rng(3), 25, 3))


@pytest.fixture(scope="module")
def lw(corpus):
    return lwrnnlm.train_lw(corpus, TINY, workers=1)


@pytest.fixture(scope="module")
def lrn(lw, corpus):
    settings = lwrnnlm.NetworkSettings(hidden_size=16, epochs=3)
    return lwrnnlm.train_lwrnn(lw, corpus, corpus, settings, workers=1)


@pytest.fixture(params=["lw", "lrn"])
def model(request):
    return request.getfixturevalue(request.param)


def compute_emission_matrix(corpus, latent):
    """P(w | h) as [h, w], recounted from an assignment."""
    size = len(corpus.vocab)
    counts, unigram = np.zeros((size, size)), corpus.counts() + 0.5
    np.add.at(counts, (latent, corpus.tokens), 1)
    unigram[:UNK] = 0
    counts[UNK:] += (
        TINY.alpha * unigram / unigram.sum() + TINY.beta * np.eye(size)[UNK:]
    )
    return counts / counts.sum(axis=1, keepdims=True).clip(1e-9)


def enumerate_paths(model, lw, corpus, sentence):
    """Returns every latent path, and its factors as [instance, path, token]."""
    words = model.vocab.encode([sentence]).tokens
    paths = list(itertools.product(range(UNK, len(model.vocab)), repeat=len(words) - 1))
    latent = lwrnnlm.Corpus.from_ids(model.vocab, paths)
    grid = latent.tokens.reshape(len(paths), -1)
    factors = [
        np.exp(instance.transitions.token_scores(latent).reshape(grid.shape))
        * compute_emission_matrix(corpus, source.assignment)[grid, words]
        for instance, source in zip(model.instances, lw.instances, strict=True)
    ]
    return grid, np.array(factors)


@pytest.mark.parametrize("sentence", ["w2 w0 w0", "w1 <unk>"])
def test_path_sampler_frequencies_match_enumeration(lw, corpus, sentence):
    paths, factors = enumerate_paths(lw, lw, corpus, sentence)
    expected = factors[0].prod(axis=1)
    copies, rng = lw.vocab.encode([sentence] * 40_000), np.random.default_rng(0)
    state = copies.tokens.copy()
    sample_best_paths(lw.instances[0], copies, state, np.arange(len(state)), 25, rng)
    actual = Counter(map(tuple, state.reshape(len(copies), -1).tolist()))
    frequencies = np.array([actual[tuple(path)] for path in paths.tolist()]) / len(
        copies
    )
    assert np.abs(frequencies - expected / expected.sum()).sum() / 2 < 0.02


def test_proposal_sampler_matches_the_exact_sampler():
    corpus = lwrnnlm.read_corpus(["a b a", "b a c", "a b"])

    def sample_frequencies(draws):
        chain = GibbsChain(corpus, 2, 1.0, 0.5, np.random.default_rng(draws))
        counts = np.zeros((len(corpus.tokens), len(corpus.vocab)))
        for _ in range(30_000):
            chain.resample_words(draws)
            counts[np.arange(len(counts)), chain.get_latent_words()] += 1
        return counts / 30_000

    np.testing.assert_allclose(sample_frequencies(3), sample_frequencies(0), atol=0.04)


@pytest.mark.parametrize("order", [1, 2, 3, 5, 9])
def test_chain_counts_and_weights_match_a_recount(toy_corpus, order):
    chain = GibbsChain(toy_corpus, order, 1.0, 1.0, np.random.default_rng(order))
    for _ in range(4):
        chain.sweep(5)
    franchise, table, text = chain.franchise, chain.table, chain.text
    trie, direct, _ = count_ngrams(
        replace(toy_corpus, tokens=chain.get_latent_words()), order
    )
    top = table.seating[table.seating[:, 5] == order, restaurants.CUSTOMERS]
    expected = direct[len(direct) - len(list_ngrams(trie, order)) :]
    assert sorted(top[top > 0]) == sorted(expected[expected > 0])
    assert (
        text.totals[UNK:].tolist()
        == np.bincount(text.latent, minlength=15)[UNK:].tolist()
    )
    for position in np.flatnonzero(text.words > EOS)[:200]:
        last = min(
            position + order - 1, position + np.argmax(text.words[position:] == EOS)
        )
        product = 1.0
        for j in range(position, last + 1):
            probability = franchise.base
            for k in range(gibbs._set_path(franchise, table, text.latent, j) + 1):
                probability = restaurants.compute_predictive_probability(
                    franchise, k, *franchise.path[:, k], probability
                )
            product *= probability
        assert gibbs._multiply_transitions(
            franchise, table, text.latent, position, last
        ) == pytest.approx(product)


def test_rebuilding_a_full_count_table_does_not_change_the_chain(toy_corpus):
    chains = [
        GibbsChain(toy_corpus, 3, 1.0, 1.0, np.random.default_rng(0)) for _ in range(2)
    ]
    full_table = chains[0].table
    full_table.free_row_count[0] = 0
    for chain in chains:
        chain.sweep(5)
    assert chains[0].table is not full_table
    np.testing.assert_array_equal(*(chain.get_latent_words() for chain in chains))


def test_an_unlimited_beam_equals_enumeration(model, lw, corpus):
    expected = [
        np.log(
            enumerate_paths(model, lw, corpus, sentence)[1]
            .mean(axis=0)
            .prod(axis=1)
            .sum()
        )
        for sentence in SENTENCES
    ]
    unlimited = model.with_scoring("marginal", beam=256, candidates=9, merge=0, floor=0)
    np.testing.assert_allclose(unlimited.score(SENTENCES), expected, atol=1e-4)
    np.testing.assert_allclose(model.score(SENTENCES), expected, atol=0.1)


@pytest.mark.parametrize("average", ["token", "sentence"])
@pytest.mark.parametrize("sentence", SENTENCES)
def test_viterbi_never_exceeds_brute_force_and_can_reach_it(
    model, lw, corpus, average, sentence
):
    paths, factors = enumerate_paths(model, lw, corpus, sentence)
    if average == "token":
        best = np.log(factors.mean(axis=0).prod(axis=1).max())
    else:
        best = np.log(factors.prod(axis=2).mean(axis=0).max())
    few = model.with_scoring("viterbi", paths=1, sweeps=1, average=average)
    many = model.with_scoring("viterbi", paths=600, sweeps=1, average=average)
    assert few.score([sentence])[0] <= best + 1e-5
    assert many.score([sentence])[0] == pytest.approx(best, abs=1e-4)
    exhaustive = few.select_best_paths(model.vocab.encode([sentence]), list(paths))[1]
    assert exhaustive.sum() == pytest.approx(best, abs=1e-4)


def test_latent_text_is_the_best_candidate_path(lw, corpus):
    paths, factors = enumerate_paths(lw, lw, corpus, SENTENCES[-1])
    text, rng = lw.vocab.encode(SENTENCES[-1:]), np.random.default_rng(0)
    actual = infer_latent_text(lw.instances[1], text, 500, rng).tokens
    assert actual.tolist() == paths[factors[1].prod(axis=1).argmax()].tolist()


def test_lrn_keeps_the_emissions_of_its_lw(lw, lrn):
    for instance, source in zip(lrn.instances, lw.instances, strict=True):
        assert instance.transitions is not instance.ngram
        np.testing.assert_array_equal(instance.emission.counts, source.emission.counts)


def test_latent_words_find_interchangeable_pairs():
    text = toy_sentences(np.random.default_rng(0), 1500, 12)
    model = lwrnnlm.train_lw(text, lwrnnlm.LwSettings(instances=4, sweeps=10))
    closest = {f"w{i}": lwrnnlm.substitutes(model, f"w{i}", 1)[0][0] for i in range(12)}
    # Chance would get one of the twelve right.
    assert sum(closest[f"w{i}"] == f"w{i ^ 1}" for i in range(12)) >= 7


def get_arrays(model):
    return [(instance.assignment, instance.ngram.logp) for instance in model.instances]


def test_a_seed_gives_one_model_for_any_number_of_workers(lw, corpus):
    np.testing.assert_equal(
        get_arrays(lwrnnlm.train_lw(corpus, TINY, workers=2)), get_arrays(lw)
    )
    other = lwrnnlm.train_lw(corpus, TINY, seed=1)
    assert (other.instances[0].assignment != lw.instances[0].assignment).any()


def test_interrupted_training_resumes_to_the_same_model(
    lw, corpus, tmp_path, monkeypatch
):
    sweep, calls = GibbsChain.sweep, []

    def interrupt_sweep(self, draws):
        calls.append(self.sweeps)
        if len(calls) == 5:
            raise KeyboardInterrupt
        sweep(self, draws)

    monkeypatch.setattr(lw_training, "_SECONDS_BETWEEN_CHECKPOINTS", -1)
    monkeypatch.setattr(GibbsChain, "sweep", interrupt_sweep)
    with pytest.raises(KeyboardInterrupt):
        lwrnnlm.train_lw(corpus, TINY, checkpoint_dir=tmp_path)
    resumed = lwrnnlm.train_lw(corpus, TINY, checkpoint_dir=tmp_path)
    assert calls == [0, 1, 2, 0, 1, 1, 2]
    np.testing.assert_equal(get_arrays(resumed), get_arrays(lw))


def test_window_state_samples_match_full_state_samples(toy_lw):
    full = EnsembleState([ensemble.ngram for ensemble in toy_lw.instances])
    windows = create_sampling_ensemble(full)
    assert isinstance(windows, WindowState)
    rng, rows = np.random.default_rng(0), np.zeros(500, np.int64)
    states = [ensemble.start() for ensemble in (full, windows)]
    for seed in range(4):
        member_indices = rng.integers(len(full.models), size=len(rows))
        drawn = [
            ensemble.draw(state, rows, member_indices, np.random.default_rng(seed))
            for ensemble, state in zip((full, windows), states, strict=True)
        ]
        np.testing.assert_array_equal(*drawn)
        states = [
            ensemble.advance(state, rows, drawn[0])
            for ensemble, state in zip((full, windows), states, strict=True)
        ]
        rows = np.arange(len(rows))


def test_the_highest_order_scores_and_samples(toy_corpus, toy_valid):
    settings = lwrnnlm.LwSettings(order=9, instances=1, sweeps=1)
    model = lwrnnlm.train_lw(toy_corpus, settings)
    marginal, viterbi = (
        toy_valid.sentence_sums(scorer.token_scores(toy_valid))
        for scorer in (
            model.with_scoring("marginal", beam=64),
            model.with_scoring("viterbi"),
        )
    )
    assert -np.inf < viterbi.sum() < marginal.sum()
    assert lwrnnlm.approximate(model, 9, 3000).order == 9
