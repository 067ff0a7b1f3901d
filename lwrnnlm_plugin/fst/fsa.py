"""A k2 graph as plain arrays, which can be built and read without k2 or torch."""

from __future__ import annotations

from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from lwrnnlm_plugin.core.arrays import Ragged
from lwrnnlm_plugin.core.errors import import_optional


def import_k2(purpose: str) -> ModuleType:
    """Imports k2, or raises an error with installation instructions."""
    return import_optional(
        "k2", purpose, "Install the k2 build that was made for your version of torch."
    )


class Fsa(NamedTuple):
    """A weighted transducer in k2's layout.

    State 0 is initial. The last state is final, and arcs into it have label -1.

    Attributes:
        arcs: int32 rows of source, destination, label and the bits of a float32
            natural-log score, sorted by source.
        aux_labels: Each arc's output labels. A final arc has -1.
    """

    arcs: np.ndarray
    aux_labels: Ragged

    @property
    def scores(self) -> np.ndarray:
        """The arcs' scores, as a view."""
        return self.arcs.view(np.float32)[:, 3]

    @property
    def num_states(self) -> int:
        """The number of states, the final one included."""
        return int(self.arcs[:, :2].max(initial=-1)) + 1

    def get_label_column(self, column: int) -> np.ndarray:
        """Returns each arc's output label at index ``column``, or 0 if it has none."""
        splits, values = self.aux_labels
        words = np.zeros(len(self.arcs), np.int32)
        rows = np.flatnonzero(np.diff(splits) > column)
        words[rows] = values[splits[rows] + column]
        return words

    def to_dict(self) -> dict[str, Any]:
        """Returns what ``k2.Fsa.from_dict`` takes. It shares this graph's memory."""
        k2 = import_k2("A graph with ragged labels")
        import torch

        splits, values = map(torch.from_numpy, self.aux_labels)
        shape = k2.ragged.create_ragged_shape2(splits, None, len(values))
        words = k2.RaggedTensor(shape, values)
        return {"arcs": torch.from_numpy(self.arcs), "aux_labels": words}


def pack_arcs(source: Any, target: Any, label: Any, score: Any) -> np.ndarray:
    """Returns rows for :attr:`Fsa.arcs` from columns. A scalar fills its column."""
    columns = np.broadcast_arrays(source, target, label, score)
    arcs = np.empty((columns[0].size, 4), np.int32)
    for i in range(3):
        arcs[:, i] = columns[i].ravel()
    arcs.view(np.float32)[:, 3] = columns[3].ravel()
    return arcs


def argsort_arcs(arcs: np.ndarray) -> np.ndarray:
    """Returns the order of ``k2.arc_sort``: by source, label (-1 last), destination."""
    keys = arcs[:, 0].astype(np.int64) << 32 | arcs[:, 2].view(np.uint32)
    return np.lexsort((arcs[:, 1], keys))
