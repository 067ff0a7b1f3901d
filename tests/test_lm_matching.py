"""Saved weights identify their LMs by content."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from nbest_helpers import run, run_json, sentences, toy_lists, write_lists

from lwrnnlm_plugin import LwrnnlmError, load_model, rescore_nbest, tune_nbest
from lwrnnlm_plugin.lm.mixture import Mixture
from lwrnnlm_plugin.lm.ngram.training import train_ngram
from lwrnnlm_plugin.rescoring.score_cache import ListScorer

FORMAT_1 = Path(__file__).parent / "format1"
RESCORE = "rescore", "--nbest", "test.jsonl", "--out-dir", "out"
# Every field that version 0.2.0 wrote.
RELEASED_WEIGHTS = {
    "format": 1,
    "lms": ["good.arpa", "weak"],
    "terms": [
        {
            "members": [0],
            "mixture": [1.0],
            "scale": 2.0,
            "oov_penalty": 0.0,
            "spelling_scale": 0.0,
        }
    ],
    "first_pass_lm_scale": 1.0,
    "word_penalty": 0.0,
    "extra": {},
    "subtracted": 0,
    "scoring": "marginal",
    "unit": "word",
    "letter_bonus": 0.0,
}


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_ngram(sentences(500, 7), 2).save("good.arpa")
    train_ngram(sentences(300, 8, grammar=5), 2).save("weak")
    write_lists(tmp_path / "test.jsonl", toy_lists(40, 2))
    dev = write_lists(tmp_path / "dev.jsonl", toy_lists(60, 1))
    tuned = tune_nbest(dev, ["good.arpa", "weak"], keep_all=True).weights
    tuned.save("w.json")
    return tuned


def test_reordered_moved_and_compressed_lms_match(weights):
    expected = run_json(*RESCORE, "--weights=w.json", "--lm=good.arpa", "--lm=weak")
    Path("good.arpa.gz").write_bytes(gzip.compress(Path("good.arpa").read_bytes()))
    shutil.move("weak", "moved")
    actual = run_json(*RESCORE, "--weights=w.json", "--lm=moved", "--lm=good.arpa.gz")
    assert actual["wer"] == expected["wer"] < expected["first_pass_wer"]
    assert actual["lm_weights"] == expected["lm_weights"][::-1]
    assert actual["weights"]["lms"] == ["moved", "good.arpa.gz"]
    np.testing.assert_array_equal(
        rescore_nbest("test.jsonl", [load_model("moved"), "good.arpa"], weights).scores,
        rescore_nbest("test.jsonl", ["good.arpa", "moved"], weights).scores,
    )


def test_another_lm_is_refused_unless_matched_by_position(weights):
    train_ngram(sentences(501, 7), 2).save("good.arpa")
    command = *RESCORE, "--weights=w.json", "--lm=good.arpa", "--lm=weak"
    assert "not tuned for --lm good.arpa" in run(*command, fails=True)
    assert not Path("out/test").exists()
    summary = run_json(*command, "--match-lms=position")
    assert summary["lm_weights"] == weights.lm_weights()


def test_added_and_subtracted_lms_are_not_interchangeable(weights):
    tuned = tune_nbest("dev.jsonl", ["good.arpa"], ["weak"]).weights
    with pytest.raises(LwrnnlmError, match="not tuned for `lms` weak"):
        rescore_nbest("test.jsonl", ["weak"], tuned, ["good.arpa"])


def test_released_weights_are_matched_by_path_or_position(weights, caplog):
    Path("out").mkdir()
    Path("old.json").write_text(json.dumps(RELEASED_WEIGHTS))
    command = *RESCORE, "--weights=old.json"
    assert run_json(*command, "--lm=good.arpa", "--lm=weak")["lm_weights"] == [2, 0]
    assert run_json(*command, "--lm=weak", "--lm=good.arpa")["lm_weights"] == [0, 2]
    assert "no LM fingerprints" not in caplog.text
    shutil.move("weak", "moved")
    assert run_json(*command, "--lm=good.arpa", "--lm=moved")["lm_weights"] == [2, 0]
    assert "no LM fingerprints" in caplog.text


def test_weights_in_the_output_directory_stay_unchanged(weights):
    run(*RESCORE, "--weights=w.json", "--lm=good.arpa", "--lm=weak")
    expected = Path("out/weights.json").read_bytes()
    run(*RESCORE, "--weights=out/weights.json", "--lm=weak", "--lm=good.arpa")
    assert Path("out/weights.json").read_bytes() == expected


def test_fingerprints_of_stored_models_are_stable_and_distinct():
    expected = {"lw": "45c2b2c0b3427359", "lrn": "19cdbea7acb213e6"}
    for name, fingerprint in expected.items():
        assert ListScorer(FORMAT_1 / name).fingerprint == fingerprint
        assert (
            ListScorer(load_model(FORMAT_1 / name), "viterbi").fingerprint
            == fingerprint
        )
    members = [train_ngram(sentences(50, 7), order) for order in (1, 2)]
    even, uneven = (ListScorer(Mixture(members, [x, 1 - x])) for x in (0.5, 0.25))
    assert even.fingerprint != uneven.fingerprint
