"""No option of the train commands is silently ignored or capped."""

from pathlib import Path

import numpy as np
import pytest
from fixtures import run, run_cli_expecting_error, toy_sentences

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin.neural.cpu_network import CpuNetwork

TEXTS = "--text train --valid train"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("training")
    lines = toy_sentences(np.random.default_rng(0), 120, 6)
    (path / "train").write_text("\n".join(lines))
    settings = lwrnnlm.NetworkSettings(hidden_size=8, epochs=1)
    network = lwrnnlm.train_rnn(lines, lines, settings)
    network.save(path / "rnn")
    lwrnnlm.Mixture([network, network]).save(path / "pair")
    lwrnnlm.train_lw(lines, lwrnnlm.LwSettings(instances=1, sweeps=1)).save(path / "lw")
    words = network.vocab.words[3:]
    (path / "same.txt").write_text("\n".join(reversed(words)))
    (path / "union.txt").write_text("\n".join([*words, "new"]))
    return path


@pytest.fixture(autouse=True)
def _enter_directory(directory, monkeypatch):
    monkeypatch.chdir(directory)


def train_model(arguments):
    run("train", *arguments.split(), *TEXTS.split(), "--out", "out")
    return lwrnnlm.load_model("out")


@pytest.mark.parametrize(
    ("arguments", "epoch_count"),
    [
        ("", 2),
        ("--tuning-epochs 10", 10),
        ("--epochs 3", 3),
        ("--epochs 1", 1),
        ("--epochs 1 --tuning-epochs 2", 2),
        ("--epochs 4 --tuning-epochs 1", 1),
    ],
)
def test_warm_start_runs_the_requested_epochs(arguments, epoch_count):
    model = train_model(f"rnn --init rnn --patience 99 {arguments}")
    assert len(model.history) == epoch_count


def test_python_warm_start_is_not_capped_by_the_default_epochs():
    settings = lwrnnlm.NetworkSettings(tuning_epochs=10, patience=99)
    init = lwrnnlm.load_model("rnn")
    assert len(lwrnnlm.train_rnn("train", "train", settings, init=init).history) == 10
    with pytest.raises(lwrnnlm.LwrnnlmError, match="has 8"):
        lwrnnlm.train_rnn(
            "train", "train", lwrnnlm.NetworkSettings(hidden_size=9), init=init
        )


def test_options_that_repeat_the_initial_model_are_accepted():
    repeated = "--vocab same.txt --unit word --hidden-size 8 --output full --tied"
    model = train_model(f"rnn --init rnn {repeated}")
    assert model.vocab == lwrnnlm.load_model("rnn").vocab


def test_warm_start_keeps_every_network_of_an_ensemble():
    assert len(train_model("rnn --init pair").members) == 2


def test_explicit_batch_size_holds_on_a_small_text(monkeypatch):
    sizes, train_step = [], CpuNetwork.train_step

    def record_size(network, batch, *arguments):
        sizes.append(len(batch.targets))
        return train_step(network, batch, *arguments)

    monkeypatch.setattr(CpuNetwork, "train_step", record_size)
    train_model("rnn --hidden-size 8 --epochs 1 --batch-tokens 100")
    assert np.mean(sizes) == pytest.approx(100, rel=0.2)


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        ("rnn --init rnn --vocab union.txt", "--vocab"),
        ("rnn --init rnn --vocab-size 3", "--vocab-size"),
        ("rnn --init rnn --unit char", "--unit"),
        ("rnn --init rnn --hidden-size 256", "--hidden-size"),
        ("rnn --init rnn --output class", "--output"),
        ("rnn --init rnn --no-tied", "--tied"),
        ("feedforward --init rnn", "--architecture"),
        ("rnn --tuning-epochs 3", "--tuning-epochs"),
        ("lwrnn --lw lw --init rnn --layers 2", "--layers"),
        ("lwrnn --lw lw --init rnn --no-warm-start", "--no-warm-start"),
        ("lwrnn --lw lw --no-warm-start --tuning-epochs 1", "--tuning-epochs"),
        ("lwrnn --lw lw --warm-start", "--warm-start"),
    ],
)
def test_option_without_effect_is_refused(arguments, flag):
    assert flag in run_cli_expecting_error(
        "train", *arguments.split(), *TEXTS.split(), "--out", "no"
    )
    assert not list(Path().glob("no*"))


def test_sampler_options_need_pitman_yor():
    arguments = "train ngram --text train --order 2 --samples 3 --out no"
    assert "--samples has no effect" in run_cli_expecting_error(*arguments.split())
