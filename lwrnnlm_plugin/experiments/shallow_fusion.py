"""Shallow fusion on speech sets: each LM is tuned and compared with no LM."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from lwrnnlm_plugin.core.checkpoints import Checkpoint
from lwrnnlm_plugin.core.errors import LwrnnlmError, check_range, create_file_error
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.jobs import run_jobs
from lwrnnlm_plugin.core.progress import log, track_progress
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.core.storage import Record
from lwrnnlm_plugin.core.symbols import SPECIAL_WORDS
from lwrnnlm_plugin.experiments.driver import (
    DataSet,
    DecodedSet,
    Pipeline,
    ScoredSet,
    read_speech_set,
    run_experiment,
    split_batches,
)
from lwrnnlm_plugin.experiments.lazy_model import LazyModel
from lwrnnlm_plugin.experiments.recognizers import FusionRecognizer, get_model_identity
from lwrnnlm_plugin.experiments.result_files import serialize_difference
from lwrnnlm_plugin.experiments.set_names import parse_named_sets
from lwrnnlm_plugin.metrics.wer import Errors, count_errors
from lwrnnlm_plugin.scoring.prefix_scores import UNKNOWN_PENALTY, PrefixScorer
from lwrnnlm_plugin.search.label_synchronous import (
    FusionBeam,
    FusionWeights,
    beam_search,
)
from lwrnnlm_plugin.text.speller import Prefix
from lwrnnlm_plugin.text.symbol_table import split_bytes
from lwrnnlm_plugin.tuning.cross_validation import select_grid_point

_LM_SCALES = (0.05, 0.1, 0.15, 0.2, 0.3, 0.45, 0.7, 1.0)
_SUBTRACTED_FRACTIONS = (1 / 3, 2 / 3)
# An LM lowers the score at every word, so bonuses center on a multiple of its scale.
_BONUS_PER_SCALE, _BONUS_OFFSETS = 3.0, (0, -0.5, 0.5, -1, 1, -2)
# The standard deviations of the prior, which is centered on no fusion.
_SCALE_DEVIATION, _BONUS_DEVIATION = 0.3, 1.5
# Part of the cache key. Increment it when the same inputs decode to other text.
_CACHE_VERSION = 3

# Each utterance's transcript, by id.
_Transcripts = dict[str, str]
# The weights of each system, by name.
_SystemWeights = dict[str, FusionWeights]


@dataclass(frozen=True)
class FusionGrid:
    """The weights that tuning chooses from. An empty field selects default values.

    Args:
        lm_scales: The scales of the LM that is added.
        subtract_scales: The scales of the LM that is subtracted.
        length_bonuses: The scores that are added for each word.
    """

    lm_scales: tuple[float, ...] = ()
    subtract_scales: tuple[float, ...] = ()
    length_bonuses: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        check_range("`lm_scales`", min(self.lm_scales, default=0), 0)
        check_range("`subtract_scales`", min(self.subtract_scales, default=0), 0)

    def list_points(
        self, lm_count: int, added_index: int | None, subtracted_index: int | None
    ) -> list[FusionWeights]:
        """Returns the grid of a system that adds and subtracts the indexed LMs."""
        points = []
        for added in (0.0,) if added_index is None else self.lm_scales or _LM_SCALES:
            subtract_scales = self.subtract_scales or [
                round(added * fraction, 3) for fraction in _SUBTRACTED_FRACTIONS
            ]
            for subtracted in (0.0,) if subtracted_index is None else subtract_scales:
                nonzero = {added_index: added, subtracted_index: -subtracted}
                scales = tuple(nonzero.get(index, 0.0) for index in range(lm_count))
                center = _BONUS_PER_SCALE * (added - subtracted)
                bonuses = self.length_bonuses or [
                    round(center + offset, 2) for offset in _BONUS_OFFSETS
                ]
                points += [FusionWeights(scales, bonus) for bonus in bonuses]
        return points


def _build_systems(
    lms: Sequence[str], subtracted: str | None, baseline_name: str, grid: FusionGrid
) -> dict[str, list[FusionWeights]]:
    """Returns the grid points of each system, by name. The baseline is first."""
    if subtracted and not lms:
        raise LwrnnlmError("`subtract` needs an `lms` entry to subtract from.")
    if grid.lm_scales and not lms:
        raise LwrnnlmError("`lm_scale` has no effect without `lms`. Remove it.")
    if grid.subtract_scales and not subtracted:
        message = "`subtract_scale` has no effect without `subtract`. Remove it."
        raise LwrnnlmError(message)
    lm_count = len(lms) + bool(subtracted)
    systems = [(baseline_name, grid.list_points(lm_count, None, None))]
    for index, name in enumerate(lms):
        systems.append((name, grid.list_points(lm_count, index, None)))
        if subtracted:
            points = grid.list_points(lm_count, index, lm_count - 1)
            systems.append((f"{name}-{subtracted}", points))
    if len(dict(systems)) < len(systems) or not re.fullmatch(r"\w[^/]*", baseline_name):
        raise LwrnnlmError(
            "Each system needs a directory name of its own. Change `baseline_name`, or "
            "give each LM as NAME=MODEL."
        )
    return dict(systems)


def _load_scorers(paths: Sequence[Path], unknown_penalty: float) -> list[PrefixScorer]:
    return [PrefixScorer(path, unknown_penalty) for path in paths]


def _decode_batch(
    recognizer: FusionRecognizer,
    scorers: LazyModel[list[PrefixScorer]],
    points: Sequence[FusionWeights],
    beam: FusionBeam,
    job: tuple[dict[str, Any], Checkpoint],
) -> list[_Transcripts]:
    inputs, checkpoint = job
    if saved := checkpoint.load():
        return saved.settings["texts"]
    decoder, ids = recognizer.create_decoder(inputs)
    lms, speller, transcripts = scorers.value, recognizer.create_speller(), []
    # As in the other searches, a word LM's vocabulary segments text without spaces.
    word_lm = next((lm for lm in lms if lm.model.vocab.units.kind == "word"), None)
    for hypotheses in beam_search(decoder, speller, lms, points, beam):
        words: dict[str, list[str]] = {key: [] for key in inputs}
        for key, hypothesis in zip(ids, hypotheses, strict=True):
            prefix = Prefix(
                tuple(hypothesis.text.split()), "", True, speller.is_segmented
            )
            words[key] += (word_lm.segment(prefix) if word_lm else prefix).words
        transcripts.append({key: " ".join(value) for key, value in words.items()})
    checkpoint.save(Record("transcripts", {"texts": transcripts}))
    return transcripts


def _check_script(source: object, text: str, alphabet: set[str]) -> None:
    """Refuses text if the recognizer cannot emit at least half of its characters."""
    text = "".join(text.split())
    covered_count = sum(
        character in alphabet or alphabet >= set(split_bytes(character))
        for character in text
    )
    if 2 * covered_count < len(text):
        raise create_file_error(
            source,
            None,
            f"the recognizer cannot emit most of these characters ({text[:20]!r}...). "
            "Give the LMs, the transcripts and the tokens in one case and script.",
        )


@dataclass
class _FusionPipeline(Pipeline[_SystemWeights]):
    """The search of :func:`fuse`, which decodes all systems in one pass."""

    recognizer: FusionRecognizer
    lm_paths: Sequence[Path]
    systems: dict[str, list[FusionWeights]]
    tuning_utterances: int | None
    beam: FusionBeam
    unknown_penalty: float
    cache_dir: Path
    workers: int | None

    def __post_init__(self) -> None:
        self.system_directories = {name: name for name in self.systems}
        load = partial(_load_scorers, self.lm_paths, self.unknown_penalty)
        self._scorers = LazyModel(load)

    def prepare(self, data_sets: Sequence[DataSet]) -> None:
        """Sets the recognizer to the LMs' case, and checks the script of all texts."""
        vocabs = [scorer.model.vocab for scorer in self._scorers.value]
        has_word_lm = any(vocab.units.kind == "word" for vocab in vocabs)
        if self.unknown_penalty != UNKNOWN_PENALTY and not has_word_lm:
            message = "`unknown_penalty` applies only to an LM of words. Remove it."
            raise LwrnnlmError(message)
        entries = [vocab.words[len(SPECIAL_WORDS) :] for vocab in vocabs]
        references = {
            data_set.source: list((data_set.references or {}).values())
            for data_set in data_sets
        }
        self.recognizer = self.recognizer.match_case(
            [*entries, *references.values()][0]
        )
        speller = self.recognizer.create_speller()
        alphabet = speller.letters()
        for path, vocab, words in zip(self.lm_paths, vocabs, entries, strict=True):
            _check_script(path, vocab.units.join(list(words[:20])), alphabet)
        for source, sentences in references.items():
            _check_script(source, " ".join(sentences[:20]), alphabet)
        self.unit = "word" if speller.is_segmented else "char"
        speech = {data_set.name: data_set.data for data_set in data_sets}
        self._inputs = self.recognizer.prepare_inputs(
            speech, self.cache_dir, self.workers
        )

    def _decode_inputs(
        self, name: str, inputs: dict[str, Any], points: Sequence[FusionWeights]
    ) -> list[_Transcripts]:
        """Returns the transcripts for each of ``points``, and caches each batch's."""
        recognizer = self.recognizer
        search_identity = (
            _CACHE_VERSION,
            [get_model_identity(path) for path in self.lm_paths],
            (self.unknown_penalty, self.beam.beam, self.beam.margin),
            [(point.lm_scales, point.length_bonus) for point in points],
        )
        jobs, ordered = [], {key: inputs[key] for key in recognizer.sort_ids(inputs)}
        for batch in split_batches(ordered, recognizer.batch_size):
            batch_identity = list(batch), recognizer.get_identity(list(batch.values()))
            checkpoint = Checkpoint.of(self.cache_dir, search_identity, batch_identity)
            jobs.append((batch, checkpoint))
        search = partial(_decode_batch, recognizer, self._scorers, points, self.beam)
        results = run_jobs(search, jobs, self.workers)
        transcripts: list[_Transcripts] = [dict.fromkeys(inputs, "") for _ in points]
        for result in track_progress(results, f"Decoding {name}", "batch", len(jobs)):
            for set_texts, batch_texts in zip(transcripts, result, strict=True):
                set_texts |= batch_texts
        return transcripts

    def get_fixed_weights(self) -> _SystemWeights:
        return {name: points[0] for name, points in self.systems.items()}

    def tune(self, tuning_set: DataSet) -> _SystemWeights:
        """Decodes evenly spaced utterances with every grid point, and selects one."""
        items = list((tuning_set.references or {}).items())
        count = min(len(items), self.tuning_utterances or len(items))
        references = dict(items[index * len(items) // count] for index in range(count))
        inputs = {key: self._inputs[tuning_set.name][key] for key in references}
        all_points = list(dict.fromkeys(chain(*self.systems.values())))
        transcripts = self._decode_inputs("the tuning set", inputs, all_points)
        errors = {
            point: count_errors(references, hypotheses, self.unit)
            for point, hypotheses in zip(all_points, transcripts, strict=True)
        }
        return {
            name: _select_weights(name, points, errors)
            for name, points in self.systems.items()
        }

    def decode(
        self, data_sets: Sequence[DataSet], weights: _SystemWeights
    ) -> Iterator[DecodedSet]:
        for name, *_ in data_sets:
            texts = self._decode_inputs(name, self._inputs[name], [*weights.values()])
            yield DecodedSet(dict(zip(weights, texts, strict=True)))

    def summarize(
        self, weights: _SystemWeights, sets: Mapping[str, ScoredSet]
    ) -> dict[str, Any]:
        return {
            system: {
                "lm_scale": max([0.0, *point.lm_scales]),
                "subtract_scale": abs(min([0.0, *point.lm_scales])),
                "length_bonus": point.length_bonus,
                "unit": self.unit,
                "sets": {
                    name: {
                        "wer": scored.errors[system].rate,
                        "against_baseline": serialize_difference(
                            scored.compare_to_baseline(system)
                        ),
                    }
                    for name, scored in sets.items()
                    if scored.errors
                },
            }
            for system, point in weights.items()
        }


def _select_weights(
    system: str, points: list[FusionWeights], errors: Mapping[FusionWeights, Errors]
) -> FusionWeights:
    """Returns the best grid point, regularized toward no fusion."""
    error_counts = np.array([errors[point].per_utterance for point in points])
    offsets = np.array([[*point.lm_scales, point.length_bonus] for point in points])
    offsets = offsets / [*[_SCALE_DEVIATION] * (offsets.shape[1] - 1), _BONUS_DEVIATION]
    best = points[select_grid_point(error_counts, offsets)]
    log.info("%s: error rate %.2f in tuning.", system, errors[best].rate)
    scales = [max(point.lm_scales, default=0) for point in points]
    if min(scales) < max(best.lm_scales, default=0) == max(scales):
        log.warning("%s: the largest `lm_scale` was best. Try larger ones.", system)
    bonuses = {
        point.length_bonus for point in points if point.lm_scales == best.lm_scales
    }
    if len(bonuses) > 1 and best.length_bonus in (min(bonuses), max(bonuses)):
        log.warning("%s: an outermost `length_bonus` was best. Try more.", system)
    return best


@track_inputs("speech", "lms", "subtract", "tune_on")
def fuse(
    recogniser: FusionRecognizer,
    speech: Sequence[PathLike],
    lms: Sequence[PathLike],
    out_dir: PathLike,
    *,
    subtract: PathLike | None = None,
    tune_on: PathLike | None = None,
    tuning_utterances: int | None = None,
    grid: FusionGrid | None = None,
    beam: FusionBeam | None = None,
    unknown_penalty: float = UNKNOWN_PENALTY,
    baseline_name: str = "no-lm",
    cache_dir: PathLike | None = None,
    allow_commands: bool = False,
    encoding: str = "utf-8",
    workers: int | None = None,
) -> dict[str, Any]:
    """Decodes speech with no LM, with each LM, and with each minus a subtracted LM.

    Args:
        recogniser: A :class:`Whisper`, :class:`Ctc` or :class:`Las` recognizer.
        speech: Kaldi-style directories or lhotse cuts, each as ``[NAME=]PATH``.
        lms: The LMs, each as ``[NAME=]PATH``. Each defines one system.
        out_dir: Receives ``SYSTEM/SET/{hyp.txt,ref.txt}`` and ``results.json``.
        subtract: An estimate of the recognizer's internal LM, as ``[NAME=]PATH``.
        tune_on: The set on which each system's weights are tuned.
        tuning_utterances: Limits tuning to this many evenly spaced utterances.
        grid: The weights to try. Without ``tune_on``, it holds one value of each.
        beam: The search's pruning settings.
        unknown_penalty: As for :class:`PrefixScorer`.
        baseline_name: The name of the system with no LM.
        cache_dir: Stores finished batches, so that an interrupted run resumes.
        allow_commands: Whether to run the piped commands that produce audio.
        encoding: The encoding of the text files.
        workers: The number of processes. Each loads all the models. The default is one
            per core, or 1 if the recognizer runs on a GPU.

    Returns:
        The content of ``results.json``. By system: its weights, and for each set its
        WER and the difference from the baseline's. If the tokens do not separate words,
        ``unit`` is ``"char"`` and the rates count characters.
    """
    grid = grid or FusionGrid()
    if tuning_utterances is not None:
        check_range("`tuning_utterances`", tuning_utterances, 1)
        if tune_on is None:
            raise LwrnnlmError(
                "`tuning_utterances` needs a tuning set. Give `tune_on`."
            )
    if tune_on is None:
        grid = replace(grid, length_bonuses=grid.length_bonuses or (0.0,))
    added = parse_named_sets(lms)
    subtracted = parse_named_sets([subtract] if subtract else [])
    systems = _build_systems(
        [*added], next(iter(subtracted), None), baseline_name, grid
    )
    if tune_on is None and any(len(points) > 1 for points in systems.values()):
        raise LwrnnlmError(
            "Give a tuning set as `tune_on`, or else one value each of `lm_scale`, "
            "`length_bonus` and, with `subtract`, `subtract_scale`."
        )
    read_set = partial(
        read_speech_set, encoding=encoding, allow_commands=allow_commands
    )
    data_sets = [read_set(*item) for item in parse_named_sets(speech).items()]
    tuning_set = read_set("", Path(tune_on).resolve()) if tune_on else None
    pipeline = _FusionPipeline(
        recognizer=recogniser,
        lm_paths=[*added.values(), *subtracted.values()],
        systems=systems,
        tuning_utterances=tuning_utterances,
        beam=beam or FusionBeam(),
        unknown_penalty=unknown_penalty,
        cache_dir=Path(cache_dir or Path(out_dir) / ".cache"),
        workers=1 if workers is None and not recogniser.runs_on_cpu else workers,
    )
    return run_experiment(pipeline, data_sets, out_dir, tuning_set).summary
