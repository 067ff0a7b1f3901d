"""The commands of shallow, deep and cold fusion."""

from __future__ import annotations

import json
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from lwrnnlm_plugin.cli import options
from lwrnnlm_plugin.experiments.las_settings import FUSIONS, LasSettings

if TYPE_CHECKING:
    from lwrnnlm_plugin.experiments.recognizers import FusionRecognizer

_setting = partial(options.create_setting_option, LasSettings)


def _format_summary(summary: dict[str, Any]) -> str:
    from lwrnnlm_plugin.experiments.tables import format_markdown_table
    from lwrnnlm_plugin.metrics.bootstrap import Difference

    weight_names, rows = ["lm_scale", "subtract_scale", "length_bonus"], []
    for index, (system, entry) in enumerate(summary.items()):
        row = [system, *(f"{entry[name]:g}" for name in weight_names)]
        for result in entry["sets"].values():
            change = str(Difference(**result["against_baseline"])) if index else ""
            row += [f"{result['wer']:.2f}", change]
        rows.append(row)
    header = ["system", *weight_names]
    for name in entry["sets"]:
        header += [
            f"{name} {'CER' if entry['unit'] == 'char' else 'WER'}",
            "change [95%]",
        ]
    return format_markdown_table([header, *rows])


@click.command()
@click.option("--whisper", help="A Whisper model's Hugging Face name or directory.")
@click.option("--las", type=options.EXISTING_PATH, help="A decoder from train-las.")
@click.option(
    "--tokens",
    type=options.EXISTING_PATH,
    help="A CTC model's tokens.txt or vocab.json.",
)
@click.option(
    "--acoustic-model",
    help="The CTC model, as for decode.  [default: each directory's logprobs.npz]",
)
@click.option(
    "--speech",
    multiple=True,
    required=True,
    metavar="[NAME=]PATH",
    help="A Kaldi-style directory or lhotse cuts. Repeat it for more sets.",
)
@click.option(
    "--lm",
    "lms",
    multiple=True,
    metavar="[NAME=]MODEL",
    help="An LM to fuse. Each defines one system. Repeatable.",
)
@click.option(
    "--subtract", metavar="[NAME=]MODEL", help="Also try each LM minus this one."
)
@click.option(
    "--swap-lm",
    type=options.EXISTING_PATH,
    help="Replaces a cold fusion decoder's own LM.",
)
@click.option(
    "--out-dir",
    type=click.Path(),
    required=True,
    help="Receives SYSTEM/SET directories.",
)
@click.option("--tune-on", type=options.EXISTING_PATH, help="The dev set.")
@click.option(
    "--tuning-utterances",
    type=options.POSITIVE_INTEGER,
    help="Limit tuning to this many utterances.",
)
@click.option(
    "--lm-scale", "lm_scales", type=float, multiple=True, help="The scale of each --lm."
)
@click.option(
    "--subtract-scale",
    "subtract_scales",
    type=float,
    multiple=True,
    help="The scale of --subtract.",
)
@click.option(
    "--length-bonus",
    "length_bonuses",
    type=float,
    multiple=True,
    help="The score added per word.",
)
@click.option(
    "--unknown-penalty", default=5.0, help="The penalty for an out-of-vocabulary word."
)
@click.option("--beam", default=8, help="The hypotheses to keep after each token.")
@click.option(
    "--margin", default=12.0, help="Prune hypotheses this far below the best score."
)
@click.option(
    "--baseline-name", default="no-lm", help="The name of the system with no --lm."
)
@click.option("--device", default="cpu", help="For Whisper or the CTC model.")
@click.option("--bfloat16", is_flag=True, help="Run Whisper in bfloat16.")
@click.option(
    "--cache-dir",
    type=click.Path(file_okay=False),
    help="Stores finished batches.  [default: in --out-dir]",
)
@click.option("--allow-commands", is_flag=True, help="Run piped audio commands.")
@options.encoding
@options.workers
@options.as_json
def fuse(
    whisper: str | None,
    las: str | None,
    tokens: str | None,
    acoustic_model: str | None,
    swap_lm: str | None,
    device: str,
    bfloat16: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Shallow fusion with Whisper, a CTC model or a small attention decoder.

    Decodes with no LM and with each --lm, and prints the WERs. Repeat --lm-scale,
    --subtract-scale or --length-bonus to replace the values that tuning tries.
    """
    from lwrnnlm_plugin.experiments import shallow_fusion
    from lwrnnlm_plugin.experiments.recognizers import Whisper, load_ctc_recognizer
    from lwrnnlm_plugin.search.label_synchronous import FusionBeam

    if sum(map(bool, (whisper, las, tokens or acoustic_model))) != 1:
        raise click.UsageError(
            "Give one of --whisper, --las, or for CTC --tokens or --acoustic-model."
        )
    if (swap_lm and not las) or (bfloat16 and not whisper):
        raise click.UsageError("--swap-lm needs --las, and --bfloat16 needs --whisper.")
    if not (whisper or acoustic_model):
        options.refuse_unused_options(
            ["device", "allow_commands"], "without --whisper or --acoustic-model"
        )
    if not settings["lms"]:
        options.refuse_unused_options(["unknown_penalty"], "without --lm")
    if device != "cpu" and settings["workers"] != 1:
        options.refuse_unused_options(["workers"], f"with --device {device}")
    grid = options.pop_settings(settings, shallow_fusion.FusionGrid)
    beam = options.pop_settings(settings, FusionBeam)
    recognizer: FusionRecognizer
    if whisper:
        recognizer = Whisper(whisper, device, bfloat16)
    elif las:
        from lwrnnlm_plugin.experiments.las_recognizer import Las

        recognizer = Las.open(las, swap_lm)
    else:
        recognizer = load_ctc_recognizer(
            tokens, acoustic_model, device, settings["encoding"]
        )
    summary = shallow_fusion.fuse(recognizer, grid=grid, beam=beam, **settings)
    click.echo(json.dumps(summary) if as_json else _format_summary(summary))


@click.command()
@click.option(
    "--train",
    type=options.EXISTING_PATH,
    required=True,
    help="A directory with text and a CTC model's logprobs.npz.",
)
@click.option(
    "--valid",
    type=options.EXISTING_PATH,
    required=True,
    help="A directory like --train, for validation.",
)
@click.option(
    "--tokens",
    type=options.EXISTING_PATH,
    required=True,
    help="That model's character table.",
)
@_setting("fusion", "How --lm is fused.", click.Choice(FUSIONS))
@click.option("--lm", type=options.EXISTING_PATH, help="A MODEL of those characters.")
@click.option(
    "--init",
    type=options.EXISTING_PATH,
    help="The decoder to initialize deep fusion from.",
)
@_setting("hidden_size", "The size of the LSTM.")
@_setting("dropout", "Fraction of units zeroed in training.")
@_setting("masking", "Fraction of input frames zeroed in training.")
@_setting("epochs", "Training epochs. The best is kept.")
@_setting("learning_rate", "The initial rate, which decays to 0.")
@_setting("batch_size", "Utterances in each update.")
@options.seed
@options.encoding
@click.option("--out", required=True, help="The directory to write.")
def train_las(out: str, **values: Any) -> None:
    """Train a small listen-attend-spell decoder, alone or with deep or cold fusion."""
    from lwrnnlm_plugin.core.storage import check_writable
    from lwrnnlm_plugin.experiments import las_training
    from lwrnnlm_plugin.experiments.las import load_las

    if (
        values["init"]
        and load_las(values["init"]).settings.hidden_size != values["hidden_size"]
    ):
        options.refuse_unused_options(
            ["hidden_size"], "with --init, whose size is kept"
        )
    check_writable(out)
    settings = options.pop_settings(values, LasSettings)
    las_training.train_las(settings=settings, **values).save(out)
