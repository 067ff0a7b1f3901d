"""Running kernels from cached machine code, so that small jobs need not load Numba.

Numba's own cache takes over a second to load, because it imports the whole compiler.
A kernel that allocates nothing needs none of it. It is compiled to a C function of
one buffer, which holds its arguments and then its result; llvmlite links the saved
object code, and ctypes calls it without the GIL.

This relies on Numba's private interfaces, so it is only an optional cache. On another
platform, with ``LWRNNLM_MACHINE_CODE=0``, or after any failure, Numba runs the kernel.
"""

import ctypes
import json
import logging
import os
import platform
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lwrnnlm_plugin.core.code_hash import hash_code, hash_values

ENABLE_VARIABLE = "LWRNNLM_MACHINE_CODE"
_ENTRY_POINT_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_RESULT_BYTES = 128
_LOCK = threading.RLock()


class CompiledKernel(NamedTuple):
    """A kernel for one set of argument types.

    Attributes:
        symbol: The name of its C function.
        result_format: The ``struct`` format of what it returns.
        code: An object file, or empty if the kernel needs Numba's run-time library.
    """

    symbol: str
    result_format: str
    code: bytes


class _EntryPoint(NamedTuple):
    function: Callable[..., None]
    result_format: str


def _flatten_argument(value: Any, slots: list[Any]) -> Any:
    """Appends a value's numbers to ``slots``, and returns a description of its type."""
    if isinstance(value, np.ndarray):
        if not (value.flags.c_contiguous and value.dtype.isnative):
            raise TypeError("A native kernel takes only contiguous, native arrays.")
        slots += (value.ctypes.data, *value.shape)
        return value.dtype.char, value.ndim
    if isinstance(value, tuple):
        return type(value), *[_flatten_argument(item, slots) for item in value]
    if isinstance(value, float | np.floating):
        slots += struct.unpack("q", struct.pack("d", value))
        return float
    if isinstance(value, bool | np.bool_):
        slots.append(int(value))
        return bool
    slots.append(value)
    return int


def _convert_scalars(value: Any) -> Any:
    """Converts NumPy scalars to Python's, as :func:`_flatten_argument` types them."""
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(_convert_scalars, value))
    return value.item() if isinstance(value, np.generic) else value


def _is_enabled() -> bool:
    is_tested_platform = (sys.platform, platform.machine()) == ("linux", "x86_64")
    return is_tested_platform and os.environ.get(ENABLE_VARIABLE) != "0"


@cache
def _load_llvm() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@cache
def _get_target_cpu() -> tuple[str, str]:
    """Returns the CPU's name and features, which Numba's variables can override."""
    name = os.environ.get("NUMBA_CPU_NAME")
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if name == "generic" else None)
    if features is None:
        features = ""
        with suppress(RuntimeError):
            features = _load_llvm().get_host_cpu_features().flatten()
    return name or _load_llvm().get_host_cpu_name(), features


def _create_target_machine() -> Any:
    """Returns LLVM's code generator for the target CPU."""
    target = _load_llvm().Target.from_triple(_load_llvm().get_process_triple())
    return target.create_target_machine(*_get_target_cpu(), opt=3, jit=True)


@cache
def _get_compiler_stamp() -> list[tuple[int, int]]:
    """Returns a value that changes with Numba and with the calling convention."""
    files = [getattr(find_spec("numba"), "origin", __file__), __file__]
    files.append(Path(__file__).with_name("machine_code_building.py"))
    return [(stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, files)]


@cache
def _get_linker() -> Any:
    return _load_llvm().create_mcjit_compiler(
        _load_llvm().parse_assembly(""), _create_target_machine()
    )


def _list_cache_directories(source: Path) -> list[Path]:
    """Returns the cache directories for a source file's kernels, by priority."""
    if directory := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(directory) / "lwrnnlm"]
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [source.parent / "__pycache__", Path(user_cache) / "lwrnnlm"]


def _read_cache(files: list[Path], version: str) -> CompiledKernel | None:
    for file in files:
        with suppress(OSError, ValueError, TypeError):
            header, _, code = file.read_bytes().partition(b"\n")
            symbol, result_format, checksum = json.loads(header)
            if checksum == hash_values(version, symbol, result_format, code):
                return CompiledKernel(symbol, result_format, code)
    return None


def _write_cache(files: list[Path], version: str, compiled: CompiledKernel) -> None:
    """Writes the first writable of ``files``. A partial write fails the checksum."""
    header = json.dumps([*compiled[:2], hash_values(version, *compiled)])
    for file in files:
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(header.encode() + b"\n" + compiled.code)
            return


class MachineCode:
    """Calls a kernel, compiling it for each new set of argument types.

    Args:
        kernel: The callee of the compiled code, with its Python source as ``function``.
        options: Numba's compiler options.
        get_fallback: Returns the kernel as an ordinary Numba function.
    """

    def __init__(
        self,
        kernel: Any,
        options: dict[str, Any],
        get_fallback: Callable[[], Callable[..., Any]],
    ) -> None:
        self._kernel, self._options = kernel, options
        self._get_fallback = get_fallback
        self._entries: dict[Any, _EntryPoint | None] = {}

    def __call__(self, *args: Any) -> Any:
        slots: list[Any] = []
        argument_types = _flatten_argument(args, slots)
        if argument_types not in self._entries:
            with _LOCK:
                if argument_types not in self._entries:
                    self._entries[argument_types] = self._try_link(argument_types)
        if (entry := self._entries[argument_types]) is None:
            return self._get_fallback()(*_convert_scalars(args))
        buffer = ctypes.create_string_buffer(8 * len(slots) + _RESULT_BYTES)
        struct.pack_into(f"{len(slots)}q", buffer, 0, *slots)
        entry.function(buffer)
        values = struct.unpack_from(entry.result_format, buffer)
        return values if len(values) > 1 else values[0] if values else None

    def _try_link(self, argument_types: Any) -> _EntryPoint | None:
        try:
            return self._link(argument_types) if _is_enabled() else None
        except Exception:
            # An error in the kernel itself is raised again by the fallback.
            logging.getLogger(__name__).debug(
                "Running %s through Numba.", self._kernel.__name__, exc_info=True
            )
            return None

    def _link(self, argument_types: Any) -> _EntryPoint | None:
        function = self._kernel.function
        source = Path(function.__code__.co_filename)
        variant = hash_values(
            source, argument_types, _get_target_cpu(), sys.prefix, sys.version
        )
        name = f"{source.stem}.{function.__name__}-{variant}.native"
        files = [directory / name for directory in _list_cache_directories(source)]
        code_hash = hash_code(function, argument_types)
        version = hash_values(code_hash, self._options, _get_compiler_stamp())
        if not (compiled := _read_cache(files, version)):
            from lwrnnlm_plugin.core.machine_code_building import compile_object_code

            symbol, machine = f"kernel_{variant}_{version}", _create_target_machine()
            compiled = CompiledKernel(
                symbol,
                *compile_object_code(
                    self._kernel, argument_types, self._options, symbol, machine
                ),
            )
            _write_cache(files, version, compiled)
        if not compiled.code:
            return None
        _get_linker().add_object_file(
            _load_llvm().ObjectFileRef.from_data(compiled.code)
        )
        _get_linker().finalize_object()
        address = _get_linker().get_function_address(compiled.symbol)
        return (
            _EntryPoint(_ENTRY_POINT_TYPE(address), compiled.result_format)
            if address
            else None
        )
