"""Pruned determinization: each label sequence once, with its best alignment's scores.

A state of the result is a subset of labeled arcs that can follow a prefix, with their
residual scores. The result is built one *branch* at a time: the best pending arc, then
the best suffix until it reaches an existing state. Each branch adds a path that is no
worse than any pruned path, so N branches contain the N best label sequences, and
usually many more.
"""

from __future__ import annotations

import heapq
from typing import Any

import numpy as np

from lwrnnlm_plugin.core.jit import hash_splitmix64, kernel, leaf
from lwrnnlm_plugin.core.symbols import CONTINUES, OPENS
from lwrnnlm_plugin.fst.acceptor import (
    EPSILON,
    TIE_TOLERANCE,
    Acceptor,
    build_acceptor,
    compute_backward_scores,
)

# Residual scores are compared after quantization to this many steps per unit.
_STEPS_PER_UNIT = 2.0**16


@leaf
def _follow_epsilons(
    acceptor: Acceptor,
    backward: np.ndarray,
    closure: np.ndarray,
    state: int,
    last_state: int,
    subset: np.ndarray,
    scores: np.ndarray,
) -> int:
    """Writes the labeled arcs that leave an epsilon closure to ``subset``.

    Returns their number, and resets ``closure``. ``closure`` and ``scores`` have a
    total and an LM score for each state and for each arc.
    """
    count = 0
    while state <= last_state:
        total = closure[state, 0]
        if total > -np.inf:
            closure[state, 0] = -np.inf
            for arc in range(acceptor.first[state], acceptor.first[state + 1]):
                target, score = acceptor.target[arc], total + acceptor.score[arc]
                if not score + backward[target] > -np.inf:
                    continue
                lm_score = closure[state, 1] + acceptor.lm_score[arc]
                if acceptor.label[arc] != EPSILON:
                    subset[count] = arc
                    scores[arc, 0], scores[arc, 1] = score, lm_score
                    count += 1
                elif score > closure[target, 0]:
                    closure[target, 0], closure[target, 1] = score, lm_score
                    last_state = max(last_state, target)
        state += 1
    return count


@leaf
def _combine_hash(key: int, value: Any) -> Any:
    return np.int64(hash_splitmix64(key * 1_000_003 + np.int64(value)))


@leaf
def _hash_subset(key: int, subset: np.ndarray, count: int, scores: np.ndarray) -> int:
    for i in range(count):
        key = _combine_hash(key, subset[i] + 1)
        for column in range(2):
            residual = scores[subset[i], column] - scores[subset[0], column]
            key = _combine_hash(key, np.int64(np.rint(residual * _STEPS_PER_UNIT)))
    return key


