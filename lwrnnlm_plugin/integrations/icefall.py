"""Rescoring k2 lattices in an icefall script, with icefall's result types."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lwrnnlm_plugin.core.arrays import Ragged
from lwrnnlm_plugin.core.errors import LwrnnlmError, check_range
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.fst.acceptor import (
    Acceptor,
    build_linear_acceptor,
    find_best_path,
    replace_labels,
)
from lwrnnlm_plugin.fst.determinize import determinize
from lwrnnlm_plugin.hypotheses.frames import NO_LIMIT, restrict_alignments
from lwrnnlm_plugin.hypotheses.hypothesis import Hypothesis
from lwrnnlm_plugin.hypotheses.k2_lattices import (
    DerivedAcceptor,
    derive_fsa_vec,
    find_best_path_labels,
    find_shortest_paths,
    top_sort_fsa_vec,
    unpack_fsa_vec,
)
from lwrnnlm_plugin.hypotheses.lattice_store import Lattice
from lwrnnlm_plugin.hypotheses.word_lattice import (
    MAX_PATHS,
    find_distinct_paths,
    find_top_hypotheses,
    find_top_paths,
)
from lwrnnlm_plugin.lm.protocol import Scorer
from lwrnnlm_plugin.rescoring.expansion import ExpandedLattice
from lwrnnlm_plugin.rescoring.lattices import LatticeRescorer, Pruning, warn_of_pruning
from lwrnnlm_plugin.rescoring.lm_matching import match_weights
from lwrnnlm_plugin.rescoring.score_cache import ListScorer
from lwrnnlm_plugin.scoring.weights import Term, Weights
from lwrnnlm_plugin.text.labels import as_labels

Models = Scorer | PathLike | Sequence[Scorer | PathLike]


def _as_list(models: Models) -> list[Scorer | PathLike]:
    return [models] if isinstance(models, Scorer | str | os.PathLike) else list(models)


def top_n(lattice: Any, word_table: Any, num_paths: int) -> list[list[Hypothesis]]:
    """Returns each utterance's best distinct word sequences, the 1-best first.

    Args:
        lattice: A k2 FsaVec on any device. It is not changed.
        word_table: The symbols of its ``aux_labels``, as for :class:`Rescorer`.
        num_paths: The most hypotheses for each utterance.
    """
    lattice, labels = top_sort_fsa_vec(lattice), as_labels(word_table)
    pairs = zip(unpack_fsa_vec(lattice), find_best_path_labels(lattice), strict=True)
    return [
        find_top_hypotheses(x, labels, num_paths, best_labels)
        for x, best_labels in pairs
    ]


class Rescorer:
    """Rescores the lattices of ``get_lattice`` or ``fast_beam_search``.

    At LM scale s, a path's new score, a natural log, is::

        acoustic + first_pass_lm_scale * lm_scores - word_penalty * words
        + s * (LM - subtract_scale * subtracted LM - oov_penalty * OOV tokens)

    Lattices may be on any device, and are never changed. Results are on their device.

    Args:
        lm: A model or its path. The log probabilities of several are averaged.
        word_table: The symbols of the lattices' ``aux_labels``, words or tokens: a
            ``k2.SymbolTable``, a sentencepiece processor, a path or a list.
        first_pass_lm_scale: 0 replaces the graph's scores, and 1 keeps them.
        word_penalty: Subtracted for each word.
        oov_penalty: Subtracted for each OOV token.
        subtract: LMs to subtract, such as one for a transducer's internal LM.
        subtract_scale: Their weight, relative to ``lm``.
        scoring: ``"marginal"`` or ``"viterbi"``, for LMs with latent words.
        weights: Tuned weights or their file, in place of all the numbers above and
            of ``scoring``. An LM scale of 1 then applies them as they were tuned.
        pruning: How much of each lattice to rescore.
        workers: The number of threads.
    """

    def __init__(
        self,
        lm: Models,
        word_table: Any,
        *,
        first_pass_lm_scale: float = 0.0,
        word_penalty: float = 0.0,
        oov_penalty: float = 0.0,
        subtract: Models = (),
        subtract_scale: float = 0.3,
        scoring: str = "marginal",
        weights: Weights | PathLike | None = None,
        pruning: Pruning | None = None,
        workers: int | None = None,
    ) -> None:
        lms, subtracted_lms = _as_list(lm), _as_list(subtract)
        check_range("The length of `lm`", len(lms), 1)
        scorers = [ListScorer(model, scoring) for model in lms + subtracted_lms]
        if weights is None:
            scale = 1 / len(lms)
            terms = [(scale, scale * oov_penalty)] * len(lms)
            terms += [
                (-subtract_scale / len(subtracted_lms), 0.0) for _ in subtracted_lms
            ]
            weights = Weights(
                tuple(scorer.name for scorer in scorers),
                tuple(Term((i,), (1.0,), *term) for i, term in enumerate(terms)),
                first_pass_lm_scale,
                word_penalty,
                subtracted=len(subtracted_lms),
                scoring=scoring,
            )
        elif not isinstance(weights, Weights):
            weights = Weights.load(weights)
        weights = match_weights(weights, scorers[: len(lms)], scorers[len(lms) :])
        scorers = [replace(scorer, scoring=weights.scoring) for scorer in scorers]
        self.weights, self.labels = weights, as_labels(word_table)
        self.pruning = pruning or Pruning()
        self._rescorer = LatticeRescorer(
            scorers, weights, self.labels, self.pruning, workers
        )

    def rescore_with_n_best_list(
        self, lattice: Any, num_paths: int, lm_scale_list: Sequence[float]
    ) -> dict[str, Any]:
        """Rescores each utterance's true top ``num_paths`` word sequences.

        Args:
            lattice: A k2 FsaVec.
            num_paths: The most word sequences for each utterance.
            lm_scale_list: The LM scales to find the best paths for.

        Returns:
            For each key ``lm_scale_{s}``, an FsaVec with one linear path for each
            utterance, which keeps the lattice's labels and attributes.
        """
        lattice, utterances, best_labels = self._unpack(lattice)
        lists = [
            find_top_paths(utterance, self.labels, num_paths, best, by_text=False)
            for utterance, best in zip(utterances, best_labels, strict=True)
        ]
        results = self._rescorer.score_paths(lists)
        _warn_of_pruning(results)
        return self._find_best_paths(lattice, utterances, results, lm_scale_list)

    def rescore_with_whole_lattice(
        self, lattice: Any, lm_scale_list: Sequence[float] | None = None
    ) -> Any:
        """Rescores whole lattices, once for all scales.

        Args:
            lattice: A k2 FsaVec.
            lm_scale_list: The LM scales to find the best paths for, or None.

        Returns:
            What :meth:`rescore_with_n_best_list` returns. Without scales, the
            rescored lattice at scale 1, with all alignments and attributes of the
            paths that survive. Its ``lm_scores`` are the non-acoustic scores.
        """
        lattice, utterances, best_labels = self._unpack(lattice)
        compact = map(self._rescorer.compact, utterances, best_labels)
        scale = float(np.median(lm_scale_list)) if lm_scale_list else 1.0
        results = list(self._rescorer.expand(compact, scale))
        if self._rescorer.needs_sentences:
            count = self.pruning.num_paths
            lists = [
                find_distinct_paths(
                    x.lattice, count, x.rescored(self.weights, scale).score
                )
                for x in results
            ]
            exact = zip(self._rescorer.score_paths(lists), results, strict=True)
            results = [new._replace(capped=old.capped) for new, old in exact]
        if lm_scale_list is not None:
            _warn_of_pruning(results)
            return self._find_best_paths(lattice, utterances, results, lm_scale_list)
        aligned_lattices = list(map(self._align_lattice, utterances, results))
        pairs = zip(results, aligned_lattices, strict=True)
        _warn_of_pruning(
            [x._replace(capped=x.capped or was_pruned) for x, (_, was_pruned) in pairs]
        )
        return derive_fsa_vec(lattice, [derived for derived, _ in aligned_lattices])

    def _unpack(self, lattice: Any) -> tuple[Any, list[Lattice], list[np.ndarray]]:
        lattice = top_sort_fsa_vec(lattice)
        has_graph_scores = self.labels.kind == "word" and not self.labels.are_characters
        is_replaced = self.weights.first_pass_lm_scale != 1 and lattice.num_arcs
        if has_graph_scores and is_replaced and not hasattr(lattice, "lm_scores"):
            raise LwrnnlmError(
                "The lattice has no lm_scores, so the first pass's LM would count "
                "twice. Before decoding, and after any scaling, set graph.lm_scores = "
                "graph.scores.clone(). Or pass `first_pass_lm_scale=1` to keep that LM."
            )
        return lattice, unpack_fsa_vec(lattice), find_best_path_labels(lattice)

    def _rescore_arcs(self, result: ExpandedLattice, scale: float) -> Acceptor:
        """Returns the new totals, with the second pass's part as ``lm_score``."""
        words = result.rescored(self.weights, scale)
        added = self.weights.to_score_weights(scale).compute_total(result.features)
        return words._replace(lm_score=np.zeros(len(words.score)) + added)

    def _find_best_paths(
        self,
        lattice: Any,
        utterances: list[Lattice],
        results: list[ExpandedLattice],
        scales: Sequence[float],
    ) -> dict[str, Any]:
        def align_best_path(
            utterance: Lattice, result: ExpandedLattice, scale: float
        ) -> DerivedAcceptor | None:
            if result.lattice.failed:
                return None
            words = self._rescore_arcs(result, scale)
            arcs = find_best_path(words)
            path = build_linear_acceptor(*(x[arcs] for x in words[2:]))
            path = _restore_labels(path, result)
            return restrict_alignments(
                utterance, path, self.weights.first_pass_lm_scale
            )

        paths = {}
        for scale in scales:
            check_range("An LM scale", scale, -1e6, 1e6)
            pairs = zip(utterances, results, strict=True)
            alignments = derive_fsa_vec(
                lattice, [align_best_path(*pair, scale) for pair in pairs]
            )
            paths[f"lm_scale_{scale}"] = find_shortest_paths(alignments)
        return paths

    def _align_lattice(
        self, utterance: Lattice, result: ExpandedLattice
    ) -> tuple[DerivedAcceptor | None, bool]:
        """Returns one rescored lattice, and whether it was pruned to ``max_arcs``."""
        if result.lattice.failed:
            return None, False
        words = _restore_labels(self._rescore_arcs(result, 1.0), result)
        branches = min(16 * len(words.label), MAX_PATHS)
        while True:
            kept, floor = determinize(words, branches)
            max_arcs = self.pruning.max_arcs if branches > 1 else NO_LIMIT
            if derived := restrict_alignments(
                utterance, kept, self.weights.first_pass_lm_scale, max_arcs
            ):
                return derived, floor > -np.inf
            branches = max(1, min(branches, len(kept.label)) // 4)


def _restore_labels(words: Acceptor, result: ExpandedLattice) -> Acceptor:
    """Replaces words by the first pass's labels."""
    spellings = result.lattice.spellings
    rows = Ragged.from_rows(spellings).take(words.label % len(spellings))
    return replace_labels(words, rows)


def _warn_of_pruning(results: Sequence[ExpandedLattice]) -> None:
    failed = sum(result.lattice.failed for result in results)
    warn_of_pruning("This batch", len(results), failed, sum(x.capped for x in results))
