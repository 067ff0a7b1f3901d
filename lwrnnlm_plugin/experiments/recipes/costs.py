"""The time and memory that steps take, and their totals by stage."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

COST_FILE = "seconds.tsv"
_HEADER = (
    "| stage | steps | their seconds | CPU seconds | largest process, MB |\n"
    "|---|--:|--:|--:|--:|"
)
_TABLE = re.compile(
    re.escape(_HEADER.encode()) + rb"\n(\| \d+ [\w -]+( \| \d+){4} \|\n)*"
)
# The first pattern that matches a step's name gives its stage; the default is stage 0.
_STAGE_PATTERNS = {
    r".*/ppl\.json": 7,
    r"nbest/.*|lm/unigram|.*/weights\.json": 10,
    r"results/.*": 9,
    r"lang|graphs/.*": 8,
    r"lm/(MKN|HPY)\d+g": 1,
    r"lm/(RNN|LSTM)": 2,
    r"lm/LW": 3,
    r"lm/LRN": 4,
    r"lm/(RNN|LW|LRN)\d+g": 5,
    r"lm/.*": 6,
}


class Cost(NamedTuple):
    """A step's wall time, the peak memory of its largest process, and its CPU time."""

    wall_seconds: float
    peak_megabytes: float
    cpu_seconds: float


def append_cost(path: str, step_name: str, cost: Cost) -> None:
    """Adds a row of tab-separated columns to the file ``path``."""
    with open(path, "a", encoding="utf-8") as stream:
        stream.write("\t".join([step_name, *(f"{value:.0f}" for value in cost)]) + "\n")


def remove_cost_table(path: Path) -> None:
    """Deletes ``path`` if it has only a cost table, which 0.2.0 left unregistered."""
    if path.is_file() and _TABLE.fullmatch(path.read_bytes()):
        path.unlink()


def format_cost_table(path: str, stage_titles: Sequence[str]) -> str:
    """Returns a Markdown table of each stage's cost, from each step's latest run."""
    text = Path(path).read_text("utf-8") if Path(path).exists() else ""
    rows = re.findall(r"^(.*)\t(\d+)\t(\d+)\t(\d+)$", text, re.MULTILINE)
    latest_costs = {name: Cost(*map(int, values)) for name, *values in rows}
    costs_by_stage = defaultdict(list)
    for name, cost in latest_costs.items():
        numbers = (n for key, n in _STAGE_PATTERNS.items() if re.fullmatch(key, name))
        costs_by_stage[next(numbers, 0)].append(cost)
    lines = [_HEADER]
    for number, costs in sorted(costs_by_stage.items()):
        wall_seconds, peak_megabytes, cpu_seconds = zip(*costs, strict=True)
        lines.append(
            f"| {number} {stage_titles[number]} | {len(costs)} | {sum(wall_seconds)} | "
            f"{sum(cpu_seconds)} | {max(peak_megabytes)} |"
        )
    return "\n".join(lines) + "\n"
