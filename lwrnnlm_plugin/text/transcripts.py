"""Reading sentences and transcripts from a file of any supported format."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from lwrnnlm_plugin.core.errors import (
    LwrnnlmError,
    check_choice,
    create_file_error,
    describe_installation,
)
from lwrnnlm_plugin.core.files import (
    BlockValidator,
    PathLike,
    read_raw_blocks,
)
from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.text import delimited, manifests, nist
from lwrnnlm_plugin.text.detection import (
    SAMPLE_LINE_COUNT,
    Detection,
    detect_format,
    is_in_kaldi_directory,
    is_utterance_id,
)

FORMATS = ("auto", "plain", "kaldi", "lhotse", "nemo", "csv", "trn", "stm", "ctm")
SPEECH_EXTRA = describe_installation("lhotse")

_SPEED_PERTURBED_ID = re.compile(r"_sp[01]\.\d+$")
_SAMPLE_BYTES = 1 << 18


class DuplicateIdError(LwrnnlmError):
    """Two lines of one table have the same id."""


class TextFile:
    """An open text file and its format. It is read once, so it may be a pipe.

    Args:
        path: A plain or compressed file, or a Kaldi directory for its ``text``.
        text_format: One of :data:`FORMATS`.
        encoding: The file's encoding.
        default_format: What ``"auto"`` means if no other format is detected:
            ``"plain"`` or ``"kaldi"``.

    Attributes:
        path: The file.
        detection: What the file's name and first lines indicate.
        text_format: The format that it is read in, or ``""`` if none applies.
        is_in_kaldi_directory: Whether it is the ``text`` of a Kaldi data directory.
        decode_block: Validates and decodes a block of :meth:`read_blocks`.
    """

    def __init__(
        self,
        path: PathLike,
        text_format: str = "auto",
        encoding: str = "utf-8",
        default_format: str = "plain",
    ) -> None:
        check_choice("`text_format`", text_format, FORMATS)
        is_directory = Path(path).is_dir()
        self.path = Path(path, "text") if is_directory else path
        self.decode_block = BlockValidator(self.path, encoding)
        self._blocks = read_raw_blocks(self.path, encoding)
        sample = self._peek_lines()
        self.detection = (
            Detection("kaldi")
            if is_directory
            else detect_format(Path(path), sample, default_format)
        )
        self.is_in_kaldi_directory = is_directory or is_in_kaldi_directory(Path(path))
        is_detected = text_format == "auto"
        self.text_format = self.detection.text_format if is_detected else text_format
        # If ids were detected by their syntax, a line without one is an error.
        self._expects_id_syntax = (
            is_detected and default_format == "plain" and not self.is_in_kaldi_directory
        )

    def _peek_lines(self) -> list[str]:
        blocks, lines = [], list[str]()
        for line_number, block in self._blocks:
            blocks.append((line_number, block))
            end = block.rfind(b"\n", 0, _SAMPLE_BYTES) + 1 or block.find(b"\n") + 1
            head = block[:end].split(b"\n", 4 * SAMPLE_LINE_COUNT)[:-1]
            texts = self.decode_block(line_number, b"\n".join(head)).split("\n")
            lines += islice(filter(str.strip, texts), SAMPLE_LINE_COUNT - len(lines))
            if len(lines) == SAMPLE_LINE_COUNT or (lines and end < len(block)):
                break
        self._blocks = chain(blocks, self._blocks)
        return lines

    def check_format(self) -> None:
        """Refuses a detected format that has no parser, and warns of an override."""
        detected_format, description = self.detection
        name = description or f"the {detected_format} format"
        if not self.text_format:
            raise create_file_error(
                self.path,
                None,
                f"this is {name}, not sentences or transcripts. Extract the text, one "
                "sentence per line, or override the detection with `text_format`.",
            )
        if self.text_format == "plain" != detected_format:
            log.warning(
                "%s looks like %s, but is read as plain text: every field is a word.",
                *(self.path, name),
            )

    def read_blocks(self) -> Iterator[tuple[int, bytes]]:
        """Returns what :func:`read_raw_blocks` yields for the file."""
        return self._blocks

    def _read_unstripped_lines(self) -> Iterator[tuple[int, str]]:
        for first_number, block in self._blocks:
            lines = self.decode_block(first_number, block).split("\n")[:-1]
            yield from enumerate(lines, first_number)

    def read_lines(self, keep_blank: bool = False) -> Iterator[tuple[int, str]]:
        """Yields each line's number and its stripped text, whatever the format."""
        for line_number, line in self._read_unstripped_lines():
            if (line := line.strip()) or keep_blank:
                yield line_number, line

    def read_segments(self) -> Iterator[nist.Segment]:
        """Yields the lines of an stm or ctm file."""
        parse = nist.parse_stm if self.text_format == "stm" else nist.parse_ctm
        return parse(self.path, self.read_lines())

    def _read_kaldi_rows(self) -> Iterator[tuple[int, str, str]]:
        for line_number, line in self.read_lines():
            key, *rest = line.split(maxsplit=1)
            if self._expects_id_syntax and not is_utterance_id(key):
                raise create_file_error(
                    self.path,
                    line_number,
                    "other lines start with an utterance id, but this one starts with "
                    f"{key[:60]!r}. Pass `text_format='kaldi'` or "
                    "`text_format='plain'`.",
                )
            yield line_number, key, "".join(rest)

    def _read_rows(self, is_hypothesis: bool = False) -> Iterator[tuple[int, str, str]]:
        """Yields each transcript's line number, id and text."""
        path, text_format = self.path, self.text_format
        if text_format == "kaldi":
            yield from self._read_kaldi_rows()
        elif text_format == "trn":
            yield from nist.parse_trn(path, self.read_lines())
        elif text_format == "stm":
            for segment in self.read_segments():
                if not segment.is_ignored:
                    yield segment.line_number, segment.key, segment.text
        elif text_format == "lhotse":
            for number, entry in manifests.parse_json_lines(path, self.read_lines()):
                if is_hypothesis and "hyps" in entry:
                    remedy = "Give the hyp.txt that 'lwrnnlm rescore' writes."
                    raise create_file_error(
                        path, number, f"this is an N-best list. {remedy}"
                    )
                yield number, *manifests.parse_lhotse_entry(path, number, entry)
        else:
            keys = delimited.HYPOTHESIS_COLUMNS * is_hypothesis + delimited.TEXT_COLUMNS
            records = (
                delimited.read_records(path, self._read_unstripped_lines())
                if text_format == "csv"
                else manifests.parse_json_lines(path, self.read_lines())
            )
            for number, record in records:
                yield (
                    number,
                    *manifests.parse_record(path, number, record, keys),
                )

    def read_sentences(self, keep_blank: bool = False) -> Iterator[tuple[int, str]]:
        """Yields line numbers and sentences, without lhotse's speed-perturbed copies.

        Args:
            keep_blank: Whether a blank line of plain text is an empty sentence.
        """
        self.check_format()
        if self.text_format == "plain":
            yield from self.read_lines(keep_blank)
            return
        if self.text_format == "ctm":
            raise create_file_error(
                self.path,
                None,
                "this is a ctm file, which marks no sentence ends. Give an stm or trn "
                "file, or one sentence per line.",
            )
        for line_number, key, text in self._read_rows():
            if self.text_format != "lhotse" or not _SPEED_PERTURBED_ID.search(key):
                yield line_number, text

    def read_table(self, is_hypothesis: bool = False) -> dict[str, str]:
        """Returns the texts by id.

        Args:
            is_hypothesis: Whether a field such as NeMo's ``pred_text`` has priority
                over ``text``.
        """
        self.check_format()
        if self.text_format == "ctm":
            return nist.join_by_recording(self.read_segments())
        table: dict[str, str] = {}
        for line_number, key, value in self._read_rows(is_hypothesis):
            if not key:
                remedy = "Add a field named 'id' or 'audio_filepath'."
                raise create_file_error(
                    self.path, line_number, f"this record has no id. {remedy}"
                )
            if key in table:
                raise DuplicateIdError(
                    f"{self.path}:{line_number}: the id {key!r} appears twice. Give "
                    "every line its own id."
                )
            table[key] = value
        if self.text_format in ("nemo", "csv"):
            # Other tools name an utterance after its audio file, without the directory.
            by_name = {key.rpartition("/")[2]: text for key, text in table.items()}
            return by_name if len(by_name) == len(table) else table
        return table


def detect_text_format(
    path: PathLike, text_format: str = "auto", encoding: str = "utf-8"
) -> str:
    """Resolves ``"auto"``, and refuses a structured file that has no parser.

    A pipe can be read only once, so only its name counts. :class:`TextFile` does not
    have that restriction.
    """
    check_choice("`text_format`", text_format, FORMATS)
    if text_format != "auto":
        return text_format
    if not (Path(path).is_file() or Path(path).is_dir()):
        return detect_format(Path(path), []).text_format
    file = TextFile(path, encoding=encoding)
    file.check_format()
    return file.text_format


def read_sentences(
    path: PathLike, text_format: str = "auto", encoding: str = "utf-8"
) -> Iterator[tuple[int, str]]:
    """Yields the line numbers and sentences of a file of any supported format."""
    return TextFile(path, text_format, encoding).read_sentences()


def read_table(path: PathLike, encoding: str = "utf-8") -> dict[str, str]:
    """Reads ``id value`` lines, or the transcripts of another format that has ids."""
    return TextFile(path, encoding=encoding, default_format="kaldi").read_table()
