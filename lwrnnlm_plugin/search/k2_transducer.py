"""k2's transducer search through LG, from encoder frames to lattices.

In k2, a final arc consumes a frame and loses its score, which is that of the sentence
end. The search therefore runs without final arcs, and they are added to the lattice
afterwards.
"""

from __future__ import annotations

from itertools import pairwise, starmap
from typing import Any

import numpy as np

from lwrnnlm_plugin.acoustic.transducer import Joiner
from lwrnnlm_plugin.core.errors import create_file_error
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.jit import kernel
from lwrnnlm_plugin.core.symbols import FINAL
from lwrnnlm_plugin.fst.fsa import Fsa, pack_arcs
from lwrnnlm_plugin.fst.shortest_path import compute_score_gaps
from lwrnnlm_plugin.graphs.lang import Lang
from lwrnnlm_plugin.hypotheses.k2_lattices import compute_arc_splits
from lwrnnlm_plugin.hypotheses.lattice_store import Lattice
from lwrnnlm_plugin.search.k2_search import Beams, Inputs, Search

_LOG_ZERO = -1e9
# The graph arc id of a blank.
_NO_ARC = -1


@kernel
def _locate_states(
    arcs: np.ndarray, graph_targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each lattice state's frame, or -1, and its state in the graph.

    ``graph_targets`` has the graph's state after each arc, or -1 where that stays the
    same.
    """
    state_count = arcs[:, 1].max() + 1
    state_frames = np.full(state_count, -1, np.int32)
    graph_states = np.zeros(state_count, np.int32)
    state_frames[0] = 0
    for arc in range(len(arcs)):
        source, target = arcs[arc, 0], arcs[arc, 1]
        if state_frames[source] >= 0 and arcs[arc, 2] != FINAL:
            state_frames[target] = state_frames[source] + 1
            graph_states[target] = (
                graph_states[source] if graph_targets[arc] < 0 else graph_targets[arc]
            )
    return state_frames, graph_states


class TransducerSearch(Search):
    """Searches an LG, with one token or a blank in each frame."""

    _max_batch_frames = 2500

    def __init__(self, path: PathLike, lang: Lang, joiner: Joiner) -> None:
        super().__init__(path, lang)
        if self._has_blanks:
            raise create_file_error(
                path,
                None,
                "this graph has CTC blanks, which a transducer does not use. Compile "
                'with `graph="LG"`.',
            )
        self._joiner, arcs = joiner, self._graph.arcs
        # Maps LG's labels, among which k2 takes 0 as the blank, to token ids and back.
        self._token_ids = np.array(lang.symbol_table.blank_first_ids, np.int32)
        self._final_arc_ids = np.flatnonzero(arcs[:, 2] == FINAL)
        # Of a state's final arcs, the best is assigned last.
        order = np.argsort(self._graph_scores[self._final_arc_ids])
        ranked = self._final_arc_ids[order]
        self._final_arc_by_state = np.full(self._graph.num_states, _NO_ARC, np.int32)
        self._final_arc_by_state[arcs[ranked, 0]] = ranked

    def _build_fsa(self) -> None:
        self._graph.scores[self._final_arc_ids] = _LOG_ZERO
        # k2 gives blanks the arc id 0.
        arc_ids = np.arange(1, len(self._graph.arcs) + 1, dtype=np.int32)
        self._fsa = self._to_fsa(self._graph.arcs, arc_ids)

    def _search_batch(
        self, inputs: Inputs, beams: Beams, partial: bool = False
    ) -> list[Lattice]:
        lattices = self._run_streams([encoded for encoded, _ in inputs], beams)
        arcs, arc_ids = lattices.arcs.values().numpy(), lattices.arc_ids.numpy() - 1
        spans = starmap(slice, pairwise(compute_arc_splits(lattices).tolist()))
        beam = beams.output_beam
        return [
            self._finalize_lattice(arcs[span], arc_ids[span], frames, beam, partial)
            for span, (_, frames) in zip(spans, inputs, strict=True)
        ]

    def _run_streams(self, encoded: list[np.ndarray], beams: Beams) -> Any:
        """Returns k2's lattices, each with one frame of blanks after its own."""
        import torch

        k2, joiner = self._k2, self._joiner
        config = k2.RnntDecodingConfig(
            vocab_size=joiner.vocab_size,
            decoder_history_len=joiner.context_size,
            beam=beams.search_beam,
            max_states=beams.max_active_states,
            max_contexts=beams.max_contexts,
        )
        streams = k2.RnntDecodingStreams(
            [k2.RnntDecodingStream(self._fsa) for _ in encoded], config
        )
        lengths = np.array([len(output) for output in encoded])
        frames, starts = np.concatenate(encoded), np.cumsum(lengths) - lengths
        for frame_index in range(lengths.max() + 1):
            shape, contexts = streams.get_contexts()
            stream_ids = shape.row_ids(1).numpy()
            log_probs = np.full(
                (len(stream_ids), joiner.vocab_size), _LOG_ZERO, np.float32
            )
            log_probs[:, 0] = 0
            if (is_active := lengths[stream_ids] > frame_index).any():
                log_probs[is_active] = joiner.log_probs(
                    frames[starts[stream_ids[is_active]] + frame_index],
                    joiner.predict(self._token_ids[contexts.numpy()[is_active]]),
                )[:, self._token_ids]
            streams.advance(torch.from_numpy(log_probs))
        streams.terminate_and_flush_to_streams()
        return streams.format_output((lengths + 1).tolist(), allow_partial=True)

    def _finalize_lattice(
        self,
        arcs: np.ndarray,
        arc_ids: np.ndarray,
        frames: np.ndarray,
        beam: float,
        partial: bool,
    ) -> Lattice:
        """Adds the graph's final arcs to one lattice, and prunes it to ``beam``."""
        graph, is_blank = self._graph, arc_ids == _NO_ARC
        state_frames, graph_states = _locate_states(
            arcs, np.where(is_blank, -1, graph.arcs[arc_ids, 1])
        )
        source_frames = state_frames[arcs[:, 0]]
        is_inner = (source_frames >= 0) & (source_frames < len(frames))
        arcs, arc_ids, is_blank = arcs[is_inner], arc_ids[is_inner], is_blank[is_inner]
        arcs[:, 2] = self._token_ids[arcs[:, 2]]
        totals = arcs.view(np.float32)[:, 3].copy()
        arcs.view(np.float32)[:, 3] -= np.where(is_blank, 0, graph.scores[arc_ids])

        end_states = np.flatnonzero(state_frames == len(frames))
        final_arc_ids = self._final_arc_by_state[graph_states[end_states]]
        if partial:
            final_arc_ids[final_arc_ids == _NO_ARC] = self._final_arc_ids[0]
        end_states = end_states[final_arc_ids != _NO_ARC]
        final_arc_ids = final_arc_ids[final_arc_ids != _NO_ARC]
        arcs = np.concatenate(
            [arcs, pack_arcs(end_states, len(state_frames), FINAL, 0)]
        )
        arc_ids = np.append(arc_ids, final_arc_ids)
        totals = np.append(
            totals, self._weights.lm_scale * self._graph_scores[final_arc_ids]
        )

        is_kept = np.zeros(len(arcs), bool)
        if len(end_states):
            is_kept = compute_score_gaps(arcs, totals) <= beam
        arcs, arc_ids = arcs[is_kept], arc_ids[is_kept]
        arcs[:, :2] = np.searchsorted(np.unique(arcs[:, :2]), arcs[:, :2])
        graph_scores = np.where(arc_ids == _NO_ARC, 0, self._graph_scores[arc_ids])
        # Row -1 of a Ragged begins where the last row ends, so a blank has no words.
        acoustic = Fsa(arcs, graph.aux_labels.take(arc_ids))
        return Lattice.from_acoustic_scores(acoustic, graph_scores, frames)
