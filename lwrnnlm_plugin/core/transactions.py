"""Result directories whose files change as one transaction."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from lwrnnlm_plugin.core.inputs import PathLike
from lwrnnlm_plugin.core.locking import (
    RESERVED_PREFIX,
    locked,
    remove_reserved_path,
)
from lwrnnlm_plugin.core.manifest import (
    Entry,
    create_entry,
    lock_manifest,
    update_entries,
)
from lwrnnlm_plugin.core.ownership import find_matching_entry, find_summarized_files


def remove_empty_parents(file: Path, root: Path) -> None:
    """Deletes the empty directories between ``file`` and ``root``."""
    with suppress(OSError):
        for parent in file.relative_to(root).parents[:-1]:
            (root / parent).rmdir()


@dataclass
class _Transaction:
    """The changes to a result directory, and what is needed to roll them back."""

    directory: Path
    # For each changed file: its backup and entry, or None if it did not exist.
    originals: dict[Path, tuple[Path, Entry | None] | None] = field(
        default_factory=dict
    )

    @property
    def backup_directory(self) -> Path:
        return self.directory / f"{RESERVED_PREFIX}backup"

    def back_up_file(self, file: Path) -> None:
        if file in self.originals or not file.is_relative_to(self.directory):
            return
        *parent_names, _ = file.relative_to(self.directory).parts
        # Caches are hidden directories, and stay useful after a failure.
        if any(name.startswith(".") for name in parent_names):
            return
        if not file.exists():
            self.originals[file] = None
            return
        entry = find_matching_entry(file)
        self.backup_directory.mkdir(exist_ok=True)
        backup = self.backup_directory / str(len(self.originals))
        try:
            os.link(file, backup)
        except OSError:
            shutil.copy2(file, backup)
        self.originals[file] = backup, entry

    def roll_back(self) -> None:
        for file, original in reversed(self.originals.items()):
            with suppress(OSError):
                backup, entry = original or (None, None)
                # The transaction or its rollback may have deleted the directory.
                file.parent.mkdir(parents=True, exist_ok=True)
                with lock_manifest(file.parent):
                    if backup:
                        shutil.move(backup, file)
                    else:
                        file.unlink(missing_ok=True)
                    update_entries(file.parent, file.name, entry)
                remove_empty_parents(file, self.directory)


_transaction: ContextVar[_Transaction | None] = ContextVar("transaction", default=None)


def back_up_file(file: Path) -> None:
    """Lets the current transaction, if there is one, restore a resolved path."""
    if transaction := _transaction.get():
        transaction.back_up_file(file)


@contextmanager
def start_transaction(path: PathLike) -> Iterator[None]:
    """Locks a result directory, and restores its files if the block fails."""
    directory = Path(path).resolve()
    directory.mkdir(parents=True, exist_ok=True)
    with locked(directory / f"{RESERVED_PREFIX}lock"):
        # The summary is these files' only evidence, and the block may replace it.
        for file in find_summarized_files(directory):
            update_entries(file.parent, file.name, create_entry(file, file.name))
        outer = _transaction.get()
        if outer and directory.is_relative_to(outer.directory):
            yield
            return
        transaction = _Transaction(directory)
        remove_reserved_path(transaction.backup_directory)
        token = _transaction.set(transaction)
        try:
            yield
        except BaseException:
            transaction.roll_back()
            raise
        finally:
            _transaction.reset(token)
            remove_reserved_path(transaction.backup_directory)
