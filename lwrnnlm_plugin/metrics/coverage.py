"""The OOV rate of references, and their overlap with an LM's training text."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lwrnnlm_plugin.core.errors import format_names
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.metrics.wer import Transcripts, compute_percentage
from lwrnnlm_plugin.text.reading import iterate_sentences
from lwrnnlm_plugin.text.vocabulary import Vocabulary

# Shorter sentences, such as "THANK YOU VERY MUCH", recur without any leakage.
MIN_WORDS = 6
# Chinese and Japanese characters are compared one by one, however they are spaced.
_CJK = "\u3040-\u30ff\u3400-\u9fff"
_TOKEN = re.compile(rf"[{_CJK}]|[^\W{_CJK}]+")
_PUNCTUATION = {code: " " for code in range(128) if not chr(code).isalnum()}


def compute_oov_rate(refs: Transcripts, vocab: Vocabulary) -> float:
    """Returns the percentage of the references' tokens outside a vocabulary."""
    corpus = vocab.encode(refs.values())
    return compute_percentage(int(np.count_nonzero(~corpus.known)), corpus.num_words)


@dataclass(frozen=True)
class Leak:
    """The references of one set that occur in the training text.

    Attributes:
        ids: Their ids.
        checked: The number of references that were long enough to check.
    """

    ids: list[str]
    checked: int

    def __str__(self) -> str:
        return (
            f"{len(self.ids):,} of {self.checked:,} references long enough to check "
            "are in the training text"
        )


def _tokenize(text: str) -> tuple[str, ...]:
    text = text.lower().translate(_PUNCTUATION)
    return tuple(text.split() if text.isascii() else _TOKEN.findall(text))


def count_words(text: str) -> float:
    """Counts words. A Chinese or Japanese character counts as half of one."""
    tokens = _tokenize(text)
    cjk_count = sum(len(token) == 1 and token >= "\u3040" for token in tokens)
    return len(tokens) - cjk_count / 2


def find_leaks(
    sets: Mapping[str, Transcripts],
    train_text: PathLike | Sequence[PathLike],
    text_format: str = "auto",
    encoding: str = "utf-8",
) -> dict[str, Leak]:
    """Finds references that occur in a line of training text, and logs a warning.

    Case and punctuation are ignored. The text is read once, a block at a time.

    Args:
        sets: The references by id, for each set name.
        train_text: One or more files or Kaldi directories.
        text_format: Their format. See :func:`read_corpus`.
        encoding: Their encoding.

    Returns:
        The overlap of each set, by its name.
    """
    by_prefix: dict[tuple[str, ...], set[tuple[str, ...]]] = defaultdict(set)
    candidates = {
        name: {
            key: _tokenize(text)
            for key, text in refs.items()
            if count_words(text) >= MIN_WORDS
        }
        for name, refs in sets.items()
    }
    for sentences in candidates.values():
        for tokens in sentences.values():
            by_prefix[tokens[:MIN_WORDS]].add(tokens)
    found: set[tuple[str, ...]] = set()
    texts = [train_text] if isinstance(train_text, str | os.PathLike) else train_text
    for line in iterate_sentences(list(map(Path, texts)), text_format, encoding):
        tokens = _tokenize(line)
        shifted = [tokens[i:] for i in range(MIN_WORDS)]
        if not by_prefix.keys().isdisjoint(zip(*shifted, strict=False)):
            for start in range(len(tokens)):
                matches = by_prefix.get(tokens[start : start + MIN_WORDS], ())
                found.update(
                    ref for ref in matches if tokens[start : start + len(ref)] == ref
                )
    leaks = {
        name: Leak(
            [key for key, ref in sentences.items() if ref in found], len(sentences)
        )
        for name, sentences in candidates.items()
    }
    for name, leak in leaks.items():
        if leak.ids:
            log.warning(
                "%s: %s (%s). Such overlap inflates an LM's gain; remove them from "
                "that text.",
                *(name, leak, format_names(leak.ids)),
            )
    return leaks
