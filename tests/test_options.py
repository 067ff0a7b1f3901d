"""No option of the text, scoring and deriving commands is silently ignored."""

from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from fixtures import run, run_cli_expecting_error

from lwrnnlm_plugin import read_corpus
from lwrnnlm_plugin.cli import options

FIRST, SECOND = "THE CAT SAT\nTHE DOG SAT\nA CAT RAN", "A BIRD FLEW\n"


@pytest.fixture(autouse=True)
def _write_texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("first.txt").write_text(FIRST)
    Path("second.txt").write_text(SECOND)
    Path("both.txt").write_text(f"{FIRST}\n{SECOND}")


def run_line(line):
    return run(*line.split())


def get_error_message(line):
    return " ".join(run_cli_expecting_error(*line.split()).split())


def test_repeated_text_equals_the_concatenation():
    repeated = "--text first.txt --text second.txt"
    run_line(f"train ngram {repeated} --order 2 --out a.arpa")
    run_line("train ngram --text both.txt --order 2 --out b.arpa")
    assert Path("a.arpa").read_text() == Path("b.arpa").read_text()
    for command in "ppl", "score":
        expected = run_line(f"{command} a.arpa --text both.txt")
        assert run_line(f"{command} a.arpa {repeated}") == expected


def test_read_corpus_distinguishes_paths_from_sentences():
    expected = list(read_corpus("both.txt").sentences())
    for paths in ["first.txt", "second.txt"], (Path("first.txt"), "second.txt"):
        assert list(read_corpus(paths).sentences()) == expected
    Path("word").write_text("not read\n")
    assert list(read_corpus(["word"]).sentences()) == [["word"]]
    vocab = read_corpus(iter(["first.txt"])).vocab
    assert list(vocab.encode(["first.txt"]).sentences()) == [["first.txt"]]


def test_only_explicit_options_are_refused():
    @click.command()
    @click.option("--beam-size", default=3)
    @click.option("--tied/--no-tied", default=True)
    def command(**_):
        options.refuse_unused_options(["beam_size", "--tied", "absent"], "with --x")

    assert CliRunner().invoke(command, []).exit_code == 0
    result = CliRunner().invoke(command, ["--beam-size", "3", "--no-tied"])
    assert "--beam-size and --tied/--no-tied have no effect with --x." in result.output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ppl m --text both.txt --beam 4", "--beam has no effect"),
        ("ppl m --text both.txt --device cuda", "--device has no effect"),
        ("score m --text both.txt --paths 4 --average token", "--average have no"),
        ("score m --text both.txt --word-boundary |", "with --unit char"),
        ("score m --text both.txt --unit char", "its own units"),
        ("inspect m --top 3", "--top has no effect without --word"),
        ("sample m --words 9 --encoding cp932 --out x", "--encoding has no effect"),
        ("sample m --words 9 --device cuda --out x", "--device has no effect"),
        ("approximate m --words 9 --order 2 --device cuda --out x", "--device has"),
        ("mix m m --weights 1,1 --scoring viterbi --out x", "without --valid"),
        ("mix m m --weights 1,1 --text-format kaldi --out x", "without --valid"),
        ("prune m --max-ngrams 12 --encoding cp932 --out x", "--encoding has no"),
        ("prune m --max-ngrams 12 --like m --out x", "either"),
        ("TRAIN --vocab words --vocab-size 3", "not both"),
        ("TRAIN --word-boundary |", "with --unit char"),
    ],
)
def test_options_without_effect_are_refused(monkeypatch, line, message):
    monkeypatch.setenv("LWRNNLM_DEVICE", "")
    Path("words").write_text("CAT\n")
    run_line("train ngram --text both.txt --order 2 --out m")
    line = line.replace("TRAIN", "train ngram --text both.txt --order 2 --out x")
    assert message in get_error_message(line)
    assert not Path("x").exists()


def test_options_that_match_the_model_are_accepted():
    run_line("train ngram --text both.txt --order 2 --out m")
    expected = run_line("ppl m --text both.txt")
    for flags in "--scoring viterbi", "--scoring marginal", "--unit word":
        assert run_line(f"ppl m --text both.txt {flags}") == expected
    run_line("mix m m --valid first.txt --valid second.txt --out mixed")
