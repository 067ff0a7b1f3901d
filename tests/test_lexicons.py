"""Lexicon files, words that the LM lacks, and the forecast of a graph's size."""

import io
import math
import re

import numpy as np
import pytest
import sentencepiece
from graph_helpers import (
    SENTENCES,
    TOKENS,
    compose_reference_hlg,
    compose_reference_lg,
    create_ctc_log_probs,
    decode_with_k2,
    load_fsa,
    run_kaldilm,
    run_line,
    train_toy_model,
    write_table,
)

from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.graphs.lang import Lang
from lwrnnlm_plugin.graphs.lang_building import build_lang
from lwrnnlm_plugin.graphs.lexicon_files import read_lexicon
from lwrnnlm_plugin.lm.ngram.training import train_ngram

CMUDICT = """\
;;; A comment
# Another comment
READ R IY D
READ(2) R EH D
A AH
A(2) EY
OSLO AA Z L OW # a city
"""


@pytest.fixture(autouse=True)
def _enter_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_toy_model(2).save("lm.arpa")
    write_table("tokens.txt", TOKENS)


def read_directory(directory):
    return {x.name: x.read_bytes() for x in directory.glob("[!.]*")}


def test_cmudict_variants_and_comments(tmp_path):
    (tmp_path / "lexicon.dict").write_text(CMUDICT)
    (tmp_path / "words.txt").write_text("READ\nA\nOSLO\n")
    run_line("lang --words words.txt --lexicon lexicon.dict --out lang")
    assert (tmp_path / "lang/lexicon.txt").read_text().splitlines() == [
        *("A AH", "A EY", "OSLO AA Z L OW", "READ R EH D", "READ R IY D")
    ]


def test_letters_are_not_read_as_comments_variants_or_probabilities(tmp_path):
    lines = ["C# C # |", "# # |", "F(2) F ( 2 ) |", "17 1 7 |"]
    (tmp_path / "lexicon").write_text("\n".join(lines))
    entries = read_lexicon(tmp_path / "lexicon")
    assert [" ".join([word, *tokens]) for word, tokens in entries] == lines


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A 0.5 a\nB b\n", ":2: expected a probability"),
        ("A 1 a\nB 1.5 b\n", ":2: the probability of 'B' is 1.5"),
        (";;; A comment\n", "no entries"),
        ("A 1 0.2 1.1 0.9 a\n", "lexiconp_silprob"),
        ("A a\nB # b\n", ":2: 'B' has no tokens"),
    ],
)
def test_invalid_lexicons_are_refused(tmp_path, text, message):
    (tmp_path / "lexicon").write_text(text)
    with pytest.raises(LwrnnlmError, match=message):
        read_lexicon(tmp_path / "lexicon")


def test_pronunciation_probabilities_reach_l_and_hlg(tmp_path):
    pytest.importorskip("k2")
    pytest.importorskip("kaldilm")
    (tmp_path / "lexiconp.txt").write_text("A 1.0 a\nA 0.25 b c\nB 1 c\nB 1 a a\n")
    (model := train_ngram(["A B", "A"], 2)).save("ab.arpa")
    run_line("lang --lexicon lexiconp.txt --out lang")
    run_line("compile ab.arpa --lang-dir lang --out HLG.pt")
    composed = compose_reference_hlg(
        compose_reference_lg(run_kaldilm("ab.arpa", "lang"), "lang"), "lang"
    )
    for graph in (load_fsa("HLG.pt"), composed):
        for tokens, probability in (([1], 1), ([2, 3], 0.25)):
            log_probs = 40 * np.eye(4, dtype=np.float32)[tokens] - 40
            expected = model.score(["A"])[0] + math.log(probability)
            assert decode_with_k2(graph, log_probs)[0] == pytest.approx(
                expected, abs=1e-3
            )


@pytest.mark.parametrize("boundary", [" |", ""])
def test_letter_lexicon_gives_the_default_lang_dir(tmp_path, boundary):
    words = train_toy_model().vocab.words[3:]
    lines = (f"{word} {' '.join(word)}{boundary}\n" for word in words)
    (tmp_path / "lexicon").write_text("".join(lines))
    run_line("lang lm.arpa --tokens tokens.txt --out expected")
    run_line("lang lm.arpa --tokens tokens.txt --lexicon lexicon --out lang")
    assert Lang("lang").fragments
    assert read_directory(tmp_path / "lang") == read_directory(tmp_path / "expected")


