"""A small dev set must not make tuning worse than the first pass."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from nbest_helpers import sentences, toy_lists, write_lists
from scipy.optimize import approx_fprime

from lwrnnlm_plugin.core.score_weights import Feature
from lwrnnlm_plugin.graphs.weights import GraphWeights
from lwrnnlm_plugin.hypotheses.nbest import NBestLists
from lwrnnlm_plugin.lm.ngram.training import train_ngram
from lwrnnlm_plugin.rescoring.nbest import compute_total_scores
from lwrnnlm_plugin.rescoring.score_cache import TokenScores
from lwrnnlm_plugin.tuning import first_pass as first_pass_tuning
from lwrnnlm_plugin.tuning.cross_validation import (
    compute_step_size,
    select_grid_point,
    split_folds,
)
from lwrnnlm_plugin.tuning.prior import FeatureStatistics, Prior
from lwrnnlm_plugin.tuning.tuner import tune

LIST_SIZE = 8


def simulate_lists(utterance_count, seed, lm_signal, score_scale=1.0):
    """Returns lists and an LM's scores. Both are noisy measures of the errors."""
    rng, records, lm_scores = np.random.default_rng(seed), [], []
    for index in range(utterance_count):
        errors = rng.integers(4, size=LIST_SIZE)
        scores = rng.normal(-errors, 1.5)
        hyps = []
        for i in np.argsort(-scores):
            words = ["A"] * (5 - errors[i]) + [f"X{i}"] * errors[i]
            words += ["B" * rng.integers(1, 5) + str(i)]
            hyps.append({"text": " ".join(words), "score": score_scale * scores[i]})
            lm_scores.append(rng.normal(-20 - lm_signal * errors[i], 4))
        records.append({"id": index, "ref": "A A A A A B", "hyps": hyps})
    count = len(lm_scores)
    tokens = np.float32(lm_scores), np.zeros(count, bool), np.arange(count + 1)
    return NBestLists.from_records(records), [TokenScores("vocabulary", *tokens)]


def measure_error_ratios(utterance_count, lm_signal, score_scale=1.0):
    """Returns held-out errors over the first pass's, for each of 20 dev sets."""
    lists, scores = simulate_lists(1000, 99, lm_signal, score_scale)
    errors, counts = lists.errors(), []
    for seed in range(20):
        dev = simulate_lists(utterance_count, seed, lm_signal, score_scale)
        totals = compute_total_scores(lists, tune(*dev).weights, scores)
        counts.append(errors[lists.best(totals)].sum())
    return np.array(counts) / errors[lists.best(lists.score)].sum()


def test_ten_utterances_gain_from_a_useful_lm_at_any_score_scale():
    ratios = measure_error_ratios(10, lm_signal=5.0)
    assert ratios.max() <= 1 and np.count_nonzero(ratios < 1) >= 5
    np.testing.assert_allclose(measure_error_ratios(10, 5.0, 50.0), ratios, atol=0.003)


@pytest.mark.parametrize("utterance_count", [1, 10, 50])
def test_random_lm_adds_under_one_percent_of_errors(utterance_count):
    ratios = measure_error_ratios(utterance_count, lm_signal=0.0)
    assert ratios.max() < 1.01 and np.count_nonzero(ratios > 1) <= 1


def test_the_step_size_grows_with_the_evidence():
    steps = [tune(*simulate_lists(n, 0, 2.0)).step_size for n in (1, 30, 600)]
    assert 0 == steps[0] < steps[1] < 0.95 < steps[2] < 1
    assert compute_step_size(np.array([100.0, 0, 0])) == 0
    assert compute_step_size(-np.ones(50)) == compute_step_size(np.zeros(5)) == 0


@pytest.mark.parametrize("utterance_count", [1, 3, 10, 333, 5000])
def test_each_utterance_is_held_out_once(utterance_count):
    assert (sum(split_folds(utterance_count)) == 1).all()


def test_the_prior_gradient_matches_finite_differences():
    kinds = "acoustic", "first_pass_lm", "words", "letters", "lm", "subtracted_lm"
    features = [
        FeatureStatistics(Feature(kind), 1.0 + i, 3.0 * i - 20)
        for i, kind in enumerate(kinds)
    ]
    prior = Prior.from_statistics(features, 2.0)
    point = np.random.default_rng(0).random(len(kinds))
    expected = approx_fprime(point, lambda x: prior.compute_penalty(x)[0])
    np.testing.assert_allclose(prior.compute_penalty(point)[1], expected, atol=1e-4)


def test_a_grid_moves_from_the_prior_only_on_evidence():
    coordinates = np.linspace(0, 3, 7)[:, None]
    rng, moved_count = np.random.default_rng(0), 0
    for _ in range(100):
        moved_count += select_grid_point(rng.poisson(1, (7, 10)), coordinates) != 0
    assert moved_count <= 15
    rates = 1 + (coordinates - 2) ** 2
    assert select_grid_point(rng.poisson(rates, (7, 500)), coordinates) == 4


def test_first_pass_weights_move_only_on_evidence():
    def tune_first_pass(utterance_count, seed):
        lists, (scores,) = simulate_lists(utterance_count, seed, lm_signal=0.0)
        zeros = np.zeros(len(lists.texts))
        unweighted = NBestLists(
            *(lists.name, lists.ids, lists.offsets, lists.texts),
            *(lists.score + scores.scores, np.float64(scores.scores)),
            *({"graph_words": zeros, "graph_unknowns": zeros}, lists.refs),
        )
        return first_pass_tuning.tune_on_lists(unweighted, GraphWeights(0.4))

    assert {tune_first_pass(1, seed) for seed in range(10)} == {GraphWeights(0.4)}
    assert tune_first_pass(500, 0).lm_scale < 0.1


def test_the_benchmark_prints_a_row_for_each_size(tmp_path):
    script = Path(__file__).parents[1] / "benchmarks/small_dev_sets.py"
    train_ngram(sentences(200, 7), 2).save(tmp_path / "lm")
    dev = write_lists(tmp_path / "dev.jsonl", toy_lists(40, 1))
    arguments = [f"--dev={dev}", f"--lm={tmp_path / 'lm'}", "--size=10", "--draws=2"]
    result = CliRunner().invoke(
        runpy.run_path(str(script))["main"], arguments, catch_exceptions=False
    )
    rows = [line.split("|")[1:3] for line in result.stdout.splitlines()[-2:]]
    assert [(int(size), float(change) < 0) for size, change in rows] == [
        (10, True),
        (40, True),
    ]
