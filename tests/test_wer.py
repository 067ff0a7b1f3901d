"""Error rates, the bootstrap, the leak check, and the files that other tools read."""

import ast
import gzip
import random
import re
import shutil
import subprocess
from functools import cache

import numpy as np
import pytest
from nbest_helpers import run, run_json, write

from lwrnnlm_plugin import LwrnnlmError
from lwrnnlm_plugin.lm.ngram.training import train_ngram
from lwrnnlm_plugin.metrics.alignment import align_words, count_edits
from lwrnnlm_plugin.metrics.bootstrap import paired_bootstrap
from lwrnnlm_plugin.metrics.coverage import find_leaks
from lwrnnlm_plugin.metrics.ctm import TimedWord, write_ctm
from lwrnnlm_plugin.metrics.wer import Errors, count_errors

needs_sclite = pytest.mark.skipif(
    not shutil.which("sctk"), reason="sclite is missing: apt-get install sctk"
)


def sample_texts(count, seed, words="abcd"):
    rng = random.Random(seed)
    return [" ".join(rng.choices(words, k=rng.randint(0, 12))) for _ in range(count)]


def create_wer_command(directory, ref, hyp):
    return (
        "wer",
        "--ref",
        write(directory / "r", ref),
        "--hyp",
        write(directory / "h", hyp),
    )