@pytest.mark.parametrize("vocabulary", ["--open-vocabulary", "--closed-vocabulary"])
def test_words_that_the_lm_lacks_are_recognized(tmp_path, vocabulary):
    pytest.importorskip("k2")
    (tmp_path / "extra.txt").write_text("GOAT\n")
    run_line(
        f"lang lm.arpa --words extra.txt --tokens tokens.txt {vocabulary} --out lang"
    )
    command, lang = "compile lm.arpa --lang-dir lang --out HLG.pt", Lang("lang")
    assert "Added 1 words" in run_line(command)
    labels = decode_with_k2(load_fsa("HLG.pt"), create_ctc_log_probs("THE GOAT SAT"))[1]
    assert [lang.words[label] for label in labels] == ["THE", "GOAT", "SAT"]
    run_line(f"{command} --no-add-missing-words")
    labels = decode_with_k2(load_fsa("HLG.pt"), create_ctc_log_probs("THE GOAT SAT"))[1]
    assert lang.word_ids["GOAT"] not in labels


def test_lang_preserves_the_users_files(tmp_path):
    (directory := tmp_path / "lang").mkdir()
    write_table(directory / "tokens.txt", TOKENS)
    for name in ("bpe.model", "HLG.pt"):
        (directory / name).write_text("user data")
    before = read_directory(directory)
    for _ in range(2):
        run_line("lang lm.arpa --tokens lang/tokens.txt --out lang")
        assert before.items() < read_directory(directory).items()
    assert '"arcs"' in run_line("compile lm.arpa --lang-dir lang --out G.pt --json")


def test_bpe_model_beside_the_tokens_encodes_the_words(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES),
        model_writer=model,
        vocab_size=17,
        user_defined_symbols=["<blk>", "<sos/eos>"],
        **{"unk_id": 2, "bos_id": -1, "eos_id": -1, "minloglevel": 2},
    )
    (tmp_path / "bpe.model").write_bytes(model.getvalue())
    run_line("lang lm.arpa --bpe-model bpe.model --out lang")
    expected = read_directory(tmp_path / "lang")
    assert "estimated" not in run_line(
        "lang lm.arpa --tokens lang/tokens.txt --out lang"
    )
    assert read_directory(tmp_path / "lang") == expected
    write_table("tokens.txt", Lang("lang").tokens)
    (tmp_path / "bpe.model").unlink()
    assert "estimated" in run_line("lang lm.arpa --tokens tokens.txt --out other")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("lang lm.arpa --silence-probability 0.2", "without --silence-token"),
        (
            "lang --lexicon lang/lexicon.txt --tokens tokens.txt --bpe-model lm.arpa",
            "--bpe-model has no effect",
        ),
        (
            "compile lm.arpa --lang-dir lang --open-vocabulary",
            "--open-vocabulary needs",
        ),
        ("compile lm.arpa --lang-dir lang --max-arcs 600000000", "--max-arcs is"),
        ("export lodr lm.arpa --tokens blank-last.txt", "only with blank id 0"),
    ],
)
def test_options_that_cannot_apply_are_refused(tmp_path, command, message):
    run_line("lang lm.arpa --tokens tokens.txt --closed-vocabulary --out lang")
    write_table("blank-last.txt", TOKENS[::-1])
    assert message in run_line(f"{command} --out out.fst", fails=True)
    assert not (tmp_path / "out.fst").exists()


@pytest.mark.parametrize("order", [1, 2, 4])
@pytest.mark.parametrize("unit", ["phones", "letters", "characters"])
def test_forecast_is_within_30_percent(tmp_path, unit, order):
    rng = np.random.default_rng(order)
    size, max_length = {"phones": (40, 9), "letters": (26, 9), "characters": (300, 3)}[
        unit
    ]
    alphabet = [
        chr(0x4E00 + i if unit == "characters" else 0x430 + i) for i in range(size)
    ]

    def create_pronunciation():
        return tuple(rng.choice(alphabet, rng.integers(1, max_length + 1)).tolist())

    words = sorted({"".join(create_pronunciation()) for _ in range(300)})
    weights = 1 / np.arange(1, len(words) + 1)
    text = [
        " ".join(rng.choice(words, 7, p=weights / weights.sum())) for _ in range(300)
    ]
    train_ngram(text, order).save("random")
    if unit == "phones":
        lexicon = [(word, create_pronunciation()) for word in [*words, *words[::3]]]
        build_lang("lang", lexicon=lexicon, silence_token="SIL")
    else:
        build_lang("lang", words, ["<blk>", *"|" * (unit == "letters"), *alphabet])
    for graph in ("G", "LG", "HLG"):
        output = run_line(
            f"compile random --lang-dir lang --graph {graph} --out out.pt"
        )
        forecast, actual = (
            int(x.replace(",", "")) for x in re.findall(r"([\d,]+) arcs", output)
        )
        assert forecast == pytest.approx(actual, rel=0.3)
