"""Aligning hypotheses with references exactly as sclite does.

sclite charges 4 for a substitution and 3 for an insertion or a deletion. Equal costs
can mean unequal numbers of errors, so its order of preference among ties matters too.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.core.files import normalize_spaces
from lwrnnlm_plugin.core.jit import kernel
from lwrnnlm_plugin.text.interning import Interner

# A reference word and a hypothesis word. None is a gap.
Pair = tuple[str | None, str | None]

_DIAGONAL, _INSERTION, _DELETION = 0, 1, 2
_MAX_TRACE_CELLS = 2**31
# The limit for the computed cells of one cost matrix. It takes several seconds.
MAX_ALIGNMENT_CELLS = 3_000_000_000
_INITIAL_MARGIN = 64
# A cell packs its cost, then its move, then its substitutions into one integer, so that
# a minimum picks the cheapest move and breaks ties in sclite's order without a branch.
_MOVE_SHIFT, _COST_SHIFT = 28, 30
_GAP, _SUBSTITUTION = 3 << _COST_SHIFT, (4 << _COST_SHIFT) + 1
_UNREACHABLE = 2**62
# Typographic apostrophes, quotes and hyphens; then soft hyphens and zero-width marks.
_TYPOGRAPHY = str.maketrans(
    "\u2018\u2019\u02bc\u201c\u201d\u2010\u2011",
    "'''\"\"--",
    "\u00ad\u200b\u200e\u200f\u2060",
)
_TYPOGRAPHIC_CHARACTER = re.compile(f"[{''.join(map(chr, _TYPOGRAPHY))}]")


class AlignmentLimitError(LwrnnlmError):
    """A pair of sentences is too long and too dissimilar to align.

    Attributes:
        index: The index of the pair's hypothesis.
    """

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


def fold_typography(text: str) -> str:
    """Merges spellings that differ only in typography, which are not errors.

    Curly apostrophes and quotes and Unicode hyphens become ASCII, invisible marks are
    removed, and accents are composed (NFC).
    """
    if text.isascii():
        return text
    if _TYPOGRAPHIC_CHARACTER.search(text):
        text = text.translate(_TYPOGRAPHY)
    return unicodedata.normalize("NFC", text)


@kernel
def _align_pairs(
    tokens: np.ndarray,
    starts: np.ndarray,
    pairs: np.ndarray,
    margin: int,
    trace: np.ndarray,
) -> np.ndarray:
    """Counts the edits from sentence ``pairs[i, 0]`` to sentence ``pairs[i, 1]``.

    Only a band is searched: the diagonals between those of the first and the last
    cell, and ``margin`` more on each side. Unless ``trace`` is empty, it receives the
    move into each cell of the last pair.
    """
    counts = np.empty((len(pairs), 3), np.int64)
    row = np.empty(np.diff(starts).max(), np.int64)
    for pair in range(len(pairs)):
        ref, hyp = pairs[pair, 0], pairs[pair, 1]
        ref_ids = tokens[starts[ref] : starts[ref + 1] - 1]
        hyp_ids = tokens[starts[hyp] : starts[hyp + 1] - 1]
        low = min(0, len(hyp_ids) - len(ref_ids)) - margin
        high = max(0, len(hyp_ids) - len(ref_ids)) + margin
        for j in range(len(hyp_ids) + 1):
            row[j] = _GAP * j if j <= high else _UNREACHABLE
        for i, word in enumerate(ref_ids):
            first = max(0, i + low)
            band, cells = hyp_ids[first : i + high + 1], row[first + 1 :]
            corner = row[first]
            row[first] = left = corner + _GAP if i + low < 0 else _UNREACHABLE
            for j in range(len(band)):
                diagonal = corner + _SUBSTITUTION * (word != band[j])
                corner = cells[j]
                best = min(diagonal, corner + (_GAP + (_DELETION << _MOVE_SHIFT)))
                best = min(best, left + (_GAP + (_INSERTION << _MOVE_SHIFT)))
                cells[j] = left = best & ~(3 << _MOVE_SHIFT)
                if trace.size:
                    trace[i, first + j] = best >> _MOVE_SHIFT & 3
        counts[pair, 0] = row[len(hyp_ids)] & (1 << _MOVE_SHIFT) - 1
        gaps = ((row[len(hyp_ids)] >> _COST_SHIFT) - 4 * counts[pair, 0]) // 3
        counts[pair, 1] = (gaps + len(ref_ids) - len(hyp_ids)) // 2
        counts[pair, 2] = gaps - counts[pair, 1]
    return counts


def _align_in_bands(
    tokens: np.ndarray, starts: np.ndarray, pairs: np.ndarray
) -> np.ndarray:
    """Returns the edits of a full search, in time proportional to length times errors.

    A path that leaves a band has so many insertions and deletions that its cost has a
    lower bound. The band is widened until the best path inside it costs less than that
    (Ukkonen 1985).
    """
    lengths = (np.diff(starts) - 1)[pairs]
    shorter, longer = lengths.min(axis=1), lengths.max(axis=1)
    no_trace = np.empty((0, 0), np.int8)

    def count_cells(index: Any, margin: int) -> Any:
        band_width = longer[index] - shorter[index] + 2 * margin + 1
        return shorter[index] * np.minimum(band_width, longer[index])

    def compute_margin(index: Any) -> Any:
        """Returns the margin that holds every path as cheap as the best so far."""
        extra_gap_count = counts[index] @ (4, 3, 3) // 3 - (
            longer[index] - shorter[index]
        )
        return np.minimum(extra_gap_count // 2, shorter[index])

    def create_limit_error(index: int) -> AlignmentLimitError:
        return AlignmentLimitError(
            f"{lengths[index, 0]:,} reference tokens and {lengths[index, 1]:,} "
            f"hypothesis tokens differ too much to align within the limit of "
            f"{MAX_ALIGNMENT_CELLS:,} steps. Split the utterance into segments.",
            index,
        )

    cell_counts = count_cells(slice(None), _INITIAL_MARGIN)
    if cell_counts.max() > MAX_ALIGNMENT_CELLS:
        raise create_limit_error(int(cell_counts.argmax()))
    counts = _align_pairs(tokens, starts, pairs, _INITIAL_MARGIN, no_trace)
    for index in np.flatnonzero(compute_margin(slice(None)) > _INITIAL_MARGIN).tolist():
        margin = _INITIAL_MARGIN
        while margin < (required := int(compute_margin(index))):
            # A narrower band is cheap, and may find a path that lowers the requirement.
            margin = 4 * margin + 1 if 16 * margin < required else required
            budget = MAX_ALIGNMENT_CELLS // (1 if margin == required else 8)
            if count_cells(index, margin) > budget:
                margin = required
                if count_cells(index, margin) > MAX_ALIGNMENT_CELLS:
                    raise create_limit_error(index)
            pair = pairs[index : index + 1]
            counts[index] = _align_pairs(tokens, starts, pair, margin, no_trace)[0]
    return counts


def encode_words(texts: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
    """Returns word ids with -1 after each text, and the texts' offsets in them."""
    interner, chunks, remaining = Interner(), [np.empty(0, np.int32)], iter(texts)
    while batch := [text.replace("\n", " ") for text in islice(remaining, 50_000)]:
        block = fold_typography(normalize_spaces("\n".join(batch) + "\n"))
        chunks.append(interner.encode(block.encode(errors="replace")))
    tokens = np.concatenate(chunks)
    return tokens, np.concatenate([[0], np.flatnonzero(tokens < 0) + 1])


