"""Transcripts in records with named fields: JSON Lines manifests, and table rows."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import PurePosixPath
from typing import Any

from lwrnnlm_plugin.core.errors import create_file_error, import_optional
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.text.delimited import AUDIO_COLUMNS, ID_COLUMNS


def parse_json_lines(
    path: PathLike, lines: Iterable[tuple[int, str]]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each line's number and its JSON object."""
    for line_number, line in lines:
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError):
            entry = None
        if not isinstance(entry, dict):
            raise create_file_error(
                path,
                line_number,
                f"expected a JSON object, but found {line[:60]!r}. Give a JSON Lines "
                "manifest, or pass `text_format='plain'`.",
            )
        yield line_number, entry


def _get_lhotse_text(entry: dict[str, Any]) -> str | None:
    if "hyps" in entry:
        return entry.get("ref")
    lhotse = import_optional("lhotse", "Reading a manifest")
    item = lhotse.serialization.deserialize_item(entry)
    segments = sorted(getattr(item, "supervisions", [item]), key=attrgetter("start"))
    texts = [segment.text for segment in segments]
    return None if None in texts else " ".join(texts)


def parse_lhotse_entry(
    path: PathLike, line_number: int, entry: dict[str, Any]
) -> tuple[str, str]:
    """Returns the id and text of a supervision or cut, or an N-best list's ``ref``."""
    try:
        key, text = str(entry["id"]), _get_lhotse_text(entry)
    except (ValueError, TypeError, KeyError, AttributeError, AssertionError):
        raise create_file_error(
            path,
            line_number,
            "this JSON object has no 'text' key, and is not a lhotse supervision, cut "
            "or N-best list. Give a manifest with transcripts.",
        ) from None
    if not isinstance(text, str):
        raise create_file_error(
            path, line_number, f"{key} has no text. Give a transcribed manifest."
        )
    return key, text


def _get_first(record: Mapping[str, Any], names: Sequence[str]) -> Any:
    return next((record[name] for name in names if name in record), None)


def parse_record(
    path: PathLike,
    line_number: int,
    record: Mapping[str, Any],
    text_keys: Sequence[str],
) -> tuple[str, str]:
    """Returns the id and text of a NeMo entry or a table's row.

    The id is the record's own, else its audio path without the suffix, followed by a
    nonzero ``offset``. With neither it is empty.

    Args:
        path: The file, for error messages.
        line_number: The record's line, for error messages.
        record: The fields.
        text_keys: The names that the text may have, in order of preference.
    """
    text = _get_first(record, text_keys)
    if not isinstance(text, str):
        raise create_file_error(
            path,
            line_number,
            f"this record has no string named 'text' (its fields are "
            f"{', '.join(list(record)[:8])}). Give a file with transcripts.",
        )
    if (key := _get_first(record, ID_COLUMNS)) is not None:
        return str(key), text
    audio = _get_first(record, AUDIO_COLUMNS)
    key = (
        audio.removesuffix(PurePosixPath(audio).suffix)
        if isinstance(audio, str)
        else ""
    )
    return (f"{key}-{record['offset']}" if key and record.get("offset") else key), text
