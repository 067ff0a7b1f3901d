"""Tuning the first pass's weights on the lattices of a dev set.

On clean speech, very different scales make about equally many errors, and the minimum
is noise. The weights therefore minimize the smooth loss that tunes rescoring, over each
lattice's top hypotheses, with the same prior and cross-validation.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import astuple, replace

import numpy as np

from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.core.score_weights import FIRST_PASS_LM
from lwrnnlm_plugin.graphs.weights import (
    GRAPH_UNKNOWNS,
    GRAPH_WORDS,
    GraphWeights,
    classify_labels,
)
from lwrnnlm_plugin.hypotheses.hypothesis import Hypothesis
from lwrnnlm_plugin.hypotheses.lattice_store import Lattice
from lwrnnlm_plugin.hypotheses.nbest import NBestLists
from lwrnnlm_plugin.hypotheses.word_lattice import find_top_hypotheses
from lwrnnlm_plugin.text.labels import Labels
from lwrnnlm_plugin.tuning.objective import Objective, compute_error_cost

DEFAULT_WEIGHTS = GraphWeights(lm_scale=0.4)
# The range of the LM scale and of the two penalties.
_LOWER_BOUNDS, _UPPER_BOUNDS = (0.03, -8.0, -8.0), (3.0, 8.0, 8.0)
_PATH_COUNT = 50


def _list_unweighted_hypotheses(
    lattice: Lattice, labels: Labels, weights: GraphWeights
) -> tuple[list[Hypothesis], dict[str, list[int]]]:
    """Returns a lattice's top hypotheses without ``weights``, and their counts."""
    rows, score_weights = [], weights.to_score_weights()
    for text, score, lm_score in find_top_hypotheses(lattice, labels, _PATH_COUNT):
        words = text.split()
        unknown_count = sum(word not in labels.ordinary for word in words)
        counts = {GRAPH_WORDS: len(words), GRAPH_UNKNOWNS: unknown_count}
        unscaled = (lm_score - score_weights.compute_total(counts)) / weights.lm_scale
        rows.append((Hypothesis(text, score - lm_score + unscaled, unscaled), counts))
    rows.sort(key=lambda row: -row[0].score)
    extra = {name.kind: [row[1][name] for row in rows] for name in rows[0][1]}
    return [row[0] for row in rows], extra


def tune_graph_weights(
    lattices: Mapping[str, Lattice],
    references: Mapping[str, str],
    words: list[str],
    initial: GraphWeights,
    unit: str = "word",
) -> GraphWeights:
    """Returns the weights that suit a dev set.

    Args:
        lattices: The dev set's lattices, by id.
        references: Its transcripts.
        words: The symbol of each label.
        initial: The weights to keep if the set supports no better ones. If
            :data:`DEFAULT_WEIGHTS` make fewer errors, they are kept instead.
        unit: The errors to count: ``"word"`` or ``"char"``.
    """
    initial = replace(initial, lm_scale=max(initial.lm_scale, _LOWER_BOUNDS[0]))
    kinds, labels = classify_labels(words), Labels(words)
    hypotheses, extra = {}, {}
    for key in references:
        if len(lattices[key].graph_scores):
            lattice = lattices[key].apply_weights(initial, kinds)
            hypotheses[key], extra[key] = _list_unweighted_hypotheses(
                lattice, labels, initial
            )
    if not hypotheses:
        return initial
    lists = NBestLists.from_hypotheses(hypotheses, references, extra=extra)
    return tune_on_lists(lists, initial, unit)


def tune_on_lists(
    lists: NBestLists, initial: GraphWeights, unit: str = "word"
) -> GraphWeights:
    """Like :func:`tune_graph_weights`, for hypotheses with unweighted scores."""
    errors, is_contested = lists.errors(unit), lists.find_contested(unit)
    if not is_contested.any():
        return initial
    counts = {name: lists.extra[name.kind] for name in (GRAPH_WORDS, GRAPH_UNKNOWNS)}

    def apply_weights(weights: GraphWeights) -> NBestLists:
        features = {FIRST_PASS_LM: lists.first_pass_lm, **counts}
        graph_scores = weights.to_score_weights().compute_total(features)
        return replace(
            lists,
            score=lists.score - lists.first_pass_lm + graph_scores,
            first_pass_lm=weights.lm_scale * lists.first_pass_lm,
        )

    def count_errors(weights: GraphWeights) -> int:
        return int(errors[lists.best(apply_weights(weights).score)].sum())

    prior = min(initial, DEFAULT_WEIGHTS, key=count_errors)
    indices = np.flatnonzero(is_contested[lists.owners])
    objective = Objective(apply_weights(prior), indices, unit, counts)
    fit = objective.fit([], [*counts], compute_error_cost(count_errors(prior)))
    changes = fit.shrink_weights(objective.cross_validate(fit))
    unbounded = (
        prior.lm_scale * changes.get(FIRST_PASS_LM, 1.0),
        prior.word_penalty - changes.get(GRAPH_WORDS, 0.0),
        prior.unk_penalty - changes.get(GRAPH_UNKNOWNS, 0.0),
    )
    bounded = np.clip(
        unbounded,
        np.minimum(_LOWER_BOUNDS, astuple(prior)),
        np.maximum(_UPPER_BOUNDS, astuple(prior)),
    )
    tuned = GraphWeights(*np.round(bounded, 3).tolist())
    if tuned == prior or count_errors(tuned) > count_errors(prior):
        log.warning(
            "No weights make clearly fewer errors on the dev set than an LM scale of "
            "%g and penalties of %g and %g, so those are used.",
            *astuple(prior),
        )
        return prior
    if (bounded != unbounded).any():
        log.warning("The tuned weights are at the edge of their range: %s.", tuned)
    return tuned
