"""Markdown tables that also line up as plain text."""

import re
import unicodedata
from collections.abc import Sequence

_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
# An underscore inside a word is not markup, nor are brackets that form no link.
_INLINE_MARKUP = re.compile(r"[<>&\\`*~$|]|(?<=\])[(\[:]|(?<![^\W_])_|_(?![^\W_])")
_BLOCK_MARKUP = re.compile(r"^([0-9]+(?=[.)](?: |$))|(?=[-+#=]))")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+")


def escape_cell(text: str) -> str:
    """Returns one line of Markdown that renders as ``text``."""
    line = _CONTROL_CHARACTERS.sub(" ", text)
    return _INLINE_MARKUP.sub(
        lambda match: _ENTITIES.get(match[0], f"\\{match[0]}"), line
    )


def escape_paragraph(text: str) -> str:
    """Like :func:`escape_cell`, for text that must not start a heading or a list."""
    return _BLOCK_MARKUP.sub(r"\1\\", escape_cell(text).strip(), count=1)


def _measure_width(text: str) -> int:
    """Returns the number of terminal columns that ``text`` takes."""
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text)


def format_markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """Formats a header and rows. Only the first column is left-aligned.

    The cells are plain text, so any markup in them is escaped.
    """
    cells = [list(map(escape_cell, row)) for row in rows]
    widths = [
        max(3, *map(_measure_width, column)) for column in zip(*cells, strict=True)
    ]
    cells.insert(1, ["-" * widths[0], *(":".rjust(width, "-") for width in widths[1:])])
    lines = []
    for row in cells:
        paddings = [
            " " * (width - _measure_width(cell))
            for cell, width in zip(row, widths, strict=True)
        ]
        right_aligned = (
            padding + cell for padding, cell in zip(paddings[1:], row[1:], strict=True)
        )
        lines.append(f"| {' | '.join([row[0] + paddings[0], *right_aligned])} |")
    return "\n".join(lines)
