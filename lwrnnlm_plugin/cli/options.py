"""Options that several commands share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lwrnnlm_plugin.core.symbols import MAX_ORDER

if TYPE_CHECKING:
    from lwrnnlm_plugin.lm.protocol import Scorer
    from lwrnnlm_plugin.text.corpus import Corpus
    from lwrnnlm_plugin.text.units import Units
    from lwrnnlm_plugin.text.vocabulary import Vocabulary

Decorator = Callable[[Any], Any]
EXISTING_PATH = click.Path(exists=True)
POSITIVE_INTEGER = click.IntRange(min=1)


def combine_options(*decorators: Decorator) -> Decorator:
    """Returns one decorator that adds several options, in the order given."""

    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _check_output_file(_context: object, _option: object, path: str) -> str:
    from lwrnnlm_plugin.core.storage import check_writable

    check_writable(path, is_directory=False)
    return path


def _check_ngram_output(_context: object, _option: object, path: str) -> str:
    from lwrnnlm_plugin.core.storage import check_writable, is_arpa_name

    check_writable(path, is_directory=not is_arpa_name(path))
    return path


ngram_out = click.option(
    "--out",
    required=True,
    callback=_check_ngram_output,
    help="An ARPA file (*.arpa, *.arpa.gz), or else a model directory.",
)
file_out = click.option(
    "--out", required=True, callback=_check_output_file, help="The file to write."
)
order = click.option(
    "--order",
    type=click.IntRange(1, MAX_ORDER),
    required=True,
    help="The n-gram order.",
)
model = click.argument("model", type=EXISTING_PATH)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
seed = click.option(
    "--seed", type=click.IntRange(min=0), default=0, help="The random seed."
)
workers = click.option(
    "--workers",
    type=POSITIVE_INTEGER,
    help="The number of parallel jobs.  [default: all cores]",
)
encoding = click.option(
    "--encoding", default="utf-8", help="The encoding of the input files."
)
scoring = click.option(
    "--scoring",
    type=click.Choice(["marginal", "viterbi"]),
    default="marginal",
    help="For latent words: sum over their paths, or take the best one found.",
)
text_format = combine_options(
    click.option(
        "--text-format",
        type=click.Choice(
            ["auto", "plain", "kaldi", "lhotse", "nemo", "csv", "trn", "stm"]
        ),
        default="auto",
        help="auto detects each file's format from its name and first lines, and "
        "refuses structured files of other formats. csv includes TSV.",
    ),
    encoding,
)
text = combine_options(
    click.option(
        "--text",
        type=EXISTING_PATH,
        required=True,
        multiple=True,
        help="One sentence per line, or transcripts in a --text-format; may be "
        "compressed. Repeat it to read several files.",
    ),
    text_format,
)
valid = click.option(
    "--valid",
    type=EXISTING_PATH,
    required=True,
    multiple=True,
    help="Validation text. Repeat it to read several files.",
)
units = combine_options(
    click.option(
        "--unit",
        type=click.Choice(["word", "char", "piece"]),
        help="What the model predicts.  [default: word; piece with --bpe-model]",
    ),
    click.option("--bpe-model", type=EXISTING_PATH, help="A sentencepiece model."),
    click.option(
        "--word-boundary", default="", help="With --unit char: token after each word."
    ),
)
# The parameters of training_text.
training = combine_options(
    text,
    units,
    click.option(
        "--vocab", type=EXISTING_PATH, help="A words.txt or word list to use."
    ),
    click.option(
        "--vocab-size",
        type=POSITIVE_INTEGER,
        help="Keep only this many frequent words.",
    ),
)


def create_setting_option(
    settings_class: type, name: str, help_text: str, value_type: Any = None
) -> Decorator:
    """Returns the option for a field of a settings class, with its default."""
    default, flag = getattr(settings_class, name), name.replace("_", "-")
    flag += f"/--no-{flag}" if isinstance(default, bool) else ""
    return click.option(
        f"--{flag}", name, type=value_type, default=default, help=help_text
    )


def pop_settings(values: dict[str, Any], settings_class: type) -> Any:
    """Removes a settings class's fields from ``values``, and returns the settings."""
    names = [field.name for field in fields(settings_class) if field.name in values]
    return settings_class(**{name: values.pop(name) for name in names})


