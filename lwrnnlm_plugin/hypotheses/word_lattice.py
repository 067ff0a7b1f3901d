"""Compact word lattices, and the exact N best word sequences of a first pass."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lwrnnlm_plugin.core.arrays import Ragged
from lwrnnlm_plugin.core.errors import check_range
from lwrnnlm_plugin.core.symbols import CLOSES, CONTINUES, FINAL, WHOLE
from lwrnnlm_plugin.fst.acceptor import (
    TIE_TOLERANCE,
    Acceptor,
    build_linear_acceptor,
    compute_backward_scores,
    find_best_paths,
    replace_labels,
)
from lwrnnlm_plugin.fst.determinize import determinize
from lwrnnlm_plugin.fst.shortest_path import find_best_arcs
from lwrnnlm_plugin.hypotheses.frames import build_frame_acceptor, get_output_labels
from lwrnnlm_plugin.hypotheses.hypothesis import Hypothesis
from lwrnnlm_plugin.hypotheses.lattice_store import Lattice
from lwrnnlm_plugin.text.labels import SENTENCE_END, Labels, LabelSequence

MAX_PATHS = 1_000_000


class WordLattice(NamedTuple):
    """One utterance's word sequences, each once, without times or epsilons.

    The path along each state's first arc is the first pass's best path.

    Attributes:
        acceptor: The arcs. Their labels index ``spellings`` and ``words``, whose last
            entry is for ``FINAL``.
        spellings: The first pass's labels for each word.
        words: Each word's text. It is empty for a stray word boundary.
        floor: The score of the best pruned path, or -inf.
        failed: Whether the first pass found no path. The acceptor then has one empty
            path.
    """

    acceptor: Acceptor
    spellings: list[LabelSequence]
    words: list[str]
    floor: float = -np.inf
    failed: bool = False


def _join_tokens(
    tokens: Acceptor, labels: Labels, by_text: bool
) -> tuple[Acceptor, np.ndarray, list[LabelSequence]]:
    """Replaces each word's token labels by one label, on the arc that ends the word.

    Each state of ``tokens`` must have one unfinished word. Returns the new acceptor,
    the labels along its first arcs, and each label's spelling.
    """
    prefixes: list[LabelSequence] = [()] * len(tokens.first)
    spellings: list[LabelSequence] = [()]
    ids: dict[LabelSequence, int] = {}
    labels_by_text = {"": 0}

    def get_word_label(spelling: LabelSequence) -> int:
        if spelling not in ids:
            new_label = ids[spelling] = len(spellings)
            spellings.append(spelling)
            if by_text:
                text = labels.text(spelling)
                ids[spelling] = labels_by_text.setdefault(text, new_label)
        return ids[spelling]

    rows, preferred_labels, preferred_state = [], [], 0
    columns = tokens.source, tokens.target, tokens.label, labels.roles[tokens.label]
    for source, target, label, role in zip(
        *(column.tolist() for column in columns), strict=True
    ):
        spelling, row = prefixes[source], []
        if label == FINAL:
            row = [get_word_label(spelling), FINAL] if spelling else [FINAL]
        elif role == CONTINUES:
            prefixes[target] = (*spelling, label)
        elif role == CLOSES:
            row = [get_word_label((*spelling, label))]
        else:
            row = [get_word_label(spelling)] if spelling else []
            if role == WHOLE:
                row.append(get_word_label((label,)))
            else:
                prefixes[target] = (label,)
        rows.append(row)
        if source == preferred_state:
            preferred_labels += [word for word in row if word]
            preferred_state = target
    joined = replace_labels(tokens, Ragged.from_rows(rows))
    return joined, np.array(preferred_labels, np.int64), spellings


def build_word_lattice(
    lattice: Lattice,
    labels: Labels,
    branches: int,
    best_labels: np.ndarray | None = None,
    by_text: bool = False,
    beam: float = np.inf,
) -> WordLattice:
    """Collapses alignments, and joins tokens and fragments into words.

    Args:
        lattice: The first-pass lattice.
        labels: The symbols of its output labels.
        branches: The result contains at least this many of the best label sequences.
        best_labels: The output labels of the path that wins a tie. The default is the
            path of :func:`find_best_arcs`.
        by_text: Whether to keep only the best spelling of each text.
        beam: Label sequences that are further below the best may be pruned.
    """
    labels.check(lattice.graph.aux_labels.values)
    frames, outputs = build_frame_acceptor(lattice), get_output_labels(lattice)
    if FINAL not in frames.label or not compute_backward_scores(frames)[0] > -np.inf:
        empty_path = build_linear_acceptor(np.array([FINAL]), np.zeros(1), np.zeros(1))
        return WordLattice(empty_path, [(), SENTENCE_END], ["", ""], failed=True)
    if best_labels is None:
        path = find_best_arcs(lattice.graph.arcs, lattice.graph.scores)
        best_labels = outputs.take(path).values[:-1]
    preferred_labels = np.append(best_labels, FINAL).astype(np.int64)
    acceptor, floor = determinize(
        replace_labels(frames, outputs), branches, preferred_labels, labels.roles, beam
    )
    used_labels = np.unique(acceptor.label[acceptor.label > 0])
    if labels.roles[used_labels].any():
        joined, preferred_labels, spellings = _join_tokens(acceptor, labels, by_text)
        acceptor, second_floor = determinize(joined, branches, preferred_labels)
        floor = max(floor, second_floor)
    else:
        word_labels = np.searchsorted(used_labels, acceptor.label) + 1
        word_labels[acceptor.label <= 0] = FINAL
        acceptor = acceptor._replace(label=word_labels)
        spellings = [(), *((label,) for label in used_labels.tolist())]
    spellings.append(SENTENCE_END)
    return WordLattice(acceptor, spellings, list(map(labels.text, spellings)), floor)


class Paths(NamedTuple):
    """Some paths through a word lattice. The first is the first pass's best path.

    Attributes:
        lattice: The lattice.
        texts: Each path's words. No two are the same.
        arcs: A row of arcs for each path.
        exhausted: Whether the lattice is known to have no other paths.
    """

    lattice: WordLattice
    texts: list[str]
    arcs: Ragged
    exhausted: bool = False

    def sums(self, arc_values: np.ndarray) -> np.ndarray:
        """Adds up the arcs' values along each path."""
        return np.add.reduceat(arc_values[self.arcs.values], self.arcs.splits[:-1])

    def hypotheses(self) -> list[Hypothesis]:
        """Returns the paths with the first pass's scores."""
        score, lm_score = map(self.sums, self.lattice.acceptor[-2:])
        # Rounding must not put a tied path above the first pass's best path.
        score = np.minimum(score, score[0])
        return list(map(Hypothesis, self.texts, score.tolist(), lm_score.tolist()))


