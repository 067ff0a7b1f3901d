"""Numba settings shared by all kernels, and their random number generator.

Kernels do no bounds checks: the Python function that calls one validates its input.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, update_wrapper
from types import FunctionType
from typing import Any, TypeVar, cast

import numpy as np

from lwrnnlm_plugin.core.code_hash import hash_code
from lwrnnlm_plugin.core.machine_code import MachineCode

_Function = TypeVar("_Function", bound=Callable[..., Any])
# With fastmath, each copy of a function that LLVM optimizes may round differently, and
# the state of the cache decides which copy runs.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": False}
_LEAF_OPTIONS: dict[str, Any] = {**_OPTIONS, "_nrt": False, "forceinline": True}
_VECTOR_OPTIONS: dict[str, Any] = {**_OPTIONS, "_nrt": False}
_NO_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


class _LazyFunction:
    """Defers a function's compilation, because importing Numba takes a second.

    Numba reads ``_numba_type_`` when the code that it compiles refers to this object.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(cast(Any, self), function)
        self.function = function

    def __reduce__(self) -> str:
        return self.function.__qualname__


class _Kernel(_LazyFunction):
    options = _OPTIONS

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        import numba

        # Numba's cache does not detect a change in another file's callee or constant.
        # Its files are named after __qualname__, so a hash of those is appended.
        source = cast(FunctionType, self.function)
        function = FunctionType(
            source.__code__,
            source.__globals__,
            argdefs=source.__defaults__,
            closure=source.__closure__,
        )
        function.__qualname__ += f"_{hash_code(source, repr(self.options))}"
        compiled = numba.njit(**self.options)(function)
        # Numba raises this if it finds no writable cache directory.
        with suppress(RuntimeError):
            compiled.enable_caching()
        return compiled

    @cached_property
    def _numba_type_(self) -> Any:
        import numba

        return numba.typeof(self._compiled)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)


class _LeafKernel(_Kernel):
    options = _LEAF_OPTIONS

    @cached_property
    def _numba_type_(self) -> Any:
        import numba

        # The Numba type holds only a weak reference to the dispatcher.
        self._inlined = numba.njit(**self.options, **_NO_WRAPPERS)(self.function)
        return numba.typeof(self._inlined)


class _NativeKernel(_LeafKernel):
    @cached_property
    def _machine_code(self) -> MachineCode:
        return MachineCode(self, self.options, lambda: self._compiled)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._machine_code(*args, **kwargs)


class _VectorizedKernel(_Kernel):
    options = _VECTOR_OPTIONS


class _Intrinsic(_LazyFunction):
    @cached_property
    def _numba_type_(self) -> Any:
        from numba.core.registry import cpu_target
        from numba.extending import intrinsic

        self._definition = intrinsic(self.function)
        cpu_target.typing_context.refresh()
        return cpu_target.typing_context.resolve_value_type(self._definition)


def kernel(function: _Function) -> _Function:
    """Compiles a function once, caches it on disk, and runs it without the GIL."""
    return cast(_Function, _Kernel(function))


def leaf(function: _Function) -> _Function:
    """Like :func:`kernel`, for inner loops that allocate and return no array.

    It is inlined and compiled without reference counting, so calls have no overhead.
    """
    return cast(_Function, _LeafKernel(function))


def vectorized(function: _Function) -> _Function:
    """Like :func:`leaf`, but not inlined: for long loops that LLVM vectorizes."""
    return cast(_Function, _VectorizedKernel(function))


def native(function: _Function) -> _Function:
    """A :func:`leaf` that, once it is cached, runs without Numba being imported.

    From Python it takes numbers, C-contiguous arrays and tuples of such, by position.
    It returns nothing, a number or a tuple of numbers, and must not raise.
    """
    return cast(_Function, _NativeKernel(function))


def lowered(function: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's ``intrinsic``: kernels call the result without its first argument."""
    return cast(Callable[..., Any], _Intrinsic(function))


def make_read_only(array: np.ndarray, dtype: type) -> np.ndarray:
    """Returns a read-only view, so that one compilation serves loaded arrays too."""
    view: np.ndarray = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view


@lowered
def prefetch(_context: Any, array: Any, index: Any) -> Any:
    """Within a kernel, starts loading ``array.flat[index]`` into the cache."""
    import numba
    from llvmlite import ir
    from numba.core import cgutils

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        flags = [
            cgutils.int32_t(flag) for flag in (0, 3, 1)
        ]  # Read, high locality, data.
        function_type = ir.FunctionType(
            ir.VoidType(), [value.type for value in (address, *flags)]
        )
        call = cgutils.get_or_insert_function(
            builder.module, function_type, "llvm.prefetch.p0"
        )
        builder.call(call, [address, *flags])

    return numba.void(array, index), generate


@lowered
def select_branchless(
    _context: Any, condition: Any, if_true: Any, if_false: Any
) -> Any:
    """Within a kernel, returns one of two integers without a conditional branch."""
    from numba import boolean, int64

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        selected = builder.select(*args)
        selected.set_metadata("unpredictable", builder.module.add_metadata([]))
        return selected

    return int64(boolean, int64, int64), generate


@leaf
def hash_splitmix64(value: Any) -> Any:
    """Hashes an integer to a uint64 with the SplitMix64 finalizer."""
    state = np.uint64(value)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@leaf
def sample_uniform(rng: np.ndarray) -> float:
    """Samples from [0, 1), advancing a state from :func:`create_kernel_rng`."""
    rng[0] += np.uint64(0x9E3779B97F4A7C15)
    return (hash_splitmix64(rng[0]) >> np.uint64(11)) * (1.0 / 2**53)


@leaf
def sample_categorical(weights: np.ndarray, count: int, rng: np.ndarray) -> int:
    """Samples an index below ``count`` in proportion to its weight."""
    total = 0.0
    for i in range(count):
        total += weights[i]
    remainder = sample_uniform(rng) * total
    for i in range(count - 1, 0, -1):
        remainder -= weights[i]
        if remainder < 0:
            return i
    return 0


def create_kernel_rng(rng: np.random.Generator) -> np.ndarray:
    """Returns a random state for kernels, seeded from a NumPy generator."""
    return rng.integers(2**64, size=1, dtype=np.uint64)