def get_explicit_options(names: Iterable[str]) -> list[str]:
    """Returns the flags of the named options that are on the command line.

    Args:
        names: Parameter names (``"vocab_size"``) or flags (``"--vocab-size"``).
            Those that the running command lacks are skipped.
    """
    context, names = click.get_current_context(silent=True), set(names)
    if context is None:
        return []
    return [
        "/".join([option.opts[0], *option.secondary_opts])
        for option in context.command.params
        if not names.isdisjoint([option.name, *option.opts])
        and context.get_parameter_source(option.name or "")
        is click.core.ParameterSource.COMMANDLINE
    ]


def refuse_unused_options(names: Iterable[str], reason: str) -> None:
    """Refuses options that the user gave explicitly, but that would have no effect.

    Args:
        names: Parameter names (``"vocab_size"``) or flags (``"--vocab-size"``).
        reason: Completes "--option has no effect ...", such as ``"with --init"``.

    Raises:
        click.UsageError: If any of them is on the command line.
    """
    if flags := get_explicit_options(names):
        verb, pronoun = ("has", "it") if len(flags) == 1 else ("have", "them")
        raise click.UsageError(
            f"{' and '.join(flags)} {verb} no effect {reason.rstrip('.')}. "
            f"Remove {pronoun}."
        )


def refuse_unused_encoding(encoding: str, paths: Iterable[str | None]) -> None:
    """Refuses another encoding than UTF-8 if every input is a model directory."""
    is_utf8 = encoding.lower().replace("-", "") == "utf8"
    if not is_utf8 and all(Path(path).is_dir() for path in paths if path):
        reason = "on a model directory, and outputs are always UTF-8"
        refuse_unused_options(["encoding"], reason)


def check_device_option(models: Iterable[Scorer]) -> None:
    """Refuses a --device other than the CPU if none of ``models`` has a network.

    ``models`` is iterated only in that case, so it may load them lazily.
    """
    from lwrnnlm_plugin.lm.loading import collect_model_kinds
    from lwrnnlm_plugin.neural.settings import choose_device

    if (
        get_explicit_options(["device"])
        and choose_device() != "cpu"
        and not any("neural" in collect_model_kinds(model) for model in models)
    ):
        refuse_unused_options(["device"], "without a network: all else runs on the CPU")


def check_model_options(models: Sequence[Scorer], scoring: str = "marginal") -> None:
    """Refuses the options for networks or latent words if the models have none."""
    from lwrnnlm_plugin.core.progress import log
    from lwrnnlm_plugin.lm.loading import collect_model_kinds

    check_device_option(models)
    kinds = {kind for model in models for kind in collect_model_kinds(model)}
    if "latent" not in kinds:
        search_options = "beam", "candidates", "paths", "average"
        refuse_unused_options(search_options, "on a model without latent words")
        if scoring == "viterbi":
            # Scripts pass one --scoring for a whole table of models.
            log.info("Without latent words, Viterbi scores equal marginal ones.")


def make_units(unit: str | None, bpe_model: str | None, word_boundary: str) -> Units:
    """Converts the :data:`units` options to their object."""
    from lwrnnlm_plugin.text.units import Units

    piece_model = Units.from_bpe_model(bpe_model).piece_model if bpe_model else b""
    return Units(
        unit or ("piece" if piece_model else "word"), word_boundary, piece_model
    )


def make_paths(paths: str | Sequence[str]) -> list[Path]:
    """Converts the value of a single or a repeatable option to a list of paths."""
    return [Path(path) for path in ([paths] if isinstance(paths, str) else paths)]


def read_text(
    paths: str | Sequence[str], vocab: Vocabulary, text_format: str, encoding: str
) -> Corpus:
    """Reads text for a model that has a vocabulary."""
    from lwrnnlm_plugin.text.reading import as_corpus, get_source_name, read_corpus

    source = make_paths(paths)
    corpus = read_corpus(source, vocab, text_format=text_format, encoding=encoding)
    return as_corpus(corpus, vocab, get_source_name(source))


def read_training_text(
    text: str | Sequence[str],
    text_format: str,
    encoding: str,
    vocab: str | None,
    vocab_size: int | None,
    **unit_options: Any,
) -> Corpus:
    """Converts the :data:`training` options to a corpus."""
    from lwrnnlm_plugin.text.reading import as_corpus, get_source_name, read_corpus
    from lwrnnlm_plugin.text.vocabulary import Vocabulary

    source, text_units = make_paths(text), make_units(**unit_options)
    fixed_vocab = Vocabulary.from_file(vocab, text_units, encoding) if vocab else None
    corpus = read_corpus(
        source,
        fixed_vocab,
        units=text_units,
        max_size=vocab_size,
        text_format=text_format,
        encoding=encoding,
    )
    return as_corpus(corpus, fixed_vocab, get_source_name(source))
