"""Model directories: one JSON file and memory-mappable arrays, with no pickles."""

import json
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError, create_file_error
from lwrnnlm_plugin.core.files import PathLike, atomic_path
from lwrnnlm_plugin.core.memory import release_pages
from lwrnnlm_plugin.core.outputs import (
    check_model_directory,
    check_standalone_file,
    is_stream,
)
from lwrnnlm_plugin.core.ownership import MODEL_INDEX, compute_index_checksum

FORMAT = 1
_CHUNK_ITEMS = 1 << 20


@dataclass
class Record:
    """The serialized form of one object.

    Attributes:
        kind: What the object is, such as ``"ngram"``.
        settings: JSON-serializable values.
        arrays: Saved as ``NAME.npy``. They load read-only and memory-mapped.
        files: Saved under their own names.
        parts: Nested objects, each in a subdirectory.
    """

    kind: str
    settings: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    parts: dict[str, "Record"] = field(default_factory=dict)


def _iterate_chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yields an array in chunks, so that a spilled one is never fully resident."""
    flat = np.ascontiguousarray(array).reshape(-1)
    for start in range(0, len(flat), _CHUNK_ITEMS):
        yield flat[start : start + _CHUNK_ITEMS]
        release_pages(flat)


def _compute_checksum(data: np.ndarray | bytes) -> int:
    if isinstance(data, bytes):
        return zlib.crc32(data)
    checksum = zlib.crc32(f"{data.dtype.str}{data.shape}".encode())
    for chunk in _iterate_chunks(data):
        checksum = zlib.crc32(chunk.data, checksum)
    return checksum


def _save_array(file: Path, array: np.ndarray) -> None:
    with open(file, "wb") as stream:

        def write(data: bytes) -> None:
            stream.write(data)
            release_pages(array)

        # With a real file object, np.save can miss a full disk.
        np.save(SimpleNamespace(write=write), array, allow_pickle=False)


def _write_tree(directory: Path, record: Record) -> dict[str, Any]:
    directory.mkdir()
    for name, array in record.arrays.items():
        _save_array(directory / f"{name}.npy", array)
    for name, data in record.files.items():
        (directory / name).write_bytes(data)
    return {
        "kind": record.kind,
        "settings": record.settings,
        "arrays": {
            name: _compute_checksum(array) for name, array in record.arrays.items()
        },
        "files": {name: _compute_checksum(data) for name, data in record.files.items()},
        "parts": {
            name: _write_tree(directory / name, part)
            for name, part in record.parts.items()
        },
    }


def is_arpa_name(path: PathLike) -> bool:
    """Returns whether an output path names an ARPA file, not a model directory."""
    name = Path(path).name.lower()
    suffixes = ".arpa", ".lm", ".txt", ".gz", ".xz", ".bz2", ".zst"
    return name.endswith(suffixes) or is_stream(path)


def check_writable(path: PathLike, is_directory: bool = True) -> None:
    """Refuses an output path before the work starts.

    Args:
        path: The output path.
        is_directory: Whether the output is a model directory, and not a file.
    """
    target = Path(path)
    if not is_directory:
        check_standalone_file(path)
        if is_stream(path):
            return
    elif target.is_dir():
        check_model_directory(path)
    elif target.exists():
        raise create_file_error(path, None, "this is a file. Give a directory name.")
    ancestor = next(parent for parent in target.resolve().parents if parent.exists())
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise create_file_error(
            path, None, f"cannot write in {ancestor}. Give another output path."
        )


def write_record_files(directory: Path, record: Record) -> None:
    """Creates ``directory``, and writes a record's files and its index there."""
    index = {"format": FORMAT, **_write_tree(directory, record)}
    index["checksum"] = compute_index_checksum(index)
    (directory / MODEL_INDEX).write_text(json.dumps(index, indent=1) + "\n")


def write_record(path: PathLike, record: Record) -> None:
    """Writes a record as a directory, atomically."""
    with atomic_path(path) as temporary:
        check_writable(path)
        write_record_files(temporary, record)


def _read_tree(directory: Path, entry: dict[str, Any]) -> Record:
    def read_file(name: str, checksum: int, is_array: bool) -> Any:
        file = directory / name
        try:
            data = np.asarray(np.load(file, "r")) if is_array else file.read_bytes()
        except MemoryError:
            raise
        except Exception:
            # NumPy's header parser raises many exception types.
            raise _create_corruption_error(file, "is missing or truncated") from None
        if _compute_checksum(data) != checksum:
            raise _create_corruption_error(file, "has been altered or truncated")
        return data

    arrays, files, parts = (entry[key].items() for key in ("arrays", "files", "parts"))
    return Record(
        entry["kind"],
        entry["settings"],
        {name: read_file(f"{name}.npy", crc32, True) for name, crc32 in arrays},
        {name: read_file(name, crc32, False) for name, crc32 in files},
        {name: _read_tree(directory / name, part) for name, part in parts},
    )


def _create_corruption_error(file: Path, cause: str) -> LwrnnlmError:
    return create_file_error(
        file, None, f"this file {cause}. Copy or train the model again."
    )


def read_record(path: PathLike) -> Record:
    """Reads a directory from :func:`write_record`, checking each file's CRC-32."""
    file = Path(path) / MODEL_INDEX
    if not file.is_file():
        raise create_file_error(
            path,
            None,
            f"{MODEL_INDEX} is missing. Give a model directory or an ARPA file.",
        )
    try:
        index = json.loads(file.read_bytes())
        if index["format"] != FORMAT:
            raise create_file_error(
                file,
                None,
                f"the model has format {index['format']}, and this version reads "
                f"format {FORMAT}. Upgrade lwrnnlm_plugin.",
            )
        # Removing the checksum is the way to edit a setting on purpose.
        if index.pop("checksum", None) not in (None, compute_index_checksum(index)):
            raise ValueError
        return _read_tree(Path(path), index)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise _create_corruption_error(file, "has been altered or truncated") from None
