"""The output layer in torch: the softmaxes of many classes in a few dense products.

A query asks for one block's softmax after one hidden vector. Queries are sorted by
block, and consecutive blocks are joined into *bands*. A band is one product of its
queries with its table rows, in which the logits outside each query's block are masked.
Frequent classes have many queries and few rows, and rare classes the reverse, so a few
bands cover all classes at a small fraction of a full softmax's cost.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lwrnnlm_plugin.neural.classes import Layout
from lwrnnlm_plugin.neural.torch_device import copy_indices

# Blocks are joined up to this many logits, whose cost is about a band's fixed cost.
_BAND_LOGITS = {"cuda": 1 << 23, "cpu": 1 << 15}
# Outside training, the queries of a larger block are split at this many logits.
_MAX_LOGITS = {"cuda": 1 << 27, "cpu": 1 << 22}
# Tensor cores need the logits' row length to be a multiple of this.
_ALIGNMENT = 8


def plan_bands(
    starts: np.ndarray, query_counts: np.ndarray, band_logits: int, max_logits: float
) -> Iterator[tuple[slice, slice]]:
    """Yields each band's range of sorted queries, and its range of table rows.

    Args:
        starts: ``Layout.starts``.
        query_counts: The number of queries on each block.
        band_logits: The most logits of a band that joins several blocks.
        max_logits: The most logits of any band that has more than one query.
    """
    used = np.flatnonzero(query_counts)
    query_edges = np.append(0, np.cumsum(query_counts[used]))
    table_size, first = int(starts[-1]), 0
    while first < len(used):
        low, begin = int(starts[used[first]]), int(query_edges[first])
        widths = starts[used[first:] + 1] - low
        logit_counts = (query_edges[first + 1 :] - begin) * widths
        block_count = max(1, int(np.searchsorted(logit_counts, band_logits, "right")))
        first += block_count
        width, end = int(widths[block_count - 1]), int(query_edges[first])
        width = min(width + -width % _ALIGNMENT, table_size)
        low = min(low, table_size - width)
        size = int(min(end - begin, max(1, max_logits / width)))
        for index in range(begin, end, size):
            yield slice(index, min(index + size, end)), slice(low, low + width)


class TorchOutputLayer:
    """P(row | hidden) = P(its class | hidden) P(row | its class, hidden).

    Products take the data type of ``hidden``. Softmaxes are always float32.
    """

    def __init__(self, layout: Layout, table: Tensor, bias: Tensor) -> None:
        self.layout, self.table, self.bias = layout, table, bias
        self.device = table.device
        self.class_rows = copy_indices(layout.class_rows, self.device)
        self._blocks = copy_indices(layout.blocks, self.device)

    def _plan(self, blocks: np.ndarray, split: bool) -> Iterator[tuple[slice, slice]]:
        kind, starts = self.device.type, self.layout.starts
        counts = np.bincount(blocks, minlength=len(starts) - 1)
        max_logits = _MAX_LOGITS[kind] if split else np.inf
        return plan_bands(starts, counts, _BAND_LOGITS[kind], max_logits)

    def _compute_logits(
        self, inputs: Tensor, blocks: Tensor, vectors: Tensor, span: slice
    ) -> Tensor:
        """Returns the logits of table rows ``span``, -inf outside each one's block."""
        logits = inputs @ vectors.T + self.bias[span]
        return logits.masked_fill_(self._blocks[span] != blocks[:, None], -torch.inf)

    def score_targets(self, hidden: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        """Returns the log probability of each target after its row of ``hidden``."""
        table_rows = torch.cat([self.class_rows[targets], targets])
        keys, order = (self._blocks[table_rows] * len(hidden) + rows.repeat(2)).sort()
        # Targets with the same row and block share one query.
        keys, query_indices, target_counts = keys.unique_consecutive(True, True)
        query_rows, table_rows = keys % max(1, len(hidden)), table_rows[order]
        blocks = keys.div(max(1, len(hidden)), rounding_mode="floor")
        edges = np.append(0, target_counts.cumsum(0).cpu().numpy())
        scores = self.bias.new_empty(len(table_rows))
        for queries, span in self._plan(blocks.cpu().numpy(), split=True):
            inputs, vectors = hidden[query_rows[queries]], self.table[span]
            logits = self._compute_logits(inputs, blocks[queries], vectors, span)
            part = slice(edges[queries.start], edges[queries.stop])
            scores[order[part]] = logits.log_softmax(dim=1)[
                query_indices[part] - queries.start, table_rows[part] - span.start
            ]
        return scores[: len(rows)] + scores[len(rows) :]

    def draw_targets(self, hidden: Tensor, generator: torch.Generator) -> Tensor:
        """Returns a random target after each row of ``hidden``."""
        blocks = self._blocks[-1:].expand(len(hidden))
        for _ in ("class", "word"):
            blocks, order = blocks.sort(stable=True)
            table_rows = torch.empty_like(order)
            for queries, span in self._plan(blocks.cpu().numpy(), split=True):
                rows, vectors = order[queries], self.table[span].to(hidden.dtype)
                logits = self._compute_logits(
                    hidden[rows], blocks[queries], vectors, span
                )
                # The Gumbel-max trick, with one kernel fewer: argmax(p / Exp(1)).
                noise = torch.empty_like(logits).exponential_(generator=generator)
                ratios = logits.softmax(dim=1).div_(noise.clamp_(min=1e-30))
                table_rows[rows] = ratios.argmax(dim=1) + span.start
            blocks = table_rows - self.layout.word_rows
        return table_rows

    def score_blocks(self, hidden: Tensor, first_block: int) -> np.ndarray:
        """Returns each table row's log probability in its block, from one block on."""
        starts = self.layout.starts[first_block:]
        span, sizes, parts = slice(starts[0], None), np.diff(starts).tolist(), []
        row_count = max(1, _MAX_LOGITS[self.device.type] // sum(sizes))
        for inputs in hidden.split(row_count):
            logits = torch.addmm(self.bias[span], inputs, self.table[span].T)
            blocks = [
                band_inputs.log_softmax(dim=1)
                for band_inputs in logits.split(sizes, dim=1)
            ]
            parts.append(torch.cat(blocks, dim=1).cpu().numpy())
        return np.concatenate(parts)

    def train_step(
        self, hidden: Tensor, targets: np.ndarray, squares: Tensor, rate: float
    ) -> tuple[Tensor, Tensor]:
        """Takes an Adagrad step. Returns the summed loss, and its gradient.

        Bands are planned from ``targets`` on the host, so nothing waits for the device.
        """
        table_rows = np.concatenate([self.layout.class_rows[targets], targets])
        blocks = self.layout.blocks[table_rows]
        order = np.argsort(blocks.astype(np.int16), kind="stable")
        sorted_queries = np.stack(
            [order % len(targets), table_rows[order], blocks[order]]
        )
        rows, columns, query_blocks = copy_indices(sorted_queries, self.device)
        inputs, scores, d_inputs = hidden[rows], [], []
        for queries, span in self._plan(blocks, split=False):
            table, band_inputs = self.table[span], inputs[queries]
            vectors, columns_in_band = (
                table.to(band_inputs.dtype),
                columns[queries, None] - span.start,
            )
            logits = self._compute_logits(
                band_inputs, query_blocks[queries], vectors, span
            )
            errors = logits.log_softmax(dim=1)
            scores.append(errors.gather(1, columns_in_band))
            errors.exp_().scatter_(1, columns_in_band, scores[-1].expm1())
            d_bias, errors = errors.sum(dim=0), errors.to(band_inputs.dtype)
            d_inputs.append(errors @ vectors)
            d_table = errors.T @ band_inputs
            scales = update_adagrad_squares(squares[span], d_table)
            table.addcmul_(d_table, scales[:, None], value=-rate)
            self.bias[span].addcmul_(d_bias, scales, value=-rate)
        gradient = torch.zeros_like(hidden).index_add_(0, rows, torch.cat(d_inputs))
        return -torch.cat(scores).sum(), gradient


def update_adagrad_squares(squares: Tensor, gradient: Tensor) -> Tensor:
    """Adds each row's mean square to ``squares``, and returns the rows' step sizes."""
    norms = torch.linalg.vector_norm(gradient, dim=1, dtype=torch.float32)
    return squares.addcmul_(norms, norms, value=1 / gradient.shape[1]).rsqrt()
