"""The experiment driver: tuning, decoding, error rates and result files.

A :class:`Pipeline` turns data into hypotheses. :func:`run_experiment` does everything
else, in the same way for the first pass, rescoring and fusion.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from lwrnnlm_plugin.acoustic.speech import read_speech
from lwrnnlm_plugin.core.errors import LwrnnlmError, create_file_error
from lwrnnlm_plugin.core.files import PathLike, lock_output_directory, write_json
from lwrnnlm_plugin.core.outputs import check_output_files
from lwrnnlm_plugin.core.storage import check_writable
from lwrnnlm_plugin.experiments.set_names import check_set_name
from lwrnnlm_plugin.hypotheses.hypothesis import Hypothesis
from lwrnnlm_plugin.hypotheses.nbest import NBestLists
from lwrnnlm_plugin.hypotheses.nbest_overlap import check_overlap
from lwrnnlm_plugin.metrics.bootstrap import Difference, paired_bootstrap
from lwrnnlm_plugin.metrics.wer import (
    Errors,
    Transcripts,
    count_errors,
    warn_of_unmatched,
    write_set_transcripts,
)

WeightsT = TypeVar("WeightsT")
_Value = TypeVar("_Value")


class DataSet(NamedTuple):
    """A set of utterances.

    Attributes:
        name: The name of its output directory. It is empty for a set that is only
            tuned on.
        source: Its path, or another description for messages.
        references: The reference transcripts by utterance id, if there are any.
        data: The pipeline's input, such as a ``SpeechSet`` or ``NBestLists``.
    """

    name: str
    source: PathLike
    references: Transcripts | None
    data: Any


class DecodedSet(NamedTuple):
    """A pipeline's output for one set.

    Attributes:
        hypotheses: The transcripts of each system. The first system is the baseline.
        details: Whatever else the pipeline needs for its summary and its own files.
        lists: The N-best lists, if there are any. They identify an utterance of the
            tuning set even under another id.
    """

    hypotheses: Mapping[str, Transcripts]
    details: Any = None
    lists: NBestLists | None = None


class ScoredSet(NamedTuple):
    """One set's hypotheses and errors.

    Attributes:
        data_set: The input.
        decoded: The pipeline's output.
        errors: The errors of each system. It is empty without references.
        overlap_count: The number of utterances that are also in the tuning set, or
            None if that was not checked.
    """

    data_set: DataSet
    decoded: DecodedSet
    errors: dict[str, Errors]
    overlap_count: int | None

    def compare_to_baseline(self, system: str) -> Difference:
        """Returns a system's error rate minus the baseline's, with its interval."""
        return paired_bootstrap(self.errors[system], next(iter(self.errors.values())))


@dataclass(frozen=True)
class ExperimentResult(Generic[WeightsT]):
    """The result of :func:`run_experiment`.

    Attributes:
        weights: The weights that were applied.
        sets: The result of each set, by name.
        summary: The content of the summary file.
    """

    weights: WeightsT
    sets: dict[str, ScoredSet]
    summary: dict[str, Any]


class Pipeline(ABC, Generic[WeightsT]):
    """One way to produce hypotheses, with one system or several side by side.

    Attributes:
        summary_name: The name of the summary file in the output directory.
        references_remedy: Tells the user how to add references to a tuning set.
        writes_while_decoding: Whether :meth:`decode` writes result files. The output
            directory is then locked during decoding too.
        system_directories: For each system whose transcripts are written, the
            subdirectory of the output directory that holds its sets.
        unit: The unit of the error rates, as for ``count_errors``.
    """

    summary_name: ClassVar[str] = "results.json"
    references_remedy: ClassVar[str] = "Add its transcripts."
    writes_while_decoding: ClassVar[bool] = False
    system_directories: Mapping[str, str]
    unit: str = "word"

    def prepare(self, data_sets: Sequence[DataSet]) -> None:
        """Loads and checks what tuning and decoding need for all ``data_sets``."""

    @abstractmethod
    def tune(self, tuning_set: DataSet) -> WeightsT:
        """Returns the weights for a set that has references."""

    @abstractmethod
    def get_fixed_weights(self) -> WeightsT:
        """Returns the weights to apply if there is no tuning set."""

    @abstractmethod
    def decode(
        self, data_sets: Sequence[DataSet], weights: WeightsT
    ) -> Iterable[DecodedSet]:
        """Yields the hypotheses of each set, in order."""

    @abstractmethod
    def summarize(
        self, weights: WeightsT, sets: Mapping[str, ScoredSet]
    ) -> dict[str, Any]:
        """Returns the content of the summary file."""

    def write_extra_files(
        self, out_dir: Path, weights: WeightsT, sets: Mapping[str, ScoredSet]
    ) -> None:
        """Writes any result files other than the transcripts and the summary."""

    def load_overlap_lists(self, data_set: DataSet) -> NBestLists | None:
        """Returns the lists by which the overlap check identifies a set's utterances.

        By default, each list holds only the reference.
        """
        references = data_set.references or {}
        hypotheses = {key: [Hypothesis(text, 0.0)] for key, text in references.items()}
        return (
            NBestLists.from_hypotheses(hypotheses, references) if references else None
        )


def read_speech_set(
    name: str, path: Path, encoding: str, allow_commands: bool
) -> DataSet:
    """Reads a Kaldi-style directory or lhotse cuts. The data is a ``SpeechSet``."""
    speech = read_speech(path, encoding, allow_commands)
    return DataSet(name, path, speech.references, speech)


def split_batches(
    inputs: Mapping[str, _Value], batch_size: int
) -> list[dict[str, _Value]]:
    """Splits the inputs by utterance id into consecutive batches."""
    items, starts = list(inputs.items()), range(0, len(inputs), batch_size)
    return [dict(items[start : start + batch_size]) for start in starts]


def _check_outputs(
    pipeline: Pipeline[Any], data_sets: Sequence[DataSet], out_dir: Path
) -> None:
    """Refuses outputs that cannot be written, before any expensive work."""
    check_writable(out_dir / pipeline.summary_name, False)
    for data_set in data_sets:
        check_set_name(data_set.name)
        for subdirectory in pipeline.system_directories.values():
            directory = out_dir / subdirectory / data_set.name
            if directory.resolve() == Path(data_set.source).resolve():
                raise create_file_error(
                    data_set.source,
                    None,
                    "this is an input, and the results would replace its files. Pass "
                    "another `out_dir`.",
                )
            check_output_files([directory / "hyp.txt"])


def _score_set(
    pipeline: Pipeline[Any],
    data_set: DataSet,
    decoded: DecodedSet,
    tuning_lists: NBestLists | None,
) -> ScoredSet:
    errors, overlap_count = {}, None
    if references := data_set.references:
        errors = {
            system: count_errors(references, hypotheses, pipeline.unit)
            for system, hypotheses in decoded.hypotheses.items()
        }
        # N-best lists report their missing references when they are read.
        if decoded.lists is None:
            warn_of_unmatched(next(iter(errors.values())), data_set.name)
    if tuning_lists and (
        lists := decoded.lists or pipeline.load_overlap_lists(data_set)
    ):
        (overlap_count,) = check_overlap(tuning_lists, {data_set.name: lists}).values()
    return ScoredSet(data_set, decoded, errors, overlap_count)


def run_experiment(
    pipeline: Pipeline[WeightsT],
    data_sets: Sequence[DataSet],
    out_dir: PathLike,
    tuning_set: DataSet | None = None,
) -> ExperimentResult[WeightsT]:
    """Tunes a pipeline, decodes the sets, scores them and writes the result files.

    Args:
        pipeline: Produces the hypotheses.
        data_sets: The sets to decode. Their names are distinct.
        out_dir: Receives the summary file, and ``hyp.txt`` and ``ref.txt`` for each
            system and set. If a write fails, its previous files are restored.
        tuning_set: The set to tune the weights on. It may be one of ``data_sets``.
            Each other set gets a warning if it shares utterances with it.

    Raises:
        LwrnnlmError: If there are no sets, if ``tuning_set`` has no references, or if
            an output would replace an input or a file of the user's.
    """
    out_dir = Path(out_dir)
    if not data_sets:
        raise LwrnnlmError("There is no data set. Pass at least one.")
    _check_outputs(pipeline, data_sets, out_dir)
    if tuning_set is None:
        pipeline.prepare(data_sets)
        weights, tuning_lists = pipeline.get_fixed_weights(), None
    elif tuning_set.references:
        pipeline.prepare([*data_sets, tuning_set])
        weights = pipeline.tune(tuning_set)
        tuning_lists = pipeline.load_overlap_lists(tuning_set)
    else:
        message = f"tuning needs references. {pipeline.references_remedy}"
        raise create_file_error(tuning_set.source, None, message)
    with ExitStack() as stack:
        if pipeline.writes_while_decoding:
            stack.enter_context(lock_output_directory(out_dir))
        sets, outputs = {}, pipeline.decode(data_sets, weights)
        for data_set, decoded in zip(data_sets, outputs, strict=True):
            lists = None if data_set is tuning_set else tuning_lists
            sets[data_set.name] = _score_set(pipeline, data_set, decoded, lists)
        summary = pipeline.summarize(weights, sets)
        if not pipeline.writes_while_decoding:
            stack.enter_context(lock_output_directory(out_dir))
        for system, subdirectory in pipeline.system_directories.items():
            for name, (data_set, decoded, *_) in sets.items():
                hypotheses, references = decoded.hypotheses[system], data_set.references
                write_set_transcripts(
                    out_dir / subdirectory / name, hypotheses, references or None
                )
        pipeline.write_extra_files(out_dir, weights, sets)
        write_json(out_dir / pipeline.summary_name, summary)
    return ExperimentResult(weights, sets, summary)
