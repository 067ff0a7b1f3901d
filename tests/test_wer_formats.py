"""Error rates of NIST's formats, mixed scripts, typography and long utterances."""

import json
import random

import numpy as np
import pytest
from nbest_helpers import run, run_json, write
from test_wer import needs_sclite, run_sclite, sample_texts

from lwrnnlm_plugin import LwrnnlmError, count_errors, train_ngram
from lwrnnlm_plugin.metrics import alignment
from lwrnnlm_plugin.metrics.pairing import read_pair
from lwrnnlm_plugin.metrics.wer import write_set_transcripts

REF_TRN = "the cat sat down (s1-u1)\na dog ran (s1-u2)\n"
HYP_TRN = "the cap sat down (s1-u1)\na dog (s1-u2)\n"
REF_STM = ";; comment\ns1-u1 1 s 0 2.0 the cat sat down\ns1-u2 1 s 0 1.5 a dog ran\n"
HYP_CTM = "".join(
    f"s1-u{utterance} 1 {start} 0.1 {word} 0.9\n"
    for utterance, text in enumerate(["the cap sat down", "a dog"], 1)
    for start, word in reversed(list(zip(["0.1", "0.4", "0.8", "1.2"], text.split())))  # noqa: B905
)
MANIFEST = "".join(
    json.dumps({"audio_filepath": f"/a/s1-u{i}.wav", "text": ref, "pred_text": hyp})
    + "\n"
    for i, ref, hyp in [
        (1, "the cat sat down", "the cap sat down"),
        (2, "a dog ran", "a dog"),
    ]
)


def create_wer_command(directory, ref, hyp, names=("r", "h")):
    ref_path, hyp_path = (directory / name for name in names)
    return "wer", "--ref", write(ref_path, ref), "--hyp", write(hyp_path, hyp)


@pytest.mark.parametrize("ref", [REF_TRN, REF_STM, MANIFEST])
@pytest.mark.parametrize(
    "hyp", [HYP_TRN, HYP_CTM, MANIFEST, "s1-u2 a dog\ns1-u1 the cap sat down\n"]
)
def test_all_formats_give_one_rate(tmp_path, ref, hyp):
    command = create_wer_command(tmp_path, ref, hyp)
    assert run_json(*command)["wer"] == pytest.approx(28.57, abs=0.005)
    run(*command, "--format", "plain", fails=True)


def test_ids_are_never_counted_as_words(tmp_path):
    command = create_wer_command(tmp_path, REF_TRN, HYP_TRN)
    assert "would count its ids" in run(*command, "--format", "plain", fails=True)
    assert "in the trn format" in run(*command, "--format", "kaldi", fails=True)


def test_trn_ids_that_are_words_need_the_suffix_or_the_option(tmp_path):
    texts = "x y (one)\nz (two)\n", "z (two)\nx (one)\n"
    assert (
        run_json(*create_wer_command(tmp_path, *texts, ("r.trn", "h.trn")))["errors"]
        == 1
    )
    assert (
        run_json(*create_wer_command(tmp_path, *texts), "--format", "trn")["errors"]
        == 1
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("h.trn", "a (s1-u1)\nb\n", "h.trn:2: expected a trn line"),
        ("h.trn", "{ a / b } (s1-u1)\n", "h.trn:1: sclite's alternations"),
        ("h.stm", "s1-u1 1 s 2 1 a\n", "h.stm:1: expected an stm line"),
        ("h.ctm", "s1-u1 1 0.5 nan a\n", "h.ctm:1: expected a ctm line"),
        ("h.ctm", "s1-u1 1 0.5 0.1 new york\n", "h.ctm:1: expected a ctm line"),
        ("h", '{"id": "s1-u1", "ref": "a", "hyps": []}', "N-best list"),
        ("h", '{"text": "a"}', "h:1: this record has no id"),
        ("h", "1\n00:00:01,000 --> 00:00:02,000\na\n", "subtitle"),
    ],
)
def test_invalid_hypotheses_are_refused(tmp_path, name, content, message):
    command = create_wer_command(tmp_path, REF_TRN, content, ("r", name))
    assert message in run(*command, fails=True)


