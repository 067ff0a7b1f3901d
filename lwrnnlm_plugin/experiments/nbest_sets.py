"""Rescoring sets of N-best lists."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.experiments.driver import (
    DataSet,
    DecodedSet,
    Pipeline,
    ScoredSet,
    run_experiment,
)
from lwrnnlm_plugin.experiments.set_names import parse_named_sets
from lwrnnlm_plugin.hypotheses.nbest import NBestLists, read_nbest
from lwrnnlm_plugin.metrics.coverage import find_leaks
from lwrnnlm_plugin.metrics.icefall_files import write_icefall_files
from lwrnnlm_plugin.metrics.wer import compute_percentage, count_errors
from lwrnnlm_plugin.rescoring.lm_matching import match_weights
from lwrnnlm_plugin.rescoring.nbest import Model, as_scorers, rescore_nbest
from lwrnnlm_plugin.scoring.weights import Weights
from lwrnnlm_plugin.tuning.nbest import tune_nbest
from lwrnnlm_plugin.tuning.tuner import Tuning

FIRST_PASS, RESCORED = "first-pass", "rescored"
_TUNING_DEFAULTS = ("combine", "auto"), ("keep_all", False), ("ignore_scores", ())


class RescoringDetails(NamedTuple):
    """The ``details`` of a rescored set.

    Attributes:
        oov_rates: The OOV rate of each LM on the references, by name.
        top_paths: For lattices, the top paths that were rescored.
    """

    oov_rates: dict[str, float]
    top_paths: Any = None


def check_weights_source(tune_on: object, weights: object) -> None:
    """Requires exactly one of ``tune_on`` and ``weights``."""
    if (tune_on is None) == (weights is None):
        raise LwrnnlmError("Give either `tune_on` or `weights`.")


class NBestPipeline(Pipeline[Weights]):
    """Rescores N-best lists. The arguments are those of :func:`rescore_sets`."""

    references_remedy = 'Give each list a "ref", or pass `tune_ref`.'

    def __init__(
        self,
        lms: Sequence[Model],
        subtract: Sequence[Model],
        weights: Weights | None,
        scoring: str,
        match_lms: str,
        tuning_options: Mapping[str, Any],
    ) -> None:
        if weights is None and match_lms != "content":
            raise LwrnnlmError(f'`match_lms="{match_lms}"` applies only to `weights`.')
        if weights is not None:
            for name, value in tuning_options.items():
                if (name, value) not in (*_TUNING_DEFAULTS, ("unit", weights.unit)):
                    message = f"`{name}={value!r}` applies only to `tune_on`."
                    raise LwrnnlmError(f"{message} Remove it.")
            if scoring not in ("marginal", weights.scoring):
                message = f'The weights were tuned with `scoring="{weights.scoring}"`.'
                raise LwrnnlmError(message)
            scoring = weights.scoring
        self.system_directories = {RESCORED: ""}
        self.lms = as_scorers(lms, scoring)
        self.subtract = as_scorers(subtract, scoring)
        self.tuning_options = {**tuning_options, "scoring": scoring}
        self._given_weights, self._match_lms = weights, match_lms
        self._tuning: Tuning | None = None

    def run_tuner(self, data: Any) -> Tuning:
        """Tunes on the data of the tuning set."""
        return tune_nbest(data, self.lms, self.subtract, **self.tuning_options)

    def tune(self, tuning_set: DataSet) -> Weights:
        self._tuning = self.run_tuner(tuning_set.data)
        return self._tuning.weights

    def get_fixed_weights(self) -> Weights:
        weights = self._given_weights or Weights()
        return match_weights(weights, self.lms, self.subtract, self._match_lms)

    def load_overlap_lists(self, data_set: DataSet) -> NBestLists:
        return data_set.data

    def rescore_data(self, data: Any, weights: Weights) -> DecodedSet:
        """Returns the best hypotheses of a set's data, before and after rescoring."""
        rescored = rescore_nbest(data, self.lms, weights, self.subtract)
        hypotheses = {FIRST_PASS: rescored.first_pass, RESCORED: rescored.hyps}
        return DecodedSet(hypotheses, RescoringDetails(rescored.oov_rates), data)

    def decode(
        self, data_sets: Sequence[DataSet], weights: Weights
    ) -> Iterator[DecodedSet]:
        return (self.rescore_data(data_set.data, weights) for data_set in data_sets)

    def summarize_set(self, scored: ScoredSet) -> dict[str, Any]:
        """Returns one set's entry in ``results.json``."""
        _, (hypotheses, details, lists), errors, overlap_count = scored
        before, after = hypotheses[FIRST_PASS], hypotheses[RESCORED]
        rates: dict[str, Any] = dict.fromkeys(["wer", "first_pass_wer", "oracle_wer"])
        if errors and lists:
            oracle_errors = np.minimum.reduceat(lists.errors(), lists.offsets[:-1])
            word_count = errors[RESCORED].lengths.sum()
            interval = scored.compare_to_baseline(RESCORED).interval
            rates = {
                "wer": errors[RESCORED].rate,
                "first_pass_wer": errors[FIRST_PASS].rate,
                "oracle_wer": compute_percentage(oracle_errors.sum(), word_count),
                "cer": count_errors(lists.refs, after, "char").rate,
                "first_pass_cer": count_errors(lists.refs, before, "char").rate,
                "wer_change_interval": list(interval) if interval else None,
                "oov_rates": details.oov_rates,
            }
        return rates | {
            "utterances": len(after),
            "changed": sum(text != before[key] for key, text in after.items()),
            "empty": sum(not text for text in after.values()),
            "in_tuning_set": overlap_count,
        }

    def summarize(
        self, weights: Weights, sets: Mapping[str, ScoredSet]
    ) -> dict[str, Any]:
        entries = {name: self.summarize_set(scored) for name, scored in sets.items()}
        return {
            **next(iter(entries.values())),
            "sets": entries,
            "weights": weights.to_dict(),
            "lm_weights": weights.lm_weights(),
            "tuning": self._tuning and _serialize_tuning(self._tuning),
        }

    def write_extra_files(
        self, out_dir: Path, weights: Weights, sets: Mapping[str, ScoredSet]
    ) -> None:
        for name, (data_set, decoded, *_) in sets.items():
            if references := data_set.references:
                systems = decoded.hypotheses
                write_icefall_files(out_dir / name, name, references, systems)
        weights_file = out_dir / "weights.json"
        # A file that holds the given weights may be the input, and is left unchanged.
        with suppress(LwrnnlmError):
            is_candidate = self._given_weights and weights_file.is_file()
            if is_candidate and Weights.load(weights_file) == self._given_weights:
                return
        weights.save(weights_file)


