"""The wer and report commands."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from lwrnnlm_plugin.cli import options

_TOKEN_NAMES = {"wer": "words", "cer": "characters", "mer": "tokens"}

DIRECTORY = click.Path(file_okay=False)
metric = click.option(
    "--metric",
    type=click.Choice(["wer", "cer"]),
    default="wer",
    help="The rate to tune or compare by. Use cer for text without spaces.",
)
train_text = click.option(
    "--train-text",
    type=click.Path(exists=True, path_type=Path),
    multiple=True,
    help="Warn of references in this training text. Repeat it to search several files.",
)


def _format_result(result: dict[str, Any], metric: str) -> Iterator[str]:
    from lwrnnlm_plugin.metrics.bootstrap import Difference

    counts = result.get(f"{metric}_counts", result)
    yield (
        "{metric} {rate:.2f}%  {errors:,} errors in {words:,} {tokens} of "
        "{utterances:,} utterances: {substitutions:,} sub, {deletions:,} del, "
        "{insertions:,} ins"
    ).format_map(
        counts
        | {"metric": metric.upper(), "rate": result[metric]}
        | {"tokens": _TOKEN_NAMES[metric]}
    )
    for name in _TOKEN_NAMES:
        if name != metric and result.get(name) is not None:
            yield f"{name.upper()} {result[name]:.2f}%"
    if "against_baseline" in result:
        difference = Difference(**result["against_baseline"])
        change = f"change and 95% interval: {difference}"
        if difference.interval is None:
            change = f"change: {difference.change:+.2f} (too few utterances to test it)"
        rate = result[f"baseline_{metric}"]
        yield f"Baseline {metric.upper()} {rate:.2f}%  {change}"
    if "oov_rate" in result:
        yield f"OOV {result['oov_rate']:.2f}%"
    if "in_training_text" in result:
        yield f"References in the training text: {len(result['in_training_text']):,}"


@click.command()
@click.option(
    "--ref",
    type=options.EXISTING_PATH,
    required=True,
    help="'id words' lines, a Kaldi directory, a manifest, or a CSV, trn, stm or ctm "
    "file.",
)
@click.option(
    "--hyp",
    type=options.EXISTING_PATH,
    required=True,
    help="Hypotheses, in any format of --ref.",
)
@click.option(
    "--format",
    "layout",
    type=click.Choice(["auto", "kaldi", "plain", "trn"]),
    default="auto",
    help="auto detects each file's format, and refuses ids that look like words. "
    "plain pairs lines without ids.",
)
@click.option(
    "--ignore-case", is_flag=True, help="Fold case, as sclite does without -s."
)
@click.option(
    "--baseline", type=options.EXISTING_PATH, help="Hypotheses to compare with."
)
@click.option(
    "--metric",
    type=click.Choice(list(_TOKEN_NAMES)),
    default="wer",
    help="The rate to itemize, compare and write. mer, the mixed error rate, counts "
    "Chinese and Japanese by character and other scripts by word.",
)
@click.option(
    "--lm", type=options.EXISTING_PATH, help="Also report this MODEL's OOV rate."
)
@train_text
@click.option("--out-dir", type=DIRECTORY, help="Write icefall's result files here.")
@options.encoding
@options.as_json
def wer(as_json: bool, **settings: Any) -> None:
    """Word, character and mixed error rates, in percent, as sclite counts them.

    Lines are joined by id. A reference with no hypothesis counts as deletions.
    """
    from lwrnnlm_plugin.experiments.file_scoring import score_files

    result = score_files(**settings)
    lines = _format_result(result, settings["metric"])
    click.echo(json.dumps(result) if as_json else "\n".join(lines))


@click.command()
@click.option(
    "--results",
    "folder",
    type=options.EXISTING_PATH,
    required=True,
    help="A directory of SYSTEM/SET/hyp.txt, ref.txt and, optionally, ppl.json.",
)
@click.option(
    "--system",
    "systems",
    multiple=True,
    required=True,
    help="A system to include, as a row.",
)
@click.option("--set", "sets", multiple=True, required=True, help="A test set.")
@click.option("--baseline", help="The system to compare with.  [default: the first]")
@click.option("--title", default="Results", help="The report's heading.")
@click.option("--note", "notes", multiple=True, help="A line to print below the table.")
@click.option("--cer", is_flag=True, help="Add CER columns.")
@train_text
@click.option("--out-dir", type=DIRECTORY, required=True, help="The output directory.")
@options.encoding
def report(out_dir: str, **settings: Any) -> None:
    """Print perplexity and WER by system and set, and write an HTML report.

    Writes table.md, results.json and report.html. --system, --set and --note repeat.
    """
    from lwrnnlm_plugin.experiments.report import write_report
    from lwrnnlm_plugin.experiments.results import read_results

    results = read_results(**settings)
    write_report(results, out_dir)
    click.echo(results.table())
