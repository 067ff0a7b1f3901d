"""Reading ARPA files, in the variants that different toolkits write."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, filterfalse, groupby
from typing import Any, NamedTuple

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError, create_file_error
from lwrnnlm_plugin.core.files import (
    BlockValidator,
    PathLike,
    count_lines,
    normalize_spaces,
    read_raw_blocks,
)
from lwrnnlm_plugin.core.jobs import run_threads
from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.core.symbols import (
    MAX_ITEMS,
    MAX_ORDER,
    MAX_VOCABULARY,
    SPECIAL_WORDS,
)
from lwrnnlm_plugin.lm.ngram import arpa_parser
from lwrnnlm_plugin.lm.ngram.builder import (
    DuplicateNgramError,
    NgramList,
    NgramModelBuilder,
)
from lwrnnlm_plugin.lm.ngram.model import NgramModel
from lwrnnlm_plugin.text.interning import Interner, create_queue
from lwrnnlm_plugin.text.units import Units
from lwrnnlm_plugin.text.vocabulary import Vocabulary

_HEADING = re.compile(r"[ \t]*\\(data\\|end\\|[0-9]+-grams:)[ \t]*\n")
_COUNT = re.compile(r"ngram\s+(\d{1,20})\s*=\s*(\d{1,20})")
_IRSTLM_HEADER = re.compile(rb"(\xef\xbb\xbf)?\s*[iq]ARPA\b")
# Fields are separated by the ASCII characters that str.split separates on.
_BLANK, _FIELD = r"[\t\v\f\r\x1c-\x20]", r"[^\t-\r\x1c-\x20]+"
_SECOND_FIELD = re.compile(rf"^{_BLANK}*{_FIELD}{_BLANK}+({_FIELD})", re.MULTILINE)
_UNIGRAM_LINES = re.compile(
    rf"(?:{_BLANK}*(?:[!-~]+{_BLANK}+{_FIELD}(?:{_BLANK}+[!-~]+)?{_BLANK}*)?\n)*+"
)
_ERROR_MESSAGES = {
    arpa_parser.BAD_NUMBER: "it does not start with a number",
    arpa_parser.BAD_FIELDS: "expected a log probability, {order} word(s) and at most "
    "a back-off",
    arpa_parser.UNLISTED_WORD: "it has a word that is not among the 1-grams",
    arpa_parser.POSITIVE_LOGP: "its log probability is above 0",
}
_REMEDY = "Correct the file, or export or copy it again."


class _Chunk(NamedTuple):
    """Whole lines under one heading, the first of which has number ``line``."""

    heading: str
    line: int
    text: memoryview

    def normalize(self, validator: BlockValidator) -> str:
        """Returns the lines validated, decoded and with normalized spaces."""
        return validator(self.line, bytes(self.text))

    def enumerate_lines(self, validator: BlockValidator) -> Iterator[tuple[int, str]]:
        """Yields each normalized line with its number."""
        return enumerate(self.normalize(validator).split("\n"), self.line)


def _iterate_chunks(
    path: PathLike, encoding: str, validator: BlockValidator
) -> Iterator[_Chunk]:
    heading = ""
    for line, block in read_raw_blocks(path, encoding):
        if line == 1 and _IRSTLM_HEADER.match(block):
            raise create_file_error(
                path,
                None,
                "this is one of IRSTLM's own formats, whose numbers are not ARPA's. "
                "Convert it with: compile-lm --text=yes IN OUT.arpa",
            )
        start, position, view = 0, 0, memoryview(block)
        while (position := block.find(b"\\", position)) >= 0:
            line_start = block.rfind(b"\n", 0, position) + 1
            position = block.index(b"\n", position) + 1
            text = normalize_spaces(block[line_start:position].decode(errors="replace"))
            if match := _HEADING.fullmatch(text):
                yield _Chunk(heading, line, view[start:line_start])
                line += count_lines(view[start:position])
                heading, start = match[1], position
        yield _Chunk(heading, line, view[start:])


def _parse_header(
    path: PathLike, validator: BlockValidator, chunks: Iterable[_Chunk]
) -> list[int]:
    counts: list[int] = []
    for chunk in chunks:
        for line_number, line in chunk.enumerate_lines(validator):
            match = _COUNT.fullmatch(line.strip())
            if match and int(match[1]) == len(counts) + 1:
                counts.append(int(match[2]))
            elif line.strip():
                expected = f"ngram {len(counts) + 1}=COUNT"
                message = f"expected {expected!r}: {line[:60]!r}. {_REMEDY}"
                raise create_file_error(path, line_number, message)
            if limit := _find_exceeded_limit(counts):
                raise create_file_error(
                    path,
                    line_number,
                    f"the limit is {limit}. Reduce the model with the toolkit that "
                    "made it.",
                )
    return counts


def _find_exceeded_limit(counts: list[int]) -> str | None:
    """Describes the limit that the declared ``counts`` exceed, or returns None."""
    if len(counts) > MAX_ORDER:
        return f"order {MAX_ORDER}"
    if sum(counts[:1]) > MAX_VOCABULARY + len(SPECIAL_WORDS):
        return f"{MAX_VOCABULARY:,} words"
    return f"{MAX_ITEMS:,} n-grams" if sum(counts) > MAX_ITEMS else None


def _find_spaced_words(unigrams: list[_Chunk], normalized_text: str) -> list[str]:
    """Returns the words that contain a Unicode space, which KenLM does not split on.

    There are none if such spaces separate fields instead: that is, if the 1-grams are
    valid only once their spaces are normalized.
    """
    if len(normalized_text) == sum(len(chunk.text) for chunk in unigrams):
        return []
    text = "".join(str(chunk.text, "utf-8") for chunk in unigrams)
    if text == normalized_text or not _UNIGRAM_LINES.fullmatch(text):
        return []
    words = _SECOND_FIELD.findall(text)
    if "</s>" not in words:
        return []
    return [word for word in words if normalize_spaces(word) != word]


class _ArpaReader:
    """Parses the n-gram sections of one file, with the vocabulary of its 1-grams."""

    def __init__(
        self,
        path: PathLike,
        validator: BlockValidator,
        units: Units | None,
        unigrams: list[_Chunk],
    ) -> None:
        self.path, self.validator = path, validator
        text = "".join(chunk.normalize(validator) for chunk in unigrams)
        spaced_words = _find_spaced_words(unigrams, text)
        self._has_spaced_words = bool(spaced_words)
        if spaced_words:
            text = "".join(str(chunk.text, "utf-8") for chunk in unigrams)
            log.warning(
                "%s: %d word(s), such as %r, contain a Unicode space or a byte order "
                "mark. No text can match them, so their n-grams are left out.",
                *(path, len(spaced_words), spaced_words[0]),
            )
        words = list(dict.fromkeys(_SECOND_FIELD.findall(text)))
        if "</s>" not in words:
            raise create_file_error(
                path, unigrams[0].line, f"the 1-grams lack </s>. {_REMEDY}"
            )
        self.vocab = Vocabulary(
            filterfalse(set(spaced_words).__contains__, words), units
        )
        self._has_unknown_word = "<unk>" in words or "<UNK>" in words
        self.is_unknown_word_removed = False
        self.table = Interner(words).table
        self.id_map = self.vocab.ids(words, missing=-1)

    def _parse_chunk(self, chunk: _Chunk, order: int) -> tuple[NgramList, int, int]:
        """Returns a chunk's n-grams, its number of entries and its last line number."""
        text, line_count = np.frombuffer(chunk.text, np.uint8), count_lines(chunk.text)
        ngrams = NgramList.allocate(line_count, order)
        row_count, entry_count, status, index = arpa_parser.parse_lines(
            text, self.table, self.id_map, create_queue(), *ngrams
        )
        if status:
            # Text is validated only after a parse error: if it parses, it consists of
            # known words, which are valid.
            normalized = chunk.normalize(self.validator).encode()
            if normalized != chunk.text and not self._has_spaced_words:
                chunk = chunk._replace(text=memoryview(normalized))
                return self._parse_chunk(chunk, order)
            line = bytes(chunk.text).split(b"\n")[index].decode()[:80]
            cause = _ERROR_MESSAGES[status].format(order=order)
            raise create_file_error(
                self.path, chunk.line + index, f"{line!r}: {cause}. {_REMEDY}"
            )
        return ngrams.truncate(row_count), entry_count, chunk.line + line_count - 1

    def _parse_section(
        self,
        chunks: Iterable[_Chunk],
        order: int,
        declared_count: int,
        prepare: Callable[[NgramList], Any],
    ) -> Iterator[tuple[NgramList, Any]]:
        """Yields an order's n-grams in parts, each with ``prepare(part)``."""

        def parse_and_prepare(chunk: _Chunk) -> tuple[NgramList, Any, int, int]:
            ngrams, entry_count, line = self._parse_chunk(chunk, order)
            return ngrams, prepare(ngrams), entry_count, line

        total_count = line = 0
        results = run_threads(parse_and_prepare, chunks)
        for ngrams, prepared, entry_count, line in results:  # noqa: B007
            if (total_count := total_count + entry_count) <= declared_count:
                yield ngrams, prepared
        # Kaldi's recipes delete every line with <unk>, and leave the header as it is.
        missing_count = declared_count - total_count
        if order == 1 and missing_count == 1 and not self._has_unknown_word:
            self.is_unknown_word_removed = True
        if missing_count < 0 or (missing_count and not self.is_unknown_word_removed):
            raise create_file_error(
                self.path,
                line,
                f"the header declares {declared_count:,} {order}-grams, but there are "
                f"{total_count:,}, so the file is truncated or edited. {_REMEDY}",
            )

    def read_model(
        self,
        unigrams: list[_Chunk],
        counts: list[int],
        read_section: Callable[[str], Iterator[_Chunk]],
    ) -> NgramModel:
        """Reads all orders. ``read_section`` returns the next heading's chunks."""
        parts = [part for part, _ in self._parse_section(unigrams, 1, counts[0], len)]
        builder = NgramModelBuilder(
            self.vocab, NgramList.concatenate(parts), counts[1:]
        )
        for n, count in enumerate(counts[1:], 2):
            chunks = read_section(f"{n}-grams:")
            section = self._parse_section(chunks, n, count, builder.find_histories)
            for ngrams, (parents, last_words) in section:
                builder.add_ngrams(ngrams, parents, last_words)
            builder.finish_order()
        return builder.build_model()


