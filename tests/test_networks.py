"""Networks as language models, and their training."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from scipy.special import ndtr
from threadpoolctl import threadpool_limits

from lwrnnlm_plugin import LwrnnlmError, Vocabulary, load_model, read_corpus
from lwrnnlm_plugin.core.checkpoints import Checkpoint
from lwrnnlm_plugin.core.jobs import run_jobs
from lwrnnlm_plugin.core.symbols import BOS, EOS
from lwrnnlm_plugin.lm.protocol import LanguageModel, select_states
from lwrnnlm_plugin.neural.settings import TORCH_ON_CPU, NetworkSettings
from lwrnnlm_plugin.neural.training import train_network

SMALL = NetworkSettings(hidden_size=20, epochs=2, output="class", classes=3)
SHAPES = {
    "lstm": SMALL,
    "deep-full": replace(SMALL, layers=2, tied=False, output="full", classes=None),
    "elman": replace(SMALL, architecture="elman"),
    "feedforward": replace(SMALL, architecture="feedforward", order=4, layers=2),
    "factorised": replace(SMALL, architecture="factorised", tied=False),
    "transformer": replace(SMALL, architecture="transformer", hidden_size=64, layers=2),
}
UNSEEN = ["never", "seen", "here"]


def make_repeating_sentences(seed, count, letters="abcdef"):
    """Sentences whose last word repeats the first, beyond a trigram's reach."""
    rng = np.random.default_rng(seed)
    return [f"{x} and so on {x}" for x in rng.choice(list(letters), count)]


def have_equal_weights(a, b):
    return all(np.array_equal(array, b.weights[x]) for x, array in a.weights.items())


@pytest.fixture(scope="module", params=SHAPES)
def trained(request, toy_corpus, toy_valid):
    vocab = Vocabulary([*toy_corpus.vocab.words, *UNSEEN])
    text = vocab.encode(map(" ".join, toy_corpus.sentences()))
    return train_network(text, toy_valid, SHAPES[request.param])


@pytest.fixture(params=["cpu", TORCH_ON_CPU])
def model(request, trained):
    return trained.to(request.param)


@pytest.fixture
def state(model):
    words = np.arange(2, 9)
    first = model.advance(model.start(), np.zeros(len(words), int), words)
    return model.advance(first, np.array([0, 0, 1, 5, 5, 5, 6]), words)


def apply_window_layer(model, weights, n, inputs):
    """Applies a layer to the concatenation of its inputs, the latest first."""
    indices = len(weights[f"bias{n}"]) // model.settings.hidden_size
    inputs = inputs[:indices]
    matrix = np.vstack(np.split(weights[f"input{n}"], indices, axis=1)[: len(inputs)])
    bias = sum(np.split(weights[f"bias{n}"], indices)[: len(inputs)])
    z = np.concatenate(inputs) @ matrix + bias
    return z if model.settings.architecture == "factorised" else np.tanh(z)


def apply_transformer(weights, layer_count, inputs):
    """Returns a Transformer's output at the last of the inputs, the earliest first."""

    def normalize(x):
        centered = x - x.mean(axis=1, keepdims=True)
        return centered / np.sqrt(x.var(axis=1, keepdims=True) + 1e-5)

    x = normalize(np.array(inputs))
    head_count = x.shape[1] // 32
    distances = np.subtract.outer(*[np.arange(len(x))] * 2)
    for n in range(layer_count):
        joined = normalize(x) @ weights[f"attention_input{n}"]
        queries, keys, values = np.split(np.array(np.hsplit(joined, 3 * head_count)), 3)
        slopes = 2 ** (-6 * (np.arange(head_count) + 0.5) / head_count)
        scores = queries @ keys.transpose(0, 2, 1) / 32**0.5
        odds = np.exp(scores - slopes[:, None, None] * distances) * (distances >= 0)
        heads = odds / odds.sum(axis=2, keepdims=True) @ values
        x = x + np.hstack(list(heads)) @ weights[f"attention_output{n}"]
        z = normalize(x) @ weights[f"feedforward_input{n}"]
        x = x + (z * ndtr(z)) @ weights[f"feedforward_output{n}"]
    return normalize(x)[-1] @ weights["projection"]


