"""Stated limits, reserved symbols, and other encodings."""

import json
from pathlib import Path

import pytest
from fixtures import run, run_cli_expecting_error
from workspace import command, make, write_inputs, write_lines

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin.core import files
from lwrnnlm_plugin.core.memory import read_cgroup_limits
from lwrnnlm_plugin.text import corpus


@pytest.fixture(autouse=True)
def _write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (["\\data\\", "ngram 1=20000000"], "m:2: the limit is 10,000,000 words"),
        (["\\data\\", "ngram 1=9", "ngram 2=3000000000"], "m:3: the limit is 2,147"),
        (["\\data\\", *(f"ngram {n}=9" for n in range(1, 99))], "the limit is order"),
        (["\\data\\", "ngram 1=" + "9" * 5000], "m:2: expected"),
        (["iARPA", "\\data\\", "ngram 1=9"], "compile-lm"),
        (["mmap lm\0"], "not a binary one"),
    ],
)
def test_arpa_limits_are_checked_in_the_header(header, message):
    write_lines("m", header)
    assert message in run_cli_expecting_error("ppl", "m", "--text", "test.txt")


def test_token_limit_stops_reading_early(monkeypatch):
    monkeypatch.setattr(corpus, "MAX_TEXT_TOKENS", 1000)
    with pytest.raises(lwrnnlm.LwrnnlmError, match="limit of 1,000 tokens"):
        lwrnnlm.read_corpus(iter(lambda: "an endless text", None))


def test_overlong_line_is_refused(monkeypatch):
    monkeypatch.setattr(files, "_BLOCK_CHARACTERS", 10)
    monkeypatch.setattr(files, "MAX_LINE_CHARACTERS", 100)
    write_lines("train.txt", ["A CAT", "A" * 500])
    assert "train.txt:2: this line has over 100" in run_cli_expecting_error(
        *command("1gram")
    )


@pytest.mark.parametrize(
    ("line", "controller", "name"),
    [("0::", "", "memory.max"), ("4:memory:", "memory/", "memory.limit_in_bytes")],
)
def test_memory_limit_of_a_parent_cgroup_applies(tmp_path, line, controller, name):
    write_lines("proc/self/cgroup", ["3:cpu:/job", f"{line}/job/step"])
    write_lines(f"sys/fs/cgroup/{controller}job/step/{name}", ["max"])
    write_lines(f"sys/fs/cgroup/{controller}job/{name}", [2000])
    assert list(read_cgroup_limits(tmp_path)) == [2000]


def test_reserved_symbols_in_text_change_no_model_or_graph():
    def build_files(extra):
        write_lines("train.txt", [*lines, extra])
        make("3gram.arpa")
        run("lang", "3gram.arpa", "--tokens", "tokens.txt", "--out", "lang")
        run("compile", "3gram.arpa", "--lang-dir", "lang", "--out", "HLG.fst")
        return [
            Path(name).read_bytes()
            for name in ("3gram.arpa", "lang/words.txt", "HLG.fst")
        ]

    lines = Path("train.txt").read_text().splitlines()
    with_reserved_symbols = build_files(
        "<s> <s> THE <eps> CAT </s> #0 <UNK> <blk> </s>"
    )
    assert with_reserved_symbols == build_files("THE <unk> CAT <unk> <unk> <unk>")
    assert with_reserved_symbols != build_files("THE CAT")


def test_rescoring_reads_lists_and_arpa_in_another_encoding():
    make("3gram.arpa")
    expected = json.loads(run(*command("rescored"), "--json"))
    for file in map(Path, ("3gram.arpa", "dev.jsonl", "test.jsonl")):
        file.write_bytes(file.read_text().encode("utf-16"))
    assert "--encoding" in run_cli_expecting_error(*command("rescored"))
    assert "not a known text encoding" in run_cli_expecting_error(
        *command("rescored"), "--encoding", "hex"
    )
    actual = json.loads(run(*command("rescored"), "--json", "--encoding", "utf-16"))
    assert actual == expected and actual["wer"] < actual["first_pass_wer"]


def test_decomposed_accents_are_kept_with_a_warning(caplog):
    write_lines("accents.txt", ["caf\xe9 cafe\u0301"])
    assert len(lwrnnlm.read_corpus("accents.txt").vocab) == 5
    assert "accents.txt is not in Unicode's composed form" in caplog.text
