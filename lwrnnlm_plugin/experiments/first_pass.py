"""The first pass: from speech to lattices, transcripts and error rates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from lwrnnlm_plugin.acoustic.model import AcousticModel
from lwrnnlm_plugin.acoustic.outputs import (
    Output,
    find_outputs,
    load_arrays,
    load_outputs,
    read_frame_shift,
)
from lwrnnlm_plugin.acoustic.transducer import Joiner
from lwrnnlm_plugin.core.errors import (
    LwrnnlmError,
    check_choice,
    check_range,
    create_file_error,
)
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.jobs import run_jobs
from lwrnnlm_plugin.core.outputs import remove_output
from lwrnnlm_plugin.core.progress import log, track_progress
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.experiments.acoustic_checks import validate_acoustic_model
from lwrnnlm_plugin.experiments.driver import (
    DataSet,
    DecodedSet,
    Pipeline,
    ScoredSet,
    read_speech_set,
    run_experiment,
    split_batches,
)
from lwrnnlm_plugin.experiments.first_pass_options import (
    check_parameters,
    list_changed_fields,
)
from lwrnnlm_plugin.experiments.lazy_model import LazyModel
from lwrnnlm_plugin.experiments.set_names import parse_named_sets
from lwrnnlm_plugin.fst.fsa import import_k2
from lwrnnlm_plugin.graphs.lang import Lang
from lwrnnlm_plugin.graphs.weights import GraphWeights, classify_labels
from lwrnnlm_plugin.hypotheses.lattice_store import (
    ARCHIVE,
    PARTIAL,
    WIDENED,
    Lattice,
    write_lattices,
)
from lwrnnlm_plugin.metrics.wer import compute_percentage
from lwrnnlm_plugin.search.greedy import Transcriber, decode_ctc_greedy
from lwrnnlm_plugin.search.k2_ctc import CtcSearch
from lwrnnlm_plugin.search.k2_search import (
    Beams,
    Search,
    decode_best_path,
)
from lwrnnlm_plugin.search.k2_transducer import TransducerSearch
from lwrnnlm_plugin.text.symbol_table import SymbolTable
from lwrnnlm_plugin.tuning.first_pass import DEFAULT_WEIGHTS, tune_graph_weights

_SYSTEM = "first-pass"
_BATCH_SIZE = 50


@dataclass(frozen=True)
class SetResult:
    """The first pass's result on one set.

    Attributes:
        wer: The error rate in percent, or None without references.
        oov_rate: The percentage of reference words that the lang directory lacks.
        utterances: The number of utterances. Each has a hypothesis.
        widened: The number that needed a second search with wider beams.
        partial: The number of those that still reached no final state.
    """

    wer: float | None
    oov_rate: float | None
    utterances: int
    widened: int = 0
    partial: int = 0


@dataclass(frozen=True)
class FirstPass:
    """The result of :func:`decode`.

    Attributes:
        weights: The weights that were applied, or None for greedy decoding.
        tuned_on: The name of the tuning set, if there was one.
        sets: The result of each set, by name.
        head: ``"ctc"`` or ``"transducer"``.
    """

    weights: GraphWeights | None
    tuned_on: str | None
    sets: dict[str, SetResult]
    head: str

    def summary(self) -> dict[str, Any]:
        """Returns the content of ``first-pass.json``."""
        return {
            "weights": self.weights and _serialize_weights(self.weights),
            "tuned_on": self.tuned_on,
            "sets": {
                name: {
                    "wer": result.wer,
                    "oov_rate": result.oov_rate,
                    "utterances": result.utterances,
                    "widened": result.widened,
                    "partial": result.partial,
                }
                for name, result in self.sets.items()
            },
            "head": self.head,
        }


def _serialize_weights(weights: GraphWeights) -> dict[str, Any]:
    return {
        "lm_scale": weights.lm_scale,
        "word_penalty": weights.word_penalty,
        "unk_penalty": weights.unk_penalty,
    }


def _load_search(
    graph: Path, lang_dir: Path, encoding: str, transducer: AcousticModel | None
) -> tuple[Search, SymbolTable]:
    lang = Lang(lang_dir, encoding)
    if transducer:
        return TransducerSearch(graph, lang, Joiner(transducer)), lang.symbol_table
    return CtcSearch(graph, lang), lang.symbol_table


def _search_batch(
    handle: LazyModel[tuple[Search, SymbolTable]],
    weights: GraphWeights,
    beams: Beams,
    batch: dict[str, Output],
) -> dict[str, Lattice]:
    (search, table), outputs = handle.value, list(batch.values())
    arrays = (
        list(load_arrays(outputs))
        if isinstance(search, TransducerSearch)
        else load_outputs(outputs, len(table), table.blank_id)
    )
    return dict(zip(batch, search.decode(arrays, weights, beams), strict=True))


@dataclass
class _FirstPassPipeline(Pipeline[GraphWeights]):
    """The search of :func:`decode`, whose arguments are the attributes."""

    summary_name = "first-pass.json"
    writes_while_decoding = True

    lang: Lang
    graph: PathLike | None
    out_dir: Path
    model: AcousticModel | None
    cache_dir: PathLike
    weights: GraphWeights
    beams: Beams
    store_lattices: bool
    encoding: str
    workers: int | None
    unit: str = "word"
    tuned_on: str | None = None

    def __post_init__(self) -> None:
        self.system_directories = {_SYSTEM: ""}
        is_transducer = self.model and self.model.head == "transducer"
        self._transducer = self.model if is_transducer else None
        if not is_transducer:
            minimum = self.beams.min_active_states + 1
            check_range("`max_active_states`", self.beams.max_active_states, minimum)
        paths = Path(self.graph or ""), self.lang.directory
        self._search = LazyModel(
            partial(_load_search, *paths, self.encoding, self._transducer)
        )

    def prepare(self, data_sets: Sequence[DataSet]) -> None:
        for data_set in data_sets:
            words, oov_rate = self._compute_oov_rate(data_set)
            if self.unit == "word" and len(words) >= 100 and oov_rate > 90:
                raise create_file_error(
                    data_set.source,
                    None,
                    f"the lang directory covers only {100 - oov_rate:.1f}% of the "
                    f"reference words ({' '.join(words[:5])!r}...). Use one case and "
                    'script for both, or pass `unit="char"` for unsegmented text.',
                )
        speech = {data_set.name: data_set.data for data_set in data_sets}
        self._outputs = find_outputs(speech, self.model, self.cache_dir, self.workers)

    def _compute_oov_rate(self, data_set: DataSet) -> tuple[list[str], float]:
        """Returns the reference words, and the percentage that is out of vocabulary."""
        words = " ".join((data_set.references or {}).values()).split()
        oov_count = sum(word not in self.lang.word_ids for word in words)
        return words, compute_percentage(oov_count, len(words))

    def _search_sets(
        self, names: Sequence[str], weights: GraphWeights
    ) -> Iterator[tuple[str, dict[str, Lattice]]]:
        """Yields the set's name and the lattices of each batch, from one job pool."""
        jobs = [
            (name, batch)
            for name in names
            for batch in split_batches(self._outputs[name], _BATCH_SIZE)
        ]
        search = partial(_search_batch, self._search, weights, self.beams)
        results = run_jobs(search, [batch for _, batch in jobs], self.workers)
        results_with_progress = track_progress(results, "Decoding", "batch", len(jobs))
        return zip((name for name, _ in jobs), results_with_progress, strict=True)

    def get_fixed_weights(self) -> GraphWeights:
        return self.weights

    def tune(self, tuning_set: DataSet) -> GraphWeights:
        """Tunes on lattices, and again if the LM scale changed more than threefold."""
        references, weights = tuning_set.references or {}, self.weights
        for _ in range(2):
            lattices: dict[str, Lattice] = {}
            for _, batch in self._search_sets([tuning_set.name], weights):
                lattices |= batch
            initial = weights
            weights = tune_graph_weights(
                lattices, references, self.lang.words, initial, self.unit
            )
            if initial.lm_scale / 3 <= weights.lm_scale <= initial.lm_scale * 3:
                break
        return weights

    def decode(
        self, data_sets: Sequence[DataSet], weights: GraphWeights
    ) -> Iterator[DecodedSet]:
        names = [data_set.name for data_set in data_sets]
        if self.graph is None:
            joiner = Joiner(self._transducer) if self._transducer else None
            yield from (self._decode_greedy(name, joiner) for name in names)
            return
        for name, jobs in groupby(self._search_sets(names, weights), itemgetter(0)):
            yield self._decode_lattices(name, map(itemgetter(1), jobs), weights)

    def _decode_greedy(self, name: str, joiner: Joiner | None) -> DecodedSet:
        transcribe, table = Transcriber(self.lang), self.lang.symbol_table
        hypotheses: dict[str, str] = {}
        batches = split_batches(self._outputs[name], _BATCH_SIZE)
        for batch in track_progress(batches, "Decoding", "batch"):
            outputs = list(batch.values())
            if joiner:
                paths = [
                    joiner.decode_greedy(frames, table.blank_id, [table.unknown_id])
                    for frames in load_arrays(outputs)
                ]
            else:
                arrays = load_outputs(outputs, len(table), table.blank_id)
                paths = [decode_ctc_greedy(frames, table.blank_id) for frames in arrays]
            hypotheses.update(zip(batch, map(transcribe, paths), strict=True))
        return DecodedSet({_SYSTEM: hypotheses}, Counter())

    def _decode_lattices(
        self, name: str, batches: Iterable[dict[str, Lattice]], weights: GraphWeights
    ) -> DecodedSet:
        """Finds the best paths, and stores each batch's lattices as it arrives."""
        words, label_kinds = self.lang.words, classify_labels(self.lang.words)
        hypotheses: dict[str, str] = {}
        outcomes: Counter[str] = Counter()
        with ExitStack() as stack:
            if self.store_lattices:
                writer = write_lattices(
                    self.out_dir / name,
                    words,
                    frame_shift=read_frame_shift(list(self._outputs[name].values())),
                    blank_id=self.lang.symbol_table.blank_id,
                    **_serialize_weights(weights),
                )
                write_batch = stack.enter_context(writer)
            for batch in batches:
                results = batch.values()
                lattices = [
                    result.apply_weights(weights, label_kinds) for result in results
                ]
                for utterance_id, lattice in zip(batch, lattices, strict=True):
                    hypotheses[utterance_id] = decode_best_path(lattice.graph, words)
                outcomes.update(result.outcome for result in results)
                if self.store_lattices:
                    write_batch(list(batch), lattices)
        if outcomes[PARTIAL]:
            message = "%s: %d utterances reached no final state, and use partial paths."
            log.warning(message, name, outcomes[PARTIAL])
        return DecodedSet({_SYSTEM: hypotheses}, outcomes)

    def create_result(
        self, weights: GraphWeights, sets: Mapping[str, ScoredSet]
    ) -> FirstPass:
        """Returns the driver's results as the return value of :func:`decode`."""
        results = {}
        for name, (data_set, decoded, errors, _) in sets.items():
            outcomes = decoded.details
            results[name] = SetResult(
                wer=errors[_SYSTEM].rate if errors else None,
                oov_rate=self._compute_oov_rate(data_set)[1] if errors else None,
                utterances=len(decoded.hypotheses[_SYSTEM]),
                widened=outcomes[WIDENED] + outcomes[PARTIAL],
                partial=outcomes[PARTIAL],
            )
        head = self.model.head if self.model else "ctc"
        applied = None if self.graph is None else weights
        return FirstPass(applied, self.tuned_on, results, head)

    def summarize(
        self, weights: GraphWeights, sets: Mapping[str, ScoredSet]
    ) -> dict[str, Any]:
        return self.create_result(weights, sets).summary()

    def write_extra_files(
        self, out_dir: Path, weights: GraphWeights, sets: Mapping[str, ScoredSet]
    ) -> None:
        if self.graph is None or not self.store_lattices:
            for name in sets:
                remove_output(out_dir / name / ARCHIVE)


