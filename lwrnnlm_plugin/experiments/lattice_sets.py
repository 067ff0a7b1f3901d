"""Rescoring the lattices that ``lwrnnlm decode`` stored.

The top paths of each expanded lattice form a short N-best list. The N-best rescorer
scores those exactly, which removes the approximation error of merging LM states.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lwrnnlm_plugin.core.errors import create_file_error
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.outputs import remove_output
from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.experiments.driver import (
    DataSet,
    DecodedSet,
    ScoredSet,
    run_experiment,
)
from lwrnnlm_plugin.experiments.nbest_sets import (
    RESCORED,
    NBestPipeline,
    check_weights_source,
)
from lwrnnlm_plugin.fst.acceptor import count_oracle_errors
from lwrnnlm_plugin.hypotheses.hypothesis import Hypothesis
from lwrnnlm_plugin.hypotheses.lattice_store import Lattice, read_lattices
from lwrnnlm_plugin.hypotheses.nbest import NBestLists
from lwrnnlm_plugin.hypotheses.top_n import (
    extract_nbest,
    iterate_top_hypotheses,
    map_lattices,
)
from lwrnnlm_plugin.hypotheses.word_lattice import WordLattice, find_distinct_paths
from lwrnnlm_plugin.hypotheses.word_times import align_word_times
from lwrnnlm_plugin.metrics.ctm import TimedWord, write_ctm
from lwrnnlm_plugin.metrics.wer import compute_percentage
from lwrnnlm_plugin.rescoring.lattices import LatticeRescorer, Pruning, warn_of_pruning
from lwrnnlm_plugin.rescoring.nbest import Model, as_scorers
from lwrnnlm_plugin.rescoring.score_cache import ListScorer
from lwrnnlm_plugin.scoring.weights import Weights
from lwrnnlm_plugin.text.labels import Labels, LabelSequence, as_labels
from lwrnnlm_plugin.tuning.nbest import tune_nbest
from lwrnnlm_plugin.tuning.tuner import Tuning

_TOP_PATH_COUNT = 4
_REFERENCES_REMEDY = "Put `id words` lines in its ref.txt."


@dataclass(frozen=True, eq=False)
class TopPaths:
    """The top paths of one set's expanded lattices.

    Attributes:
        name: The set's description in messages.
        hypotheses: By utterance id. The first pass's best path comes first.
        references: The set's transcripts, by utterance id.
        spellings: The labels of each word, by utterance id and hypothesis text.
        oracle_wer: The lowest WER in the word lattices, if there are references.
        pruned_count: The number of lattices that a size limit pruned within the beam.
    """

    name: str
    hypotheses: dict[str, list[Hypothesis]]
    references: dict[str, str]
    spellings: dict[str, dict[str, list[LabelSequence]]]
    oracle_wer: float | None
    pruned_count: int

    @cached_property
    def lists(self) -> NBestLists:
        """The hypotheses as N-best lists."""
        return NBestLists.from_hypotheses(self.hypotheses, self.references, self.name)


def _count_lattice_errors(lattice: WordLattice, reference: list[str]) -> int:
    """Returns the lowest number of word errors of any path."""
    ids = {"": -1} | {word: index for index, word in enumerate(reference)}
    word_ids = np.array([ids.get(word, len(reference)) for word in lattice.words])
    reference_ids = np.array([ids[word] for word in reference], np.int64)
    acceptor = lattice.acceptor
    return count_oracle_errors(acceptor, word_ids[acceptor.label], reference_ids)


def find_top_paths(
    directory: PathLike,
    scorers: Sequence[ListScorer],
    weights: Weights,
    pruning: Pruning,
    workers: int | None = None,
    path_count: int | None = None,
) -> TopPaths:
    """Expands one set's lattices, and lists the ``path_count`` top paths of each.

    The default count is 4, or ``pruning.num_paths`` for Viterbi scoring.
    """
    stored = read_lattices(directory)
    labels, references = Labels(stored.words), stored.references or {}
    rescorer = LatticeRescorer(scorers, weights, labels, pruning, workers)
    default_count = pruning.num_paths if rescorer.needs_sentences else _TOP_PATH_COUNT
    oracle_errors: dict[str, int] = {}

    def compact_lattice(utterance_id: str, lattice: Lattice) -> WordLattice:
        word_lattice = rescorer.compact(lattice)
        if utterance_id in references:
            reference = references[utterance_id].split()
            oracle_errors[utterance_id] = _count_lattice_errors(word_lattice, reference)
        return word_lattice

    word_lattices = map_lattices(compact_lattice, stored, "Rescoring", workers)
    expansions = rescorer.expand(word_lattices)
    hypotheses, spellings, failed_count, pruned_count = {}, {}, 0, 0
    for utterance_id, expanded in zip(stored.ids, expansions, strict=True):
        lattice, scores = expanded.lattice, expanded.rescored(weights).score
        paths = find_distinct_paths(lattice, path_count or default_count, scores)
        hypotheses[utterance_id] = paths.hypotheses()
        path_labels = np.split(
            lattice.acceptor.label[paths.arcs.values], paths.arcs.splits[1:-1]
        )
        spellings[utterance_id] = {
            text: [lattice.spellings[word] for word in words[:-1].tolist()]
            for text, words in zip(paths.texts, path_labels, strict=True)
        }
        failed_count += lattice.failed
        pruned_count += expanded.capped
    warn_of_pruning(str(directory), len(hypotheses), failed_count, pruned_count)
    oracle_wer = None
    if oracle_errors:
        word_count = sum(len(references[key].split()) for key in oracle_errors)
        oracle_wer = compute_percentage(sum(oracle_errors.values()), word_count)
    return TopPaths(
        str(directory), hypotheses, references, spellings, oracle_wer, pruned_count
    )


def tune_lattices(
    dev: PathLike,
    lms: Sequence[Model],
    subtract: Sequence[Model] = (),
    *,
    scoring: str = "marginal",
    pruning: Pruning | None = None,
    workers: int | None = None,
    **options: Any,
) -> Tuning:
    """Tunes all rescoring weights on a dev set's lattices.

    Initial weights are tuned on short first-pass lists, and used to expand the
    lattices. The top paths of that expansion are added to the lists, so that the final
    tuning includes the hypotheses that lattice rescoring selects.

    Args:
        dev: One set's directory from ``lwrnnlm decode``, with references.
        lms: The LMs to add.
        subtract: The LMs to subtract.
        scoring: ``"marginal"`` or ``"viterbi"``, for LMs with latent words.
        pruning: The limits on each lattice's expansion.
        workers: The number of threads.
        options: The tuning options of :func:`tune_nbest`.

    Returns:
        The weights, and the dev set's error rates before and after rescoring.
    """
    pruning, stored = pruning or Pruning(), read_lattices(dev)
    if not stored.references:
        raise create_file_error(
            dev, None, f"tuning needs references. {_REFERENCES_REMEDY}"
        )
    lms, subtract = as_scorers(lms, scoring), as_scorers(subtract, scoring)
    scorers, labels = as_scorers([*lms, *subtract], scoring), Labels(stored.words)
    for scorer in scorers:
        labels.check_model(scorer.scorer.vocab)
    list_size = max(2, pruning.num_paths // 4)
    hypotheses = dict(iterate_top_hypotheses(stored, list_size, workers))
    lists = NBestLists.from_hypotheses(hypotheses, stored.references, str(dev))
    initial_options = {**options, "keep_all": True}
    initial = tune_nbest(lists, lms, subtract, scoring=scoring, **initial_options)
    path_count = max(1, pruning.num_paths // 2)
    paths = find_top_paths(dev, scorers, initial.weights, pruning, workers, path_count)
    for key, rows in hypotheses.items():
        texts = {row.text for row in rows}
        rows.extend(row for row in paths.hypotheses[key] if row.text not in texts)
    lists = NBestLists.from_hypotheses(hypotheses, stored.references, str(dev))
    return tune_nbest(lists, lms, subtract, scoring=scoring, **options)


def rescore_lattices(
    folder: PathLike,
    lms: Sequence[Model],
    weights: Weights,
    subtract: Sequence[Model] = (),
    *,
    pruning: Pruning | None = None,
    workers: int | None = None,
    match_lms: str = "content",
) -> dict[str, str]:
    """Applies weights to one set's lattices.

    Args:
        folder: One set's directory from ``lwrnnlm decode``.
        lms: The LMs that the weights were tuned for, in any order.
        weights: From :func:`tune_lattices` or :meth:`Weights.load`.
        subtract: The subtracted LMs that the weights were tuned for.
        pruning: The limits on each lattice's expansion.
        workers: The number of threads.
        match_lms: As for :func:`rescore_nbest`.

    Returns:
        The best hypothesis of each utterance, by id.
    """
    arguments: tuple[Any, ...] = lms, subtract, weights, weights.scoring, match_lms, {}
    pipeline = _LatticePipeline(*arguments, pruning=pruning, workers=workers)
    decoded = pipeline.rescore_data(folder, pipeline.get_fixed_weights())
    return dict(decoded.hypotheses[RESCORED])


class _LatticePipeline(NBestPipeline):
    """Rescores lattices. The data of a set is its directory.

    The keyword arguments are those of :func:`rescore_lattice_sets`, and the others are
    those of :class:`NBestPipeline`.
    """

    references_remedy = _REFERENCES_REMEDY

    def __init__(
        self,
        *arguments: Any,
        pruning: Pruning | None,
        workers: int | None,
        tokens: Any = None,
        frame_shift: float | None = None,
    ) -> None:
        super().__init__(*arguments)
        self._pruning, self._workers = pruning or Pruning(), workers
        self._tokens = None if tokens is None else as_labels(tokens)
        self._frame_shift = frame_shift
        self.tuning_options |= {"pruning": self._pruning, "workers": workers}

    def read_set(self, name: str, directory: PathLike) -> DataSet:
        """Reads a set's references, and checks that ``tokens`` applies to it."""
        stored = read_lattices(directory)
        has_frame_shift = self._frame_shift or stored.frame_shift
        if name and self._tokens is not None and not has_frame_shift:
            raise create_file_error(
                directory,
                None,
                "`tokens` is for the word times of hyp.ctm, but these lattices store "
                "no frame shift. Add `frame_shift`, or remove `tokens`.",
            )
        texts = stored.references or {}
        references = {key: texts[key] for key in stored.ids if key in texts}
        return DataSet(name, directory, references, directory)

    def run_tuner(self, data: PathLike) -> Tuning:
        return tune_lattices(data, self.lms, self.subtract, **self.tuning_options)

    def load_overlap_lists(self, data_set: DataSet) -> NBestLists:
        return extract_nbest(data_set.data, 2, self._workers)

    def rescore_data(self, data: PathLike, weights: Weights) -> DecodedSet:
        scorers = [*self.lms, *self.subtract]
        paths = find_top_paths(data, scorers, weights, self._pruning, self._workers)
        decoded = super().rescore_data(paths.lists, weights)
        return decoded._replace(details=decoded.details._replace(top_paths=paths))

    def summarize_set(self, scored: ScoredSet) -> dict[str, Any]:
        paths = scored.decoded.details.top_paths
        entries = {"oracle_wer": paths.oracle_wer, "pruned": paths.pruned_count}
        return super().summarize_set(scored) | entries

    def write_extra_files(
        self, out_dir: Path, weights: Weights, sets: Mapping[str, ScoredSet]
    ) -> None:
        super().write_extra_files(out_dir, weights, sets)
        for name, (data_set, decoded, *_) in sets.items():
            self._write_word_times(out_dir / name / "hyp.ctm", data_set.data, decoded)

    def _write_word_times(
        self, path: Path, directory: PathLike, decoded: DecodedSet
    ) -> None:
        stored = read_lattices(directory)
        frame_shift = self._frame_shift or stored.frame_shift
        if frame_shift is None:
            log.info("%s: no hyp.ctm is written without `frame_shift`.", directory)
            remove_output(path)
            return
        labels, hypotheses = Labels(stored.words), decoded.hypotheses[RESCORED]

        def align_words(key: str, lattice: Lattice) -> tuple[str, list[TimedWord]]:
            words = decoded.details.top_paths.spellings[key][hypotheses[key]]
            times = align_word_times(lattice, words, labels, frame_shift, self._tokens)
            return key, times

        alignments = map_lattices(align_words, stored, "Aligning", self._workers)
        write_ctm(path, dict(alignments))


