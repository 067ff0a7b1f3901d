"""Deep and cold fusion: the layers, the frozen LM, and the recipe's parts."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from fixtures import run, run_cli_expecting_error
from graph_helpers import TOKENS, create_ctc_log_probs
from workspace import write_inputs, write_lines

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin.cli.recipe_step import load_tool
from lwrnnlm_plugin.core.storage import read_record
from lwrnnlm_plugin.experiments.las import LasNetwork, compress_frames
from lwrnnlm_plugin.experiments.las_recognizer import LasDecoder
from lwrnnlm_plugin.text.transcripts import read_table

CHARS = "--text", "train.txt", "--unit", "char", "--word-boundary", "|"
TRAIN = "train-las", "--train", "speech/train", "--valid", "speech/valid"
TRAIN += "--tokens", "tokens.txt", "--hidden-size", 32, "--batch-size", 7
TRAIN += "--learning-rate", 0.03


def run_script(name, *arguments):
    return CliRunner().invoke(load_tool(name), list(arguments), catch_exceptions=False)


def encode_text(text):
    return [TOKENS.index(letter) for word in text.split() for letter in f"{word}|"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fusion")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("LWRNNLM_WORKERS", "1")
        write_inputs(directory)
        write_lines("data/dev/utt2spk", (f"dev-{i} s{i % 8}" for i in range(24)))
        run_script("fusion_split", "data/dev", "--held-out", "1", "--out", "speech")
        network = *CHARS[:2], "--valid", "valid.txt", "--hidden-size", 16, "--epochs", 3
        run("train", "ngram", *CHARS, "--order", 6, "--out", "ngram")
        run("train", "rnn", *network, *CHARS[2:], "--out", "rnn")
        run("train", "lw", *CHARS, "--instances", 2, "--sweeps", 2, "--out", "lw")
        run("train", "lwrnn", "--lw", "lw", *network, "--out", "lrn")
        run(*TRAIN, "--epochs", 20, "--out", "las/no-lm")
        deep, cold = (("--fusion", kind, "--lm") for kind in ("deep", "cold"))
        run(
            *TRAIN,
            *deep,
            "lrn",
            "--init",
            "las/no-lm",
            "--epochs",
            3,
            "--out",
            "las/deep",
        )
        run(*TRAIN, *cold, "rnn", "--epochs", 2, "--out", "las/cold")
        run(*TRAIN, *cold, "ngram", "--epochs", 20, "--out", "las/cold-ngram")
    return directory


@pytest.fixture(autouse=True)
def _enter_directory(trained, monkeypatch):
    monkeypatch.chdir(trained)


def test_the_layers_compute_the_papers_equations():
    torch.manual_seed(0)
    state, lm = torch.randn(2, 3, 4), torch.randn(2, 3, 5)
    s, m = state[1, 2].numpy(), lm[1, 2].numpy()

    def affine(layer, vector):
        return layer.weight.detach().numpy() @ vector + layer.bias.detach().numpy()

    deep, cold = lwrnnlm.DeepFusion(5), lwrnnlm.ColdFusion(4, 5, 6, depth=2)
    gated = m / (1 + np.exp(-affine(deep.gate, m)))
    assert deep(state, lm)[1, 2].tolist() == pytest.approx([*s, *gated], abs=1e-6)
    h = np.maximum(affine(cold.project, np.maximum(m - m.max() + 2, 0) / 2), 0)
    gated = h / (1 + np.exp(-affine(cold.gate, np.r_[s, h])))
    assert cold(state, lm + 7)[1, 2].tolist() == pytest.approx([*s, *gated], abs=1e-5)


@pytest.mark.parametrize("name", ["ngram", "rnn", "lrn"])
def test_frozen_lm_token_scores_equal_text_scores(name):
    texts = ["THE CAT SEES A BAT", "", "A HOG"]
    lm, tokens = lwrnnlm.FrozenLm(name, "tokens.txt", 0), list(map(encode_text, texts))
    logits = lm.read(tokens, lm.logits)
    totals = [
        rows[range(len(ids) + 1), [*ids, 0]].sum()
        for ids, rows in zip(tokens, logits, strict=True)
    ]
    assert totals == pytest.approx(lm.model.score(texts), abs=1e-3)


def test_hidden_states_are_the_output_layer_inputs():
    lm = lwrnnlm.FrozenLm("rnn", TOKENS, 0)
    state = lm.advance(lm.start(2), [0, 1], encode_text("A"))
    weights, rows = lm.model.weights, lm.model.layout.rows[1:]
    logits = lm.hidden(state).numpy() @ weights["output"].T + weights["output_bias"]
    differences = lm.model.distribution(state)[:, 1:] - logits[:, rows]
    assert np.ptp(differences[0] - differences[1]) < 1e-4

    lm = lwrnnlm.FrozenLm("lrn", TOKENS, 0)
    state, expected = lm.advance(lm.start(1), [0], encode_text("A")[:1]), 0
    networks = [instance.network for instance in lm.model.instances]
    for weight, latent in zip(state[0][0], state[1][0], strict=True):
        outputs = [
            net.hidden(net.advance(net.start(), [0], [latent])) for net in networks
        ]
        expected += weight * np.concatenate(outputs, axis=1)
    assert lm.hidden(state).numpy() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["no-lm", "deep", "cold"])
@torch.no_grad()
def test_search_scores_equal_training_scores_with_any_padding(name):
    network, texts = lwrnnlm.load_las(f"las/{name}"), ["A HOG", "THE CAT GETS A COAT"]
    frames = list(map(create_ctc_log_probs, texts))
    decoder, tokens, total = LasDecoder(network, frames), encode_text(texts[0]), 0.0
    scores = decoder.start()
    for token in tokens:
        total += scores[0, token]
        scores = decoder.step(
            np.array([0, 0, len(scores) - 1]), np.array([token, 3, 4])
        )
    lm_features = (
        network.lm.read([tokens], network.compute_lm_features) if network.lm else None
    )
    forward_score = network(
        [compress_frames(frames[0])], [torch.tensor([*tokens, 0])], lm_features
    )
    assert (total + scores[0, 0]).item() == pytest.approx(
        forward_score.item(), abs=1e-3
    )


def test_sentence_cannot_end_before_the_last_frames():
    torch.manual_seed(0)
    network = LasNetwork(TOKENS, lwrnnlm.LasSettings(hidden_size=8)).eval()
    network.output.bias.data[0] = 20
    decoder = LasDecoder(
        network, [create_ctc_log_probs("THE CAT SEES A BAT"), create_ctc_log_probs("")]
    )
    assert decoder.start()[:, 0].exp().tolist() == pytest.approx([0, 1], abs=1e-4)


def test_deep_fusion_trains_only_the_gate_and_the_output():
    base, deep = (
        lwrnnlm.load_las(f"las/{name}").state_dict() for name in ("no-lm", "deep")
    )
    changed = {
        key.split(".")[0] for key in base if not torch.equal(base[key], deep[key])
    }
    assert changed == {"output_hidden", "output"}
    assert deep["output_hidden.weight"][
        :, base["output_hidden.weight"].shape[1] :
    ].any()
    assert deep["fusion.gate.bias"] != -1


def test_recipe_steps_produce_a_report():
    assert list(read_table("speech/valid")) == ["dev-7", "dev-15", "dev-23"]
    assert len(read_table("speech/train")) == 21

    def fuse(name, decoder, *extra_options):
        command = "fuse", "--las", f"las/{decoder}", "--speech", "data/test", "--json"
        summary = run(
            *command, "--baseline-name", name, *extra_options, "--out-dir", "results"
        )
        return {
            name: entry["sets"]["test"]["wer"]
            for name, entry in json.loads(summary).items()
        }

    lms = "--lm", "shallow=rnn", "--lm", "shallow-ngram=ngram", "--lm-scale", 1
    rates = fuse("no-lm", "no-lm", *lms)
    for name in ("deep", "cold", "cold-ngram"):
        rates |= fuse(name, name)
    rates |= fuse("cold-swapped", "cold", "--swap-lm", "ngram")
    assert max(rates[name] for name in ("no-lm", "deep", "cold-ngram")) <= 20
    assert rates["shallow-ngram"] <= min(rates["no-lm"], 4)
    run_script(
        "fusion_report", "results", "las", "--set", "test", "--out-dir", "report"
    )
    table, wer_change = (
        Path("report/fusion.md").read_text(),
        rates["cold-swapped"] - rates["cold"],
    )
    assert f"{wer_change:+.2f} [" in table.split("minus cold ")[1].splitlines()[0]
    assert "cold-ngram" in Path("report/curves.svg").read_text()


def test_swap_lm_replaces_the_stored_lm():
    own, swapped = lwrnnlm.load_las("las/cold"), lwrnnlm.load_las("las/cold", "ngram")
    same = lwrnnlm.load_las("las/cold", "rnn")
    a, b, c = (
        LasDecoder(las, [create_ctc_log_probs("A")]).start()
        for las in (own, same, swapped)
    )
    assert torch.equal(a, b) and not torch.allclose(a, c)


def test_seed_makes_training_deterministic():
    def weights(seed):
        settings = lwrnnlm.LasSettings(hidden_size=4, epochs=1, seed=seed)
        network = lwrnnlm.train_las(*["speech/valid"] * 2, "tokens.txt", settings)
        return network.output.weight

    assert torch.equal(weights(1), weights(1)) and not torch.equal(
        weights(1), weights(2)
    )


def test_invalid_input_is_reported_and_nothing_is_written():
    run("train", "ngram", *CHARS[:2], "--order", 1, "--out", "words")
    run("train", "ngram", *CHARS[:4], "--order", 1, "--out", "unspaced")
    write_lines("lower/text", ["dev-0 the cat"])
    deep, cold = ("--fusion", "deep", "--init", "las/no-lm"), ("--fusion", "cold")
    for message, arguments in [
        ("take an --lm", cold),
        ("as --init", ("--fusion", "deep", "--lm", "rnn")),
        ("hidden state", (*deep, "--lm", "ngram")),
        ("hidden state", (*deep, "--lm", "lw")),
        ("with no fusion", (*deep[:2], "--lm", "rnn", "--init", "las/cold")),
        ("own tokens", (*cold, "--lm", "words")),
        ("own tokens", (*cold, "--lm", "unspaced")),
    ]:
        assert message in run_cli_expecting_error(*TRAIN, *arguments, "--out", "never")
    lower = "train-las", "--train", "lower", *TRAIN[3:], "--out", "never"
    assert "dev-0 has 'a'" in run_cli_expecting_error(*lower)
    fuse = "fuse", "--speech", "data/test", "--out-dir", "never", "--las"
    assert "only cold" in run_cli_expecting_error(*fuse, "las/deep", "--swap-lm", "rnn")
    assert "no decoder" in run_cli_expecting_error(*fuse, "rnn")
    split = run_script("fusion_split", "data/dev", "--held-out", "8", "--out", "never")
    assert "only 8 speakers" in split.stderr
    assert not Path("never").exists()


@pytest.mark.parametrize("fusion", ["deep", "cold"])
def test_saving_writes_every_parameter_under_its_format_1_key(fusion, tmp_path):
    source = Path(__file__).parent / "format1/las" / fusion
    network = lwrnnlm.load_las(source)
    network.save(tmp_path / "copy")
    expected, actual = read_record(source), read_record(tmp_path / "copy")
    assert actual.settings == expected.settings
    np.testing.assert_equal(dict(actual.arrays), dict(expected.arrays))
    assert len(actual.arrays) == len(network.state_dict())


def test_fusion_in_worker_processes_equals_fusion_in_this_one(monkeypatch, tmp_path):
    monkeypatch.setattr(lwrnnlm.Las, "batch_size", 4)
    recognizer, grid = lwrnnlm.Las.open("las/no-lm"), lwrnnlm.FusionGrid((1.0,))
    transcripts = []
    for workers in (1, 2):
        out_dir = tmp_path / str(workers)
        arguments = recognizer, ["data/test"], ["ngram"], out_dir
        lwrnnlm.fuse(*arguments, grid=grid, workers=workers)
        transcripts.append(read_table(out_dir / "ngram/test/hyp.txt"))
    assert transcripts[0] == transcripts[1] and all(transcripts[0].values())
