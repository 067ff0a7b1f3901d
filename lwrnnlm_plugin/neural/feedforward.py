"""Encoders that see only the last few words: feed-forward and factorised models."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from lwrnnlm_plugin.lm.protocol import State
from lwrnnlm_plugin.neural import elementwise
from lwrnnlm_plugin.neural.encoder import (
    Arrays,
    Backward,
    CpuEncoder,
    get_layer_names,
    scatter_add_rows,
)
from lwrnnlm_plugin.neural.matmul import matmul_for_training
from lwrnnlm_plugin.neural.settings import NetworkSettings


def find_lagged_indices(sizes: np.ndarray, lags: int) -> list[np.ndarray]:
    """Finds the tokens 0, 1, ... steps back, in a batch with steps of these sizes.

    The tokens that have one so far back are always the batch's last.
    """
    tokens = np.arange(sizes.sum())
    before = tokens - np.repeat(np.append(0, sizes[:-1]), sizes)
    lagged_indices = [tokens]
    for size in sizes[: lags - 1]:
        lagged_indices.append(before[lagged_indices[-1][size:]])
    return lagged_indices


@dataclass(frozen=True)
class FeedForward(CpuEncoder):
    """Layers over a window of words, on a CPU.

    The first layer adds up one projection for each position in the window, and nothing
    for positions before ``<s>``. A state holds what the words so far add to each of the
    coming steps, and then the output. So a step needs no word but its own.

    Attributes:
        use_tanh: Whether units are tanh, or else linear.
    """

    use_tanh: bool

    def shapes(self, settings: NetworkSettings) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for layer in range(settings.layers):
            input_, _, bias = get_layer_names(layer)
            width = settings.hidden_size * (1 if layer else settings.window or 0)
            shapes |= {input_: (settings.hidden_size, width), bias: (width,)}
        return shapes

    def count_state_arrays(self, settings: NetworkSettings) -> int:
        return settings.window or 0

    def _activate(self, sums: np.ndarray) -> np.ndarray:
        """Returns the units' outputs in a new array, and leaves them in ``sums``."""
        hidden = sums.copy()
        if self.use_tanh:
            elementwise.elman_forward(sums, sums, sums, hidden)
        return hidden

    def advance(
        self, weights: Arrays, state: State, rows: np.ndarray, gates: np.ndarray
    ) -> State:
        sums = [x.copy() for x in np.split(gates, len(state), axis=1)]
        for total, pending in zip(sums, state[:-1], strict=False):
            total += pending[rows]
        hidden, layer = self._activate(sums[0]), 1
        while get_layer_names(layer)[0] in weights:
            hidden = self._activate(self.project(weights, layer, hidden))
            layer += 1
        return (*sums[1:], hidden)

    def forward(
        self,
        weights: Arrays,
        layer: int,
        sizes: np.ndarray,
        vectors: np.ndarray,
        indices: np.ndarray,
        use_bfloat16: bool,
    ) -> tuple[np.ndarray, Backward]:
        input_, _, bias = get_layer_names(layer)
        size = vectors.shape[1]
        multiply = partial(matmul_for_training, use_bfloat16=use_bfloat16)
        lags = len(weights[bias]) // size
        table = self.project(weights, layer, vectors, multiply).reshape(-1, size)
        table_rows = [
            indices[x] * lags + lag
            for lag, x in enumerate(find_lagged_indices(sizes, lags))
        ]
        sums = table[table_rows[0]]
        for lag_rows in table_rows[1:]:
            sums[len(sums) - len(lag_rows) :] += table[lag_rows]
        hidden = self._activate(sums)

        def backward(d_hidden: np.ndarray, gradients: Arrays) -> np.ndarray:
            d_sums = sums if self.use_tanh else d_hidden
            if self.use_tanh:
                elementwise.elman_backward(d_sums, sums, sums, sums, d_hidden)
            d_table = scatter_add_rows(d_sums, table_rows[0], len(table))
            for lag_rows in table_rows[1:]:
                elementwise.add_rows(
                    d_table, lag_rows, d_sums[len(sums) - len(lag_rows) :]
                )
            d_table = d_table.reshape(len(vectors), -1)
            gradients[input_] = multiply(vectors.T, d_table)
            gradients[bias] = d_table.sum(axis=0)
            return multiply(d_table, weights[input_].T)

        return hidden, backward
