"""Tiny texts and models that many tests share."""

import numpy as np
import pytest
from fixtures import toy_sentences

import lwrnnlm_plugin as lwrnnlm

pytest_plugins = ["required_modules"]


@pytest.fixture(autouse=True)
def _one_worker(monkeypatch):
    """Starting processes is slow, so tests of workers ask for them by name."""
    monkeypatch.setenv("LWRNNLM_WORKERS", "1")


@pytest.fixture(scope="session")
def toy_corpus():
    return lwrnnlm.read_corpus(toy_sentences(np.random.default_rng(0), 400, 12))


@pytest.fixture(scope="session")
def toy_valid(toy_corpus):
    return toy_corpus.vocab.encode(toy_sentences(np.random.default_rng(1), 60, 12))


@pytest.fixture(scope="session")
def toy_lw(toy_corpus):
    settings = lwrnnlm.LwSettings(instances=3, sweeps=4)
    return lwrnnlm.train_lw(toy_corpus, settings, workers=1)


@pytest.fixture(scope="session")
def toy_network_settings():
    return lwrnnlm.NetworkSettings(hidden_size=16, epochs=3, output="class", classes=4)


@pytest.fixture(scope="session")
def toy_rnn(toy_corpus, toy_valid, toy_network_settings):
    return lwrnnlm.train_rnn(
        toy_corpus, toy_valid, toy_network_settings, instances=2, workers=1
    )


@pytest.fixture(scope="session")
def toy_lrn(toy_lw, toy_corpus, toy_valid, toy_rnn, toy_network_settings):
    return lwrnnlm.train_lwrnn(
        toy_lw, toy_corpus, toy_valid, toy_network_settings, init=toy_rnn, workers=1
    )


@pytest.fixture(scope="session")
def penn():
    """Mikolov's Penn Treebank files, as lists of sentences."""
    treebank = pytest.importorskip("treebank")
    return {
        name: treebank.penn[name].splitlines() for name in ("train", "valid", "test")
    }
