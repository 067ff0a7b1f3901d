"""Detecting a text file's format from its name and its first lines.

A format is detected only on evidence that prose does not give by chance: a signature,
or a pattern that nearly every line matches.
"""

import csv
import json
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

from lwrnnlm_plugin.text.delimited import COLUMN_NAMES, TEXT_COLUMNS, split_header
from lwrnnlm_plugin.text.nist import TRN_LINE

SAMPLE_LINE_COUNT = 200

_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
_MIN_MATCHING_FRACTION = 0.9
# From this many lines on, a pattern that all of them match is not a coincidence.
_CONCLUSIVE_LINE_COUNT = 10
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_TIME = r"(?:\d+\.?\d*|\.\d+)"
_TIMED_LINES = {
    "ctm": re.compile(rf"(\S+) (\S+) ({_TIME} {_TIME}) \S+(?: (?:{_NUMBER}|NA))?"),
    "stm": re.compile(rf"(\S+) (\S+) \S+ ({_TIME} {_TIME})(?: .*)?"),
}
_ID = re.compile(r"(?=.*[\d_])\w(?:[!-~]*\w)?", re.ASCII)
_QUANTITY = re.compile(
    r"(?!0\d{4})\d+(?:[.,:/]\d+)*-?[A-Za-z]*|\d{4}-\d\d(?:\d\d|-\d\d)?"
)
# Zero padding, a long number, several numbers, an underscore, or a usual prefix.
_UNAMBIGUOUS_ID = re.compile(
    r"(?<!\d)0\d|\d{5}|\d\D+\d+\D+\d|[a-z]\d+-[a-z]+[-\d]|_[a-z]*\d|\d_"
    r"|^(?:u|utt|seg|sent|id)-?\d",
    re.IGNORECASE,
)
_PHONE = (
    "(?:(?:A[AEHOWY]|E[HRY]|I[HY]|O[WY]|U[HW])[012]?|[CDJSTZH]H|NG|[BDFGKLMNPRSTVWYZ])"
)

# Formats without a parser: a description, and a pattern that the sample contains.
_SIGNATURES = {
    "a JSON document": r"""\A[\[\s]*\{\s*(["']).*?\1\s*:|\A\[\s*"[^"\n]*"\s*[,\]]""",
    "an ARPA language model": r"^\\data\\\s+ngram\s+1\s*=",
    "a subtitle file (SRT or WebVTT)": r"\AWEBVTT\b|^\[?[\d:]+:\d\d[.,]\d+ --> \d+:\d",
    "a subtitle file (SubStation Alpha)": r"\A\[Script Info\]",
    "a Praat TextGrid": r'\AFile type = "ooTextFile',
    "an XML or HTML document": r"(?i:\A<(?:\?xml|!doctype|html)\b)|\A<\w+ [\w:]+=\"",
    "an RTF or PDF document": r"\A(?:\{\\rtf|%PDF-)",
    "an RTTM file": r"\ASPEAKER \S+ \S+ [\d.]+ [\d.]+ <NA>",
    "a CoNLL-U file": r"^1(?:\t[^\t\n]+){9}\n2(?:\t[^\t\n]+){9}$",
    "an icefall recogs file": r"\A\S+:\s+ref=.*\n\S+:\s+hyp=",
    "a Git LFS pointer": r"\Aversion https://git-lfs\.",
}
_SUFFIXES = {
    ".json": "a JSON document",
    ".yaml": "a YAML document",
    ".yml": "a YAML document",
    ".xml": "an XML or HTML document",
    ".html": "an XML or HTML document",
}
_KALDI_TABLE = "a Kaldi table of audio, speakers or times"
_KALDI_TABLE_NAME = re.compile(r".*\.scp|segments|(?:utt|spk|reco)2[a-z_]+")
_KALDI_TABLE_LINE = re.compile(
    r"(?:\S+ )?\S+\.(?:wav|flac|sph|mp3|ogg|opus|m4a|ark:\d+)"
    r"|\S*\d\S* \S+ \d+\.\d+ \d+\.\d+"
)
_LEXICON_NAME = re.compile(r"lexiconp?(?:_disambig)?(?:\.txt)?|.*\.dict")
_LEXICON_LINE = re.compile(
    rf"\S+(?: {_NUMBER})?(?=.* [A-Z]{{2}})(?: {_PHONE})+(?: #.*)?"
)


