"""Prints the paper's Table 1 for the models of the ptb recipe, as Markdown."""

from pathlib import Path

import click
import numpy as np

from lwrnnlm_plugin import load_model, read_corpus
from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.experiments.tables import format_markdown_table
from lwrnnlm_plugin.lm.mixture import fit_mixture_weights, interpolate_log_probs

# Masumura et al. 2015, Table 1: valid and test alone, then both mixed with ALL5g.
PAPER_PERPLEXITIES = {
    "MKN5g": (148.0, 141.2),
    "HPY5g": (145.1, 139.3),
    "RNN5g": (159.1, 148.3),
    "LW5g": (141.6, 134.3),
    "LRN5g": (153.0, 144.2),
    "RNN5g+LRN5g": (147.3, 138.5),
    "LW5g+LRN5g": (139.7, 132.5),
    "ALL5g": (126.3, 120.5),
    "RNN": (118.3, 112.5, 105.2, 101.2),
    "LW": (468.4, 444.7, 118.6, 114.0),
    "LRN": (531.6, 506.5, 117.1, 113.1),
    "RNN+LRN": (112.6, 107.6, 102.3, 98.6),
    "LW+LRN": (419.6, 403.8, 116.6, 112.7),
    "RNN+LW+LRN": (109.3, 104.6, 101.0, 97.7),
}


class TokenScoreCache:
    """Each model's token scores on each text, of which the first is for validation."""

    def __init__(self, directory: Path, texts: list[Path], scoring: str) -> None:
        self.directory, self.texts, self.scoring = directory, texts, scoring
        self._scores: dict[str, list[np.ndarray]] = {}
        self.sizes: dict[str, str] = {}

    def compute_scores(self, name: str) -> list[np.ndarray]:
        """Returns and caches the model's scores of each text's known tokens."""
        if name not in self._scores:
            log.info("Scoring with %s", name)
            model = load_model(self.directory / name)
            scorer = model.with_scoring(self.scoring)
            corpora = (read_corpus(path, model.vocab) for path in self.texts)
            self._scores[name] = [
                scorer.token_scores(corpus)[corpus.known] for corpus in corpora
            ]
            size = sum(getattr(model, "counts", []))
            self.sizes[name] = f"{size / 1e6:.1f}M" if size else ""
        return self._scores[name]

    def format_perplexities(
        self, names: list[str], paper_perplexities: tuple[float, ...] = ()
    ) -> list[str]:
        """Returns the perplexities of the models, mixed on the fly."""
        scores_by_text = list(zip(*map(self.compute_scores, names), strict=True))
        weights = fit_mixture_weights(scores_by_text[0])
        cells = [
            f"{np.exp(-interpolate_log_probs(scores, weights).mean(dtype=float)):.1f}"
            for scores in scores_by_text
        ]
        for column, perplexity in enumerate(paper_perplexities):
            cells[column] += f" ({perplexity})"
        return cells


@click.command()
@click.option("--lm-dir", type=Path, required=True)
@click.option("--text-dir", type=Path, required=True)
@click.option("--order", default=5)
@click.option("--scoring", default="marginal")
@click.option("--row", multiple=True, help="Print only this model, or these: A+B.")
def main(
    lm_dir: Path, text_dir: Path, order: int, scoring: str, row: tuple[str, ...]
) -> None:
    parts = [
        part
        for part in ("valid", "test", "other")
        if (text_dir / f"{part}.txt").exists()
    ]
    scores = TokenScoreCache(
        lm_dir, [text_dir / f"{part}.txt" for part in parts], scoring
    )
    if row:
        cells = [[name, *scores.format_perplexities(name.split("+"))] for name in row]
        click.echo(format_markdown_table([["model", *parts], *cells]))
        return
    names = [name.replace("5g", f"{order}g") for name in PAPER_PERPLEXITIES]
    all_name = f"ALL{order}g"
    rows = [["model", "n-grams", *parts, *(f"{part}, +{all_name}" for part in parts)]]
    rows.append(["---"] + ["--:"] * (len(rows[0]) - 1))

    def add_row(
        label: str, members: list[str], paper_perplexities: tuple[float, ...] = ()
    ) -> None:
        single_cells = scores.format_perplexities(members, paper_perplexities[:2])
        size = scores.sizes[members[0]] if len(members) == 1 else ""
        mixed_cells = (
            scores.format_perplexities([*members, all_name], paper_perplexities[2:])
            if paper_perplexities[2:]
            else []
        )
        rows.append([label, size, *single_cells, *(mixed_cells or [""] * len(parts))])

    for name, paper_perplexities in zip(
        names, PAPER_PERPLEXITIES.values(), strict=True
    ):
        add_row(
            name,
            [name] if (lm_dir / name).exists() else name.split("+"),
            paper_perplexities,
        )
    add_row(f"{all_name}, mixed on the fly", names[:5])
    if (lm_dir / "pruned").exists():
        add_row(f"{all_name}, pruned", ["pruned"])
    click.echo("\n".join(f"| {' | '.join(row)} |" for row in rows))
    click.echo(
        "\nThe paper's figures are in brackets. Sentences are scored independently, "
        f"and LW and LRN by {scoring} scoring."
    )
    if scoring == "viterbi":
        click.echo(
            "That uses a path chosen in hindsight, so it is not a true perplexity."
        )
