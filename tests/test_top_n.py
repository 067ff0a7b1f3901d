"""Top-N word sequences, against enumeration."""

import gzip
import json

import numpy as np
import pytest
from click.testing import CliRunner
from lattice_helpers import (
    CHARS,
    TABLES,
    WORDS,
    brute_force,
    lattice_of,
    random_lattice,
    sausage,
    store,
    text_of,
)

from lwrnnlm_plugin.cli.main import main
from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.fst.shortest_path import compute_score_gaps, find_best_arcs
from lwrnnlm_plugin.hypotheses.hypothesis import Hypothesis
from lwrnnlm_plugin.hypotheses.nbest import NBestLists, read_nbest
from lwrnnlm_plugin.hypotheses.top_n import extract_nbest
from lwrnnlm_plugin.hypotheses.word_lattice import (
    build_word_lattice,
    find_top_hypotheses,
)
from lwrnnlm_plugin.text.labels import Labels


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", TABLES)
def test_top_n_is_exactly_the_best_distinct_strings(name, tied):
    rng, table = np.random.default_rng(0), TABLES[name]
    for _ in range(25):
        lattice = random_lattice(rng, table, tied=tied)
        enumerated = brute_force(lattice, table) or {"": (0.0, 0.0)}
        for num_paths in (1, 3, 10, 2000):
            hypotheses = find_top_hypotheses(lattice, Labels(table), num_paths)
            expected = [score for score, _ in enumerated.values()][:num_paths]
            assert [hypothesis.score for hypothesis in hypotheses] == pytest.approx(
                expected, abs=1e-4
            )
            assert len({hypothesis.text for hypothesis in hypotheses}) == len(
                hypotheses
            )
            for text, score, lm_score in hypotheses:
                assert score == pytest.approx(enumerated[text][0], abs=1e-4)
                assert tied or lm_score == pytest.approx(enumerated[text][1], abs=1e-4)


def test_exponentially_many_paths_give_exact_lists_and_a_small_lattice():
    lattice = sausage(200, np.random.default_rng(0))
    hypotheses = find_top_hypotheses(lattice, Labels(WORDS), 3000)
    scores = lattice.graph.scores[:-1].reshape(200, -1).astype(float)
    best = np.zeros(1)
    for slot in scores:
        best = -np.sort(-(best[:, None] + slot).ravel())[:3000]
    assert [hypothesis.score for hypothesis in hypotheses] == pytest.approx(
        best, abs=1e-6
    )
    assert len({hypothesis.text for hypothesis in hypotheses}) == 3000
    pruned = build_word_lattice(lattice, Labels(WORDS), 10)
    assert len(pruned.acceptor.label) == 201 + 9
    assert best[-1] < pruned.floor <= best[10]


@pytest.mark.parametrize("name", TABLES)
def test_ties_are_broken_as_in_the_first_pass(name):
    rng, table = np.random.default_rng(1), TABLES[name]
    for _ in range(40):
        lattice = random_lattice(rng, table, 12, tied=True)
        graph = lattice.graph
        path = find_best_arcs(graph.arcs, graph.scores.copy())
        expected = text_of(graph.aux_labels.take(path).values, table)
        assert find_top_hypotheses(lattice, Labels(table), 5)[0].text == expected


def test_the_wrong_table_is_refused_as_a_unit_mismatch():
    lattice = sausage(2, np.random.default_rng(0))
    with pytest.raises(LwrnnlmError, match=r"units differ.*words\.txt"):
        find_top_hypotheses(lattice, Labels(CHARS), 5)


@pytest.mark.parametrize("workers", ["1", "2"])
def test_nbest_command_loses_no_utterance(tmp_path, workers):
    valid = sausage(3, np.random.default_rng(0))
    disconnected = lattice_of([(0, 1, [1], -1.0, 0.0), (2, 3, [], 0.0, 0.0)])
    lattices = {"b-1": lattice_of([]), "a-2": valid, "c-3": disconnected}
    store(tmp_path, lattices, WORDS, dict.fromkeys(lattices, "A B"))
    out = tmp_path / "lists.jsonl.gz"
    arguments = ["--lattices", tmp_path, "--num-paths", "7", "--workers", workers]
    result = CliRunner().invoke(main, ["nbest", *arguments, "--out", out])
    assert result.exit_code == 0, result.output
    assert "2 empty" in result.output
    lists = [
        json.loads(line) for line in gzip.decompress(out.read_bytes()).splitlines()
    ]
    assert [(x["id"], x["ref"]) for x in lists] == [(key, "A B") for key in lattices]
    empty = [{"text": "", "score": 0.0, "first_pass_lm": 0.0}]
    assert lists[0]["hyps"] == lists[2]["hyps"] == empty
    assert [x["text"] for x in lists[1]["hyps"]] == list(brute_force(valid, WORDS))[:7]
    from_file, in_memory = read_nbest(out), extract_nbest(tmp_path, 7)
    for name in ("ids", "offsets", "texts", "score", "first_pass_lm", "refs"):
        np.testing.assert_equal(getattr(in_memory, name), getattr(from_file, name))


@pytest.mark.parametrize("seed", range(5))
def test_best_path_and_score_gaps_equal_enumeration(seed):
    rng = np.random.default_rng(seed)
    arcs = np.array(
        [(i, j) for i in range(5) for j in range(i + 1, 6) for _ in range(2)]
    )
    scores = rng.normal(size=len(arcs))

    def enumerate_paths(state):
        if state == 5:
            yield []
        for arc in np.flatnonzero(arcs[:, 0] == state):
            yield from ([arc, *suffix] for suffix in enumerate_paths(arcs[arc, 1]))

    paths = sorted(enumerate_paths(0), key=lambda path: -scores[path].sum())
    assert find_best_arcs(arcs, scores).tolist() == paths[0]
    totals = [
        next(scores[path].sum() for path in paths if arc in path)
        for arc in range(len(arcs))
    ]
    expected = scores[paths[0]].sum() - np.array(totals)
    np.testing.assert_allclose(compute_score_gaps(arcs, scores), expected, atol=1e-12)


def test_lists_are_built_from_hypotheses():
    hypotheses = {"a": [Hypothesis("A", -1, -0.5), Hypothesis("B", -2)], "b": []}
    refs, extra = {"a": "B", "other": "C"}, {"a": {"lm": [3, 4]}}
    lists = NBestLists.from_hypotheses(hypotheses, refs, extra=extra)
    assert (lists.ids, lists.texts, lists.refs) == (
        ["a", "b"],
        ["A", "B", ""],
        {"a": "B"},
    )
    columns = [lists.score, lists.first_pass_lm, lists.extra["lm"]]
    np.testing.assert_array_equal(columns, [[-1, -2, 0], [-0.5, 0, 0], [3, 4, 0]])
    for invalid, message in (([3], "2 of each score"), ([3, np.nan], "'B' is nan")):
        with pytest.raises(LwrnnlmError, match=message):
            NBestLists.from_hypotheses(hypotheses, extra={"a": {"lm": invalid}})
