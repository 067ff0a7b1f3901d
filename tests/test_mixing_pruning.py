"""Mixing, pruning and approximating."""

from collections import Counter

import numpy as np
import pytest
from fixtures import PlainArpa, toy_sentences

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin.lm.mixture import fit_mixture_weights
from lwrnnlm_plugin.lm.ngram.occupancy import compute_ngram_occupancy
from lwrnnlm_plugin.lm.ngram.trie import list_ngrams


def save_and_parse(model, path):
    model.save(path)
    return PlainArpa(path)


def compute_perplexity(model, text):
    return lwrnnlm.perplexity(model, text).ppl


def test_em_finds_the_best_weights_on_a_grid():
    scores = np.log(np.random.default_rng(0).random((2, 300)) ** [[1], [1.2]])
    grid = np.linspace(0, 1, 1001)
    log_likelihoods = [np.log([w, 1 - w] @ np.exp(scores)).sum() for w in grid]
    assert fit_mixture_weights(list(scores))[0] == pytest.approx(
        grid[np.argmax(log_likelihoods)], abs=2e-3
    )


@pytest.mark.parametrize("seed", range(5))
def test_static_mixture_is_exact_where_listed_and_normalized(tmp_path, seed):
    rng = np.random.default_rng(seed)
    models = [
        lwrnnlm.train_ngram(toy_sentences(rng, 30, words), int(rng.integers(1, 5)))
        for words in (5, 8)
    ]
    mixed = save_and_parse(lwrnnlm.mix(models, weights=[3, 1]), tmp_path / "mixed.arpa")
    parts = [
        save_and_parse(model, tmp_path / f"{i}.arpa") for i, model in enumerate(models)
    ]
    assert set(mixed.entries) == set(parts[0].entries) | set(parts[1].entries)
    for (*history, word), (log10, _) in mixed.entries.items():
        expected = sum(
            weight * 10 ** part.log10(history, word)
            for weight, part in zip((0.75, 0.25), parts, strict=True)
            if word in part.words
        )
        assert 10**log10 == pytest.approx(expected, rel=1e-4, abs=1e-12)
    np.testing.assert_allclose(mixed.history_sums(), 1, atol=1e-5)


def test_a_network_cannot_be_mixed_statically_or_across_vocabularies(
    toy_rnn, toy_valid
):
    with pytest.raises(lwrnnlm.LwrnnlmError, match="approximate"):
        lwrnnlm.mix([toy_rnn, toy_rnn], toy_valid, static=True)
    with pytest.raises(lwrnnlm.LwrnnlmError, match="vocabularies differ"):
        lwrnnlm.mix([toy_rnn, lwrnnlm.train_ngram(["other words"], 2)], toy_valid)


def test_occupancy_equals_the_frequency_in_sampled_text(toy_corpus):
    model = lwrnnlm.prune(lwrnnlm.train_ngram(toy_corpus, 3), 120)
    ngrams = [()] + [
        tuple(row) for n in (1, 2, 3) for row in list_ngrams(model.trie, n).tolist()
    ]
    listed, used = set(ngrams), Counter()
    for sentence in lwrnnlm.sample(model, 100_000).sentences():
        ids = tuple(model.vocab.ids(["<s>", *sentence, "</s>"]).tolist())
        for end in range(2, len(ids) + 1):
            suffixes = (ids[max(0, end - n) : end] for n in (3, 2, 1))
            used[next(suffix for suffix in suffixes if suffix in listed)] += 1
    expected = np.array([used[ngram] for ngram in ngrams]) / used.total()
    np.testing.assert_allclose(compute_ngram_occupancy(model), expected, atol=2e-3)


@pytest.mark.parametrize("budget", [15, 16, 40, 150, 400])
def test_pruning_meets_its_budget_and_stays_normalized(tmp_path, toy_corpus, budget):
    pruned = save_and_parse(
        lwrnnlm.prune(lwrnnlm.train_ngram(toy_corpus, 4), budget), tmp_path / "p.arpa"
    )
    assert len(pruned.entries) == budget
    for ngram in pruned.entries:
        assert len(ngram) == 1 or {ngram[1:], ngram[:-1]} <= pruned.entries.keys()
    np.testing.assert_allclose(pruned.history_sums(), 1, atol=1e-5)


def test_pruning_to_unigrams_gives_word_frequencies_not_continuation_counts(toy_corpus):
    model = lwrnnlm.train_ngram(toy_corpus, 3)
    frequencies = toy_corpus.counts() / len(toy_corpus.tokens)
    pruned = lwrnnlm.prune(model, len(model.vocab))
    np.testing.assert_allclose(np.exp(pruned.logp[1:]), frequencies, atol=0.01)
    with pytest.raises(lwrnnlm.LwrnnlmError, match="unigrams alone"):
        lwrnnlm.prune(model, 3)


def test_pruning_to_half_raises_perplexity_by_under_two_percent(penn):
    model = lwrnnlm.train_ngram(penn["train"][:10_000], 4)
    pruned = lwrnnlm.prune(model, sum(model.counts) // 2)
    assert compute_perplexity(pruned, penn["valid"]) < 1.02 * compute_perplexity(
        model, penn["valid"]
    )


@pytest.mark.parametrize(
    ("name", "method"),
    [("lw", "auto"), ("rnn", "sample"), ("rnn", "distil"), ("lrn", "distil")],
)
def test_approximation_converges_to_its_model(
    request, tmp_path, toy_valid, name, method
):
    model = request.getfixturevalue(f"toy_{name}")
    small, large = (
        lwrnnlm.approximate(model, 4, words, method=method) for words in (30, 100_000)
    )
    assert small.vocab == large.vocab == model.vocab
    assert compute_perplexity(large, toy_valid) < compute_perplexity(small, toy_valid)
    # The networks also model the position in the sentence, which no n-gram does.
    assert compute_perplexity(large, toy_valid) == pytest.approx(
        compute_perplexity(model, toy_valid), rel=0.06
    )
    np.testing.assert_allclose(
        save_and_parse(small, tmp_path / "a.arpa").history_sums(), 1, atol=1e-5
    )


def test_distilled_ngrams_are_the_frequencies_in_the_models_text(toy_rnn):
    ngram = lwrnnlm.approximate(toy_rnn, 2, 300_000)
    text = lwrnnlm.sample(toy_rnn, 300_000, seed=9)
    size = len(ngram.vocab)
    pairs = np.bincount(np.roll(text.tokens, 1) * size + text.tokens, minlength=size**2)
    pairs = pairs.reshape(size, size)
    for word in np.flatnonzero(pairs.sum(axis=1) > 10_000):
        state = ngram.start()
        if ngram.vocab.words[word] != "</s>":
            state = ngram.advance(state, np.array([0]), np.array([word]))
        expected = pairs[word] / pairs[word].sum()
        np.testing.assert_allclose(
            np.exp(ngram.distribution(state)[0]), expected, atol=0.03
        )


def test_only_networks_are_distilled(toy_lw):
    with pytest.raises(lwrnnlm.LwrnnlmError, match='`method="sample"`'):
        lwrnnlm.approximate(toy_lw, 3, 100, method="distil")


def test_more_sampled_text_stays_within_a_fixed_budget(toy_lw):
    for words in (5000, 50_000):
        assert (
            sum(lwrnnlm.prune(lwrnnlm.approximate(toy_lw, 4, words), 500).counts) == 500
        )
