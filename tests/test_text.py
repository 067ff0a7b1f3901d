"""Reading text: line endings, encodings, compression, manifests and units."""

import bz2
import gzip
import lzma
from collections import Counter

import numpy as np
import pytest

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin import LwrnnlmError, Units, Vocabulary, read_corpus
from lwrnnlm_plugin.core import files
from lwrnnlm_plugin.text import tokenizing
from lwrnnlm_plugin.text.reading import as_corpus

TEXT = "the cat sat\n猫 が 座る\nthe end\n"
WORDS = [line.split() for line in TEXT.splitlines()]
FORMAT_VARIANTS = {
    "a.txt": TEXT.encode(),
    "crlf.txt": TEXT.replace("\n", "\r\n").encode(),
    "cr.txt": TEXT.replace("\n", "\r").encode(),
    "bom.txt": TEXT.encode("utf-8-sig"),
    "tabs.txt": TEXT.replace(" ", " \t ").encode(),
    "wide.txt": TEXT.replace(" ", "\u3000").encode(),
    "blank.txt": ("\n \n" + TEXT.replace("\n", "\n\n")).encode(),
    "unended.txt": TEXT.strip().encode(),
    "marked.txt": "".join(f"<s> {line} </s>\n" for line in TEXT.splitlines()).encode(),
    "a.txt.gz": gzip.compress(TEXT.encode()),
    "a.txt.xz": lzma.compress(TEXT.encode()),
    "a.txt.bz2": bz2.compress(TEXT.encode()),
}


@pytest.mark.parametrize("name", FORMAT_VARIANTS)
def test_format_variants_give_the_same_sentences(tmp_path, name):
    (tmp_path / name).write_bytes(FORMAT_VARIANTS[name])
    assert list(read_corpus(tmp_path / name).sentences()) == WORDS


