"""Commands that build lang dirs and decoding graphs."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lwrnnlm_plugin.cli import options

if TYPE_CHECKING:
    from lwrnnlm_plugin.text.units import Units

lang_dir = click.option(
    "--lang-dir",
    type=click.Path(exists=True, file_okay=False),
    required=True,
    help="From `lwrnnlm lang` or icefall.",
)


def graph_weights(lm_scale: float) -> options.Decorator:
    """Returns the options that make up a ``GraphWeights``."""
    return options.combine_options(
        click.option("--lm-scale", default=lm_scale, help="Scales the graph's scores."),
        click.option("--word-penalty", default=0.0, help="Subtracted for each word."),
        click.option(
            "--unk-penalty", default=0.0, help="Also subtracted for each OOV word."
        ),
    )


def _find_piece_model(tokens_path: str, tokens: list[str]) -> Units | None:
    """Returns the ``bpe.model`` beside a token table, if it has the table's pieces."""
    from lwrnnlm_plugin.core.errors import LwrnnlmError
    from lwrnnlm_plugin.text.units import Units

    with suppress(LwrnnlmError):
        units = Units.from_bpe_model(Path(tokens_path).with_name("bpe.model"))
        if set(tokens).issuperset(units.pieces()):
            return units
    return None


@click.command()
@click.argument("model", type=options.EXISTING_PATH, required=False)
@click.option(
    "--words",
    type=options.EXISTING_PATH,
    help="A word list, alone or added to MODEL's.",
)
@click.option(
    "--tokens",
    type=options.EXISTING_PATH,
    help="The acoustic model's tokens.txt or vocab.json.",
)
@click.option("--acoustic-model", help="A Hugging Face model to take the tokens from.")
@click.option(
    "--bpe-model", type=options.EXISTING_PATH, help="Splits words into pieces."
)
@click.option(
    "--lexicon",
    type=options.EXISTING_PATH,
    help="A lexicon.txt, lexiconp.txt or CMUdict.",
)
@click.option(
    "--word-boundary", help="The token after each word.  [default: | or <space>]"
)
@click.option(
    "--open-vocabulary/--closed-vocabulary",
    default=None,
    help="Let graphs output OOV words.  [default: open, except with phones]",
)
@click.option("--silence-token", help="May come first and after each word, e.g. SIL.")
@click.option(
    "--silence-probability", default=0.5, help="The probability of --silence-token."
)
@options.encoding
@click.option("--out", type=click.Path(), required=True, help="The lang dir.")
def lang(
    model: str | None,
    words: str | None,
    tokens: str | None,
    acoustic_model: str | None,
    bpe_model: str | None,
    lexicon: str | None,
    word_boundary: str | None,
    encoding: str,
    out: str,
    **settings: Any,
) -> None:
    """Build a lang dir for MODEL's words, in icefall's layout.

    Words are split into the tokens, unless --bpe-model or --lexicon is given.
    """
    from lwrnnlm_plugin.acoustic.model import load_hub_tokens
    from lwrnnlm_plugin.graphs.lang import read_tokens
    from lwrnnlm_plugin.graphs.lang_building import build_lang
    from lwrnnlm_plugin.graphs.lexicon_files import read_lexicon
    from lwrnnlm_plugin.lm.loading import load_model
    from lwrnnlm_plugin.text.vocabulary import Vocabulary

    if not (model or words or lexicon):
        raise click.UsageError("Give MODEL, --words or --lexicon.")
    if settings["silence_token"] is None:
        options.refuse_unused_options(
            ["silence_probability"], "without --silence-token"
        )
    if lexicon and (tokens or acoustic_model):
        options.refuse_unused_options(
            ["bpe_model"], "when both the lexicon and the tokens are given"
        )
    if tokens and acoustic_model:
        raise click.UsageError("Give --tokens or --acoustic-model, not both.")
    vocabs = [Vocabulary.from_file(words, encoding=encoding)] if words else []
    vocabs += [load_model(model, encoding=encoding).vocab] if model else []
    table = read_tokens(tokens, encoding) if tokens else None
    if bpe_model or word_boundary is not None:
        unit = None if bpe_model else "char"
        settings["units"] = options.make_units(unit, bpe_model, word_boundary or "")
    elif tokens and table and not lexicon:
        settings["units"] = _find_piece_model(tokens, table)
    if lexicon:
        settings["lexicon"] = read_lexicon(lexicon, encoding)
    result = build_lang(
        out,
        [word for vocab in vocabs for word in vocab.words] if vocabs else None,
        load_hub_tokens(acoustic_model) if acoustic_model else table,
        **settings,
    )
    click.echo(f"{out}: {len(result.words):,} symbols, {len(result.tokens):,} tokens")


@click.command()
@options.model
@lang_dir
@click.option("--graph", type=click.Choice(["G", "LG", "HLG"]), default="HLG")
@click.option(
    "--out",
    type=click.Path(),
    required=True,
    help="*.pt for k2, *.fst for sherpa-onnx, or *.fst.txt for OpenFst's text.",
)
@graph_weights(1.0)
@click.option(
    "--open-vocabulary/--closed-vocabulary",
    default=None,
    help="Output OOV words by token.  [default: if the lang dir supports it]",
)
@click.option(
    "--add-missing-words/--no-add-missing-words",
    default=True,
    help="Give a unigram to each word of the lang dir that MODEL lacks.",
)
@click.option(
    "--max-arcs",
    type=options.POSITIVE_INTEGER,
    help="Refuse a larger graph.  [default: what memory allows]",
)
@options.encoding
@options.as_json
def compile(
    model: str,
    lm_scale: float,
    word_penalty: float,
    unk_penalty: float,
    as_json: bool,
    **settings: Any,
) -> None:
    """Compile an n-gram MODEL into a decoding graph.

    The scale and penalties are applied to the stored scores, for decoders that have no
    weights.
    """
    from lwrnnlm_plugin.graphs.compiling import compile_graph
    from lwrnnlm_plugin.graphs.weights import GraphWeights
    from lwrnnlm_plugin.lm.loading import load_model

    weights = GraphWeights(lm_scale, word_penalty, unk_penalty)
    ngram = load_model(model, encoding=settings["encoding"])
    size = compile_graph(ngram, weights=weights, **settings)
    summary = f"{settings['out']}: {size.states:,} states, {size.arcs:,} arcs"
    click.echo(
        json.dumps({"states": size.states, "arcs": size.arcs}) if as_json else summary
    )
