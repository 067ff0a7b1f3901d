"""Recurrent encoders: LSTM and Elman layers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from lwrnnlm_plugin.lm.protocol import State
from lwrnnlm_plugin.neural.encoder import (
    Arrays,
    Backward,
    CpuEncoder,
    get_layer_names,
    scatter_add_rows,
)
from lwrnnlm_plugin.neural.matmul import matmul, matmul_for_training, prepare_operand
from lwrnnlm_plugin.neural.settings import NetworkSettings


@dataclass(frozen=True)
class Recurrent(CpuEncoder):
    """Stacked recurrent layers on a CPU.

    Attributes:
        parts: Arrays of state in a layer: its cells if it has any, then its output.
        cell: The element-wise part of a step.
        cell_backward: Its gradient.
    """

    parts: int
    cell: Callable[..., None]
    cell_backward: Callable[..., None]

    def shapes(self, settings: NetworkSettings) -> dict[str, tuple[int, ...]]:
        matrix = settings.hidden_size, len(self.gate_biases) * settings.hidden_size
        shapes: dict[str, tuple[int, ...]] = {}
        for layer in range(settings.layers):
            shapes.update(
                zip(get_layer_names(layer), (matrix, matrix, matrix[1:]), strict=True)
            )
        return shapes

    def count_state_arrays(self, settings: NetworkSettings) -> int:
        return self.parts * settings.layers

    def advance(
        self, weights: Arrays, state: State, rows: np.ndarray, gates: np.ndarray
    ) -> State:
        # Siblings share their parent's product. Sampling has no siblings.
        parents, children = rows, None
        if not (rows[1:] > rows[:-1]).all():
            parents, children = np.unique(rows, return_inverse=True)
        uses_all_rows = children is None and len(rows) == len(state[0])
        new: list[np.ndarray] = []
        for layer in range(len(state) // self.parts):
            recurrent = weights[get_layer_names(layer)[1]]
            old = state[layer * self.parts : (layer + 1) * self.parts]
            if layer:
                gates = self.project(weights, layer, new[-1])
            if len(parents) == len(rows):
                matmul(old[-1] if uses_all_rows else old[-1][rows], recurrent, gates)
            else:
                gates += matmul(old[-1][parents], recurrent)[children]
            cells = old[0] if uses_all_rows else old[0][rows]
            new += [np.empty_like(cells) for _ in old]
            self.cell(gates, cells, new[-self.parts], new[-1])
        return tuple(new)

    def forward(
        self,
        weights: Arrays,
        layer: int,
        sizes: np.ndarray,
        vectors: np.ndarray,
        indices: np.ndarray,
        use_bfloat16: bool,
    ) -> tuple[np.ndarray, Backward]:
        names, multiply = (
            get_layer_names(layer),
            partial(matmul_for_training, use_bfloat16=use_bfloat16),
        )
        input_, recurrent = (weights[name] for name in names[:2])
        gates = self.project(weights, layer, vectors, multiply)[indices]
        cells, hidden = np.empty((2, len(gates), len(recurrent)), np.float32)
        edges = [0, *np.cumsum(sizes).tolist()]
        steps = [slice(*span) for span in pairwise(edges)]
        # Each later step, beside the same sentences' rows in the step before.
        step_pairs = [
            (
                current,
                slice(previous.start, previous.start + current.stop - current.start),
            )
            for previous, current in pairwise(steps)
        ]
        first, zeros = steps[0], np.zeros_like(cells[steps[0]])
        self.cell(gates[first], zeros, cells[first], hidden[first])
        factor = prepare_operand(recurrent, use_bfloat16)
        for current, previous in step_pairs:
            multiply(hidden[previous], factor, gates[current])
            self.cell(gates[current], cells[previous], cells[current], hidden[current])
        previous_hidden = hidden[
            np.arange(first.stop, len(gates)) - np.repeat(sizes[:-1], sizes[1:])
        ]

        def backward(d_hidden: np.ndarray, gradients: Arrays) -> np.ndarray:
            # From here on, ``gates`` turns into its own gradient, last step first.
            d_cells, transposed = (
                np.zeros_like(zeros),
                prepare_operand(recurrent.T, use_bfloat16),
            )
            for current, previous in reversed(step_pairs):
                self.cell_backward(
                    gates[current],
                    cells[previous],
                    cells[current],
                    d_cells,
                    d_hidden[current],
                )
                multiply(gates[current], transposed, d_hidden[previous])
            self.cell_backward(
                gates[first], zeros, cells[first], d_cells, d_hidden[first]
            )
            d_sums = scatter_add_rows(gates, indices, len(vectors))
            gradients[names[0]] = multiply(vectors.T, d_sums)
            gradients[names[1]] = multiply(previous_hidden.T, gates[first.stop :])
            gradients[names[2]] = d_sums.sum(axis=0)
            return multiply(d_sums, input_.T)

        return hidden, backward
