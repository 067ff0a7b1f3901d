"""Acyclic acceptors as CSR arrays, and their N best paths, without k2."""

from __future__ import annotations

import heapq
from typing import NamedTuple

import numpy as np

from lwrnnlm_plugin.core.arrays import Ragged, compute_row_splits, concatenate_ranges
from lwrnnlm_plugin.core.jit import kernel
from lwrnnlm_plugin.fst.shortest_path import find_best_arcs

EPSILON = 0
# Paths whose scores differ by less are tied, and the first pass's best path wins.
TIE_TOLERANCE = 1e-4


class Acceptor(NamedTuple):
    """One utterance's paths. Arcs lead to later states, and the last one is final.

    Attributes:
        first: The arcs that leave state ``s`` are ``first[s]`` up to ``first[s + 1]``.
        target: Each arc's next state.
        label: ``FINAL`` on the arcs into the final state, :data:`EPSILON` for no
            word, or else positive. These three arrays are int64.
        score: Each arc's total score, as float64.
        lm_score: The part of ``score`` that is not acoustic.
    """

    first: np.ndarray
    target: np.ndarray
    label: np.ndarray
    score: np.ndarray
    lm_score: np.ndarray

    @property
    def source(self) -> np.ndarray:
        """The state that each arc leaves."""
        return np.repeat(np.arange(len(self.first) - 1), np.diff(self.first))


def build_acceptor(
    source: np.ndarray,
    target: np.ndarray,
    label: np.ndarray,
    score: np.ndarray,
    lm_score: np.ndarray,
) -> Acceptor:
    """Sorts arcs by source, stably. The highest target is the final state."""
    order = np.argsort(source, kind="stable")
    arc_counts = np.bincount(source, minlength=target.max(initial=1) + 1)
    return Acceptor(
        compute_row_splits(arc_counts).astype(np.int64),
        *(column[order].astype(np.int64, copy=False) for column in (target, label)),
        *(column[order].astype(np.float64, copy=False) for column in (score, lm_score)),
    )


def build_linear_acceptor(
    label: np.ndarray, score: np.ndarray, lm_score: np.ndarray
) -> Acceptor:
    """Returns the acceptor of one path, whose last label is ``FINAL``."""
    source = np.arange(len(label))
    return build_acceptor(source, source + 1, label, score, lm_score)


def replace_labels(acceptor: Acceptor, labels: Ragged) -> Acceptor:
    """Replaces each arc's label by its row of ``labels``.

    An arc with several labels becomes a chain, whose first arc has its scores. The
    chain's states are numbered right after the state that it leaves.
    """
    sizes, starts = np.diff(labels.splits), labels.splits[:-1]
    label = np.zeros(len(sizes), np.int64)
    label[sizes > 0] = labels.values[starts[sizes > 0]]
    chain_arcs = np.flatnonzero(sizes > 1)
    if not len(chain_arcs):
        return acceptor._replace(label=label)
    source, new_state_counts = acceptor.source, sizes[chain_arcs] - 1
    state_offsets = compute_row_splits(np.maximum(sizes - 1, 0))
    new_ids = np.arange(len(acceptor.first) - 1) + state_offsets[acceptor.first[:-1]]
    chain_starts = source[chain_arcs] + state_offsets[chain_arcs] + 1
    chain_states = concatenate_ranges(chain_starts, new_state_counts)
    target = new_ids[acceptor.target]
    chain_targets, zeros = chain_states + 1, np.zeros(len(chain_states))
    chain_targets[np.cumsum(new_state_counts) - 1] = target[chain_arcs]
    target[chain_arcs] = chain_starts
    columns = (
        (new_ids[source], chain_states),
        (target, chain_targets),
        (
            label,
            labels.values[concatenate_ranges(starts[chain_arcs] + 1, new_state_counts)],
        ),
        (acceptor.score, zeros),
        (acceptor.lm_score, zeros),
    )
    return build_acceptor(*map(np.concatenate, columns))


@kernel
def compute_backward_scores(acceptor: Acceptor) -> np.ndarray:
    """Returns each state's best score to the final state, or -inf without a path."""
    backward_scores = np.full(len(acceptor.first) - 1, -np.inf)
    backward_scores[-1] = 0.0
    for state in range(len(backward_scores) - 2, -1, -1):
        for arc in range(acceptor.first[state], acceptor.first[state + 1]):
            score = acceptor.score[arc] + backward_scores[acceptor.target[arc]]
            if score > backward_scores[state]:
                backward_scores[state] = score
    return backward_scores


@kernel
def find_best_paths(acceptor: Acceptor, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the path along each state's first arc, then the ``count`` best paths.

    A path is a prefix of a better path, one sidetrack arc, and the best suffix from
    there. Popping a path from the heap pushes the sidetracks along its suffix.

    Returns:
        The concatenated arc indices of the paths, and their row splits.
    """
    first, target, final = acceptor.first, acceptor.target, len(acceptor.first) - 2
    backward = compute_backward_scores(acceptor)
    arcs, state = [0][:0], 0
    while state != final:
        arcs.append(first[state])
        state = target[first[state]]
    splits = [0, len(arcs)]
    # The cost relative to the best path, the prefix's range in arcs, and the sidetrack.
    heap = [(0.0, 0, 0, -1)]
    while len(heap) and len(splits) < count + 2:
        cost, start, stop, sidetrack = heapq.heappop(heap)
        for i in range(start, stop):
            arcs.append(arcs[i])
        state = 0
        if sidetrack >= 0:
            arcs.append(sidetrack)
            state = target[sidetrack]
        while state != final:
            best_arc = -1
            for arc in range(first[state], first[state + 1]):
                gap = backward[state] - (acceptor.score[arc] + backward[target[arc]])
                if gap <= 0 and best_arc < 0:
                    best_arc = arc
                elif gap < np.inf and len(splits) <= count:
                    heapq.heappush(heap, (cost + gap, splits[-1], len(arcs), arc))
            arcs.append(best_arc)
            state = target[best_arc]
        splits.append(len(arcs))
    return np.array(arcs), np.array(splits)


def find_best_path(acceptor: Acceptor) -> np.ndarray:
    """Returns the best path's arcs. A tie goes to the path along the first arcs."""
    first_path, scores = find_best_paths(acceptor, 0)[0], acceptor.score
    path = find_best_arcs(np.column_stack([acceptor.source, acceptor.target]), scores)
    is_better = scores[path].sum() > scores[first_path].sum() + TIE_TOLERANCE
    return path if is_better else first_path


@kernel
def count_oracle_errors(
    acceptor: Acceptor, words: np.ndarray, reference: np.ndarray
) -> int:
    """Returns the least edit distance from any path to a reference.

    Args:
        acceptor: The paths.
        words: Each arc's word id, or a negative number for no word.
        reference: Word ids.
    """
    costs = np.full((len(acceptor.first) - 1, len(reference) + 1), 2**30, np.int32)
    costs[0, 0] = 0
    for state in range(len(costs)):
        for i in range(len(reference)):
            costs[state, i + 1] = min(costs[state, i + 1], costs[state, i] + 1)
        for arc in range(acceptor.first[state], acceptor.first[state + 1]):
            target, word = acceptor.target[arc], words[arc]
            for i in range(len(reference) + 1):
                cost = costs[state, i] + (word >= 0)
                if i and word >= 0:
                    cost = min(cost, costs[state, i - 1] + (word != reference[i - 1]))
                costs[target, i] = min(costs[target, i], cost)
    return costs[-1, -1]