def _parse_speech(
    speech: Sequence[PathLike], tune_on: PathLike | None
) -> tuple[dict[str, Path], str | None]:
    """Returns the paths of all sets by name, and the name of the tuning set."""
    if not speech and tune_on is None:
        raise LwrnnlmError("There is nothing to decode. Give `speech`.")
    paths = parse_named_sets(speech)
    if tune_on is None or str(tune_on) in paths:
        return paths, None if tune_on is None else str(tune_on)
    ((tuning_name, tuning_path),) = parse_named_sets([tune_on]).items()
    for name, path in paths.items():
        if path == tuning_path:
            return paths, name
    return parse_named_sets([tune_on, *speech]), tuning_name


@track_inputs("speech", "lang_dir", "graph")
def decode(
    speech: Sequence[PathLike],
    lang_dir: PathLike,
    graph: PathLike | None,
    out_dir: PathLike,
    *,
    acoustic_model: AcousticModel | str | None = None,
    cache_dir: PathLike | None = None,
    tune_on: PathLike | None = None,
    weights: GraphWeights = DEFAULT_WEIGHTS,
    beams: Beams | None = None,
    unit: str = "word",
    store_lattices: bool = True,
    allow_commands: bool = False,
    encoding: str = "utf-8",
    workers: int | None = None,
) -> FirstPass:
    """Decodes speech sets, and writes the transcripts and lattices of each.

    Args:
        speech: Kaldi-style directories or lhotse cuts, each as ``[NAME=]PATH``.
        lang_dir: The graph's lang directory.
        graph: An ``HLG.pt`` for CTC, an ``LG.pt`` for a transducer, or None for
            greedy decoding with no language model.
        out_dir: Receives ``NAME/{hyp.txt,ref.txt,lattices.npz}`` and
            ``first-pass.json``.
        acoustic_model: The model to run. If None, each speech directory's
            ``logprobs.npz`` is read.
        cache_dir: Stores the acoustic model's outputs. By default, in ``out_dir``.
        tune_on: The tuning set: the name of a set in ``speech``, or another
            ``[NAME=]PATH``, which is then decoded too.
        weights: The weights to apply, or the initial weights for tuning.
        beams: The search's pruning settings.
        unit: ``"word"`` or ``"char"``: the errors to tune on and to report.
        store_lattices: Whether to write the lattices.
        allow_commands: Whether to run the piped commands that produce audio.
        encoding: The encoding of the text files.
        workers: The number of processes. Each loads the graph.

    Returns:
        The weights that were applied, and each set's error rate and counts.
    """
    check_choice("`unit`", unit, ("word", "char"))
    model = (
        AcousticModel(acoustic_model)
        if isinstance(acoustic_model, str)
        else acoustic_model
    )
    beams = beams or Beams()
    optional = {"tune_on": tune_on, "cache_dir": cache_dir}
    names = [name for name, value in optional.items() if value is not None]
    names += list_changed_fields(weights, DEFAULT_WEIGHTS)
    names += list_changed_fields(beams, Beams())
    if model:
        names += list_changed_fields(model, AcousticModel(model.name))
    check_parameters(names, model, graph is not None)
    if graph is not None:
        import_k2("Decoding with a graph")
    paths, tuning_name = _parse_speech(speech, tune_on)
    lang = Lang(lang_dir, encoding)
    sets = {
        name: read_speech_set(name, path, encoding, allow_commands)
        for name, path in paths.items()
    }
    pipeline = _FirstPassPipeline(
        lang=lang,
        graph=graph,
        out_dir=Path(out_dir),
        model=validate_acoustic_model(model, lang.directory / "tokens.txt", encoding),
        cache_dir=cache_dir or Path(out_dir) / ".acoustic-cache",
        weights=weights,
        beams=beams,
        store_lattices=store_lattices,
        encoding=encoding,
        workers=workers,
        unit=unit,
        tuned_on=tuning_name,
    )
    tuning_set = sets[tuning_name] if tuning_name else None
    result = run_experiment(pipeline, list(sets.values()), out_dir, tuning_set)
    return pipeline.create_result(result.weights, result.sets)
