"""Finished rows, as they are kept and as they are printed."""

from typing import Any

from harness import Result, Row

Figures = dict[str, Any]
_HEADINGS = (
    "Row | Peer | Ours, s | Peer, s | Speed | Ours, MB | Peer, MB | Memory | "
    "CPU | Results"
)


def figures_of(result: Result) -> Figures:
    """Returns what is kept of a row."""
    costs = {
        side: {name: getattr(cost, name) for name in ("wall", "cpu", "megabytes")}
        for side, cost in (("ours", result.ours), ("peer", result.peer))
    }
    return {**costs, "note": result.note}


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _ratio(figures: Figures, name: str) -> str:
    ours, peer = figures["ours"][name], figures["peer"][name]
    return f"{_number(peer / ours)}×" if ours and peer else ""


def line(row: Row, figures: Figures) -> str:
    """Returns a row in Markdown. One that did not finish has only a note."""
    cells = [""] * 7
    if "ours" in figures:
        ours, peer = figures["ours"], figures["peer"]
        cells = [
            _number(ours["wall"]),
            _number(peer["wall"]),
            _ratio(figures, "wall"),
            _number(ours["megabytes"]),
            _number(peer["megabytes"]),
            _ratio(figures, "megabytes"),
            _ratio(figures, "cpu"),
        ]
    return f"| {' | '.join([row.name, row.peer, *cells, figures['note']])} |"


def markdown(rows: list[tuple[Row, Figures]]) -> str:
    """Returns the whole table."""
    head = [f"| {_HEADINGS} |", "|---|---|" + "--:|" * 7 + "---|"]
    key = (
        "Speed, memory and CPU time are the peer's over ours: above 1, ours costs less."
    )
    return "\n".join([*head, *(line(*row) for row in rows), "", key])
