"""The rescore command."""

from __future__ import annotations

import json
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

from lwrnnlm_plugin.cli import options
from lwrnnlm_plugin.cli.evaluation import DIRECTORY, metric, train_text
from lwrnnlm_plugin.cli.networks import device_option
from lwrnnlm_plugin.core.errors import create_file_error

if TYPE_CHECKING:
    from lwrnnlm_plugin.rescoring.score_cache import ListScorer
    from lwrnnlm_plugin.text.units import Units

_METRICS = {"word": "wer", "char": "cer"}
# The table labels of the keys in results.json.
_TERM_LABELS = {"oov_penalty": "OOV penalty", "spelling_scale": "spelling scale"}
_WEIGHT_LABELS = {
    "first_pass_lm_scale": "first-pass LM scale",
    "word_penalty": "word penalty",
    "letter_bonus": "letter bonus",
}
_RATE_LABELS = {
    "first_pass_wer": "first pass",
    "wer": "WER",
    "oracle_wer": "oracle",
    "cer": "CER",
}


def _parse_weights_options(args: SimpleNamespace) -> dict[str, Any]:
    """Returns the keyword arguments for tuning, or else those for saved weights."""
    from lwrnnlm_plugin.experiments.nbest_sets import check_weights_source
    from lwrnnlm_plugin.scoring.weights import Weights

    check_weights_source(args.tune_on, args.weights)
    if args.tune_on:
        options.refuse_unused_options(["match_lms"], "with --tune-on")
        return {
            "scoring": args.scoring,
            "ignore_scores": args.ignore_score,
            "combine": args.combine,
            "keep_all": args.keep_all,
            "unit": "word" if args.metric == "wer" else "char",
        }
    tuning_options = "combine", "keep_all", "ignore_score", "tune_ref"
    options.refuse_unused_options(tuning_options, "with --weights")
    weights = Weights.load(args.weights)
    saved = {"scoring": weights.scoring, "metric": _METRICS[weights.unit]}
    for name, value in saved.items():
        if getattr(args, name) != value and options.get_explicit_options([name]):
            message = f"these were tuned with --{name} {value}. Use that."
            raise create_file_error(args.weights, None, message)
    return {"weights": weights, "scoring": weights.scoring, "match_lms": args.match_lms}


def _check_lm_options(
    args: SimpleNamespace, scorers: list[ListScorer], units: Units
) -> None:
    """Refuses options that apply to none of the LMs. Only then are the LMs loaded."""

    unit_options = "unit", "bpe_model", "word_boundary"
    if not scorers:
        options.refuse_unused_options([*unit_options, "cache_dir"], "without an LM")
    elif (
        options.get_explicit_options(unit_options)
        and not has_arpa_file(args)
        and all(lm.scorer.vocab.units != units for lm in scorers)
    ):
        reason = "on model directories, which store their own units"
        options.refuse_unused_options(unit_options, reason)
    options.check_device_option(lm.scorer for lm in scorers)


def parse_rescoring_options(args: SimpleNamespace) -> dict[str, Any]:
    """Returns the keyword arguments that both rescoring functions take."""
    from lwrnnlm_plugin.rescoring.score_cache import ListScorer

    arguments = _parse_weights_options(args)
    cache_dir = args.cache_dir or Path(args.out_dir) / "cache"
    units = options.make_units(args.unit, args.bpe_model, args.word_boundary)
    settings = arguments["scoring"], cache_dir, units, args.workers, args.encoding
    lms = [ListScorer(path, *settings) for path in args.lm]
    subtract = [ListScorer(path, *settings) for path in args.subtract_lm]
    _check_lm_options(args, lms + subtract, units)
    return arguments | {"lms": lms, "subtract": subtract, "out_dir": args.out_dir}


def has_arpa_file(args: SimpleNamespace) -> bool:
    """Tells whether any ``--lm`` or ``--subtract-lm`` is a file."""
    return not all(Path(path).is_dir() for path in (*args.lm, *args.subtract_lm))


