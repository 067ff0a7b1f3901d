"""Writes the training text, validation text and vocabulary that the stages read."""

import click
import numpy as np

from lwrnnlm_plugin import Corpus, Vocabulary, read_corpus, write_text
from lwrnnlm_plugin.core.files import atomic_path
from lwrnnlm_plugin.core.inputs import protect_inputs
from lwrnnlm_plugin.text.reading import as_corpus


def subsample_corpus(corpus: Corpus, word_count: int) -> Corpus:
    """Returns evenly spaced sentences that hold about ``word_count`` words."""
    if not 0 < word_count < corpus.num_words:
        return corpus
    sentence_count = max(1, len(corpus) * word_count // corpus.num_words)
    return corpus.subset(np.arange(sentence_count) * len(corpus) // sentence_count)


@click.command()
@click.argument("text")
@click.argument("valid")
@click.option("--train-words", default=0, help="The number of words to keep; 0 is all.")
@click.option("--vocab-size", type=click.IntRange(min=1))
@click.option("--out", required=True)
def main(
    text: str, valid: str, train_words: int, vocab_size: int | None, out: str
) -> None:
    full_corpus = as_corpus(text)
    # The vocabulary comes from the full text, even if training uses a subset.
    train, counts = subsample_corpus(full_corpus, train_words), full_corpus.counts()
    seen_ids = np.flatnonzero(counts)
    words = [full_corpus.vocab.words[i] for i in seen_ids]
    vocab = Vocabulary.from_counts(words, counts[seen_ids], vocab_size)
    valid_corpus = read_corpus(valid)
    # This refuses a validation text that does not match the vocabulary.
    as_corpus(valid_corpus, vocab, valid)
    with protect_inputs([text, valid]), atomic_path(out) as directory:
        write_text(train, directory / "train.txt")
        write_text(valid_corpus, directory / "valid.txt")
        (directory / "words.txt").write_bytes(vocab.to_record().files["words.txt"])
    click.echo(f"{train.num_words:,} words, {len(vocab):,} in the vocabulary", err=True)
