"""Expanding word lattices, against scoring each path separately. No k2 is needed."""

import tracemalloc

import numpy as np
import pytest
from lattice_helpers import (
    CHARS,
    PIECES,
    TABLES,
    WORDS,
    WholeHistory,
    all_paths,
    brute_force,
    lattice_of,
    new_score,
    ngram,
    random_lattice,
    sausage,
    sentences,
)

from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.core.score_weights import Feature
from lwrnnlm_plugin.fst.acceptor import find_best_path
from lwrnnlm_plugin.hypotheses.nbest import NBestLists
from lwrnnlm_plugin.hypotheses.word_lattice import (
    find_distinct_paths,
    find_top_hypotheses,
)
from lwrnnlm_plugin.lm.loading import load_model
from lwrnnlm_plugin.lm.ngram.training import train_ngram
from lwrnnlm_plugin.rescoring.lattices import LatticeRescorer, Pruning
from lwrnnlm_plugin.rescoring.nbest import rescore_nbest
from lwrnnlm_plugin.rescoring.score_cache import ListScorer
from lwrnnlm_plugin.scoring.weights import Term, Weights
from lwrnnlm_plugin.text.labels import Labels

UNPRUNED = Pruning(beam=np.inf, max_active=10**5, history=99)


def build_weights(scale=0.7, oov_penalty=1.5, **options):
    return Weights(("lm",), (Term((0,), (1.0,), scale, oov_penalty),), **options)


def expand_lattices(lattices, table, models, weights, pruning=None, workers=1):
    scorers = [ListScorer(model) for model in models]
    rescorer = LatticeRescorer(
        scorers, weights, Labels(table), pruning or Pruning(), workers
    )
    return list(rescorer.expand(map(rescorer.compact, lattices)))


def score_texts(result, weights, count=10**4):
    scores = result.rescored(weights).score
    paths = find_distinct_paths(result.lattice, count, scores)
    return dict(zip(paths.texts, paths.sums(scores), strict=True))


def find_best_text(result, weights):
    acceptor = result.rescored(weights)
    words = (result.lattice.words[i] for i in acceptor.label[find_best_path(acceptor)])
    return " ".join(filter(None, words))


def check_every_path(lattices, table, models, weights, pruning=None):
    results = expand_lattices(lattices, table, models, weights, pruning)
    for lattice, result in zip(lattices, results, strict=True):
        enumerated = brute_force(lattice, table) or {"": (0.0, 0.0)}
        actual = score_texts(result, weights)
        assert actual.keys() == enumerated.keys()
        assert not result.capped
        for text, scores in enumerated.items():
            expected = new_score(text, *scores, models, weights)
            assert actual[text] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("order", [1, 2, 4])
def test_ngrams_are_exact_by_default_on_any_units(name, order):
    rng, table = np.random.default_rng(order), TABLES[name]
    lattices = [random_lattice(rng, table, 7) for _ in range(8)]
    weights = build_weights(word_penalty=0.3)
    check_every_path(lattices, table, [ngram(order)], weights)


@pytest.mark.parametrize("name", TABLES)
def test_spelling_and_letter_features_equal_those_of_lists(name):
    rng, table = np.random.default_rng(3), TABLES[name]
    model = train_ngram(sentences(100, words=[*ngram().vocab.words[3:5], "CAB"]), 2)
    weights = Weights(("lm",), (Term((0,), (1.0,), 0.7, 1.5, 0.4),), letter_bonus=0.6)
    lattices = [random_lattice(rng, table, 7) for _ in range(8)]
    rescorer = LatticeRescorer([ListScorer(model)], weights, Labels(table), Pruning())
    oov_lattice_count = 0
    for lattice in filter(lambda x: brute_force(x, table), lattices):
        paths = find_distinct_paths(rescorer.compact(lattice), 10**4)
        hyps = [hyp._asdict() for hyp in paths.hypotheses()]
        lists = NBestLists.from_records([{"id": "u", "hyps": hyps}])
        scores = rescore_nbest(lists, [model], weights).scores
        expected = dict(zip(lists.texts, scores, strict=True))
        oov_lattice_count += ListScorer(model)(lists).spelling is not None
        for result in *rescorer.expand([paths.lattice]), *rescorer.score_paths([paths]):
            assert score_texts(result, weights) == pytest.approx(expected, abs=1e-3)
    assert oov_lattice_count


def test_character_lm_on_word_lattices_is_exact():
    rng = np.random.default_rng(0)
    lattices = [random_lattice(rng, WORDS, 7) for _ in range(8)]
    check_every_path(lattices, WORDS, [ngram(5, "char")], build_weights())


def test_unpruned_mixture_with_a_subtracted_lm_equals_brute_force():
    rng = np.random.default_rng(0)
    lattices = [random_lattice(rng, WORDS, 7) for _ in range(10)]
    models = [WholeHistory(ngram().vocab), ngram(), ngram(3, "char"), ngram(2, seed=1)]
    terms = (
        Term((0, 1), (0.3, 0.7), 0.8, 2.0),
        Term((2,), (1.0,), 0.2),
        Term((3,), (1.0,), -0.4),
    )
    weights = Weights(tuple("abcd"), terms, 0.25, -0.5, subtracted=1)
    check_every_path(lattices, WORDS, models, weights, UNPRUNED)