class Detection(NamedTuple):
    """The result of :func:`detect_format`.

    Attributes:
        text_format: The format's name, or ``""`` if it has no parser.
        description: For a format without a parser, its name in error messages.
    """

    text_format: str
    description: str = ""


def _get_file_name(path: Path) -> str:
    """Returns a file's name in lower case, without a compression suffix."""
    is_compressed = path.suffix.lower() in _COMPRESSION_SUFFIXES
    return (path.stem if is_compressed else path.name).lower()


def is_in_kaldi_directory(path: Path) -> bool:
    """Returns whether a file is a ``text`` beside a ``wav.scp`` or ``utt2spk``."""
    return path.name.split(".")[0] == "text" and any(
        (path.parent / sibling).exists() for sibling in ("wav.scp", "utt2spk")
    )


def is_utterance_id(token: str) -> bool:
    """Returns whether a token has the syntax of an id: ASCII with a digit or ``_``."""
    return _ID.fullmatch(token) is not None


def _shorten_line(line: str) -> str:
    """Removes the middle of a long line, which bounds the time that patterns take."""
    return line if len(line) <= 1000 else line[:700] + line[-300:]


def _is_common(match_count: int, lines: Sequence[object]) -> bool:
    return match_count > 0 and match_count >= _MIN_MATCHING_FRACTION * len(lines)


def _matches_lines(pattern: re.Pattern[str], lines: Sequence[str]) -> bool:
    return _is_common(sum(bool(pattern.fullmatch(line)) for line in lines), lines)


def _are_ids(keys: Sequence[str], texts: Sequence[str]) -> bool:
    """Returns whether ``keys``, one for each line, identify ``texts``."""
    ids = [key for key in keys if is_utterance_id(key) and not _QUANTITY.fullmatch(key)]
    words = [word for text in texts for word in text.split()]
    if 3 * len(ids) < 2 * len(keys) or 2 * len(set(ids)) <= len(ids):
        return False
    if 2 * len(set(ids).intersection(words)) > len(ids) or not words:
        return False
    is_conclusive = len(ids) >= _CONCLUSIVE_LINE_COUNT and _is_common(len(ids), keys)
    if is_conclusive and len(set(ids)) == len(ids):
        prefixes = {key.rstrip("0123456789") for key in ids}
        # A vocabulary such as w1, w2, ... has this syntax in every column.
        match_count = sum(word.rstrip("0123456789") in prefixes for word in words)
        return 2 * match_count < len(words)
    return all(_UNAMBIGUOUS_ID.search(key) for key in ids)


def _are_line_numbers(keys: Sequence[str]) -> bool:
    """Returns whether ``keys`` are distinct numbers: padded, long or consecutive."""
    if len(set(keys)) < max(3, len(keys)):
        return False
    if all(re.fullmatch(r"0\d{2,}", key) for key in keys):
        return True
    if len(keys) < _CONCLUSIVE_LINE_COUNT:
        return False
    matches = [re.fullmatch(r"([A-Za-z-]*)(\d{1,18})", key) for key in keys]
    pairs = [(match[1], int(match[2])) for match in matches if match]
    step_count = sum(
        current == (previous[0], previous[1] + 1)
        for previous, current in pairwise(pairs)
    )
    are_long_numbers = all(re.fullmatch(r"\d{5,}", key) for key in keys)
    return are_long_numbers or _is_common(step_count + 1, keys)


