"""The experiment driver with a new pipeline, and the lazy model handle."""

import json
import os
import pickle
from copy import deepcopy
from functools import partial

import pytest
from fixtures import run
from workspace import contents, make, write_inputs

from lwrnnlm_plugin import LwrnnlmError
from lwrnnlm_plugin.core.jobs import run_jobs
from lwrnnlm_plugin.experiments.driver import (
    DataSet,
    DecodedSet,
    Pipeline,
    run_experiment,
)
from lwrnnlm_plugin.experiments.lazy_model import LazyModel
from lwrnnlm_plugin.text.transcripts import read_table


class TruncationPipeline(Pipeline):
    """Keeps the first words of each input text. Their number is the weight."""

    def __init__(self):
        self.system_directories = {"baseline": "baseline", "truncated": "truncated"}
        self.is_prepared = False

    def prepare(self, data_sets):
        self.is_prepared = True

    def get_fixed_weights(self):
        return 1

    def tune(self, tuning_set):
        return max(len(text.split()) for text in tuning_set.references.values())

    def decode(self, data_sets, weights):
        for data_set in data_sets:
            texts = data_set.data
            truncated = {key: " ".join(texts[key].split()[:weights]) for key in texts}
            yield DecodedSet({"baseline": texts, "truncated": truncated})

    def summarize(self, weights, sets):
        return {"word_count": weights}


def create_data_set(name, ids, reference="A B"):
    references = dict.fromkeys(ids, reference) if reference else None
    return DataSet(name, f"{name}.txt", references, dict.fromkeys(ids, "A B C"))


def test_driver_tunes_scores_and_writes_a_new_pipeline(tmp_path):
    data_sets = [create_data_set("test", "abcdef"), create_data_set("raw", "g", None)]
    tuning_set = create_data_set("", "xy")
    result = run_experiment(TruncationPipeline(), data_sets, tmp_path, tuning_set)
    test, raw = result.sets.values()
    assert [errors.rate for errors in test.errors.values()] == [50, 0]
    assert test.compare_to_baseline("truncated").interval == (-50, -50)
    assert (test.overlap_count, raw.errors) == (0, {})
    assert json.loads((tmp_path / "results.json").read_text()) == {"word_count": 2}
    assert read_table(tmp_path / "baseline/test/ref.txt") == data_sets[0].references
    assert read_table(tmp_path / "truncated/raw/hyp.txt") == {"g": "A B"}
    assert not (tmp_path / "truncated/raw/ref.txt").exists()


def test_overlap_is_reported_except_for_the_declared_tuning_set(tmp_path, caplog):
    dev, test = create_data_set("dev", "abc"), create_data_set("test", "bcde")
    result = run_experiment(TruncationPipeline(), [dev, test], tmp_path, dev)
    assert [scored.overlap_count for scored in result.sets.values()] == [None, 2]
    (message,) = caplog.messages
    assert message.startswith("2 of the 4 utterances of test are in the tuning set")


def test_fuse_warns_of_a_test_set_that_is_the_tuning_set(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path)
    make("1gram")
    command = "fuse --tokens tokens.txt --lm 1gram --lm-scale 1 --out-dir out"
    run(*command.split(), "--speech", "data/test", "--tune-on", "data/test")
    assert "test is the tuning set" in caplog.text


@pytest.mark.parametrize(
    ("names", "tuning_reference", "message"),
    [
        ([], "A", "no data set"),
        (["results.json"], "A", "cannot name a directory"),
        (["test"], None, "tuning needs references"),
        (["foreign"], "A", "no record of writing"),
    ],
)
def test_invalid_input_is_refused_before_any_work(
    tmp_path, names, tuning_reference, message
):
    (tmp_path / "truncated/foreign").mkdir(parents=True)
    (tmp_path / "truncated/foreign/hyp.txt").write_text("a user's file")
    pipeline, expected = TruncationPipeline(), contents(tmp_path)
    data_sets = [create_data_set(name, "a") for name in names]
    tuning_set = create_data_set("", "x", tuning_reference)
    with pytest.raises(LwrnnlmError, match=message):
        run_experiment(pipeline, data_sets, tmp_path, tuning_set)
    assert not pipeline.is_prepared and contents(tmp_path) == expected


def test_failed_write_restores_the_previous_results(tmp_path):
    pipeline, data_sets = TruncationPipeline(), [create_data_set("test", "a")]
    run_experiment(pipeline, data_sets, tmp_path)
    expected = contents(tmp_path)
    pipeline.write_extra_files = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        run_experiment(pipeline, data_sets, tmp_path, create_data_set("", "x"))
    assert contents(tmp_path) == expected


def test_two_handles_keep_their_own_models():
    first, second = (LazyModel(partial(list, [index])) for index in range(2))
    models = first.value, second.value
    assert first.value is models[0] and second.value is models[1]
    assert models == ([0], [1]) and deepcopy(first).value is models[0]


def test_pickled_handle_excludes_the_model():
    handle = LazyModel(partial(bytes, 10**6))
    assert len(handle.value) == 10**6 and len(pickle.dumps(handle)) < 1000


def test_each_worker_loads_the_model_once():
    handle = LazyModel(partial(os.urandom, 16))
    jobs = run_jobs(lambda job: (os.getpid(), job.value), [handle] * 8, workers=2)
    results = set(jobs)
    assert len(results) == len(dict(results)) and os.getpid() not in dict(results)
