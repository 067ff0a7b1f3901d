"""``lwrnnlm train``."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import click

from lwrnnlm_plugin.cli import options
from lwrnnlm_plugin.cli.networks import (
    adapt_to_init,
    architecture_option,
    network_options,
)
from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.lm.latent.settings import LwSettings
from lwrnnlm_plugin.neural.settings import NetworkSettings

if TYPE_CHECKING:
    from lwrnnlm_plugin.text.vocabulary import Vocabulary

_create_lw_option = partial(options.create_setting_option, LwSettings)
_checkpointed_options = options.combine_options(
    options.seed,
    options.workers,
    click.option(
        "--out",
        required=True,
        help="The model directory. An interrupted run resumes from OUT.partial.",
    ),
)


def _parse_memory_option(
    _context: object, _option: object, size: str | None
) -> int | None:
    from lwrnnlm_plugin.core.memory import parse_budget

    return None if size is None else parse_budget(size)


@click.group()
def train() -> None:
    """Train an n-gram, a network, or an LW or LRN model."""


@train.command()
@options.training
@options.order
@click.option(
    "--smoothing",
    type=click.Choice(["mkn", "hpy"]),
    default="mkn",
    help="Modified Kneser-Ney, or hierarchical Pitman-Yor.",
)
@click.option("--burn-in", default=20, help="For hpy: sweeps before the first sample.")
@click.option("--samples", default=10, help="For hpy: samples to average.")
@click.option(
    "--memory",
    callback=_parse_memory_option,
    help="Memory limit for counts, such as 4G; larger arrays go to $TMPDIR.  "
    "[default: half of the available memory]",
)
@options.seed
@options.ngram_out
def ngram(
    order: int,
    smoothing: str,
    burn_in: int,
    samples: int,
    memory: int | None,
    seed: int,
    out: str,
    **text: Any,
) -> None:
    """Train a Kneser-Ney or Pitman-Yor n-gram."""
    from lwrnnlm_plugin.lm.ngram.training import train_ngram

    if smoothing != "hpy":
        options.refuse_unused_options(["burn_in", "samples"], "without --smoothing hpy")
    corpus = options.read_training_text(**text)
    train_ngram(
        corpus,
        order,
        smoothing,
        burn_in=burn_in,
        samples=samples,
        seed=seed,
        memory=memory,
    ).save(out)


@train.command()
@options.training
@_create_lw_option("order", "The order of the latent n-gram.")
@_create_lw_option("instances", "Independent Gibbs chains.")
@_create_lw_option("sweeps", "Passes of each chain over the text.")
@_create_lw_option("chain_order", "The highest order used while sampling.")
@_create_lw_option("alpha", "Strength of the emissions' unigram prior.")
@_create_lw_option("beta", "Strength of their prior on a word emitting itself.")
@_create_lw_option("draws", "Candidates for each token; 0 scores the whole vocabulary.")
@_checkpointed_options
def lw(seed: int, workers: int | None, out: str, **values: Any) -> None:
    """Train a latent words model (LW)."""
    from lwrnnlm_plugin.core.checkpoints import lock_checkpoint_directory
    from lwrnnlm_plugin.lm.latent.lw_training import train_lw

    settings = options.pop_settings(values, LwSettings)
    corpus = options.read_training_text(**values)
    with lock_checkpoint_directory(out) as checkpoint_dir:
        train_lw(
            corpus, settings, seed=seed, workers=workers, checkpoint_dir=checkpoint_dir
        ).save(out)


_network_training_options = options.combine_options(
    options.training,
    options.valid,
    click.option(
        "--instances",
        type=options.POSITIVE_INTEGER,
        help="Networks to mix.  [default: 1, or as many as --init has]",
    ),
    click.option(
        "--init",
        type=options.EXISTING_PATH,
        help="Continue training this model, with its vocabulary and shape.",
    ),
    network_options,
    _checkpointed_options,
)


def _check_vocabulary_options(vocab: Vocabulary, values: dict[str, Any]) -> None:
    """Refuses options that ask for other words or units than those of ``--init``."""
    from lwrnnlm_plugin.core.symbols import SPECIAL_WORDS
    from lwrnnlm_plugin.text.vocabulary import Vocabulary

    unit_names, conflicts = ["unit", "bpe_model", "word_boundary"], []
    if options.get_explicit_options(unit_names):
        units = options.make_units(*(values[name] for name in unit_names))
        conflicts += unit_names if units != vocab.units else []
    if values["vocab"]:
        given = Vocabulary.from_file(values["vocab"], vocab.units, values["encoding"])
        conflicts += ["vocab"] if set(given.words) != set(vocab.words) else []
    word_count = len(vocab) - len(SPECIAL_WORDS)
    if values["vocab_size"] not in (None, word_count):
        conflicts.append("vocab_size")
    if flags := options.get_explicit_options(conflicts):
        raise LwrnnlmError(
            f"The model of --init keeps its vocabulary of {word_count:,} "
            f"{vocab.units.kind} units, which differs from that of "
            f"{' and '.join(flags)}. Remove {' and '.join(flags)}, or remove --init "
            "to train a new model."
        )


def _train_networks(
    valid: tuple[str, ...],
    instances: int | None,
    init: str | None,
    seed: int,
    workers: int | None,
    out: str,
    **values: Any,
) -> None:
    from lwrnnlm_plugin.core.checkpoints import lock_checkpoint_directory
    from lwrnnlm_plugin.lm.ensemble_training import train_rnn
    from lwrnnlm_plugin.lm.loading import load_model

    settings = options.pop_settings(values, NetworkSettings)
    initial_model = load_model(init) if init else None
    format_and_encoding = values["text_format"], values["encoding"]
    if initial_model:
        settings = adapt_to_init(settings, initial_model)
        _check_vocabulary_options(initial_model.vocab, values)
        corpus = options.read_text(
            values["text"], initial_model.vocab, *format_and_encoding
        )
    else:
        options.refuse_unused_options(["tuning_epochs"], "without --init")
        corpus = options.read_training_text(**values)
    with lock_checkpoint_directory(out) as checkpoint_dir:
        train_rnn(
            corpus,
            options.read_text(valid, corpus.vocab, *format_and_encoding),
            settings,
            instances=instances,
            init=initial_model,
            seed=seed,
            workers=workers,
            checkpoint_dir=checkpoint_dir,
        ).save(out)


@train.command()
@architecture_option
@_network_training_options
def rnn(**values: Any) -> None:
    """Train a recurrent network, or a mixture of several."""
    _train_networks(**values)


@train.command()
@_network_training_options
def feedforward(**values: Any) -> None:
    """Train a feed-forward network on a window of words."""
    _train_networks(architecture="feedforward", **values)


@train.command()
@_network_training_options
def factorised(**values: Any) -> None:
    """Train a matrix-factorization (continuous) model."""
    _train_networks(architecture="factorised", **values)


@train.command()
@click.option(
    "--lw", "lw_dir", type=options.EXISTING_PATH, required=True, help="An LW model."
)
@options.text
@options.valid
@click.option(
    "--instances",
    type=options.POSITIVE_INTEGER,
    help="How many of the LW's instances to use.  [default: all]",
)
@click.option(
    "--candidates",
    type=options.POSITIVE_INTEGER,
    default=8,
    help="Gibbs samples to pick each sentence's latent words from.",
)
@click.option(
    "--init", type=options.EXISTING_PATH, help="A word-level RNN to start from."
)
@click.option(
    "--warm-start/--no-warm-start",
    default=True,
    help="With several instances and no --init, first train a word-level RNN for all.",
)
@architecture_option
@network_options
@_checkpointed_options
def lwrnn(
    lw_dir: str,
    text: tuple[str, ...],
    valid: tuple[str, ...],
    text_format: str,
    encoding: str,
    init: str | None,
    out: str,
    **values: Any,
) -> None:
    """Train a latent words RNN (LRN) from an LW model."""
    from lwrnnlm_plugin.core.checkpoints import lock_checkpoint_directory
    from lwrnnlm_plugin.lm.latent.lrn_training import train_lwrnn
    from lwrnnlm_plugin.lm.loading import load_model

    settings, lw_model = (
        options.pop_settings(values, NetworkSettings),
        load_model(lw_dir),
    )
    corpus, valid_corpus = (
        options.read_text(path, lw_model.vocab, text_format, encoding)
        for path in (text, valid)
    )
    initial_model = load_model(init) if init else None
    if initial_model:
        settings = adapt_to_init(settings, initial_model)
        if not values["warm_start"]:
            options.refuse_unused_options(["warm_start"], "with --init")
    elif not values["warm_start"]:
        options.refuse_unused_options(["tuning_epochs"], "with --no-warm-start")
    elif (values["instances"] or len(getattr(lw_model, "instances", []))) == 1:
        options.refuse_unused_options(
            ["tuning_epochs", "warm_start"], "with one instance and no --init"
        )
    with lock_checkpoint_directory(out) as checkpoint_dir:
        train_lwrnn(
            lw_model,
            corpus,
            valid_corpus,
            settings,
            init=initial_model,
            checkpoint_dir=checkpoint_dir,
            **values,
        ).save(out)
