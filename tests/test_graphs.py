"""G, LG and HLG against kaldilm and k2, and invalid input."""

import gzip
import json
import math
import re
import subprocess
import sys
import types

import numpy as np
import pytest
from graph_helpers import (
    SENTENCES,
    TOKENS,
    compose_reference_hlg,
    compose_reference_lg,
    create_ctc_log_probs,
    create_random_case,
    decode_with_k2,
    load_fsa,
    run,
    run_kaldilm,
    train_toy_model,
    write_table,
)

from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.fst.k2_files import read_graph
from lwrnnlm_plugin.graphs.compiling import compile_graph
from lwrnnlm_plugin.graphs.lang_building import build_lang
from lwrnnlm_plugin.graphs.oov_bigram import estimate_oov_bigram
from lwrnnlm_plugin.graphs.weights import GraphWeights
from lwrnnlm_plugin.lm.ngram.training import train_ngram
from lwrnnlm_plugin.text.reading import read_corpus
from lwrnnlm_plugin.text.units import Units
from lwrnnlm_plugin.text.word_fragments import join_spelled


@pytest.fixture
def lang(tmp_path):
    return build_lang(tmp_path / "lang", train_toy_model().vocab.words, TOKENS)


def score_with_text_fst(path, labels, backoff):
    """Scores labels with an FST in text format, backing off where there is no arc."""
    arcs, finals = {}, {}
    for row in map(str.split, path.read_text().splitlines()):
        if len(row) == 2:
            finals[int(row[0])] = float(row[1])
        else:
            arcs[int(row[0]), int(row[2])] = int(row[1]), float(row[4])
    arcs |= {(state, -1): (None, cost) for state, cost in finals.items()}
    state, total, remaining = 0, 0.0, [*labels, -1]
    while remaining:
        label = remaining.pop(0) if (state, remaining[0]) in arcs else backoff
        state, cost = arcs[state, label]
        total -= cost
    return total


@pytest.mark.parametrize("seed", range(8))
def test_graphs_agree_with_kaldilm_and_k2(tmp_path, seed):
    k2 = pytest.importorskip("k2")
    pytest.importorskip("kaldilm")
    lexicon, model = create_random_case(seed)
    silence = {"silence_token": "SIL", "silence_probability": 0.3} if seed > 4 else {}
    lang = build_lang(tmp_path / "lang", lexicon=lexicon, **silence)
    model.save(tmp_path / "m.arpa")
    lg = compose_reference_lg(
        run_kaldilm(tmp_path / "m.arpa", lang.directory), lang.directory
    )
    for name, graph in (("G.fst.txt", "G"), ("LG.pt", "LG"), ("HLG.pt", "HLG")):
        compile_graph(
            model, lang.directory, tmp_path / name, graph, add_missing_words=False
        )
    compiled = load_fsa(tmp_path / "HLG.pt")
    assert compiled.properties & k2.fsa_properties.ARC_SORTED
    assert k2.connect(compiled).num_arcs == compiled.num_arcs
    lg_from_compiled_g = compose_reference_lg(
        (tmp_path / "G.fst.txt").read_text(), lang.directory
    )
    composed = [
        compose_reference_hlg(x, lang.directory)
        for x in (lg_from_compiled_g, load_fsa(tmp_path / "LG.pt"))
    ]
    reference, rng = (
        compose_reference_hlg(lg, lang.directory),
        np.random.default_rng(seed),
    )
    for frames in (1, 2, 5, 12, 25, 25):
        log_probs = rng.normal(0, 4, (frames, len(lang.tokens))).astype(np.float32)
        score, words, path = decode_with_k2(reference, log_probs)
        for graph in (compiled, *composed):
            actual = decode_with_k2(graph, log_probs)
            assert actual[0] == pytest.approx(score, abs=1e-3)
            assert actual[2].labels.tolist() == path.labels.tolist()
            assert actual[2].tokens.tolist() == path.tokens.tolist()
            if actual[1] != words:
                # Homophones can tie.
                texts = [" ".join(lang.words[i] for i in x) for x in (words, actual[1])]
                assert np.ptp(model.score(texts)) < 1e-3


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_g_text_scores_as_the_model_does(tmp_path, lang, order):
    model, out = train_toy_model(order), tmp_path / "G.fst.txt"
    compile_graph(model, lang.directory, out, "G")
    assert out.read_text().startswith("0\t")
    for text in [*SENTENCES, "", "BAT BAT THE", "SAT A DOG SEES"]:
        labels = [lang.word_ids[word] for word in text.split()]
        actual = score_with_text_fst(out, labels, lang.word_ids["#0"])
        assert actual == pytest.approx(model.score([text])[0], abs=1e-4)


