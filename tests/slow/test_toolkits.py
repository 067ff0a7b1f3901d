"""ARPA files from the real IRSTLM and Sphinx tools."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from fixtures import PlainArpa, run_cli_expecting_error, toy_sentences
from workspace import write_lines

import lwrnnlm_plugin as lwrnnlm

TEXT = toy_sentences(np.random.default_rng(0), 2000, 60)
UNSEEN = toy_sentences(np.random.default_rng(1), 100, 60)


@pytest.fixture(autouse=True)
def _enter_directory_with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines("marked.txt", [f"<s> {sentence} </s>" for sentence in TEXT])


def run_tool(line):
    name, *arguments = line.split()
    if not shutil.which(name):
        pytest.skip(f"needs {name}")
    subprocess.run([name, *arguments], check=True, capture_output=True)


@pytest.mark.parametrize("options", ["-lm=wb", "-lm=wb -bo=yes", "-lm=wb -ps=no"])
def test_irstlm_files_match_the_reference_scorer(options):
    run_tool(f"irstlm tlm -tr=marked.txt -n=4 {options} -o=full.arpa")
    run_tool("irstlm prune-lm --threshold=1e-5 full.arpa pruned.arpa")
    for name in ("full.arpa", "pruned.arpa"):
        expected = [PlainArpa(name).score(sentence) for sentence in UNSEEN[:20]]
        actual = lwrnnlm.load_model(name).score(UNSEEN[:20])
        np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_irstlm_quantized_format_is_rejected():
    run_tool("irstlm tlm -tr=marked.txt -n=3 -lm=wb -o=full.arpa")
    run_tool("irstlm quantize-lm full.arpa quantized.arpa")
    assert Path("quantized.arpa").read_text().startswith("qARPA")
    assert "IRSTLM" in run_cli_expecting_error(
        "ppl", "quantized.arpa", "--text", "marked.txt"
    )


def test_scores_survive_conversion_to_sphinx_binary_and_back():
    model = lwrnnlm.train_ngram(TEXT, 3)
    model.save("ours.arpa")
    run_tool("sphinx_lm_convert -i ours.arpa -o sphinx.lm.bin")
    run_tool("sphinx_lm_convert -i sphinx.lm.bin -ofmt arpa -o theirs.arpa")
    actual = lwrnnlm.load_model("theirs.arpa").score(UNSEEN)
    np.testing.assert_allclose(actual, model.score(UNSEEN), atol=0.01)
