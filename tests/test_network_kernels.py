"""The CPU kernels, against NumPy and torch's autograd."""

from dataclasses import replace

import numpy as np
import pytest

from lwrnnlm_plugin.core.symbols import BOS, EOS
from lwrnnlm_plugin.neural import elementwise
from lwrnnlm_plugin.neural.backends import open_network
from lwrnnlm_plugin.neural.batches import Batcher
from lwrnnlm_plugin.neural.classes import make_layout
from lwrnnlm_plugin.neural.matmul import matmul, prepare_operand
from lwrnnlm_plugin.neural.network import (
    MAX_GRADIENT_RMS,
    append_class_counts,
    initialize_moments,
    initialize_weights,
)
from lwrnnlm_plugin.neural.settings import TORCH_ON_CPU, NetworkSettings
from lwrnnlm_plugin.text.reading import read_corpus


@pytest.mark.parametrize("use_bfloat16", [False, True])
def test_products_of_all_shapes_and_layouts_match_numpy(use_bfloat16):
    rng = np.random.default_rng(0)
    for _ in range(300):
        m, k, n = rng.choice([0, 1, 2, 5, 6, 7, 16, 47, 48, 64, 65, 129, 259, 390], 3)
        # Small whole numbers are exact in bfloat16, so any difference is a fault.
        a, b, c = (
            rng.integers(-9, 10, shape).astype(np.float32, order=order)
            for shape, order in zip(
                [(m, k), (k, n), (m, n)], [*rng.choice(["C", "F"], 2), "C"], strict=True
            )
        )
        assert np.array_equal(matmul(a, b, use_bfloat16=use_bfloat16), a @ b)
        assert np.array_equal(
            matmul(a, prepare_operand(b, use_bfloat16), c.copy(), use_bfloat16),
            a @ b + c,
        )


def test_product_of_mismatched_shapes_is_refused():
    with pytest.raises(ValueError, match="Cannot multiply"):
        matmul(np.ones((2, 3), np.float32), np.ones((4, 2), np.float32))


def test_tanh_is_exact_to_float32_for_large_inputs():
    x = np.append(np.linspace(-30, 30, 4001), [-1e30, 1e30, np.inf, -np.inf])
    gates = x.astype(np.float32)[None]
    expected = np.tanh(gates.astype(float))
    out = np.empty_like(gates)
    elementwise.elman_forward(gates, out, out, out)
    np.testing.assert_allclose(out, expected, rtol=0, atol=3e-7)


def test_dropout_is_unbiased_repeatable_and_independent_between_seeds():
    masks = np.ones((3, 100_000), np.float32)
    for mask, seed in zip(masks, [7, 7, 8], strict=True):
        elementwise.apply_dropout(mask, 0.25, seed)
    assert np.array_equal(masks[0], masks[1])
    assert (masks[0] == 0).mean() == pytest.approx(0.25, abs=0.005)
    assert masks[0].mean() == pytest.approx(1, abs=0.01)
    assert abs(np.corrcoef(masks[0], masks[2])[0, 1]) < 0.015
    assert abs(np.corrcoef(masks[0, 1:], masks[0, :-1])[0, 1]) < 0.015


def _run_train_steps(device, settings, corpus, classes, steps, output_scale=1):
    """Returns the losses of a few updates, and all arrays after them."""
    rng, layout = np.random.default_rng(0), make_layout(corpus, classes)
    batcher = Batcher(corpus, layout, 64)
    weights = initialize_weights(settings, layout, batcher.counts, rng)
    for array in weights.values():
        array += rng.normal(0, 0.1, array.shape)
    weights["output"] *= output_scale
    moments = initialize_moments(
        weights, append_class_counts(0 * batcher.counts, layout)
    )
    network = open_network(device, settings, layout, weights, moments)
    batches = list(batcher.epoch(rng))[:steps]
    losses = [network.train_step(x, 0.003, i, i) for i, x in enumerate(batches, 1)]
    return losses, weights | moments


@pytest.mark.parametrize("classes", [1, 4])
@pytest.mark.parametrize(
    "shape",
    [
        {"architecture": "lstm", "hidden_size": 19},
        {"architecture": "lstm", "hidden_size": 64, "layers": 2, "tied": False},
        {"architecture": "elman", "hidden_size": 70, "layers": 2},
        {"architecture": "feedforward", "hidden_size": 21, "layers": 2, "order": 9},
        {"architecture": "factorised", "hidden_size": 16, "tied": False},
    ],
)
def test_kernel_updates_match_autograd(toy_corpus, shape, classes):
    settings = NetworkSettings(**shape, dropout=0, mixed_precision=False)
    losses, ours = _run_train_steps("cpu", settings, toy_corpus, classes, 3)
    expected_losses, expected = _run_train_steps(
        TORCH_ON_CPU, settings, toy_corpus, classes, 3
    )
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-4)
    for name, array in expected.items():
        # Adam's means are sums of gradients; Adagrad's steps are gradients too.
        error = np.linalg.norm(ours[name] - array) / np.linalg.norm(array)
        assert error < 1e-4, name


