"""The hidden file that lists, with checksums, what this package wrote in a directory.

A manifest holds relative names, so it stays valid when its directory is copied or
moved. It is JSON Lines, so a cache of many files can append to it in constant time.
"""

import json
import os
import stat
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from lwrnnlm_plugin.core.locking import RESERVED_PREFIX, locked

MANIFEST_NAME = f"{RESERVED_PREFIX}outputs"
# The JSON key of each field of Entry.
_STORED_KEYS = ("name", "size", "crc32", "mtime_ns", "is_member")
_BLOCK_BYTES = 1 << 20
# From this size on, an unchanged size and mtime replace the checksum comparison.
_LARGE_FILE_BYTES = 1 << 26
# From this size on, entries of new files are appended and the rest is not parsed.
_LARGE_MANIFEST_BYTES = 1 << 12


class Entry(NamedTuple):
    """One version of a file that this package wrote.

    Attributes:
        name: The path relative to the manifest's directory.
        size: In bytes.
        crc32: Of the content, or of a symbolic link's target path.
        mtime_ns: The modification time of a large file, and otherwise 0.
        is_member: Whether it belongs to a directory that was written as one output.
    """

    name: str
    size: int
    crc32: int
    mtime_ns: int = 0
    is_member: bool = False


def compute_crc32(file: Path) -> int:
    """Returns the CRC-32 of a regular file, or of a symbolic link's target path."""
    if file.is_symlink():
        return zlib.crc32(b"\0" + os.fsencode(os.readlink(file)))
    checksum = 0
    with open(file, "rb") as stream:
        while block := stream.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum


def create_entry(file: Path, name: str, is_member: bool = False) -> Entry:
    """Returns the entry for the current content of ``file``, under ``name``."""
    status = file.lstat()
    mtime_ns = status.st_mtime_ns if status.st_size >= _LARGE_FILE_BYTES else 0
    return Entry(name, status.st_size, compute_crc32(file), mtime_ns, is_member)


def matches_entry(file: Path, entry: Entry) -> bool:
    """Tells whether ``file`` exists and has the content that ``entry`` describes."""
    try:
        status = file.lstat()
        if status.st_size != entry.size or not (file.is_symlink() or file.is_file()):
            return False
        if entry.mtime_ns and entry.mtime_ns == status.st_mtime_ns:
            return True
        return compute_crc32(file) == entry.crc32
    except OSError:
        return False


def _get_user_manifest(directory: Path) -> Path:
    return directory / f"{MANIFEST_NAME}-{os.getuid()}"


def _get_writable_manifest(directory: Path) -> Path:
    """In a sticky directory such as /tmp, no user can replace another's manifest."""
    is_sticky = directory.stat().st_mode & stat.S_ISVTX
    return _get_user_manifest(directory) if is_sticky else directory / MANIFEST_NAME


def _parse_manifest(file: Path) -> Iterator[Entry]:
    try:
        lines = file.read_bytes().splitlines()
    except OSError:
        return
    for line in lines:
        # An interrupted append leaves a truncated line.
        with suppress(ValueError, TypeError, KeyError):
            entry = Entry(*itemgetter(*_STORED_KEYS)(json.loads(line)))
            if list(map(type, entry)) == [str, int, int, int, bool]:
                yield entry


def read_entries(directory: Path) -> list[Entry]:
    """Returns the entries of a directory. After an interrupt, a name may repeat."""
    files = directory / MANIFEST_NAME, _get_user_manifest(directory)
    return [entry for file in files for entry in _parse_manifest(file)]


def _format_entries(entries: Iterable[Entry]) -> bytes:
    rows = (zip(_STORED_KEYS, entry, strict=True) for entry in sorted(set(entries)))
    return "".join(json.dumps(dict(row)) + "\n" for row in rows).encode()


@contextmanager
def lock_manifest(directory: Path) -> Iterator[None]:
    """Serializes changes to a directory's manifest and to the files that it lists."""
    manifest = _get_writable_manifest(directory)
    with locked(manifest.with_name(f"{manifest.name}.lock")):
        yield


def write_entries(directory: Path, entries: Iterable[Entry]) -> None:
    """Replaces the manifest atomically, or deletes it if there are no ``entries``."""
    manifest = _get_writable_manifest(directory)
    temporary = manifest.with_name(f"{manifest.name}.tmp")
    try:
        if content := _format_entries(entries):
            temporary.unlink(missing_ok=True)
            temporary.write_bytes(content)
            temporary.replace(manifest)
        else:
            manifest.unlink(missing_ok=True)
    finally:
        temporary.unlink(missing_ok=True)


def update_entries(directory: Path, name: str = "", entry: Entry | None = None) -> None:
    """Sets the entry of ``name``, and drops the entries of deleted files."""
    with lock_manifest(directory):
        entries = [
            old_entry
            for old_entry in read_entries(directory)
            if old_entry.name != name and os.path.lexists(directory / old_entry.name)
        ]
        write_entries(directory, filter(None, [*entries, entry]))


def move_and_register(source: Path, target: Path, entry: Entry) -> None:
    """Renames ``source`` to ``target``, which ``entry`` then describes.

    The manifest lists both versions during the rename, so that the file is recognized
    whenever the process is killed.
    """
    directory = target.parent
    with lock_manifest(directory):
        manifest = _get_writable_manifest(directory)
        if (
            not target.exists()
            and os.access(manifest, os.W_OK)
            and manifest.stat().st_size >= _LARGE_MANIFEST_BYTES
        ):
            with open(manifest, "ab") as stream:
                stream.write(b"\n" + _format_entries([entry]))
            source.replace(target)
            return
        entries = [
            old_entry
            for old_entry in read_entries(directory)
            if os.path.lexists(directory / old_entry.name)
        ]
        write_entries(directory, [*entries, entry])
        source.replace(target)
        others = [old_entry for old_entry in entries if old_entry.name != entry.name]
        if len(others) < len(entries):
            write_entries(directory, [*others, entry])
