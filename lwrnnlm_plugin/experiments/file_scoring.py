"""Scoring one file of hypotheses, for ``lwrnnlm wer``."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lwrnnlm_plugin.core.errors import check_choice
from lwrnnlm_plugin.core.files import PathLike, lock_output_directory
from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.experiments.result_files import serialize_difference
from lwrnnlm_plugin.lm.loading import load_model
from lwrnnlm_plugin.metrics.alignment import AlignmentLimitError
from lwrnnlm_plugin.metrics.bootstrap import paired_bootstrap
from lwrnnlm_plugin.metrics.coverage import compute_oov_rate, find_leaks
from lwrnnlm_plugin.metrics.icefall_files import write_icefall_files
from lwrnnlm_plugin.metrics.pairing import TranscriptFile, pair_files
from lwrnnlm_plugin.metrics.wer import (
    METRIC_UNITS,
    Errors,
    Transcripts,
    count_errors,
    warn_of_unmatched,
)
from lwrnnlm_plugin.text.vocabulary import Vocabulary
from lwrnnlm_plugin.text.word_segmentation import CJK_CHARACTER


class _PairingOptions(NamedTuple):
    layout: str = "auto"
    ignore_case: bool = False


def _count_all_errors(
    refs: Transcripts, hyps: Transcripts, metric: str
) -> dict[str, Errors]:
    """Returns the errors by metric. Only the WER and ``metric`` are mandatory."""
    errors = {"wer": count_errors(refs, hyps)}
    has_cjk = any(map(CJK_CHARACTER.search, [*refs.values(), *hyps.values()]))
    for name in ("cer", "mer") if has_cjk or metric == "mer" else ("cer",):
        try:
            errors[name] = count_errors(refs, hyps, METRIC_UNITS[name])
        except AlignmentLimitError as error:
            if name == metric:
                raise
            log.warning("There is no %s. %s", name.upper(), error)
    return errors


def _compute_oov_rate(refs: Transcripts, vocab: Vocabulary, ignore_case: bool) -> float:
    """Returns the OOV rate. With ``ignore_case``, ``refs`` are in upper case."""
    if not ignore_case:
        return compute_oov_rate(refs, vocab)
    if vocab.units.kind == "piece":
        lower = {key: text.lower() for key, text in refs.items()}
        return min(compute_oov_rate(refs, vocab), compute_oov_rate(lower, vocab))
    upper = [word.upper() for word in vocab.words]
    return compute_oov_rate(refs, Vocabulary([*vocab.words, *upper], vocab.units))


@track_inputs("ref", "hyp", "baseline", "lm", "train_text")
def score_files(
    ref: PathLike,
    hyp: PathLike,
    *,
    baseline: PathLike | None = None,
    lm: PathLike | None = None,
    train_text: PathLike | Sequence[PathLike] | None = None,
    out_dir: PathLike | None = None,
    metric: str = "wer",
    encoding: str = "utf-8",
    **options: Any,
) -> dict[str, Any]:
    """Returns the error rates and the counts behind the WER, as a JSON object.

    ``"mer"`` is present if the files hold Chinese or Japanese, or it is the ``metric``.
    A rate is None if an utterance is too long to align in its unit.

    Args:
        ref: The references.
        hyp: The hypotheses.
        baseline: Other hypotheses, to compare by the paired bootstrap.
        lm: A model, for its OOV rate on the references.
        train_text: One or more texts to search for the references.
        out_dir: Where to write icefall's result files. Its name is the set's.
        metric: ``"wer"``, ``"cer"`` or ``"mer"``, for the comparison and those files.
            The counts behind a CER or MER are under ``"cer_counts"`` or
            ``"mer_counts"``.
        encoding: The files' encoding.
        options: ``layout`` and ``ignore_case``, as in
            :func:`lwrnnlm_plugin.metrics.pairing.read_pair`.
    """
    layout, ignore_case = _PairingOptions(**options)
    check_choice("`metric`", metric, tuple(METRIC_UNITS))
    references = TranscriptFile(ref, layout, encoding)

    def read_system(path: PathLike) -> tuple[dict[str, str], dict[str, str]]:
        hypotheses = TranscriptFile(path, layout, encoding, is_hypothesis=True)
        return pair_files(references, hypotheses, ignore_case)

    refs, hyps = read_system(hyp)
    errors = _count_all_errors(refs, hyps, metric)
    warn_of_unmatched(errors["wer"], hyp)
    results: dict[str, Any] = {"wer": None, "cer": None}
    results |= {name: counts.rate for name, counts in errors.items()} | errors[
        "wer"
    ].summary()
    if metric != "wer":
        results[f"{metric}_counts"] = errors[metric].summary()
    systems, unit = {"hyp": hyps}, METRIC_UNITS[metric]
    if baseline is not None:
        baseline_refs, systems["baseline"] = read_system(baseline)
        baseline_errors = count_errors(baseline_refs, systems["baseline"], unit)
        warn_of_unmatched(baseline_errors, baseline)
        results[f"baseline_{metric}"] = baseline_errors.rate
        results["against_baseline"] = serialize_difference(
            paired_bootstrap(errors[metric], baseline_errors)
        )
    if lm is not None:
        vocab = load_model(lm, encoding=encoding).vocab
        results["oov_rate"] = _compute_oov_rate(refs, vocab, ignore_case)
    if train_text:
        leaks = find_leaks({str(ref): refs}, train_text, encoding=encoding)
        results["in_training_text"] = leaks[str(ref)].ids
    if out_dir is not None:
        name = Path(out_dir).resolve().name
        with lock_output_directory(out_dir):
            write_icefall_files(out_dir, name, refs, systems, unit)
    return results
