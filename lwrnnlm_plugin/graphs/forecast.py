"""The size of LG and HLG, estimated without creating their arcs.

It follows the layout of :mod:`.prefix_trees`. Prefix trees are counted exactly, and
the tails that enter a state other than the empty history are assumed to belong to one
word.
"""

import numpy as np

from lwrnnlm_plugin.core.arrays import Ragged
from lwrnnlm_plugin.core.symbols import FINAL
from lwrnnlm_plugin.graphs.grammar import Grammar
from lwrnnlm_plugin.graphs.lang import Lang
from lwrnnlm_plugin.graphs.oov_bigram import estimate_oov_bigram
from lwrnnlm_plugin.graphs.prefix_trees import PronunciationArcs


def _count_shared_tokens(arcs: PronunciationArcs, lexicon: Ragged) -> np.ndarray:
    """Returns how many tree nodes each arc shares with its predecessor, then a 0."""
    shared = np.zeros(len(arcs.entry) + 1, np.int32)
    rows = 1 + np.flatnonzero(arcs.source[1:] == arcs.source[:-1])
    depth = 0
    while len(rows):
        left, right = arcs.entry[rows - 1], arcs.entry[rows]
        left_index, right_index = (
            lexicon.splits[entries] + depth for entries in (left, right)
        )
        matches = lexicon.values[left_index] == lexicon.values[right_index]
        matches &= left_index + 1 < lexicon.splits[left + 1]
        matches &= right_index + 1 < lexicon.splits[right + 1]
        rows, depth = rows[matches], depth + 1
        shared[rows] = depth
    return shared


def _count_backoff_levels(grammar: Grammar) -> np.ndarray:
    """Returns, for each state, the number of states in its back-off chain."""
    counts = np.ones(len(grammar.backoff_states), np.int32)
    states = grammar.backoff_states
    while (has_backoff := states >= 0).any():
        counts += has_backoff
        states = np.where(has_backoff, grammar.backoff_states[states], -1)
    return counts


def _count_root_tails(lang: Lang, entries: np.ndarray, lengths: np.ndarray) -> int:
    """Returns the number of distinct suffixes, up to ``lengths``, of some entries."""
    keys = np.unique(entries.astype(np.int64) << 32 | lengths).tolist()
    return len(
        {
            lang.pronunciations[key >> 32][0][-length:]
            for key in keys
            for length in range(1, (key & 0xFFFFFFFF) + 1)
        }
    )


def forecast_arc_count(
    grammar: Grammar,
    lang: Lang,
    arcs: PronunciationArcs,
    is_open: bool,
    has_ctc_topology: bool,
) -> int:
    """Returns the approximate number of arcs of LG or HLG.

    Args:
        grammar: G.
        lang: The lexicon.
        arcs: G's arcs, once for each pronunciation.
        is_open: Whether the graph has an open vocabulary.
        has_ctc_topology: Whether the graph is HLG.
    """
    lexicon = lang.token_labels
    root = grammar.root
    state_count = len(grammar.backoff_states)
    shared = _count_shared_tokens(arcs, lexicon)
    tree_nodes = int(np.maximum(np.diff(shared), 0).sum())
    leaf_depths = np.maximum(shared[:-1], shared[1:])
    tail_lengths = np.diff(lexicon.splits)[arcs.entry] - leaf_depths - 1
    levels = _count_backoff_levels(grammar)
    # The last arc of a word is repeated for each back-off level, and for silence.
    copies = levels + bool(lang.silence)
    leaf_arcs = np.where(tail_lengths > 0, 1, copies[arcs.target])

    # By state: the pronunciations that enter it, and their distinct last tokens.
    last_tokens = lexicon.values[lexicon.splits[1:] - 1]
    words = np.array([word for _, word in lang.pronunciations], np.int64)
    variants, entering_tokens = np.ones((2, state_count))
    variants[arcs.target] = np.bincount(words)[arcs.word]
    last_token_counts = np.bincount(np.unique(words << 32 | last_tokens) >> 32)
    entering_tokens[arcs.target] = last_token_counts[arcs.word]
    entering_tokens[root] = len(np.unique(last_tokens[arcs.entry]))
    entering_tokens += bool(lang.silence)

    tail_nodes = np.zeros(state_count)
    for length in range(1, tail_lengths.max() + 1):
        tail_nodes[arcs.target[tail_lengths >= length]] = length
    tail_nodes *= variants
    to_root = arcs.target == root
    tail_nodes[root] = _count_root_tails(
        lang, arcs.entry[to_root], tail_lengths[to_root]
    )
    tail_ends = np.minimum(tail_nodes, entering_tokens - bool(lang.silence))
    tail_arcs = (tail_nodes + tail_ends * (copies - 1)).sum()

    first_arcs = np.where(leaf_depths == 0, leaf_arcs, shared[:-1] == 0)
    degrees = np.bincount(arcs.source, first_arcs, state_count)
    inner_arcs = tree_nodes + leaf_arcs.sum() - degrees.sum() + tail_arcs
    inner_nodes = tree_nodes + tail_nodes.sum()
    if lang.boundary_label:
        # Each arc of a word's last character has a copy that ends the sentence.
        has_boundary = last_tokens[arcs.entry] == lang.boundary_label
        inner_arcs += np.count_nonzero(has_boundary & (tail_lengths <= 1))
        inner_arcs += np.count_nonzero(tail_nodes > 1) * has_boundary.mean()
    degrees[grammar.arcs[grammar.arcs[:, 2] == FINAL, 0]] += 1
    if is_open:
        is_allowed = np.isfinite(estimate_oov_bigram(lang)[1])
        transitions, can_end = is_allowed[:, :-1], is_allowed[:-1, -1]
        counts = transitions @ (
            transitions[:-1].any(axis=1) + can_end * copies[grammar.after_unknown[0]]
        )
        counts = counts + transitions.sum(axis=1) * bool(lang.boundary_label)
        degrees[root] += counts[-1]
        entering_tokens[root] = max(entering_tokens[root], can_end.sum())
        inner_arcs = inner_arcs + counts[:-1].sum()
        inner_nodes = inner_nodes + len(can_end)
    start_arcs = degrees[0] + degrees[root] * (root != 0)
    silence_arcs = levels * bool(lang.silence)
    if not has_ctc_topology:
        return int(start_arcs + degrees.sum() + inner_arcs + silence_arcs.sum())
    # A state of LG has one copy for the blank, and one for each token that enters it.
    # Each copy has the state's arcs and a blank arc; a token's has a self-loop too.
    total = start_arcs + 2 * inner_arcs + 3 * inner_nodes
    total += ((entering_tokens + 1) * degrees + 2 * entering_tokens + 1).sum()
    if lang.silence:
        total += (entering_tokens * silence_arcs + 2 * entering_tokens - 1).sum()
    return int(total)
