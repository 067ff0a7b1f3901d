"""``lwrnnlm inspect``."""

from __future__ import annotations

import json
import unicodedata
from typing import Any

import click

from lwrnnlm_plugin.cli import options


def _get_display_width(text: str) -> int:
    return sum(
        1 + (unicodedata.east_asian_width(character) in "WF") for character in text
    )


def _print_paths(rows: list[list[str]]) -> None:
    labels = [
        "observed",
        "Viterbi",
        *(f"instance {i}" for i in range(1, len(rows) - 1)),
    ]
    table = [[label, *row] for label, row in zip(labels, rows, strict=True)]
    widths = [
        max(map(_get_display_width, column)) for column in zip(*table, strict=True)
    ]
    for row in table:
        cells = (
            cell + " " * (width - _get_display_width(cell))
            for cell, width in zip(row, widths, strict=True)
        )
        click.echo("  ".join(cells).rstrip())


def _print_summary(name: str, summary: dict[str, Any], indent: str = "") -> None:
    click.echo(f"{indent}{name}: {summary['kind']}, {summary['bytes'] / 1e6:,.1f} MB")
    fields = {
        key: summary[key] for key in ("vocabulary", "unit", "ngrams") if key in summary
    }
    for key, value in (fields | summary["settings"]).items():
        click.echo(f"{indent}  {key}: {value}")
    for part, part_summary in summary["parts"].items():
        _print_summary(part, part_summary, indent + "  ")


@click.command()
@options.model
@click.option("--sentence", help="Show this sentence with its latent words.")
@click.option("--word", help="List this word's closest substitutes.")
@click.option(
    "--top",
    type=options.POSITIVE_INTEGER,
    default=10,
    help="The number of substitutes.",
)
@options.encoding
@options.as_json
def inspect(
    model: str,
    sentence: str | None,
    word: str | None,
    top: int,
    encoding: str,
    as_json: bool,
) -> None:
    """Show a model's settings and size, or its latent words."""
    from lwrnnlm_plugin.lm import inspection
    from lwrnnlm_plugin.lm.loading import load_model

    if word is None:
        options.refuse_unused_options(["top"], "without --word")
    options.refuse_unused_encoding(encoding, [model])
    loaded, results = load_model(model, encoding=encoding), dict[str, Any]()
    if sentence is not None:
        results["latent_words"] = inspection.latent_words(loaded, sentence)
    if word is not None:
        results["substitutes"] = inspection.substitutes(loaded, word, top)
    if as_json:
        click.echo(
            json.dumps(results or inspection.describe(loaded), ensure_ascii=False)
        )
        return
    if not results:
        _print_summary(model, inspection.describe(loaded))
    if sentence is not None:
        _print_paths(results["latent_words"])
    for other, probability in results.get("substitutes", []):
        click.echo(f"{probability:.4f}  {other}")
