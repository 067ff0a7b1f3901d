"""Recurrent and window layers in torch."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lwrnnlm_plugin.neural.encoder import get_layer_names
from lwrnnlm_plugin.neural.feedforward import find_lagged_indices
from lwrnnlm_plugin.neural.settings import NetworkSettings
from lwrnnlm_plugin.neural.torch_device import copy_indices

Tensors = dict[str, Tensor]
Dropout = Callable[[Tensor], Tensor]
# Like a ``State``, with tensors for its numeric arrays.
DeviceState = tuple[Any, ...]


class TorchEncoder(ABC):
    """An architecture's layers. Results have the data type of the weights given.

    Attributes:
        half_dtype: The data type of mixed-precision training.
    """

    half_dtype = torch.bfloat16

    def __init__(self, settings: NetworkSettings) -> None:
        self.settings = settings

    @abstractmethod
    def advance(
        self, weights: Tensors, state: DeviceState, values: Tensor
    ) -> DeviceState:
        """Returns the states after each has read its row of ``values``."""

    @abstractmethod
    def encode_batch(
        self, weights: Tensors, values: Tensor, sizes: np.ndarray, dropout: Dropout
    ) -> Tensor:
        """Returns the output for each token of a ``Batch`` with steps of ``sizes``."""


class RecurrentEncoder(TorchEncoder):
    """LSTM or Elman layers, on torch's fused kernels and cuDNN."""

    # Not every supported torch has bfloat16 kernels for recurrent layers.
    half_dtype = torch.float16

    def _get_parameters(self, weights: Tensors, layer: int) -> list[Tensor]:
        """Returns a layer's weights as torch orders and shapes them."""
        input_, recurrent, bias = (weights[name] for name in get_layer_names(layer))
        return [input_.T, recurrent.T, bias, torch.zeros_like(bias)]

    def advance(
        self, weights: Tensors, state: DeviceState, values: Tensor
    ) -> DeviceState:
        result: list[Tensor] = []
        for layer in range(self.settings.layers):
            parameters = self._get_parameters(weights, layer)
            if self.settings.architecture == "lstm":
                cells, hidden = state[2 * layer : 2 * layer + 2]
                values, cells = torch.lstm_cell(values, [hidden, cells], *parameters)
                result.append(cells)
            else:
                values = torch.rnn_tanh_cell(values, state[layer], *parameters)
            result.append(values)
        return tuple(result)

    def encode_batch(
        self, weights: Tensors, values: Tensor, sizes: np.ndarray, dropout: Dropout
    ) -> Tensor:
        zeros = values.new_zeros(1, int(sizes[0]), values.shape[1])
        is_lstm = self.settings.architecture == "lstm"
        run_layer: Any = torch.lstm if is_lstm else torch.rnn_tanh
        inputs = torch.from_numpy(sizes).long(), [zeros, zeros] if is_lstm else zeros
        for layer in range(self.settings.layers):
            parameters = [x.contiguous() for x in self._get_parameters(weights, layer)]
            # With biases, one layer, no dropout, in training, in one direction.
            options = parameters, True, 1, 0.0, True, False
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "RNN module weights are not part")
                values = dropout(run_layer(values, *inputs, *options)[0])
        return values


class WindowEncoder(TorchEncoder):
    """Feed-forward or factorised layers, with the state of ``FeedForward``."""

    def _activate(self, sums: Tensor) -> Tensor:
        return sums if self.settings.architecture == "factorised" else sums.tanh()

    def _project(self, weights: Tensors, layer: int, values: Tensor) -> list[Tensor]:
        """Returns what ``values`` add at each position of a window."""
        input_, _, bias = get_layer_names(layer)
        sums = values @ weights[input_] + weights[bias]
        return list(sums.split(values.shape[1], dim=1))

    def advance(
        self, weights: Tensors, state: DeviceState, values: Tensor
    ) -> DeviceState:
        sums = self._project(weights, 0, values)
        sums[:-1] = [x + pending for x, pending in zip(sums, state[:-1], strict=False)]
        values = self._activate(sums[0])
        for layer in range(1, self.settings.layers):
            values = self._activate(self._project(weights, layer, values)[0])
        return tuple(x.contiguous() for x in (*sums[1:], values))

    def encode_batch(
        self, weights: Tensors, values: Tensor, sizes: np.ndarray, dropout: Dropout
    ) -> Tensor:
        for layer in range(self.settings.layers):
            parts = self._project(weights, layer, values)
            sums = torch.zeros_like(values)
            for part, indices in zip(
                parts, find_lagged_indices(sizes, len(parts)), strict=False
            ):
                sums[len(sums) - len(indices) :] += part[
                    copy_indices(indices, values.device)
                ]
            values = dropout(self._activate(sums))
        return values