def test_g_pt_equals_g_text_parsed_by_k2(tmp_path, lang):
    k2 = pytest.importorskip("k2")
    for name in ("G.pt", "G.fst.txt"):
        compile_graph(train_toy_model(), lang.directory, tmp_path / name, "G")
    text = (tmp_path / "G.fst.txt").read_text()
    expected = k2.arc_sort(k2.Fsa.from_openfst(text, acceptor=False))
    saved = load_fsa(tmp_path / "G.pt")
    assert saved.arcs.values()[:, :3].tolist() == expected.arcs.values()[:, :3].tolist()
    assert saved.aux_labels.tolist() == expected.aux_labels.tolist()
    np.testing.assert_allclose(saved.scores, expected.scores, atol=1e-5)


def test_oov_word_score_includes_the_oov_bigram(tmp_path, lang):
    pytest.importorskip("k2")
    model, out = train_toy_model(1), tmp_path / "HLG.pt"
    compile_graph(model, lang.directory, out)
    log_probs = create_ctc_log_probs("THE GOAT SAT", lead=40)
    score, labels, _ = decode_with_k2(load_fsa(out), log_probs)
    symbols = [lang.words[i] for i in labels]
    assert symbols == ["THE", "<unk>", "<+G>", "<+O>", "<+A>", "<+T>", "<+>", "SAT"]
    assert join_spelled(symbols) == ["THE", "GOAT", "SAT"]
    tokens, bigram = estimate_oov_bigram(lang)
    np.testing.assert_allclose(np.exp(bigram).sum(axis=1), 1)
    path = [-1, *(tokens.tolist().index(TOKENS.index(x)) for x in "GOAT|"), -1]
    unknown = max(math.log(0.05), model.logp[3]) + bigram[path[:-1], path[1:]].sum()
    assert score == pytest.approx(model.score(["THE SAT"])[0] + unknown, abs=1e-3)
    compile_graph(model, lang.directory, out, open_vocabulary=False)
    assert lang.unknown not in decode_with_k2(load_fsa(out), log_probs)[1]


@pytest.mark.parametrize("order", [1, 3])
def test_the_last_boundary_is_optional_at_the_same_score(tmp_path, order):
    k2 = pytest.importorskip("k2")
    model = train_ngram([*SENTENCES, "A CAT SAT AT THE CATS"], order)
    lang = build_lang(tmp_path / "lang", model.vocab.words, TOKENS)
    compile_graph(model, lang.directory, tmp_path / "HLG.pt")
    graph = load_fsa(tmp_path / "HLG.pt")
    assert k2.connect(graph).num_arcs == graph.num_arcs
    for text in ("A", "THE CAT", "THE DOG SAT", "SEES A", "THE GOAT", "G"):
        log_probs = create_ctc_log_probs(text, lead=40)
        results = [decode_with_k2(graph, x) for x in (log_probs, log_probs[:-5])]
        assert results[0][0] == pytest.approx(results[1][0], abs=1e-4)
        for _, labels, _ in results:
            assert join_spelled(lang.words[i] for i in labels) == text.split()


def test_piece_graph_outputs_known_and_oov_words(tmp_path):
    pytest.importorskip("k2")
    tokens = ["<blk>", "<sos/eos>", "<unk>", "▁A", "▁C", "AT", "S"]
    lexicon = [("A", ("▁A",)), ("CAT", ("▁C", "AT")), ("AS", ("▁A", "S"))]
    lang = build_lang(
        tmp_path / "l", None, tokens, lexicon=lexicon, open_vocabulary=True
    )
    compile_graph(train_ngram(["A CAT", "AS"], 2), lang.directory, tmp_path / "HLG.pt")
    log_probs = 40 * np.eye(7, dtype=np.float32)[[3, 4, 5, 6, 4, 6, 3, 6]]
    labels = decode_with_k2(load_fsa(tmp_path / "HLG.pt"), log_probs)[1]
    assert join_spelled(lang.words[i] for i in labels) == ["A", "CATS", "CS", "AS"]


def test_binary_hlg_has_shifted_labels_and_weighted_scores(tmp_path, lang):
    kaldifst = pytest.importorskip("kaldifst")
    pytest.importorskip("k2")
    weights = GraphWeights(0.5, 1.0, 2.0)
    compile_graph(
        train_toy_model(), lang.directory, tmp_path / "HLG.fst", weights=weights
    )
    compile_graph(train_toy_model(), lang.directory, tmp_path / "HLG.pt")
    log_probs = create_ctc_log_probs("GOAT SEES THE CAT", lead=40)
    score, words, _ = decode_with_k2(load_fsa(tmp_path / "HLG.pt"), log_probs)
    frames = kaldifst.make_linear_acceptor((log_probs.argmax(axis=1) + 1).tolist())
    graph = kaldifst.StdVectorFst.read(str(tmp_path / "HLG.fst"))
    best = kaldifst.shortest_path(kaldifst.compose(frames, graph), n=1)
    _, _, actual, cost = kaldifst.get_linear_symbol_sequence(best)
    assert actual == [word for word in words if word != lang.unknown]
    assert cost.value == pytest.approx(-0.5 * score + 4 * 1.0 + 2.0, abs=1e-3)