def _is_symbol_table(rows: Sequence[list[str]]) -> bool:
    if not all(len(row) == 2 and re.fullmatch(_NUMBER, row[1]) for row in rows):
        return False
    symbols, values = (set(column) for column in zip(*rows, strict=True))
    if len(symbols) < max(3, len(rows)) or all(map(str.isdigit, symbols)):
        return False
    is_dense = values == set(map(str, range(len(rows))))
    has_special_symbol = any(re.fullmatch(r"<\S+>", symbol) for symbol in symbols)
    return is_dense or has_special_symbol or len(rows) >= 2 * _CONCLUSIVE_LINE_COUNT


def _detect_json_lines(line: str) -> str | None:
    try:
        entry = json.loads(line) if line.startswith("{") else None
    except (ValueError, RecursionError):
        return None
    if not entry:
        return None
    if entry.keys() & {"recording_id", "supervisions", "tracks", "hyps"}:
        return "lhotse"
    return "nemo" if entry.keys() & {*TEXT_COLUMNS, "audio_filepath"} else None


def _detect_nist_format(lines: Sequence[str]) -> str | None:
    for text_format, pattern in _TIMED_LINES.items():
        matches = [match for line in lines if (match := pattern.fullmatch(line))]
        recordings = {match[1] for match in matches}
        # Whole seconds could be spoken digits, but a Kaldi table repeats no id.
        repeats_ids = len(recordings) < len(matches) and all(
            _UNAMBIGUOUS_ID.search(name) and not name.isdigit() for name in recordings
        )
        if (
            _is_common(len(matches), lines)
            and (repeats_ids or any("." in match[3] for match in matches))
            and not any(re.fullmatch(r"\d*\.\d+", name) for name in recordings)
            and (len(lines) > 2 or all(len(match[2]) == 1 for match in matches))
        ):
            return text_format
    matches = [match for line in lines if (match := TRN_LINE.fullmatch(line))]
    keys, texts = [match[2] for match in matches], [match[1] for match in matches]
    is_trn = _is_common(len(matches), lines) and _are_ids(keys, [*texts, "."])
    return "trn" if is_trn else None


def _split_rows(lines: Sequence[str], delimiter: str) -> list[list[str]] | None:
    """Returns the lines' cells if nearly all have one number of them, above 1."""
    quoting: Literal[0, 3] = csv.QUOTE_NONE if delimiter in "\t|" else csv.QUOTE_MINIMAL
    try:
        rows = list(csv.reader(lines, delimiter=delimiter, quoting=quoting))
    except csv.Error:
        return None
    full_rows = [row for row in rows if len(row) == len(rows[0])]
    is_table = (
        len(rows[0]) > 1 and len(full_rows) > 1 and _is_common(len(full_rows), rows)
    )
    return full_rows if is_table else None


def _has_text_column(lines: Sequence[str], suffix: str) -> bool:
    delimiter, names = split_header(lines[0])
    if not set(names).intersection(TEXT_COLUMNS):
        return False
    if suffix in (".csv", ".tsv"):
        return True
    if len(COLUMN_NAMES.intersection(names)) > 1 and delimiter != "\t":
        return f"{delimiter} " not in lines[0] or bool(_split_rows(lines, delimiter))
    rows = _split_rows(lines, delimiter)
    # In prose, a space follows a comma, and words between tabs hold no space.
    return (
        rows is not None
        and all(re.fullmatch(r"[\w.-]*", name) for name in names)
        and f"{delimiter} " not in lines[0]
        and (
            len(COLUMN_NAMES.intersection(names)) > 1
            or any(" " in cell.strip() for row in rows for cell in row)
        )
    )


