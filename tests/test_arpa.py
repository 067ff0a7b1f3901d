"""ARPA files: agreement with KenLM, format variants, and malformed input."""

import gzip
import math
import re

import numpy as np
import pytest
from fixtures import PlainArpa, toy_sentences

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin.core import files

ARPA = """\\data\\
ngram 1=5
ngram 2=4
ngram 3=2

\\1-grams:
-99\t<s>\t-0.3
-0.7\t</s>
-1.5\t<unk>
-0.5\ta\t-0.1
-0.5\tb\t-0.2

\\2-grams:
-0.2\t<s> a\t-0.4
-3\ta b
-0.3\tb a\t-0.05
-0.6\tb </s>

\\3-grams:
-0.1\t<s> a b
-0.25\tb a b

\\end\\
"""
SENTENCES = ["a b", "b a b a", "a a a", "b b", "", "a <unk> b"]


def load_arpa(tmp_path, content, name="m.arpa"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return lwrnnlm.load_model(path)


@pytest.mark.parametrize("order", range(2, 7))
@pytest.mark.parametrize("kind", ["mkn", "hpy", "mixed", "pruned", "approximated"])
def test_kenlm_agrees_with_our_scores(tmp_path, toy_corpus, toy_valid, order, kind):
    kenlm = pytest.importorskip("kenlm")
    model = lwrnnlm.train_ngram(toy_corpus, order, "hpy" if kind == "hpy" else "mkn")
    if kind == "mixed":
        model = lwrnnlm.mix([model, lwrnnlm.train_ngram(toy_valid, 2)], toy_valid)
    elif kind == "pruned":
        model = lwrnnlm.prune(model, 70)
    elif kind == "approximated":
        model = lwrnnlm.approximate(model, order, 500)
    model.save(path := tmp_path / "m.arpa")
    oracle = kenlm.Model(str(path))
    text = [*toy_sentences(np.random.default_rng(7), 50, 14), ""]
    expected = [
        sum(entry[0] for entry in oracle.full_scores(sentence)) * math.log(10)
        for sentence in text
    ]
    np.testing.assert_allclose(model.score(text), expected, atol=1e-4, rtol=0)
    np.testing.assert_allclose(
        lwrnnlm.load_model(path).score(text), expected, atol=1e-4, rtol=0
    )


def test_listed_ngram_is_used_even_if_backoff_scores_higher(tmp_path):
    model = load_arpa(tmp_path, ARPA)
    scores = model.token_scores(model.vocab.encode(["a a b"]))
    assert scores[2] / math.log(10) == pytest.approx(-3)


def reverse_sections(text):
    def reverse_lines(match):
        return match[1] + "".join(reversed(match[2].splitlines(keepends=True)))

    return re.sub(r"(-grams:\n)((?:.+\n)+)", reverse_lines, text)


FORMAT_VARIANTS = {
    "clean": lambda text: text,
    "cr": lambda text: text.replace("\n", "\r"),
    "wide margins": lambda text: text.replace("\n", "\u3000\n\xa0"),
    "many digits": lambda text: text.replace("-0.25", "-00000000.2500000000000000001"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "spaces": lambda text: text.replace("\t", "   ").replace("\n", " \n"),
    "wide spaces": lambda text: text.replace("a b", "a\u3000b"),
    "padded counts": lambda text: text.replace("ngram 1=", "ngram  1=     "),
    "preamble": lambda text: "Made by a toolkit \\ on Monday\nngram 1=9\n\n" + text,
    "no final newline": str.strip,
    "blank lines": lambda text: text.replace("\n", "\n\n"),
    "no blank lines": lambda text: text.replace("\n\n", "\n"),
    "upper-case unknown": lambda text: text.replace("<unk>", "<UNK>"),
    "both unknowns": lambda text: text.replace("1=5", "1=6").replace(
        "-1.5\t<unk>", "-7\t<unk>\n-1.5\t<UNK>"
    ),
    "exponents": lambda text: text.replace("-0.05", "-5E-2").replace(
        "-3\t", "-.3e+01\t"
    ),
    "infinity": lambda text: text.replace("-99", "-inf"),
    "doubled start": lambda text: text.replace("2=4", "2=5").replace(
        "-3\t", "-0.5\t<s> <s>\t-1\n-3\t"
    ),
    "empty top order": lambda text: text.replace("3=2", "3=2\nngram 4=0").replace(
        "\\end", "\\4-grams:\n\n\\end"
    ),
    "unsorted": reverse_sections,
}


@pytest.mark.parametrize("variant", FORMAT_VARIANTS)
def test_format_variants_give_the_same_scores(tmp_path, variant):
    (tmp_path / "clean.arpa").write_text(ARPA)
    expected = [
        PlainArpa(tmp_path / "clean.arpa").score(sentence) for sentence in SENTENCES
    ]
    model = load_arpa(tmp_path, FORMAT_VARIANTS[variant](ARPA))
    np.testing.assert_allclose(model.score(SENTENCES), expected, atol=1e-5)


def test_scores_are_independent_of_compression_and_block_size(tmp_path, monkeypatch):
    expected = load_arpa(tmp_path, ARPA).score(SENTENCES)
    monkeypatch.setattr(files, "_BLOCK_CHARACTERS", 7)
    load_arpa(tmp_path, gzip.compress(ARPA.encode()), "m.arpa.gz").save(
        tmp_path / "o.arpa.xz"
    )
    actual = lwrnnlm.load_model(tmp_path / "o.arpa.xz").score(SENTENCES)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("ordering", ["shuffled", "by last word"])
def test_scores_are_independent_of_line_order(tmp_path, monkeypatch, ordering):
    rng = np.random.default_rng(0)
    text = [
        " ".join(f"語{rank}" for rank in rng.zipf(1.5, 9) % 300) for _ in range(400)
    ]
    lwrnnlm.train_ngram(text[:300], 4).save(path := tmp_path / "sorted.arpa")

    def reorder(match):
        lines = match[2].splitlines(keepends=True)
        if ordering == "shuffled":
            return match[1] + "".join(rng.permutation(lines))
        return match[1] + "".join(
            sorted(lines, key=lambda line: line.split("\t")[1].split()[::-1])
        )

    monkeypatch.setenv("LWRNNLM_WORKERS", "3")
    monkeypatch.setattr(files, "_BLOCK_CHARACTERS", 20_000)
    content = re.sub(r"(-grams:\n)((?:.+\n)+)", reorder, path.read_text("utf-8"))
    model, oracle = load_arpa(tmp_path, content), PlainArpa(path)
    known = [
        sentence
        for sentence in text
        if all(word in model.vocab for word in sentence.split())
    ]
    expected = [oracle.score(sentence) for sentence in known]
    np.testing.assert_allclose(model.score(known), expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_missing_lower_orders_score_as_the_format_defines(tmp_path, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "m.arpa"
    lwrnnlm.train_ngram(toy_sentences(rng, 40, 4), 4).save(path)
    lines = path.read_text().splitlines()
    lines = [
        line
        for line in lines
        if " " not in line or "\t" not in line or rng.random() < 0.6
    ]
    sizes = [line.count(" ") + 1 for line in lines if "\t" in line]
    lines[1:5] = [f"ngram {n}={sizes.count(n)}" for n in range(1, 5)]
    model, text = load_arpa(tmp_path, "\n".join(lines)), toy_sentences(rng, 40, 4)
    expected = [PlainArpa(path).score(sentence) for sentence in text]
    np.testing.assert_allclose(model.score(text), expected, atol=1e-4)
    lwrnnlm.prune(model, 40).save(path := tmp_path / "pruned.arpa")
    np.testing.assert_allclose(PlainArpa(path).history_sums(), 1, atol=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-3\ta b", "x\ta b", r"m.arpa:15: .*does not start with a number"),
        ("-3\ta b", "-3\ta", r"m.arpa:15: .*2 word"),
        ("-3\ta b", "-3\ta b b", r"m.arpa:15: .*2 word"),
        ("-3\ta b", "-3\ta c", r"m.arpa:15: .*not among the 1-grams"),
        ("-3\ta b", "3\ta b", r"m.arpa:15: .*above 0"),
        ("-3\ta b", "-3\tb a", r"m.arpa:16: 'b a' is listed twice"),
        ("-3\ta b\n", "", r"declares 4 2-grams, but there are 3"),
        ("ngram 2=4", "ngram 2=four", r"m.arpa:3: expected 'ngram 2=COUNT'"),
        ("\\2-grams:", "\\3-grams:", r"m.arpa:13: expected \\2-grams:"),
        ("ngram 3=2\n", "", r"does not declare \\3-grams"),
        ("\\end\\", "", r"\\end\\ is missing"),
        ("\\data\\", "data", r"no \\data\\ header"),
        ("-0.7\t</s>", "-0.7\tc", r"lack </s>"),
    ],
)
def test_malformed_file_error_names_line_and_cause(tmp_path, old, new, message):
    with pytest.raises(lwrnnlm.LwrnnlmError, match=message):
        load_arpa(tmp_path, ARPA.replace(old, new))


def test_mutated_files_load_or_raise_a_library_error(tmp_path):
    rng, loaded_count = np.random.default_rng(0), 0
    for _ in range(400):
        data = bytearray(ARPA.encode())
        for position in rng.integers(len(data) - 3, size=rng.integers(1, 3)):
            data[position : position + rng.integers(3)] = rng.choice(
                list(b"\n\t -.e19ab\\<\xff"), 1
            ).tolist()
        try:
            model = load_arpa(tmp_path, bytes(data))
        except lwrnnlm.LwrnnlmError:
            continue
        assert np.isfinite(model.score(SENTENCES)).all()
        loaded_count += 1
    assert 10 < loaded_count < 390


@pytest.mark.parametrize("word", ["10\xa0000", "\u3000", "a\u202f", "\ufeffa"])
@pytest.mark.parametrize("backoff", ["", "\t-0.1"])
def test_a_word_may_contain_a_unicode_space(tmp_path, caplog, word, backoff):
    content = ARPA.replace("1=5", "1=6").replace("2=4", "2=5")
    content = content.replace("-1.5\t", f"-0.9\t{word}{backoff}\n-1.5\t")
    content = content.replace("-3\t", f"-1\tb {word}\n-3\t")
    model = load_arpa(tmp_path, content)
    assert model.vocab.words[3:] == ("a", "b") and repr(word) in caplog.text
    oracle = pytest.importorskip("kenlm").Model(str(tmp_path / "m.arpa"))
    expected = [oracle.score(sentence) * math.log(10) for sentence in SENTENCES]
    np.testing.assert_allclose(model.score(SENTENCES), expected, atol=1e-5)
    with pytest.raises(lwrnnlm.LwrnnlmError, match=r"m.arpa:17: .*not among"):
        load_arpa(tmp_path, content.replace("-3\ta b", "-3\ta c"))


@pytest.mark.parametrize(
    ("unigram_count", "more_unigrams"),
    [(5, "-0.9\t<unk>\n-0.9\t10\xa0000\t0\n"), (4, "")],
)
def test_kenlm_and_kaldi_variants_load(tmp_path, unigram_count, more_unigrams):
    content = (
        f"\\data\\\nngram 1={unigram_count}\nngram 2=1\n\n\\1-grams:\n-99\t<s>\t0\n"
        f"-0.3\t</s>\n-0.6\tyes\t0\n{more_unigrams}\n"
        "\\2-grams:\n-0.3\t<s> yes\n\n\\end\\\n"
    )
    assert load_arpa(tmp_path, content).score(["yes"]) == pytest.approx([-1.381551])


def test_deleted_unk_lines_are_accepted_but_truncation_is_not(tmp_path, caplog):
    text = ["a <unk> b", "b a <unk>", "a b a", "b b"]
    lwrnnlm.train_ngram(text, 3).save(tmp_path / "full.arpa")
    lines = (tmp_path / "full.arpa").read_text().splitlines(keepends=True)
    lines = [line for line in lines if "<unk>" not in line]
    expected = [
        PlainArpa(tmp_path / "full.arpa").score(text_line)
        for text_line in SENTENCES[:5]
    ]
    model = load_arpa(tmp_path, "".join(lines))
    np.testing.assert_allclose(model.score(SENTENCES[:5]), expected, atol=1e-5)
    assert "<unk> lines were deleted" in caplog.text
    for line_count in range(len(lines)):
        with pytest.raises(lwrnnlm.LwrnnlmError):
            load_arpa(tmp_path, "".join(lines[:line_count]))
    with pytest.raises(lwrnnlm.LwrnnlmError, match="declares 5 1-grams"):
        load_arpa(
            tmp_path,
            "".join(text_line for text_line in lines if "\tb\t" not in text_line),
        )


def test_kenlm_loads_a_unigram_model(tmp_path, toy_corpus):
    model, text = lwrnnlm.train_ngram(toy_corpus, 1), ["w0 w3 w1", "", "zebra"]
    model.save(path := tmp_path / "m.arpa")
    assert lwrnnlm.load_model(path).counts == model.counts
    oracle = pytest.importorskip("kenlm").Model(str(path))
    expected = [oracle.score(sentence) * math.log(10) for sentence in text]
    np.testing.assert_allclose(model.score(text), expected, atol=1e-4)
