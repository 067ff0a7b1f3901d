"""Expanding word lattices by the states of scorers, in batches of lattices.

A state's *level* is the largest number of words on a path to it, so all paths into it
are known when its level is processed. Each level merges the paths that have equal
histories, prunes the arcs that leave them, and scores the rest in one batch for each
scorer. The first pass's best path is never pruned.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from lwrnnlm_plugin.core.arrays import compute_row_splits, concatenate_ranges
from lwrnnlm_plugin.core.jit import kernel
from lwrnnlm_plugin.core.score_weights import (
    FIRST_PASS,
    FIRST_PASS_LM,
    Feature,
    FeatureValues,
)
from lwrnnlm_plugin.core.symbols import FINAL
from lwrnnlm_plugin.fst.acceptor import (
    Acceptor,
    build_acceptor,
    compute_backward_scores,
)
from lwrnnlm_plugin.hypotheses.word_lattice import WordLattice
from lwrnnlm_plugin.lm.protocol import State, concatenate_states, select_states
from lwrnnlm_plugin.metrics.wer import split_tokens
from lwrnnlm_plugin.scoring.incremental import IncrementalScorer
from lwrnnlm_plugin.scoring.lm_scorer import LmScorer, encode_spellings
from lwrnnlm_plugin.scoring.oov_model import score_spellings
from lwrnnlm_plugin.scoring.weights import Weights
from lwrnnlm_plugin.scoring.word_stepper import WordStep, WordStepper
from lwrnnlm_plugin.text.labels import SENTENCE_END, Labels, LabelSequence
from lwrnnlm_plugin.text.vocabulary import Vocabulary

# Ranks a dominated arc after all others.
_DOMINATED_PENALTY = 1e9


class ExpandedLattice(NamedTuple):
    """A word lattice in which each arc has one value of every feature.

    Attributes:
        lattice: The arcs, with the first pass's scores. It may have dead ends.
        features: Each arc's values of the features that the second pass computed.
        capped: Whether a size limit dropped paths that were within the beam.
    """

    lattice: WordLattice
    features: FeatureValues
    capped: bool

    def rescored(self, weights: Weights, lm_scale: float = 1.0) -> Acceptor:
        """Returns the arcs with new scores. See :meth:`Weights.to_score_weights`."""
        acceptor = self.lattice.acceptor
        features = {**_get_first_pass_features(acceptor), **self.features}
        totals = weights.to_score_weights(lm_scale).compute_total(features)
        return acceptor._replace(score=totals)


def _get_first_pass_features(acceptor: Acceptor) -> dict[Feature, np.ndarray]:
    return {FIRST_PASS: acceptor.score, FIRST_PASS_LM: acceptor.lm_score}


def compute_word_features(
    weights: Weights,
    vocabs: Mapping[int, Vocabulary],
    labels: Labels,
    spellings: Sequence[LabelSequence],
    encodings: Mapping[int, list[tuple[int, ...]]] | None = None,
) -> dict[Feature, np.ndarray]:
    """Returns each word's context-free features: lengths and OOV spelling scores.

    Args:
        weights: Only features with a weight are computed.
        vocabs: The vocabularies of the LMs in use, by index in ``weights.lms``.
        labels: The lattices' symbol table.
        spellings: The words.
        encodings: Each LM's :func:`encode_spellings` of them, if already computed.
    """
    words = list(map(labels.text, spellings))
    features = weights.compute_length_features(
        lambda unit: np.array([len(split_tokens(word, unit)) for word in words])
    )
    for index, term in enumerate(weights.terms):
        if term.spelling_scale and (lm_index := term.members[0]) in vocabs:
            vocab = vocabs[lm_index]
            encoded = (
                encodings[lm_index]
                if encodings
                else encode_spellings(vocab, labels, spellings)
            )
            oov_labels = (len(vocab),)
            oov = [i for i, ids in enumerate(encoded) if ids == oov_labels]
            scores = features[Feature("spelling", index)] = np.zeros(len(words))
            scores[oov] = score_spellings(vocab, [words[i] for i in oov])
    return features


@kernel
def _compute_levels(arc_splits: np.ndarray, target: np.ndarray) -> np.ndarray:
    levels = np.zeros(len(arc_splits) - 1, np.int64)
    for state in range(len(levels)):
        for arc in range(arc_splits[state], arc_splits[state + 1]):
            levels[target[arc]] = max(levels[target[arc]], levels[state] + 1)
    return levels


class _LatticeBatch:
    """Several lattices as one graph, with one table of words.

    Attributes:
        start_states: Each lattice's first state.
        backward_score: The first pass's best score from each arc's target to the end.
    """

    def __init__(self, lattices: Sequence[WordLattice]) -> None:
        ids: dict[LabelSequence, int] = {SENTENCE_END: 0}
        state_counts = np.array([len(x.acceptor.first) - 1 for x in lattices])
        self.start_states, parts = compute_row_splits(state_counts).astype(np.int64), []
        for lattice, start in zip(lattices, self.start_states[:-1], strict=True):
            arc_splits, target, label, *scores = lattice.acceptor
            word_ids = [ids.setdefault(x, len(ids)) for x in lattice.spellings]
            backward = compute_backward_scores(lattice.acceptor)[target]
            word = np.array(word_ids)[label]
            parts.append((np.diff(arc_splits), backward, target + start, word, *scores))
        self.out_degree, self.backward_score, *columns = concatenate_states(parts)
        self.arcs = Acceptor(compute_row_splits(self.out_degree).astype(int), *columns)
        self.levels = _compute_levels(self.arcs.first, self.arcs.target)
        self.lattice_ids = np.repeat(np.arange(len(lattices)), state_counts)
        self.spellings = list(ids)


class _Tokens(NamedTuple):
    """Paths that have reached a state. Each array has one entry per path."""

    state: np.ndarray
    forward_score: np.ndarray
    is_first_pass: np.ndarray
    output_arc: np.ndarray


def _select_group_maxima(
    keys: np.ndarray, scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Groups equal rows of ``keys``. Returns the groups' best rows, and group ids."""
    order = np.lexsort((-scores, *keys.T))
    starts_group = np.append(True, np.diff(keys[order], axis=0).any(axis=1))
    group_ids = np.empty(len(order), np.int64)
    group_ids[order] = np.cumsum(starts_group) - 1
    return order[starts_group], group_ids


