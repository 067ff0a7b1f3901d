"""Systems side by side on several sets, as in the paper's Table 2."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lwrnnlm_plugin.core.errors import LwrnnlmError, check_choice, create_file_error
from lwrnnlm_plugin.core.files import PathLike, read_lines
from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.experiments.result_files import (
    read_first_pass,
    read_oracle_wer,
    serialize_difference,
)
from lwrnnlm_plugin.experiments.tables import escape_paragraph, format_markdown_table
from lwrnnlm_plugin.metrics.bootstrap import Difference, paired_bootstrap
from lwrnnlm_plugin.metrics.coverage import find_leaks
from lwrnnlm_plugin.metrics.pairing import read_pair
from lwrnnlm_plugin.metrics.wer import (
    Errors,
    compute_percentage,
    count_errors,
    warn_of_unmatched,
)

JOINT_MARK = "†"
_JOINT_NOTE = (
    f"{JOINT_MARK} Not a true perplexity: it uses the joint probability of the words "
    "and of a latent path chosen with hindsight."
)


@dataclass(frozen=True)
class SystemResult:
    """One system on one set. What was not measured is None.

    Attributes:
        hyps: The hypotheses, by id.
        words: The word errors.
        characters: The character errors.
        difference: The WER against the baseline's.
        perplexity: ``ppl``, ``tokens``, ``oovs`` and ``is_probability``.
        oracle_wer: In an oracle row, the lowest WER in the lists or lattices.
    """

    hyps: dict[str, str]
    words: Errors | None = None
    characters: Errors | None = None
    difference: Difference | None = None
    perplexity: dict[str, Any] | None = None
    oracle_wer: float | None = None

    @property
    def is_joint(self) -> bool:
        """Whether the perplexity is not a true one."""
        return self.perplexity is not None and not self.perplexity["is_probability"]

    def value(self, measure: str) -> float | None:
        """Returns the ``"PPL"``, ``"WER"`` or ``"CER"``."""
        if measure == "PPL":
            return self.perplexity["ppl"] if self.perplexity else None
        if measure == "WER" and self.oracle_wer is not None:
            return self.oracle_wer
        errors = self.words if measure == "WER" else self.characters
        return errors.rate if errors else None

    def text(self, measure: str) -> str:
        """Returns :meth:`value` as tables show it."""
        value, is_marked = self.value(measure), measure == "PPL" and self.is_joint
        return "-" if value is None else JOINT_MARK * is_marked + f"{value:.2f}"

    def summary(self) -> dict[str, Any]:
        """Returns this cell's entry in ``results.json``."""
        entries = dict(self.perplexity or {})
        if self.oracle_wer is not None:
            entries["wer"] = self.oracle_wer
        if self.words:
            entries |= {"wer": self.value("WER"), "cer": self.value("CER")}
            entries |= self.words.summary()
        if self.difference:
            entries["against_baseline"] = serialize_difference(self.difference)
        return entries


@dataclass(frozen=True)
class Results:
    """The results of every system on every set.

    Attributes:
        systems: The rows.
        sets: The groups of columns.
        baseline: The system that the others are compared with.
        cells: By system and set.
        refs: Each set's references.
        measures: The columns of each set.
        title: The heading.
        notes: Caveats, printed below the table.
    """

    systems: list[str]
    sets: list[str]
    baseline: str
    cells: dict[tuple[str, str], SystemResult]
    refs: dict[str, dict[str, str]]
    measures: list[str]
    title: str
    notes: list[str]

    @property
    def oracles(self) -> set[str]:
        """The rows that are lower bounds, and take no part in comparisons."""
        return {
            key[0] for key, cell in self.cells.items() if cell.oracle_wer is not None
        }

    def table(self) -> str:
        """Returns the table and its notes, as Markdown."""
        columns = [(name, measure) for name in self.sets for measure in self.measures]
        rows = [["system", *map(" ".join, columns)]] + [
            [
                system,
                *(self.cells[system, name].text(measure) for name, measure in columns),
            ]
            for system in self.systems
        ]
        return "\n\n".join(
            [format_markdown_table(rows), *map(escape_paragraph, self.notes)]
        )

    def changes(self) -> str:
        """Returns each WER's change from the baseline's, with its interval."""
        rows = [[f"against {self.baseline}", *self.sets]] + [
            [
                system,
                *(
                    str(self.cells[system, name].difference or "-")
                    for name in self.sets
                ),
            ]
            for system in self.systems
            if system not in {self.baseline, *self.oracles}
        ]
        return format_markdown_table(rows)

    def summary(self) -> dict[str, Any]:
        """Returns the content of ``results.json``."""
        entries = {
            system: {name: self.cells[system, name].summary() for name in self.sets}
            for system in self.systems
        }
        metadata = {"title": self.title, "baseline": self.baseline, "notes": self.notes}
        return {**metadata, "sets": self.sets, "systems": entries}


