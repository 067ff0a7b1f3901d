"""The guard that every output passes through.

An output never replaces an input, and only files that this package wrote, and that
are unedited, are overwritten or deleted. ``docs/reference/outputs.md`` gives the rules.
"""

import filecmp
import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from lwrnnlm_plugin.core.errors import LwrnnlmError, create_file_error
from lwrnnlm_plugin.core.inputs import PathLike, check_not_input, find_input
from lwrnnlm_plugin.core.locking import (
    RESERVED_PREFIX,
    get_reserved_path,
    locked,
    remove_reserved_path,
)
from lwrnnlm_plugin.core.manifest import (
    MANIFEST_NAME,
    create_entry,
    lock_manifest,
    move_and_register,
    read_entries,
    update_entries,
    write_entries,
)
from lwrnnlm_plugin.core.ownership import (
    MODEL_INDEX,
    find_entries,
    find_matching_entry,
    find_members,
    find_model_files,
    find_summarized_files,
    find_unedited_model_files,
    list_files,
)
from lwrnnlm_plugin.core.transactions import back_up_file, remove_empty_parents

_STANDARD_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}
_DESCRIPTOR_PATH = re.compile(r"/(?:dev|proc/self)/fd/([0-9]+)")
_MAX_REPORTED_FILES = 5


def get_descriptor(path: PathLike) -> int | None:
    """Returns the file descriptor that a path such as ``/dev/stdout`` names."""
    name = os.path.abspath(path)
    match = _DESCRIPTOR_PATH.fullmatch(name)
    return int(match[1]) if match else _STANDARD_STREAMS.get(name)


def is_stream(path: PathLike) -> bool:
    """Tells whether ``path`` is a descriptor, device or FIFO: never to be replaced."""
    target = Path(path)
    return (
        get_descriptor(path) is not None or target.is_char_device() or target.is_fifo()
    )


def _create_foreign_error(paths: list[PathLike]) -> LwrnnlmError:
    message = (
        "lwrnnlm has no record of writing this file, or it has been edited since, so "
        "it is not overwritten. Move or delete it, or give another output path."
    )
    if others := paths[1:]:
        listed = ", ".join(map(str, others[:_MAX_REPORTED_FILES]))
        omitted_count = len(others) - _MAX_REPORTED_FILES
        listed += f" and {omitted_count:,} more" if omitted_count > 0 else ""
        message += f" The same applies to {listed}."
    return create_file_error(paths[0], None, message)


def _is_replaceable(file: Path) -> bool:
    """Tells whether the resolved path is unused, an empty file, or our own file."""
    try:
        status = file.stat()
    except (FileNotFoundError, NotADirectoryError):
        return True
    if not stat.S_ISREG(status.st_mode):
        return False
    if not status.st_size or find_matching_entry(file):
        return True
    if any(file in find_summarized_files(parent) for parent in file.parents[:3]):
        return True
    if not find_entries(file) or not os.access(file.parent, os.W_OK):
        return not file.exists()
    # Another process may have replaced the file while it was being compared.
    with lock_manifest(file.parent):
        return not file.exists() or find_matching_entry(file) is not None


def check_output_files(paths: Iterable[PathLike]) -> None:
    """Refuses files that cannot be written, so that a command fails before its work."""
    foreign = []
    for path in paths:
        check_not_input(path)
        if os.path.isdir(path):
            raise create_file_error(
                path, None, "this is a directory. Give a file name."
            )
        if not is_stream(path) and not _is_replaceable(Path(path).resolve()):
            foreign.append(path)
    if foreign:
        raise _create_foreign_error(foreign)


def check_standalone_file(path: PathLike) -> None:
    """Like :func:`check_output_files`, and refuses a member of a directory output."""
    check_output_files([path])
    file = Path(path).resolve()
    if file.is_file() and any(entry.is_member for entry in find_entries(file)):
        raise create_file_error(
            path,
            None,
            f"this file is part of the output directory {file.parent}, which is only "
            "replaced as a whole. Give another output path.",
        )


def _check_model_files(directory: Path) -> None:
    files = find_model_files(directory)
    if not files and any(
        not name.startswith(RESERVED_PREFIX) for name in os.listdir(directory)
    ):
        raise create_file_error(
            directory,
            None,
            f"this directory has files but no valid {MODEL_INDEX}, so it is unknown "
            "which of them saving would remove. Give a new or empty directory.",
        )
    for name in files:
        check_not_input(directory / name)
    if edited := [name for name, is_unedited in files.items() if not is_unedited]:
        raise _create_foreign_error([directory / name for name in edited])


def check_model_directory(path: PathLike) -> None:
    """Refuses an existing directory in which a model cannot be saved.

    It must be empty, or hold a model that is neither an input nor edited.
    """
    try:
        _check_model_files(Path(path))
    except (LwrnnlmError, FileNotFoundError):
        target = Path(path).resolve()
        if not target.name or not os.access(target.parent, os.W_OK):
            raise
        # Another process may have replaced the model while it was being checked.
        with locked(get_reserved_path(target, "lock")):
            _check_model_files(Path(path))


def _is_temporary(path: Path) -> bool:
    """Tells whether ``path`` is inside a directory that is not installed yet."""
    return any(part.startswith(f"{RESERVED_PREFIX}tmp-") for part in path.parts[:-1])


