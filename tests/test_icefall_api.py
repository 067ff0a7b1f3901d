"""The inputs and results of icefall's rescoring calls, on lattices from real k2."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from lattice_helpers import (
    CHARS,
    TABLES,
    WORDS,
    WholeHistory,
    all_paths,
    brute_force,
    latent,
    lattice_of,
    new_score,
    ngram,
    random_lattice,
    sausage,
    text_of,
    texts_of,
)

from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.hypotheses.k2_lattices import unpack_fsa_vec
from lwrnnlm_plugin.hypotheses.lattice_store import to_fsa_vec
from lwrnnlm_plugin.integrations.icefall import Rescorer, top_n
from lwrnnlm_plugin.lm.protocol import Scorer
from lwrnnlm_plugin.rescoring.lattices import Pruning

k2 = pytest.importorskip("k2")
torch = pytest.importorskip("torch")

SCALES = [0.3, 2.0]


def rescore_both_ways(rescorer, lattice, scales=SCALES):
    yield rescorer.rescore_with_whole_lattice(lattice, scales)
    yield rescorer.rescore_with_n_best_list(lattice, 1000, scales)


def find_best_texts(lattices, table, models, weights, scale):
    def best(enumerated):
        return max(
            enumerated,
            key=lambda x: new_score(x, *enumerated[x], models, weights, scale),
        )

    return [best(brute_force(x, table) or {"": (0.0, 0.0)}) for x in lattices]


def build_ctc_lattice(graph, classes, seed=0, frames=(7, 5)):
    torch.manual_seed(seed)
    log_probs = (2 * torch.randn(len(frames), max(frames), classes)).log_softmax(-1)
    segments = torch.tensor(
        [[i, 0, n] for i, n in enumerate(frames)], dtype=torch.int32
    )
    dense = k2.DenseFsaVec(log_probs, segments)
    return k2.intersect_dense_pruned(k2.arc_sort(graph), dense, 20, 3.5, 30, 10000)


def build_word_graph(scale):
    """An HLG over CHARS for the words A, B and AB, each of which ends in |."""
    lexicon = k2.Fsa.from_str(
        "0 1 2 1 -1\n0 1 3 2 -2\n0 2 2 3 -3\n0 3 -1 -1 -0.5\n1 0 1 0 0\n2 1 3 0 0\n3",
        acceptor=False,
    )
    graph = k2.compose(k2.ctc_topo(3), k2.arc_sort(lexicon), inner_labels="tokens")
    graph = k2.arc_sort(k2.connect(graph))
    graph.scores *= scale
    graph.lm_scores = graph.scores.clone()
    return graph


@pytest.mark.parametrize("name", TABLES)
def test_both_methods_return_the_enumerated_best_path_for_each_scale(name):
    rng, table = np.random.default_rng(0), TABLES[name]
    lattices = [random_lattice(rng, table, 6) for _ in range(6)]
    models = [WholeHistory(ngram().vocab), ngram(2)]
    rescorer = Rescorer(
        models[0],
        table,
        subtract=models[1],
        first_pass_lm_scale=1.0,
        word_penalty=0.2,
        oov_penalty=0.5,
        pruning=Pruning(np.inf, 10**4, 99),
    )
    expected = [
        find_best_texts(lattices, table, models, rescorer.weights, x) for x in SCALES
    ]
    for result in rescore_both_ways(rescorer, to_fsa_vec(lattices)):
        assert list(result) == ["lm_scale_0.3", "lm_scale_2.0"]
        assert [texts_of(paths, table) for paths in result.values()] == expected


@pytest.mark.parametrize("name", TABLES)
def test_weight_zero_and_top_n_follow_k2_even_in_ties(name):
    rng, table = np.random.default_rng(1), TABLES[name]
    lattice = to_fsa_vec([random_lattice(rng, table, 10, tied=True) for _ in range(30)])
    first = texts_of(k2.shortest_path(lattice, use_double_scores=True), table)
    assert [hyps[0].text for hyps in top_n(lattice, table, 4)] == first
    rescorer = Rescorer(ngram(), table, first_pass_lm_scale=1.0)
    for result in rescore_both_ways(rescorer, lattice, [0.0]):
        assert texts_of(result["lm_scale_0.0"], table) == first


@pytest.mark.parametrize("table", [WORDS, CHARS])
def test_the_rescored_lattice_keeps_every_alignment_and_attribute(table):
    graph = build_word_graph(0.6) if table is WORDS else k2.ctc_topo(3)
    lattice = build_ctc_lattice(graph, 4, frames=(6, 4))
    lattice.number = torch.arange(lattice.num_arcs, dtype=torch.int32)
    lattice.note = "kept"
    before = {k: v.clone() for k, v in lattice.named_tensor_attr()}
    rescorer = Rescorer(ngram(), table, word_penalty=0.4)
    result = rescorer.rescore_with_whole_lattice(lattice)
    assert result.note == "kept"
    assert dict(lattice.named_tensor_attr()).keys() == before.keys()
    for name, value in before.items():
        assert torch.equal(getattr(lattice, name), value)
        if "scores" not in name:
            assert torch.equal(getattr(result, name), value[result.number.long()])
    numbers, start = result.number.tolist(), 0
    for old, new in zip(unpack_fsa_vec(lattice), unpack_fsa_vec(result), strict=True):
        arc_ids, numbers = numbers[: len(new.lm_scores)], numbers[len(new.lm_scores) :]
        actual = {
            tuple(arc_ids[arc] - start for arc in path): (score, lm)
            for path, _, score, lm in all_paths(new)
        }
        assert len(actual) == len(list(all_paths(old))) > 1
        for path, labels, score, lm in all_paths(old):
            text = text_of(labels, table)
            total = new_score(text, score, lm, [ngram()], rescorer.weights)
            expected = total, total - (score - lm)
            assert actual[tuple(path)] == pytest.approx(expected, abs=1e-3)
        start += len(old.lm_scores)


def test_the_first_pass_lm_is_replaced_whatever_its_scale():
    rescorer, totals = Rescorer(ngram(), WORDS), []
    for scale in (0.01, 0.6, 1.5):
        torch.manual_seed(0)
        dense = k2.DenseFsaVec(
            torch.randn(1, 8, 4).log_softmax(-1), torch.tensor([[0, 0, 8]]).int()
        )
        lattice = k2.intersect_dense(
            k2.create_fsa_vec([build_word_graph(scale)]), dense, 99
        )
        for result in rescore_both_ways(rescorer, lattice, [0.5]):
            path = result["lm_scale_0.5"]
            assert path.num_arcs == 8 + 1
            totals.append(path.scores.sum().item())
    assert totals == pytest.approx([totals[0]] * 6, abs=1e-4)


def test_a_word_lattice_without_lm_scores_is_refused_unless_they_are_kept():
    lattice = build_ctc_lattice(build_word_graph(1.0), 4)
    del lattice.lm_scores
    with pytest.raises(LwrnnlmError, match="count twice"):
        Rescorer(ngram(), WORDS).rescore_with_whole_lattice(lattice, [1.0])
    kept = Rescorer(ngram(), WORDS, first_pass_lm_scale=1.0)
    assert kept.rescore_with_whole_lattice(lattice).shape[0] == 2


def test_transducer_lattices_from_a_trivial_graph():
    torch.manual_seed(0)
    config = k2.RnntDecodingConfig(4, 2, 2.5, 8, 8)
    stream = [k2.RnntDecodingStream(k2.trivial_graph(3)) for _ in range(2)]
    streams = k2.RnntDecodingStreams(stream, config)
    for _ in range(4):
        streams.advance(
            (2 * torch.randn(len(streams.get_contexts()[1]), 4)).log_softmax(1)
        )
    streams.terminate_and_flush_to_streams()
    lattice = streams.format_output([4, 4])
    rescorer = Rescorer(ngram(), CHARS)
    expected = find_best_texts(
        unpack_fsa_vec(lattice), CHARS, [ngram()], rescorer.weights, 2.0
    )
    for result in rescore_both_ways(rescorer, lattice):
        assert texts_of(result["lm_scale_2.0"], CHARS) == expected


@pytest.mark.parametrize("kinds", ["geug", "ee", "u"])
def test_empty_and_unconnected_lattices_keep_their_batch_indices(
    kinds, caplog, tmp_path
):
    lattices = {
        "g": lattice_of([(0, 1, [5], -1.0, -1.0), (1, 2, [], 0.0, 0.0)]),
        "e": lattice_of([]),
        "u": lattice_of([(0, 1, [1], -1.0, 0.0), (2, 3, [], 0.0, 0.0)]),
    }
    lattice, rescorer = (
        to_fsa_vec([lattices[x] for x in kinds]),
        Rescorer(ngram(), WORDS),
    )
    expected = ["ABBA" if kind == "g" else "" for kind in kinds]
    assert [hyps[0].text for hyps in top_n(lattice, WORDS, 3)] == expected
    for result in rescore_both_ways(rescorer, lattice):
        assert texts_of(result["lm_scale_0.3"], WORDS) == expected
    assert f"{expected.count('')} of {len(kinds)} lattices have no path" in caplog.text
    rescored = rescorer.rescore_with_whole_lattice(lattice)
    assert texts_of(rescored, WORDS) == expected
    if "g" in kinds:
        torch.save(rescored.as_dict(), tmp_path / "lattice.pt")
        loaded = torch.load(tmp_path / "lattice.pt", weights_only=False)
        assert texts_of(k2.Fsa.from_dict(loaded), WORDS) == expected


def test_max_arcs_prunes_a_rescored_lattice_and_keeps_its_best_path(caplog):
    lattice = to_fsa_vec([sausage(30, np.random.default_rng(0))])
    rescorer = Rescorer(ngram(), WORDS, pruning=Pruning(max_arcs=300))
    best = rescorer.rescore_with_whole_lattice(lattice, [1.0])["lm_scale_1.0"]
    assert not caplog.text
    rescored = rescorer.rescore_with_whole_lattice(lattice)
    assert 31 < rescored.num_arcs <= 300
    assert "1 of 1 lattices were pruned" in caplog.text
    assert texts_of(k2.shortest_path(rescored, True), WORDS) == texts_of(best, WORDS)


class SentencesOnly(Scorer):
    def __init__(self, model):
        self.vocab, self.token_scores = model.vocab, model.token_scores

    token_scores = to_record = None


def test_a_whole_sentence_scorer_rescores_the_top_paths():
    rng = np.random.default_rng(3)
    lattices = [sausage(2, rng) for _ in range(5)]
    rescorer = Rescorer(SentencesOnly(ngram()), WORDS)
    expected = find_best_texts(lattices, WORDS, [ngram()], rescorer.weights, 1.0)
    rescored = rescorer.rescore_with_whole_lattice(to_fsa_vec(lattices))
    assert texts_of(k2.shortest_path(rescored, True), WORDS) == expected


@pytest.mark.parametrize("scoring", ["marginal", "viterbi"])
def test_latent_words_under_both_scorings(scoring):
    rng = np.random.default_rng(4)
    lattices = [sausage(2, rng) for _ in range(4)]
    rescorer = Rescorer(latent(), WORDS, scoring=scoring)
    models = [latent().with_scoring(scoring)]
    expected = find_best_texts(lattices, WORDS, models, rescorer.weights, 0.3)
    for result in rescore_both_ways(rescorer, to_fsa_vec(lattices), [0.3]):
        assert texts_of(result["lm_scale_0.3"], WORDS) == expected


def test_unsorted_single_and_invalid_lattices():
    fsa = k2.Fsa.from_str("0 2 1 -1\n0 2 3 -2\n1 3 -1 0\n2 1 2 0\n3")
    assert [hyp.text for hyp in top_n(fsa, WORDS, 5)[0]] == ["A B", "AB B"]
    with pytest.raises(LwrnnlmError, match="cycle"):
        top_n(build_word_graph(1.0), WORDS, 5)
    with pytest.raises(LwrnnlmError, match="no lattice"):
        top_n({}, WORDS, 5)
    fsa.scores = fsa.scores * float("nan")
    with pytest.raises(LwrnnlmError, match="NaN"):
        top_n(fsa, WORDS, 5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_lattices_on_a_gpu_with_the_lm_on_the_cpu():
    lattice, rescorer = (
        build_ctc_lattice(build_word_graph(1.0), 4),
        Rescorer(ngram(), WORDS),
    )
    results = (
        rescore_both_ways(rescorer, lattice),
        rescore_both_ways(rescorer, lattice.to("cuda")),
    )
    for on_cpu, on_gpu in zip(*results, strict=True):
        path = on_gpu["lm_scale_0.3"]
        assert path.device.type == "cuda"
        assert texts_of(path.to("cpu"), WORDS) == texts_of(
            on_cpu["lm_scale_0.3"], WORDS
        )


def test_the_lattice_snippets_of_the_docs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs" / "icefall.md").read_text()
    section = page[page.index("## Lattices") : page.index("## Transducer beam search")]
    monkeypatch.chdir(tmp_path)
    ngram().save("exp/lrn")
    graph = build_word_graph(1.0)
    table = k2.SymbolTable.from_str("\n".join(f"{x} {i}" for i, x in enumerate(WORDS)))
    names = {"lattice": build_ctc_lattice(graph, 4), "HLG": graph}
    names["lexicon"] = SimpleNamespace(word_table=table)
    for snippet in re.findall(r"```python\n(.*?)```", section, re.DOTALL):
        exec(snippet, names)
    assert len(texts_of(names["best_path_dict"]["lm_scale_0.5"], WORDS)) == 2
    assert names["rescored"].shape[0] == len(names["lists"]) == 2
