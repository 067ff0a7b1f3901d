"""Exported networks, run by onnxruntime as sherpa-onnx runs them."""

import numpy as np
import pytest
from click.testing import CliRunner

from lwrnnlm_plugin import LwrnnlmError
from lwrnnlm_plugin.cli import exporting
from lwrnnlm_plugin.integrations.onnx_export import export_onnx
from lwrnnlm_plugin.neural.settings import NetworkSettings
from lwrnnlm_plugin.neural.training import train_network

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

TEXT = ["▁a b ▁c", "▁c d d ▁a", "▁a", "▁c b ▁a d b"] * 10
TOKENS = ["<blk>", "<sos/eos>", "<unk>", "d", "▁c", "extra", "b", "▁a"]
SHAPES = [
    {"layers": 2, "classes": 3},
    {"output": "full", "tied": False},
    {"architecture": "elman", "layers": 2, "classes": 2},
]


@pytest.fixture(scope="module", params=SHAPES)
def model(request):
    settings = NetworkSettings(hidden_size=10, epochs=2, **request.param)
    return train_network(TEXT, TEXT, settings)


def write_table(directory, tokens):
    path = directory / "tokens.txt"
    lines = (f"{token} {i}\n" for i, token in enumerate([*tokens, "#0", "#1"]))
    path.write_text("".join(lines), encoding="utf-8")
    return path


def open_session(path):
    """Returns a function of positional inputs, and the file's metadata."""
    onnx.checker.check_model(str(path), full_check=True)
    session = onnxruntime.InferenceSession(
        str(path), providers=["CPUExecutionProvider"]
    )
    names = [node.name for node in session.get_inputs()]
    metadata = {
        k: int(v) for k, v in session.get_modelmeta().custom_metadata_map.items()
    }
    return lambda *x: session.run(None, dict(zip(names, x, strict=True))), metadata


def test_offline_scores_equal_the_models(model, tmp_path):
    model.save(tmp_path / "m")
    arguments = [tmp_path / "m", "--tokens", write_table(tmp_path, TOKENS)]
    arguments += ["--out", tmp_path / "lm.onnx"]
    assert CliRunner().invoke(exporting.onnx, list(map(str, arguments))).exit_code == 0
    run, _ = open_session(tmp_path / "lm.onnx")
    for lines in (["▁a b", "", "▁c extra d <unk> ▁a", "d"], [""]):
        lengths = np.array([len(line.split()) for line in lines])
        x = np.zeros((len(lines), lengths.max()), np.int64)
        for row, line in zip(x, lines, strict=True):
            row[: len(line.split())] = [TOKENS.index(token) for token in line.split()]
        (nll,) = run(x, lengths)
        assert nll.dtype == np.float32
        np.testing.assert_allclose(-nll, model.score(lines), atol=1e-4)


@pytest.mark.parametrize("tokens", [TOKENS, [x for x in TOKENS if x != "<sos/eos>"]])
def test_streaming_scores_equal_the_models(model, tmp_path, tokens):
    export_onnx(model, tmp_path / "lm.onnx", write_table(tmp_path, tokens), True)
    run, metadata = open_session(tmp_path / "lm.onnx")
    lines, sos = ["▁c d extra", "▁a b ▁c"], metadata["sos_id"]
    ids = np.array([[sos, *map(tokens.index, line.split()), sos] for line in lines])
    initial_state = np.zeros(
        (metadata["num_layers"], 2, metadata["hidden_size"]), np.float32
    )
    states, totals = [initial_state, initial_state], np.zeros(2)
    for step in range(4):
        scores, *states = run(ids[:, step : step + 1].copy(), *states)
        # Rescoring reads the blank's column as the loss of all tokens so far.
        np.testing.assert_allclose(-scores[:, 0], totals, atol=1e-4)
        totals += scores[[0, 1], ids[:, step + 1]]
    assert scores.shape == (2, len(tokens)) and np.isfinite(scores).all()
    if sos:
        np.testing.assert_allclose(totals, model.score(lines), atol=1e-4)
    np.testing.assert_allclose(
        run(ids[:, :4].copy(), initial_state, initial_state)[0], scores, atol=1e-4
    )
    _, *states = run(ids[:, :2].copy(), initial_state, initial_state)
    np.testing.assert_allclose(run(ids[:, 2:4].copy(), *states)[0], scores, atol=1e-4)


def test_other_tokens_and_other_models_are_refused(model, toy_rnn, tmp_path):
    out, table = tmp_path / "lm.onnx", write_table(tmp_path, ["<blk>", "A", "B", "d"])
    with pytest.raises(LwrnnlmError, match=r"tokens\.txt covers only 25\.0%"):
        export_onnx(model, out, table)
    with pytest.raises(LwrnnlmError, match="single network"):
        export_onnx(toy_rnn, out, table)
    assert not out.exists()
