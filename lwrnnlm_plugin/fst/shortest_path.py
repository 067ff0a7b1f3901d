"""Viterbi search over an acyclic FSA in k2's arc layout."""

from __future__ import annotations

import numpy as np

from lwrnnlm_plugin.core.jit import kernel


@kernel
def _run_viterbi(arcs: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each state's forward score, and the arc indices of the best path."""
    state = arcs[:, 1].max()
    forward_scores = np.full(state + 1, -np.inf)
    entering_arcs = np.full(state + 1, -1, np.int32)
    forward_scores[0] = 0.0
    for arc in range(len(arcs)):
        score, target = forward_scores[arcs[arc, 0]] + scores[arc], arcs[arc, 1]
        if score > forward_scores[target]:
            forward_scores[target], entering_arcs[target] = score, arc
    path, start = np.empty(state, np.int32), state
    while entering_arcs[state] >= 0:
        start -= 1
        path[start] = entering_arcs[state]
        state = arcs[path[start], 0]
    return forward_scores, path[start:]


def find_best_arcs(arcs: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Returns the best path's arc indices. Of tied arcs into a state, the first wins.

    Args:
        arcs: Rows that start with a source and a destination state, sorted by source.
            The FSA must be top-sorted, and have a path.
        scores: Each arc's score.
    """
    return _run_viterbi(np.ascontiguousarray(arcs, np.int32), scores.astype(float))[1]


def compute_score_gaps(arcs: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Returns the best path's score minus that of the best path through each arc.

    The arguments are as for :func:`find_best_arcs`.
    """
    reversed_arcs = np.ascontiguousarray(arcs[:, 1].max() - arcs[::-1, 1::-1], np.int32)
    forward = _run_viterbi(np.ascontiguousarray(arcs, np.int32), scores.astype(float))[
        0
    ]
    backward = _run_viterbi(reversed_arcs, scores[::-1].astype(float))[0][::-1]
    return forward[-1] - forward[arcs[:, 0]] - (scores + backward[arcs[:, 1]])