def run_sclite(*arguments):
    command = ["sctk", "sclite", *map(str, arguments), "-s", "-o", "pra", "stdout"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return np.array(re.findall(r"#I\) \d+ (\d+) (\d+) (\d+)", output), int)


@needs_sclite
@pytest.mark.parametrize("unit", ["word", "char"])
def test_every_count_equals_sclites(tmp_path, unit):
    refs, hyps = (
        sample_texts(600, seed, ["a", "b", "ab", "中", "中文"]) for seed in (1, 2)
    )
    for name, texts in ("r", refs), ("h", hyps):
        write(
            tmp_path / name,
            "".join(f"{text} (s_{i})\n" for i, text in enumerate(texts)),
        )
    flags = ["-i", "spu_id", "-e", "utf-8", *["-c"] * (unit == "char")]
    expected = run_sclite(
        "-r", tmp_path / "r", "trn", "-h", tmp_path / "h", "trn", *flags
    )
    errors = count_errors(dict(enumerate(refs)), dict(enumerate(hyps)), unit)
    np.testing.assert_array_equal(errors.edits, expected)


def test_alignments_have_minimum_cost_and_match_the_counts():
    @cache
    def compute_min_cost(ref, hyp):
        if not (ref and hyp):
            return 3 * len(ref + hyp)
        diagonal = compute_min_cost(ref[1:], hyp[1:]) + 4 * (ref[0] != hyp[0])
        return min(
            diagonal,
            3 + compute_min_cost(ref[1:], hyp),
            3 + compute_min_cost(ref, hyp[1:]),
        )

    refs, hyps = sample_texts(200, 3), sample_texts(200, 4)
    for ref, hyp, edits in zip(refs, hyps, count_edits(refs, hyps), strict=True):
        assert edits @ [4, 3, 3] == compute_min_cost(
            tuple(ref.split()), tuple(hyp.split())
        )
        pairs = align_words(ref.split(), hyp.split())
        assert [ref_word for ref_word, _ in pairs if ref_word] == ref.split()
        assert [hyp_word for _, hyp_word in pairs if hyp_word] == hyp.split()
        assert sum(ref_word != hyp_word for ref_word, hyp_word in pairs) == edits.sum()


def test_shuffled_ids_are_joined_and_missing_ones_are_deletions(tmp_path, caplog):
    ref = "a-1-2 今天 天气 好\na-1-10 你好 世界\nb-7 再见\n"
    result = run_json(
        *create_wer_command(
            tmp_path, ref, "z-9 多\na-1-10 你好 世间\na-1-2 今天 天气 好"
        )
    )
    assert result["wer"] == pytest.approx(100 * 2 / 6)
    assert result["cer"] == pytest.approx(100 * 3 / 11)
    assert (result["missing"], result["unexpected"]) == (["b-7"], ["z-9"])
    assert "count as deletions: b-7" in caplog.text


def test_empty_hypotheses_and_references(tmp_path):
    assert (
        run_json(*create_wer_command(tmp_path, "u1 A B\nu2\n", "u1\nu2 C\n"))["wer"]
        == 150
    )
    assert run_json(*create_wer_command(tmp_path, "u1 A B\n", ""))["wer"] == 100
    assert "no reference words" in run(
        *create_wer_command(tmp_path, "u1\n", "u1 A\n"), fails=True
    )


def test_format_variants_give_the_same_wer(tmp_path):
    ref, hyp = tmp_path / "r.gz", write(tmp_path / "h", "u2 C\nu1 A X\n")
    ref.write_bytes(gzip.compress("\ufeffu1\tA\u3000 B \r\n\r\nu2  C".encode()))
    assert run_json("wer", "--ref", ref, "--hyp", hyp)["wer"] == pytest.approx(100 / 3)


@pytest.mark.parametrize(
    ("ref", "hyp", "expected"),
    [
        ("THE CAT SAT\nA DOG\n", "THE CAT\nA DOG\n", 20),
        ("THE CAT SAT\nTHE DOG\n", "THE CAT SAT\n\n", 40),
        ("hello world\n", "hello word\n", 50),
        ("今天 天气\n你好 世界\n", "今天 天\n你好 世界\n", 25),
    ],
)
def test_files_without_ids_need_the_option(tmp_path, ref, hyp, expected):
    command = create_wer_command(tmp_path, ref, hyp)
    assert "--format plain" in run(*command, fails=True)
    assert run_json(*command, "--format", "plain")["wer"] == expected


def test_alphabetic_ids_need_a_sequence_or_the_format_option(tmp_path):
    assert (
        run_json(*create_wer_command(tmp_path, "a X Y\nb Z\n", "b Z\na X\n"))["errors"]
        == 1
    )
    command = create_wer_command(tmp_path, "intro X Y\nend Z\n", "end Z\nintro X\n")
    assert "--format kaldi" in run(*command, fails=True)
    assert run_json(*command, "--format", "kaldi")["errors"] == 1


@pytest.mark.parametrize(
    ("hyp", "flags", "message"),
    [
        ("v1 A B\n", [], "none of its ids"),
        ("u1 A\nu1 B\n", [], "h:2: the id 'u1' appears twice"),
        ("u1 a b\n", [], "--ignore-case"),
        ("A\nB\n", ["--format", "plain"], "has 2 lines"),
    ],
)
def test_mismatched_pairs_are_refused(tmp_path, hyp, flags, message):
    assert message in run(
        *create_wer_command(tmp_path, "u1 A B\n", hyp), *flags, fails=True
    )


def test_case_can_be_ignored(tmp_path):
    assert (
        run_json(*create_wer_command(tmp_path, "u1 A B", "u1 a c"), "--ignore-case")[
            "wer"
        ]
        == 50
    )


def test_bootstrap_interval_is_paired_and_matches_the_normal_one():
    rng = np.random.default_rng(0)
    ids, lengths = tuple(range(2000)), np.full(2000, 20)
    baseline_edits = rng.integers(1, 9, (2000, 3))
    change = rng.choice([-1, 0, 1], 2000, p=[0.15, 0.75, 0.1])
    system_edits = baseline_edits + np.outer(change, [1, 0, 0])
    difference = paired_bootstrap(
        Errors(ids, lengths, system_edits), Errors(ids, lengths, baseline_edits)
    )
    mean, margin = 5 * change.mean(), 5 * 1.96 * change.std() / np.sqrt(2000)
    assert difference.change == pytest.approx(mean)
    assert (difference.low, difference.high) == pytest.approx(
        (mean - margin, mean + margin), abs=0.015
    )
    assert difference.significant and difference.probability_better > 0.99
    same = Errors(ids, lengths, baseline_edits)
    assert not paired_bootstrap(same, same).significant
    with pytest.raises(LwrnnlmError, match="same references"):
        paired_bootstrap(same, Errors(ids, lengths + 1, baseline_edits))


def test_references_in_the_training_text_are_found(tmp_path, caplog):
    refs = {
        "whole": "THE QUICK BROWN FOX JUMPS OVER IT",
        "inside": "IT'S A LONG WAY TO THE SEA",
        "short": "THANK YOU",
        "near": "THE QUICK BROWN FOX JUMPS OVER US",
        "japanese": "今日 は とても いい 天気 です ね",
    }
    text = "The quick brown fox jumps over it.\nOh, it's a long way to the sea, then\n"
    text += "THANK YOU\n今日はとてもいい天気ですね。\n"
    leak = find_leaks({"test": refs}, write(tmp_path / "train", text))["test"]
    assert (leak.ids, leak.checked) == (["whole", "inside", "japanese"], 4)
    assert "3 of 4 references" in caplog.text


def test_oov_rate_baseline_and_icefall_files(tmp_path):
    train_ngram(["A B C D"], 2).save(tmp_path / "lm.arpa")
    command = create_wer_command(
        tmp_path, "u2 A B C D\nu1 A O'X\n", "u1 A O'X C\nu2 Q D\n"
    )
    extra_options = "--lm", tmp_path / "lm.arpa", "--baseline", tmp_path / "r"
    result = run_json(*command, *extra_options, "--out-dir", tmp_path / "test")
    assert result["oov_rate"] == pytest.approx(100 / 6)
    assert result["against_baseline"]["change"] == result["wer"]
    assert "Baseline WER 0.00%" in run(*command, *extra_options)
    recogs = (tmp_path / "test/recogs-test-hyp.txt").read_text().splitlines()
    assert recogs[0].startswith("u1:\tref=") and recogs[3].startswith("u2:\thyp=")
    assert ast.literal_eval(recogs[1].partition("=")[2]) == ["A", "O'X", "C"]
    errs = (tmp_path / "test/errs-test-hyp.txt").read_text().splitlines()
    assert errs[:2] == [
        "%WER = 66.67",
        "Errors: 1 insertions, 2 deletions, 1 substitutions, over 6 reference words "
        "(3 correct)",
    ]
    assert {"u1:\tA O'X (*->C)", "u2:\t(A B C->Q) D", "A   1 1 2 1"} <= set(errs)
    summary = (tmp_path / "test/wer-summary-test.txt").read_text()
    assert summary == "settings\tWER\nbaseline\t0.00\nhyp\t66.67\n"


TIMED_WORDS = {
    "b-1": [TimedWord("世界", 0.52, 0.4), TimedWord("你好", 0.02, 0.5)],
    "a-1": [TimedWord("HI", 1.25, 0.125)],
    "c-1": [],
}


def test_ctm_keeps_times_and_is_sorted(tmp_path):
    write_ctm(tmp_path / "ctm", TIMED_WORDS)
    expected = "a-1 1 1.250 0.125 HI\nb-1 1 0.020 0.500 你好\nb-1 1 0.520 0.400 世界\n"
    assert (tmp_path / "ctm").read_text("utf-8") == expected
    with pytest.raises(LwrnnlmError, match="CTM cannot hold"):
        write_ctm(tmp_path / "bad", {"a": [TimedWord("A B", 0, 1)]})
    assert not (tmp_path / "bad").exists()


@needs_sclite
def test_sclite_reads_our_ctm(tmp_path):
    write_ctm(tmp_path / "ctm", TIMED_WORDS)
    stm = write(tmp_path / "stm", "a-1 1 x 0 2 HI\nb-1 1 x 0 2 你好 朋友\n")
    edits = run_sclite("-r", stm, "stm", "-h", tmp_path / "ctm", "ctm", "-e", "utf-8")
    assert edits.tolist() == [[0, 0, 0], [1, 0, 0]]
