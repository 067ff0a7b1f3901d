"""Memory budgets, with temporary files for the arrays that exceed them."""

from __future__ import annotations

import mmap
import os
import re
import resource
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.core.jobs import get_worker_count, partition_range, run_threads

MIN_BUDGET_BYTES = 16 << 20
_SIZE = re.compile(r"(\d+\.?\d*) ?(?:([KMGT])i?)?B?", re.IGNORECASE)
# By controller, for cgroups of version 2 and 1.
_CGROUP_LIMIT_FILES = {
    "": ("sys/fs/cgroup", "memory.max"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
}
# The maximum size of one item, summed over all arrays that a kernel scans.
_ITEM_BYTES = 24
# The minimum number of items in a thread's span.
_GRAIN = 50_000
_SMALL_BYTES = 1 << 20


def read_cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yields the memory limits that a container or Slurm has set for this process."""
    membership_file = root / "proc/self/cgroup"
    if not membership_file.exists():
        return
    for line in membership_file.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers in _CGROUP_LIMIT_FILES:
            mount_point, name = _CGROUP_LIMIT_FILES[controllers]
            for ancestor in (Path(group), *Path(group).parents):
                file = root / mount_point / ancestor.relative_to("/") / name
                with suppress(OSError, ValueError):
                    yield int(file.read_text())


def get_usable_memory() -> int:
    """Returns the machine's memory in bytes, or any lower limit of this process."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for kind in resource.RLIMIT_AS, resource.RLIMIT_DATA:
        limits.append(resource.getrlimit(kind)[0])
    limits += read_cgroup_limits()
    return min(limit for limit in limits if limit > 0)


def parse_budget(size: int | str) -> int:
    """Returns the bytes in a number, or in a size such as ``500M`` or ``1.5G``."""
    if match := _SIZE.fullmatch(str(size).strip()):
        budget = float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper())
        if budget >= MIN_BUDGET_BYTES:
            return int(min(budget, sys.maxsize))
    raise LwrnnlmError(
        f"`memory` is {size!r}. Give a size such as 500M or 4G, of at least "
        f"{MIN_BUDGET_BYTES >> 20}M."
    )


def allocate_zeros(shape: int | tuple[int, ...], dtype: type) -> np.ndarray:
    """Like ``np.zeros``, but on huge pages where the system provides them.

    NumPy 1 requests those only when it does not zero the memory itself. Without them,
    each random read of a large table also misses the TLB.
    """
    return np.full(shape, 0, dtype)


class _Spill(mmap.mmap):
    """An unnamed temporary file, which is deleted with its array."""

    address = 0


def _allocate_spilled(size: int, dtype: np.dtype) -> np.ndarray:
    import tempfile

    length = size * dtype.itemsize
    try:
        with tempfile.TemporaryFile() as file:
            # A full disk must be an error now, and not a crash at some later write.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, length)
            file.truncate(length)
            spill = _Spill(file.fileno(), length)
    except OSError as error:
        raise LwrnnlmError(
            f"Counts beyond `memory` cannot be stored in {tempfile.gettempdir()} "
            f"({error.strerror}). Set TMPDIR to a directory with more free space, or "
            "raise `memory`."
        ) from None
    array: np.ndarray = np.ndarray(size, dtype, spill)
    spill.address = array.ctypes.data
    return array


def _allocate_mapped(size: int, dtype: np.dtype) -> np.ndarray:
    """Returns zeros in an anonymous mapping, which is unmapped when they are freed."""
    try:
        pages = mmap.mmap(-1, size * dtype.itemsize, mmap.MAP_PRIVATE)
    except OSError:
        raise MemoryError from None
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(size, dtype, pages)


def release_pages(*arrays: np.ndarray) -> None:
    """Releases the resident pages of those ``arrays`` that are in a temporary file.

    The values are preserved, and are paged in again on the next access.
    """
    for array in arrays:
        owner: object = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, _Spill) and array.size:
            start = array.ctypes.data - owner.address
            page_offset = start % mmap.PAGESIZE
            owner.madvise(
                mmap.MADV_DONTNEED, start - page_offset, page_offset + array.nbytes
            )


