"""Parsing data sets and models that are given as ``[NAME=]PATH``."""

import re
from collections.abc import Iterable
from pathlib import Path

from lwrnnlm_plugin.core.errors import LwrnnlmError, create_file_error
from lwrnnlm_plugin.core.files import PathLike

_SUFFIXES = re.compile(r"(\.jsonl?)?(\.(gz|xz|bz2|zst))?$", re.IGNORECASE)
# These include the files that commands write next to the sets' directories.
_RESERVED_NAMES = ("", "..", "first-pass.json", "results.json", "weights.json")


def check_set_name(name: str) -> None:
    """Refuses a name that cannot be a subdirectory of the output directory."""
    if name in _RESERVED_NAMES or Path(name).name != name:
        raise LwrnnlmError(f"{name!r} cannot name a directory. Give another NAME=PATH.")


def parse_named_sets(
    items: Iterable[PathLike], default_name: str | None = None
) -> dict[str, Path]:
    """Parses ``[NAME=]PATH`` values into absolute paths by name.

    A value with no name takes ``default_name``, or else its path's last component.
    """
    paths: dict[str, Path] = {}
    for item in map(str, items):
        name, _, location = item.partition("=")
        if not location or Path(item).exists():
            name = default_name or _SUFFIXES.sub("", Path(item).absolute().name)
            location = item
        if not (path := Path(location)).exists():
            raise create_file_error(
                location, None, "there is no such file. Check the path."
            )
        check_set_name(name)
        # A pipe from the shell does not resolve to a path that can be opened.
        path = path if path.is_fifo() else path.resolve()
        if paths.setdefault(name, path) != path:
            raise LwrnnlmError(f"Two sets are called {name}. Give each as NAME=PATH.")
    return paths
