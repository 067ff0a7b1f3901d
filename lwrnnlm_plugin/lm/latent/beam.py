"""Kernels of the beam search over latent histories that marginal scoring runs."""

from typing import Any

import numpy as np

from lwrnnlm_plugin.core.jit import hash_splitmix64, kernel


@kernel
def expand_histories(
    words: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pairs history ``i`` with every shortlist entry of ``words[i]``.

    Returns:
        The history and the shortlist entry of each pair, and the offset of each
        history's first pair.
    """
    offsets = np.zeros(len(words) + 1, np.int64)
    for i in range(len(words)):
        offsets[i + 1] = offsets[i] + starts[words[i] + 1] - starts[words[i]]
    histories = np.empty(offsets[-1], np.int64)
    entries = np.empty(offsets[-1], np.int64)
    for i in range(len(words)):
        for extension in range(offsets[i], offsets[i + 1]):
            histories[extension] = i
            entries[extension] = starts[words[i]] + extension - offsets[i]
    return histories, entries, offsets


@kernel
def prune_beam(
    arc_offsets: np.ndarray,
    merge_keys: np.ndarray,
    offsets: np.ndarray,
    latent: np.ndarray,
    mass: np.ndarray,
    beam: int,
    floor: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merges and prunes the extensions of each arc, which gives its next beam.

    An arc is one pair of a state and an observed word. Extensions with the same latent
    word and merge key are summed, and continue from the history with the most mass.

    Args:
        arc_offsets: Arc ``a`` has the histories ``arc_offsets[a]`` up to
            ``arc_offsets[a + 1]``.
        merge_keys: Each history's merge key.
        offsets: Under instance ``t``, history ``i`` has the extensions
            ``offsets[t, i]`` up to ``offsets[t, i + 1]``.
        latent: Each extension's latent word.
        mass: Its probability, joint with the observed word.
        beam: The maximum number of extensions to keep for an arc.
        floor: The minimum weight to keep, relative to the arc's best.

    Returns:
        The weights (0 if unused), source histories and latent words of the extensions
        that are kept, each as (arcs, beam).
    """
    arc_count = len(arc_offsets) - 1
    weights = np.zeros((arc_count, beam))
    sources = np.zeros((arc_count, beam), np.int64)
    latent_words = np.zeros((arc_count, beam), np.int32)
    max_extensions = 1
    for arc in range(arc_count):
        first, end, count = arc_offsets[arc], arc_offsets[arc + 1], 0
        for instance in range(len(offsets)):
            count += offsets[instance, end] - offsets[instance, first]
        max_extensions = max(max_extensions, count)
    slot_count = 2
    while slot_count < 2 * max_extensions:
        slot_count *= 2
    slots, mask = np.full(slot_count, -1, np.int64), slot_count - 1
    # For each group of extensions, `group` holds its key, hash slot and best history,
    # and `sums` its total and best mass.
    group, sums = np.empty((max_extensions, 3), np.int64), np.empty((max_extensions, 2))
    for arc in range(arc_count):
        group_count = 0
        for instance in range(len(offsets)):
            for i in range(arc_offsets[arc], arc_offsets[arc + 1]):
                for extension in range(offsets[instance, i], offsets[instance, i + 1]):
                    key = (np.int64(merge_keys[i]) << 32) | latent[extension]
                    slot: Any = np.int64(hash_splitmix64(key) & np.uint64(mask))
                    while slots[slot] >= 0 and group[slots[slot], 0] != key:
                        slot = (slot + 1) & mask
                    if slots[slot] < 0:
                        slots[slot] = group_count
                        group[group_count, 0], group[group_count, 1] = key, slot
                        sums[group_count, 0], sums[group_count, 1] = 0.0, -1.0
                        group_count += 1
                    g = slots[slot]
                    sums[g, 0] += mass[extension]
                    if mass[extension] > sums[g, 1]:
                        sums[g, 1], group[g, 2] = mass[extension], i
        threshold = 0.0
        for g in range(group_count):
            slots[group[g, 1]] = -1
            threshold = max(threshold, floor * sums[g, 0])
        kept_count = 0
        for g in range(group_count):
            weight = max(sums[g, 0], 1e-300)
            if weight < threshold or weight <= weights[arc, -1]:
                continue
            rank = min(kept_count, beam - 1)
            while rank and weights[arc, rank - 1] < weight:
                weights[arc, rank] = weights[arc, rank - 1]
                sources[arc, rank] = sources[arc, rank - 1]
                latent_words[arc, rank] = latent_words[arc, rank - 1]
                rank -= 1
            weights[arc, rank], sources[arc, rank] = weight, group[g, 2]
            latent_words[arc, rank] = group[g, 0] & 0xFFFFFFFF
            kept_count += 1
    return weights, sources, latent_words
