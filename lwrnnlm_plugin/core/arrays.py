"""Ragged arrays, and the validation of index arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError


def compute_row_splits(sizes: np.ndarray) -> np.ndarray:
    """Returns the start offset of each row, followed by the sum of ``sizes``."""
    splits = np.zeros(len(sizes) + 1, np.int32)
    np.cumsum(sizes, out=splits[1:])
    return splits


def concatenate_ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns ``range(start, start + size)`` for each pair, concatenated."""
    splits = compute_row_splits(sizes)
    return np.arange(splits[-1], dtype=np.int32) + np.repeat(
        starts - splits[:-1], sizes
    )


class Ragged(NamedTuple):
    """Rows of int32: row ``i`` is ``values[splits[i] : splits[i + 1]]``."""

    splits: np.ndarray
    values: np.ndarray

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[int]]) -> Ragged:
        """Creates a ragged array from a list of rows."""
        values = np.array([value for row in rows for value in row], np.int32)
        return cls(
            compute_row_splits(np.array([len(row) for row in rows], np.int32)), values
        )

    @classmethod
    def from_labels(cls, labels: np.ndarray) -> Ragged:
        """Creates a row for each label, or for each matrix row, omitting zeros."""
        nonzero = labels != 0
        sizes = nonzero if labels.ndim == 1 else nonzero.sum(axis=1, dtype=np.int32)
        return cls(
            compute_row_splits(sizes), labels[nonzero].astype(np.int32, copy=False)
        )

    def take(self, rows: np.ndarray) -> Ragged:
        """Returns the given rows, in that order."""
        sizes = self.splits[1:][rows] - self.splits[rows]
        nonempty = np.flatnonzero(sizes)
        indices = concatenate_ranges(self.splits[rows[nonempty]], sizes[nonempty])
        return Ragged(compute_row_splits(sizes), self.values[indices])

    def row_sums(self, terms: np.ndarray) -> np.ndarray:
        """Returns each row's float32 sum of ``terms``, which has one for each value."""
        sizes = np.diff(self.splits)
        nonempty = np.flatnonzero(sizes)
        sums = np.zeros(len(sizes), np.float32)
        sums[nonempty] = np.add.reduceat(terms, self.splits[nonempty])
        return sums


def validate_ids(ids: np.ndarray, limit: int, length: int | None = None) -> np.ndarray:
    """Returns ``ids`` as contiguous int32, after checking them against ``limit``."""
    ids = np.asarray(ids)
    if ids.ndim != 1 or length not in (None, len(ids)):
        raise LwrnnlmError(
            f"`rows` and `words` must be 1-D arrays of the same length, but one has "
            f"shape {ids.shape}."
        )
    if len(ids) and (ids.min() < 0 or ids.max() >= limit):
        raise LwrnnlmError(
            f"Ids must be from 0 to {limit - 1}, but are from {ids.min()} to "
            f"{ids.max()}. Use this model's own vocabulary and states."
        )
    return np.require(ids, np.int32, ["C", "W"])