def count_edits(
    refs: Sequence[str], hyps: Sequence[str], ref_indices: np.ndarray | None = None
) -> np.ndarray:
    """Returns substitutions, deletions and insertions, as (hypothesis, 3).

    Args:
        refs: Sentences of space-separated words.
        hyps: The hypotheses, in the same form.
        ref_indices: Each hypothesis's index in ``refs``. By default, its own.

    Raises:
        AlignmentLimitError: If a pair needs more than :data:`MAX_ALIGNMENT_CELLS`.
    """
    ref_indices = (
        np.arange(len(refs)) if ref_indices is None else np.array(ref_indices, np.int64)
    )
    if (
        ref_indices.shape != (len(hyps),)
        or ((ref_indices < 0) | (ref_indices >= len(refs))).any()
    ):
        raise LwrnnlmError(
            f"Each of the {len(hyps):,} `hyps` needs one of the {len(refs):,} `refs`."
        )
    if not len(hyps):
        return np.zeros((0, 3), np.int64)
    pairs = np.column_stack([ref_indices, len(refs) + np.arange(len(hyps))])
    return _align_in_bands(*encode_words([*refs, *hyps]), pairs)


def align_words(ref: Sequence[str], hyp: Sequence[str]) -> list[Pair]:
    """Aligns two lists of words, with None opposite an insertion or deletion.

    The words are returned as :func:`fold_typography` leaves them.
    """
    ref, hyp = (list(map(fold_typography, words)) for words in (ref, hyp))
    i, j = len(ref), len(hyp)
    if i * j > _MAX_TRACE_CELLS:
        raise AlignmentLimitError(
            f"An utterance of {i:,} tokens is too long to align. Segment it."
        )
    ids: dict[str, int] = {}
    tokens = [ids.setdefault(word, len(ids)) for word in (*ref, "", *hyp, "")]
    trace = np.empty((i, j), np.int8)
    starts = np.array([0, i + 1, i + j + 2])
    _align_pairs(np.array(tokens, np.int32), starts, np.array([[0, 1]]), i + j, trace)
    pairs: list[Pair] = []
    while i or j:
        move = trace.item(i - 1, j - 1) if i and j else _DELETION if i else _INSERTION
        i, j = i - (move != _INSERTION), j - (move != _DELETION)
        ref_word = None if move == _INSERTION else ref[i]
        pairs.append((ref_word, None if move == _DELETION else hyp[j]))
    return pairs[::-1]