@pytest.mark.parametrize("seed", range(5))
def test_random_text_splits_as_python_does(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(files, "_BLOCK_CHARACTERS", 500)
    rng = np.random.default_rng(seed)
    text = (
        "".join(rng.choice(list("abcdeé猫😀  \t\n\u3000\xa0\x1c\x01"), 20_000))
        + "x" * 9000
    )
    (tmp_path / "t").write_bytes(text.encode())
    expected = [line.split() for line in text.split("\n")]
    assert list(read_corpus(tmp_path / "t", keep_blank=True).sentences()) == expected


@pytest.mark.parametrize("block", [1, 2, 3, 64])
@pytest.mark.parametrize("name", ["crlf.txt", "cr.txt", "bom.txt", "wide.txt"])
def test_block_boundaries_do_not_change_the_result(tmp_path, monkeypatch, name, block):
    monkeypatch.setattr(files, "_BLOCK_CHARACTERS", block)
    (tmp_path / name).write_bytes(FORMAT_VARIANTS[name])
    assert list(read_corpus(tmp_path / name, keep_blank=True).sentences()) == WORDS


def test_long_and_similar_words_get_distinct_ids(monkeypatch):
    monkeypatch.setenv("LWRNNLM_WORKERS", "3")
    monkeypatch.setattr(tokenizing, "_BATCH_LINES", 700)
    rng = np.random.default_rng(0)
    words = [
        "".join(rng.choice(list("ab語\x01"), size, p=[0.85, 0.05, 0.05, 0.05]))
        for size in rng.integers(1, 24, 6000)
    ]
    lines = ["{} {}\n{}".format(*row) for row in np.reshape(words, (-1, 3))]
    corpus = read_corpus(lines)
    assert list(corpus.sentences()) == [line.split() for line in lines]
    assert corpus.vocab.words[3:] == tuple(
        word for word, _ in Counter(words).most_common()
    )


@pytest.mark.parametrize("encoding", ["cp932", "utf-16"])
def test_other_encodings_need_the_encoding_parameter(tmp_path, encoding):
    (tmp_path / "t").write_bytes(TEXT.encode(encoding))
    assert list(read_corpus(tmp_path / "t", encoding=encoding).sentences()) == WORDS
    line = 2 if encoding == "cp932" else 1
    with pytest.raises(LwrnnlmError, match=rf"t:{line}: .*`encoding`"):
        read_corpus(tmp_path / "t")


@pytest.mark.parametrize("block_size", [1, 5, 1000])
@pytest.mark.parametrize("encoding", ["utf-8", "cp932", "utf-16-le"])
def test_invalid_bytes_are_reported_with_their_line(
    tmp_path, monkeypatch, encoding, block_size
):
    monkeypatch.setattr(files, "_BLOCK_CHARACTERS", block_size)
    data = TEXT.replace("\n", "\r\n").encode(encoding)
    (tmp_path / "t").write_bytes(data)
    assert list(read_corpus(tmp_path / "t", encoding=encoding).sentences()) == WORDS
    (tmp_path / "t").write_bytes(data + b"\x81")
    with pytest.raises(LwrnnlmError, match=f"t:4: this is not {encoding} text"):
        read_corpus(tmp_path / "t", encoding=encoding)


def test_invalid_files_are_reported(tmp_path):
    (tmp_path / "broken.gz").write_bytes(FORMAT_VARIANTS["a.txt.gz"][:-9])
    (tmp_path / "long").write_text("a\n" + "b " * 10_000)
    (tmp_path / "empty").write_text("\n\n")
    for name, message in {
        "broken.gz": "truncated",
        "long": "long:2: .*limit is 9,999",
        "empty": "no words",
        "absent": "No such file",
    }.items():
        with pytest.raises(LwrnnlmError, match=message):
            as_corpus(tmp_path / name)


def test_case_mismatch_is_refused_with_its_coverage():
    model = lwrnnlm.train_ngram(["the cat sat"], 2)
    for lines in 1, 100:
        with pytest.raises(LwrnnlmError, match=r"covers (only 0\.)?0%"):
            lwrnnlm.perplexity(model, ["THE CAT SAT"] * lines)


def test_kaldi_ids_are_removed(tmp_path):
    (tmp_path / "text").write_text(
        "".join(f"u{i}\t{line}\n" for i, line in enumerate(TEXT.splitlines()))
    )
    assert (
        list(read_corpus(tmp_path / "text", text_format="kaldi").sentences()) == WORDS
    )
    (tmp_path / "wav.scp").touch()
    for source in tmp_path, tmp_path / "text":
        assert list(read_corpus(source).sentences()) == WORDS


def test_lhotse_supervisions_and_cuts(tmp_path):
    lhotse = pytest.importorskip("lhotse")
    segments = [
        lhotse.SupervisionSegment(f"s{i}", "r", 0, 1, text=text)
        for i, text in enumerate(TEXT.splitlines())
    ]
    cuts = [lhotse.MonoCut(segment.id, 0, 1, 0, [segment]) for segment in segments]
    cuts.append(lhotse.MonoCut("s0_sp0.9", 0, 1, 0, segments[:1]))
    lhotse.SupervisionSet.from_segments(segments).to_file(tmp_path / "s.jsonl.gz")
    lhotse.CutSet.from_cuts(cuts).to_file(tmp_path / "c.jsonl")
    for name in "s.jsonl.gz", "c.jsonl":
        assert list(read_corpus(tmp_path / name).sentences()) == WORDS
    (tmp_path / "bad.jsonl").write_text('{"id": "a", "color": 1}\n')
    with pytest.raises(LwrnnlmError, match=r"bad\.jsonl:1: "):
        read_corpus(tmp_path / "bad.jsonl")


def test_max_size_keeps_the_most_frequent_words():
    corpus = read_corpus(["b a a c <unk>", "a b d"], max_size=2)
    assert corpus.vocab.words == ("<s>", "</s>", "<unk>", "a", "b")
    assert corpus.tokens.tolist() == [4, 3, 3, 2, 2, 1, 3, 4, 2, 1]
    assert np.flatnonzero(corpus.oov).tolist() == [3, 8]


def test_vocabulary_from_words_txt_excludes_graph_symbols(tmp_path):
    (tmp_path / "words.txt").write_text(
        "<eps> 0\n<UNK> 1\nB 2\nA 3\n#0 4\n<s> 5\n</s> 6\n"
    )
    vocab = Vocabulary.from_file(tmp_path / "words.txt")
    assert vocab.words[3:] == ("B", "A")
    corpus = vocab.encode(["A <UNK> #0 <eps> <s> B"])
    assert list(corpus.sentences()) == [["A", "<unk>", "<unk>", "<unk>", "B"]]
    assert read_corpus(["#0 <eps> a"]).vocab.words[3:] == ("a",)
    (tmp_path / "words.txt").write_text("A 1\nnot a table\n")
    with pytest.raises(LwrnnlmError, match=r"words\.txt:2: "):
        Vocabulary.from_file(tmp_path / "words.txt")


def test_character_units_split_and_join():
    assert list(read_corpus(["猫 が<unk>"], units=Units("char")).sentences()) == [
        ["猫", "が", "<unk>"]
    ]
    units = Units("char", "|")
    (tokens,) = read_corpus(["ab  c"], units=units).sentences()
    assert (tokens, units.join(tokens)) == (["a", "b", "|", "c", "|"], "ab c")


def test_piece_vocabulary_tokenizes_as_sentencepiece_does(tmp_path):
    import sentencepiece

    lines = ["the cat sat on the mat", "a cat and a hat"] * 20
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_prefix=tmp_path / "bpe",
        vocab_size=16,
        minloglevel=2,
    )
    corpus = read_corpus(lines, units=Units.from_bpe_model(tmp_path / "bpe.model"))
    lwrnnlm.train_ngram(corpus, 2).save(tmp_path / "lm")
    vocab = lwrnnlm.load_model(tmp_path / "lm").vocab
    oracle = sentencepiece.SentencePieceProcessor(str(tmp_path / "bpe.model"))
    assert len(vocab) == 16
    assert next(vocab.encode(["that hat"]).sentences()) == oracle.encode(
        "that hat", out_type=str
    )
