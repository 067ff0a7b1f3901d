"""Reading a corpus, and checking it against a vocabulary."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError, check_range, create_file_error
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.core.symbols import UNK
from lwrnnlm_plugin.text.corpus import Corpus
from lwrnnlm_plugin.text.tokenizing import CorpusBuilder
from lwrnnlm_plugin.text.transcripts import TextFile
from lwrnnlm_plugin.text.units import Units
from lwrnnlm_plugin.text.vocabulary import Vocabulary

# A path, several paths, or the sentences themselves.
Source = PathLike | Sequence[PathLike] | Iterable[str]
Text = Corpus | Source

_MIN_COVERAGE = 0.4
# A shorter text can have a low coverage by chance.
_MIN_CHECKED_WORDS = 50


def _is_path(item: object) -> bool:
    """Returns whether an item of a list is a path, as opposed to a sentence."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    exists = os.path.isfile(item) or os.path.isfile(os.path.join(item, "text"))
    return exists and ("." in item.strip(".") or os.sep in item)


def list_paths(source: object) -> list[PathLike]:
    """Returns the paths that a source names: none if it holds sentences."""
    if isinstance(source, str | os.PathLike):
        return [source]
    if isinstance(source, list | tuple) and source and _is_path(source[0]):
        return list(source)
    return []


def get_source_name(source: Text) -> str:
    """Returns the name of a source, for error messages."""
    return ", ".join(map(str, list_paths(source))) or "text"


def iterate_sentences(
    source: Source,
    text_format: str = "auto",
    encoding: str = "utf-8",
    keep_blank: bool = False,
) -> Iterator[str]:
    """Yields a source's sentences as strings. See :func:`read_corpus`."""
    paths = list_paths(source)
    if not paths:
        yield from cast(Iterable[str], source)
    for path in paths:
        lines = TextFile(path, text_format, encoding).read_sentences(keep_blank)
        yield from (line for _, line in lines)


@track_inputs("source")
def read_corpus(
    source: Source,
    vocab: Vocabulary | None = None,
    *,
    units: Units | None = None,
    max_size: int | None = None,
    text_format: str = "auto",
    encoding: str = "utf-8",
    keep_blank: bool = False,
) -> Corpus:
    """Reads text, one sentence per line.

    Literal ``<s>`` and ``</s>`` are dropped; ``<eps>`` and ``#0`` are unknown words.

    Args:
        source: A plain or compressed file, a Kaldi directory, a list of such paths,
            or an iterable of sentences. A list holds paths if its first item is a
            ``Path``, or names an existing file with a directory or a suffix.
        vocab: A fixed vocabulary. By default one is built from the text.
        units: Words (the default), characters or pieces, for a new vocabulary. A
            vocabulary of pieces holds all of them, seen or not.
        max_size: The maximum number of words in a new vocabulary.
        text_format: ``"plain"``, ``"kaldi"``, ``"lhotse"``, ``"nemo"``, ``"csv"``,
            ``"trn"`` or ``"stm"``. ``"auto"`` detects each file's, and refuses a
            structured file of any other format.
        encoding: The file's encoding.
        keep_blank: Whether a blank line is an empty sentence or is skipped.

    Returns:
        The sentences of all sources, in order.
    """
    if max_size is not None:
        check_range("`max_size`", max_size, 1)
        if vocab is not None:
            raise LwrnnlmError("Give either `vocab` or `max_size`, not both.")
    units = vocab.units if vocab else units or Units()
    if vocab is None and units.kind == "piece" and max_size is None:
        vocab = Vocabulary(units.pieces(), units)
    builder, paths = CorpusBuilder(units), list_paths(source)
    for path in paths:
        builder.add_file(path, text_format, encoding)
    if not paths:
        builder.add_sentences(cast(Iterable[str], source))
    if vocab is None:
        counts = builder.interner.get_counts()
        vocab = Vocabulary.from_counts(builder.words, counts, max_size, units)
    return builder.build_corpus(vocab, keep_blank)


def remap_corpus_ids(corpus: Corpus, vocab: Vocabulary) -> Corpus:
    """Returns the same text in the ids of another vocabulary."""
    if corpus.vocab == vocab:
        return corpus
    tokens = vocab.ids(corpus.vocab.words, missing=-1)[corpus.tokens]
    is_unknown = (tokens < 0) | ~corpus.known
    tokens = np.where(is_unknown, np.int32(UNK), tokens)
    return Corpus(vocab, tokens, is_unknown, corpus.source_word_count)


def check_coverage(corpus: Corpus, name: object) -> None:
    """Rejects text whose OOV rate indicates a mismatch with its vocabulary."""
    if corpus.num_words < _MIN_CHECKED_WORDS:
        return
    coverage = 1 - np.count_nonzero(~corpus.known) / corpus.num_words
    words = corpus.vocab.words[UNK + 1 :]
    if coverage < (_MIN_COVERAGE if len(words) > 1000 else _MIN_COVERAGE / 10):
        raise create_file_error(
            name,
            None,
            f"the vocabulary covers only {coverage:.1%} of this text. Its entries look "
            f"like {' '.join(words[:5])!r}: give text with the same case, script and "
            "units.",
        )


def as_corpus(
    text: Text, vocab: Vocabulary | None = None, name: object = None
) -> Corpus:
    """Returns a validated corpus for training or evaluation, reading it if needed.

    Text that is empty, or mostly outside ``vocab``, is refused.

    Args:
        text: A corpus, or a source for :func:`read_corpus`.
        vocab: The vocabulary that the result must have.
        name: The name of the text in error messages.
    """
    name = name or get_source_name(text)
    corpus = text if isinstance(text, Corpus) else read_corpus(text, vocab)
    if not corpus.num_words:
        raise create_file_error(name, None, "there are no words here. Check the input.")
    if vocab is not None:
        corpus = remap_corpus_ids(corpus, vocab)
        check_coverage(corpus, name)
        if np.count_nonzero(corpus.known) == len(corpus):
            raise create_file_error(
                name,
                None,
                "the vocabulary covers 0% of this text. Check case and units.",
            )
    return corpus
