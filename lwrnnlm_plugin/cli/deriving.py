"""``lwrnnlm sample``, ``approximate``, ``mix`` and ``prune``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from lwrnnlm_plugin.cli import options
from lwrnnlm_plugin.cli.networks import device_option
from lwrnnlm_plugin.core.errors import LwrnnlmError

if TYPE_CHECKING:
    from lwrnnlm_plugin.lm.protocol import LanguageModel

_sampling_options = options.combine_options(
    options.model,
    click.option(
        "--words", type=options.POSITIVE_INTEGER, required=True, help="Words to sample."
    ),
    options.seed,
    options.workers,
    options.encoding,
    device_option,
)


def _load_source_model(path: str, encoding: str) -> LanguageModel:
    from lwrnnlm_plugin.lm.loading import load_model

    options.refuse_unused_encoding(encoding, [path])
    model = load_model(path, encoding=encoding)
    options.check_model_options([model])
    return model


@click.command()
@_sampling_options
@options.file_out
def sample(model: str, words: int, encoding: str, out: str, **values: Any) -> None:
    """Generate text, one sentence per line."""
    from lwrnnlm_plugin.lm import sampling

    corpus = sampling.sample(_load_source_model(model, encoding), words, **values)
    sampling.write_text(corpus, out)


@click.command()
@_sampling_options
@options.order
@click.option(
    "--method",
    type=click.Choice(["auto", "distil", "sample"]),
    default="auto",
    help="distil lists a network's own probabilities for the n-grams that --words "
    "words would contain. sample counts sampled text, as the paper does. auto uses "
    "distil for any model that has a recurrent network.",
)
@options.ngram_out
def approximate(model: str, encoding: str, out: str, **values: Any) -> None:
    """Approximate any model as an n-gram."""
    from lwrnnlm_plugin.lm import approximation

    approximation.approximate(_load_source_model(model, encoding), **values).save(out)


def _parse_weights(
    _context: object, _option: object, text: str | None
) -> list[float] | None:
    try:
        return None if text is None else [float(field) for field in text.split(",")]
    except ValueError:
        raise click.BadParameter("expected comma-separated numbers: 0.7,0.3") from None


@click.command()
@click.argument("models", nargs=-1, required=True, type=options.EXISTING_PATH)
@click.option(
    "--valid",
    type=options.EXISTING_PATH,
    multiple=True,
    help="Text to fit the weights on, or with --weights to measure on. Repeatable.",
)
@click.option(
    "--weights", callback=_parse_weights, help="Fixed weights, such as 0.7,0.3."
)
@click.option(
    "--on-the-fly",
    is_flag=True,
    help="Keep n-grams separate too, in a directory. That is exact, but cannot be "
    "compiled into a graph.",
)
@options.scoring
@options.text_format
@device_option
@options.ngram_out
def mix(
    models: tuple[str, ...],
    valid: tuple[str, ...],
    on_the_fly: bool,
    text_format: str,
    encoding: str,
    out: str,
    **values: Any,
) -> None:
    """Interpolate models. N-grams become one n-gram, and others a dynamic mixture."""
    from lwrnnlm_plugin.core.storage import is_arpa_name
    from lwrnnlm_plugin.lm import mixing
    from lwrnnlm_plugin.lm.loading import load_model
    from lwrnnlm_plugin.lm.ngram.model import NgramModel

    if on_the_fly and is_arpa_name(out):
        raise click.UsageError("--on-the-fly needs a directory as --out.")
    if not valid:
        options.refuse_unused_options(
            ["scoring", "text_format", "device"], "without --valid"
        )
        options.refuse_unused_encoding(encoding, models)
    members = [load_model(path, encoding=encoding) for path in models]
    options.check_model_options(members, values["scoring"])
    vocab = mixing.merge_vocabularies(members)
    corpus = options.read_text(valid, vocab, text_format, encoding) if valid else None
    are_ngrams = all(isinstance(member, NgramModel) for member in members)
    if is_arpa_name(out) and not are_ngrams:
        raise LwrnnlmError(
            "Only n-grams can be mixed into an ARPA file. Run 'lwrnnlm approximate' on "
            "the other models first, or give a directory as --out."
        )
    static = False if on_the_fly else None
    mixing.mix(members, corpus, static=static, **values).save(out)


@click.command()
@options.model
@click.option(
    "--max-ngrams",
    type=options.POSITIVE_INTEGER,
    help="The maximum number of n-grams to keep, of all orders together.",
)
@click.option(
    "--like", type=options.EXISTING_PATH, help="Keep as many as this model has."
)
@options.encoding
@options.ngram_out
def prune(
    model: str, max_ngrams: int | None, like: str | None, encoding: str, out: str
) -> None:
    """Prune an n-gram by relative entropy, and re-estimate what remains."""
    from lwrnnlm_plugin.lm import approximation
    from lwrnnlm_plugin.lm.loading import as_ngram, load_model

    options.refuse_unused_encoding(encoding, [model, like])
    if like and not max_ngrams:
        max_ngrams = sum(as_ngram(load_model(like, encoding=encoding), "--like").counts)
    elif like or not max_ngrams:
        raise click.UsageError("Give either --max-ngrams or --like.")
    approximation.prune(load_model(model, encoding=encoding), max_ngrams).save(out)
