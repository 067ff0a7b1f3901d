"""Reading plain or compressed text files, and writing outputs atomically."""

import codecs
import json
import lzma
import os
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from xopen import xopen

from lwrnnlm_plugin.core import inputs, outputs, transactions
from lwrnnlm_plugin.core.errors import LwrnnlmError, create_file_error
from lwrnnlm_plugin.core.locking import get_reserved_path, locked, remove_reserved_path
from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.core.symbols import MAX_LINE_CHARACTERS

PathLike = inputs.PathLike

_BLOCK_CHARACTERS = 1 << 21
# What str.split() separates on beyond ASCII white space, and the byte order mark.
_UNICODE_SPACES = "\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)
# Tables may list both forms as different words, so merging them is not safe.
_NFC_WARNING = (
    "%s is not in Unicode's composed form (NFC). Words match only as they are written, "
    "so keep all your files in one form."
)


def normalize_spaces(text: str) -> str:
    """Replaces Unicode spaces by ASCII spaces, and removes byte order marks."""
    if text.isascii():
        return text
    for space in _UNICODE_SPACES:
        text = text.replace(space, " ")
    return text.replace("\ufeff", "")


def _create_encoding_error(path: PathLike, line: int, encoding: str) -> LwrnnlmError:
    return create_file_error(
        path,
        line,
        f"this is not {encoding} text. Give a text file, not a binary one, or set "
        "`encoding` to the file's encoding (such as utf-16, cp932 or latin-1).",
    )


def count_lines(block: bytes | memoryview) -> int:
    """Counts line feeds, many times faster than ``bytes.count``."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))


def _read_chunks(path: PathLike, encoding: str) -> Iterator[bytes]:
    """Yields a file's content as unvalidated UTF-8, with LF line endings."""
    with xopen(path, "rb", threads=0) as stream:
        chunks: Iterator[bytes] = iter(partial(stream.read, _BLOCK_CHARACTERS), b"")
        if codecs.lookup(encoding).name != "utf-8":
            chunks = map(str.encode, codecs.iterdecode(chunks, encoding))
        follows_cr = False
        for chunk in chunks:
            chunk = chunk.removeprefix(b"\n") if follows_cr else chunk
            follows_cr = chunk.endswith(b"\r")
            if b"\r" in chunk:
                chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            yield chunk


def _count_characters(data: bytes) -> int:
    """Counts the bytes that start a UTF-8 character."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) >> 6 != 0b10))


def read_raw_blocks(
    path: PathLike, encoding: str = "utf-8"
) -> Iterator[tuple[int, bytes]]:
    """Reads a plain or compressed text file, in blocks of whole lines.

    Yields:
        The number of the block's first line, and the block. Every line ends with LF.
        The block is UTF-8, which :class:`BlockValidator` validates and decodes.
    """
    try:
        # Unlike codecs.lookup, this also rejects codecs that are not for text.
        "\n".encode(encoding)
    except (LookupError, ValueError):
        raise LwrnnlmError(
            f"`encoding` is {encoding!r}, which is not a known text encoding. Use one "
            "such as utf-8, utf-16, cp932 or latin-1."
        ) from None
    line, length, partial_line = 1, 0, [b""]
    try:
        for chunk in _read_chunks(path, encoding):
            if end := chunk.rfind(b"\n") + 1:
                block = b"".join([*partial_line, memoryview(chunk)[:end]])
                yield line, block
                line, length, partial_line = line + count_lines(block), 0, []
            partial_line.append(chunk[end:])
            length += _count_characters(partial_line[-1])
            if length > MAX_LINE_CHARACTERS:
                raise create_file_error(
                    path,
                    line,
                    f"this line has over {MAX_LINE_CHARACTERS:,} characters. Put "
                    "one sentence or entry on each line.",
                )
        if any(partial_line):
            yield line, b"".join([*partial_line, b"\n"])
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object.count(b"\n", 0, error.start)
        raise _create_encoding_error(path, line, encoding) from None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise create_file_error(
            path, None, f"{error.strerror}. Check the path."
        ) from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise create_file_error(
            path, None, f"the file is corrupted or truncated ({error}). Copy it again."
        ) from None


class BlockValidator:
    """Decodes the blocks of one file, validates them, and normalizes their spaces.

    That costs more than all other reading. So readers of large files apply it to a
    block's distinct words, and to the whole block only if those change.
    """

    def __init__(self, path: PathLike, encoding: str = "utf-8") -> None:
        self._path, self._encoding, self._is_composed = path, encoding, True

    def __call__(self, line: int, block: bytes) -> str:
        try:
            text, error_offset = normalize_spaces(block.decode()), block.find(b"\0")
        except UnicodeDecodeError as error:
            error_offset = error.start
        if error_offset >= 0:
            line += block.count(b"\n", 0, error_offset)
            raise _create_encoding_error(self._path, line, self._encoding)
        if self._is_composed and not unicodedata.is_normalized("NFC", text):
            self._is_composed = False
            log.warning(_NFC_WARNING, self._path)
        return text


def read_lines(
    path: PathLike, encoding: str = "utf-8", keep_blank: bool = False
) -> Iterator[tuple[int, str]]:
    """Yields each line's number and its text, stripped of outer white space."""
    decode_block = BlockValidator(path, encoding)
    for first_number, block in read_raw_blocks(path, encoding):
        for number, line in enumerate(
            decode_block(first_number, block).split("\n")[:-1], first_number
        ):
            if (line := line.strip()) or keep_blank:
                yield number, line


@contextmanager
def _translate_write_errors(path: PathLike) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise create_file_error(
            path,
            None,
            f"cannot be written ({error.strerror or error}). Free some space or "
            "give another output path.",
        ) from None


@contextmanager
def lock_output_directory(path: PathLike) -> Iterator[None]:
    """Makes the writes to a result directory one transaction.

    Concurrent runs are serialized, and an exception restores the previous files.
    """
    with _translate_write_errors(path), transactions.start_transaction(path):
        yield


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yields a temporary path that is moved to ``path`` if the block succeeds.

    The block creates a file or a directory there, and :mod:`.outputs` decides what it
    may replace. Writers of one path are serialized, and each deletes the temporary
    files of a killed one.
    """
    target = Path(path).resolve()
    temporary = get_reserved_path(target, "tmp")
    with _translate_write_errors(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        with locked(get_reserved_path(target, "lock")):
            try:
                remove_reserved_path(temporary)
                remove_reserved_path(get_reserved_path(target, "old"))
                yield temporary
                if temporary.is_dir():
                    outputs.install_directory(temporary, path)
                else:
                    outputs.install_file(temporary, path)
            finally:
                remove_reserved_path(temporary)


@contextmanager
def atomic_write(path: PathLike, mode: str = "wt") -> Iterator[IO[Any]]:
    """Opens a file that appears only when complete, compressed according to its suffix.

    A descriptor, device or FIFO is written directly, without compression.
    """
    opener: Any = xopen
    if outputs.is_stream(path):
        inputs.check_not_input(path)
        descriptor = outputs.get_descriptor(path)
        encoding = None if "b" in mode else "utf-8"
        with _translate_write_errors(path):
            # Opening the path again would truncate a file that `>>` appends to.
            file = path if descriptor is None else os.dup(descriptor)
            with open(file, mode, encoding=encoding) as stream:
                yield stream
        return
    with atomic_path(path) as temporary, opener(temporary, mode, threads=0) as stream:
        yield stream


def write_json(path: PathLike, value: object) -> None:
    """Writes indented JSON atomically."""
    with atomic_write(path) as stream:
        stream.write(json.dumps(value, indent=1) + "\n")
