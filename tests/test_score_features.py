"""A score term that is defined only in this file works everywhere once registered."""

import math
from itertools import pairwise, product

import numpy as np
import pytest
from lattice_helpers import (
    CHARS,
    TABLES,
    WORDS,
    brute_force,
    lattice_of,
    new_score,
    ngram,
    random_lattice,
    store,
    text_of,
)

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin import FusionWeights, LwrnnlmError, NBestLists, Weights
from lwrnnlm_plugin.core.score_weights import Feature, ScoreWeights
from lwrnnlm_plugin.hypotheses.word_lattice import find_distinct_paths
from lwrnnlm_plugin.rescoring.lattices import LatticeRescorer
from lwrnnlm_plugin.scoring.incremental import (
    REGISTERED_FEATURES,
    FeatureSpec,
    IncrementalScorer,
    register_scorer,
)
from lwrnnlm_plugin.scoring.prefix_scores import PrefixCache
from lwrnnlm_plugin.scoring.weights import Term
from lwrnnlm_plugin.text.labels import Labels
from lwrnnlm_plugin.text.speller import Prefix

EXTRA_WEIGHTS = {"repeats": -1.25, "final_b": 0.75}
WEIGHTS = Weights(("lm",), (Term((0,), scale=0.5),), extra=EXTRA_WEIGHTS)


class RepetitionScorer(IncrementalScorer):
    """Counts the words that repeat their predecessor, and a final word B."""

    features = {  # noqa: RUF012
        "repeats": FeatureSpec(prior_scale=1.0, is_count=True),
        "final_b": FeatureSpec(is_count=True),
    }
    context_length = 1

    def __init__(self):
        self.ids = {"B": 1}

    def encode_word(self, word):
        return [self.ids.setdefault(word, len(self.ids) + 1)]

    def start(self):
        return (np.zeros(1, np.int64),)

    def step(self, state, rows, labels):
        previous = state[0][rows]
        values = [labels == previous, (labels == -1) & (previous == 1)]
        return np.column_stack(values).astype(float), (labels,)


@pytest.fixture(autouse=True)
def registration():
    register_scorer(RepetitionScorer)
    yield
    for name in RepetitionScorer.features:
        del REGISTERED_FEATURES[name]


def compute_extra_score(text):
    """Applies EXTRA_WEIGHTS to a whole sentence, without the scorer."""
    words = text.split()
    repeat_count = sum(left == right for left, right in pairwise(words))
    return -1.25 * repeat_count + 0.75 * (words[-1:] == ["B"])


