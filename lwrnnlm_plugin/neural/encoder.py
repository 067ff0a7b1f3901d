"""Encoders: the part of a network between word embeddings and the output layer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lwrnnlm_plugin.lm.protocol import State
from lwrnnlm_plugin.neural import elementwise
from lwrnnlm_plugin.neural.matmul import matmul
from lwrnnlm_plugin.neural.settings import NetworkSettings

Arrays = dict[str, np.ndarray]
# Takes the gradient of a result, stores those of weights, and returns the input's.
Backward = Callable[[np.ndarray, Arrays], np.ndarray]


def get_layer_names(layer: int) -> tuple[str, str, str]:
    """Names a layer's weights: gates = x @ input + h @ recurrent + bias."""
    return f"input{layer}", f"recurrent{layer}", f"bias{layer}"


def scatter_add_rows(values: np.ndarray, indices: np.ndarray, count: int) -> np.ndarray:
    """Returns ``count`` rows, each the sum of the ``values`` with its index."""
    totals = np.zeros((count, values.shape[1]), np.float32)
    elementwise.add_rows(totals, indices, values)
    return totals


@dataclass(frozen=True)
class Encoder(ABC):
    """An architecture's layers. The output layer reads the last array of its state.

    Attributes:
        gate_biases: The initial bias of each of a unit's gates.
        learning_rate_scale: Multiplies the learning rate for these weights.
    """

    gate_biases: tuple[int, ...]
    learning_rate_scale: float

    @abstractmethod
    def shapes(self, settings: NetworkSettings) -> dict[str, tuple[int, ...]]:
        """Returns the name and shape of each weight."""

    @abstractmethod
    def create_initial_state(self, settings: NetworkSettings) -> State:
        """Returns the one state that comes before ``<s>``."""


@dataclass(frozen=True)
class CpuEncoder(Encoder):
    """An architecture that also has compiled CPU kernels, and so needs no torch."""

    @abstractmethod
    def count_state_arrays(self, settings: NetworkSettings) -> int:
        """Returns how many (batch, hidden size) arrays make a state."""

    def create_initial_state(self, settings: NetworkSettings) -> State:
        zeros = np.zeros((1, settings.hidden_size), np.float32)
        return (zeros,) * self.count_state_arrays(settings)

    def project(
        self,
        weights: Arrays,
        layer: int,
        vectors: np.ndarray,
        multiply: Callable[..., np.ndarray] = matmul,
    ) -> np.ndarray:
        """Returns the part of a layer's gates that does not depend on its state."""
        input_, _, bias = get_layer_names(layer)
        biases = np.tile(weights[bias], (len(vectors), 1))
        return multiply(vectors, weights[input_], biases)

    @abstractmethod
    def advance(
        self, weights: Arrays, state: State, rows: np.ndarray, gates: np.ndarray
    ) -> State:
        """Returns the given rows of a state, after each reads its projected input."""

    @abstractmethod
    def forward(
        self,
        weights: Arrays,
        layer: int,
        sizes: np.ndarray,
        vectors: np.ndarray,
        indices: np.ndarray,
        use_bfloat16: bool,
    ) -> tuple[np.ndarray, Backward]:
        """Runs one layer over a training batch with steps of the given sizes.

        The input is distinct ``vectors`` and the ``indices`` that index them, so that
        a repeated word is multiplied only once. ``use_bfloat16`` allows products in
        bfloat16.
        """
