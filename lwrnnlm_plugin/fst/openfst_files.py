"""Graphs in OpenFst's text and binary forms."""

import struct
from pathlib import Path

import numpy as np

from lwrnnlm_plugin.core.arrays import compute_row_splits
from lwrnnlm_plugin.core.files import PathLike, atomic_write
from lwrnnlm_plugin.core.symbols import FINAL
from lwrnnlm_plugin.fst.fsa import Fsa


def is_openfst_name(path: PathLike) -> bool:
    """Returns whether ``path`` matches ``*.fst`` or ``*.fst.txt[.gz]``."""
    suffixes = Path(path).suffixes
    return suffixes[-1:] == [".fst"] or ".txt" in suffixes[-2:]


def write_openfst(path: PathLike, graph: Fsa, label_shift: int = 0) -> None:
    """Writes a binary vector FST if the name ends in ``.fst``, and else text.

    Args:
        path: The file.
        graph: A graph with at most two words on an arc. Only the last is written:
            an arc has one output, and sherpa-onnx skips those of epsilon arcs.
        label_shift: Added to input labels. With 1, the blank is not an epsilon.
    """
    is_final = graph.arcs[:, 2] == FINAL
    final_costs = np.full(graph.num_states - 1, np.inf, np.float32)
    np.minimum.at(final_costs, graph.arcs[is_final, 0], -graph.scores[is_final])
    arcs = graph.arcs[~is_final]
    arcs[:, 2] += label_shift
    arcs.view(np.float32)[:, 3] = 0 - graph.scores[~is_final]
    words, second_words = (
        graph.get_label_column(column)[~is_final] for column in (0, 1)
    )
    words = np.where(second_words, second_words, words)
    write = _write_binary if Path(path).suffix == ".fst" else _write_text
    write(path, arcs, words, final_costs)


def _write_text(
    path: PathLike, arcs: np.ndarray, words: np.ndarray, final_costs: np.ndarray
) -> None:
    with atomic_write(path) as stream:
        for start in range(0, len(arcs), 100_000):
            rows = slice(start, start + 100_000)
            fields = np.empty((len(words[rows]), 5), object)
            fields[:, :3], fields[:, 3] = arcs[rows, :3], words[rows]
            fields[:, 4] = arcs.view(np.float32)[rows, 3]
            stream.write("%d\t%d\t%d\t%d\t%.7g\n" * len(fields) % tuple(fields.flat))
        for state in np.flatnonzero(np.isfinite(final_costs)).tolist():
            stream.write(f"{state}\t{final_costs[state]:.7g}\n")


def _write_binary(
    path: PathLike, arcs: np.ndarray, words: np.ndarray, final_costs: np.ndarray
) -> None:
    """Writes OpenFst's vector layout from arrays; its bindings add arcs one by one."""
    arc_counts = np.bincount(arcs[:, 0], minlength=len(final_costs))
    # A state is its final cost, an int64 count, and four numbers for each arc.
    body = np.zeros(3 * len(arc_counts) + 4 * len(arcs), "<i4")
    offsets = 3 * np.arange(len(arc_counts)) + 4 * compute_row_splits(arc_counts)[
        :-1
    ].astype(np.int64)
    body[offsets], body[offsets + 1] = final_costs.view(np.int32), arc_counts
    offsets = 3 * (arcs[:, 0].astype(np.int64) + 1) + 4 * np.arange(len(arcs))
    for offset, column in enumerate((arcs[:, 2], words, arcs[:, 3], arcs[:, 1])):
        body[offset:][offsets] = column
    magic, version, flags, properties, start = 2125659606, 2, 0, 3, 0
    header = struct.pack("<ii6si8s", magic, 6, b"vector", 8, b"standard")
    header += struct.pack(
        "<iiQqqq", version, flags, properties, start, len(arc_counts), 0
    )
    with atomic_write(path, "wb") as stream:
        stream.write(header)
        stream.write(body.data)