@needs_sclite
@pytest.mark.parametrize("seed", range(3))
def test_stm_and_ctm_counts_equal_sclites(tmp_path, seed):
    rng, segments, words = random.Random(seed), [], []
    for channel in "a A", "a B", "b 1":
        start = 3
        for text in sample_texts(150, rng.random(), ["a", "b", "c", "(uh)"]):
            end = start + rng.randint(1, 12)
            text = "ignore_time_segment_in_scoring" if rng.random() < 0.1 else text
            label = rng.choice(["", "<o,f0> "])
            segments.append(f"{channel} s {start / 10} {end / 10} {label}{text}\n")
            start = end + rng.randint(0, 3)
        # Many midpoints fall exactly on a segment's end.
        words += [
            f"{channel} {time / 10} {rng.randint(0, 4) / 10} {rng.choice('abc')}\n"
            for time in range(start + 10)
            if rng.random() < 0.7
        ]
    ref, hyp = write(tmp_path / "r", "".join(segments)), tmp_path / "h"
    expected = run_sclite("-r", ref, "stm", "-h", write(hyp, "".join(words)), "ctm")
    np.testing.assert_array_equal(count_errors(*read_pair(ref, hyp)).edits, expected)


@needs_sclite
def test_mixed_counts_from_trn_equal_sclites(tmp_path):
    words = ["app", "iPhone", "中", "中文", "かな", "データ", "。"]
    for seed, name in enumerate("rh"):
        texts = sample_texts(400, seed, words)
        write(
            tmp_path / name,
            "".join(f"{text} (s_{i})\n" for i, text in enumerate(texts)),
        )
    ref, hyp = tmp_path / "r", tmp_path / "h"
    flags = "-i", "spu_id", "-e", "utf-8", "-c", "NOASCII"
    expected = run_sclite("-r", ref, "trn", "-h", hyp, "trn", *flags)
    errors = count_errors(*read_pair(ref, hyp), "mixed")
    np.testing.assert_array_equal(errors.edits, expected)


def test_the_mixed_rate_counts_characters_and_english_words(tmp_path):
    command = create_wer_command(
        tmp_path, "u1 我想买iPhone手机 café\n", "u1 我 想 卖 iPad 手机 café\n"
    )
    assert run_json(*command)["mer"] == pytest.approx(100 * 2 / 7)
    assert "\nMER 28.57%" in run(*command)
    assert run(*command, "--metric", "mer").startswith("MER 28.57%  2 errors in 7 ")
    assert "mer" not in run_json(*create_wer_command(tmp_path, "u1 a", "u1 a"))


@pytest.mark.parametrize(
    ("ref", "hyp"),
    [
        ("I DON’T KNOW", "I DON'T KNOW"),
        ("a well\u2011known “word”", 'a well-known "word"'),
        ("cafe\u0301 か\u3099", "café が"),
        ("hy\u00adphen \u200b a\u200e", "hyphen a"),
    ],
)
def test_typographic_variants_are_not_errors(tmp_path, ref, hyp):
    command = create_wer_command(tmp_path, f"u1 {ref}", f"u1 {hyp}")
    result = run_json(*command, "--out-dir", tmp_path / "test")
    assert result["wer"] == result["cer"] == 0
    assert (
        "->"
        not in (tmp_path / "test/errs-test-hyp.txt").read_text().split("u1:")[1][:20]
    )
    assert not alignment.count_edits([ref], [hyp]).any()