def test_lexicon_without_disambiguation_symbols_compiles(tmp_path):
    pytest.importorskip("k2")
    directory = tmp_path / "lang"
    directory.mkdir()
    write_table(directory / "tokens.txt", ["<blk>", "<unk>", "a", "b"])
    write_table(directory / "words.txt", ["<eps>", "<UNK>", "NOISE", "A", "AB"])
    (directory / "lexicon.txt").write_text("<UNK> <unk>\nNOISE <unk>\nA a\nAB a b\n")
    model = train_ngram(["A <unk> AB", "A <unk>", "NOISE AB"], 2)
    compile_graph(model, directory, tmp_path / "HLG.pt")
    log_probs = 40 * np.eye(4, dtype=np.float32)[[2, 1, 2, 3]] - 40
    score, words, _ = decode_with_k2(load_fsa(tmp_path / "HLG.pt"), log_probs)
    # The model's <unk> is the table's <UNK>.
    assert words == [3, 1, 4]
    assert score == pytest.approx(model.score(["A <unk> AB"])[0], abs=1e-4)
    with pytest.raises(LwrnnlmError, match=r"words\.txt: #0 is missing"):
        compile_graph(model, directory, tmp_path / "G.fst.txt", "G")


def test_mismatched_case_and_units_are_refused(tmp_path, lang):
    out = tmp_path / "G.fst.txt"
    lowercase = train_ngram([text.lower() for text in SENTENCES], 2)
    with pytest.raises(LwrnnlmError, match=r"covers only 0\.0%.*same case"):
        compile_graph(lowercase, lang.directory, out, "G")
    letters = train_ngram(read_corpus(SENTENCES, units=Units("char")), 2)
    with pytest.raises(LwrnnlmError, match="units do not match"):
        compile_graph(letters, lang.directory, out, "G")
    write_table(lang.directory / "words.txt", TOKENS)
    with pytest.raises(LwrnnlmError, match="units do not match"):
        compile_graph(train_toy_model(), lang.directory, out, "G")
    assert not out.exists()


