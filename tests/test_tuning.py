"""The tuner's weights, feature selection and notes."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from nbest_helpers import WORDS, record, sentences, toy_lists

from lwrnnlm_plugin import LwrnnlmError, Vocabulary, read_corpus
from lwrnnlm_plugin.hypotheses.nbest import NBestLists
from lwrnnlm_plugin.lm.ngram.training import train_ngram
from lwrnnlm_plugin.rescoring.nbest import compute_total_scores, rescore_nbest
from lwrnnlm_plugin.rescoring.score_cache import ListScorer
from lwrnnlm_plugin.scoring.weights import Term, Weights
from lwrnnlm_plugin.tuning.nbest import tune_nbest
from lwrnnlm_plugin.tuning.objective import _compute_mixture_gradients
from lwrnnlm_plugin.tuning.tuner import tune

SHARED = Path(__file__).resolve().parents[2] / "shared/data/en"


def train_bigram(texts):
    return train_ngram(read_corpus(texts, Vocabulary(WORDS)), 2)


@pytest.fixture(scope="module")
def matched_lm():
    return train_bigram(sentences(500, 7))


@pytest.fixture(scope="module")
def dev():
    return NBestLists.from_records(toy_lists(150, 1))


@pytest.fixture(scope="module")
def held_out():
    return NBestLists.from_records(toy_lists(300, 2))


def count_errors(lists, lms, weights, subtract=()):
    scores = rescore_nbest(lists, lms, weights, subtract).scores
    return lists.errors()[lists.best(scores)].sum()


def randomize_scores(scores, seed):
    rng = np.random.default_rng(seed)
    return replace(scores, scores=np.float32(rng.normal(-3, 1, len(scores.scores))))


def test_tuned_weights_are_near_the_grid_optimum_on_held_out_lists(
    matched_lm, dev, held_out
):
    tuning = tune_nbest(dev, [matched_lm])
    grid = [Weights(("x",), (Term((0,), scale=x),)) for x in np.linspace(0, 5, 26)]
    counts = [count_errors(held_out, [matched_lm], x) for x in grid]
    actual = count_errors(held_out, [matched_lm], tuning.weights)
    assert actual - min(counts) < 0.03 * (counts[0] - min(counts))
    assert tuning.wer < tuning.first_pass_wer / 2 and not tuning.notes


def test_random_lm_gets_weight_zero_and_a_warning(matched_lm, dev, caplog):
    random_scores = randomize_scores(ListScorer(matched_lm)(dev), 0)
    tuning = tune(dev, [random_scores], ["random"])
    assert tuning.weights == Weights(("random",)) and tuning.dropped == ("random",)
    assert tuning.wer == tuning.first_pass_wer
    assert "random gets weight 0" in caplog.text and "bootstrap noise" in caplog.text


def test_selection_rejects_noise_and_keeps_a_small_gain(matched_lm, dev):
    real = ListScorer(matched_lm)(dev)
    kept = {"noise": 0, "modest": 0}
    for seed in range(20):
        random_scores = randomize_scores(real, seed)
        weak = replace(
            real, scores=random_scores.scores + np.float32(0.25) * real.scores
        )
        kept["noise"] += bool(tune(dev, [random_scores]).weights.used)
        kept["modest"] += bool(tune(dev, [weak]).weights.used)
    assert kept["noise"] <= 1 and kept["modest"] >= 18


@pytest.mark.parametrize("combine", ["linear", "log-linear"])
def test_selection_keeps_one_of_duplicate_lms(matched_lm, dev, combine):
    assert tune_nbest(dev, [matched_lm] * 3, combine=combine).weights.used == [0]
    tuning = tune_nbest(dev, [matched_lm] * 3, combine=combine, keep_all=True)
    assert tuning.weights.used == [0, 1, 2]


def test_complementary_lms_are_interpolated_per_token(dev, held_out):
    pairs = [x for s in sentences(500, 7) for x in itertools.pairwise(s.split())]
    partial_lms = [
        train_bigram([" ".join(x) for x in pairs if WORDS.index(x[0]) % 2 == side])
        for side in (0, 1)
    ]
    weights = tune_nbest(dev, partial_lms, combine="linear").weights
    (term,) = weights.terms
    assert term.members == (0, 1) and 0.2 < term.mixture[0] < 0.8
    single = min(
        count_errors(held_out, [x], tune_nbest(dev, [x]).weights) for x in partial_lms
    )
    assert count_errors(held_out, partial_lms, weights) < single


def test_mixture_gradients_match_finite_differences():
    probs = np.float32(np.random.default_rng(0).random((400, 3)) ** 20 + 1e-20)
    offsets, point = np.array([0, 1, 9, 400]), np.array([0.2, 0.5, 0.1])

    def compute_value(x):
        return x.sum() * np.add.reduceat(np.log(probs @ (x / x.sum())), offsets[:-1])

    gradients = _compute_mixture_gradients(probs, offsets, point / point.sum())
    differences = [
        (compute_value(point + x) - compute_value(point - x)) / 2e-6
        for x in 1e-6 * np.eye(3)
    ]
    np.testing.assert_allclose(gradients @ point, compute_value(point))
    np.testing.assert_allclose(gradients.T, differences, rtol=1e-5)


def test_word_penalty_compensates_for_deletions(matched_lm):
    records = toy_lists(150, 3)
    for x in records:
        short = " ".join(x["ref"].split()[:-2])
        x["hyps"].append({"text": short, "score": x["hyps"][-1]["score"]})
    lists = NBestLists.from_records(records)
    weights = tune_nbest(lists, [matched_lm]).weights
    assert weights.word_penalty < 0
    without = replace(weights, word_penalty=0.0, letter_bonus=0.0)
    assert (
        count_errors(lists, [matched_lm], weights)
        < count_errors(lists, [matched_lm], without) / 2
    )


def test_oov_penalty_preserves_oov_names(matched_lm):
    records = toy_lists(100, 3)
    for number, ref in enumerate(sentences(40, 4)):
        name = f"{ref} ZOE"
        records.append(record(f"n{number}", name, (name, 0), (f"{ref} BA", -0.5)))
    lists = NBestLists.from_records(records)
    weights = tune_nbest(lists, [matched_lm]).weights
    hyps = rescore_nbest(lists, [matched_lm], weights).hyps
    assert weights.terms[0].oov_penalty < 0
    assert all(hyps[f"n{i}"].endswith("ZOE") for i in range(40))


def add_lm_bias(records, model, key=None):
    for x in records:
        scores = model.score([hyp["text"] for hyp in x["hyps"]])
        for hyp, score in zip(x["hyps"], scores, strict=True):
            hyp["score"] += score
            hyp.update({key: score} if key else {})
        x["hyps"].sort(key=lambda hyp: -hyp["score"])
    return NBestLists.from_records(records)


def test_an_internal_lm_is_subtracted():
    weak = train_bigram(sentences(8, 7))
    internal = train_bigram(sentences(100, 8, grammar=5))
    dev, test = (add_lm_bias(toy_lists(300, seed), internal) for seed in (1, 2))
    weights = tune_nbest(dev, [weak], [internal]).weights
    assert -2 < weights.lm_weights()[1] < -0.5
    plain = count_errors(test, [weak], tune_nbest(dev, [weak]).weights)
    assert count_errors(test, [weak], weights, [internal]) < plain


def test_a_bad_first_pass_lm_is_replaced():
    weak, bad = (
        train_bigram(sentences(8, 7)),
        train_bigram(sentences(100, 8, grammar=5)),
    )
    dev = add_lm_bias(toy_lists(300, 1), bad, "first_pass_lm")
    assert 0 <= tune_nbest(dev, [weak]).weights.first_pass_lm_scale < 0.25


def test_the_first_pass_lm_is_not_counted_twice(matched_lm):
    single = tune_nbest(
        NBestLists.from_records(toy_lists(300, 1)), [matched_lm]
    ).weights
    dev = add_lm_bias(toy_lists(300, 1), matched_lm, "first_pass_lm")
    combined = tune_nbest(dev, [matched_lm], keep_all=True).weights
    total = combined.first_pass_lm_scale + combined.lm_weights()[0]
    assert total == pytest.approx(single.lm_weights()[0], rel=0.2)
    assert tune_nbest(dev, [matched_lm]).weights.used == []


def test_extra_scores_are_tuned_with_either_sign(matched_lm, caplog):
    rng, records = np.random.default_rng(0), toy_lists(150, 1)
    for x in records:
        for hyp in x["hyps"]:
            cost = -matched_lm.score([hyp["text"]])[0]
            hyp.update(
                cost=cost, random=rng.normal(), wer=float(hyp["text"] != x["ref"])
            )
    lists = NBestLists.from_records(records)
    tuning = tune(lists, [])
    assert list(tuning.weights.extra) == ["cost"] and tuning.weights.extra["cost"] < 0
    assert "'wer' depends on the reference" in caplog.text
    assert not tune(lists, [], ignore_scores=["cost"]).weights.extra


def test_optima_at_a_bound_are_reported(matched_lm, dev):
    records = toy_lists(100, 1)
    for x in records:
        for hyp in x["hyps"]:
            hyp["score"] *= -1
    notes = tune_nbest(NBestLists.from_records(records), [matched_lm]).notes
    assert "edge of their range" in notes[0]
    notes = tune_nbest(dev, [], [matched_lm], keep_all=True).notes
    assert "is 0, at the edge" in notes[0]


def test_long_lists_are_searched_below_the_first_shortlist(matched_lm):
    lists = NBestLists.from_records(toy_lists(40, 1, size=300))
    scores = [ListScorer(matched_lm)(lists)]

    def count_weighted_errors(weights):
        return lists.errors()[
            lists.best(compute_total_scores(lists, weights, scores))
        ].sum()

    grid = [
        count_weighted_errors(Weights(("x",), (Term((0,), scale=x),)))
        for x in range(12)
    ]
    assert count_weighted_errors(tune(lists, scores).weights) <= min(grid) + 3 < grid[0]


def test_sets_without_alternatives_or_references(matched_lm):
    single_hypotheses = [record("a", "BA", ("BE", 0)), record("b", "BA")]
    assert not tune_nbest(
        NBestLists.from_records(single_hypotheses), [matched_lm]
    ).weights.used
    with pytest.raises(LwrnnlmError, match="needs references"):
        tune_nbest(
            NBestLists.from_records([record("a", None, ("BE", 0))]), [matched_lm]
        )


@pytest.mark.skipif(not SHARED.exists(), reason="../shared/data is missing")
def test_a_trigram_of_books_lowers_the_wer_of_real_lists():
    model = train_ngram(SHARED / "text/books.txt.xz", 3)
    tuning = tune_nbest(SHARED / "nbest/dev-other.jsonl.xz", [model])
    assert round(tuning.first_pass_wer, 2) == 16.76 and tuning.wer < 15.845


def test_sentence_lengths_do_not_trigger_the_acoustic_weight_note(matched_lm):
    records, prefix = toy_lists(150, 1), " ".join(sentences(20, 3))
    for entry in records[::2]:
        entry["ref"] = f"{prefix} {entry['ref']}"
        for hypothesis in entry["hyps"]:
            hypothesis["text"] = f"{prefix} {hypothesis['text']}"
    lms = [matched_lm, train_bigram(sentences(500, 8))]
    lists = NBestLists.from_records(records)
    tuning = tune_nbest(lists, lms, combine="linear", keep_all=True)
    assert [len(term.members) for term in tuning.weights.terms] == [2]
    assert not [note for note in tuning.notes if "almost no weight" in note]
