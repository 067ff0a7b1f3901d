"""One self-contained HTML page of results. It has no script and loads nothing."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np

from lwrnnlm_plugin.core.files import (
    PathLike,
    atomic_write,
    lock_output_directory,
    write_json,
)
from lwrnnlm_plugin.experiments import plots
from lwrnnlm_plugin.experiments.results import Results
from lwrnnlm_plugin.metrics.alignment import align_words
from lwrnnlm_plugin.metrics.bootstrap import RESAMPLE_COUNT

# For each system and set. This keeps a page of many systems to a few megabytes.
MAX_CHANGES = 500


class _Column(NamedTuple):
    """One measure on one set: each system's formatted value, and the lowest."""

    texts: dict[str, str]
    best_text: str | None


class _Change(NamedTuple):
    """A changed utterance. Each pair has the baseline's entry, then the system's."""

    utterance_id: str
    reference: str
    error_counts: tuple[int, int]
    alignments: list[list[tuple[str | None, str | None]]]


class _Comparison(NamedTuple):
    """The utterances of one set on which a system differs from the baseline."""

    system: str
    changed_count: int
    better_count: int
    worse_count: int
    changes: list[_Change]


class _Section(NamedTuple):
    """The charts and comparisons of one set."""

    name: str
    utterance_count: int
    word_count: int
    error_chart: plots.Chart
    difference_chart: plots.Chart | None
    comparisons: Iterable[_Comparison]


def _build_column(results: Results, set_name: str, measure: str) -> _Column:
    texts = {
        system: results.cells[system, set_name].text(measure)
        for system in results.systems
    }
    # Oracle rows, marked perplexities and missing values cannot be the best.
    candidates = (texts[system] for system in texts.keys() - results.oracles)
    numbers = (text for text in candidates if text[0].isdigit())
    return _Column(texts, min(numbers, key=float, default=None))


def _iterate_comparisons(results: Results, set_name: str) -> Iterator[_Comparison]:
    old = results.cells[results.baseline, set_name]
    for system in results.systems:
        new = results.cells[system, set_name]
        if system == results.baseline or not (old.words and new.words):
            continue
        before, after = old.words.per_utterance, new.words.per_utterance
        changed = [
            (index, key)
            for index, key in enumerate(new.words.ids)
            if old.hyps.get(key, "").split() != new.hyps.get(key, "").split()
        ]
        changed.sort(key=lambda item: -abs(after[item[0]] - before[item[0]]))
        changes = []
        for index, key in changed[:MAX_CHANGES]:
            reference = results.refs[set_name][key]
            hypotheses = (cell.hyps.get(key, "").split() for cell in (old, new))
            alignments = [align_words(reference.split(), words) for words in hypotheses]
            error_counts = before[index], after[index]
            changes.append(_Change(key, reference, error_counts, alignments))
        better_count = int(np.count_nonzero(after < before))
        worse_count = int(np.count_nonzero(after > before))
        yield _Comparison(system, len(changed), better_count, worse_count, changes)


def _iterate_sections(results: Results) -> Iterator[_Section]:
    for name in results.sets:
        cells = {system: results.cells[system, name] for system in results.systems}
        errors = {system: cell.words for system, cell in cells.items() if cell.words}
        if not errors:
            continue
        lengths = next(iter(errors.values())).lengths
        differences = {system: cells[system].difference for system in errors}
        has_differences = any(differences.values())
        yield _Section(
            name,
            len(lengths),
            lengths.sum(),
            plots.build_error_chart(errors),
            plots.build_difference_chart(differences) if has_differences else None,
            _iterate_comparisons(results, name) if has_differences else (),
        )


def render_page(results: Results) -> str:
    """Returns the HTML page of ``results``, with all text escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["thousands"] = "{:,}".format
    excluded_systems = {results.baseline, *results.oracles}
    return environment.get_template("report.html.jinja").render(
        results=results,
        columns=[
            _build_column(results, name, measure)
            for name in results.sets
            for measure in results.measures
        ],
        has_differences=any(cell.difference for cell in results.cells.values()),
        differences_by_system={
            system: [results.cells[system, name].difference for name in results.sets]
            for system in results.systems
            if system not in excluded_systems
        },
        sections=_iterate_sections(results),
        resample_count=RESAMPLE_COUNT,
        edit_kinds=plots.EDIT_KINDS,
    )


def write_report(results: Results, out_dir: PathLike) -> None:
    """Writes ``table.md``, ``changes.md``, ``results.json`` and ``report.html``.

    Args:
        results: The figures, as :func:`read_results` returns them.
        out_dir: The output directory. It is created if it does not exist.

    Raises:
        LwrnnlmError: If an output would replace an input, or a file that this package
            did not write.
    """
    pages = {
        "table.md": results.table() + "\n",
        "report.html": render_page(results),
        "changes.md": results.changes() + "\n",
    }
    with lock_output_directory(out_dir):
        for name, text in pages.items():
            with atomic_write(Path(out_dir) / name) as stream:
                stream.write(text)
        write_json(Path(out_dir) / "results.json", results.summary())
