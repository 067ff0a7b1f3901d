"""The banded output layer, against one dense softmax for each block."""

import numpy as np
import pytest
import torch

from lwrnnlm_plugin.neural import torch_output
from lwrnnlm_plugin.neural.classes import Layout
from lwrnnlm_plugin.neural.torch_output import TorchOutputLayer, plan_bands


def create_layer(rng):
    sizes = rng.integers(1, 20, rng.integers(1, 12))
    starts = np.cumsum([0, *sizes, len(sizes)])
    layout = Layout(np.arange(starts[-2], dtype=np.int32), starts)
    table = torch.tensor(rng.normal(size=(starts[-1], 5)), dtype=torch.float32)
    bias = torch.tensor(rng.normal(size=starts[-1]), dtype=torch.float32)
    return TorchOutputLayer(layout, table, bias)


def compute_dense_scores(layout, table, bias, hidden):
    blocks = (hidden @ table.T + bias).split(np.diff(layout.starts).tolist(), dim=1)
    within = torch.cat([x.log_softmax(dim=1) for x in blocks], dim=1)
    return within[:, : layout.word_rows] + within[:, layout.class_rows]


@pytest.fixture(params=range(8))
def rng(request, monkeypatch):
    generator = np.random.default_rng(request.param)
    band_logits, max_logits = sorted(generator.choice([1, 60, 500, 10**6], 2))
    monkeypatch.setitem(torch_output._BAND_LOGITS, "cpu", band_logits)
    monkeypatch.setitem(torch_output._MAX_LOGITS, "cpu", max_logits)
    return generator


def test_bands_cover_each_query_once_within_the_limit(rng):
    starts = create_layer(rng).layout.starts
    counts = rng.integers(0, 3, len(starts) - 1) * rng.integers(
        40, size=len(starts) - 1
    )
    blocks, covered = np.repeat(np.arange(len(counts)), counts), []
    for queries, span in plan_bands(starts, counts, 100, 200):
        covered += range(queries.start, queries.stop)
        assert (queries.stop - queries.start) * (span.stop - span.start) <= 200
        assert 0 <= span.start <= starts[blocks[queries]].min()
        assert starts[blocks[queries] + 1].max() <= span.stop <= starts[-1]
    assert covered == list(range(len(blocks)))


def test_scores_match_dense_softmaxes(rng):
    layer = create_layer(rng)
    hidden = torch.tensor(rng.normal(size=(9, 5)), dtype=torch.float32)
    rows = torch.tensor(rng.integers(9, size=70))
    targets = torch.tensor(rng.integers(layer.layout.word_rows, size=70))
    expected = compute_dense_scores(layer.layout, layer.table, layer.bias, hidden)
    np.testing.assert_allclose(
        layer.score_targets(hidden, rows, targets), expected[rows, targets], atol=1e-5
    )


def test_draws_follow_dense_softmaxes(rng):
    layer, count = create_layer(rng), 1500
    hidden = torch.tensor(rng.normal(size=(2, 5)), dtype=torch.float32)
    drawn = layer.draw_targets(hidden.repeat(count, 1), torch.manual_seed(0))
    scores = compute_dense_scores(layer.layout, layer.table, layer.bias, hidden)
    for row, expected in enumerate(count * scores.exp()):
        found = drawn[row::2].bincount(minlength=len(expected))
        assert ((found - expected).abs() <= 4 * expected.sqrt() + 2).all()


def test_train_step_matches_autograd(rng):
    layer = create_layer(rng)
    hidden = torch.tensor(rng.normal(size=(30, 5)), dtype=torch.float32)
    targets = rng.integers(layer.layout.word_rows, size=30)
    leaves = [x.clone().requires_grad_() for x in (layer.table, layer.bias, hidden)]
    expected_loss = -compute_dense_scores(layer.layout, *leaves)[
        range(30), targets
    ].sum()
    d_table, d_bias, d_hidden = torch.autograd.grad(expected_loss, leaves)
    steps = 0.1 / (1 + d_table.square().mean(dim=1)).sqrt()
    expected = layer.table - steps[:, None] * d_table, layer.bias - steps * d_bias

    loss, gradient = layer.train_step(hidden, targets, torch.ones(len(steps)), 0.1)
    assert float(loss) == pytest.approx(expected_loss.item(), rel=1e-5)
    np.testing.assert_allclose(gradient, d_hidden, atol=1e-5)
    np.testing.assert_allclose(layer.table, expected[0], atol=1e-5)
    np.testing.assert_allclose(layer.bias, expected[1], atol=1e-5)
