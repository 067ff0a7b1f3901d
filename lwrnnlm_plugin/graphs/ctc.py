"""HLG: the composition of the CTC topology with LG.

A state is a state of LG together with the last frame's token, or with the blank.
"""

from collections.abc import Callable

import numpy as np

from lwrnnlm_plugin.core.arrays import Ragged, compute_row_splits
from lwrnnlm_plugin.core.jit import kernel
from lwrnnlm_plugin.fst.fsa import Fsa, argsort_arcs


@kernel
def _expand_states(
    lg: Fsa,
    splits: np.ndarray,
    states: np.ndarray,
    targets: np.ndarray,
    hlg: Fsa,
    tokens: np.ndarray,
) -> tuple[int, int]:
    """Counts HLG's arcs and output labels, and writes them if ``hlg`` is allocated."""
    arcs, output = lg.arcs, hlg.arcs
    arc_count = word_count = blank_state = 0
    for state in range(len(states) - 1):
        lg_state, last_token = states[state] >> 32, states[state] & 0xFFFFFFFF
        if last_token == 0:
            blank_state = state
        has_self_loop = last_token == 0
        arc, end = splits[lg_state] - 1, splits[lg_state + 1]
        while arc < end or not has_self_loop:
            token = score = start = stop = 0
            if arc < splits[lg_state]:
                target, label = blank_state, 0
                arc += 1
            elif not has_self_loop and (
                arc == end or not 0 <= arcs[arc, 2] < last_token
            ):
                target, label, has_self_loop = state, last_token, True
            else:
                target, label, score = targets[arc], arcs[arc, 2], arcs[arc, 3]
                token = label
                start = lg.aux_labels.splits[arc]
                stop = lg.aux_labels.splits[arc + 1]
                arc += 1
                if label == last_token:
                    continue
            if arc_count < len(output):
                output[arc_count, 0], output[arc_count, 1] = state, target
                output[arc_count, 2], output[arc_count, 3] = label, score
                tokens[arc_count] = token
                hlg.aux_labels.splits[arc_count + 1] = word_count + stop - start
                for i in range(stop - start):
                    hlg.aux_labels.values[word_count + i] = lg.aux_labels.values[
                        start + i
                    ]
            arc_count, word_count = arc_count + 1, word_count + stop - start
    return arc_count, word_count


def _allocate_graph(arc_count: int, word_count: int) -> tuple[Fsa, np.ndarray]:
    labels = Ragged(np.zeros(arc_count + 1, np.int32), np.empty(word_count, np.int32))
    return Fsa(np.empty((arc_count, 4), np.int32), labels), np.empty(
        arc_count, np.int32
    )


def add_ctc_topology(
    lg: Fsa, check_size: Callable[[int], None], blank_id: int = 0
) -> tuple[Fsa, np.ndarray]:
    """Returns what composing ``k2.ctc_topo`` with LG gives, connected and sorted.

    Args:
        lg: An arc-sorted graph without epsilons.
        check_size: Called with HLG's arc count before allocation. It may raise to
            abort.
        blank_id: The acoustic model's blank. In ``lg`` it is the label of token 0.

    Returns:
        HLG, whose labels are the acoustic model's ids, and its ``tokens``: the
        labels of ``lg``, with 0 for blanks and repeats.
    """
    state_count = lg.num_states
    target_keys = lg.arcs[:, 1].astype(np.int64) << 32 | np.maximum(lg.arcs[:, 2], 0)
    states = np.unique(np.concatenate([target_keys, np.arange(state_count) << 32]))
    targets = np.searchsorted(states, target_keys).astype(np.int32)
    del target_keys
    splits = compute_row_splits(np.bincount(lg.arcs[:, 0], minlength=state_count))
    arc_count, word_count = _expand_states(
        lg, splits, states, targets, *_allocate_graph(0, 0)
    )
    check_size(arc_count)
    hlg, tokens = _allocate_graph(arc_count, word_count)
    _expand_states(lg, splits, states, targets, hlg, tokens)
    if not blank_id:
        return hlg, tokens
    labels = hlg.arcs[:, 2]
    labels[:] = np.select([labels == 0, labels == blank_id], [blank_id, 0], labels)
    order = argsort_arcs(hlg.arcs)
    return Fsa(hlg.arcs[order], hlg.aux_labels.take(order)), tokens[order]
