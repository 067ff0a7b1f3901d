"""The decode command."""

import json
from typing import Any

import click

from lwrnnlm_plugin.cli import options
from lwrnnlm_plugin.cli.graphs import graph_weights, lang_dir


def _format_summary(summary: dict[str, Any], unit: str) -> str:
    lines, metric = [], "WER" if unit == "word" else "CER"
    if weights := summary["weights"]:
        line = ", ".join(f"{name} {value:g}" for name, value in weights.items())
        tuned_on = summary["tuned_on"]
        lines.append(f"{line} (tuned on {tuned_on})" if tuned_on else line)
    for name, entry in summary["sets"].items():
        rates = ""
        if entry["wer"] is not None:
            rates = f"{metric} {entry['wer']:.2f}, OOV {entry['oov_rate']:.2f}%, "
        counts = f"{entry['utterances']} utterances, {entry['widened']} retried"
        lines.append(f"{name}: {rates}{counts}")
    return "\n".join(lines)


@click.command()
@click.option(
    "--speech",
    multiple=True,
    metavar="[NAME=]PATH",
    help="A Kaldi-style directory or lhotse cuts. Repeat it for more sets.",
)
@lang_dir
@click.option(
    "--graph", type=options.EXISTING_PATH, help="HLG.pt, or a transducer's LG.pt."
)
@click.option("--greedy", is_flag=True, help="Use no graph and no language model.")
@click.option(
    "--out-dir", type=click.Path(), required=True, help="Receives a directory per set."
)
@click.option(
    "--tune-on",
    metavar="NAME|[NAME=]PATH",
    help="The dev set on which the LM scale and penalties are tuned.",
)
@graph_weights(0.4)
@click.option(
    "--acoustic-model",
    help="icefall's ONNX export (a CTC model, a transducer's encoder*.onnx, or their "
    "directory), a TorchScript file, or a Hugging Face CTC model.  "
    "[default: each directory's logprobs.npz]",
)
@click.option(
    "--model-input",
    type=click.Choice(["auto", "waveform", "fbank"]),
    default="auto",
    help="The input of a TorchScript model.",
)
@click.option(
    "--sampling-rate",
    type=options.POSITIVE_INTEGER,
    default=16000,
    help="The sampling rate of an ONNX or TorchScript model.",
)
@click.option(
    "--head",
    type=click.Choice(["auto", "ctc", "transducer"]),
    default="auto",
    help="auto selects CTC if the model has both.",
)
@click.option(
    "--pad-frames",
    default=30,
    help="Frames of silence to append for a transducer or a streaming CTC model.",
)
@click.option(
    "--device", default="cpu", help="For the acoustic model: cpu, cuda or cuda:N."
)
@click.option(
    "--cache-dir",
    type=click.Path(file_okay=False),
    help="Stores the acoustic model's outputs.  [default: in --out-dir]",
)
@click.option("--search-beam", default=14.0, help="The pruning beam of the search.")
@click.option("--output-beam", default=8.0, help="The pruning beam of the lattice.")
@click.option("--min-active-states", default=20, help="The minimum per frame, for CTC.")
@click.option("--max-active-states", default=500, help="The maximum per frame.")
@click.option(
    "--skip-margin",
    default=5.0,
    help="A run of frames in which one token leads by this much is searched as one "
    "frame, for CTC. inf keeps all frames.",
)
@click.option(
    "--max-contexts",
    default=16,
    help="The maximum decoder contexts per frame, for a transducer.",
)
@click.option(
    "--unit",
    type=click.Choice(["word", "char"]),
    default="word",
    help="Tune on and report WER or CER.",
)
@click.option(
    "--lattices/--no-lattices", "store_lattices", default=True, help="Store lattices."
)
@click.option("--allow-commands", is_flag=True, help="Run piped audio commands.")
@options.encoding
@options.workers
@options.as_json
def decode(
    greedy: bool,
    acoustic_model: str | None,
    model_input: str,
    sampling_rate: int,
    device: str,
    head: str,
    pad_frames: int,
    as_json: bool,
    **settings: Any,
) -> None:
    """Decode speech by CTC through HLG, or by a transducer through LG."""
    from lwrnnlm_plugin.acoustic.model import AcousticModel
    from lwrnnlm_plugin.experiments import first_pass
    from lwrnnlm_plugin.experiments.first_pass_options import (
        GRAPH_OPTIONS,
        check_parameters,
    )
    from lwrnnlm_plugin.graphs.weights import GraphWeights
    from lwrnnlm_plugin.search.k2_search import Beams

    if greedy == bool(settings["graph"]):
        raise click.UsageError("Give either --graph or --greedy.")
    weights, beams = (
        options.pop_settings(settings, GraphWeights),
        options.pop_settings(settings, Beams),
    )
    model = None
    if acoustic_model:
        model = AcousticModel(
            acoustic_model, model_input, sampling_rate, device, head, pad_frames
        )
    elif head == "transducer":
        raise click.UsageError("--head transducer needs an --acoustic-model.")
    # decode() cannot tell an option that was set to its default from an absent one.
    if greedy:
        # --no-lattices describes what greedy decoding does.
        accepted = set() if settings["store_lattices"] else {"--lattices"}
        options.refuse_unused_options({*GRAPH_OPTIONS} - accepted, "with --greedy")
    parameters = click.get_current_context().params
    names = [name for name in parameters if options.get_explicit_options([name])]
    check_parameters(names, model, not greedy)
    result = first_pass.decode(
        acoustic_model=model, weights=weights, beams=beams, **settings
    )
    summary = result.summary()
    click.echo(
        json.dumps(summary) if as_json else _format_summary(summary, settings["unit"])
    )
