"""Times lattice rescoring beside N-best rescoring, on one decoded set.

    python benchmarks/lattice_rescoring.py --lattices exp/first-pass/read-test \
        --lm exp/rnn --weights exp/rescored/weights.json

Both methods start from the stored lattices, with the models already loaded, and end
with a text for each utterance. No scores are cached.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import click

from lwrnnlm_plugin.cli import options
from lwrnnlm_plugin.experiments.lattice_sets import rescore_lattices
from lwrnnlm_plugin.experiments.tables import format_markdown_table
from lwrnnlm_plugin.hypotheses.lattice_store import read_lattices
from lwrnnlm_plugin.hypotheses.top_n import extract_nbest
from lwrnnlm_plugin.lm.loading import load_model
from lwrnnlm_plugin.metrics.wer import count_errors
from lwrnnlm_plugin.rescoring.lattices import Pruning
from lwrnnlm_plugin.rescoring.nbest import rescore_nbest
from lwrnnlm_plugin.scoring.weights import Weights

Result = TypeVar("Result")


def measure_time(function: Callable[[], Result]) -> tuple[Result, float, float]:
    """Returns a result, and the wall and CPU seconds that it took."""
    wall, cpu = time.perf_counter(), time.process_time()
    result = function()
    return result, time.perf_counter() - wall, time.process_time() - cpu


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--lattices", type=options.EXISTING_PATH, required=True)
@click.option("--lm", type=options.EXISTING_PATH, multiple=True, required=True)
@click.option("--subtract-lm", type=options.EXISTING_PATH, multiple=True)
@click.option("--weights", "weights_file", type=options.EXISTING_PATH, required=True)
@click.option("--num-paths", type=options.POSITIVE_INTEGER, default=1000)
@click.option("--beam", type=float, help="In place of the default.")
@click.option("--frame-shift", default=0.02, help="If decoding did not store it.")
def main(
    lattices: str,
    lm: tuple[str, ...],
    subtract_lm: tuple[str, ...],
    weights_file: str,
    num_paths: int,
    beam: float | None,
    frame_shift: float,
) -> None:
    stored, weights = read_lattices(lattices), Weights.load(weights_file)
    lms, subtract = ([load_model(path) for path in x] for x in (lm, subtract_lm))
    # This omits trailing frames that decoding skipped, so the factor is an upper bound.
    frames = sum(int(x[-1]) + 1 for x in stored.frames.values() if len(x))
    seconds = frames * (stored.frame_shift or frame_shift)

    def rescore_whole_lattices(pruning: Pruning) -> dict[str, str]:
        return rescore_lattices(lattices, lms, weights, subtract, pruning=pruning)

    def rescore_lists(size: int) -> dict[str, str]:
        lists = extract_nbest(lattices, size)
        return rescore_nbest(lists, lms, weights, subtract).hyps

    # Loads the kernels, so that neither method's time includes that.
    rescore_whole_lattices(Pruning(beam=0.0, num_paths=1))
    first_pass = extract_nbest(lattices, 1)
    methods = {
        "first pass": (first_pass.transcripts(first_pass.offsets[:-1]), 0.0, 0.0),
        f"{num_paths}-best": measure_time(partial(rescore_lists, num_paths)),
        "lattices": measure_time(partial(rescore_whole_lattices, Pruning(beam))),
    }
    rows = [["route", "WER", "wall s", "CPU s", "real-time factor"]]
    for name, (hyps, wall, cpu) in methods.items():
        refs = stored.references
        wer = f"{count_errors(refs, hyps).rate:.2f}" if refs else "-"
        times = [f"{wall:.1f}", f"{cpu:.1f}", f"{wall / seconds:.4f}"]
        rows.append([name, wer, *(times if wall else "---")])
    click.echo(f"{len(stored.ids)} utterances, {seconds / 60:.0f} minutes\n")
    click.echo(format_markdown_table(rows))


if __name__ == "__main__":
    main()
