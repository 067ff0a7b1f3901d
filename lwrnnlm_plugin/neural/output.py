"""The output layer on a CPU: softmaxes over blocks of a table's rows."""

from typing import Any

import numpy as np

from lwrnnlm_plugin.core.jit import kernel, vectorized
from lwrnnlm_plugin.neural.classes import Layout
from lwrnnlm_plugin.neural.elementwise import add_rows, apply_adagrad, exp
from lwrnnlm_plugin.neural.matmul import matmul, multiply
from lwrnnlm_plugin.neural.reductions import compute_sum

_SCORE, _DRAW, _TRAIN = range(3)
# Outside training, a large block is evaluated this many logits at a time.
_MAX_LOGITS = 1 << 22
_EMPTY = np.empty(0, np.float32)


@vectorized
def _exponentiate(logits: np.ndarray, bias: np.ndarray) -> tuple[Any, Any]:
    """Turns ``logits + bias`` into weights. Returns their sum, and the log norm."""
    # LLVM vectorizes the maximum of integers, so compare the floats' ordered bits.
    limit = np.int32(-(2**31))
    for k in range(len(logits)):
        bits = np.float32(logits[k] + bias[k]).view(np.int32)
        limit = max(limit, np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF)))
    top = np.int32(limit ^ ((limit >> 31) & 0x7FFFFFFF)).view(np.float32)
    for k in range(len(logits)):
        logits[k] = exp(logits[k] + bias[k] - top)
    total = compute_sum(np.intp(logits.ctypes.data), len(logits))
    return total, top + np.log(total)


@vectorized
def _normalize_blocks(
    logits: np.ndarray, bias: np.ndarray, starts: np.ndarray, scratch: np.ndarray
) -> None:
    """Turns each row of logits into log probabilities, block by block."""
    for row in range(len(logits)):
        for block in range(len(starts) - 1):
            low, high = starts[block], starts[block + 1]
            row_logits, offsets, weights = (
                logits[row][low:high],
                bias[low:high],
                scratch[low:high],
            )
            for k in range(len(row_logits)):
                weights[k] = row_logits[k]
            log_norm = _exponentiate(weights, offsets)[1]
            for k in range(len(row_logits)):
                row_logits[k] += offsets[k] - log_norm


