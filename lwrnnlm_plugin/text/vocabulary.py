"""A language model's words and their ids."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, count, filterfalse, islice, repeat

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError, check_range, create_file_error
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.storage import Record
from lwrnnlm_plugin.core.symbols import MAX_VOCABULARY, SPECIAL_WORDS, UNK
from lwrnnlm_plugin.text.corpus import Corpus
from lwrnnlm_plugin.text.tokenizing import CorpusBuilder
from lwrnnlm_plugin.text.transcripts import TextFile
from lwrnnlm_plugin.text.units import Units

# These are reserved in k2's symbol tables, so they are never words.
_GRAPH_SYMBOLS = frozenset(["<eps>", "#0", "<blk>", "<sos/eos>"])
_RESERVED = _GRAPH_SYMBOLS | {"<UNK>", *SPECIAL_WORDS}
_DISAMBIGUATION = re.compile(r"#\d+")
_REMEDY = "Give a words.txt or a list with one word per line."


class Vocabulary:
    """Words and their ids: ``<s>`` is 0, ``</s>`` is 1 and ``<unk>`` is 2.

    Args:
        words: The other words, in order. Duplicates and reserved symbols are skipped.
        units: How text is split into these words.
    """

    def __init__(self, words: Iterable[str], units: Units | None = None) -> None:
        regular_words = dict.fromkeys(filterfalse(_RESERVED.__contains__, words))
        check_range("The size of the vocabulary", len(regular_words), 0, MAX_VOCABULARY)
        self.words: tuple[str, ...] = (*SPECIAL_WORDS, *regular_words)
        self.units = units or Units()

    def __len__(self) -> int:
        return len(self.words)

    def __contains__(self, word: str) -> bool:
        return word in self._ids

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Vocabulary)
            and (self.words, self.units) == (other.words, other.units)
        )

    def __repr__(self) -> str:
        return f"Vocabulary({len(self):,} entries, unit={self.units.kind!r})"

    @cached_property
    def _ids(self) -> dict[str, int]:
        return dict(chain(zip(self.words, count()), [("<UNK>", UNK)]))

    def ids(self, words: Iterable[str], missing: int = UNK) -> np.ndarray:
        """Returns each word's int32 id, or ``missing``. ``<UNK>`` is ``<unk>``."""
        return np.fromiter(map(self._ids.get, words, repeat(missing)), np.int32)

    def encode(self, sentences: Iterable[str]) -> Corpus:
        """Returns a corpus in this vocabulary's ids.

        Args:
            sentences: One string for each sentence. An empty one is kept.
        """
        if isinstance(sentences, str):
            raise LwrnnlmError(
                "`sentences` is a single string. Pass a list of strings."
            )
        builder = CorpusBuilder(self.units)
        builder.add_sentences(sentences)
        return builder.build_corpus(self, keep_blank=True)

    @classmethod
    def from_counts(
        cls,
        words: Sequence[str],
        counts: np.ndarray,
        max_size: int | None = None,
        units: Units | None = None,
    ) -> Vocabulary:
        """Keeps the ``max_size`` most frequent words, by descending count."""
        ranked = map(words.__getitem__, np.argsort(-counts, kind="stable").tolist())
        return cls(islice(filterfalse(_RESERVED.__contains__, ranked), max_size), units)

    @classmethod
    def from_file(
        cls, path: PathLike, units: Units | None = None, encoding: str = "utf-8"
    ) -> Vocabulary:
        """Reads ``words.txt``, ``tokens.txt``, or a list with one word per line.

        A table's ids are not kept: graphs and rescoring match words by their text.

        Args:
            path: A plain or compressed file.
            units: How text is split into these words.
            encoding: The file's encoding.
        """
        words, file = [], TextFile(path, encoding=encoding, default_format="kaldi")
        if file.text_format != "kaldi":
            name = file.detection.description or f"in the {file.text_format} format"
            raise create_file_error(path, None, f"this is {name}. {_REMEDY}")
        for line_number, line in file.read_lines():
            word, *other_fields = line.split()
            if len(other_fields) > 1 or (
                other_fields and not other_fields[0].isdigit()
            ):
                raise create_file_error(
                    path,
                    line_number,
                    f"expected a word, or a word and its id, but found {line[:60]!r}. "
                    + _REMEDY,
                )
            if not (other_fields and _DISAMBIGUATION.fullmatch(word)):
                words.append(word)
        vocab = cls(words, units)
        if len(vocab) == len(SPECIAL_WORDS):
            raise create_file_error(
                path, None, "there are no words here. Check the path."
            )
        return vocab

    def to_record(self) -> Record:
        """Returns the vocabulary as it is saved with a model."""
        files = {"words.txt": "\n".join([*self.words, ""]).encode()}
        if self.units.piece_model:
            files["bpe.model"] = self.units.piece_model
        settings = {"unit": self.units.kind, "boundary": self.units.boundary}
        return Record("vocabulary", settings, files=files)

    @classmethod
    def from_record(cls, record: Record) -> Vocabulary:
        """Inverts :meth:`to_record`."""
        units = Units(
            record.settings["unit"],
            record.settings["boundary"],
            record.files.get("bpe.model", b""),
        )
        return cls(record.files["words.txt"].decode().split("\n")[:-1], units)
