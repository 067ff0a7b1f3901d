"""Hashes of a kernel's source, for the keys of the caches of compiled code."""

import hashlib
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

_PACKAGE_PREFIX = __name__.partition(".")[0] + "."


def hash_values(*values: Any) -> str:
    """Returns 16 hexadecimal digits that depend on the ``repr`` of ``values``."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def hash_code(*values: Any) -> str:
    """Hashes functions with their callees and the global constants that they read."""
    return hash_values(*_iterate_dependencies(values, {}, set()))


def _iterate_dependencies(
    value: Any, global_names: dict[str, Any], visited: set[int]
) -> Iterator[Any]:
    """Yields everything that determines what ``value`` compiles to."""
    value = getattr(value, "__wrapped__", value)
    if isinstance(value, FunctionType):
        if id(value) not in visited and value.__module__ not in sys.stdlib_module_names:
            visited.add(id(value))
            cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
            parts = value.__code__, value.__defaults__, cells
            yield from _iterate_dependencies(parts, value.__globals__, visited)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names
        items = [*value.co_consts, *map(global_names.get, value.co_names)]
        for module in [item for item in items if isinstance(item, ModuleType)]:
            if module.__name__.startswith(_PACKAGE_PREFIX):
                items += map(vars(module).get, value.co_names)
        yield from _iterate_dependencies(tuple(items), global_names, visited)
    elif isinstance(value, tuple):
        for item in value:
            yield from _iterate_dependencies(item, global_names, visited)
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.shape, value.tobytes()
    elif isinstance(value, int | float | str | bytes | np.generic):
        yield value
    elif isinstance(value, type):
        yield value.__name__, getattr(value, "_fields", None)