@kernel
def _run_queries(
    task: int,
    table: np.ndarray,
    bias: np.ndarray,
    starts: np.ndarray,
    hidden: np.ndarray,
    rows: np.ndarray,
    blocks: np.ndarray,
    order: np.ndarray,
    table_rows: np.ndarray,
    values: np.ndarray,
    d_hidden: np.ndarray,
    squares: np.ndarray,
    rate: float,
) -> None:
    """Answers queries, with one softmax for each distinct pair of row and block.

    Query ``q`` is about block ``blocks[q]`` after ``hidden[rows[q]]``, and ``order``
    sorts the queries by block. ``_SCORE`` sets ``values[q]`` to the log probability of
    table row ``picks[q]``. ``_DRAW`` sets ``picks[q]`` from a uniform ``values[q]``.
    ``_TRAIN``, whose pairs are all distinct, scores, adds to ``d_hidden``, and
    updates the table.
    """
    true, false, width = np.bool_(True), np.bool_(False), table.shape[1]
    # A group is a run of queries on one block; each of its rows gets a slot.
    slots, groups = np.empty(len(hidden), np.int64), np.full(len(hidden), -1)
    members = np.empty(len(hidden), np.int64)
    totals, log_norms = np.empty((2, len(hidden)), np.float32)
    first = 0
    while first < len(order):
        block = blocks[order[first]]
        low, high = starts[block], starts[block + 1]
        limit = len(order) if task == _TRAIN else max(64, _MAX_LOGITS // (high - low))
        last = count = 0
        for last in range(first, len(order) + 1):
            if last == len(order) or blocks[order[last]] != block:
                break
            row = rows[order[last]]
            if groups[row] != first:
                if count == limit:
                    break
                groups[row], slots[row], members[count] = first, count, row
                count += 1
        queries, first = order[first:last], last
        inputs = np.zeros((count, width), np.float32)
        for slot in range(count):
            source, target = hidden[members[slot]], inputs[slot]
            for k in range(width):
                target[k] = source[k]
        logits = np.empty((count, high - low), np.float32)
        multiply(inputs, false, table[low:high], true, logits, false, false)
        if task != _DRAW:
            for q in queries:
                values[q] = (
                    logits[slots[rows[q]], table_rows[q] - low] + bias[table_rows[q]]
                )
        for slot in range(count):
            totals[slot], log_norms[slot] = _exponentiate(logits[slot], bias[low:high])
        for q in queries:
            slot = slots[rows[q]]
            if task == _DRAW:
                remaining_mass, k = values[q] * totals[slot], 0
                while k + 1 < high - low and remaining_mass >= logits[slot, k]:
                    remaining_mass -= logits[slot, k]
                    k += 1
                table_rows[q] = low + k
            else:
                values[q] -= log_norms[slot]
        if task != _TRAIN:
            continue
        d_bias = np.zeros(high - low, np.float32)
        for slot in range(count):
            errors, scale = logits[slot], np.float32(1) / totals[slot]
            errors[table_rows[queries[slot]] - low] -= totals[slot]
            for k in range(high - low):
                errors[k] *= scale
                d_bias[k] += errors[k]
        d_table = np.empty((high - low, width), np.float32)
        multiply(logits, true, inputs, false, d_table, false, false)
        multiply(logits, false, table[low:high], false, inputs, false, false)
        add_rows(d_hidden, members[:count], inputs)
        apply_adagrad(table, squares, np.arange(low, high), d_table, rate)
        for row in range(low, high):
            bias[row] -= rate * d_bias[row - low] / np.sqrt(squares[row])


class OutputLayer:
    """P(row | hidden) = P(its class | hidden) P(row | its class, hidden)."""

    def __init__(self, layout: Layout, table: np.ndarray, bias: np.ndarray) -> None:
        self.layout, self.table, self.bias = layout, table, bias

    def _run_queries(
        self,
        task: int,
        hidden: np.ndarray,
        rows: np.ndarray,
        blocks: np.ndarray,
        table_rows: np.ndarray,
        values: np.ndarray,
        *training_arguments: Any,
    ) -> None:
        # NumPy sorts 16-bit keys in linear time.
        order = np.argsort(blocks.astype(np.int16), kind="stable")
        layer = self.table, self.bias, self.layout.starts
        queries = rows.astype(np.int64), blocks, order, table_rows, values
        _run_queries(
            task,
            *layer,
            hidden,
            *queries,
            *(training_arguments or (hidden, _EMPTY, 0.0)),
        )

    def _score(
        self,
        task: int,
        hidden: np.ndarray,
        rows: np.ndarray,
        targets: np.ndarray,
        *training_arguments: Any,
    ) -> np.ndarray:
        table_rows = np.concatenate([self.layout.class_rows[targets], targets])
        values = np.empty(len(table_rows), np.float32)
        blocks = self.layout.blocks[table_rows]
        self._run_queries(
            task,
            hidden,
            np.tile(rows, 2),
            blocks,
            table_rows,
            values,
            *training_arguments,
        )
        return values[: len(rows)] + values[len(rows) :]

    def log_probs(
        self, hidden: np.ndarray, rows: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        """Returns the log probability of each target after its row of ``hidden``."""
        return self._score(_SCORE, hidden, rows, targets)

    def train_step(
        self, hidden: np.ndarray, targets: np.ndarray, squares: np.ndarray, rate: float
    ) -> tuple[float, np.ndarray]:
        """Takes an Adagrad step. Returns the summed loss, and its gradient."""
        rows, gradient = np.arange(len(hidden)), np.zeros_like(hidden)
        scores = self._score(_TRAIN, hidden, rows, targets, gradient, squares, rate)
        return -float(scores.sum()), gradient

    def draw(
        self, hidden: np.ndarray, rows: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Returns a random target after each of the given rows of ``hidden``."""
        table_rows, blocks = (
            np.empty(len(rows), np.int64),
            np.full(len(rows), self.layout.classes),
        )
        for _ in ("class", "word"):
            uniforms = rng.random(len(rows), np.float32)
            self._run_queries(_DRAW, hidden, rows, blocks, table_rows, uniforms)
            blocks = table_rows - self.layout.word_rows
        return table_rows

    def block_log_probs(
        self, hidden: np.ndarray, first_block: int, stop_block: int | None = None
    ) -> np.ndarray:
        """Returns each table row's log probability in its block, for some blocks."""
        starts = self.layout.starts[
            first_block : None if stop_block is None else stop_block + 1
        ]
        span = slice(starts[0], starts[-1])
        logits, bias = matmul(hidden, self.table[span].T), self.bias[span]
        _normalize_blocks(logits, bias, starts - starts[0], np.empty_like(bias))
        return logits
