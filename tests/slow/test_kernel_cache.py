"""Results must not depend on the kernel cache, or on how LLVM optimizes a kernel."""

import os
import subprocess
import sys

import numpy as np
import pytest
from fixtures import toy_sentences
from workspace import contents, write_lines

NETWORK = "train rnn --text train.txt --valid valid.txt --epochs 1 --hidden-size 77"


@pytest.fixture(autouse=True)
def _enter_directory_with_texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sentences = toy_sentences(np.random.default_rng(0), 650, 300)
    write_lines("train.txt", sentences[:600])
    write_lines("valid.txt", sentences[600:])


def run_command(arguments, cache_directory, **variables):
    """Runs a command in a new process, and returns its standard output."""
    variables["NUMBA_CACHE_DIR"] = os.path.abspath(cache_directory)
    return subprocess.check_output(
        [sys.executable, "-m", "lwrnnlm_plugin", *arguments.split()],
        env={**os.environ, **variables},
    )


@pytest.mark.parametrize(
    "options",
    ["--output class --classes 5", "--output full --architecture elman --layers 2"],
)
def test_seed_gives_the_same_weights_from_any_compilation(options):
    run_command(f"{NETWORK} {options} --out empty-cache", "cache")
    run_command(f"{NETWORK} {options} --out filled-cache", "cache")
    assert contents("filled-cache") == contents("empty-cache")
    # Whether two optimized copies of a loop round differently depends on the processor.
    # A scalar loop and a vectorized one do so on all, if LLVM may reorder their sums.
    run_command(f"{NETWORK} {options} --out scalar", "other", NUMBA_LOOP_VECTORIZE="0")
    assert contents("scalar") == contents("empty-cache")


def test_plain_numba_gives_the_same_files_as_cached_machine_code():
    scores = []
    for setting in "01":
        for arguments in [
            "train ngram --text train.txt --order 3 --out {0}/mkn.arpa",
            "train ngram --text train.txt --order 3 --smoothing hpy --out {0}/hpy",
            "mix {0}/mkn.arpa {0}/hpy --valid valid.txt --out {0}/mixed",
            "prune {0}/mixed --max-ngrams 1000 --out {0}/pruned",
            "score {0}/pruned --text valid.txt",
        ]:
            arguments = arguments.format(f"models-{setting}")
            output = run_command(arguments, setting, LWRNNLM_MACHINE_CODE=setting)
        scores.append(output)
    assert contents("models-0") == contents("models-1")
    assert scores[0] == scores[1] and len(scores[0].splitlines()) == 50
    assert not [name for name in contents("0") if name.endswith(".native")]
