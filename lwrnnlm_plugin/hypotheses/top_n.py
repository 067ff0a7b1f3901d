"""N-best lists from the lattices that ``lwrnnlm decode`` stored."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from itertools import starmap
from typing import Any, TypeVar

from lwrnnlm_plugin.core.errors import check_range
from lwrnnlm_plugin.core.files import PathLike, atomic_write
from lwrnnlm_plugin.core.jobs import run_threads
from lwrnnlm_plugin.core.progress import log, track_progress
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.hypotheses.hypothesis import Hypothesis
from lwrnnlm_plugin.hypotheses.lattice_store import (
    Lattice,
    StoredLattices,
    read_lattices,
)
from lwrnnlm_plugin.hypotheses.nbest import NBestLists
from lwrnnlm_plugin.hypotheses.word_lattice import MAX_PATHS, find_top_hypotheses
from lwrnnlm_plugin.text.labels import Labels

Result = TypeVar("Result")


def map_lattices(
    function: Callable[[str, Lattice], Result],
    stored: StoredLattices,
    description: str,
    workers: int | None = None,
) -> Iterator[Result]:
    """Yields ``function(id, lattice)`` for each utterance, in order."""

    def map_batch(index: int) -> list[Result]:
        return list(map(function, *stored.batch(index)))

    with track_progress(None, description, "utt", len(stored.ids)) as bar:
        for results in run_threads(map_batch, range(stored.num_batches), workers):
            bar.update(len(results))
            yield from results


def iterate_top_hypotheses(
    stored: StoredLattices, num_paths: int, workers: int | None = None
) -> Iterator[tuple[str, list[Hypothesis]]]:
    """Yields each utterance's id and best hypotheses.

    Scores are rounded as in a file, so tuning on either gives the same weights.
    """
    check_range("`num_paths`", num_paths, 1, MAX_PATHS)
    labels = Labels(stored.words)

    def extract(utterance_id: str, lattice: Lattice) -> tuple[str, list[Hypothesis]]:
        return utterance_id, [
            Hypothesis(text, round(score, 5), round(lm_score, 5))
            for text, score, lm_score in find_top_hypotheses(lattice, labels, num_paths)
        ]

    return map_lattices(extract, stored, "Extracting lists", workers)


def extract_nbest(
    directory: PathLike, num_paths: int = 100, workers: int | None = None
) -> NBestLists:
    """Returns the lists of :func:`draw_nbest` as :class:`NBestLists`."""
    stored = read_lattices(directory)
    hypotheses = dict(iterate_top_hypotheses(stored, num_paths, workers))
    return NBestLists.from_hypotheses(hypotheses, stored.references, str(directory))


def draw_nbest(
    folder: PathLike, num_paths: int = 100, workers: int | None = None
) -> Iterator[dict[str, Any]]:
    """Yields each utterance's best distinct word sequences, as a JSON Lines record.

    Args:
        folder: One data set's directory under the ``out_dir`` of :func:`decode`.
        num_paths: The maximum number of hypotheses for each utterance.
        workers: The number of threads.
    """
    stored = read_lattices(folder)
    refs = stored.references or {}

    def to_record(utterance_id: str, hypotheses: list[Hypothesis]) -> dict[str, Any]:
        reference = {"ref": refs[utterance_id]} if utterance_id in refs else {}
        rows = [
            {"text": text, "score": score, "first_pass_lm": lm_score}
            for text, score, lm_score in hypotheses
        ]
        return {"id": utterance_id, **reference, "hyps": rows}

    return starmap(to_record, iterate_top_hypotheses(stored, num_paths, workers))


@track_inputs("folder")
def write_nbest(
    folder: PathLike, out: PathLike, num_paths: int = 100, workers: int | None = None
) -> None:
    """Writes the lists of :func:`draw_nbest` as JSON Lines.

    Args:
        folder: One data set's directory under the ``out_dir`` of :func:`decode`.
        out: The file to write. Its suffix selects the compression.
        num_paths: The maximum number of hypotheses for each utterance.
        workers: The number of threads.
    """
    list_count = hypothesis_count = empty_count = 0
    records = draw_nbest(folder, num_paths, workers)
    with atomic_write(out) as stream:
        for record in records:
            stream.write(json.dumps(record, ensure_ascii=False) + "\n")
            list_count, hypothesis_count = (
                list_count + 1,
                hypothesis_count + len(record["hyps"]),
            )
            empty_count += not any(hypothesis["text"] for hypothesis in record["hyps"])
    log.info(
        "%s: %d lists, %d hypotheses, %d empty.",
        out,
        list_count,
        hypothesis_count,
        empty_count,
    )
