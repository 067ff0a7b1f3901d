"""`compile` under a real memory limit."""

import re
import resource
import subprocess
import sys

import numpy as np
import pytest
from fixtures import run
from graph_helpers import TOKENS

import lwrnnlm_plugin as lwrnnlm


@pytest.mark.parametrize(
    ("out", "memory_limit"), [("HLG.fst", 1.0e9), ("HLG.pt", 1.0e9)]
)
def test_suggested_ngram_count_fits_the_memory_limit(
    tmp_path, monkeypatch, out, memory_limit
):
    def compile_with_limit(model):
        command = ["-m", "lwrnnlm_plugin", "compile", model, "--lang-dir", "lang"]
        return subprocess.run(
            [sys.executable, *command, "--out", out],
            preexec_fn=lambda: resource.setrlimit(
                resource.RLIMIT_DATA, (int(memory_limit),) * 2
            ),
            capture_output=True,
            text=True,
        )

    if out.endswith(".pt"):
        pytest.importorskip("k2")
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    words = np.array(["".join(x) for x in rng.choice(TOKENS[3:], (5000, 7))])
    weights = 1 / np.arange(1, len(words) + 1)
    text = rng.choice(words, (60_000, 10), p=weights / weights.sum())
    lwrnnlm.train_ngram(map(" ".join, text), 3).save("large")
    lwrnnlm.build_lang("lang", words.tolist(), TOKENS)
    refused = compile_with_limit("large")
    assert refused.returncode == 1 and "Traceback" not in refused.stderr
    budget = re.search(r"--max-ngrams (\d+)", refused.stderr)[1]
    assert int(budget) > 50_000 and not (tmp_path / out).exists()
    run("prune", "large", "--max-ngrams", budget, "--out", "small")
    accepted = compile_with_limit("small")
    assert accepted.returncode == 0, accepted.stderr
    print(refused.stderr, accepted.stderr, accepted.stdout)
