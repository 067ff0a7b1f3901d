"""All searches give the same transcript, for each kind of token table."""

import json

import numpy as np
import pytest
from acoustic_helpers import save_onnx_transducer
from graph_helpers import decode_with_k2, load_fsa, run, run_line
from token_cases import CASES, save_constant_encoder

from lwrnnlm_plugin.graphs.lang import Lang
from lwrnnlm_plugin.hypotheses.lattice_store import read_lattices
from lwrnnlm_plugin.hypotheses.word_lattice import find_top_hypotheses, find_top_paths
from lwrnnlm_plugin.hypotheses.word_times import align_word_times
from lwrnnlm_plugin.text.labels import Labels
from lwrnnlm_plugin.text.transcripts import read_table
from lwrnnlm_plugin.text.word_fragments import join_spelled

FUSE = "fuse --speech speech --lm lm=lm --lm-scale 0.3 --length-bonus 0 --out-dir out"
DECODE = "decode --speech speech --lang-dir lang --out-dir out"


@pytest.fixture(params=CASES)
def case(request, tmp_path, monkeypatch):
    """Enters a directory with the case's table, speech, bigram and lang dir."""
    case = CASES[request.param]
    monkeypatch.chdir(tmp_path)
    (speech := tmp_path / "speech").mkdir()
    texts = {f"u{i}": text for i, text in enumerate(case.utterances)}
    frames = {k: case.create_log_probs(case.utterances[x]) for k, x in texts.items()}
    np.savez(speech / "logprobs.npz", **frames)
    (speech / "text").write_text(
        "".join(f"{k} {x}\n" for k, x in texts.items()), "utf-8"
    )
    (tmp_path / "train.txt").write_text("\n".join(case.utterances), "utf-8")
    run_line("train ngram --text train.txt --order 2 --out lm")
    run("lang", "lm", "--tokens", case.write_tokens(tmp_path), "--out", "lang")
    return case


def read_texts(path):
    return list(read_table(path).values())


def test_fuse(case, tmp_path):
    summary = run(*FUSE.split(), "--tokens", case.write_tokens(tmp_path))
    for system in ("no-lm", "lm"):
        assert read_texts(f"out/{system}/speech/hyp.txt") == list(case.utterances)
    assert ("CER" in summary) == (case in (CASES["japanese"], CASES["chinese-bytes"]))


def test_greedy_search(case):
    run(*DECODE.split(), "--greedy")
    assert read_texts("out/speech/hyp.txt") == list(case.utterances)


def test_hlg(case):
    pytest.importorskip("k2")
    run_line("compile lm --lang-dir lang --out HLG.pt")
    run(*DECODE.split(), "--graph", "HLG.pt")
    assert read_texts("out/speech/hyp.txt") == list(case.utterances)
    stored = read_lattices("out/speech")
    labels = Labels(stored.words)
    for lattice, text in zip(stored.batch(0)[1], case.utterances, strict=True):
        assert find_top_hypotheses(lattice, labels, 1)[0].text == text
        paths = find_top_paths(lattice, labels, 1)
        indices = paths.lattice.acceptor.label[paths.arcs.values[:-1]]
        spellings = [paths.lattice.spellings[i] for i in indices]
        # The first frame is a blank, whatever its id.
        assert align_word_times(lattice, spellings, labels, 1.0)[0].start == 1


@pytest.mark.parametrize("search", ["--greedy", "--graph=LG.pt"])
def test_transducer(case, tmp_path, search):
    soundfile = pytest.importorskip("soundfile")
    if search != "--greedy":
        pytest.importorskip("k2")
        run_line("compile lm --lang-dir lang --graph LG --out LG.pt")
    size, (text, tokens) = len(case.tokens), list(case.utterances.items())[-1]
    weights = (np.zeros(shape, "f4") for shape in ((size, 1), (2, size), size))
    encoder = save_onnx_transducer(tmp_path, *weights)
    save_constant_encoder(encoder, case.create_log_probs(tokens, repeat_count=1))
    soundfile.write("speech/a.wav", np.zeros(16000), 16000)
    (tmp_path / "speech/wav.scp").write_text("u a.wav\n")
    (tmp_path / "speech/text").unlink()
    run(*DECODE.split(), search, "--acoustic-model", encoder)
    assert read_texts("out/speech/hyp.txt") == [text]


