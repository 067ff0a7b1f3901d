"""Kernels that run from cached machine code, and their fallback to plain Numba."""

import math
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from lwrnnlm_plugin.core import jit, machine_code
from lwrnnlm_plugin.core.code_hash import hash_code
from lwrnnlm_plugin.text.octets import (
    extract_leading_word,
    load_padded_octet,
    parse_leading_digits,
)


class Pair(NamedTuple):
    matrix: np.ndarray
    nested: tuple


def _use_mixed_types(pair, scale, flag):
    row, offset = pair.nested
    pair.matrix[1, 2] = row[-1] + offset
    return pair.matrix.size, math.exp(scale), not flag


def _raise_error(*args, **kwargs):
    raise AttributeError("This Numba or llvmlite has changed its private interface.")


@pytest.fixture(params=["enabled", "disabled", "platform", "compiler", "linker"])
def compile_native(request, monkeypatch, tmp_path):
    """Returns ``jit.native``, with the cache working or unavailable for some cause."""
    if request.param == "disabled":
        monkeypatch.setenv("LWRNNLM_MACHINE_CODE", "0")
    elif request.param == "platform":
        monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    elif request.param == "compiler":
        monkeypatch.setattr(
            machine_code, "_list_cache_directories", lambda source: [tmp_path]
        )
        monkeypatch.setattr("numba.cfunc", _raise_error)
    elif request.param == "linker":
        monkeypatch.setattr(machine_code, "_get_linker", _raise_error)
    kernels = []

    def compile_kernel(function):
        kernels.append(jit.native(function))
        return kernels[-1]

    yield compile_kernel
    expects_fallback = request.param != "enabled" or not machine_code._is_enabled()
    assert [("_compiled" in vars(kernel)) for kernel in kernels] == [expects_fallback]


def test_numpy_scalars_are_widened(compile_native):
    square = compile_native(lambda x, y: (x * x, y * y))
    large = np.float32(1e30)
    assert square(np.int8(100), large) == (10_000, float(large) ** 2)


def test_nested_arguments_and_results_are_marshaled(compile_native):
    kernel = compile_native(_use_mixed_types)
    for dtype in np.int16, np.float64:
        matrix = np.zeros((2, 4), dtype)
        pair = Pair(matrix, (jit.make_read_only([1, 200], np.uint8), np.int32(-3)))
        assert kernel(pair, -0.5, False) == (8, pytest.approx(math.exp(-0.5)), 1)
        assert matrix.tolist() == [[0] * 4, [0, 0, 197, 0]]
    with pytest.raises(TypeError, match="contiguous"):
        kernel(pair._replace(matrix=matrix[:, ::2]), 0.0, True)


def test_kernel_that_needs_the_numba_runtime_falls_back():
    gamma = jit.native(lambda x: math.gamma(x))
    assert gamma(5.0) == pytest.approx(24)


@jit.native
def _parse_prefix(text, offset):
    word_bytes, size = extract_leading_word(load_padded_octet(text, offset))
    number, digits = parse_leading_digits(load_padded_octet(text, offset))
    return np.int64(word_bytes), size, number, digits


def test_eight_byte_parsing_equals_bytewise_parsing():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        text = rng.choice(list(b"0123456789" * 3 + b"/: \n!\x00\xe7\xff"), 11)
        offset = int(rng.integers(12))
        head = bytes(text[offset : offset + 8].tolist())
        size = next((i for i, x in enumerate(head) if x <= 32), len(head))
        digits = len(head) - len(head.lstrip(b"0123456789"))
        word_bytes = int.from_bytes(head[:size].ljust(8, b"\0"), "little", signed=True)
        expected = word_bytes, size, int(head[:digits] or 0), digits
        assert _parse_prefix(text.astype(np.uint8), offset) == expected


CALLER = """
import sys
from callee import shifted
from lwrnnlm_plugin.core.jit import kernel, native

@native
def doubled(x):
    return 2 * shifted(x)

@kernel
def numba_only(x):
    return shifted(x)

print(doubled(1), "numba" in sys.modules, *map(numba_only, range(len(sys.argv) - 1)))
"""
CALLEE = """
from lwrnnlm_plugin.core.jit import leaf
SHIFT = {}

@leaf
def shifted(x):
    return x + SHIFT
"""


@pytest.mark.skipif(not machine_code._is_enabled(), reason="machine code is disabled")
def test_cache_handles_read_only_package_source_edit_and_corruption(tmp_path):
    def run_caller(*arguments, home="home"):
        env = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"}
        env["XDG_CACHE_HOME"] = str(tmp_path / home)
        env["PYTHONPATH"] = str(Path(jit.__file__).parents[2])
        command = [sys.executable, tmp_path / "caller.py", *arguments]
        return subprocess.check_output(command, env=env, text=True).strip()

    # A file at the directory's path blocks root too, unlike permissions.
    (tmp_path / "__pycache__").touch()
    (tmp_path / "caller.py").write_text(CALLER)
    (tmp_path / "callee.py").write_text(CALLEE.format(3))
    assert run_caller("numba_only") == "8 True 3"
    assert list(tmp_path.glob("home/numba/*/caller.numba_only*.nbc"))
    assert run_caller() == "8 False"
    (tmp_path / "callee.py").write_text(CALLEE.format(4))
    assert run_caller() == "10 True"
    assert run_caller("numba_only") == "10 False 4"
    (cached,) = tmp_path.glob("home/lwrnnlm/*")
    cached.write_bytes(cached.read_bytes()[:-50])
    assert run_caller() == "10 True"
    assert run_caller("numba_only", home="__pycache__") == "10 True 4"


def test_code_hash_covers_attributes_of_imported_modules(monkeypatch):
    def read_constant():
        return machine_code._RESULT_BYTES

    before = hash_code(read_constant)
    assert hash_code(read_constant) == before
    monkeypatch.setattr(machine_code, "_RESULT_BYTES", 1)
    assert hash_code(read_constant) != before