@kernel
def _build_branches(
    acceptor: Acceptor,
    roles: np.ndarray,
    preferred_labels: np.ndarray,
    max_branches: int,
    beam: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Returns arc fields, arc scores, state ranks, and the best pruned path's score."""
    backward, arc_count = compute_backward_scores(acceptor), len(acceptor.target)
    closure, scores = np.full((len(backward), 2), -np.inf), np.zeros((arc_count, 2))
    subset, previous_arc = np.zeros(arc_count, np.int64), np.zeros(arc_count, np.int64)
    last_arc_by_label = np.full(len(roles) + 1, -1)
    # For each state: the first arc of its subset, the hash of the unfinished word, its
    # forward score, and that arc's two scores, to which other entering arcs are
    # relative.
    states = [(0, 0, 0.0, 0.0, 0.0)][:0]
    state_ids = {0: -1}
    # A pending arc: its best path's cost, its range in residuals, its source, its label
    # and its two scores. A residual is an input state and two relative scores.
    queue, residuals = [(0.0, 0, 1, -1, 0, 0.0, 0.0)], [(0, 0.0, 0.0)]
    # A min-heap of the best pending scores. An arc below all of them is never popped.
    top_scores = [backward[0] - beam - TIE_TOLERANCE] * max_branches
    pruned_score = -np.inf
    arc_fields, arc_scores, depth = [0][:0], [0.0][:0], 0
    for branch in range(max_branches):
        if not len(queue):
            break
        pending = heapq.heappop(queue)
        while True:
            _, begin, end, source, label, total, lm_total = pending
            first_state, last_state = len(backward), 0
            for i in range(begin, end):
                state, score, lm_score = residuals[i]
                if score > closure[state, 0]:
                    closure[state, 0], closure[state, 1] = score, lm_score
                first_state = min(first_state, state)
                last_state = max(last_state, state)
            count = _follow_epsilons(
                acceptor, backward, closure, first_state, last_state, subset, scores
            )
            word_hash = 0
            if label > 0 and roles[label] in (OPENS, CONTINUES):
                word_hash = _combine_hash(
                    states[source][1] * (roles[label] == CONTINUES), label
                )
            key = _hash_subset(word_hash + 1, subset, count, scores)
            base, lm_base = scores[subset[0], 0], scores[subset[0], 1]
            is_new = key not in state_ids
            if is_new:
                state_ids[key] = len(states)
                forward_score = total + (states[source][2] if source >= 0 else 0.0)
                rank = subset[0] if count else arc_count
                states.append((rank, word_hash, forward_score, base, lm_base))
            destination = state_ids[key]
            if count:
                total += base - states[destination][3]
                lm_total += lm_base - states[destination][4]
            if source >= 0:
                arc_fields.extend((source, destination, label))
                arc_scores.extend((total, lm_total))
            if not (is_new and count):
                break

            best_arc = -1
            for i in range(count):
                arc = subset[i]
                previous_arc[arc] = last_arc_by_label[acceptor.label[arc]]
                last_arc_by_label[acceptor.label[arc]] = arc
                if best_arc < 0 or (
                    scores[arc, 0] + backward[acceptor.target[arc]]
                    > scores[best_arc, 0] + backward[acceptor.target[best_arc]]
                ):
                    best_arc = arc
            next_label = acceptor.label[best_arc]
            if (
                branch == 0
                and depth < len(preferred_labels)
                and last_arc_by_label[preferred_labels[depth]] >= 0
            ):
                next_label = preferred_labels[depth]
            depth += 1
            for i in range(count):
                label = acceptor.label[subset[i]]
                head = arc = last_arc_by_label[label]
                if head < 0:
                    continue
                last_arc_by_label[label], best_score = -1, -np.inf
                while arc >= 0:
                    if scores[arc, 0] + backward[acceptor.target[arc]] > best_score:
                        best_arc = arc
                        best_score = scores[arc, 0] + backward[acceptor.target[arc]]
                    arc = previous_arc[arc]
                best_score += states[destination][2]
                if label != next_label and best_score <= top_scores[0]:
                    pruned_score = max(pruned_score, best_score)
                    continue
                begin = len(residuals)
                total = scores[best_arc, 0]
                lm_total = scores[best_arc, 1]
                while head >= 0:
                    score, lm_score = scores[head, 0], scores[head, 1]
                    residuals.append(
                        (acceptor.target[head], score - total, lm_score - lm_total)
                    )
                    head = previous_arc[head]
                cost, end = -best_score, len(residuals)
                candidate = (cost, begin, end, destination, label, total, lm_total)
                if label == next_label:
                    pending = candidate
                else:
                    heapq.heappush(queue, candidate)
                    heapq.heapreplace(top_scores, best_score)
    if len(queue):
        pruned_score = max(pruned_score, -queue[0][0])
    ranks = np.array([state[0] for state in states])
    return np.array(arc_fields), np.array(arc_scores), ranks, pruned_score


def determinize(
    acceptor: Acceptor,
    max_branches: int,
    preferred_labels: np.ndarray | None = None,
    roles: np.ndarray | None = None,
    beam: float = np.inf,
) -> tuple[Acceptor, float]:
    """Removes epsilons and keeps one path per label sequence, the best ones first.

    Args:
        acceptor: The input, with at least one successful path.
        max_branches: Bounds time and memory.
        preferred_labels: The labels of a best path, to break ties. The path along the
            result's first arcs has these labels.
        roles: For each label, ``WHOLE`` or its position in a word.
        beam: Prunes a branch whose best path is this far below the best of all.

    Returns:
        The result, and the score of the best pruned path, or -inf without one.
    """
    if roles is None:
        roles = np.zeros(max(acceptor.label.max(), 0) + 1, np.int8)
    if preferred_labels is None:
        preferred_labels = np.zeros(0, np.int64)
    arc_fields, arc_scores, ranks, pruned_score = _build_branches(
        acceptor, roles, preferred_labels, max_branches, float(beam)
    )
    new_ids = np.empty(len(ranks), np.int64)
    new_ids[np.argsort(ranks, kind="stable")] = np.arange(len(ranks))
    source, target, label = arc_fields.reshape(-1, 3).T
    scores = arc_scores.reshape(-1, 2).T
    result = build_acceptor(new_ids[source], new_ids[target], label, *scores)
    return result, pruned_score
