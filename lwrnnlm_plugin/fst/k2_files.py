"""Graphs in k2's ``.pt`` files, read and written with neither torch nor k2."""

from __future__ import annotations

import pickle
import pickletools
import zipfile
from collections import OrderedDict
from itertools import chain
from typing import Any, ClassVar

import numpy as np

from lwrnnlm_plugin.core.arrays import Ragged
from lwrnnlm_plugin.core.errors import create_file_error
from lwrnnlm_plugin.core.files import PathLike, atomic_write
from lwrnnlm_plugin.fst.fsa import Fsa

_CHUNK_BYTES = 1 << 24
_TENSOR, _RAGGED = "torch._utils._rebuild_tensor_v2", "_k2.ragged.RaggedTensor"


class _StateHolder:
    """Replaces a k2 class during unpickling, and only stores its state."""

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _rebuild_array(
    storage: np.ndarray, offset: int, shape: Any, strides: Any, *_: Any
) -> np.ndarray:
    byte_strides = [stride * storage.itemsize for stride in strides]
    return np.ascontiguousarray(
        np.ndarray(
            shape, storage.dtype, storage, offset * storage.itemsize, byte_strides
        )
    )


class _GraphUnpickler(pickle.Unpickler):
    """Reads ``torch.save``'s archive into NumPy, and runs no code that it names.

    ``torch.load`` cannot: its ``weights_only`` rejects k2's ragged tensors, and
    torch 1.13 ignores a restricted unpickler.
    """

    _ALLOWED_GLOBALS: ClassVar[dict[str, Any]] = {
        _TENSOR: _rebuild_array,
        "torch.IntStorage": np.dtype("<i4"),
        "torch.LongStorage": np.dtype("<i8"),
        "torch.FloatStorage": np.dtype("<f4"),
        "torch.DoubleStorage": np.dtype("<f8"),
        "collections.OrderedDict": OrderedDict,
        _RAGGED: _StateHolder,
        "k2.symbol_table.SymbolTable": _StateHolder,
    }

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._prefix = archive, archive.namelist()[0].split("/")[0]
        super().__init__(archive.open(f"{self._prefix}/data.pkl"))

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self._ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it holds a {module}.{name}")
        return self._ALLOWED_GLOBALS[f"{module}.{name}"]

    def persistent_load(self, storage_id: Any) -> np.ndarray:
        member = self._archive.getinfo(f"{self._prefix}/data/{storage_id[2]}")
        data = np.empty(member.file_size, np.uint8)
        with self._archive.open(member) as stream:
            for offset in range(0, len(data), _CHUNK_BYTES):
                chunk = np.frombuffer(stream.read(_CHUNK_BYTES), np.uint8)
                data[offset : offset + _CHUNK_BYTES] = chunk
        return data.view(storage_id[1])


def _pop_fsa(fields: dict[str, Any]) -> Fsa:
    arcs, aux_labels = fields.pop("arcs"), fields.pop("aux_labels")
    words = (
        Ragged(*aux_labels.state[::2])
        if type(aux_labels) is _StateHolder
        else Ragged.from_labels(aux_labels)
    )
    shapes = (arcs.dtype, arcs.shape[1:], len(words.splits), words.splits[-1])
    if shapes != (np.int32, (4,), len(arcs) + 1, len(words.values)) or not len(arcs):
        raise ValueError("it is not a single transducer")
    return Fsa(arcs, words)


def read_graph(path: PathLike) -> tuple[Fsa, dict[str, Any]]:
    """Reads an ``Fsa.as_dict()`` that any torch saved.

    Returns:
        The graph, and its other attributes by name.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            fields = _GraphUnpickler(archive).load()
        return _pop_fsa(fields), fields
    except MemoryError:
        raise
    except Exception as error:
        # A damaged pickle can raise anything.
        raise create_file_error(
            path,
            None,
            f"this file is truncated or is not a k2 graph ({str(error)[:80]}). Use a "
            ".pt file from `lwrnnlm compile` or icefall.",
        ) from None


def _pickle_global(name: str) -> bytes:
    return pickle.GLOBAL + "{}\n{}\n".format(*name.rsplit(".", 1)).encode()


def _pickle_value(value: Any, storages: list[np.ndarray]) -> bytes:
    """Pickles as ``torch.save`` does, and appends the arrays to ``storages``.

    ``pickle`` itself would import each class that it names, and importing torch
    takes longer than compiling most graphs. A bytes value is inserted verbatim.
    """

    def pickle_items(*items: Any) -> bytes:
        return pickle.MARK + b"".join(_pickle_value(item, storages) for item in items)

    if isinstance(value, bytes):
        return value
    if isinstance(value, dict):
        return (
            pickle.EMPTY_DICT + pickle_items(*chain(*value.items())) + pickle.SETITEMS
        )
    if isinstance(value, Ragged):
        state = pickle_items(value.splits, "row_ids1", value.values) + pickle.TUPLE
        return (
            _pickle_global(_RAGGED)
            + pickle.EMPTY_TUPLE
            + pickle.NEWOBJ
            + state
            + pickle.BUILD
        )
    if isinstance(value, np.ndarray):
        storages.append(np.ascontiguousarray(value, "<i4"))
        key, strides = str(len(storages) - 1), (*value.shape[1:], 1)
        storage = pickle_items(
            "storage", _pickle_global("torch.IntStorage"), key, "cpu", value.size
        )
        storage += pickle.TUPLE + pickle.BINPERSID
        hooks = (
            _pickle_global("collections.OrderedDict")
            + pickle.EMPTY_TUPLE
            + pickle.REDUCE
        )
        arguments = pickle_items(storage, 0, value.shape, strides, False, hooks)
        return _pickle_global(_TENSOR) + arguments + pickle.TUPLE + pickle.REDUCE
    # Without its PROTO and STOP opcodes, a pickle can be nested in another.
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


def write_pt(path: PathLike, graph: Fsa, ragged: bool, **attributes: Any) -> None:
    """Saves what ``k2.Fsa.from_dict(torch.load(path))`` reads.

    Args:
        path: The file.
        graph: The graph.
        ragged: Whether ``aux_labels`` is ragged, or a plain tensor, which has one label
            for each arc.
        attributes: Further values, or int32 arrays with one entry for each arc.
    """
    words = graph.aux_labels if ragged else graph.get_label_column(0)
    storages: list[np.ndarray] = []
    body = _pickle_value(
        {"arcs": graph.arcs, **attributes, "aux_labels": words}, storages
    )
    members: dict[str, Any] = {
        "data.pkl": pickle.PROTO + b"\x02" + body + pickle.STOP,
        **{
            f"data/{i}": item.reshape(-1).view(np.uint8).data
            for i, item in enumerate(storages)
        },
        "version": b"3\n",
    }
    with atomic_write(path, "wb") as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, data in members.items():
            # ZipInfo's fixed default date makes the file reproducible.
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