class MemoryBudget:
    """Allocates arrays, and partitions work on them into spans that fit a budget.

    Half of the budget is for arrays in memory. The rest is for the parts of files
    that are in use: a quarter for sequential access, and a quarter for the window of
    random access.
    """

    def __init__(self, budget: int) -> None:
        self._half_budget = budget // 2
        self._allocated_bytes: dict[int, int] = {}
        self._has_spilled = False

    @classmethod
    def within(cls, memory: int | str | None = None) -> MemoryBudget:
        """Creates a budget of size ``memory``, by default half of the free memory."""
        if memory is not None:
            return cls(parse_budget(memory))
        usable, used = get_usable_memory(), 0
        with suppress(OSError):
            used = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        return cls(max((usable - used) // 2, usable // 16))

    def zeros(self, size: int, dtype: type = np.int32) -> np.ndarray:
        """Returns a new array: in memory within the budget, or else in a file."""
        length = size * np.dtype(dtype).itemsize
        allocated = sum(list(self._allocated_bytes.values()))
        if size and allocated + length > self._half_budget:
            self._has_spilled = True
            return _allocate_spilled(size, np.dtype(dtype))
        allocate = _allocate_mapped if length > _SMALL_BYTES else np.zeros
        array: np.ndarray = allocate(size, np.dtype(dtype))
        self._allocated_bytes[id(array)] = length
        weakref.finalize(array, self._allocated_bytes.pop, id(array))
        return array

    def joined(self, pieces: list[np.ndarray]) -> np.ndarray:
        """Concatenates int32 arrays, and empties their list meanwhile."""
        result, offset = self.zeros(sum(map(len, pieces))), 0
        while pieces:
            piece = pieces.pop(0)
            for span in self.partition_sequential(0, len(piece)):
                result[offset:][span] = piece[span]
                release_pages(result, piece)
            offset += len(piece)
        return result

    def _count_windows(self, length: int) -> int:
        return -(-2 * length // self._half_budget) if self._has_spilled else 1

    def windows(self, start: int, stop: int, width: int = 4) -> list[slice]:
        """Partitions a range of ``width``-byte items for random access."""
        count = self._count_windows(int(stop - start) * width)
        return partition_range(start, stop, count)

    def partition_sequential(self, start: int, stop: int) -> list[slice]:
        """Partitions a range of items for sequential access by one thread."""
        return self.windows(start, stop, _ITEM_BYTES * get_worker_count())

    def spans(self, start: int, stop: int) -> list[slice]:
        """Like :meth:`partition_sequential`, with enough spans for all threads."""
        span_count = min(8 * get_worker_count(), (stop - start) // _GRAIN)
        span_count = max(span_count, len(self.partition_sequential(start, stop)))
        return partition_range(start, stop, span_count)

    def groups(self, starts: np.ndarray, groups: slice) -> list[slice]:
        """Like :meth:`spans`, for whole groups, given their start offsets."""
        items = self.spans(starts[groups.start], starts[groups.stop])
        return partition_groups(starts, groups, items)

    def sweep(
        self,
        function: Callable[[int, int], object],
        spans: Sequence[slice],
        arrays: Iterable[np.ndarray],
    ) -> None:
        """Calls ``function(start, stop)`` in threads, releasing arrays after each."""

        def run_span(span: slice) -> None:
            function(span.start, span.stop)
            release_pages(*arrays)

        deque(run_threads(run_span, spans, None if len(spans) > 1 else 1), maxlen=0)


IN_MEMORY = MemoryBudget(sys.maxsize)


def partition_groups(
    starts: np.ndarray, groups: slice, items: list[slice]
) -> list[slice]:
    """Partitions ``groups`` so that each part covers about one span of ``items``."""
    # With queries of another dtype, searchsorted would convert all of starts.
    queries = np.array([span.start for span in items[1:]], starts.dtype)
    split_points = (groups.start + starts[groups].searchsorted(queries)).tolist()
    release_pages(starts)
    boundaries = sorted({groups.start, *split_points, groups.stop})
    return [slice(*pair) for pair in pairwise(boundaries)]