def generate_confusions(count, seed):
    """Yields references, and an error in each that repeats a word, with scores."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        reference = rng.permutation(WORDS[1:])[:4].tolist()
        index = rng.integers(1, 4)
        error = [*reference[:index], reference[index - 1], *reference[index + 1 :]]
        yield reference, error, rng.normal(0.5), rng.normal()


def build_lists(count, seed):
    records = []
    for key, (reference, error, *scores) in enumerate(generate_confusions(count, seed)):
        texts = " ".join(reference), " ".join(error)
        ranked = sorted(zip(scores, texts, strict=True), reverse=True)
        hyps = [{"text": text, "score": score} for score, text in ranked]
        records.append({"id": key, "ref": texts[0], "hyps": hyps})
    return NBestLists.from_records(records)


def test_total_is_a_dot_product_over_the_given_features():
    first, second, third = (Feature("lm", i) for i in range(3))
    weights = ScoreWeights({first: 2.0, second: np.array([1.0, -1.0]), third: 9.0})
    features = {first: np.ones(2), second: 3.0, Feature("words"): math.nan}
    assert weights.compute_total(features).tolist() == [5, -1]


def test_nbest_rescoring_adds_the_features():
    texts = ["A A A B", "B A", "", "AB AB BA BA", "B"]
    hyps = [{"text": text, "score": -float(i)} for i, text in enumerate(texts)]
    lists = NBestLists.from_records([{"id": "u", "hyps": hyps}])
    expected = lists.score + 0.5 * ngram().score(texts)
    expected += list(map(compute_extra_score, texts))
    scores = lwrnnlm.rescore_nbest(lists, [ngram()], WEIGHTS).scores
    assert scores == pytest.approx(expected)


def test_stored_score_takes_precedence_over_a_registered_feature():
    hyps = [{"text": x, "score": 0.0, "repeats": 4.0} for x in ("A A", "A")]
    lists = NBestLists.from_records([{"id": "u", "hyps": hyps}])
    weights = Weights(extra=EXTRA_WEIGHTS)
    assert lwrnnlm.rescore_nbest(lists, [], weights).scores.tolist() == [-5, -5]


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_lattice_rescoring_equals_enumeration(table):
    rng, scorers = np.random.default_rng(0), [lwrnnlm.ListScorer(ngram(1))]
    rescorer = LatticeRescorer(scorers, WEIGHTS, Labels(table), lwrnnlm.Pruning())
    lattices = [random_lattice(rng, table, 7) for _ in range(8)]
    compact = list(map(rescorer.compact, lattices))
    by_path = rescorer.score_paths([find_distinct_paths(x, 10**4) for x in compact])
    extra_scores = set()
    for lattice, *results in zip(
        lattices, rescorer.expand(compact), by_path, strict=True
    ):
        expected = {
            text: new_score(text, *scores, [ngram(1)], WEIGHTS)
            + compute_extra_score(text)
            for text, scores in (brute_force(lattice, table) or {"": (0, 0)}).items()
        }
        extra_scores.update(map(compute_extra_score, expected))
        for result in results:
            scores = result.rescored(WEIGHTS).score
            paths = find_distinct_paths(result.lattice, 10**4, scores)
            actual = dict(zip(paths.texts, paths.sums(scores), strict=True))
            assert actual == pytest.approx(expected, abs=1e-3)
    assert len(extra_scores) > 2


def test_icefall_rescorer_applies_the_features_at_any_lm_scale():
    pytest.importorskip("k2")
    from lwrnnlm_plugin.hypotheses.lattice_store import to_fsa_vec

    arcs = [(0, 1, [1, 1], 0.0, 0.0), (0, 1, [1, 2], -1.0, 0.0), (1, 2, [], 0.0, 0.0)]
    lattice = to_fsa_vec([lattice_of(arcs)])
    rescorer = lwrnnlm.Rescorer(ngram(), WORDS, weights=WEIGHTS)
    for results in (
        rescorer.rescore_with_whole_lattice(lattice, [0.0]),
        rescorer.rescore_with_n_best_list(lattice, 5, [0.0]),
    ):
        assert results["lm_scale_0.0"].scores.sum().item() == pytest.approx(-0.25)


def test_fusion_equals_enumeration():
    torch = pytest.importorskip("torch")
    frames = np.log(np.random.default_rng(0).dirichlet([0.5] * len(CHARS), 5))
    factors = 0, 1, -8
    weights = [
        FusionWeights(extra={name: factor * x for name, x in EXTRA_WEIGHTS.items()})
        for factor in factors
    ]
    results = lwrnnlm.beam_search(
        lwrnnlm.CtcDecoder([frames]),
        lwrnnlm.Speller.of_tokens(CHARS),
        [],
        weights,
        lwrnnlm.FusionBeam(5000, math.inf),
    )
    candidates = []
    for labels in (x for n in range(6) for x in product([1, 2, 3], repeat=n)):
        inputs = torch.from_numpy(frames)[:, None], torch.tensor([labels]).long()
        loss = torch.nn.functional.ctc_loss(
            *inputs, [5], [len(labels)], reduction="sum"
        )
        candidates.append((-loss.item(), text_of(labels, CHARS)))
    for factor, (best,) in zip(factors, results, strict=True):
        score, text = max(
            (x + factor * compute_extra_score(y), y) for x, y in candidates
        )
        assert (best.text, best.score) == (text, pytest.approx(score, abs=1e-4))
    assert results[0][0].text != results[2][0].text


def test_look_ahead_scores_only_unfinished_words():
    class LookAhead(RepetitionScorer):
        def look_ahead(self, state, rows, partial_words):
            return np.array([[0.5, len(word)] for word in partial_words])

    prefixes = [Prefix(("A", "A"), "BA"), Prefix(("A", "A", "B"), ended=True)]
    values = PrefixCache(LookAhead()).score_prefixes(prefixes)
    assert values.tolist() == [[1.5, 2], [1, 1]]


def test_tuned_weight_is_saved_loaded_and_applied(tmp_path):
    dev, test = build_lists(150, seed=0), build_lists(100, seed=1)
    weights = lwrnnlm.tune_nbest(dev, []).weights
    assert weights.extra["repeats"] < 0
    weights.save(tmp_path / "weights.json")
    loaded = Weights.load(tmp_path / "weights.json")
    assert loaded == weights
    summary = lwrnnlm.rescore_nbest(test, [], loaded).summary()
    assert summary["wer"] < summary["first_pass_wer"] / 4
    tuning = lwrnnlm.tune_nbest(dev, [], ignore_scores=["repeats"])
    assert "repeats" not in tuning.weights.extra


def test_tuning_on_stored_lattices_fits_the_features(tmp_path):
    lattices, references = {}, {}
    for i, (reference, error, *scores) in enumerate(generate_confusions(60, seed=0)):
        arcs = [
            (0, 1, list(map(WORDS.index, words)), score, 0.0)
            for words, score in zip((reference, error), scores, strict=True)
        ]
        lattices[f"u{i}"] = lattice_of([*arcs, (1, 2, [], 0.0, 0.0)])
        references[f"u{i}"] = " ".join(reference)
    directory = store(tmp_path / "dev", lattices, WORDS, references)
    tuning = lwrnnlm.tune_lattices(directory, [], workers=1)
    hyps = lwrnnlm.rescore_lattices(directory, [], tuning.weights, workers=1)
    assert tuning.weights.extra["repeats"] < 0
    assert lwrnnlm.count_errors(references, hyps).rate < tuning.first_pass_wer / 4


def test_duplicate_and_unregistered_names_are_refused():
    with pytest.raises(LwrnnlmError, match="'repeats' is in use"):
        register_scorer(RepetitionScorer)
    with pytest.raises(LwrnnlmError, match=r"'typo'.*no registered scorer"):
        LatticeRescorer(
            [], Weights(extra={"typo": 1}), Labels(WORDS), lwrnnlm.Pruning()
        )
