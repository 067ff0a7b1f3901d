"""Protecting the inputs of Python calls, as the command line protects a command's.

A command is several calls in Python: ``train_ngram(path, 3).save(out)``. So a returned
object keeps the paths that it was made from, and passes them on to later calls.
"""

import inspect
import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from lwrnnlm_plugin.core.inputs import find_input_path, protect_inputs

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# By the id of a live object, which may be frozen or unhashable.
_source_paths: dict[int, frozenset[str]] = {}


def _collect_paths(value: Any) -> frozenset[str]:
    if isinstance(value, str | os.PathLike):
        path = find_input_path(value)
        return frozenset([os.path.abspath(path)] if path else [])
    if isinstance(value, Mapping):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return _source_paths.get(id(value), frozenset())
    # A list of sentences is long, and starts with a string that names no file.
    if value and isinstance(value[0], str) and not find_input_path(value[0]):
        return frozenset()
    return frozenset().union(*map(_collect_paths, value))


def _record_paths(result: object, paths: frozenset[str]) -> None:
    key = id(result)
    # None, numbers and containers take no weak references, and have no save method.
    with suppress(TypeError):
        if key not in _source_paths:
            weakref.finalize(result, _source_paths.pop, key, None)
        _source_paths[key] = paths | _source_paths.get(key, frozenset())


def track_inputs(
    *parameter_names: str,
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Returns a decorator that protects a function's inputs from its outputs.

    Args:
        parameter_names: The inputs. Each is a path, ``NAME=PATH``, the result of a
            function with this decorator, or a list or mapping of those.
    """

    def decorate(
        function: Callable[_Parameters, _Result],
    ) -> Callable[_Parameters, _Result]:
        names = list(inspect.signature(function).parameters)
        if unknown := set(parameter_names).difference(names):
            raise TypeError(f"{function.__name__} has no parameter {min(unknown)!r}")

        @wraps(function)
        def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            arguments = dict(zip(names, args, strict=False)) | kwargs
            paths = frozenset().union(
                *(_collect_paths(arguments.get(name)) for name in parameter_names)
            )
            with protect_inputs(sorted(paths)):
                result = function(*args, **kwargs)
            _record_paths(result, paths)
            return result

        return call

    return decorate
