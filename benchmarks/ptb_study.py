"""What approximated words, instances and n-gram budget buy on Penn Treebank.

It reads a finished run of recipes/ptb/run.sh --preset best, prints tables and draws
them. The curves are on validation text. Points are kept in the run's study.json, so an
interrupted study resumes. The plot needs the benchmarks extra.
"""

import json
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import click
import numpy as np

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin.core.files import atomic_write
from lwrnnlm_plugin.experiments.tables import format_markdown_table
from lwrnnlm_plugin.lm.latent.model import LatentModel
from lwrnnlm_plugin.lm.mixture import fit_mixture_weights, interpolate_log_probs

Curves = dict[str, dict[int, float]]


class Run:
    """The models, texts and costs of one run of the recipe."""

    def __init__(self, directory: Path) -> None:
        self.directory, self._file = directory, directory / "study.json"
        self._points = json.loads(self._file.read_text()) if self._file.exists() else {}
        self.model: Any = cache(
            lambda name: lwrnnlm.load_model(directory / "lm" / name)
        )
        paths = (directory / "ptb" / f"{x}.txt" for x in ("valid", "test", "other"))
        vocab = self.model("MKN5g").vocab
        self.texts = {
            x.stem: lwrnnlm.read_corpus(x, vocab) for x in paths if x.exists()
        }

    def valid(self, model: Any) -> float:
        return lwrnnlm.perplexity(model, self.texts["valid"]).ppl

    def curve(self, name: str, make: Callable[[int], Any], xs: list[int]) -> Curves:
        """Returns the validation perplexity of ``make(x)`` for each x."""
        for x in xs:
            if f"{name} {x}" not in self._points:
                self._points[f"{name} {x}"] = self.valid(make(x))
                with atomic_write(self._file) as stream:
                    json.dump(self._points, stream)
        return {name: {x: self._points[f"{name} {x}"] for x in xs}}


def by_words(run: Run) -> Curves:
    curves: Curves = {}
    for name, method in ("RNN", "distil"), ("RNN", "sample"), ("LW", "sample"):
        label, whole = f"{name}, {method}", run.model(f"{name}5g")
        make = partial(lwrnnlm.approximate, run.model(name), 5, method=method)
        curves |= run.curve(label, make, [1_000_000, 10_000_000])
        if whole.settings["method"] == method:
            curves[label][whole.settings["words"]] = run.valid(whole)
    return curves


def first(model: Any, count: int) -> Any:
    """Returns an ensemble's first instances."""
    if isinstance(model, LatentModel):
        return LatentModel(model.instances[:count], search=model.search)
    return lwrnnlm.Mixture(model.members[:count])


def by_instances(run: Run) -> Curves:
    curves: Curves = {}
    for name, counts in {"LW": [1, 2, 5, 10], "RNN": [1, 2, 3], "LRN": [1, 2]}.items():
        curves |= run.curve(name, partial(first, run.model(name)), counts)
    return curves


def by_budget(run: Run) -> Curves:
    curves: Curves = {}
    for name, source in ("ALL5g", "pruned"), ("MKN5g", "MKN5g"):
        make = partial(lwrnnlm.prune, run.model(source))
        curves |= run.curve(
            name, make, [100_000, 500_000, sum(run.model("MKN5g").counts)]
        )
    curves["ALL5g"][sum(run.model("ALL5g").counts)] = run.valid(run.model("ALL5g"))
    return curves


def at_equal_time(run: Run) -> list[list[str]]:
    """Spends the third network's training time on latent words instead."""
    rows = (
        x.split("\t") for x in (run.directory / "seconds.tsv").read_text().splitlines()
    )
    cost = {row[0].removeprefix("lm/"): float(row[3]) for row in rows}
    networks = run.model("RNN").members
    models = {x: run.model(x) for x in ("HPY5g", "LW", "LRN")}
    for index, network in enumerate(networks):
        models[f"RNN{index + 1}"] = network
        cost[f"RNN{index + 1}"] = cost["RNN"] / len(networks)
    scores = {
        name: [model.token_scores(x)[x.known] for x in run.texts.values()]
        for name, model in models.items()
    }
    table = [["mixture", "training CPU s", *run.texts]]
    for more in [], ["RNN3"], ["LW"], ["LW", "LRN"], ["RNN3", "LW", "LRN"]:
        names = ["HPY5g", "RNN1", "RNN2", *more]
        by_text = list(zip(*(scores[x] for x in names), strict=True))
        weights = fit_mixture_weights(by_text[0])
        cells = (
            f"{np.exp(-interpolate_log_probs(x, weights).mean(dtype=float)):.1f}"
            for x in by_text
        )
        table.append([" + ".join(names), f"{sum(map(cost.get, names)):.0f}", *cells])
    return table


@click.command(help=__doc__)
@click.option("--exp-dir", type=Path, default="recipes/ptb/exp/best", show_default=True)
@click.option("--plot", default="ptb.svg", show_default=True)
def main(exp_dir: Path, plot: str) -> None:
    from matplotlib import pyplot

    run = Run(exp_dir)
    click.echo(format_markdown_table(at_equal_time(run)))
    panels = {
        "approximated words": by_words,
        "instances": by_instances,
        "n-grams": by_budget,
    }
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(1, 3, figsize=(11, 3.3), layout="constrained")
    for axis, (label, measure) in zip(axes, panels.items(), strict=True):
        rows = [["model", label, "validation perplexity"]]
        for name, points in measure(run).items():
            axis.plot(list(points), list(points.values()), "o-", label=name)
            rows += ([name, f"{x:,}", f"{y:.1f}"] for x, y in points.items())
        axis.set(xlabel=label, xscale="linear" if label == "instances" else "log")
        axis.legend()
        click.echo(f"\n{format_markdown_table(rows)}")
    axes[0].set_ylabel("validation perplexity")
    figure.savefig(plot, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
