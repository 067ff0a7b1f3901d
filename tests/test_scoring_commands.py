"""What ppl, score and mix print."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from fixtures import PlainArpa, run, run_cli_expecting_error

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin.cli.main import main
from lwrnnlm_plugin.lm.perplexity import score_words

TEXT = "THE CAT SAT\nTHE DOG SAT\nA CAT RAN\n"


@pytest.fixture(autouse=True)
def _write_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train").write_text(TEXT)


def run_line(line):
    return run(*line.split())


def train_pieces():
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        input="train", model_prefix="bpe", vocab_size=16, minloglevel=2
    )
    return "--bpe-model bpe.model"


def test_word_scores_match_the_arpa_file():
    run_line("train ngram --text train --order 2 --out m.arpa")
    Path("test").write_text("<s> THE ZEBRA SAT </s>\n\n")
    arpa, tokens = PlainArpa("m.arpa"), ["<s>", "THE", "<unk>", "SAT", "</s>"]
    expected = [arpa.log10(tokens[:i], tokens[i]) * math.log(10) for i in range(1, 5)]
    first, second = run_line("score m.arpa --text test --per-word").splitlines()
    total, *fields = first.split("\t")
    words, scores = zip(*map(str.split, fields), strict=True)
    assert words == ("THE", "ZEBRA", "SAT", "</s>")
    assert list(map(float, scores)) == pytest.approx(expected, abs=1e-5)
    totals = run_line("score m.arpa --text test").split()
    assert [total, second.split()[0]] == totals
    output = run_line("score m.arpa --text test --per-word --skip-oov --json")
    row = json.loads(output.splitlines()[0])
    assert row["words"][1] == {"word": "ZEBRA", "score": 0, "is_oov": True}
    assert row["score"] == pytest.approx(sum(expected) - expected[1], abs=1e-5)


@pytest.mark.parametrize("unit", ["char", "char --word-boundary |", "piece"])
def test_subword_models_give_scores_and_a_perplexity_per_word(unit):
    flags = train_pieces() if unit == "piece" else f"--unit {unit}"
    run_line(f"train ngram --text train --order 3 {flags} --out m")
    model = lwrnnlm.load_model("m")
    totals = model.score(TEXT.splitlines())
    rows = score_words(model, "train")
    assert [entry.word for entry in rows[2]] == ["A", "CAT", "RAN", "</s>"]
    np.testing.assert_allclose(
        [sum(entry.score for entry in row) for row in rows], totals
    )
    first_word = model.vocab.encode(["THE"])
    assert rows[0][0].score == pytest.approx(model.token_scores(first_word)[:-1].sum())
    result = json.loads(run_line("ppl m --text train --json"))
    assert (result["words"], result["sentences"]) == (9, 3)
    assert result["word_ppl"] == pytest.approx(math.exp(-totals.sum() / 12))
    output = run_line("ppl m --text train")
    assert ("per piece" if unit == "piece" else "per character") in output
    assert "3 sentence ends" in output
    assert f"{result['word_ppl']:.2f} per word" in output


def test_unsegmented_text_has_no_perplexity_per_word():
    segmented = ["今日 は いい 天気 です", "明日 は 雨 です"]
    corpus = lwrnnlm.read_corpus(segmented, units=lwrnnlm.Units("char"))
    model = lwrnnlm.train_ngram(corpus, 2)
    assert lwrnnlm.perplexity(model, segmented).words == 9
    result = lwrnnlm.perplexity(model, [line.replace(" ", "") for line in segmented])
    assert result.words is result.word_ppl is None


def test_mix_reports_perplexities_over_the_same_tokens():
    Path("other").write_text("A BIRD FLEW\nTHE <unk> SAT\n")
    Path("valid").write_text("THE CAT SAT\nA BIRD SAT\nTHE ZEBRA FLEW\n")
    for name in "train", "other":
        run_line(f"train ngram --text {name} --order 2 --out {name}.arpa")
    line = "mix train.arpa other.arpa --valid valid --on-the-fly --out mixed"
    output = CliRunner().invoke(main, line.split()).stderr
    shared_words, expected = {"THE", "A", "SAT", "</s>"}, []
    for name in "train.arpa", "other.arpa", "mixed":
        rows = score_words(name, "valid")
        scores = [
            entry.score for row in rows for entry in row if entry.word in shared_words
        ]
        expected.append(f"{math.exp(-np.mean(scores)):.2f}")
    assert "{} {} alone, {} mixed, on the 8 tokens".format(*expected) in output
    result = lwrnnlm.perplexity("mixed", "valid")
    assert re.search(rf"On the {result.tokens} tokens .*: {result.ppl:.2f}", output)


def test_mixing_different_units_is_rejected():
    for name, unit in ("words", "word"), ("chars", "char"), ("chars.arpa", "char"):
        run_line(f"train ngram --text train --order 2 --unit {unit} --out {name}")
    run_line("mix chars chars.arpa --valid train --out mixed")
    assert "units differ" in run_cli_expecting_error(
        "mix", "words", "chars", "--weights=1,1", "--out=x"
    )
