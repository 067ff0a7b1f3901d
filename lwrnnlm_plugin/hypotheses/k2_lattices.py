"""Conversion between k2's lattices, on any device, and NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from lwrnnlm_plugin.core.arrays import Ragged
from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.fst.acceptor import Acceptor
from lwrnnlm_plugin.fst.fsa import Fsa, import_k2, pack_arcs
from lwrnnlm_plugin.hypotheses.lattice_store import Lattice

# One utterance's new arcs, and the index of each in the original lattice.
DerivedAcceptor = tuple[Acceptor, np.ndarray]


def _to_numpy(tensor: Any) -> np.ndarray:
    return tensor.detach().cpu().numpy()


def compute_arc_splits(lattice: Any) -> np.ndarray:
    """Returns the row splits that group the arcs of an FsaVec by utterance."""
    return _to_numpy(lattice.arcs.row_splits(2))[_to_numpy(lattice.arcs.row_splits(1))]


def _is_top_sorted(lattice: Any) -> bool:
    arcs = lattice.arcs.values()
    return bool((arcs[:, 0] < arcs[:, 1]).all())


def top_sort_fsa_vec(lattice: Any) -> Any:
    """Returns a top-sorted FsaVec, which is ``lattice`` itself if it is one."""
    k2 = import_k2("Rescoring a lattice")
    if not isinstance(lattice, k2.Fsa):
        raise LwrnnlmError(
            f"Got no lattice: `lattice` is a {type(lattice).__name__}, but must be the "
            "k2.Fsa that get_lattice or fast_beam_search returned."
        )
    if len(lattice.shape) == 2:
        lattice = k2.create_fsa_vec([lattice])
    if _is_top_sorted(lattice):
        return lattice
    lattice = k2.connect(lattice)
    arcs, splits = _to_numpy(lattice.arcs.values()), compute_arc_splits(lattice)
    if any(_has_cycle(arcs[start:stop]) for start, stop in pairwise(splits)):
        raise LwrnnlmError(
            "`lattice` has a cycle. Pass the result of decoding, not the decoding "
            "graph."
        )
    return k2.top_sort(lattice)


def _has_cycle(arcs: np.ndarray) -> bool:
    from graphlib import CycleError, TopologicalSorter

    sorter: TopologicalSorter[int] = TopologicalSorter()
    for source, target in arcs[:, :2].tolist():
        sorter.add(target, source)
    try:
        sorter.prepare()
    except CycleError:
        return True
    return False


def unpack_fsa_vec(lattice: Any) -> list[Lattice]:
    """Splits a top-sorted FsaVec into lattices, which share its memory.

    The output labels are ``aux_labels``, tensor or ragged, or else ``labels``.
    Without ``lm_scores``, all of each score counts as acoustic.
    """
    arcs = _to_numpy(lattice.arcs.values()).reshape(-1, 4)
    outputs = getattr(lattice, "aux_labels", lattice.labels)
    if hasattr(outputs, "tot_size"):
        words = Ragged(
            _to_numpy(outputs.shape.row_splits(1)), _to_numpy(outputs.values)
        )
    else:
        words = Ragged.from_labels(_to_numpy(outputs))
    lm_scores = np.zeros(len(arcs), np.float32)
    if hasattr(lattice, "lm_scores"):
        lm_scores = _to_numpy(lattice.lm_scores.float())
    scores = Fsa(arcs, words).scores
    if not (np.all(scores < np.inf) and np.isfinite(lm_scores[scores > -np.inf]).all()):
        raise LwrnnlmError(
            "The lattice has scores of NaN or +inf. Check the acoustic model's output."
        )
    lattices = []
    for start, stop in pairwise(compute_arc_splits(lattice).tolist()):
        splits = words.splits[start : stop + 1]
        aux_labels = Ragged(splits - splits[0], words.values[splits[0] : splits[-1]])
        graph = Fsa(arcs[start:stop], aux_labels)
        lattices.append(Lattice(graph, lm_scores[start:stop], np.zeros(0, np.int32)))
    return lattices


def find_shortest_paths(lattice: Any) -> Any:
    """Returns ``k2.shortest_path``, which itself fails if no utterance has an arc."""
    k2 = import_k2("Rescoring a lattice")
    return k2.shortest_path(lattice, True) if lattice.num_arcs else lattice


def find_best_path_labels(lattice: Any) -> list[np.ndarray]:
    """Returns the output labels of each path that ``k2.shortest_path`` chooses."""
    k2 = import_k2("Rescoring a lattice")
    # k2 caches its results in the Fsa, so pass it a shallow copy.
    fsa = k2.Fsa(lattice.arcs, getattr(lattice, "aux_labels", None))
    paths = unpack_fsa_vec(find_shortest_paths(fsa))
    return [
        labels[labels > 0]
        for labels in (path.graph.aux_labels.values for path in paths)
    ]


def derive_fsa_vec(lattice: Any, parts: Sequence[DerivedAcceptor | None]) -> Any:
    """Returns a new FsaVec whose arcs inherit all of ``lattice``'s attributes.

    ``scores`` and ``lm_scores`` come from ``parts``. None gives an empty FSA.
    """
    k2 = import_k2("Rescoring a lattice")
    import torch

    fsas, arc_maps, lm_scores = [], [np.zeros(0, np.int32)], [np.zeros(0, np.float32)]
    for part, offset in zip(parts, compute_arc_splits(lattice)[:-1], strict=True):
        if part is None:
            fsas.append(k2.Fsa.from_str(""))
            continue
        acceptor, arc_indices = part
        arcs = pack_arcs(
            acceptor.source, acceptor.target, acceptor.label, acceptor.score
        )
        fsas.append(k2.Fsa(torch.from_numpy(arcs)))
        arc_maps.append((arc_indices + offset).astype(np.int32))
        lm_scores.append(acceptor.lm_score.astype(np.float32))
    arc_map, new_lm_scores = (
        torch.from_numpy(np.concatenate(arrays)).to(lattice.device)
        for arrays in (arc_maps, lm_scores)
    )
    with torch.no_grad():
        fsa = k2.create_fsa_vec(fsas).to(lattice.device)
        result = k2.utils.fsa_from_unary_function_tensor(lattice, fsa.arcs, arc_map)
    result.lm_scores = new_lm_scores
    if not hasattr(result, "aux_labels"):
        result.aux_labels = result.labels.clone()
    return result