def find_distinct_paths(
    lattice: WordLattice, count: int, scores: np.ndarray | None = None
) -> Paths:
    """Returns the first pass's best path and the ``count`` best, without duplicates.

    ``scores`` replaces the arcs' scores in ranking the paths.
    """
    acceptor = lattice.acceptor
    ranked = acceptor if scores is None else acceptor._replace(score=scores)
    arcs, splits = find_best_paths(ranked, count)
    spaced_words = np.array([word and f"{word} " for word in lattice.words], object)
    path_words = spaced_words[acceptor.label[arcs]].tolist()
    rows: dict[str, int] = {}
    for row, (start, stop) in enumerate(pairwise(splits.tolist())):
        rows.setdefault("".join(path_words[start:stop])[:-1], row)
    kept = Ragged(splits, arcs).take(np.array(list(rows.values())))
    return Paths(lattice, list(rows), kept, len(splits) < count + 2)


def find_top_paths(
    lattice: Lattice,
    labels: Labels,
    num_paths: int,
    best_labels: np.ndarray | None = None,
    by_text: bool = True,
) -> Paths:
    """Returns the ``num_paths`` best distinct word sequences, or all if fewer exist.

    A lattice without a path gives one empty one. See :func:`build_word_lattice` for the
    other arguments.
    """
    check_range("`num_paths`", num_paths, 1, MAX_PATHS)
    branches = num_paths
    while True:
        word_lattice = build_word_lattice(
            lattice, labels, branches, best_labels, by_text
        )
        _, texts, arcs, exhausted = find_distinct_paths(word_lattice, branches)
        splits = arcs.splits[: num_paths + 1]
        paths = Paths(
            word_lattice, texts[:num_paths], Ragged(splits, arcs.values[: splits[-1]])
        )
        # Other spellings of the same words may have used up some of the branches.
        if len(texts) >= num_paths:
            worst_score = paths.sums(word_lattice.acceptor.score)[-1]
            is_complete = worst_score >= word_lattice.floor - TIE_TOLERANCE
        else:
            is_complete = exhausted and word_lattice.floor == -np.inf
        if is_complete or branches > MAX_PATHS:
            return paths
        branches *= 2


def find_top_hypotheses(
    lattice: Lattice,
    labels: Labels,
    num_paths: int,
    best_labels: np.ndarray | None = None,
) -> list[Hypothesis]:
    """Returns :func:`find_top_paths` as texts and scores, best first."""
    best, *others = find_top_paths(lattice, labels, num_paths, best_labels).hypotheses()
    # Summing in another order than the search may swap nearly tied paths.
    return [best, *sorted(others, key=lambda hypothesis: -hypothesis.score)]