def _is_table(lines: Sequence[str], suffix: str) -> bool:
    """Returns whether the lines are delimited fields, other than ``id<TAB>text``."""
    if suffix == ".csv" and any(re.search('[,;|\t]|^"', line) for line in lines):
        return True
    # A header may follow some title lines.
    for index, line in enumerate(lines[:5]):
        delimiter, names = split_header(line)
        is_header = len(COLUMN_NAMES.intersection(names)) > 1
        if (
            is_header
            and f"{delimiter} " not in line
            and _split_rows(lines[index:], delimiter)
        ):
            return True
    for delimiter in "\t,;|":
        rows = _split_rows(lines, delimiter)
        if rows is None:
            continue
        columns = list(zip(*rows[1:], strict=True))
        has_phrases = any(" " in cell.strip() for row in rows for cell in row)
        key_columns = [
            index
            for index, column in enumerate(columns)
            if all(
                re.fullmatch(_NUMBER, cell) or is_utterance_id(cell) for cell in column
            )
        ]
        if delimiter == "\t":
            is_kaldi = key_columns == [0] and len(columns) == 2
            if has_phrases and not is_kaldi and (key_columns or suffix == ".tsv"):
                return True
        elif key_columns and len(rows) > 2 and f"{delimiter} " not in lines[0]:
            # The digits of 1,000 and 2,500 are not fields.
            return not all(re.search(r"\d,\d{3}\b", line) for line in lines)
    return False


def _detect_space_separated(name: str, lines: Sequence[str]) -> Detection:
    """Detects the formats whose lines are words with spaces between them."""
    rows = [line.split() for line in lines]
    keys, texts = [row[0] for row in rows], [" ".join(row[1:]) for row in rows]
    if _KALDI_TABLE_NAME.fullmatch(name) or _matches_lines(_KALDI_TABLE_LINE, lines):
        return Detection("", _KALDI_TABLE)
    if _LEXICON_NAME.fullmatch(name) or (
        len(lines) > 2
        and _matches_lines(_LEXICON_LINE, lines)
        and not _are_ids(keys, texts)
    ):
        return Detection("", "a pronunciation lexicon")
    if _are_ids(keys, texts):
        return Detection("kaldi")
    if _is_symbol_table(rows):
        return Detection("", "a symbol table or a list of word counts")
    if _are_line_numbers(keys) and any(texts):
        listed = ", ".join(keys[:3])
        return Detection(
            "", f"numbered lines ({listed}, ...; for ids, use `text_format='kaldi'`)"
        )
    return Detection("plain")


def detect_format(
    path: Path, sample: Sequence[str], default_format: str = "plain"
) -> Detection:
    """Detects the format of a file.

    Args:
        path: The file, for its name and its siblings.
        sample: Its first non-blank lines, up to :data:`SAMPLE_LINE_COUNT`.
        default_format: ``"plain"`` for sentences, or ``"kaldi"`` where the caller
            expects ``id value`` lines, so that these need no evidence.
    """
    name = _get_file_name(path)
    suffix = Path(name).suffix
    if sample and (text_format := _detect_json_lines(sample[0].strip())):
        return Detection(text_format)
    if ".jsonl" in Path(name).suffixes:
        return Detection("lhotse")
    if suffix in (".trn", ".stm", ".ctm"):
        return Detection(suffix[1:])
    if is_in_kaldi_directory(path):
        return Detection("kaldi")
    sample = [_shorten_line(line) for line in sample]
    lines = [
        " ".join(line.split()) for line in sample if line.strip()[:2] not in ("", ";;")
    ]
    if not lines:
        return Detection(default_format)
    joined = "\n".join(line.strip() for line in sample)
    for description, pattern in _SIGNATURES.items():
        if re.search(pattern, joined, re.MULTILINE):
            return Detection("", description)
    if suffix in _SUFFIXES:
        return Detection("", _SUFFIXES[suffix])
    if _has_text_column(sample, suffix):
        return Detection("csv")
    if text_format := _detect_nist_format(lines):
        return Detection(text_format)
    if default_format == "kaldi" and suffix not in (".csv", ".tsv"):
        return Detection("kaldi")
    if _is_table(sample, suffix):
        return Detection(
            "", "a CSV or TSV table whose first line names no 'text' column"
        )
    if default_format == "kaldi":
        return Detection("kaldi")
    return _detect_space_separated(name, lines)
