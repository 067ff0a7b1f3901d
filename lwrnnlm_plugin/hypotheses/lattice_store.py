"""First-pass lattices, and their storage in one NumPy archive for each data set."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from lwrnnlm_plugin.core.arrays import Ragged, compute_row_splits
from lwrnnlm_plugin.core.errors import create_file_error
from lwrnnlm_plugin.core.files import PathLike, atomic_path
from lwrnnlm_plugin.fst.fsa import Fsa, import_k2, pack_arcs
from lwrnnlm_plugin.text.transcripts import read_table

ARCHIVE = "lattices.npz"
_FORMAT = 1
_INDEX = "index.json"
# Which search produced a lattice: the first, a retry with wider beams, or a last retry
# in which every state is final.
COMPLETE, WIDENED, PARTIAL = "complete", "widened", "partial"


class _ArcWeights(Protocol):
    """The part of ``GraphWeights`` that a lattice uses."""

    def apply(self, scores: np.ndarray, words: Ragged, kinds: np.ndarray, /) -> Any: ...


class Lattice(NamedTuple):
    """One utterance's top-sorted lattice.

    Attributes:
        graph: The arcs, with total scores, and their output labels.
        lm_scores: The float32 part of each arc's score that is not acoustic.
        frames: The acoustic model's frame index for each step of a path. The search
            skips frames, so the indices need not be consecutive.
        blank_id: The input label of the blank.
        graph_scores: Each arc's unweighted score in the decoding graph. Only a search
            sets it, and it is not stored.
        outcome: ``COMPLETE``, ``WIDENED`` or ``PARTIAL``. It is not stored.
    """

    graph: Fsa
    lm_scores: np.ndarray
    frames: np.ndarray
    blank_id: int = 0
    graph_scores: np.ndarray = np.zeros(0, np.float32)
    outcome: str = COMPLETE

    @classmethod
    def from_acoustic_scores(
        cls, graph: Fsa, graph_scores: np.ndarray, frames: np.ndarray
    ) -> Lattice:
        """Returns a lattice whose ``graph_scores`` have a weight of 0."""
        lm_scores = np.zeros(len(graph_scores), np.float32)
        return cls(graph, lm_scores, frames, graph_scores=graph_scores)

    @property
    def acoustic(self) -> Fsa:
        """A copy of the arcs, with acoustic scores only."""
        graph = self.graph._replace(arcs=self.graph.arcs.copy())
        graph.scores[:] -= self.lm_scores
        return graph

    def apply_weights(self, weights: _ArcWeights, label_classes: np.ndarray) -> Lattice:
        """Returns a copy whose ``lm_scores`` are the weighted ``graph_scores``.

        Args:
            weights: The LM scale and the penalties.
            label_classes: The result of ``classify_labels``.
        """
        graph = self.acoustic
        lm_scores = weights.apply(self.graph_scores, graph.aux_labels, label_classes)
        graph.scores[:] += lm_scores
        return self._replace(graph=graph, lm_scores=lm_scores)


def to_fsa_vec(lattices: Sequence[Lattice]) -> Any:
    """Returns a k2 FsaVec with ``lm_scores`` and ragged ``aux_labels``."""
    k2 = import_k2("Reading lattices")
    import torch

    def to_fsa(lattice: Lattice) -> Any:
        fields = lattice.graph.to_dict()
        if not len(lattice.lm_scores):
            # k2 rejects an empty tensor of arcs.
            fields["arcs"] = k2.Fsa.from_str("").arcs
        return k2.Fsa.from_dict(
            {**fields, "lm_scores": torch.from_numpy(lattice.lm_scores)}
        )

    return k2.create_fsa_vec([to_fsa(lattice) for lattice in lattices])


def _encode_columns(lattices: Sequence[Lattice]) -> dict[str, np.ndarray]:
    """Returns a batch as delta-encoded columns, which compress well."""
    arcs = np.concatenate([lattice.graph.arcs for lattice in lattices])
    return {
        "sizes": np.array(
            [(len(lattice.lm_scores), len(lattice.frames)) for lattice in lattices]
        ),
        "source_steps": np.diff(arcs[:, 0], prepend=0),
        "jumps": arcs[:, 1] - arcs[:, 0],
        "labels": arcs[:, 2],
        "scores": arcs.view(np.float32)[:, 3],
        "lm_scores": np.concatenate([lattice.lm_scores for lattice in lattices]),
        "word_counts": np.concatenate(
            [np.diff(lattice.graph.aux_labels.splits) for lattice in lattices]
        ),
        "words": np.concatenate(
            [lattice.graph.aux_labels.values for lattice in lattices]
        ),
        "frames": np.concatenate([lattice.frames for lattice in lattices]),
    }


def _narrow_dtype(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "f":
        return np.ascontiguousarray(array)
    return array.astype(np.min_scalar_type(-1 - int(np.abs(array).max(initial=0))))


def _decode_columns(
    load_column: Callable[[str], np.ndarray], blank_id: int
) -> list[Lattice]:
    """Inverts :func:`_encode_columns`."""
    sources = np.cumsum(load_column("source_steps"), dtype=np.int32)
    targets = sources + load_column("jumps")
    arcs = pack_arcs(sources, targets, load_column("labels"), load_column("scores"))
    splits, lm_scores = (
        compute_row_splits(load_column("word_counts")),
        load_column("lm_scores"),
    )
    words, frames = (load_column(name).astype(np.int32) for name in ("words", "frames"))
    arc_spans, frame_spans = (
        pairwise(compute_row_splits(sizes)) for sizes in load_column("sizes").T
    )
    return [
        Lattice(
            Fsa(
                arcs[start:stop],
                Ragged(
                    splits[start : stop + 1] - splits[start],
                    words[splits[start] : splits[stop]],
                ),
            ),
            lm_scores[start:stop],
            frames[frame_start:frame_stop],
            blank_id,
        )
        for (start, stop), (frame_start, frame_stop) in zip(
            arc_spans, frame_spans, strict=True
        )
    ]


@contextmanager
def write_lattices(
    directory: PathLike,
    words: Sequence[str],
    lm_scale: float,
    word_penalty: float,
    unk_penalty: float = 0.0,
    frame_shift: float | None = None,
    blank_id: int = 0,
) -> Iterator[Callable[[Sequence[str], Sequence[Lattice]], None]]:
    """Yields ``add(ids, lattices)``, and writes the archive if the block succeeds."""
    batches: list[list[str]] = []
    with (
        atomic_path(Path(directory) / ARCHIVE) as temporary_path,
        zipfile.ZipFile(
            temporary_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1
        ) as archive,
    ):

        def add(ids: Sequence[str], lattices: Sequence[Lattice]) -> None:
            for name, array in _encode_columns(lattices).items():
                with archive.open(f"{len(batches)}/{name}.npy", "w") as member:
                    np.save(member, _narrow_dtype(array), allow_pickle=False)
            batches.append(list(ids))

        yield add
        index = {
            "format": _FORMAT,
            "lm_scale": lm_scale,
            "word_penalty": word_penalty,
            "unk_penalty": unk_penalty,
            "frame_shift": frame_shift,
            "blank_id": blank_id,
            "batches": batches,
            "words": list(words),
        }
        archive.writestr(_INDEX, json.dumps(index))


class StoredLattices:
    """The lattices of one speech set, read a batch at a time.

    Attributes:
        words: The symbol of each output label.
        lm_scale: The factor on the graph's scores within ``lm_scores``.
        word_penalty: Subtracted from ``lm_scores`` for each word, including ``<unk>``.
        unk_penalty: Also subtracted for each ``<unk>``.
        frame_shift: Seconds for each frame of the acoustic model, if known.
        blank_id: The input label of the blank.
        ids: All utterances, in the order of the batches.
        references: Each utterance's transcript, or None if the set has none.
    """

    def __init__(self, directory: PathLike) -> None:
        self._file = Path(directory) / ARCHIVE
        if not self._file.is_file():
            raise create_file_error(
                directory,
                None,
                f"there is no {ARCHIVE} here. Use one data set's directory from "
                "`lwrnnlm decode`, which stored its lattices.",
            )
        with self._open_archive() as archive:
            index = json.loads(archive.read(_INDEX))
            if index["format"] != _FORMAT:
                raise ValueError(f"it has format {index['format']}, not {_FORMAT}")
            self.words: list[str] = index["words"]
            self.lm_scale: float = index["lm_scale"]
            self.word_penalty: float = index["word_penalty"]
            self.unk_penalty: float = index["unk_penalty"]
            self.frame_shift: float | None = index["frame_shift"]
            self.blank_id: int = index.get("blank_id", 0)
            self._batches: list[list[str]] = index["batches"]
        self.ids = [utterance_id for ids in self._batches for utterance_id in ids]
        references = Path(directory) / "ref.txt"
        self.references = read_table(references) if references.exists() else None

    @contextmanager
    def _open_archive(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self._file) as archive:
                yield archive
        except MemoryError:
            raise
        except Exception as error:
            # A damaged archive makes zipfile and NumPy raise errors of many kinds.
            raise create_file_error(
                self._file, None, f"this file cannot be read ({error}). Decode again."
            ) from None

    def batch(self, index: int) -> tuple[list[str], list[Lattice]]:
        """Returns the ids and lattices of one batch, as arrays. It needs no k2."""
        with self._open_archive() as archive:
            return self._batches[index], _decode_columns(
                lambda name: np.load(archive.open(f"{index}/{name}.npy")),
                self.blank_id,
            )

    @property
    def num_batches(self) -> int:
        """The number of batches."""
        return len(self._batches)

    def batches(self) -> Iterator[tuple[list[str], Any]]:
        """Yields utterance ids with their k2 FsaVec.

        As in icefall, ``scores`` is the total, ``lm_scores`` is all of it that is
        not acoustic, ``labels`` are tokens and ``aux_labels`` are words.
        """
        for ids, lattices in map(self.batch, range(self.num_batches)):
            yield ids, to_fsa_vec(lattices)

    @cached_property
    def frames(self) -> dict[str, np.ndarray]:
        """Each utterance's :attr:`Lattice.frames`."""
        return {
            utterance_id: lattice.frames
            for ids, lattices in map(self.batch, range(self.num_batches))
            for utterance_id, lattice in zip(ids, lattices, strict=True)
        }


def read_lattices(folder: PathLike) -> StoredLattices:
    """Opens the lattices that :func:`decode` wrote for one data set.

    Args:
        folder: The data set's directory, which contains ``lattices.npz``.
    """
    return StoredLattices(folder)
