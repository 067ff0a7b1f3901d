"""Writes the fusion recipe's tables and learning curves."""

from pathlib import Path

import click
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from lwrnnlm_plugin import paired_bootstrap, read_results, write_report
from lwrnnlm_plugin.core.files import atomic_write
from lwrnnlm_plugin.core.storage import read_record
from lwrnnlm_plugin.experiments.results import Results
from lwrnnlm_plugin.experiments.tables import format_markdown_table

DECODERS = ("no-lm", "deep", "cold", "cold-ngram")
SYSTEMS = ("no-lm", "shallow", "deep", "cold")
NGRAM_SYSTEMS = ("shallow-ngram", "cold-ngram", "cold-swapped")
SWAP_COMPARISONS = (("cold-swapped", "cold"), ("cold-swapped", "cold-ngram"))

# Each decoder's losses, by epoch.
Curves = dict[str, list[dict[str, float]]]


def format_wer_table(results: Results) -> str:
    """Returns each system's WER, and its change from that of no LM."""
    rows = [["system"]]
    rows[0] += [
        label for name in results.sets for label in (f"{name} WER", "change [95%]")
    ]
    for system in results.systems:
        rows.append([system])
        for cell in (results.cells[system, name] for name in results.sets):
            rows[-1] += [cell.text("WER"), str(cell.difference or "")]
    return format_markdown_table(rows)


def format_swap_table(results: Results) -> str:
    """Returns the WER of the swapped LM against the original and retraining."""
    rows = [["WER of", *results.sets]]
    for pair in SWAP_COMPARISONS:
        rows.append([" minus ".join(pair)])
        for name in results.sets:
            swapped, other = (results.cells[system, name].words for system in pair)
            rows[-1].append(
                str(paired_bootstrap(swapped, other)) if swapped and other else "-"
            )
    return format_markdown_table(rows)


def format_loss_table(curves: Curves) -> str:
    """Returns the validation losses after epochs 1, 2, 4... and the best."""
    epochs = [2**i for i in range(min(map(len, curves.values())).bit_length())]
    rows = [["validation loss after epoch", *map(str, epochs), "best"]]
    for name, history in curves.items():
        valid_losses = [epoch["valid"] for epoch in history]
        selected_losses = [
            *(valid_losses[epoch - 1] for epoch in epochs),
            min(valid_losses),
        ]
        rows.append([name, *(f"{loss:.3f}" for loss in selected_losses)])
    return format_markdown_table(rows)


def plot_losses(curves: Curves, path: Path) -> None:
    """Plots the losses. Deep fusion's epochs come after those of its decoder."""
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    titles = {"train": "training, frames masked", "valid": "held-out speakers"}
    for axes, part in zip(figure.subplots(1, 2), titles, strict=True):
        for name, history in curves.items():
            first_epoch = 1 + len(curves["no-lm"]) * (name == "deep")
            epochs = range(first_epoch, first_epoch + len(history))
            axes.plot(epochs, [epoch[part] for epoch in history], label=name)
        axes.set(title=titles[part], xlabel="epoch", ylabel="nats per character")
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    axes.legend()
    with rc_context({"svg.fonttype": "none"}), atomic_write(path) as stream:
        figure.savefig(stream, format="svg", metadata={"Date": None, "Creator": None})


@click.command()
@click.argument("directory")
@click.argument("decoders", type=click.Path(path_type=Path))
@click.option("--set", "sets", multiple=True, required=True)
@click.option("--out-dir", type=click.Path(path_type=Path), required=True)
def main(directory: str, decoders: Path, sets: list[str], out_dir: Path) -> None:
    results = read_results(directory, [*SYSTEMS, *NGRAM_SYSTEMS], sets, title="Fusion")
    curves = {
        name: read_record(decoders / name).settings["history"] for name in DECODERS
    }
    write_report(results, out_dir)
    plot_losses(curves, out_dir / "curves.svg")
    with atomic_write(out_dir / "fusion.md") as stream:
        print(
            format_wer_table(results),
            format_swap_table(results),
            format_loss_table(curves),
            sep="\n\n",
            file=stream,
        )