def _read_perplexity(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        stored = json.loads(" ".join(line for _, line in read_lines(path)))
        ppl, tokens, oovs = (
            float(stored["ppl"]),
            int(stored["tokens"]),
            int(stored["oovs"]),
        )
        if not 0 < ppl < math.inf:
            raise ValueError
    except (ValueError, KeyError, TypeError, OverflowError):
        raise create_file_error(
            path,
            None,
            "expected finite numbers under ppl, tokens and oovs. Write this file "
            "with lwrnnlm ppl --json.",
        ) from None
    is_probability = bool(stored.get("is_probability", True))
    return {
        "ppl": ppl,
        "tokens": tokens,
        "oovs": oovs,
        "is_probability": is_probability,
    }


def _read_cell(directory: Path, refs: dict[str, str], encoding: str) -> SystemResult:
    """Reads one directory. The first with hypotheses initializes ``refs``."""
    perplexity = _read_perplexity(directory / "ppl.json")
    if not (directory / "hyp.txt").exists():
        return SystemResult({}, perplexity=perplexity)
    files = directory / "ref.txt", directory / "hyp.txt"
    cell_refs, hyps = read_pair(*files, layout="kaldi", encoding=encoding)
    cell_refs = {key: " ".join(text.split()) for key, text in cell_refs.items()}
    if refs and refs != cell_refs:
        raise create_file_error(
            files[0],
            None,
            f"the reference of {min(refs.items() ^ cell_refs.items())[0]!r} is not "
            "that of the systems before. Decode the same set with every system.",
        )
    refs.update(cell_refs)
    cell = _score_cell(refs, hyps)
    assert cell.words is not None
    warn_of_unmatched(cell.words, files[1])
    return replace(cell, perplexity=perplexity)


def _score_cell(refs: dict[str, str], hyps: dict[str, str]) -> SystemResult:
    return SystemResult(
        hyps, count_errors(refs, hyps), count_errors(refs, hyps, "char")
    )


def _add_distinct(rows: dict[str, Any], system: str, values: dict[str, Any]) -> None:
    """Stores a system's known values by set, unless an earlier row has them all."""
    known = {name: value for name, value in values.items() if value is not None}
    if known and not any(known.items() <= row.items() for row in rows.values()):
        rows[system] = known


def _add_rescoring_rows(
    root: Path,
    systems: list[str],
    cells: dict[tuple[str, str], SystemResult],
    refs: dict[str, dict[str, str]],
) -> list[str]:
    """Adds the first pass and oracle of rescored systems to ``cells``.

    A first pass that is one of ``systems`` already gets neither row.

    Returns:
        All rows, with each first pass before its first system and the oracles last.
    """
    first_passes: dict[str, dict[str, dict[str, str]]] = {}
    for system in systems:
        first_passes[system] = {
            name: hyps
            for name in refs
            if cells[system, name].words
            and (
                hyps := read_first_pass(root / system / name, cells[system, name].hyps)
            )
        }
    plain_hypotheses = [
        {
            name: {
                key: " ".join(cells[system, name].hyps.get(key, "").split())
                for key in ids
            }
            for name, ids in refs.items()
        }
        for system in systems
        if not first_passes[system]
    ]
    new_rows: dict[str, dict[str, Any]] = {"first pass": {}, "oracle": {}}
    for system, hyps_by_set in first_passes.items():
        if not hyps_by_set or any(
            hyps_by_set.items() <= row.items() for row in plain_hypotheses
        ):
            continue
        oracle_wers = {
            name: read_oracle_wer(root / system / name, errors.rate)
            for name in hyps_by_set
            if (errors := cells[system, name].words)
        }
        _add_distinct(new_rows["first pass"], system, hyps_by_set)
        _add_distinct(new_rows["oracle"], system, oracle_wers)
    names = list(systems)
    for kind, rows in new_rows.items():
        for system, values in rows.items():
            row = (
                kind if len(rows) == 1 and kind not in names else f"{kind} of {system}"
            )
            names.insert(len(names) if kind == "oracle" else names.index(system), row)
            for name in refs:
                value = values.get(name)
                cells[row, name] = (
                    _score_cell(refs[name], value)
                    if isinstance(value, dict)
                    else SystemResult({}, oracle_wer=value)
                )
    return names


def _list_caveats(
    cells: dict[tuple[str, str], SystemResult], sets: list[str]
) -> list[str]:
    notes = [_JOINT_NOTE] if any(cell.is_joint for cell in cells.values()) else []
    rates = []
    for name in sets:
        perplexities = (
            cell.perplexity for key, cell in cells.items() if key[1] == name
        )
        counts = {(entry["tokens"], entry["oovs"]) for entry in perplexities if entry}
        if len(counts) > 1:
            notes.append(
                f"The perplexities on {name} cover different tokens, and so are not "
                "comparable."
            )
        elif counts:
            tokens, oovs = counts.pop()
            rates.append(f"{name} {compute_percentage(oovs, tokens + oovs):.2f}%")
    if rates:
        notes.append(
            "Perplexities score each sentence on its own, and leave out the tokens "
            f"that are out of vocabulary: {', '.join(rates)}."
        )
    for (system, name), cell in cells.items():
        if cell.words and cell.words.missing:
            notes.append(
                f"{system} has no hypothesis for {len(cell.words.missing):,} "
                f"utterances of {name}; they count as deletions."
            )
    return notes


def read_results(
    folder: PathLike,
    systems: Sequence[str],
    sets: Sequence[str],
    *,
    baseline: str | None = None,
    title: str = "Results",
    notes: Sequence[str] = (),
    train_text: PathLike | Sequence[PathLike] | None = None,
    cer: bool = False,
    encoding: str = "utf-8",
) -> Results:
    """Scores ``folder/SYSTEM/SET/{hyp.txt,ref.txt,ppl.json}``.

    The outputs of rescoring also give a row for their first pass and for their oracle,
    unless that first pass is one of ``systems``.

    Args:
        folder: The root directory of the results.
        systems: The table's rows, in order.
        sets: Its groups of columns, in order.
        baseline: One of the rows. By default, the first.
        title: The heading.
        notes: Printed beneath the table.
        train_text: The LMs' training text, to search for the references.
        cer: Whether the table has CER columns too.
        encoding: The files' encoding.

    Returns:
        The error rates, perplexities and intervals, for :func:`write_report`.
    """
    systems, sets = list(dict.fromkeys(systems)), list(dict.fromkeys(sets))
    if not (systems and sets):
        raise LwrnnlmError("Name at least one system and one set.")
    refs: dict[str, dict[str, str]] = {name: {} for name in sets}
    cells = {
        (system, name): _read_cell(Path(folder, system, name), refs[name], encoding)
        for system in systems
        for name in sets
    }
    nonempty = [key for key, cell in cells.items() if cell.words or cell.perplexity]
    for system, name in cells:
        if (system, name) not in nonempty:
            directory, problem = (
                Path(folder, system, name),
                "there is no hyp.txt or ppl.json",
            )
            if all(system != key[0] for key in nonempty) or all(
                name != key[1] for key in nonempty
            ):
                raise create_file_error(
                    directory, None, f"{problem}. Check `systems` and `sets`."
                )
            log.warning("%s: %s, so this cell is empty.", directory, problem)
    systems = _add_rescoring_rows(Path(folder), systems, cells, refs)
    baseline = baseline or systems[0]
    check_choice("The baseline", baseline, tuple(systems))
    for (system, name), cell in cells.items():
        if (
            system != baseline
            and cell.words
            and (baseline_errors := cells[baseline, name].words)
        ):
            difference = paired_bootstrap(cell.words, baseline_errors)
            cells[system, name] = replace(cell, difference=difference)
    all_notes = [*notes, *_list_caveats(cells, sets)]
    if train_text:
        leaks = find_leaks(refs, train_text, encoding=encoding)
        leak_notes = [f"{name}: {leak}." for name, leak in leaks.items() if leak.ids]
        checked_count = sum(leak.checked for leak in leaks.values())
        all_notes += leak_notes or [
            f"None of the {checked_count:,} references long enough to check is in the "
            "training text."
        ]
    measures = [
        measure
        for measure in ["PPL", "WER"] + ["CER"] * cer
        if any(cell.value(measure) is not None for cell in cells.values())
    ]
    return Results(systems, sets, baseline, cells, refs, measures, title, all_notes)
