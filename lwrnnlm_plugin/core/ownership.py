"""Recognizing the files that this package wrote and that nobody has edited since.

The evidence is a directory's manifest, a model's index, or the summary file of a
result directory that has no manifest.
"""

import json
import os
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from lwrnnlm_plugin.core.locking import RESERVED_PREFIX
from lwrnnlm_plugin.core.manifest import (
    Entry,
    compute_crc32,
    matches_entry,
    read_entries,
)

MODEL_INDEX = "model.json"
_SUMMARY_NAMES = ("results.json", "first-pass.json")
_MALFORMED = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


def list_files(directory: Path) -> list[str]:
    """Returns the sorted relative paths of all files and symbolic links in a tree.

    It follows no symbolic link, and omits reserved names.
    """
    names: list[str] = []
    with os.scandir(directory) as items:
        for item in items:
            if item.name.startswith(RESERVED_PREFIX):
                continue
            if item.is_dir(follow_symlinks=False):
                names += (f"{item.name}/{name}" for name in list_files(Path(item.path)))
            else:
                names.append(item.name)
    return sorted(names)


def is_contained(directory: Path, name: str) -> bool:
    """Tells whether the relative path ``name`` has no ``..`` and no linked parent."""
    path = Path(name)
    if path.is_absolute() or ".." in path.parts:
        return False
    return not any((directory / parent).is_symlink() for parent in path.parents[:-1])


def compute_index_checksum(index: dict[str, Any]) -> int:
    """Returns the CRC-32 of a model's index, independent of its JSON formatting."""
    return zlib.crc32(
        json.dumps(json.loads(json.dumps(index)), sort_keys=True).encode()
    )


def _walk_index(index: dict[str, Any]) -> Iterator[tuple[str, int | None]]:
    yield from ((f"{name}.npy", None) for name in index["arrays"])
    yield from index["files"].items()
    for part, part_index in index["parts"].items():
        yield from ((f"{part}/{name}", crc) for name, crc in _walk_index(part_index))


def find_model_files(directory: Path) -> dict[str, bool]:
    """Returns, for each existing file of a model directory, whether it is unedited.

    The result is empty if there is no model. Arrays are not read: they can be large,
    and one that differs from the index is corrupted, not edited.
    """
    try:
        index = json.loads((directory / MODEL_INDEX).read_bytes())
        checksums = dict(_walk_index(index))
        is_intact = index.pop("checksum", None) == compute_index_checksum(index)
        files = {MODEL_INDEX: is_intact and not (directory / MODEL_INDEX).is_symlink()}
        for name, checksum in checksums.items():
            if (file := directory / name).is_file() and is_contained(directory, name):
                files[name] = not file.is_symlink() and (
                    checksum is None or checksum == compute_crc32(file)
                )
    except _MALFORMED:
        return {}
    return files


def find_unedited_model_files(directory: Path) -> set[str]:
    """Returns the names of the model's files that may be replaced or deleted."""
    files = find_model_files(directory)
    return {name for name, is_unedited in files.items() if is_unedited}


def find_members(directory: Path) -> set[str]:
    """Returns the unedited files of a directory that was written as one output."""
    return {
        entry.name
        for entry in read_entries(directory)
        if entry.is_member
        and is_contained(directory, entry.name)
        and matches_entry(directory / entry.name, entry)
    }


def _list_summarized_names(summary_name: str, summary: Any) -> Iterator[str]:
    """Yields the names of the files that a command wrote before this summary."""

    def list_set_files(prefix: str, has_references: bool, *names: str) -> Iterator[str]:
        yield from (f"{prefix}/{name}" for name in ("hyp.txt", *names))
        if has_references:
            yield f"{prefix}/ref.txt"

    if summary_name == "first-pass.json":
        if {"weights", "tuned_on", "sets"} <= summary.keys():
            for name, metrics in summary["sets"].items():
                yield from list_set_files(
                    name, metrics["wer"] is not None, "lattices.npz"
                )
    elif {"title", "baseline", "notes", "sets", "systems"} <= summary.keys():
        yield from ("table.md", "changes.md", "report.html")
    elif {"sets", "weights", "lm_weights", "tuning"} <= summary.keys():
        yield "weights.json"
        for name, metrics in summary["sets"].items():
            extra = ["hyp.ctm"] if "pruned" in metrics else []
            if has_references := metrics["wer"] is not None:
                extra += [f"wer-summary-{name}.txt"] + [
                    f"{kind}-{name}-{system}.txt"
                    for kind in ("recogs", "errs")
                    for system in ("first-pass", "rescored")
                ]
            yield from list_set_files(name, has_references, *extra)
    elif all(
        {"subtract_scale", "length_bonus"} <= row.keys() for row in summary.values()
    ):
        for system, metrics in summary.items():
            for name in metrics["sets"]:
                yield from list_set_files(f"{system}/{name}", True)


def find_summarized_files(directory: Path) -> list[Path]:
    """Returns the files of a result directory that has no manifest, as in 0.2.0.

    Each command writes its summary last. So a file counts if the summary implies it,
    and neither its content nor its inode has changed later than the summary's.
    """
    files: list[Path] = []
    registered = {entry.name for entry in read_entries(directory)}
    for summary in (directory / name for name in _SUMMARY_NAMES):
        if summary.name in registered or summary.is_symlink() or not summary.is_file():
            continue
        try:
            content = json.loads(summary.read_bytes())
            names = list(_list_summarized_names(summary.name, content))
        except _MALFORMED:
            continue
        summary_status = summary.stat()
        for name in [*names, summary.name] if names else ():
            file = directory / name
            if is_contained(directory, name) and file.is_file():
                status = file.lstat()
                if (
                    not file.is_symlink()
                    and status.st_mtime_ns <= summary_status.st_mtime_ns
                    and status.st_ctime_ns <= summary_status.st_ctime_ns
                    and not find_entries(file)
                ):
                    files.append(file)
    return files


def find_entries(file: Path) -> list[Entry]:
    """Returns what the manifest beside ``file`` lists under its name."""
    return [entry for entry in read_entries(file.parent) if entry.name == file.name]


def find_matching_entry(file: Path) -> Entry | None:
    """Returns the entry that describes the current content of ``file``, if any."""
    return next(filter(partial(matches_entry, file), find_entries(file)), None)