@pytest.mark.parametrize("architecture", ["lstm", "elman", "feedforward"])
def test_large_gradients_are_clipped_alike_on_all_devices(toy_corpus, architecture):
    settings = NetworkSettings(
        architecture, 16, tied=False, dropout=0, mixed_precision=False
    )
    ours, expected = (
        _run_train_steps(device, settings, toy_corpus, 1, 1, output_scale=1e4)[1]
        for device in ("cpu", TORCH_ON_CPU)
    )
    gradient = ours["bias0.means"] / (1 - elementwise.ADAM_DECAYS[0])
    assert np.sqrt(np.mean(gradient**2)) == pytest.approx(MAX_GRADIENT_RMS, rel=1e-3)
    for name in ("input0.means", "bias0.means", "embedding", "embedding.squares"):
        error = np.linalg.norm(ours[name] - expected[name])
        assert error < 1e-2 * np.linalg.norm(expected[name]), name


@pytest.mark.parametrize("value", [np.inf, np.nan, 1e30])
def test_overflowed_gradient_counts_as_zero(value):
    import torch

    from lwrnnlm_plugin.neural.torch_network import _clip_gradient

    gradient = np.array([1, value, -2], np.float32)
    assert not _clip_gradient(torch.tensor(gradient)).any()
    elementwise.clip_gradient(gradient, MAX_GRADIENT_RMS)
    assert not gradient.any()


def test_gradients_with_dropout_match_autograd_under_the_same_masks(
    toy_corpus, monkeypatch
):
    import torch

    settings = NetworkSettings(hidden_size=12, layers=2, mixed_precision=False)
    seeds = iter(np.random.default_rng(1).integers(2**32, size=3))

    def same_mask(mask, keep, generator):
        elementwise.apply_dropout(
            mask.fill_(keep).numpy().ravel(), 1 - keep, next(seeds)
        )
        return mask

    monkeypatch.setattr(torch.Tensor, "bernoulli_", same_mask)
    ours, expected = (
        _run_train_steps(device, settings, toy_corpus, 4, 1)[1]
        for device in ("cpu", TORCH_ON_CPU)
    )
    for name in ("input0.means", "recurrent1.means", "output", "embedding.squares"):
        np.testing.assert_allclose(ours[name], expected[name], atol=1e-5)


def test_mixed_precision_changes_gradients_only_slightly(toy_corpus):
    settings = NetworkSettings(hidden_size=33, dropout=0)
    use_bfloat16, exact = (
        _run_train_steps(
            "cpu", replace(settings, mixed_precision=mixed), toy_corpus, 4, 1
        )[1]
        for mixed in (True, False)
    )
    for name in ("input0.means", "recurrent0.means", "bias0.means"):
        assert np.linalg.norm(use_bfloat16[name] - exact[name]) < 0.03 * np.linalg.norm(
            exact[name]
        )


@pytest.mark.parametrize("count", [1, 3, 100, 101, 700])
def test_an_epoch_holds_every_sentence_once(count):
    rng = np.random.default_rng(count)
    lengths = [900, *rng.integers(1, 9, count - 1)]
    corpus = read_corpus([" ".join(rng.choice(list("abcdef"), n)) for n in lengths])
    layout, found = make_layout(corpus, 2), []
    batcher = Batcher(corpus, layout, 16)
    batches = list(batcher.epoch(rng))
    for batch in batches:
        firsts = np.cumsum(batch.sizes) - batch.sizes
        for sentence in range(batch.sizes[0]):
            at = firsts[batch.sizes > sentence] + sentence
            assert batch.inputs[at].tolist() == [
                layout.rows[BOS],
                *batch.targets[at[:-1]],
            ]
            found.append(batch.targets[at].tolist())
    expected = np.split(layout.rows[corpus.tokens], corpus.offsets[1:-1])
    assert sorted(found) == sorted(x.tolist() for x in expected)
    assert len(batches) == len(batcher)


def test_classes_group_words_with_the_same_left_context():
    rng = np.random.default_rng(0)
    kinds = rng.integers(2, size=6000)
    corpus = read_corpus([f"after{k} {'xy'[k]}{rng.integers(40)}" for k in kinds])
    layout = make_layout(corpus, 12)
    classes = layout.blocks[layout.rows]
    x, y = (classes[corpus.vocab.ids(f"{c}{i}" for i in range(40))] for c in "xy")
    assert np.isin(x, y).mean() < 0.1
    assert np.count_nonzero(classes[EOS:] == classes[EOS]) == 1
