"""Building and reading lang dirs."""

import io
import math

import numpy as np
import pytest
import sentencepiece
import torch
from graph_helpers import SENTENCES, TOKENS, load_fsa, run, train_toy_model, write_table

from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.fst.k2_files import read_graph
from lwrnnlm_plugin.graphs.lang import Lang, read_tokens
from lwrnnlm_plugin.graphs.lang_building import build_lang
from lwrnnlm_plugin.text.word_fragments import is_fragment, join_spelled


def read_lines(path):
    return path.read_text("utf-8").splitlines()


def test_characters_keep_the_acoustic_models_ids(tmp_path):
    train_toy_model().save(tmp_path / "m")
    tokens, out = write_table(tmp_path / "tokens.txt", TOKENS), tmp_path / "lang"
    run("lang", tmp_path / "m", "--tokens", tokens, "--out", out)
    assert read_lines(out / "tokens.txt")[: len(TOKENS) + 1] == [
        *read_lines(tokens),
        "#0 13",
    ]
    words = Lang(out).words
    assert words[0] == "<eps>" and words[-3:] == ["#0", "<s>", "</s>"]
    assert {"CAT C A T |", "<+G> G", "<+> |"} < set(read_lines(out / "lexicon.txt"))
    assert set(torch.load(out / "L.pt", weights_only=True)) == {"arcs", "aux_labels"}
    run("lang", tmp_path / "m", "--tokens", tokens, "--out", out, "--closed-vocabulary")
    assert not any(map(is_fragment, Lang(out).words)) and Lang(out).unknown


def test_pieces_come_from_sentencepiece(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES),
        model_writer=model,
        vocab_size=17,
        user_defined_symbols=["<blk>", "<sos/eos>"],
        **{"unk_id": 2, "bos_id": -1, "eos_id": -1, "minloglevel": 2},
    )
    (tmp_path / "bpe.model").write_bytes(model.getvalue())
    (tmp_path / "words").write_text("CAT\nDOGS\nSAT\nQUIZ\n")
    options = ["--words", tmp_path / "words", "--bpe-model", tmp_path / "bpe.model"]
    assert "'QUIZ'" in run("lang", *options, "--out", tmp_path / "lang")
    lang = Lang(tmp_path / "lang")
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    pronunciations = {
        lang.words[word]: list(tokens) for tokens, word in lang.pronunciations
    }
    assert pronunciations == {
        word: processor.encode(word) for word in ("CAT", "DOGS", "SAT")
    }


def test_disambiguation_symbols_and_silence(tmp_path):
    (tmp_path / "lexicon").write_text("TO t u\nTWO t u\nTOOT t u t\nA a\n!SIL SIL\n")
    options = ["--silence-token", "SIL", "--silence-probability", 0.2]
    run("lang", "--lexicon", tmp_path / "lexicon", *options, "--out", tmp_path / "l")
    disambiguated = ["!SIL SIL", "A a", "TO t u #1", "TOOT t u t", "TWO t u #2"]
    assert read_lines(tmp_path / "l" / "lexicon_disambig.txt") == disambiguated
    lang = Lang(tmp_path / "l")
    assert lang.tokens == ["<eps>", "SIL", "a", "t", "u"] and not lang.fragments
    np.testing.assert_allclose(lang.silence, [1, math.log(0.2), math.log(0.8)], 1e-6)


def test_l_turns_tokens_into_words(tmp_path):
    k2 = pytest.importorskip("k2")
    lang = build_lang(tmp_path, ["CAT", "A"], TOKENS, open_vocabulary=False)
    tokens = k2.linear_fsa([[TOKENS.index(x) for x in "A|CAT|"]])
    tokens.aux_labels = tokens.labels.clone()
    lexicon = k2.arc_sort(k2.create_fsa_vec([load_fsa(tmp_path / "L.pt")]))
    labels = k2.connect(k2.compose(tokens, lexicon)).aux_labels
    assert [lang.words[i] for i in labels[labels > 0]] == ["A", "CAT"]
    graph, _ = read_graph(tmp_path / "L_disambig.pt")
    assert [0, 0, len(TOKENS), 0] in graph.arcs.tolist()


def test_table_format_variants_read_the_same(tmp_path):
    clean = build_lang(tmp_path, train_toy_model().vocab.words, TOKENS)
    expected = clean.words, clean.tokens, clean.pronunciations, clean.fragments
    for path in tmp_path.glob("*.txt"):
        text = "\r\n\r\n".join(read_lines(path)[::-1]).replace(" ", " \t")
        path.write_bytes(text.encode("utf-8-sig"))
    lang = Lang(tmp_path)
    assert (lang.words, lang.tokens, lang.pronunciations, lang.fragments) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<blk> 0\nA\n", ":2: expected a symbol and an id"),
        ("<blk> 0\nA 99999999999\n", ":2: expected a symbol and an id"),
        ("<blk> 0\nA 1\nB 1\n", ":3: 'B 1' repeats"),
        ("A\nB\n", "no blank"),
        ("\n", "empty"),
    ],
)
def test_bad_token_tables(tmp_path, text, message):
    (tmp_path / "tokens.txt").write_text(text)
    with pytest.raises(LwrnnlmError, match=message):
        read_tokens(tmp_path / "tokens.txt")


def test_bad_input_leaves_no_lang_dir(tmp_path):
    with pytest.raises(LwrnnlmError, match=r"token table covers only 0\.0%"):
        build_lang(tmp_path / "lang", ["cat", "dog"], TOKENS)
    with pytest.raises(LwrnnlmError, match="lexicon covers only"):
        build_lang(tmp_path / "lang", list("abcd"), lexicon=[("A", ("a",))])
    assert not list(tmp_path.iterdir())
    lang = build_lang(tmp_path / "lang", ["CAT"], TOKENS)
    (lang.directory / "lexicon.txt").write_text("CAT C A T |\nCAT K A T |\n")
    with pytest.raises(LwrnnlmError, match=r"lexicon\.txt:2: 'K' is not in tokens"):
        _ = lang.pronunciations


def test_fragments_are_joined_into_words():
    labels = "A <unk> <+B> <+C> <+> <unk> <+D> <unk> <+> <unk> E"
    assert join_spelled(labels.split()) == ["A", "BC", "D", "<unk>", "<unk>", "E"]


def test_unused_token_id_has_no_fragment(tmp_path):
    lang = build_lang(tmp_path / "lang", ["AB", "BA"], ["<blk>", "A", "", "B"])
    assert sorted(lang.fragments) == [1, 3]
