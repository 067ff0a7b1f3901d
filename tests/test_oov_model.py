"""The spelling model of OOV words."""

from itertools import product

import numpy as np
import pytest

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin.rescoring.score_cache import ListScorer
from lwrnnlm_plugin.scoring.oov_model import SpellingModel, score_spellings
from lwrnnlm_plugin.scoring.weights import Term, Weights
from lwrnnlm_plugin.text.speller import Prefix

SYLLABLES = ["KA", "MI", "TO", "RU", "NE"]
NAMES = ["".join(x) for x in product(SYLLABLES, repeat=3)]
KNOWN, UNKNOWN = NAMES[::2], NAMES[1::2]


def test_spelling_probabilities_sum_to_at_most_one():
    vocab = lwrnnlm.Vocabulary(["A", "AB", "BA", "BAB"])
    words = ["".join(x) for n in range(13) for x in product("AB", repeat=n)]
    assert 0.8 < np.exp(score_spellings(vocab, words)).sum() <= 1


def test_partial_word_probability_is_that_of_its_end_and_all_next_letters():
    model = SpellingModel(["A", "AB", "BA", "BAB"])
    (word, *_), (prefix, *extended) = model.score_words(["BA", "BAA", "BAB", "BA?"])
    total = np.logaddexp.reduce([word, *extended])
    assert total == pytest.approx(prefix, abs=1e-4)


def test_fusion_spells_words_with_an_lm_that_has_no_words():
    model = lwrnnlm.train_ngram(["<unk> <unk>"], 1)
    scores = lwrnnlm.PrefixScorer(model)(
        [Prefix(("A",), "B"), Prefix(("A",), ended=True)]
    )
    assert np.isfinite(scores).all()


def test_tuned_spelling_weight_separates_names_from_random_strings():
    rng = np.random.default_rng(0)
    model = lwrnnlm.train_ngram([f"HELLO {x}" for x in KNOWN], 2)

    def build_lists(names):
        records = []
        for name in names:
            texts = f"HELLO {name}", "HELLO " + "".join(rng.permutation(list(name)))
            hyps = [{"text": x, "score": rng.normal()} for x in texts]
            hyps.sort(key=lambda x: -x["score"])
            records.append({"id": name, "ref": texts[0], "hyps": hyps})
        return lwrnnlm.NBestLists.from_records(records)

    weights = lwrnnlm.tune_nbest(build_lists(UNKNOWN[::2]), [model]).weights
    summary = lwrnnlm.rescore_nbest(
        build_lists(UNKNOWN[1::2]), [model], weights
    ).summary()
    assert summary["wer"] < 5 and summary["first_pass_wer"] > 15
    ignored = ["spelling", "letters"]
    tuning = lwrnnlm.tune_nbest(build_lists(UNKNOWN), [model], ignore_scores=ignored)
    assert tuning.wer == tuning.first_pass_wer


def test_spelling_and_letter_scores_match_the_formula_with_and_without_cache(tmp_path):
    model = lwrnnlm.train_ngram(KNOWN, 2)
    model.save(tmp_path / "lm")
    hyps = [{"text": x, "score": 0.0} for x in (f"猫 {KNOWN[0]} KAKA", KNOWN[1], "")]
    lists = lwrnnlm.NBestLists.from_records([{"id": "u", "hyps": hyps}])
    weights = Weights(("lm",), (Term((0,), spelling_scale=2.0),), letter_bonus=0.5)
    expected = [5.5 + 2 * score_spellings(model.vocab, ["猫", "KAKA"]).sum(), 3, 0]
    for _ in "first", "cached":
        scorer = ListScorer(tmp_path / "lm", cache_dir=tmp_path / "cache")
        actual = lwrnnlm.rescore_nbest(lists, [scorer], weights).scores
        assert actual == pytest.approx(expected)
