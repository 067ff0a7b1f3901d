"""ESPnet's N-best directories."""

import pytest
from nbest_helpers import run_json, write

from lwrnnlm_plugin import LwrnnlmError, Weights
from lwrnnlm_plugin.hypotheses.nbest import read_nbest

FILES = {
    "output.1/1best_recog/text": "a A X\nshort  \n",
    "output.1/1best_recog/score": "a tensor(-1.5000)\nshort 0.0\n",
    "output.1/2best_recog/text": "a A\n",
    "output.1/2best_recog/score": "a tensor(-2., device='cuda:0')\n",
    **{f"output.2/{n}best_recog/text": f"b B{n}\n" for n in range(1, 12)},
    **{f"output.2/{n}best_recog/score": f"b {-n}e0\n" for n in range(1, 12)},
}


def write_decode_directory(directory, changes=()):
    write(directory / "text", "a A X\nb B1\nshort\n")
    for name, text in (FILES | dict(changes)).items():
        if text is not None:
            write(directory / "logdir" / name, text)
    return directory


@pytest.mark.parametrize("subdirectory", ["", "logdir"])
def test_jobs_and_ranks_are_joined(tmp_path, subdirectory):
    lists = read_nbest(write_decode_directory(tmp_path) / subdirectory)
    assert lists.ids == ["a", "short", "b"]
    assert lists.texts == ["A X", "A", "", *(f"B{n}" for n in range(1, 12))]
    assert lists.score.tolist() == [-1.5, -2, 0, *range(-1, -12, -1)]


def test_one_job_is_rescored_against_references(tmp_path):
    job = write_decode_directory(tmp_path) / "logdir/output.1"
    Weights(word_penalty=1.0).save(tmp_path / "w.json")
    results = run_json(
        *("rescore", "--nbest", job, "--weights", tmp_path / "w.json"),
        *("--ref", write(tmp_path / "refs", "a A\nshort B\n")),
        *("--out-dir", tmp_path / "out"),
    )
    assert (results["first_pass_wer"], results["wer"]) == (100, 50)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "output.1/2best_recog/score",
            "a tensor(-inf)\n",
            "score:1: expected a finite",
        ),
        ("output.1/2best_recog/score", "a\n", "score:1: expected a finite"),
        ("output.1/2best_recog/score", "", "'a' is in only one"),
        ("output.1/2best_recog/text", "a A\na B\n", "text:2: the id 'a' appears twice"),
        ("output.1/2best_recog/text", None, "text: this file is missing"),
    ],
)
def test_bad_files_are_named(tmp_path, name, text, message):
    with pytest.raises(LwrnnlmError, match=message):
        read_nbest(write_decode_directory(tmp_path, {name: text}))


def test_an_utterance_in_two_jobs_is_refused(tmp_path):
    job = {"output.3/1best_recog/text": "a A\n", "output.3/1best_recog/score": "a 0\n"}
    with pytest.raises(LwrnnlmError, match="'a' has rank 1 here"):
        read_nbest(write_decode_directory(tmp_path, job))