def _have_same_content(first: Path, second: Path) -> bool:
    if not (first.is_file() and second.is_file()):
        return False
    # filecmp caches by size and mtime, which two small outputs can share.
    filecmp.clear_cache()
    return filecmp.cmp(first, second, shallow=False)


def install_file(source: Path, path: PathLike) -> None:
    """Moves the finished file ``source`` to ``path``, if the guard allows it.

    A protected file that has the same content already is left as it is.
    """
    target = Path(path).resolve()
    if _is_temporary(target):
        source.replace(target)
        return
    try:
        check_standalone_file(path)
    except LwrnnlmError:
        if _have_same_content(source, target):
            return
        raise
    if is_stream(path):
        raise create_file_error(
            path, None, "this is not a regular file. Give a file name."
        )
    back_up_file(target)
    move_and_register(source, target, create_entry(source, target.name))


def _find_preserved_names(
    source: Path, directory: Path, names: list[str], owned: set[str]
) -> set[str]:
    """Returns which of ``names`` stay as they are, or raises an error for them."""
    preserved, foreign = set(), []
    for name in names:
        file = directory / name
        blocking_parents = [
            parent
            for parent in map(directory.joinpath, Path(name).parents[:-1])
            if parent.is_symlink() or (parent.exists() and not parent.is_dir())
        ]
        if not blocking_parents and find_input(file) is None:
            if name in owned or not os.path.lexists(file):
                continue
            if not file.is_symlink() and _is_replaceable(file.resolve()):
                continue
        if _have_same_content(source / name, file):
            preserved.add(name)
        else:
            check_not_input(file)
            foreign.append(blocking_parents[0] if blocking_parents else file)
    if foreign:
        raise _create_foreign_error([*dict.fromkeys(foreign)])
    return preserved


def _contains_only(directory: Path, names: set[str]) -> bool:
    """Tells whether a tree has nothing but ``names``, their parents and a manifest."""
    parents = {str(parent) for name in names for parent in Path(name).parents}
    pending = [""]
    while pending:
        prefix = pending.pop()
        with os.scandir(directory / prefix) as items:
            for item in items:
                name = prefix + item.name
                if item.is_dir(follow_symlinks=False) and name in parents:
                    pending.append(f"{name}/")
                elif name not in names and name != MANIFEST_NAME:
                    return False
    return True


def install_directory(source: Path, path: PathLike) -> None:
    """Moves the finished directory ``source`` to ``path``, if the guard allows it.

    The files of the previous directory output at ``path`` are deleted. Inputs, edited
    files and all other files stay. Nothing changes unless every new file can be moved.
    """
    directory, target = Path(path), Path(path).resolve()
    if target.exists() and not target.is_dir():
        raise create_file_error(path, None, "this is a file. Give a directory name.")
    names = list_files(source)
    # A model's index lists its files, so a model needs no manifest.
    is_model = bool(names) and set(names) == set(find_model_files(source))
    members = [] if is_model else names
    entries = [create_entry(source / name, name, True) for name in members]
    owned = find_unedited_model_files(target) if MODEL_INDEX in names else set()
    if not is_model:
        owned |= find_members(target)
    owned = {name for name in owned if find_input(target / name) is None}
    if not target.exists() or (
        _contains_only(target, owned) and not Path.cwd().is_relative_to(target)
    ):
        write_entries(source, entries)
        previous = get_reserved_path(target, "old")
        if target.exists():
            target.rename(previous)
        source.rename(target)
        remove_reserved_path(previous)
        return
    # Other files are never moved, so no interruption can misplace them.
    with lock_manifest(target):
        preserved = _find_preserved_names(source, directory, names, owned)
        moved = [name for name in names if name not in preserved]
        entries = [entry for entry in entries if entry.name not in preserved]
        existing = read_entries(target)
        write_entries(target, [*existing, *entries])
        # Deleting first means that an interruption leaves no mix of two versions. A
        # model's index is replaced in between, so it lists whichever files exist.
        for name in sorted(owned - {MODEL_INDEX}):
            (target / name).unlink()
            remove_empty_parents(target / name, target)
        for name in sorted(moved, key=lambda name: name != MODEL_INDEX):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).replace(target / name)
        replaced = owned.union(moved)
        existing = [entry for entry in existing if entry.name not in replaced]
        write_entries(target, existing + entries)


def _remove_directory(directory: Path) -> None:
    owned = find_unedited_model_files(directory) | find_members(directory)
    # The index goes last, because it is the evidence for the model's other files.
    for name in sorted(owned, key=MODEL_INDEX.__eq__):
        if find_input(directory / name) is None:
            (directory / name).unlink()
    for child in list(directory.iterdir()):
        remove_output(child)
    update_entries(directory)
    with suppress(OSError):
        directory.rmdir()


def remove_output(path: PathLike) -> bool:
    """Deletes a file if this package wrote it, and it is unedited and not an input.

    For a directory, it deletes all such files below it, and the directories that are
    then empty. Symbolic links are not followed.

    Returns:
        Whether nothing is left at ``path``.
    """
    file = Path(path)
    if file.is_symlink() or not file.exists():
        return not file.is_symlink()
    file = file.resolve()
    if file.is_dir():
        _remove_directory(file)
    elif find_input(file) is None and find_entries(file):
        with lock_manifest(file.parent):
            if find_matching_entry(file):
                back_up_file(file)
                file.unlink()
                update_entries(file.parent)
    return not file.exists()
