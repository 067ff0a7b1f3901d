"""The Transformer's weights and state. Its layers are in :mod:`torch_transformer`."""

from dataclasses import dataclass

import numpy as np

from lwrnnlm_plugin.lm.protocol import State
from lwrnnlm_plugin.neural.encoder import Encoder
from lwrnnlm_plugin.neural.settings import NetworkSettings


@dataclass(frozen=True)
class Transformer(Encoder):
    """A causal Transformer.

    A state is an object array with each row's latest key-value cache entry, and then
    the output.
    """

    def shapes(self, settings: NetworkSettings) -> dict[str, tuple[int, ...]]:
        size = settings.hidden_size
        shapes: dict[str, tuple[int, ...]] = {"projection": (size, size)}
        for layer in range(settings.layers):
            shapes |= {
                f"attention_input{layer}": (size, 3 * size),
                f"attention_output{layer}": (size, size),
                f"feedforward_input{layer}": (size, 4 * size),
                f"feedforward_output{layer}": (4 * size, size),
            }
        return shapes

    def create_initial_state(self, settings: NetworkSettings) -> State:
        return np.full(1, None), np.zeros((1, settings.hidden_size), np.float32)