@pytest.mark.parametrize("table", [CHARS, PIECES])
def test_a_token_lm_reads_the_lattices_own_tokens(table):
    rng = np.random.default_rng(0)
    model = train_ngram(sentences(200, words=table[1:]), 3)
    weights = build_weights(scale=1.0)
    for _ in range(8):
        lattice = random_lattice(rng, table, 7)
        best = max(
            (
                score + model.score([" ".join(table[i] for i in labels)])[0]
                for _, labels, score, _ in all_paths(lattice)
            ),
            default=model.score([""])[0],
        )
        acceptor = expand_lattices([lattice], table, [model], weights)[0].rescored(
            weights
        )
        total = acceptor.score[find_best_path(acceptor)].sum()
        assert total == pytest.approx(best, abs=1e-3)


def test_explicit_ngram_takes_precedence_over_a_cheaper_back_off(tmp_path):
    arpa = tmp_path / "lm.arpa"
    arpa.write_text(
        "\\data\\\nngram 1=5\nngram 2=1\n\n\\1-grams:\n-99\t<s>\t0\n-1\t</s>\n"
        "-2\t<unk>\n-1\tA\t-0.1\n-0.5\tB\t0\n\n\\2-grams:\n-3\tA B\n\n\\end\\\n"
    )
    lattice = lattice_of([(0, 1, [1, 2], 0.0, 0.0), (1, 2, [], 0.0, 0.0)])
    (result,) = expand_lattices(
        [lattice], WORDS, [load_model(arpa)], build_weights(1.0)
    )
    assert result.features[Feature("lm", 0)] / np.log(10) == pytest.approx([-1, -3, -1])


@pytest.mark.parametrize("name", TABLES)
def test_weight_zero_gives_the_first_pass_even_in_ties(name):
    rng, table = np.random.default_rng(2), TABLES[name]
    lattices = [random_lattice(rng, table, 12, tied=True) for _ in range(30)]
    model, weights = WholeHistory(ngram().vocab), build_weights(0.0, 0.0)
    results = expand_lattices(lattices, table, [model], weights, Pruning(0.0, 1))
    first = [find_top_hypotheses(x, Labels(table), 1)[0].text for x in lattices]
    assert [find_best_text(result, weights) for result in results] == first


def test_oov_word_is_not_pruned():
    lattice = lattice_of([(0, 1, [5], -1.0, -1.0), (1, 2, [], 0.0, 0.0)])
    weights = build_weights(oov_penalty=100.0, first_pass_lm_scale=0.0)
    assert (
        find_best_text(
            expand_lattices([lattice], WORDS, [ngram()], weights)[0], weights
        )
        == "ABBA"
    )


def test_word_penalty_selects_the_hypothesis_length():
    arcs = [(0, 1, [1], -1.0, 0.0), (0, 1, [1, 2, 1], -1.1, 0.0), (1, 2, [], 0.0, 0.0)]
    for penalty, expected in ((0.0, "A"), (-0.1, "A B A")):
        weights = Weights(word_penalty=penalty)
        (result,) = expand_lattices([lattice_of(arcs)], WORDS, [], weights)
        assert find_best_text(result, weights) == expected


def test_dense_lattice_in_a_batch_is_capped_and_reported():
    rng = np.random.default_rng(0)
    lattices = [sausage(2, rng), sausage(400, rng), lattice_of([]), sausage(2, rng)]
    model, weights = WholeHistory(ngram().vocab), build_weights()
    pruning = Pruning(beam=20.0, max_active=30, history=8)
    expand_lattices(lattices[:1], WORDS, [model], weights, pruning)
    tracemalloc.start()
    results = expand_lattices(lattices, WORDS, [model], weights, pruning)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6
    assert max(model.batches) <= 3 * 31
    assert [x.capped for x in results] == [False, True, False, False]
    assert [len(find_best_text(x, weights).split()) for x in results] == [2, 400, 0, 2]


def test_max_active_prunes_dominated_oov_arcs_first():
    table = [*WORDS, *(f"X{i}" for i in range(20))]
    arcs = [(0, 1, [6 + i], -0.01 * i, 0.0) for i in range(20)]
    lattice = lattice_of([*arcs, (0, 1, [1], -1.0, 0.0), (1, 2, [], 0.0, 0.0)])
    weights = build_weights()
    (result,) = expand_lattices(
        [lattice], table, [ngram()], weights, Pruning(max_active=3)
    )
    assert find_best_text(result, weights) == "A"


def test_results_depend_on_neither_batching_nor_workers():
    rng = np.random.default_rng(0)
    lattices = [sausage(rng.integers(1, 7), rng) for _ in range(140)]
    model, weights, pruning = (
        WholeHistory(ngram().vocab),
        build_weights(),
        Pruning(1.5, 6, 1),
    )
    batched = expand_lattices(lattices, WORDS, [model], weights, pruning, workers=2)
    assert max(model.batches) > 200
    for lattice, result in list(zip(lattices, batched, strict=True))[::10]:
        (single,) = expand_lattices([lattice], WORDS, [model], weights, pruning)
        assert score_texts(single, weights) == score_texts(result, weights)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (["<eps>", "a", "b", "ab"], ("A", "B", "AB")),
        (["<blk>", "今", "日", "は"], ("今日", "は", "明日")),
        (WORDS, ("▁A", "▁B", "A")),
        (PIECES, ("x", "y", "xy")),
    ],
)
def test_units_that_cannot_be_matched_are_refused(table, words):
    model = train_ngram(sentences(50, words=words), 2)
    with pytest.raises(LwrnnlmError, match="Unit mismatch"):
        expand_lattices([], table, [model], build_weights())
