"""The inputs of the running command or call, which no output may replace."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from lwrnnlm_plugin.core.errors import create_file_error
from lwrnnlm_plugin.core.ownership import find_model_files

PathLike = str | os.PathLike[str]

# What commands read from a lang, speech or lattice directory, and could overwrite.
_DIRECTORY_INPUTS = (
    *("words.txt", "tokens.txt", "lexicon.txt", "lexicon_disambig.txt", "bpe.model"),
    *("L.pt", "L_disambig.pt", "lattices.npz", "hyp.txt", "ref.txt", "text"),
)
# The input files by device and inode, each with the path that the user gave.
_inputs: ContextVar[dict[tuple[int, int], str]] = ContextVar("inputs")


def _get_file_identity(path: PathLike) -> tuple[int, int] | None:
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    return status.st_dev, status.st_ino


def find_input_path(argument: PathLike) -> str | None:
    """Returns the existing path that an argument names as ``PATH`` or ``NAME=PATH``."""
    text = os.fspath(argument)
    return next(filter(os.path.exists, (text, text.partition("=")[2])), None)


@contextmanager
def protect_inputs(paths: Iterable[PathLike]) -> Iterator[None]:
    """Refuses, within the block, any output that would replace one of ``paths``.

    Args:
        paths: Files or directories, each as ``[NAME=]PATH``. Files are compared by
            inode, so links do not matter. Paths that do not exist are ignored.
    """
    inputs = dict(_inputs.get({}))
    for path in filter(None, map(find_input_path, paths)):
        names: Iterable[str] = [""]
        if os.path.isdir(path):
            names = find_model_files(Path(path)) or _DIRECTORY_INPUTS
        for name in names:
            if identity := _get_file_identity(Path(path) / name):
                inputs.setdefault(identity, path)
    token = _inputs.set(inputs)
    try:
        yield
    finally:
        _inputs.reset(token)


def find_input(file: PathLike) -> str | None:
    """Returns the protected path that ``file`` is, or is part of."""
    identity = _get_file_identity(file)
    return _inputs.get({}).get(identity) if identity else None


def check_not_input(file: PathLike) -> None:
    """Refuses an output file that is an input, or is part of an input directory."""
    if (source := find_input(file)) is not None:
        relation = "part of the" if os.path.isdir(source) else "the"
        raise create_file_error(
            file,
            None,
            f"this is an input ({relation} argument {source}), and the output would "
            "replace it. Give another output path.",
        )
