"""Counting within a memory budget gives an identical model."""

import tempfile

import numpy as np
import pytest
from fixtures import run, run_cli_expecting_error, toy_sentences

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin.core import memory
from lwrnnlm_plugin.lm.ngram.counting import count_ngrams
from lwrnnlm_plugin.lm.ngram.kneser_ney import estimate_kneser_ney


def get_arrays(counts):
    return [array.tolist() for array in (*counts.trie, counts.direct, counts.unlisted)]


@pytest.mark.parametrize("workers", ["1", "3"])
@pytest.mark.parametrize(
    ("order", "max_singleton_order", "max_bytes"),
    [
        (1, 9, 200),
        (2, 9, 4000),
        (3, 1, 9000),
        (4, 2, 30_000),
        (5, 9, 20_000),
        (9, 9, 10**9),
    ],
)
def test_model_is_independent_of_budget_and_workers(
    monkeypatch, workers, order, max_singleton_order, max_bytes
):
    text = [*toy_sentences(np.random.default_rng(order), 150, 9), "", "a " * 300]
    vocab = lwrnnlm.Vocabulary(["unseen", *" ".join(text).split(), "absent"])
    corpus, budget = vocab.encode(text), memory.MemoryBudget(max_bytes)
    expected = count_ngrams(corpus, order, max_singleton_order)
    arrays, model = (
        get_arrays(expected),
        estimate_kneser_ney(vocab, expected, memory.IN_MEMORY),
    )
    monkeypatch.setenv("LWRNNLM_WORKERS", workers)
    monkeypatch.setattr(memory, "_GRAIN", 100)
    counts = count_ngrams(corpus, order, max_singleton_order, budget)
    assert get_arrays(counts) == arrays
    actual = estimate_kneser_ney(vocab, counts, budget)
    np.testing.assert_array_equal(actual.logp, model.logp)
    np.testing.assert_array_equal(actual.backoff, model.backoff)


def is_file_backed(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, memory._Spill)


@pytest.fixture(scope="module")
def large_corpus():
    tokens = np.random.default_rng(0).integers(1, 100, 500_000, np.int32)
    tokens[-1] = 1
    return lwrnnlm.Corpus(lwrnnlm.Vocabulary(map(str, range(97))), tokens)


def test_arrays_beyond_the_budget_spill_to_temporary_files(
    tmp_path, monkeypatch, large_corpus
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    resident_bytes, indexes = [], []
    for size in "1G", "16M":
        model = lwrnnlm.train_ngram(large_corpus, 6, memory=size)
        arrays = *model.trie, model.logp, model.backoff
        resident_bytes.append(
            sum(array.nbytes for array in arrays if not is_file_backed(array))
        )
        model.save(tmp_path / "m")
        indexes.append((tmp_path / "m/model.json").read_text())
    assert resident_bytes[1] <= 8 << 20 < 24 << 20 < resident_bytes[0]
    assert indexes[0] == indexes[1]
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_missing_temporary_directory_gives_an_error(
    tmp_path, monkeypatch, large_corpus
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(lwrnnlm.LwrnnlmError, match=r"absent .*Set TMPDIR"):
        lwrnnlm.train_ngram(large_corpus, 6, memory="16M")


def test_memory_sizes_are_parsed_and_validated(tmp_path):
    sizes = ["16M", "1.5g", "2 GiB", "20000KB", 10**8]
    expected = [16 << 20, 3 << 29, 2 << 30, 20_000 << 10, 10**8]
    assert [memory.parse_budget(size) for size in sizes] == expected
    (tmp_path / "t").write_text("a b\n")
    line = (
        "train",
        "ngram",
        "--text",
        tmp_path / "t",
        "--order",
        2,
        "--out",
        tmp_path / "m",
    )
    for size in "4", "-1G", "lots", "", "1M":
        assert "such as 500M or 4G" in run_cli_expecting_error(*line, "--memory", size)
    run(*line, "--memory", "1G")
    assert lwrnnlm.load_model(tmp_path / "m").counts == [5, 3]
