"""k2's pruned CTC search through HLG."""

from __future__ import annotations

from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from lwrnnlm_plugin.core.errors import create_file_error
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.symbols import FINAL
from lwrnnlm_plugin.fst.fsa import Fsa, pack_arcs
from lwrnnlm_plugin.graphs.lang import Lang
from lwrnnlm_plugin.hypotheses.k2_lattices import compute_arc_splits
from lwrnnlm_plugin.hypotheses.lattice_store import Lattice
from lwrnnlm_plugin.search.k2_search import Beams, Inputs, Search


def select_search_frames(log_probs: np.ndarray, margin: float) -> np.ndarray:
    """Returns the frame indices that remain after merging runs of confident frames.

    A frame is confident if its best token exceeds the second by ``margin``. The first
    frame of each run is kept, so tokens keep their start times.
    """
    best_tokens = log_probs.argmax(axis=1)
    top_scores = np.partition(log_probs, -2, axis=1)
    is_confident = top_scores[:, -1] - top_scores[:, -2] >= margin
    is_repeat = (
        is_confident[1:] & is_confident[:-1] & (best_tokens[1:] == best_tokens[:-1])
    )
    return np.flatnonzero(np.append(True, ~is_repeat)).astype(np.int32)


class CtcSearch(Search):
    """Searches an HLG, given (frames, tokens) log-probabilities."""

    def __init__(self, path: PathLike, lang: Lang) -> None:
        super().__init__(path, lang)
        if not self._has_blanks:
            raise create_file_error(
                path,
                None,
                'this graph has no CTC blanks. Compile it with `graph="HLG"`, or '
                'decode with a transducer and `head="transducer"`.',
            )

    def _build_fsa(self) -> None:
        arc_ids = np.arange(len(self._graph.arcs), dtype=np.int32)
        self._fsa = self._to_fsa(self._graph.arcs, arc_ids)
        vars(self).pop("_partial_fsa", None)

    def _select_frames(self, output: np.ndarray, margin: float) -> np.ndarray:
        return select_search_frames(output, margin)

    @cached_property
    def _partial_fsa(self) -> Any:
        """The graph with every state final, which k2 1.23 has no option for."""
        arcs, final_state = self._graph.arcs, self._graph.num_states - 1
        non_final = np.flatnonzero(arcs[:, 2] != FINAL).astype(np.int32)
        arcs = np.concatenate(
            [arcs[non_final], pack_arcs(np.arange(final_state), final_state, FINAL, 0)]
        )
        # The new arcs copy the output labels, [-1], of an existing final arc.
        final_arc = np.argmax(self._graph.arcs[:, 2] == FINAL)
        arc_ids = np.pad(non_final, (0, final_state), constant_values=final_arc)
        arcs[len(non_final) :, 3] = self._graph.arcs[final_arc, 3]
        order = np.argsort(arcs[:, 0], kind="stable")
        return self._to_fsa(arcs[order], arc_ids[order])

    def _search_batch(
        self, inputs: Inputs, beams: Beams, partial: bool = False
    ) -> list[Lattice]:
        import torch

        joined = np.concatenate([log_probs[frames] for log_probs, frames in inputs])
        lengths = np.array([len(frames) for _, frames in inputs])
        segments = np.stack([0 * lengths, np.cumsum(lengths) - lengths, lengths], 1)
        fsa_vec = self._k2.intersect_dense_pruned(
            self._partial_fsa if partial else self._fsa,
            self._k2.DenseFsaVec(
                torch.from_numpy(joined)[None], torch.from_numpy(segments).int()
            ),
            search_beam=beams.search_beam,
            output_beam=beams.output_beam,
            min_active_states=beams.min_active_states,
            max_active_states=beams.max_active_states,
        )
        arcs, arc_ids = fsa_vec.arcs.values().numpy().copy(), fsa_vec.arc_ids.numpy()
        arcs.view(np.float32)[:, 3] -= self._graph.scores[arc_ids]
        arc_splits = compute_arc_splits(fsa_vec).tolist()
        lattices = []
        for (start, stop), (_, frames) in zip(
            pairwise(arc_splits), inputs, strict=True
        ):
            # A failed search can leave arcs behind, though none of them is final.
            rows = slice(
                start, stop if stop > start and arcs[stop - 1, 2] == FINAL else start
            )
            graph = Fsa(arcs[rows], self._graph.aux_labels.take(arc_ids[rows]))
            lattices.append(
                Lattice.from_acoustic_scores(
                    graph, self._graph_scores[arc_ids[rows]], frames
                )
            )
        return lattices
