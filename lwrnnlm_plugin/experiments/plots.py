"""The layout of the report's charts, which ``templates/plots.svg.jinja`` draws."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lwrnnlm_plugin.metrics.bootstrap import Difference
from lwrnnlm_plugin.metrics.wer import Errors, compute_percentage

EDIT_KINDS = ("substitutions", "deletions", "insertions")
_MAX_LABEL_LENGTH = 26
# In SVG units.
_ROW_HEIGHT = 24
_AXIS_HEIGHT = 26
_CHARACTER_WIDTH = 8.6
_LABEL_PADDING = 22
_RIGHT_MARGIN = 60


class BarSegment(NamedTuple):
    """One kind of edit in a bar, from ``start`` to ``end`` percent of the words."""

    kind: str
    edit_count: int
    start: float
    end: float


class Row(NamedTuple):
    """One system in a chart. ``label`` is its ``name``, truncated if necessary."""

    name: str
    label: str
    y: float
    value_text: str
    data: object


def _compute_ticks(low: float, high: float) -> list[float]:
    """Returns round values that span ``[low, high]`` in about five steps."""
    min_step = (high - low or 1.0) / 5
    power = 10 ** math.floor(math.log10(min_step))
    step = next(
        factor * power for factor in (1, 2, 5, 10) if factor * power >= min_step
    )
    first = math.floor(low / step)
    return [i * step for i in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def _truncate_label(name: str) -> str:
    return (
        name if len(name) <= _MAX_LABEL_LENGTH else name[: _MAX_LABEL_LENGTH - 1] + "…"
    )


class Chart:
    """A horizontal axis from ``low`` to ``high``, with a row for each of ``entries``.

    An entry maps a system's name to its formatted value and the data to draw.
    """

    width = 520

    def __init__(
        self, entries: Mapping[str, tuple[str, object]], low: float, high: float
    ) -> None:
        self.rows = [
            Row(name, _truncate_label(name), _ROW_HEIGHT * (index + 0.5), *entry)
            for index, (name, entry) in enumerate(entries.items())
        ]
        self.ticks = _compute_ticks(low, high)
        self.bottom = _ROW_HEIGHT * len(self.rows)
        self.height = self.bottom + _AXIS_HEIGHT
        label_length = max(len(row.label) for row in self.rows)
        self._left = _LABEL_PADDING + _CHARACTER_WIDTH * label_length

    def compute_x(self, value: float) -> float:
        """Returns the x coordinate of ``value``."""
        fraction = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(
            self._left + fraction * (self.width - _RIGHT_MARGIN - self._left), 1
        )


def build_error_chart(errors_by_system: Mapping[str, Errors]) -> Chart:
    """Lays out each system's WER as a bar with a segment for each kind of edit."""
    entries = {}
    for system, errors in errors_by_system.items():
        counts, word_count = errors.edits.sum(axis=0), errors.lengths.sum()
        edges = [
            compute_percentage(total, word_count) for total in (0, *np.cumsum(counts))
        ]
        segments = list(map(BarSegment, EDIT_KINDS, counts, edges, edges[1:]))
        entries[system] = f"{errors.rate:.2f}", segments
    return Chart(entries, 0, max(errors.rate for errors in errors_by_system.values()))


def build_difference_chart(differences: Mapping[str, Difference | None]) -> Chart:
    """Lays out each change in WER with its interval. The baseline's entry is None."""
    entries = {
        system: (f"{difference.change:+.2f}" if difference else "base", difference)
        for system, difference in differences.items()
    }
    values = [0.0]
    for difference in filter(None, differences.values()):
        values += difference.interval or [difference.change]
    return Chart(entries, min(values), max(values))
