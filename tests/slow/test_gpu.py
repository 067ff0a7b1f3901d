"""Networks on a GPU, against the CPU. The same code also runs as ``torch-cpu``."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from fixtures import run
from lattice_helpers import WORDS, random_lattice, sentences
from test_lattice_rescoring import UNPRUNED, build_weights, check_every_path

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin.core.symbols import EOS
from lwrnnlm_plugin.neural.settings import ARCHITECTURES

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = pytest.mark.parametrize(
    "device", ["torch-cpu", pytest.param("cuda", marks=needs_gpu)]
)
SETTINGS = lwrnnlm.NetworkSettings(hidden_size=64, layers=2, classes=3, epochs=2)


def compute_mean_score(model, corpus):
    return model.token_scores(corpus).mean()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_training_scoring_and_sampling_on_a_gpu(
    toy_corpus, toy_valid, architecture, device
):
    settings = replace(SETTINGS, architecture=architecture)
    reference, model = (
        lwrnnlm.train_rnn(toy_corpus, toy_valid, replace(settings, device=x))
        for x in ("cpu", device)
    )
    assert min(model.history) == pytest.approx(min(reference.history), rel=0.05)

    cpu_model = model.to("cpu")
    expected = cpu_model.token_scores(toy_valid)
    np.testing.assert_allclose(model.token_scores(toy_valid), expected, atol=1e-4)
    stepwise = lwrnnlm.LanguageModel.token_scores(model, toy_valid)
    np.testing.assert_allclose(stepwise, expected, atol=1e-4)

    texts = [lwrnnlm.sample(x, 50_000) for x in (cpu_model, model)]
    shares = [x.counts() / len(x.tokens) for x in texts]
    np.testing.assert_allclose(shares[1], shares[0], atol=0.01)
    scores = [compute_mean_score(cpu_model, x) for x in texts]
    assert scores[1] == pytest.approx(scores[0], abs=0.02)
    assert texts[1].tokens[-1] == EOS


def test_approximation_on_a_gpu(toy_corpus, toy_valid, device):
    network = lwrnnlm.train_rnn(toy_corpus, toy_valid, SETTINGS)
    expected, found = (
        compute_mean_score(lwrnnlm.approximate(network.to(x), 3, 5000), toy_valid)
        for x in ("cpu", device)
    )
    assert found == pytest.approx(expected, abs=0.02)


def test_latent_words_on_a_gpu(toy_lw, toy_corpus, toy_valid, tmp_path, device):
    settings = replace(SETTINGS, device=device)
    model = lwrnnlm.train_lwrnn(toy_lw, toy_corpus, toy_valid, settings, instances=1)
    model.save(tmp_path / "lrn")
    expected = lwrnnlm.load_model(tmp_path / "lrn").token_scores(toy_valid)
    np.testing.assert_allclose(model.token_scores(toy_valid), expected, atol=1e-3)


@pytest.mark.parametrize("architecture", ["lstm", "transformer"])
def test_lattice_rescoring_on_a_gpu(architecture, device):
    text, rng = sentences(200), np.random.default_rng(0)
    settings = replace(SETTINGS, architecture=architecture, device=device)
    model = lwrnnlm.train_rnn(text, text[:20], settings)
    lattices = [random_lattice(rng, WORDS, 7) for _ in range(8)]
    check_every_path(lattices, WORDS, [model], build_weights(), UNPRUNED)


def test_commands_on_a_gpu(toy_corpus, toy_valid, tmp_path, monkeypatch, device):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LWRNNLM_DEVICE", "cpu")
    lwrnnlm.write_text(toy_corpus, "train.txt")
    lwrnnlm.write_text(toy_valid, "valid.txt")
    run(
        *("train", "rnn", "--text", "train.txt", "--valid", "valid.txt"),
        *("--hidden-size", 32, "--epochs", 1, "--instances", 2, "--workers", 2),
        *("--device", device, "--out", "rnn"),
    )
    expected, found = (
        json.loads(run("ppl", "rnn", "--text", "valid.txt", "--json", "--device", x))
        for x in ("cpu", device)
    )
    assert found["ppl"] == pytest.approx(expected["ppl"], rel=1e-5)
    run("sample", "rnn", "--words", 500, "--device", device, "--out", "sample.txt")
    assert len((tmp_path / "sample.txt").read_text().split()) >= 500
