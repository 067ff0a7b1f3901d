"""Entries that result files share, and reading a rescoring run's files back."""

from __future__ import annotations

import ast
import json
import math
from pathlib import Path

from lwrnnlm_plugin.core.errors import create_file_error
from lwrnnlm_plugin.core.files import read_lines
from lwrnnlm_plugin.metrics.bootstrap import Difference


def serialize_difference(difference: Difference) -> dict[str, float | None]:
    """Returns the ``against_baseline`` entry of a result file."""
    return {
        "change": difference.change,
        "low": difference.low,
        "high": difference.high,
        "probability_better": difference.probability_better,
    }


def _read_recogs(file: Path) -> dict[str, str]:
    """Returns the hypotheses of one of icefall's ``recogs-`` files, by id."""
    hyps = {}
    for line_number, line in read_lines(file):
        try:
            key, value = line.split(maxsplit=1)
            if value.startswith("hyp="):
                hyps[key[:-1]] = " ".join(ast.literal_eval(value.removeprefix("hyp=")))
        except (ValueError, SyntaxError, TypeError, RecursionError):
            message = "expected a line like `id: hyp=['A', 'B']`. Rescore again."
            raise create_file_error(file, line_number, message) from None
    return hyps


def read_first_pass(directory: Path, hyps: dict[str, str]) -> dict[str, str] | None:
    """Returns the first pass of a set's directory, if rescoring wrote ``hyps``."""
    for file in sorted(directory.glob("recogs-*-rescored.txt")):
        first_pass = (
            directory / f"{file.name.removesuffix('rescored.txt')}first-pass.txt"
        )
        if first_pass.is_file() and all(
            hyps.get(key, "").split() == text.split()
            for key, text in _read_recogs(file).items()
        ):
            return _read_recogs(first_pass)
    return None


def read_oracle_wer(directory: Path, wer: float) -> float | None:
    """Returns a set's oracle WER, if ``results.json`` reports this ``wer``."""
    try:
        summary = json.loads((directory.parent / "results.json").read_bytes())
        entry = summary["sets"][directory.name]
        is_current = math.isclose(entry["wer"], wer)
        return float(entry["oracle_wer"]) if is_current else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
