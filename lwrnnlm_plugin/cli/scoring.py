"""``lwrnnlm ppl`` and ``score``."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from lwrnnlm_plugin.cli import options
from lwrnnlm_plugin.cli.networks import device_option
from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.lm.latent.settings import AVERAGES, ViterbiSettings

if TYPE_CHECKING:
    from lwrnnlm_plugin.lm.perplexity import Perplexity, WordScore
    from lwrnnlm_plugin.lm.protocol import Scorer

_scorer_options = options.combine_options(
    options.model,
    options.text,
    options.scoring,
    click.option(
        "--beam", type=options.POSITIVE_INTEGER, help="Marginal: latent histories kept."
    ),
    click.option(
        "--candidates",
        type=options.POSITIVE_INTEGER,
        help="Marginal: latent words tried per word.",
    ),
    click.option(
        "--paths",
        type=options.POSITIVE_INTEGER,
        help=f"Viterbi: candidate paths.  [default: {ViterbiSettings.paths}]",
    ),
    click.option(
        "--average",
        type=click.Choice(AVERAGES),
        help="Viterbi: where instances are averaged; sentence is Equation 7."
        f"  [default: {ViterbiSettings.average}]",
    ),
    options.units,
    device_option,
)


def _load_scorer(
    model: str,
    encoding: str,
    scoring: str,
    unit: str | None,
    bpe_model: str | None,
    word_boundary: str,
    **search: Any,
) -> Scorer:
    from lwrnnlm_plugin.lm.loading import load_model

    units = options.make_units(unit, bpe_model, word_boundary)
    loaded = load_model(model, units=units, encoding=encoding)
    if (unit or bpe_model) and loaded.vocab.units != units:
        raise LwrnnlmError(
            f"{model} has its own units ({loaded.vocab.units.kind}), which differ. "
            "Leave out --unit and --bpe-model: they are for ARPA files."
        )
    options.check_model_options([loaded], scoring)
    changes = {name: value for name, value in search.items() if value is not None}
    return loaded.with_scoring(scoring, **changes)


def _describe_perplexity(result: Perplexity) -> Iterator[str]:
    unit = "character" if result.unit == "char" else result.unit
    name = (
        "Perplexity" if result.is_probability else "Viterbi score (no true perplexity)"
    )
    ends = f"{result.sentences:,} sentence ends"
    yield (
        f"{name} {result.ppl:.2f} per {unit} on {result.tokens:,} tokens "
        f"({result.tokens - result.sentences:,} {unit}s and {ends}), leaving out "
        f"{result.oovs:,} out-of-vocabulary {unit}s."
    )
    if result.unit == "word":
        return
    if result.word_ppl is None:
        yield "There is no figure per word: the text is not segmented into words."
    else:
        words = f"{result.words:,} words and {ends}"
        yield f"That is {result.word_ppl:.2f} per word, on {words}."


@click.command()
@_scorer_options
@options.as_json
def ppl(text: tuple[str, ...], text_format: str, as_json: bool, **values: Any) -> None:
    """Measure perplexity per token of the model's unit, sentence ends included.

    Out-of-vocabulary tokens are left out, and counted. A model of characters or pieces
    also gets a perplexity per word.
    """
    from lwrnnlm_plugin.lm.perplexity import perplexity

    scorer = _load_scorer(**values)
    corpus = options.read_text(text, scorer.vocab, text_format, values["encoding"])
    result = perplexity(scorer, corpus)
    lines = [json.dumps(result.to_dict())] if as_json else _describe_perplexity(result)
    click.echo("\n".join(lines))


def _format_scores(total: float, words: list[WordScore], as_json: bool) -> str:
    if as_json:
        entries = [
            {"word": word, "score": score, "is_oov": is_oov}
            for word, score, is_oov in words
        ]
        fields = {"words": entries} if words else {}
        return json.dumps({"score": total, **fields}, ensure_ascii=False)
    return "\t".join(
        [f"{total:.6f}", *(f"{word} {score:.6f}" for word, score, _ in words)]
    )


@click.command()
@_scorer_options
@click.option("--skip-oov", is_flag=True, help="Leave unknown words out, as ppl does.")
@click.option(
    "--per-word",
    is_flag=True,
    help="After each total, print 'word score' for every word and for </s>, with tabs.",
)
@options.as_json
def score(
    text: tuple[str, ...],
    text_format: str,
    skip_oov: bool,
    per_word: bool,
    as_json: bool,
    **values: Any,
) -> None:
    """Print each input line's natural-log probability, its end included.

    Unknown words score as <unk>, and a blank line is an empty sentence. With --json,
    each line is an object.
    """
    from lwrnnlm_plugin.lm.perplexity import score_words, sentence_scores
    from lwrnnlm_plugin.text.reading import iterate_sentences, read_corpus

    scorer, paths = _load_scorer(**values), options.make_paths(text)
    read_options = {
        "text_format": text_format,
        "encoding": values["encoding"],
        "keep_blank": True,
    }
    name = ", ".join(text)
    if per_word:
        sentences = iterate_sentences(paths, **read_options)
        rows = score_words(scorer, sentences, skip_oov=skip_oov, name=name)
        results = ((sum(word.score for word in row), row) for row in rows)
    else:
        corpus = read_corpus(paths, scorer.vocab, **read_options)
        totals = sentence_scores(scorer, corpus, skip_oov=skip_oov, name=name)
        results = ((total, []) for total in totals.tolist())
    click.echo(
        "".join(f"{_format_scores(*result, as_json)}\n" for result in results), nl=False
    )
