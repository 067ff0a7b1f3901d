"""Writing ARPA files."""

import math
from functools import partial
from typing import Any

import numpy as np

from lwrnnlm_plugin.core.files import PathLike, atomic_write
from lwrnnlm_plugin.core.jit import leaf, native
from lwrnnlm_plugin.core.jobs import run_threads
from lwrnnlm_plugin.core.memory import release_pages
from lwrnnlm_plugin.core.progress import track_progress
from lwrnnlm_plugin.lm.ngram.queries import NgramArrays, find_upper_bound
from lwrnnlm_plugin.text.interning import NEWLINE, SPACE
from lwrnnlm_plugin.text.octets import load_octet, store_octet
from lwrnnlm_plugin.text.vocabulary import Vocabulary

_TAB, _MINUS, _POINT, _ZERO = b"\t-.0"
_MILLIONTHS_PER_NAT = 1e6 / math.log(10)
_BLOCK_BYTES = 1 << 22
# Copying 8 bytes at a time reads and writes up to this many bytes past the end.
_PADDING_BYTES = 16
_DIGIT_TRIPLES = np.frombuffer(b"".join(b"%03d\0" % i for i in range(1000)), "<u4")


@leaf
def _write_log10(buffer: np.ndarray, position: int, natural_log: float) -> int:
    """Writes a log10 with six decimals, clipped to 99; returns the end position."""
    millionths: Any = np.uint32(min(99e6, abs(natural_log) * _MILLIONTHS_PER_NAT + 0.5))
    thousandths = millionths // np.uint32(1000)
    integer_part = millionths // np.uint32(10**6)
    buffer[position] = _MINUS
    position += (natural_log < 0) & (millionths > 0)
    leading_zero_bits = 8 + 8 * (integer_part < 10)
    store_octet(buffer, position, _DIGIT_TRIPLES[integer_part] >> leading_zero_bits)
    position += 1 + (integer_part >= 10)
    buffer[position] = _POINT
    store_octet(buffer, position + 1, _DIGIT_TRIPLES[thousandths % np.uint32(1000)])
    store_octet(buffer, position + 4, _DIGIT_TRIPLES[millionths % np.uint32(1000)])
    return position + 7


@leaf
def _write_word(
    buffer: np.ndarray, position: int, text: np.ndarray, offsets: np.ndarray, word: int
) -> int:
    """Writes a word and the space after it, and returns the end position."""
    first = offsets[word]
    size = offsets[word + 1] - offsets[word]
    copied = 0
    while True:
        store_octet(buffer, position + copied, load_octet(text, first + copied))
        store_octet(buffer, position + copied + 8, load_octet(text, first + copied + 8))
        copied += 16
        if copied >= size:
            return position + size


@native
def _format_lines(
    arrays: NgramArrays,
    text: np.ndarray,
    offsets: np.ndarray,
    first: int,
    end: int,
    ancestors: np.ndarray,
    buffer: np.ndarray,
) -> int:
    """Writes the lines of nodes ``first`` to ``end``, and returns their byte count.

    Word ``w`` and a space are ``text[offsets[w] : offsets[w + 1]]``. ``ancestors`` is
    scratch for a node and its ancestors, by order. Each of them only increases.
    """
    trie, order, position = arrays.trie, len(ancestors) - 1, 0
    ancestors[order] = first
    for n in range(order - 1, 0, -1):
        child = ancestors[n + 1]
        ancestors[n] = find_upper_bound(trie.children, 0, len(trie.children), child) - 1
    for node in range(first, end):
        child = ancestors[order] = node
        for n in range(order - 1, 0, -1):
            parent = ancestors[n] + (trie.children[ancestors[n] + 1] <= child)
            while trie.children[parent + 1] <= child:
                parent += 1
            child = ancestors[n] = parent
        position = _write_log10(buffer, position, min(0.0 + arrays.logp[node], 0.0))
        buffer[position] = _TAB
        position += 1
        for n in range(1, order + 1):
            word = trie.word[ancestors[n]]
            position = _write_word(buffer, position, text, offsets, word)
        if node < len(arrays.backoff) and (
            arrays.backoff[node] != 0 or trie.children[node + 1] > trie.children[node]
        ):
            buffer[position - 1] = _TAB
            position = _write_log10(buffer, position, 0.0 + arrays.backoff[node]) + 1
        buffer[position - 1] = NEWLINE
    return position


def write_arpa(arrays: NgramArrays, vocab: Vocabulary, path: PathLike) -> None:
    """Writes a model as an ARPA file, compressed if the suffix of ``path`` says so."""
    encoded = " ".join([*vocab.words, "\0" * _PADDING_BYTES]).encode()
    text, trie = np.frombuffer(encoded, np.uint8), arrays.trie
    offsets = np.concatenate([[0], np.flatnonzero(text == SPACE) + 1])
    max_line_bytes = 24 + trie.order * int(np.diff(offsets).max())
    lines_per_block = max(1, _BLOCK_BYTES // max_line_bytes)

    def format_block(order: int, first: int) -> np.ndarray:
        end = min(first + lines_per_block, trie.get_level(order).stop)
        buffer = np.empty((end - first) * max_line_bytes + _PADDING_BYTES, np.uint8)
        ancestors = np.empty(order + 1, np.int64)
        length = _format_lines(arrays, text, offsets, first, end, ancestors, buffer)
        release_pages(*trie, arrays.logp, arrays.backoff)
        return buffer[:length]

    # KenLM loads no file of unigrams alone, so those get an empty bigram section.
    counts = trie.ngram_counts + [0] * (trie.order == 1)
    header = "".join(f"ngram {n}={count}\n" for n, count in enumerate(counts, 1))
    with atomic_write(path, "wb") as stream:
        stream.write(f"\\data\\\n{header}".encode())
        for order in range(1, trie.order + 1):
            stream.write(f"\n\\{order}-grams:\n".encode())
            nodes = trie.get_level(order)
            jobs = range(nodes.start, nodes.stop, lines_per_block)
            blocks = run_threads(partial(format_block, order), jobs)
            for block in track_progress(
                blocks, f"Writing {order}-grams", total=len(jobs)
            ):
                stream.write(block.data)
        if trie.order == 1:
            stream.write(b"\n\\2-grams:\n")
        stream.write(b"\n\\end\\\n")
