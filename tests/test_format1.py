"""Files that were saved in format 1 must keep opening, with the same results.

format1/README.md describes them. These tests use only the public interface.
"""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from fixtures import run

import lwrnnlm_plugin as lwrnnlm

FIXTURES = Path(__file__).parent / "format1"
EXPECTED = json.loads((FIXTURES / "scores.json").read_text())
CHECKPOINTS = json.loads((FIXTURES / "checkpoints/scores.json").read_text())
LM_OPTIONS = "--lm", "ngram", "--lm", "rnn", "--subtract-lm", "unigram.arpa"


@pytest.fixture(autouse=True)
def _enter_copy_of_fixtures(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "format1"))


def read_lines(path):
    return Path(path).read_text("utf-8").splitlines()


def read_transcripts(path):
    return dict(line.split(" ", 1) for line in read_lines(path))


@pytest.mark.parametrize("name", EXPECTED["scores"])
def test_saved_model_keeps_its_scores(name):
    assert json.loads(Path(name, "model.json").read_text())["format"] == 1
    scores = lwrnnlm.load_model(name).score(EXPECTED["sentences"])
    np.testing.assert_allclose(scores, EXPECTED["scores"][name], atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("weights", "expected"),
    [("nbest", "expected.txt"), ("lattices", "expected-with-lattice-weights.txt")],
)
def test_saved_weights_choose_the_same_hypotheses(weights, expected):
    options = [*LM_OPTIONS, "--weights", f"{weights}/weights.json"]
    run("rescore", "--nbest", "nbest/test.jsonl", *options, "--out-dir", "out")
    assert read_lines("out/test/hyp.txt") == read_lines(f"nbest/{expected}")


def test_saved_weights_survive_loading_and_saving():
    lwrnnlm.Weights.load("nbest/weights.json").save("copy.json")
    weights = lwrnnlm.Weights.load("copy.json")
    rescored = lwrnnlm.rescore_nbest(
        "nbest/test.jsonl", ["ngram", "rnn"], weights, ["unigram.arpa"]
    )
    assert rescored.hyps == read_transcripts("nbest/expected.txt")


def test_saved_lattices_rescore_to_the_same_words_and_times():
    options = [*LM_OPTIONS, "--weights", "lattices/weights.json", "--frame-shift", 0.02]
    run("rescore-lattices", "--lattices", "lattices/test", *options, "--out-dir", "out")
    assert read_lines("out/test/hyp.txt") == read_lines("lattices/expected.txt")
    assert read_lines("out/test/hyp.ctm") == read_lines("lattices/expected.ctm")


def test_saved_lattices_give_the_same_nbest_lists():
    run("nbest", "--lattices", "lattices/test", "--num-paths", 3, "--out", "out.jsonl")
    pairs = zip(*map(read_lines, ["out.jsonl", "lattices/expected.jsonl"]), strict=True)
    for actual, expected in (map(json.loads, pair) for pair in pairs):
        assert (actual["id"], actual["ref"]) == (expected["id"], expected["ref"])
        for new, old in zip(actual["hyps"], expected["hyps"], strict=True):
            assert {key: new[key] for key in old} == pytest.approx(old, abs=1e-3)


def test_saved_lattices_open_in_k2():
    k2 = pytest.importorskip("k2")
    stored = lwrnnlm.read_lattices("lattices/test")
    records = map(json.loads, read_lines("lattices/expected.jsonl"))
    expected = {record["id"]: record["hyps"][0] for record in records}
    for ids, lattices in stored.batches():
        best_paths = k2.shortest_path(lattices, use_double_scores=True)
        for index, utterance_id in enumerate(ids):
            path, hypothesis = best_paths[index], expected.pop(utterance_id)
            words = [stored.words[i] for i in path.aux_labels.values.tolist() if i > 0]
            assert " ".join(words) == hypothesis["text"]
            scores = float(path.scores.sum()), float(path.lm_scores.sum())
            assert scores == pytest.approx(
                (hypothesis["score"], hypothesis["first_pass_lm"]), abs=1e-3
            )
            assert len(stored.frames[utterance_id]) == path.num_arcs - 1
    assert not expected


@pytest.mark.parametrize("fusion", ["deep", "cold"])
def test_saved_las_decoder_gives_the_same_transcripts(fusion):
    options = "--speech", "las/speech", "--length-bonus", 0, "--out-dir", "out"
    run("fuse", "--las", f"las/{fusion}", *options)
    expected = read_lines(f"las/expected-{fusion}.txt")
    assert read_lines("out/no-lm/speech/hyp.txt") == expected


@pytest.mark.parametrize("name", CHECKPOINTS["models"])
def test_interrupted_training_resumes_from_its_checkpoint(name, monkeypatch):
    monkeypatch.chdir("checkpoints")
    expected = CHECKPOINTS["models"][name]
    run(*shlex.split(expected["command"]), "--out", name)
    scores = lwrnnlm.load_model(name).score(CHECKPOINTS["sentences"])
    assert not np.allclose(scores, expected["restarted"], atol=0.1, rtol=0)
    np.testing.assert_allclose(scores, expected["resumed"], atol=0.02, rtol=0)
    assert not Path(f"{name}.partial").exists()
