"""A hash table from UTF-8 words to ids that kernels can use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lwrnnlm_plugin.core.jit import leaf, native, prefetch, select_branchless
from lwrnnlm_plugin.text.octets import extract_leading_word, load_padded_octet

NEWLINE = 10
SPACE = 32
QUEUE = 256
# Columns of a queue: the key, the first slot to probe, the span in the text, and one
# for the caller.
_LOW, _HIGH, _SLOT, _START, _END, TAG = range(6)

# The second half of a hashed key. No word's bytes can equal it.
_HASHED = 1
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class WordHashTable(NamedTuple):
    """Concatenated words, and a hash index of them.

    Attributes:
        word_bytes: The words in UTF-8, each followed by a space.
        starts: The offset of each word in ``word_bytes``, and then the end offset.
        keys: Two int64 for each word: its bytes, or a hash if they do not fit.
        counts: How often each word was read.
        slots: Open addressing; an id, or -1. Its size is a power of two.
        size: One element: the number of words.
    """

    word_bytes: np.ndarray
    starts: np.ndarray
    keys: np.ndarray
    counts: np.ndarray
    slots: np.ndarray
    size: np.ndarray


@leaf
def is_space(byte: int) -> bool:
    """Returns whether ``str.split`` splits on this ASCII character."""
    return (byte <= SPACE) & ((0x1F0003E00 >> (byte & 63)) & 1 == 1)


@leaf
def _equals_word(table: WordHashTable, word: Any, text: np.ndarray) -> bool:
    first = table.starts[word]
    is_equal = table.starts[word + 1] - first == len(text) + 1
    offset = 0
    while is_equal and offset < len(text):
        is_equal = table.word_bytes[first + offset] == text[offset]
        offset += 1
    return is_equal


def create_queue() -> np.ndarray:
    """Returns a queue for pending word lookups. Each thread needs its own.

    Queueing a word prefetches its slot, so that the cache misses overlap.
    """
    return np.empty((QUEUE, 6), np.int64)


@leaf
def queue_word(
    table: WordHashTable, text: np.ndarray, start: int, entry: np.ndarray
) -> int:
    """Puts the word at ``start`` in a row of a queue, and returns its end offset."""
    low, size = extract_leading_word(load_padded_octet(text, start))
    high, high_size = extract_leading_word(load_padded_octet(text, start + 8))
    high = np.uint64(select_branchless(size == 8, high, 0))
    end = start + size + select_branchless(size == 8, high_size, 0)
    if not is_space(text[np.uint64(end)]):
        low, high = low + high * _MULTIPLIER, np.uint64(_HASHED)
        while not is_space(text[end]):
            low = (low ^ np.uint64(text[end]) ^ (low >> np.uint64(29))) * _MULTIPLIER
            end += 1
    hash_value = (low + high * _MULTIPLIER) * _MULTIPLIER
    hash_value = (hash_value ^ (hash_value >> np.uint64(32))) * _MULTIPLIER
    slot = np.int64(hash_value >> np.uint64(32)) & (len(table.slots) - 1)
    prefetch(table.slots, slot)
    entry[_LOW], entry[_HIGH], entry[_SLOT] = low, high, slot
    entry[_START], entry[_END] = start, end
    return end


@leaf
def prefetch_queued(
    table: WordHashTable, queue: np.ndarray, by_word: np.ndarray
) -> None:
    """Prefetches the keys of queued words, and their entries in ``by_word``."""
    for i in range(len(queue)):
        word = table.slots[np.uint64(queue[i, _SLOT])]
        prefetch(table.keys, 2 * word)
        prefetch(by_word, word)


@leaf
def find_slot(table: WordHashTable, text: np.ndarray, entry: np.ndarray) -> Any:
    """Returns the slot of a queued word, which holds -1 if the word is new."""
    low, high, slot = entry[_LOW], entry[_HIGH], np.uint64(entry[_SLOT])
    while table.slots[slot] >= 0:
        word = np.uint32(table.slots[slot])
        if (table.keys[word, 0] == low) & (table.keys[word, 1] == high) and (
            high != _HASHED
            or _equals_word(table, word, text[entry[_START] : entry[_END]])
        ):
            break
        slot = (slot + np.uint64(1)) & np.uint64(len(table.slots) - 1)
    return slot


@leaf
def _add_word(table: WordHashTable, text: np.ndarray, entry: np.ndarray) -> int:
    word, length = table.size[0], entry[_END] - entry[_START]
    first = table.starts[word]
    for i in range(length):
        table.word_bytes[first + i] = text[entry[_START] + i]
    table.word_bytes[first + length], table.starts[word + 1] = SPACE, first + length + 1
    table.keys[word, 0], table.keys[word, 1] = entry[_LOW], entry[_HIGH]
    table.size[0] += 1
    return word


@native
def _intern(
    table: WordHashTable,
    text: np.ndarray,
    queue: np.ndarray,
    ids: np.ndarray,
    position: int,
    size: int,
) -> tuple[int, int]:
    """Appends the ids of ``text[position:]`` to ``ids[:size]``, up to a full table."""
    while position < len(text):
        offset, id_index, count = position, size, 0
        while offset < len(text) and count < QUEUE:
            if not is_space(text[offset]):
                offset = queue_word(table, text, offset, queue[count])
                queue[count, TAG] = id_index
                id_index, count = id_index + 1, count + 1
            ids[id_index] = -1
            id_index += text[offset] == NEWLINE
            offset += 1
        end = table.starts[table.size[0]] + offset - position
        if table.size[0] + count > len(table.keys) or end > len(table.word_bytes):
            break
        prefetch_queued(table, queue[:count], table.counts)
        for i in range(count):
            slot = find_slot(table, text, queue[i])
            if table.slots[slot] < 0:
                table.slots[slot] = _add_word(table, text, queue[i])
            ids[queue[i, TAG]] = word = table.slots[slot]
            table.counts[np.uint32(word)] += 1
        position, size = offset, id_index
    return position, size


class Interner:
    """Assigns ids to words in the order of their first occurrence.

    Args:
        words: The initial words.
        capacity: The expected number of further words.
    """

    def __init__(self, words: Sequence[str] = (), capacity: int = 0) -> None:
        self._reallocate(" ".join([*words, ""]).encode(), QUEUE + len(words) + capacity)

    def _reallocate(self, word_bytes: bytes | np.ndarray, capacity: int) -> None:
        self.table = WordHashTable(
            np.empty(len(word_bytes) + 16 * capacity, np.uint8),
            np.zeros(capacity + 1, np.int64),
            np.empty((capacity, 2), np.int64),
            np.zeros(capacity, np.int32),
            np.full(1 << (3 * capacity).bit_length(), -1, np.int32),
            np.zeros(1, np.int64),
        )
        if len(word_bytes):
            self.encode(word_bytes)

    def encode(self, block: bytes | np.ndarray) -> np.ndarray:
        """Returns ids for a block that ends in white space, with -1 per line end."""
        text = np.frombuffer(block, np.uint8)
        ids, queue = np.empty(len(text) + 1, np.int32), create_queue()
        offset, size = _intern(self.table, text, queue, ids, 0, 0)
        while offset < len(text):
            counts = self.get_counts()
            self._reallocate(self.get_word_bytes(), 4 * len(self.table.keys))
            self.table.counts[: len(counts)] = counts
            offset, size = _intern(self.table, text, queue, ids, offset, size)
        return ids[:size].copy()

    def merge(self, other: Interner) -> np.ndarray:
        """Adds the words and counts of ``other``, and returns their ids here."""
        ids = self.encode(other.get_word_bytes())
        self.table.counts[ids] += other.get_counts() - 1
        return ids

    def get_word_bytes(self) -> np.ndarray:
        """Returns the words so far, each followed by a space."""
        return self.table.word_bytes[: self.table.starts[self.table.size[0]]]

    def get_counts(self) -> np.ndarray:
        """Returns how often each word was read."""
        return self.table.counts[: self.table.size[0]]

    def words(self) -> list[str]:
        """Returns the words so far, by id."""
        return self.get_word_bytes().tobytes().decode().split(" ")[:-1]