def test_arpa_format_variants_give_the_same_g(tmp_path, lang):
    train_toy_model().save(tmp_path / "m.arpa")
    text, out = (tmp_path / "m.arpa").read_text(), tmp_path / "G.fst.txt"
    options = ["--lang-dir", lang.directory, "--graph", "G", "--out", out]
    run("compile", tmp_path / "m.arpa", *options)
    expected = out.read_text()
    reformatted = text.replace("\t", " ").replace("=", "= ").replace("\n", "\r\n")
    (tmp_path / "m.gz").write_bytes(gzip.compress(reformatted.encode()))
    out.unlink()
    run("compile", tmp_path / "m.gz", *options)
    assert out.read_text() == expected
    # A changed model replaces the graph, and a truncated one leaves none.
    train_toy_model(2).save(tmp_path / "m.arpa")
    run("compile", tmp_path / "m.arpa", *options)
    assert out.read_text() != expected
    out.unlink()
    (tmp_path / "m.arpa").write_text(text[: len(text) // 2])
    assert "m.arpa" in run("compile", tmp_path / "m.arpa", *options, fails=True)
    assert not out.exists()


def test_size_limit_error_suggests_an_ngram_count(tmp_path):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(TOKENS[3:], 6)) for _ in range(50)]
    model = train_ngram([" ".join(rng.choice(words, 8)) for _ in range(500)], 3)
    model.save(tmp_path / "m")
    lang = build_lang(tmp_path / "lang", words, TOKENS)
    command = ["compile", tmp_path / "m", "--lang-dir", lang.directory, "--out"]
    output = run(*command, tmp_path / "HLG.fst", "--json")
    arcs = int(re.search(r'"arcs": (\d+)', output)[1])
    forecast = int(re.search(r"about ([\d,]+) arcs", output)[1].replace(",", ""))
    assert 0.5 < forecast / arcs < 2
    output = run(*command, tmp_path / "x.fst", "--max-arcs", arcs // 3, fails=True)
    assert 50 < int(re.search(r"--max-ngrams (\d+)", output)[1]) < sum(model.counts) / 2
    assert not (tmp_path / "x.fst").exists()


def test_ragged_graphs_load_under_any_torch(tmp_path, monkeypatch):
    """torch 2.6 and later refuse k2's class by default, and k2 may be absent."""
    import torch

    module = types.ModuleType("_k2.ragged")
    state = torch.tensor([0, 2, 3]).int(), "row_ids1", torch.tensor([4, 5, -1]).int()
    members = {"__module__": "_k2.ragged", "__getstate__": lambda self: state}
    module.RaggedTensor = type("RaggedTensor", (), members)
    monkeypatch.setitem(sys.modules, "_k2", sys.modules.get("_k2", module))
    monkeypatch.setitem(sys.modules, "_k2.ragged", module)
    arcs = torch.tensor([[0, 1, 3, 0], [1, 2, -1, 0]]).int()
    fields = {"arcs": arcs, "aux_labels": module.RaggedTensor(), "tokens": arcs[:, 2]}
    torch.save(fields, tmp_path / "HLG.pt")
    graph, attributes = read_graph(tmp_path / "HLG.pt")
    assert graph.arcs.tolist() == arcs.tolist()
    assert [x.tolist() for x in graph.aux_labels] == [[0, 2, 3], [4, 5, -1]]
    assert attributes["tokens"].tolist() == [3, -1]


def test_truncated_and_non_graph_files_are_rejected(tmp_path, lang):
    import torch

    torch.save({"arcs": tmp_path}, tmp_path / "foreign.pt")
    with pytest.raises(LwrnnlmError, match="holds a pathlib"):
        read_graph(tmp_path / "foreign.pt")
    (tmp_path / "cut.pt").write_bytes((lang.directory / "L.pt").read_bytes()[:-200])
    with pytest.raises(LwrnnlmError, match="truncated"):
        read_graph(tmp_path / "cut.pt")


def test_lodr_bigram_scores_every_token(tmp_path):
    pieces = [f"▁p{i}" for i in range(1021)]
    table = ["<blk>", "<sos/eos>", "<unk>", *pieces]
    tokens = write_table(tmp_path / "tokens.txt", [*table, "#0", "#1"])
    model = train_ngram([" ".join(pieces[i : i + 5]) for i in range(1016)], 2)
    model.save(tmp_path / "m.arpa")
    out = tmp_path / "2gram.fst.txt"
    command = ["export", "lodr", tmp_path / "m.arpa", "--tokens", tokens, "--out"]
    assert "--backoff-id 1024" in run(*command, out)
    expected = model.score(["▁p3 ▁p4 ▁p90"])[0]
    assert score_with_text_fst(out, [6, 7, 93], 1024) == pytest.approx(
        expected, abs=1e-4
    )
    assert pieces[-1] not in model.vocab
    assert -60 < score_with_text_fst(out, [1023, 1, 2], 1024) < 0
    write_table(tokens, table)
    assert json.loads(run(*command, out, "--json")) == {"backoff_id": 1024}
    train_toy_model().save(tmp_path / "m.arpa")
    assert "units do not match" in run(*command, out, fails=True)


def test_binary_and_text_fsts_are_equal(tmp_path, lang):
    kaldifst = pytest.importorskip("kaldifst")
    for name in ("G.fst", "G.fst.txt"):
        compile_graph(train_toy_model(), lang.directory, tmp_path / name, "G")
    binary = kaldifst.StdVectorFst.read(str(tmp_path / "G.fst"))
    text = (tmp_path / "G.fst.txt").read_text()
    compiled = kaldifst.compile(text, acceptor=False, keep_state_numbering=True)
    assert binary.start == 0 and binary.is_ilabel_sorted
    numbers = [np.array(x.to_str().split(), float) for x in (binary, compiled)]
    np.testing.assert_allclose(*numbers, atol=1e-4)


def test_graphs_are_written_without_torch_and_load_with_it(tmp_path):
    import torch

    train_toy_model().save(tmp_path / "model")
    write_table(tmp_path / "tokens.txt", TOKENS)
    script = """
import sys
from lwrnnlm_plugin.cli.main import main
main("lang model --tokens tokens.txt --out lang".split(), standalone_mode=False)
for kind in "G", "HLG":
    command = f"compile model --lang-dir lang --graph {kind} --out {kind}.pt"
    main(command.split(), standalone_mode=False)
assert not {"torch", "k2"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    fields = torch.load(tmp_path / "G.pt", weights_only=True)
    graph, attributes = read_graph(tmp_path / "G.pt")
    assert np.array_equal(fields["arcs"], graph.arcs)
    assert np.array_equal(fields["aux_labels"], graph.get_label_column(0))
    assert fields["words_checksum"] == attributes["words_checksum"]
