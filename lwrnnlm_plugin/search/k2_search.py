"""The base of the k2 searches: beams, batching and retries."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lwrnnlm_plugin.core.errors import check_range, create_file_error
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.fst.fsa import Fsa, import_k2
from lwrnnlm_plugin.fst.k2_files import read_graph
from lwrnnlm_plugin.fst.shortest_path import find_best_arcs
from lwrnnlm_plugin.graphs.lang import Lang
from lwrnnlm_plugin.graphs.weights import GraphWeights, classify_labels
from lwrnnlm_plugin.hypotheses.lattice_store import PARTIAL, WIDENED, Lattice
from lwrnnlm_plugin.text.word_fragments import join_spelled

# For each utterance: the acoustic model's output, and the frames to search.
Inputs = list[tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Beams:
    """The pruning settings of a search. All but ``skip_margin`` are passed to k2.

    Attributes:
        search_beam: Prunes partial paths that are this far below the best.
        output_beam: Lattices keep the complete paths within this distance of the best.
        min_active_states: For CTC, the beam widens in a frame with fewer states.
        max_active_states: The beam narrows in a frame with more states.
        skip_margin: For CTC, consecutive frames in which the same token exceeds all
            others by this log probability are searched as one frame.
        max_contexts: For a transducer, the maximum number of token histories in a
            frame.
    """

    search_beam: float = 14.0
    output_beam: float = 8.0
    min_active_states: int = 20
    max_active_states: int = 500
    skip_margin: float = 5.0
    max_contexts: int = 16

    def __post_init__(self) -> None:
        check_range("`search_beam`", self.search_beam, 0.1, 1000)
        check_range("`output_beam`", self.output_beam, 0.1, 1000)
        check_range("`min_active_states`", self.min_active_states, 0)
        check_range("`max_active_states`", self.max_active_states, 1, 10**6)
        check_range("`skip_margin`", self.skip_margin, 0)
        check_range("`max_contexts`", self.max_contexts, 1, 10**6)


def _has_blank_arc(graph: Fsa, blank_id: int) -> bool:
    """Returns whether a CTC blank leaves the start state, as in HLG and not in LG."""
    rows = np.flatnonzero((graph.arcs[:, 0] == 0) & (graph.arcs[:, 2] == blank_id))
    if blank_id:
        # In LG this label is token 0, whose arcs are never self-loops without a score
        # or a word.
        rows = rows[(graph.arcs[rows, 1] == 0) & (graph.scores[rows] == 0)]
        splits = graph.aux_labels.splits
        rows = rows[splits[rows] == splits[rows + 1]]
    return bool(len(rows))


class Search(ABC):
    """A search through one decoding graph."""

    _max_batch_frames = 8000

    def __init__(self, path: PathLike, lang: Lang) -> None:
        self._k2 = import_k2("Decoding with a graph")
        graph, attributes = read_graph(path)
        labels = graph.arcs[:, 2]
        self._has_blanks = _has_blank_arc(graph, lang.symbol_table.blank_id)
        if (
            attributes.get("words_checksum", lang.checksum) != lang.checksum
            or graph.aux_labels.values.max() >= len(lang.words)
            or labels.max() >= len(lang.tokens)
        ):
            raise create_file_error(
                path,
                None,
                f"this graph was not compiled with the tables in {lang.directory}. "
                "Pass the `lang_dir` that it was compiled with, or compile it again.",
            )
        self._path, self._graph, self._graph_scores = path, graph, graph.scores.copy()
        self._label_classes = classify_labels(lang.words)
        self._blank_id = lang.symbol_table.blank_id
        self._weights, self._fsa = GraphWeights(), None

    @abstractmethod
    def _build_fsa(self) -> None:
        """Builds ``_fsa`` from the graph's current scores."""

    @abstractmethod
    def _search_batch(
        self, inputs: Inputs, beams: Beams, partial: bool = False
    ) -> list[Lattice]:
        """Searches a batch, longest first. With ``partial``, any state may be final."""

    def _select_frames(self, output: np.ndarray, margin: float) -> np.ndarray:
        return np.arange(len(output), dtype=np.int32)

    def _to_fsa(self, arcs: np.ndarray, arc_ids: np.ndarray) -> Any:
        import torch

        try:
            fsa = self._k2.Fsa(torch.from_numpy(arcs))
        except (RuntimeError, ValueError):
            raise create_file_error(
                self._path, None, "k2 rejects this graph. Compile it again."
            ) from None
        fsa.arc_ids = torch.from_numpy(arc_ids)
        return fsa

    def decode(
        self, outputs: Sequence[np.ndarray], weights: GraphWeights, beams: Beams
    ) -> list[Lattice]:
        """Returns a lattice with at least one path for each array of frames.

        The lattices have acoustic scores only, until their ``apply_weights`` method is
        called. An utterance that reaches no final state is searched again, with all its
        frames and wider beams. If that fails too, every state counts as final.
        """
        if self._fsa is None or weights != self._weights:
            graph, self._weights = self._graph, weights
            graph.scores[:] = weights.apply(
                self._graph_scores, graph.aux_labels, self._label_classes
            )
            self._build_fsa()
        frames = [self._select_frames(output, beams.skip_margin) for output in outputs]
        lattices: dict[int, Lattice] = {}
        pending = sorted(range(len(outputs)), key=lambda i: len(frames[i]))
        while pending:
            batch_size = max(1, self._max_batch_frames // len(frames[pending[-1]]))
            batch, pending = pending[-batch_size:][::-1], pending[:-batch_size]
            inputs = [(outputs[i], frames[i]) for i in batch]
            lattices.update(zip(batch, self._search_batch(inputs, beams), strict=True))
        results = (
            lattices[i] if len(lattices[i].graph_scores) else self._retry(output, beams)
            for i, output in enumerate(outputs)
        )
        return [result._replace(blank_id=self._blank_id) for result in results]

    def _retry(self, output: np.ndarray, beams: Beams) -> Lattice:
        inputs = [(output, np.arange(len(output), dtype=np.int32))]
        wider_beams = replace(
            beams,
            search_beam=min(1000, 2 * beams.search_beam),
            min_active_states=min(10**5, 4 * beams.min_active_states),
            max_active_states=min(10**6, 4 * beams.max_active_states),
            max_contexts=min(10**6, 4 * beams.max_contexts),
        )
        (lattice,) = self._search_batch(inputs, wider_beams)
        if len(lattice.graph_scores):
            return lattice._replace(outcome=WIDENED)
        (lattice,) = self._search_batch(inputs, beams, partial=True)
        return lattice._replace(outcome=PARTIAL)


def decode_best_path(lattice: Fsa, words: Sequence[str]) -> str:
    """Returns the text of a lattice's best path, given each output label's symbol."""
    if not len(lattice.arcs):
        return ""
    labels = lattice.aux_labels.take(
        find_best_arcs(lattice.arcs, lattice.scores)
    ).values
    return " ".join(join_spelled(words[i] for i in labels[labels > 0].tolist()))
