"""The commands that read lattices."""

from __future__ import annotations

import json
from types import SimpleNamespace
from typing import Any

import click

from lwrnnlm_plugin.cli import options, rescoring
from lwrnnlm_plugin.cli.networks import device_option


def _get_rescore_options(*names: str) -> list[click.Parameter]:
    """Returns the named options of ``lwrnnlm rescore``."""
    return [option for option in rescoring.rescore.params if option.name in names]


@click.command()
@click.option(
    "--lattices",
    type=options.EXISTING_PATH,
    required=True,
    help="One set's directory from `lwrnnlm decode`.",
)
@click.option(
    "--num-paths",
    type=options.POSITIVE_INTEGER,
    default=100,
    help="Hypotheses per utterance.",
)
@click.option("--out", type=click.Path(), required=True, help="F.jsonl or F.jsonl.gz.")
@options.workers
def nbest(lattices: str, num_paths: int, out: str, workers: int | None) -> None:
    """Write the top distinct word sequences of each lattice."""
    from lwrnnlm_plugin.core.storage import check_writable
    from lwrnnlm_plugin.hypotheses.top_n import write_nbest

    check_writable(out, is_directory=False)
    write_nbest(lattices, out, num_paths, workers)


_pruning_options = options.combine_options(
    click.option(
        "--beam",
        type=click.FloatRange(min=0),
        help="The pruning beam.  [default: 6; no limit for n-grams]",
    ),
    click.option(
        "--max-active",
        type=options.POSITIVE_INTEGER,
        help="The maximum arcs per word position.  [default: 64; 5000 for n-grams]",
    ),
    click.option(
        "--history",
        type=click.IntRange(min=0),
        default=3,
        help="Paths that end in this many equal words share a network's state.",
    ),
    click.option(
        "--branches",
        type=options.POSITIVE_INTEGER,
        default=1000,
        help="The maximum branches in a first-pass word lattice.",
    ),
    click.option(
        "--num-paths",
        type=options.POSITIVE_INTEGER,
        default=100,
        help="Top paths for Viterbi scoring and for tuning.",
    ),
)


@click.command(
    "rescore-lattices",
    params=_get_rescore_options("lm", "subtract_lm", "weights", "out_dir", "cache_dir")
    + _get_rescore_options("scoring", "combine", "keep_all", "metric", "ignore_score")
    + _get_rescore_options("match_lms"),
)
@click.option(
    "--lattices",
    metavar="[NAME=]DIR",
    multiple=True,
    required=True,
    help="One set's directory from `lwrnnlm decode`. Repeatable.",
)
@click.option(
    "--tune-on", type=options.EXISTING_PATH, help="The dev set's lattice directory."
)
@_pruning_options
@click.option(
    "--tokens",
    type=options.EXISTING_PATH,
    help="tokens.txt, for exact word times in the CTM.",
)
@click.option(
    "--frame-shift",
    type=click.FloatRange(min=0, min_open=True),
    help="Seconds per frame, if decoding did not store it.",
)
@options.units
@device_option
@options.encoding
@options.workers
@options.as_json
def rescore_lattices(**values: Any) -> None:
    """Rescore whole lattices, with weights tuned on a dev set.

    Writes OUT_DIR/NAME/hyp.txt and hyp.ctm for each set, and OUT_DIR/weights.json.
    --unit and --bpe-model are for ARPA files; a model directory stores its own units.
    """
    from lwrnnlm_plugin.experiments.lattice_sets import rescore_lattice_sets
    from lwrnnlm_plugin.experiments.set_names import parse_named_sets
    from lwrnnlm_plugin.rescoring.lattices import Pruning

    args = SimpleNamespace(**values)
    arguments = rescoring.parse_rescoring_options(args)
    if args.weights and arguments["scoring"] == "marginal":
        reason = "with --weights that were tuned for marginal scoring"
        options.refuse_unused_options(["num_paths"], reason)
    if not rescoring.has_arpa_file(args):
        options.refuse_unused_options(["encoding"], "without an ARPA file")
    if options.get_explicit_options(["history"]) and all(
        getattr(lm.scorer, "context_length", None) is not None
        for lm in arguments["lms"] + arguments["subtract"]
    ):
        reason = "on LMs with a fixed context length, such as n-grams"
        options.refuse_unused_options(["history"], reason)
    limits = args.beam, args.max_active, args.history, args.branches, args.num_paths
    summary = rescore_lattice_sets(
        parse_named_sets(args.lattices),
        tune_on=args.tune_on,
        pruning=Pruning(*limits),
        tokens=args.tokens,
        frame_shift=args.frame_shift,
        workers=args.workers,
        **arguments,
    )
    click.echo(
        json.dumps(summary) if args.as_json else rescoring.format_summary(summary)
    )