@pytest.mark.parametrize(
    ("ref", "hyp", "message"),
    [
        ("yes, it is", "yes it is", "only the references have punctuation ('yes,')"),
        ("NHK です", "ＮＨＫ です", "only the hypotheses have character width"),
    ],
)
def test_notation_mismatch_gives_a_warning(tmp_path, caplog, ref, hyp, message):
    assert (
        run_json(*create_wer_command(tmp_path, f"u1 {ref}", f"u1 {hyp}"))["errors"] == 1
    )
    assert message in caplog.text


@pytest.mark.parametrize("margin", [0, 1, 3])
def test_banded_alignment_equals_the_full_search(monkeypatch, margin):
    rng = random.Random(margin)
    refs = [" ".join(rng.choices("abc", k=rng.randint(0, 150))) for _ in range(300)]
    hyps = [
        text[rng.randint(0, 60) :] + " a b" * rng.randint(0, 20) for text in refs[:150]
    ]
    hyps += refs[:150]
    monkeypatch.setattr(alignment, "_INITIAL_MARGIN", 1000)
    expected = alignment.count_edits(refs, hyps)
    monkeypatch.setattr(alignment, "_INITIAL_MARGIN", margin)
    np.testing.assert_array_equal(alignment.count_edits(refs, hyps), expected)


def test_very_long_utterance_is_scored_or_refused(tmp_path, monkeypatch, caplog):
    words = [f"w{i}" for i in range(200_000)]
    changed = ["x" if i % 4000 == 0 else word for i, word in enumerate(words[:-5])]
    ref, hyp = (f"u1 {' '.join(side)}" for side in (words, changed))
    monkeypatch.setattr(alignment, "MAX_ALIGNMENT_CELLS", 50_000_000)
    result = run_json(*create_wer_command(tmp_path, ref, hyp))
    assert (result["substitutions"], result["deletions"]) == (50, 5)
    assert result["cer"] is None and "There is no CER" in caplog.text
    command = create_wer_command(tmp_path, ref, f"u1 {' '.join(reversed(words))}")
    assert "Utterance u1: 200,000 reference tokens" in run(*command, fails=True)


def test_one_utterance_gives_no_interval(tmp_path):
    command = (
        *create_wer_command(tmp_path, "u1 A B", "u1 A C"),
        "--baseline",
        tmp_path / "r",
    )
    difference = run_json(*command)["against_baseline"]
    assert (difference["change"], difference["low"], difference["high"]) == (
        50,
        None,
        None,
    )
    assert "95%" not in run(*command)


def test_ignore_case_applies_to_the_oov_rate(tmp_path):
    train_ngram(["a b"], 2).save(tmp_path / "lm.arpa")
    command = create_wer_command(tmp_path, "u1 a B b c", "u1 A B")
    result = run_json(*command, "--lm", tmp_path / "lm.arpa", "--ignore-case")
    assert result["oov_rate"] == 25


def test_train_text_can_be_repeated(tmp_path):
    texts = {"u1": "a b c d e f", "u2": "g h i j k l", "u3": "m n o p q r"}
    table = "".join(f"{key} {text}\n" for key, text in texts.items())
    flags = [
        f"--train-text={write(tmp_path / key, texts[key])}" for key in ("u3", "u1")
    ]
    result = run_json(*create_wer_command(tmp_path, table, table), *flags)
    assert result["in_training_text"] == ["u1", "u3"]


def test_users_references_are_neither_deleted_nor_overwritten(tmp_path):
    ref = write(tmp_path / "test/ref.txt", "u1 MINE\n")
    with pytest.raises(LwrnnlmError, match="not overwritten"):
        write_set_transcripts(ref.parent, {"u1": "A"}, {"u1": "B"})
    assert not (tmp_path / "test/hyp.txt").exists()
    write_set_transcripts(ref.parent, {"u1": "A"}, None)
    assert ref.read_text() == "u1 MINE\n"
    write_set_transcripts(tmp_path / "own", {"u1": "A"}, {"u1": "B"})
    write_set_transcripts(tmp_path / "own", {"u1": "A"}, None)
    assert not (tmp_path / "own/ref.txt").exists()
