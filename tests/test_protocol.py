"""The contract of ``LanguageModel``, on every kind of model."""

import pickle

import numpy as np
import pytest
from fixtures import toy_sentences

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin.core.symbols import BOS, EOS
from lwrnnlm_plugin.lm.protocol import concatenate_states, select_states

TEXT = [*toy_sentences(np.random.default_rng(5), 20, 12), "", "w1 unheard w2"]


@pytest.fixture(
    params=[
        *("unigram", "ngram", "pruned", "rnn", "feedforward", "factorised"),
        *("lw", "narrow", "lrn", "mixture"),
    ]
)
def model(request, toy_corpus):
    name, get_fixture = request.param, request.getfixturevalue
    if name in ("rnn", "lw", "lrn"):
        return get_fixture(f"toy_{name}")
    if name in ("feedforward", "factorised"):
        settings = lwrnnlm.NetworkSettings(name, 16, epochs=1)
        return lwrnnlm.train_rnn(toy_corpus, toy_corpus, settings)
    if name == "narrow":
        return get_fixture("toy_lw").with_scoring("marginal", beam=2, candidates=2)
    ngram = lwrnnlm.train_ngram(toy_corpus, 1 if name == "unigram" else 4)
    if name == "mixture":
        return lwrnnlm.Mixture(
            [ngram, get_fixture("toy_rnn"), get_fixture("toy_lw")], [0.2, 0.5, 0.3]
        )
    return lwrnnlm.prune(ngram, 90) if name == "pruned" else ngram


def compute_prefix_states(model, words):
    states = [model.start()]
    for word in words:
        states.append(model.advance(states[-1], np.array([0]), np.array([word])))
    return concatenate_states(states)


def test_steps_distributions_and_sentence_scores_agree(model):
    corpus = model.vocab.encode(["w0 w3 w4 <unk> w1"])
    states, rows = (
        compute_prefix_states(model, corpus.tokens[:-1]),
        np.arange(len(corpus.tokens)),
    )
    scores, table = model.token_scores(corpus), model.distribution(states)
    np.testing.assert_allclose(np.exp(table).sum(axis=1), 1, atol=1e-4)
    assert (table[:, BOS] == -np.inf).all()
    np.testing.assert_allclose(table[rows, corpus.tokens], scores, atol=1e-4)
    reversed_states = select_states(states, rows[::-1])
    actual = model.log_probs(reversed_states, rows[::-1], corpus.tokens)
    np.testing.assert_allclose(actual, scores, atol=1e-4)
    values = np.random.default_rng(0).random(len(model.vocab))
    means = model.expectation(values)(states, rows)
    np.testing.assert_allclose(means, np.exp(table) @ values, atol=1e-4)


def test_later_words_never_change_earlier_scores(model):
    first, second = (
        model.token_scores(model.vocab.encode([f"w0 w2 w5 {ending}"]))
        for ending in ("w1", "w7 w8")
    )
    np.testing.assert_allclose(first[:3], second[:3], atol=1e-5)


@pytest.mark.parametrize("scoring", ["marginal", "viterbi"])
def test_a_score_does_not_depend_on_the_batch(model, scoring):
    scorer = model.with_scoring(scoring)
    single_scores = [scorer.score([sentence])[0] for sentence in TEXT]
    assert np.isfinite(single_scores).all()
    np.testing.assert_allclose(
        scorer.score(TEXT[::-1])[::-1], single_scores, atol=1e-4, rtol=0
    )
    assert scorer.score([]).shape == (0,)


def test_draws_and_samples_follow_the_distribution(model):
    rng, size = np.random.default_rng(0), len(model.vocab)
    states = compute_prefix_states(model, model.vocab.ids(["w0", "w2"]))
    # Draws use the exact emissions, which a narrow search only approximates.
    wide = model.with_scoring("marginal", candidates=size)
    expected = np.exp(wide.distribution(states))
    drawn = model.draw(states, np.full(30_000, 2), rng)
    np.testing.assert_allclose(
        np.bincount(drawn, minlength=size) / 30_000, expected[2], atol=0.015
    )
    corpus = lwrnnlm.sample(model, 100_000)
    first_word_counts = np.bincount(corpus.tokens[corpus.offsets[:-1]], minlength=size)
    np.testing.assert_allclose(first_word_counts / len(corpus), expected[0], atol=0.015)
    assert corpus.tokens[-1] == EOS
    assert 100_000 <= corpus.num_words < 100_200


def test_saved_and_pickled_models_keep_their_scores(model, tmp_path):
    model.save(tmp_path / "model")
    assert {path.suffix for path in tmp_path.rglob("*.*")} == {".json", ".npy", ".txt"}
    for copy in (
        lwrnnlm.load_model(tmp_path / "model"),
        pickle.loads(pickle.dumps(model)),
    ):
        for scoring in "marginal", "viterbi":
            np.testing.assert_array_equal(
                copy.with_scoring(scoring).score(TEXT),
                model.with_scoring(scoring).score(TEXT),
            )


def test_ids_outside_the_vocabulary_are_rejected(model):
    for word in -1, len(model.vocab):
        with pytest.raises(lwrnnlm.LwrnnlmError):
            model.log_probs(model.start(), np.array([0]), np.array([word]))