def _serialize_tuning(tuning: Tuning) -> dict[str, Any]:
    return {
        "first_pass_wer": tuning.first_pass_wer,
        "wer": tuning.wer,
        "dropped": tuning.dropped,
        "notes": tuning.notes,
        "step_size": tuning.step_size,
    }


def read_nbest_sets(
    nbest: Sequence[PathLike],
    ref: Sequence[PathLike] = (),
    tune_on: PathLike | None = None,
    tune_ref: str | Path | None = None,
    train_text: Sequence[PathLike] = (),
    acoustic_scale: float = 0.1,
    encoding: str = "utf-8",
) -> tuple[dict[str, NBestLists], NBestLists | None]:
    """Reads the ``sets`` and ``tune_on`` arguments of :func:`rescore_sets` from files.

    Args:
        nbest: The N-best lists, each as ``[NAME=]PATH``.
        ref: References for sets whose lists have none, each as ``[NAME=]PATH``.
        tune_on: The N-best lists of the tuning set.
        tune_ref: Their references, if they have none.
        train_text: Training texts. References that occur in them get a warning.
        acoustic_scale: The first pass's acoustic scale, for Kaldi's lists.
        encoding: The encoding of all files.
    """
    paths = parse_named_sets(nbest)
    ref_paths = parse_named_sets(ref, next(iter(paths)) if len(paths) == 1 else None)
    if unknown_names := ref_paths.keys() - paths.keys():
        name = min(unknown_names)
        raise LwrnnlmError(f"No set is called {name!r}. Give `ref` as NAME=FILE.")
    read = cache(partial(read_nbest, acoustic_scale=acoustic_scale, encoding=encoding))
    sets = {name: read(path, ref_paths.get(name)) for name, path in paths.items()}
    tuning_lists = None
    if tune_on:
        tuning_lists = read(parse_named_sets([tune_on], "dev")["dev"], tune_ref)
    if train_text:
        all_lists = filter(None, [*sets.values(), tuning_lists])
        references = {lists.name: lists.refs for lists in all_lists}
        if not any(references.values()):
            message = "`train_text` has no effect without references. Remove it."
            raise LwrnnlmError(message)
        find_leaks(references, train_text, encoding=encoding)
    return sets, tuning_lists


@track_inputs("sets", "lms", "tune_on", "subtract")
def rescore_sets(
    sets: Mapping[str, NBestLists],
    lms: Sequence[Model],
    out_dir: PathLike,
    *,
    tune_on: NBestLists | None = None,
    weights: Weights | None = None,
    subtract: Sequence[Model] = (),
    scoring: str = "marginal",
    match_lms: str = "content",
    **options: Any,
) -> dict[str, Any]:
    """Tunes, rescores N-best lists and writes the results, as ``lwrnnlm rescore`` does.

    Args:
        sets: The lists to rescore, by the name of their directory in ``out_dir``.
        lms: The LMs to add.
        out_dir: Receives ``weights.json``, ``results.json`` and a directory per set.
        tune_on: The tuning set, with references.
        weights: The weights to apply instead of tuning.
        subtract: The LMs to subtract.
        scoring: ``"marginal"`` or ``"viterbi"``, for tuning. ``weights`` store theirs.
        match_lms: As for :func:`rescore_nbest`.
        options: The tuning options of :func:`tune_nbest`.

    Returns:
        The content of ``results.json``. The first set's entries are also at the top
        level.
    """
    check_weights_source(tune_on, weights)
    pipeline = NBestPipeline(lms, subtract, weights, scoring, match_lms, options)
    data_sets = [
        DataSet(name, lists.name, lists.refs, lists) for name, lists in sets.items()
    ]
    tuning_set = DataSet("", tune_on.name, tune_on.refs, tune_on) if tune_on else None
    return run_experiment(pipeline, data_sets, out_dir, tuning_set).summary