def _create_duplicate_error(
    path: PathLike, encoding: str, validator: BlockValidator, words: list[str]
) -> LwrnnlmError:
    line_numbers = (
        line_number
        for chunk in _iterate_chunks(path, encoding, validator)
        if chunk.heading == f"{len(words)}-grams:"
        for line_number, line in chunk.enumerate_lines(validator)
        if line.split()[1 : 1 + len(words)] == words
    )
    message = f"{' '.join(words)!r} is listed twice. Remove one of its lines."
    return create_file_error(path, max(line_numbers, default=None), message)


def read_arpa(
    path: PathLike, units: Units | None = None, encoding: str = "utf-8"
) -> NgramModel:
    """Reads a plain or compressed ARPA file.

    Text before the header, missing back-offs and missing lower-order entries are
    accepted. ``<UNK>`` is read as ``<unk>``; with neither, it gets log10 -99.
    The header's counts must be exact, unless the lines with ``<unk>`` were deleted.
    """
    validator, counts = BlockValidator(path, encoding), []
    sections = groupby(
        _iterate_chunks(path, encoding, validator), lambda chunk: chunk.heading
    )
    for name, chunks in sections:
        if name == "data\\":
            counts = _parse_header(path, validator, chunks)
            break
        for chunk in chunks:
            chunk.normalize(validator)
    if not counts:
        raise create_file_error(
            path,
            None,
            "this has no \\data\\ header with n-gram counts. Give an ARPA text file "
            "(KenLM's binaries cannot be read) or a model directory.",
        )

    def read_section(heading: str) -> Iterator[_Chunk]:
        name, chunks = next(sections, ("", iter(())))
        first = next(chunks, None)
        if first is None or name != heading:
            actual = f"\\{name}" if first else "that the file is truncated"
            line = first.line - 1 if first else None
            raise create_file_error(
                path, line, f"expected \\{heading} but found {actual}. {_REMEDY}"
            )
        return chain([first], chunks)

    while len(counts) > 1 and not counts[-1]:
        counts.pop()
    unigrams = list(read_section("1-grams:"))
    reader = _ArpaReader(path, validator, units, unigrams)
    try:
        model = reader.read_model(unigrams, counts, read_section)
    except DuplicateNgramError as error:
        words = [reader.vocab.words[i] for i in error.args[0]]
        raise _create_duplicate_error(path, encoding, validator, words) from None
    # Empty top orders may have their headings, or not.
    for name, chunks in sections:
        if name == "end\\":
            break
        for chunk in chunks:
            if chunk.normalize(validator).strip():
                message = f"the header does not declare \\{name} {_REMEDY}"
                raise create_file_error(path, chunk.line - 1, message)
    else:
        raise create_file_error(
            path, None, f"the closing \\end\\ is missing. {_REMEDY}"
        )
    if reader.is_unknown_word_removed:
        log.warning(
            "%s has no <unk>, and one 1-gram fewer than its header says. It is read as "
            "a model whose <unk> lines were deleted: unknown words get log10 -99.",
            path,
        )
    return model