def format_summary(summary: dict[str, Any]) -> str:
    """Returns the weights and each set's error rates, as two tables."""
    from lwrnnlm_plugin.experiments.tables import format_markdown_table

    weights = summary["weights"]
    values = [*zip(weights["lms"], summary["lm_weights"], strict=True)]
    values += weights["extra"].items()
    values += [
        (f"{label} ({weights['lms'][term['members'][0]]})", term[key])
        for term in weights["terms"]
        for key, label in _TERM_LABELS.items()
        if term[key]
    ]
    values += [(label, weights[key]) for key, label in _WEIGHT_LABELS.items()]
    weight_rows = [["weight", "value"]]
    weight_rows += [[name, f"{value:.4g}"] for name, value in values]
    set_rows = [["set", *_RATE_LABELS.values(), "WER change, 95%", "changed", "empty"]]
    for name, entry in summary["sets"].items():
        rates = ["-"] * (len(_RATE_LABELS) + 1)
        if entry["wer"] is not None:
            rates = [f"{entry[key]:.2f}" for key in _RATE_LABELS]
            interval = entry["wer_change_interval"]
            rates.append("{:+.2f} to {:+.2f}".format(*interval) if interval else "-")
        changed = f"{entry['changed']}/{entry['utterances']}"
        set_rows.append([name, *rates, changed, str(entry["empty"])])
    return "\n\n".join(map(format_markdown_table, [weight_rows, set_rows]))


@click.command()
@click.option(
    "--nbest",
    metavar="[NAME=]F",
    multiple=True,
    required=True,
    help="Lists to rescore: JSON Lines, or Kaldi's or ESPnet's directory. Repeatable.",
)
@click.option(
    "--lm", type=options.EXISTING_PATH, multiple=True, help="A MODEL. Repeatable."
)
@click.option(
    "--subtract-lm",
    type=options.EXISTING_PATH,
    multiple=True,
    help="A MODEL that estimates the decoder's internal LM.",
)
@click.option(
    "--tune-on", type=options.EXISTING_PATH, help="Dev lists, with references."
)
@click.option(
    "--weights",
    type=options.EXISTING_PATH,
    help="A weights.json, instead of --tune-on.",
)
@click.option(
    "--match-lms",
    type=click.Choice(["content", "position"]),
    default="content",
    help="How LMs are matched to --weights. position accepts any, in the saved order.",
)
@click.option("--out-dir", type=DIRECTORY, required=True)
@options.scoring
@click.option(
    "--combine",
    type=click.Choice(["auto", "linear", "log-linear"]),
    default="auto",
    help="For LMs with one vocabulary. auto selects on the dev set.",
)
@click.option(
    "--keep-all", is_flag=True, help="Keep every LM, and skip the cross-validation."
)
@metric
@click.option(
    "--ignore-score",
    multiple=True,
    help="Exclude spelling, letters or an extra score from tuning.",
)
@click.option(
    "--ref",
    metavar="[NAME=]F",
    multiple=True,
    help="'id words' references for a set whose lists have none.",
)
@click.option(
    "--tune-ref", type=options.EXISTING_PATH, help="References for --tune-on."
)
@click.option(
    "--acoustic-scale",
    default=0.1,
    help="The first pass's acoustic scale, for Kaldi's lists.",
)
@train_text
@click.option(
    "--cache-dir",
    type=DIRECTORY,
    help="Stores LM scores for reuse.  [default: OUT_DIR/cache]",
)
@options.units
@device_option
@options.encoding
@options.workers
@options.as_json
def rescore(**values: Any) -> None:
    """Rescore N-best lists, with weights tuned on a dev set.

    Writes OUT_DIR/NAME/hyp.txt for each set, and OUT_DIR/weights.json. --unit and
    --bpe-model are for ARPA files; a model directory stores its own units.
    """
    from lwrnnlm_plugin.experiments.nbest_sets import read_nbest_sets, rescore_sets
    from lwrnnlm_plugin.experiments.set_names import parse_named_sets
    from lwrnnlm_plugin.hypotheses.nbest import is_kaldi_directory

    args = SimpleNamespace(**values)
    arguments = parse_rescoring_options(args)
    paths = [*parse_named_sets(args.nbest).values(), args.tune_on]
    if not any(map(is_kaldi_directory, filter(None, paths))):
        options.refuse_unused_options(["acoustic_scale"], "without Kaldi's lists")
    sets, tuning_lists = read_nbest_sets(
        args.nbest,
        args.ref,
        args.tune_on,
        args.tune_ref,
        args.train_text,
        args.acoustic_scale,
        args.encoding,
    )
    summary = rescore_sets(sets, tune_on=tuning_lists, **arguments)
    click.echo(json.dumps(summary) if args.as_json else format_summary(summary))
