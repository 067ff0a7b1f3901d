"""The Transformer's key-value cache, and its use in place of an LSTM."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin.core.symbols import EOS
from lwrnnlm_plugin.lm.protocol import concatenate_states, select_states
from lwrnnlm_plugin.neural import torch_transformer

SETTINGS = lwrnnlm.NetworkSettings("transformer", hidden_size=64, layers=2, epochs=2)


@pytest.fixture(scope="module")
def transformer(toy_corpus, toy_valid):
    return lwrnnlm.train_rnn(toy_corpus, toy_valid, SETTINGS)


def count_used_slots(model):
    (cache,) = model._network.torch_encoder._caches.values()
    return len(cache.layers[0]) - 1 - len(cache.free_slots)


@pytest.mark.parametrize("span", [1, 4, 256])
def test_cached_steps_equal_the_training_pass(transformer, monkeypatch, span):
    monkeypatch.setattr(torch_transformer, "ATTENTION_SPAN", span)
    monkeypatch.setitem(torch_transformer._MAX_GATHERED, "cpu", 1000)
    model, sizes = transformer.to("cpu"), np.array([3] * 2 + [2] * 5 + [1] * 6)
    words = np.random.default_rng(span).integers(3, len(model.vocab), sizes.sum())
    state, rows, outputs = (
        select_states(model._initial_state, np.zeros(3, int)),
        np.arange(3),
        [],
    )
    for step_words in np.split(words, np.cumsum(sizes)[:-1]):
        state = model.advance(state, rows[: len(step_words)], step_words)
        outputs.append(model.hidden(state))
    network = model._network
    values = network.embed_inputs(torch.from_numpy(model.layout.rows[words]).long())
    expected = network.torch_encoder.encode_batch(
        network.weights, values, sizes, lambda x: x
    )
    np.testing.assert_allclose(np.concatenate(outputs), expected, atol=1e-5)


def test_histories_of_different_lengths_share_a_batch(transformer):
    states = [transformer.start()]
    for word in (3, 4, 5):
        states.append(transformer.advance(states[-1], np.array([0]), np.array([word])))
    rows, words = np.array([2, 0, 3, 1]), np.full(4, 6)
    together = transformer.advance(concatenate_states(states), rows, words)
    for row, hidden in zip(rows, transformer.hidden(together), strict=True):
        alone = transformer.advance(states[row], np.array([0]), words[:1])
        np.testing.assert_allclose(hidden, transformer.hidden(alone)[0], atol=1e-5)


def test_slots_are_freed_with_their_states(transformer):
    model = transformer.to("cpu")
    state = model.advance(model.start(), np.zeros(5, int), np.arange(3, 8))
    assert count_used_slots(model) == 6
    state = select_states(state, np.array([1, 1]))
    assert count_used_slots(model) == 2
    del state
    model.sample(3000, np.random.default_rng(0))
    model.score(["w1 w2 w3", "w1 w4"])
    assert count_used_slots(model) == 0


def test_state_of_another_cache_is_refused(transformer):
    with pytest.raises(lwrnnlm.LwrnnlmError, match="another model's"):
        transformer.advance(transformer.to("cpu").start(), np.array([0]), np.array([3]))


def test_sampled_first_words_follow_the_distribution(transformer):
    tokens = lwrnnlm.sample(transformer, 20_000).tokens
    firsts = tokens[np.append(0, np.flatnonzero(tokens == EOS)[:-1] + 1)]
    expected = len(firsts) * np.exp(transformer.distribution(transformer.start())[0])
    found = np.bincount(firsts, minlength=len(expected))
    assert (abs(found - expected) <= 4 * np.sqrt(expected) + 2).all()


def test_approximation_keeps_the_perplexity(transformer, toy_valid):
    ngram = lwrnnlm.approximate(transformer, 2, 3000)
    gap = ngram.token_scores(toy_valid) - transformer.token_scores(toy_valid)
    assert ngram.settings["method"] == "distil"
    assert abs(gap.mean()) < 0.1


def test_transformer_serves_as_latent_transitions(toy_lw, toy_corpus, toy_valid):
    settings = replace(SETTINGS, layers=1)
    model = lwrnnlm.train_lwrnn(toy_lw, toy_corpus, toy_valid, settings, instances=1)
    state = model.advance(model.start(), np.array([0]), np.array([4]))
    assert 0.99 <= np.exp(model.distribution(state)).sum() <= 1.0001
    unigram = lwrnnlm.train_ngram(toy_corpus, 1)
    assert model.token_scores(toy_valid).sum() > unigram.token_scores(toy_valid).sum()