def compute_reference_scores(model, words):
    """Scores one sentence straight from the definition, in float64."""
    weights = {name: array.astype(float) for name, array in model.weights.items()}
    layout, table = model.layout, weights.get("embedding", weights["output"])
    hidden, cells = np.zeros((2, model.settings.layers, model.settings.hidden_size))
    scores, seen = [], []
    for before, word in zip([BOS, *words], words, strict=False):
        x = table[layout.rows[before]] + table[layout.class_rows[layout.rows[before]]]
        seen.insert(0, x)
        for n in range(model.settings.layers):
            if model.settings.architecture == "transformer":
                x = apply_transformer(weights, model.settings.layers, seen[::-1])
                break
            if model.settings.window:
                x = apply_window_layer(model, weights, n, [x] if n else seen)
                continue
            z = x @ weights[f"input{n}"] + hidden[n] @ weights[f"recurrent{n}"]
            z += weights[f"bias{n}"]
            x = np.tanh(z)
            if model.settings.architecture == "lstm":
                g = np.split(x, 4)[2]
                i, f, _, o = np.split(1 / (1 + np.exp(-z)), 4)
                cells[n] = f * cells[n] + i * g
                x = o * np.tanh(cells[n])
            hidden[n] = x
        odds = np.exp(weights["output"] @ x + weights["output_bias"])
        odds /= np.bincount(layout.blocks, odds)[layout.blocks]
        row = layout.rows[word]
        word_counts = np.count_nonzero(layout.rows[EOS:] == row)
        scores.append(np.log(odds[row] * odds[layout.class_rows[row]] / word_counts))
    return scores


def test_scores_match_the_definition_in_any_batch(model, toy_valid):
    lines = [" ".join(words) for words in toy_valid.sentences()]
    lines += ["", "never seen zzz", f"{lines[0]} here"]
    corpus = model.vocab.encode(lines)
    sentences = np.split(corpus.tokens, corpus.offsets[1:-1])
    expected = np.concatenate([compute_reference_scores(model, x) for x in sentences])
    np.testing.assert_allclose(model.token_scores(corpus), expected, atol=2e-5)
    stepwise = LanguageModel.token_scores(model, corpus)
    np.testing.assert_allclose(stepwise, expected, atol=2e-5)
    alone = [model.score([line])[0] for line in lines[-8:]]
    np.testing.assert_allclose(model.score(lines)[-8:], alone, atol=1e-4)


def test_long_texts_score_the_same_for_any_number_of_workers(trained, monkeypatch):
    corpus = trained.vocab.encode([" ".join(trained.vocab.words[3:6]), ""] * 1100)
    scores = trained.token_scores(corpus)
    monkeypatch.setenv("LWRNNLM_WORKERS", "2")
    assert np.array_equal(trained.token_scores(corpus), scores)
    np.testing.assert_allclose(scores, np.tile(scores[:5], 1100), atol=1e-5)


