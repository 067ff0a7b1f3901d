"""The start time and duration of each word on a lattice path."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np

from lwrnnlm_plugin.core.symbols import CLOSES, FINAL, OPENS
from lwrnnlm_plugin.fst.acceptor import build_linear_acceptor
from lwrnnlm_plugin.fst.shortest_path import find_best_arcs
from lwrnnlm_plugin.hypotheses.frames import get_output_labels, restrict_alignments
from lwrnnlm_plugin.hypotheses.lattice_store import Lattice
from lwrnnlm_plugin.metrics.ctm import TimedWord
from lwrnnlm_plugin.text.labels import Labels, LabelSequence


def align_word_times(
    lattice: Lattice,
    spellings: Sequence[LabelSequence],
    labels: Labels,
    frame_shift: float,
    tokens: Labels | None = None,
) -> list[TimedWord]:
    """Aligns one of a CTC lattice's word sequences.

    A graph may output a word at any of its tokens. Two words are therefore split
    between their output labels: at a boundary token if ``tokens`` has one, and
    otherwise at the longest gap.

    Args:
        lattice: The first-pass lattice.
        spellings: Each word's labels.
        labels: The symbols of the output labels.
        frame_shift: Seconds for each frame.
        tokens: The symbols of the input labels.
    """
    if not spellings:
        return []
    label_sequence = np.array([*chain(*spellings), FINAL])
    zeros = np.zeros(len(label_sequence))
    word_sequence = build_linear_acceptor(label_sequence, zeros, zeros)
    if (alignments := restrict_alignments(lattice, word_sequence, 1.0)) is None:
        return []
    acceptor, arc_map = alignments
    arcs = lattice.graph.arcs[arc_map]
    arcs[:, 0], arcs[:, 1] = acceptor.source, acceptor.target
    path = arc_map[find_best_arcs(arcs, lattice.graph.scores[arc_map])]
    token_ids = lattice.graph.arcs[path[:-1], 2]
    frames = lattice.frames[: len(path) - 1]
    roles = np.zeros(len(token_ids))
    if tokens is not None:
        tokens.check(token_ids)
        roles = tokens.roles[token_ids]
    token_steps = np.flatnonzero((token_ids != lattice.blank_id) & (roles != CLOSES))
    if not len(token_steps):
        token_steps = np.zeros(1, np.int64)
    # The search skips frames, so a step covers all frames up to the next step.
    last_splits = frames[-1] + 1 if len(frames) else [0, 0]
    frame_splits = np.append(frames, last_splits).astype(int)
    starts, ends = frame_splits[token_steps], frame_splits[token_steps + 1]
    boundary_counts = np.cumsum(np.append(0, roles == CLOSES))[token_steps]
    is_repeat = (np.diff(token_steps) == 1) & (np.diff(token_ids[token_steps]) == 0)
    starts_word = (roles[token_steps[1:]] == OPENS) & ~is_repeat
    is_boundary = starts_word | (np.diff(boundary_counts) > 0)
    gaps = starts[1:] - ends[:-1] + (frame_splits[-1] + 1) * is_boundary

    label_counts = np.diff(get_output_labels(lattice).take(path).splits)
    label_steps = np.repeat(np.arange(len(path)), label_counts)
    # For each output label, the index into token_steps of the last token up to it.
    indices = np.maximum(np.searchsorted(token_steps, label_steps, "right") - 1, 0)
    word_starts = np.cumsum([len(spelling) for spelling in spellings])[:-1]
    splits = [0]
    for first, last in zip(indices[word_starts - 1], indices[word_starts], strict=True):
        splits.append(first + 1 + gaps[first:last].argmax() if first < last else last)
    words = []
    spans = pairwise([*splits, len(token_steps)])
    for spelling, (first, last) in zip(spellings, spans, strict=True):
        start, end = starts[first], ends[last - 1] if last > first else starts[first]
        if text := labels.text(spelling):
            words.append(
                TimedWord(text, start * frame_shift, (end - start) * frame_shift)
            )
    return words
