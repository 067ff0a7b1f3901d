"""A handle to a model that each process loads at most once."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, TypeVar
from uuid import uuid4

ModelT = TypeVar("ModelT")

# The handles that this process has unpickled, so that the jobs of a worker share their
# models. Workers exit when their jobs are done.
_unpickled_handles: dict[str, LazyModel[Any]] = {}


class LazyModel(Generic[ModelT]):
    """Loads a model on first use, and holds it for the lifetime of this handle.

    A pickled handle contains the loader and not the model, so jobs stay small.

    Args:
        load: A picklable function that returns the model.
    """

    def __init__(self, load: Callable[[], ModelT]) -> None:
        self._load, self._id = load, uuid4().hex

    @cached_property
    def value(self) -> ModelT:
        """The model."""
        return self._load()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_handle, (self._id, self._load)

    def __deepcopy__(self, _memo: object) -> LazyModel[ModelT]:
        return self


def _restore_handle(handle_id: str, load: Callable[[], Any]) -> LazyModel[Any]:
    return _unpickled_handles.setdefault(handle_id, LazyModel(load))