def _find_dominated_arcs(
    batch: _LatticeBatch, steppers: Sequence[WordStepper], scores: np.ndarray
) -> np.ndarray:
    """Marks each arc for which a better one has the same states and scorer labels."""
    class_ids = (stepper.class_ids[batch.arcs.label] for stepper in steppers)
    keys = np.column_stack([*class_ids, batch.arcs.target, batch.arcs.source])
    is_dominated = np.ones(len(keys), bool)
    is_dominated[_select_group_maxima(keys, scores)[0]] = False
    return is_dominated


def _rank_within_groups(group_ids: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Returns each score's rank in its group, from 0."""
    order, ranks = np.lexsort((-scores, group_ids)), np.empty(len(scores), np.int64)
    sorted_ids = group_ids[order]
    ranks[order] = np.arange(len(order)) - np.searchsorted(sorted_ids, sorted_ids)
    return ranks


def _collect_features(
    weights: Weights,
    lms: Mapping[int, LmScorer],
    extra_scorers: Sequence[IncrementalScorer],
    steps: Sequence[WordStep],
) -> dict[Feature, np.ndarray]:
    """Returns each word's features, from the steps of ``lms`` and ``extra_scorers``."""
    lm_steps, features = dict(zip(lms, steps, strict=False)), {}
    for index, term in enumerate(weights.terms):
        if term.members[0] in lms:
            step = lm_steps[term.members[0]]
            mixed = term.interpolate(
                {i: lm_steps[i].values[:, 0] for i in term.members}
            )
            features[Feature("lm", index)] = step.sum_by_word(mixed)
            features[Feature("oov", index)] = step.sum_by_word(step.values[:, 1])
    for scorer, step in zip(extra_scorers, steps[len(lms) :], strict=True):
        for name, values in scorer.name_columns(step.values).items():
            features[name] = step.sum_by_word(values)
    return features


def expand_lattices(
    lattices: Sequence[WordLattice],
    labels: Labels,
    lms: Mapping[int, LmScorer],
    extra_scorers: Sequence[IncrementalScorer],
    weights: Weights,
    lm_scale: float,
    beam: float,
    max_active: int,
    history_length: int,
) -> list[ExpandedLattice]:
    """Expands a batch of lattices. No result depends on the other lattices.

    Args:
        lattices: The word lattices.
        labels: Their symbol table.
        lms: The LMs by their index in ``weights.lms``: all of a term's, or none.
        extra_scorers: The scorers of the features in ``weights.extra``.
        weights: The weights for pruning and merging.
        lm_scale: A further factor on the weights' terms.
        beam: An arc is dropped if its path, completed with the first pass's scores,
            is more than this below the best.
        max_active: The most arcs of one lattice at one level.
        history_length: The words that paths must share to merge, if a scorer's context
            is unlimited.
    """
    batch, score_weights = _LatticeBatch(lattices), weights.to_score_weights(lm_scale)
    arcs, spellings = batch.arcs, batch.spellings
    lattice_count, level_count = len(lattices), int(batch.levels.max()) + 1
    vocabs = {i: lm.model.vocab for i, lm in lms.items()}
    create = partial(WordStepper, history_length=min(history_length, level_count))
    encodings = {i: encode_spellings(vocabs[i], labels, spellings) for i in lms}
    steppers = [create(lm, encodings[i]) for i, lm in lms.items()]
    for scorer in extra_scorers:
        words = [scorer.encode_text(labels.text(x)) for x in spellings[1:]]
        steppers.append(create(scorer, [(FINAL,), *words]))
    word_features = compute_word_features(weights, vocabs, labels, spellings, encodings)
    arc_features = {name: values[arcs.label] for name, values in word_features.items()}
    context_free_scores = score_weights.compute_total(
        _get_first_pass_features(arcs) | arc_features
    )
    is_dominated = _find_dominated_arcs(batch, steppers, context_free_scores)

    zeros = np.zeros(lattice_count, np.int64)
    initial = _Tokens(batch.start_states[:-1], zeros * 0.0, zeros == 0, zeros - 1)
    # By level: batches of tokens, each followed by the scorers' states.
    queues: dict[int, list[list[State]]] = defaultdict(list)
    queues[0] = [[initial, *(select_states(x.start(), zeros) for x in steppers)]]
    # The best estimated total among the queued paths of each level and lattice.
    best_queued = np.full((level_count, lattice_count), -np.inf)
    is_capped = np.zeros(lattice_count, bool)
    output_arcs, output_targets, state_count, arc_count = [], [], 0, 0
    while queues:
        level = min(queues)
        columns, *states = map(concatenate_states, zip(*queues.pop(level), strict=True))
        tokens = _Tokens(*columns)
        keys = np.column_stack([*(state[-1] for state in states), tokens.state])
        # All paths merge in the final state, whatever their histories.
        keys[batch.out_degree[tokens.state] == 0, :-1] = 0
        best, group_ids = _select_group_maxima(keys, tokens.forward_score)
        output_targets.append((tokens.output_arc, group_ids + state_count))

        state = tokens.state[best]
        source = np.repeat(np.arange(len(best)), batch.out_degree[state])
        arc = concatenate_ranges(arcs.first[state], batch.out_degree[state])
        lattice_id = batch.lattice_ids[state][source]
        forward = tokens.forward_score[best][source]
        is_first_pass = np.bincount(group_ids, tokens.is_first_pass)[source] > 0
        is_first_pass &= arc == arcs.first[state][source]
        estimate = forward + arcs.score[arc] + batch.backward_score[arc]
        best_estimate = best_queued[level + 1 :].max(axis=0, initial=-np.inf)
        np.maximum.at(best_estimate, lattice_id, estimate)
        in_beam = estimate >= best_estimate[lattice_id] - beam
        if np.bincount(lattice_id[in_beam], minlength=1).max() > max_active:
            priority = estimate - _DOMINATED_PENALTY * is_dominated[arc]
            ranks = _rank_within_groups(
                lattice_id, np.where(in_beam, priority, -np.inf)
            )
            is_excess = in_beam & (ranks >= max_active)
            is_capped[lattice_id[is_excess]], in_beam[is_excess] = True, False
        kept = np.flatnonzero(in_beam | is_first_pass)
        source, arc, lattice_id = source[kept], arc[kept], lattice_id[kept]

        if len(kept):
            pairs = zip(steppers, states, strict=True)
            steps = [x.step(y, best[source], arcs.label[arc]) for x, y in pairs]
            features = _collect_features(weights, lms, extra_scorers, steps)
            output_arcs.append(
                (lattice_id, source + state_count, arc, *features.values())
            )
            forward = forward[kept] + context_free_scores[arc]
            forward += score_weights.compute_total(features)
            output_arc = arc_count + np.arange(len(arc))
            tokens = _Tokens(arcs.target[arc], forward, is_first_pass[kept], output_arc)
            levels = batch.levels[tokens.state]
            estimate = forward + batch.backward_score[arc]
            np.maximum.at(best_queued, (levels, lattice_id), estimate)
            for next_level in np.unique(levels).tolist():
                rows = np.flatnonzero(levels == next_level)
                states = [select_states(x.state, x.rows[rows]) for x in steps]
                queues[next_level].append([select_states(tokens, rows), *states])
        state_count, arc_count = state_count + len(best), arc_count + len(arc)

    output_arc, state = concatenate_states(output_targets[1:])
    target = np.empty(arc_count, np.int64)
    target[output_arc] = state
    lattice_id, source, arc, *values = concatenate_states(output_arcs)
    features = dict(zip(features, values, strict=True))
    features |= {name: values[arc] for name, values in arc_features.items()}
    order, results = np.argsort(lattice_id, kind="stable"), []
    splits = compute_row_splits(np.bincount(lattice_id))
    for i, rows in enumerate(np.split(order, splits[1:-1])):
        original = lattices[i].acceptor
        arc_map = arc[rows] - arcs.first[batch.start_states[i]]
        ends = np.unique([source[rows], target[rows]], return_inverse=True)[1]
        acceptor = build_acceptor(
            *ends.reshape(2, -1), *(x[arc_map] for x in original[2:])
        )
        was_pruned = lattices[i].floor > compute_backward_scores(original)[0] - beam
        results.append(
            ExpandedLattice(
                lattices[i]._replace(acceptor=acceptor),
                {name: values[rows] for name, values in features.items()},
                bool(is_capped[i] or was_pruned),
            )
        )
    return results