@track_inputs("sets", "lms", "tune_on", "subtract")
def rescore_lattice_sets(
    sets: Mapping[str, PathLike],
    lms: Sequence[Model],
    out_dir: PathLike,
    *,
    tune_on: PathLike | None = None,
    weights: Weights | None = None,
    subtract: Sequence[Model] = (),
    scoring: str = "marginal",
    match_lms: str = "content",
    pruning: Pruning | None = None,
    tokens: Any = None,
    frame_shift: float | None = None,
    workers: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Tunes, rescores lattices and writes the results, as the command does.

    Args:
        sets: Lattice directories, by the name of their directory in ``out_dir``.
        lms: The LMs to add.
        out_dir: Receives ``weights.json``, ``results.json`` and a directory per set.
        tune_on: The tuning set's lattice directory, with references.
        weights: The weights to apply instead of tuning.
        subtract: The LMs to subtract.
        scoring: ``"marginal"`` or ``"viterbi"``, for tuning. ``weights`` store theirs.
        match_lms: As for :func:`rescore_nbest`.
        pruning: The limits on each lattice's expansion.
        tokens: The acoustic model's symbol table, for exact word boundaries in
            ``hyp.ctm``.
        frame_shift: Seconds per frame, instead of the value that decoding stored. If
            there is neither, no ``hyp.ctm`` is written.
        workers: The number of threads.
        options: The tuning options of :func:`tune_nbest`.

    Returns:
        The content of ``results.json``. The first set's entries are also at the top
        level.
    """
    check_weights_source(tune_on, weights)
    pipeline = _LatticePipeline(
        *(lms, subtract, weights, scoring, match_lms, options),
        pruning=pruning,
        workers=workers,
        tokens=tokens,
        frame_shift=frame_shift,
    )
    data_sets = [pipeline.read_set(name, directory) for name, directory in sets.items()]
    tuning_set = None if tune_on is None else pipeline.read_set("", tune_on)
    return run_experiment(pipeline, data_sets, out_dir, tuning_set).summary