def test_hlg_outputs_oov_words_with_any_token_table(case, tmp_path):
    pytest.importorskip("k2")
    known, unknown = case.utterances
    (tmp_path / "train.txt").write_text(known, "utf-8")
    run_line("train ngram --text train.txt --order 2 --out lm")
    run("lang", "lm", "--tokens", case.write_tokens(tmp_path), "--out", "lang")
    run_line("compile lm --lang-dir lang --lm-scale 0.3 --out HLG.pt")
    log_probs = case.create_log_probs(case.utterances[unknown])
    labels = decode_with_k2(load_fsa("HLG.pt"), log_probs)[1]
    words = join_spelled(Lang("lang").words[label] for label in labels)
    separator = "" if case is CASES["japanese"] else " "
    assert separator.join(words) == separator.join(unknown.split())


@pytest.mark.parametrize("case", ["japanese"], indirect=True)
def test_fuse_reads_unsegmented_text_with_each_lms_units(case, tmp_path):
    # The acoustic model slightly prefers 今日が to 今日は.
    log_probs = case.create_log_probs("今 日 が 晴 れ で す", repeat_count=1)
    log_probs[5, case.tokens.index("は")] = -0.2
    np.savez("speech/logprobs.npz", u0=log_probs)
    (tmp_path / "speech/text").write_text("u0 今日は晴れです\n", "utf-8")
    run(*FUSE.split(), "--tokens", "tokens.txt")
    assert read_texts("out/lm/speech/hyp.txt") == ["今日 は 晴れ です"]
    run_line("train ngram --text train.txt --order 2 --unit char --out lm")
    run(*FUSE.split(), "--tokens", "tokens.txt")
    assert read_texts("out/lm/speech/hyp.txt") == ["今日は晴れです"]
    command = f"{FUSE} --tokens tokens.txt --unknown-penalty 1"
    assert "only to an LM of words" in run_line(command, fails=True)
    results = json.loads((tmp_path / "out/results.json").read_text())
    rates = [results[x]["sets"]["speech"]["wer"] for x in ("no-lm", "lm")]
    assert rates == pytest.approx([100 / 7, 0], abs=0.01)


@pytest.mark.parametrize("case", ["blank-last"], indirect=True)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--lm-scale 1", "--lm-scale has no effect without --lm"),
        ("--unknown-penalty 1", "--unknown-penalty has no effect without --lm"),
        ("--lm lm --lm-scale 1 --subtract-scale 1", "without --subtract"),
        ("--tuning-utterances 1", "Give --tune-on"),
        ("--device cuda", "--device has no effect"),
        ("--allow-commands", "--allow-commands has no effect"),
    ],
)
def test_fuse_refuses_unused_options(case, arguments, message):
    command = f"fuse --tokens tokens.txt --speech speech --out-dir out {arguments}"
    assert message in run(*command.split(), fails=True)


@pytest.mark.parametrize("case", ["blank-last", "japanese"], indirect=True)
def test_attention_decoder_learns_any_character_table(case):
    command = "train-las --train speech --valid speech --tokens tokens.txt"
    options = (
        "--hidden-size 32 --epochs 60 --masking 0 --dropout 0 --learning-rate 0.02"
    )
    run_line(f"{command} {options} --out las")
    run(*FUSE.split(), "--las", "las")
    assert read_texts("out/lm/speech/hyp.txt") == list(case.utterances)
    deep = "--fusion deep --lm lm --init las --hidden-size 128 --out deep"
    assert "--hidden-size has no" in run_line(f"{command} {deep}", fails=True)
