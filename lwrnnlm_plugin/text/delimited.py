"""Transcripts in a CSV or TSV table whose header names a text column."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile

from lwrnnlm_plugin.core.errors import create_file_error
from lwrnnlm_plugin.core.files import PathLike

# Column names and JSON keys, in order of preference.
TEXT_COLUMNS = ("text", "sentence", "transcript", "transcription", "wrd")
HYPOTHESIS_COLUMNS = ("pred_text", "hypothesis", "prediction", "hyp")
ID_COLUMNS = ("id", "utt_id", "utterance_id", "key", "uttid", "utt")
AUDIO_COLUMNS = (
    *("audio_filepath", "path", "wav", "audio"),
    *("file", "file_name", "filename", "wav_filename"),
)
COLUMN_NAMES = frozenset(
    (*TEXT_COLUMNS, *HYPOTHESIS_COLUMNS, *ID_COLUMNS, *AUDIO_COLUMNS)
) | {"duration", "start", "end", "speaker", "spk_id", "label", "word", "count"}

_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')


def split_header(line: str) -> tuple[str, list[str]]:
    """Returns a header line's delimiter, and its column names in lower case."""
    delimiter = max("\t,;|", key=line.count) if re.search("[\t,;|]", line) else ","
    return delimiter, [name.strip(' "').lower() for name in line.split(delimiter)]


def _unquote_cell(cell: str) -> str:
    match = _QUOTED_CELL.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell


def _split_records(
    path: PathLike, lines: Iterable[str], delimiter: str, first_number: int
) -> Iterator[tuple[int, list[str]]]:
    if delimiter in "\t|":
        # Common Voice leaves quotes unbalanced, so none may span a delimiter.
        for line_number, line in enumerate(lines, first_number):
            yield line_number, list(map(_unquote_cell, line.split(delimiter)))
        return
    terminated = (f"{line}\n" for line in lines)
    reader = csv.reader(
        terminated, delimiter=delimiter, skipinitialspace=True, strict=True
    )
    try:
        for record in reader:
            yield first_number + reader.line_num - 1, record
    except csv.Error as error:
        line_number = first_number + reader.line_num - 1
        message = f"this is not valid CSV ({error}). Check the quotes."
        raise create_file_error(path, line_number, message) from None


def read_records(
    path: PathLike, lines: Iterable[tuple[int, str]]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row's line number, and its cells by column name.

    Args:
        path: The file, for error messages.
        lines: All of its lines with their numbers, blank ones included, unstripped.
    """
    lines = dropwhile(lambda line: not line[1].strip(), lines)
    first_number, header = next(lines, (1, ""))
    delimiter, _ = split_header(header)
    texts = chain([header], (line for _, line in lines))
    records = _split_records(path, texts, delimiter, first_number)
    names = [name.strip().lower() for name in next(records)[1]]
    for line_number, cells in records:
        if not "".join(cells).strip():
            continue
        if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
            raise create_file_error(
                path,
                line_number,
                f"this row has {len(cells)} columns, but the header has {len(names)}. "
                f"Quote every cell that contains {delimiter!r}.",
            )
        yield line_number, dict(zip(names, map(str.strip, cells), strict=False))