def test_distributions_are_normalized_and_cover_unseen_words(model, state):
    kept = [array.copy() for array in state]
    scores = model.distribution(state)
    np.testing.assert_allclose(np.exp(scores).sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(
        scores, LanguageModel.distribution(model, state), atol=1e-5
    )
    assert np.isneginf(scores[:, BOS]).all() and np.isfinite(scores[:, EOS:]).all()
    assert scores[:, model.vocab.ids(UNSEEN)].max() < np.log(0.01)
    assert all(map(np.array_equal, state, kept))


def test_draws_follow_the_distribution(model, state):
    count, rng = 20_000, np.random.default_rng(0)
    rows = np.tile([4, 1], count)
    drawn = model.draw(state, rows, rng)
    for row in (4, 1):
        expected = count * np.exp(model.distribution(state)[row])
        found = np.bincount(drawn[rows == row], minlength=len(expected))
        assert found[BOS] == 0
        assert (abs(found - expected) <= 4 * np.sqrt(expected) + 2).all()


def test_expectations_with_and_without_the_class_shortcut(model, state):
    rng, rows = np.random.default_rng(0), np.array([3, 3, 0])
    cases = [rng.random(len(model.vocab)), np.ones(len(model.vocab))]
    assert (model.word_classes is None) == (model.settings.output == "full")
    if model.word_classes is not None:
        cases.append(cases[0][model.word_classes])
    for values in cases:
        expected = np.exp(model.distribution(select_states(state, rows))) @ values
        np.testing.assert_allclose(
            model.expectation(values)(state, rows), expected, 1e-5
        )


def test_empty_batches_work_and_wrong_ones_are_refused(model, state):
    none, one = np.empty(0, int), np.array([0])
    scores, after = model.step(state, none, none)
    assert len(scores) == len(after[0]) == 0
    assert len(model.draw(after, none, np.random.default_rng(0))) == 0
    assert model.distribution(after).shape == (0, len(model.vocab))
    for wrong in [(state, one + 7, one), (state, one, one + 99), (state * 2, one, one)]:
        with pytest.raises(LwrnnlmError):
            model.step(*wrong)


def test_saving_and_pickling_keep_every_score(trained, tmp_path):
    lines = [" ".join(trained.vocab.words[3:])]
    trained.save(tmp_path / "m")
    for copy in (load_model(tmp_path / "m"), pickle.loads(pickle.dumps(trained))):
        assert copy.score(lines) == trained.score(lines)
        assert (copy.settings, copy.history) == (trained.settings, trained.history)
    index = json.loads((tmp_path / "m/model.json").read_text())
    index["settings"]["hidden_size"] += 1
    del index["checksum"]
    (tmp_path / "m/model.json").write_text(json.dumps(index))
    with pytest.raises(LwrnnlmError, match="do not match"):
        load_model(tmp_path / "m")


@pytest.mark.parametrize("device", ["cpu", TORCH_ON_CPU])
@pytest.mark.parametrize("architecture", ["lstm", "elman", "transformer"])
def test_training_learns_a_distant_dependency(architecture, device):
    settings = NetworkSettings(
        architecture, 32, dropout=0, weight_decay=0, epochs=4, device=device
    )
    model = train_network(
        make_repeating_sentences(0, 600), make_repeating_sentences(1, 50), settings
    )
    # Only the first of six tokens is uncertain; without memory, two are.
    assert min(model.history) < 1.1 * 6 ** (1 / 6)


@pytest.mark.parametrize("name", SHAPES)
def test_half_precision_trains_and_samples(toy_corpus, toy_valid, monkeypatch, name):
    pytest.importorskip("torch", "2.4", reason="float16 products on a CPU")
    settings = replace(SHAPES[name], epochs=1, dropout=0, device=TORCH_ON_CPU)
    expected = train_network(toy_corpus, toy_valid, settings)
    monkeypatch.setattr("lwrnnlm_plugin.neural.torch_network.has_bfloat16", bool)
    model = train_network(toy_corpus, toy_valid, settings)
    assert not have_equal_weights(model, expected)
    assert model.history == pytest.approx(expected.history, rel=0.02)
    texts = [x.sample(5000, np.random.default_rng(0)) for x in (model, expected)]
    shares = [np.bincount(x, minlength=len(model.vocab)) / len(x) for x in texts]
    np.testing.assert_allclose(*shares, atol=0.03)


@pytest.mark.parametrize("output", ["class", "full"])
@pytest.mark.parametrize("text", [["a"], ["a b c"], ["a b", "c", "b a a"], ["<unk>"]])
def test_tiny_texts_train(text, output):
    model = train_network(text, text, NetworkSettings(hidden_size=3, output=output))
    assert np.exp(model.distribution(model.start())).sum() == pytest.approx(1)


def test_unseen_words_get_about_the_share_of_words_seen_once():
    vocab = Vocabulary(["the", *(f"w{i}" for i in range(3000))])
    text = vocab.encode([f"the w{i}" for i in range(300)])
    model = train_network(text, ["the w5 ", "the w2000"], SMALL)
    after = model.advance(model.start(), np.array([0]), vocab.ids(["the"]))
    assert 0.2 < np.exp(model.distribution(after)[0, 304:]).sum() < 0.7


def test_training_stops_early_and_keeps_the_best_epoch():
    text = read_corpus(["a b c d"] * 50)
    valid = text.vocab.encode(["d c b a zzz"])
    model = train_network(text, valid, replace(SMALL, epochs=30))
    assert len(model.history) == np.argmin(model.history) + 1 + SMALL.patience < 30
    perplexity = np.exp(-model.token_scores(valid)[valid.known].mean())
    assert perplexity == pytest.approx(min(model.history), rel=1e-5)


def test_an_interrupted_run_resumes_to_the_same_model(tmp_path, monkeypatch):
    train = partial(
        train_network,
        make_repeating_sentences(0, 200),
        make_repeating_sentences(1, 20),
        replace(SMALL, epochs=3),
    )
    save, saves = Checkpoint.save, []

    def save_then_stop(checkpoint, record):
        save(checkpoint, record)
        saves.append(len(record.settings["history"]))
        if len(saves) == 1:
            raise KeyboardInterrupt

    expected, other = train(), train(seed=1)
    monkeypatch.setattr(Checkpoint, "save", save_then_stop)
    with pytest.raises(KeyboardInterrupt):
        train(checkpoint_dir=tmp_path)
    assert have_equal_weights(train(checkpoint_dir=tmp_path), expected)
    assert saves == [1, 2, 3]
    assert have_equal_weights(train(checkpoint_dir=tmp_path, seed=1), other)
    assert not have_equal_weights(other, expected)


def test_training_does_not_depend_on_the_blas_thread_count():
    text = make_repeating_sentences(0, 400)
    settings = NetworkSettings(hidden_size=128, epochs=1, batch_tokens=1000)
    models = []
    for thread_count in 1, 4:
        with threadpool_limits(thread_count, "blas"):
            models.append(train_network(text, text[:5], settings))
    assert have_equal_weights(*models)


def test_a_worker_process_trains_the_same_model():
    train = partial(
        train_network, make_repeating_sentences(0, 200), make_repeating_sentences(1, 20)
    )
    here = train(SMALL)
    assert all(
        have_equal_weights(x, here) for x in run_jobs(train, [SMALL] * 2, workers=2)
    )


def test_warm_start_adapts_without_modifying_init():
    source = train_network(
        make_repeating_sentences(0, 300), make_repeating_sentences(1, 20), SMALL
    )
    before, valid = (
        pickle.loads(pickle.dumps(source)),
        make_repeating_sentences(3, 20, "ab"),
    )
    model = train_network(
        make_repeating_sentences(2, 300, "ab"), valid, NetworkSettings(), init=source
    )
    assert model.score(valid).mean() > source.score(valid).mean() + 0.3
    assert len(model.history) == NetworkSettings().tuning_epochs
    assert model.settings.hidden_size == SMALL.hidden_size
    assert np.array_equal(model.word_classes, source.word_classes)
    assert have_equal_weights(source, before)


@pytest.mark.parametrize(
    "wrong",
    [
        {"architecture": "gru"},
        {"order": 3},
        {"order": 1, "architecture": "feedforward"},
        {"hidden_size": 0},
        {"layers": 1.5},
        {"dropout": 1},
        {"learning_rate": float("nan")},
        {"output": "full", "classes": 5},
        {"device": "gpu"},
    ],
)
def test_invalid_settings_are_refused_by_name(wrong):
    with pytest.raises(LwrnnlmError, match=next(iter(wrong))):
        NetworkSettings(**wrong)


def test_a_missing_gpu_is_named():
    with pytest.raises(LwrnnlmError, match='device="cpu"'):
        train_network(["a"], ["a"], replace(SMALL, device="cuda:99"))


def test_options_import_no_numpy_and_cpu_training_imports_no_torch():
    script = (
        "import sys, lwrnnlm_plugin.cli.networks\n"
        "assert not {'numba', 'numpy'} & set(sys.modules)\n"
        "from lwrnnlm_plugin.neural.training import train_network\n"
        "train_network(['a b'], ['a']).score(['b'])\n"
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_words_beyond_the_projection_table_score_the_same(
    toy_rnn, toy_valid, monkeypatch
):
    network = toy_rnn.members[0]
    expected = network.to("cpu").token_scores(toy_valid)
    monkeypatch.setattr(
        "lwrnnlm_plugin.neural.cpu_network._MAX_CACHED_PROJECTION_VALUES", 5 * 64
    )
    np.testing.assert_array_equal(network.to("cpu").token_scores(toy_valid), expected)
