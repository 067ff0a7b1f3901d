"""Checkpoints, from which interrupted training resumes, and their cache keys."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError, create_file_error
from lwrnnlm_plugin.core.files import PathLike, atomic_path
from lwrnnlm_plugin.core.locking import (
    RESERVED_PREFIX,
    get_reserved_path,
    locked,
    remove_reserved_path,
)
from lwrnnlm_plugin.core.ownership import MODEL_INDEX, find_model_files, list_files
from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.core.storage import (
    Record,
    check_writable,
    read_record,
    write_record_files,
)

# What compute_cache_key returns, and so the name of every checkpoint directory.
_CHECKPOINT_NAME = re.compile("[0-9a-f]{16}")


def compute_cache_key(*inputs: object) -> str:
    """Hashes arrays by their content and everything else by its ``repr``."""
    digest = hashlib.sha256()
    for item in inputs:
        if isinstance(item, np.ndarray):
            digest.update(np.ascontiguousarray(item).data)
        else:
            digest.update(repr(item).encode())
    return digest.hexdigest()[:16]


def _remove_checkpoint(directory: Path) -> None:
    """Deletes a checkpoint, even a corrupted one, and keeps any other file in it."""
    names = set(find_model_files(directory))
    names.update(name for name in list_files(directory) if name.endswith(".npy"))
    for name in [*sorted(names - {MODEL_INDEX}), MODEL_INDEX]:
        (directory / name).unlink(missing_ok=True)
    for parent, _, _ in os.walk(directory, topdown=False):
        with suppress(OSError):
            os.rmdir(parent)


def _remove_checkpoints(parent: Path) -> None:
    for child in list(parent.iterdir()):
        is_checkpoint = _CHECKPOINT_NAME.fullmatch(child.name) and child.is_dir()
        if child.name.startswith(RESERVED_PREFIX) and _CHECKPOINT_NAME.fullmatch(
            child.name.rpartition("-")[2]
        ):
            remove_reserved_path(child)
        elif is_checkpoint and not child.is_symlink():
            _remove_checkpoint(child)


@dataclass(frozen=True)
class Checkpoint:
    """The latest saved state of one job. With no directory, it stores nothing."""

    directory: Path | None = None

    @classmethod
    def of(cls, parent: PathLike | None, *inputs: object) -> "Checkpoint":
        """Returns the checkpoint in ``parent`` whose cache key is ``inputs``."""
        return cls(
            None if parent is None else Path(parent) / compute_cache_key(*inputs)
        )

    def load(self) -> Record | None:
        """Returns the last saved state, or None if it is missing or corrupted."""
        if self.directory is None or not self.directory.exists():
            return None
        try:
            return read_record(self.directory)
        except LwrnnlmError:
            log.warning("The checkpoint %s is corrupted; restarting.", self.directory)
            with suppress(OSError):
                _remove_checkpoint(self.directory)
            return None

    def save(self, record: Record) -> None:
        """Replaces the saved state."""
        if self.directory is not None:
            with atomic_path(self.directory) as temporary:
                write_record_files(temporary, record)


@contextmanager
def lock_checkpoint_directory(out: PathLike) -> Iterator[Path]:
    """Yields ``OUT.partial``, locked against a second run.

    On success its checkpoints are deleted, and so is the directory if it is then empty.
    """
    check_writable(out)
    directory = Path(f"{Path(out).resolve()}.partial")
    if os.path.lexists(directory) and not directory.is_dir():
        raise create_file_error(
            directory,
            None,
            "this is a file, and training needs the path for its checkpoint directory. "
            "Move the file, or give another `out`.",
        )
    directory.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(get_reserved_path(directory, "run"), False))
        except TimeoutError:
            raise create_file_error(
                out, None, "another run is training this model. Wait, or change `out`."
            ) from None
        directory.mkdir(exist_ok=True)
        try:
            yield directory
            _remove_checkpoints(directory)
        finally:
            with suppress(OSError):
                directory.rmdir()
