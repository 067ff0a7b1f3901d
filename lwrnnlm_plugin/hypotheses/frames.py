"""Frame-level lattices, and their composition with rescored word acceptors."""

from __future__ import annotations

import numpy as np

from lwrnnlm_plugin.core.arrays import Ragged, compute_row_splits
from lwrnnlm_plugin.core.jit import kernel, leaf
from lwrnnlm_plugin.core.symbols import FINAL
from lwrnnlm_plugin.fst.acceptor import Acceptor, build_acceptor
from lwrnnlm_plugin.hypotheses.lattice_store import Lattice

NO_LIMIT = 2**62


def build_frame_acceptor(lattice: Lattice) -> Acceptor:
    """Returns a lattice's arcs, in their order, with their input labels."""
    source, target, label = lattice.graph.arcs[:, :3].T
    return build_acceptor(
        source, target, label, lattice.graph.scores, lattice.lm_scores
    )


def get_output_labels(lattice: Lattice) -> Ragged:
    """Returns each arc's positive output labels, then :data:`FINAL` on a final arc."""
    splits, values = lattice.graph.aux_labels
    splits, values = compute_row_splits(values > 0)[splits], values[values > 0]
    is_final = lattice.graph.arcs[:, 2] == FINAL
    return Ragged(
        splits + compute_row_splits(is_final),
        np.insert(values, splits[1:][is_final], FINAL),
    )


@leaf
def _follow_labels(
    words: Acceptor, state: int, labels: np.ndarray
) -> tuple[int, float]:
    """Returns the state after ``labels``, or -1, and the sum of the LM scores."""
    score = 0.0
    for label in labels:
        arc, stop = words.first[state], words.first[state + 1]
        while arc < stop and words.label[arc] != label:
            arc += 1
        if arc == stop:
            return -1, 0.0
        state, score = words.target[arc], score + words.lm_score[arc]
    return state, score


@kernel
def _compose(
    frames: Acceptor,
    splits: np.ndarray,
    labels: np.ndarray,
    words: Acceptor,
    max_arcs: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each new arc's source, target and original arc, and its added score.

    An arc that cannot reach the final state has an original arc of -1. The result is
    empty if it would exceed ``max_arcs``.
    """
    width = len(words.first)
    pair_ids, last_pair = {0: 0}, np.full(len(frames.first) - 1, -1)
    # Each pair of states: its word state, and the previous pair of its frame state.
    pairs, last_pair[0] = [(0, -1)], 0
    arc_fields, added_scores, visited = [0][:0], [0.0][:0], [0][:0]
    for state in range(len(last_pair)):
        pair = last_pair[state]
        while pair >= 0 and len(added_scores) <= max_arcs:
            for arc in range(frames.first[state], frames.first[state + 1]):
                arc_labels = labels[splits[arc] : splits[arc + 1]]
                word_state, score = _follow_labels(words, pairs[pair][0], arc_labels)
                if word_state >= 0:
                    target = frames.target[arc]
                    key = target * width + word_state
                    if key not in pair_ids:
                        pair_ids[key] = len(pairs)
                        pairs.append((word_state, last_pair[target]))
                        last_pair[target] = len(pairs) - 1
                    arc_fields.extend((len(visited), pair_ids[key], arc))
                    added_scores.append(score)
            visited.append(pair)
            pair = pairs[pair][1]
    if len(added_scores) > max_arcs:
        return np.zeros(0, np.int64), np.zeros(0)
    rank = np.zeros(len(pairs), np.int64)
    is_coaccessible = np.zeros(len(pairs), np.bool_)
    for i, pair in enumerate(visited):
        rank[pair] = i
    for i in range(len(arc_fields) - 3, -1, -3):
        target = arc_fields[i + 1] = rank[arc_fields[i + 1]]
        if is_coaccessible[target] or frames.label[arc_fields[i + 2]] == FINAL:
            is_coaccessible[arc_fields[i]] = True
        else:
            arc_fields[i + 2] = -1
    return np.array(arc_fields), np.array(added_scores)


def restrict_alignments(
    lattice: Lattice, words: Acceptor, lm_scale: float, max_arcs: int = NO_LIMIT
) -> tuple[Acceptor, np.ndarray] | None:
    """Keeps the alignments of some label sequences, and gives them new scores.

    Args:
        lattice: The first-pass lattice.
        words: A deterministic acceptor of the lattice's output labels. Its
            ``lm_score`` is added where the lattice outputs each label.
        lm_scale: The factor on the lattice's own ``lm_scores``.
        max_arcs: The maximum number of arcs in the result.

    Returns:
        The new arcs and, for each, the index of its arc in ``lattice``. None if there
        is no path, or if ``max_arcs`` is exceeded.
    """
    frames = build_frame_acceptor(lattice)
    arc_fields, added_scores = _compose(
        frames, *get_output_labels(lattice), words, max_arcs
    )
    if not len(arc_fields):
        return None
    is_coaccessible = arc_fields[2::3] >= 0
    source, target, arc_map = arc_fields.reshape(-1, 3)[is_coaccessible].T
    states, old_lm_scores = np.union1d(source, target), frames.lm_score[arc_map]
    score_changes = added_scores[is_coaccessible] + (lm_scale - 1) * old_lm_scores
    result = build_acceptor(
        np.asarray(np.searchsorted(states, source)),
        np.asarray(np.searchsorted(states, target)),
        frames.label[arc_map],
        frames.score[arc_map] + score_changes,
        old_lm_scores + score_changes,
    )
    return result, arc_map
