"""File locks, and the reserved names of lock files and temporary files."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Only this package creates names with this prefix, so it may delete them unchecked.
RESERVED_PREFIX = ".lwrnnlm-"


def get_reserved_path(target: Path, role: str) -> Path:
    """Returns a hidden sibling of ``target``, such as its ``"lock"`` file.

    The name keeps the target's suffix, which selects the compression format.
    """
    return target.with_name(f"{RESERVED_PREFIX}{role}-{target.name}")


def remove_reserved_path(path: Path) -> None:
    """Deletes a file or directory with a reserved name, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def locked(file: Path, wait: bool = True) -> Iterator[None]:
    """Holds a lock that is released if the process exits, and deletes its file.

    With ``wait``, the lock is reentrant.

    Raises:
        TimeoutError: If another process holds it, and ``wait`` is false.
    """
    from filelock import FileLock

    # All users of a shared directory must be able to open the empty lock file.
    lock = FileLock(file.resolve(), mode=0o666, is_singleton=wait)
    with lock.acquire(timeout=-1 if wait else 0, poll_interval=0.01):
        try:
            yield
        finally:
            if lock.lock_counter == 1:
                file.unlink(missing_ok=True)
