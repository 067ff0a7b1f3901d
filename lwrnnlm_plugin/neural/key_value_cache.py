"""A Transformer's keys and values, stored once for each prefix of its histories."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

# The slot before the start of every sentence. It is its own parent, and holds zeros.
ROOT_SLOT = 0


class CacheEntry:
    """One token's slot in a cache. It is freed when no state refers to the token.

    Attributes:
        cache: The cache that the slot belongs to.
        slot: The token's index in the cache.
        parent: The previous token's entry, which this reference keeps allocated.
    """

    __slots__ = ("cache", "parent", "slot")

    def __init__(
        self, cache: KeyValueCache, slot: int, parent: CacheEntry | None
    ) -> None:
        self.cache, self.slot, self.parent = cache, slot, parent

    def __del__(self) -> None:
        self.cache.free_slots.append(self.slot)


class KeyValueCache:
    """A pool of slots that grows on demand. Callers serialize their access to it.

    Attributes:
        layers: For each layer, the (slots, 2 * hidden size) keys and values.
        free_slots: The slots that no entry holds.
    """

    def __init__(self, layer_count: int, like: Tensor) -> None:
        self.layers = [like.new_zeros(1, 2 * like.shape[1]) for _ in range(layer_count)]
        self.free_slots: list[int] = []
        self._parent_slots = np.full(1, ROOT_SLOT)

    def _grow(self, slot_count: int) -> None:
        size = len(self._parent_slots)
        extra = max(slot_count, size // 2)
        for index, layer in enumerate(self.layers):
            self.layers[index] = torch.nn.functional.pad(layer, (0, 0, 0, extra))
        self._parent_slots = np.pad(self._parent_slots, (0, extra))
        self.free_slots.extend(range(size, size + extra))

    def extend_entries(
        self, parents: np.ndarray, max_length: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Allocates an entry after each of ``parents``, where None is the root.

        Returns:
            The entries, and the (batch, length) slots of their histories, from the new
            token backwards. Shorter histories are padded with :data:`ROOT_SLOT`.
        """
        if len(self.free_slots) < len(parents):
            self._grow(len(parents))
        entries = np.empty(len(parents), object)
        entries[:] = [CacheEntry(self, self.free_slots.pop(), x) for x in parents]
        columns = [np.array([entry.slot for entry in entries])]
        self._parent_slots[columns[0]] = [x.slot if x else ROOT_SLOT for x in parents]
        while len(columns) < max_length:
            if not (previous := self._parent_slots[columns[-1]]).any():
                break
            columns.append(previous)
        return entries, np.stack(columns, axis=1)
