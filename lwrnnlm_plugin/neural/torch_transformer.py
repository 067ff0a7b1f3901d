"""A causal Transformer's layers: pre-normalized, with linear position biases.

Attention scores fall linearly with distance (ALiBi, Press et al. 2022), at a different
slope in each head. So there is no position table, and no limit on a sentence's length.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.neural.key_value_cache import ROOT_SLOT, KeyValueCache
from lwrnnlm_plugin.neural.settings import NetworkSettings
from lwrnnlm_plugin.neural.torch_device import copy_indices
from lwrnnlm_plugin.neural.torch_encoders import (
    DeviceState,
    Dropout,
    Tensors,
    TorchEncoder,
)

# These two are part of every saved model's definition.
# Each layer attends to this many tokens at most, the current one included.
ATTENTION_SPAN = 256
_MIN_HEAD_SIZE = 32
# A step gathers at most this many cached numbers at once.
_MAX_GATHERED = {"cuda": 1 << 28, "cpu": 1 << 21}


def _normalize(values: Tensor) -> Tensor:
    return functional.layer_norm(values, values.shape[-1:])


class TransformerEncoder(TorchEncoder):
    """Transformer layers. The residual stream is float32 whatever the weights are."""

    def __init__(self, settings: NetworkSettings) -> None:
        super().__init__(settings)
        size = settings.hidden_size
        counts = range(1, max(1, size // _MIN_HEAD_SIZE) + 1)
        self.head_count = max(count for count in counts if size % count == 0)
        self._caches: dict[torch.dtype, KeyValueCache] = {}

    def _run_layers(
        self,
        weights: Tensors,
        values: Tensor,
        attend: Callable[[int, Tensor], Tensor],
        dropout: Dropout,
    ) -> Tensor:
        """``attend(layer, x)`` maps joined queries, keys and values to the outputs."""
        dtype, stream = values.dtype, _normalize(values.float())
        for layer in range(self.settings.layers):
            x = _normalize(stream).to(dtype) @ weights[f"attention_input{layer}"]
            x = attend(layer, x) @ weights[f"attention_output{layer}"]
            stream = stream + dropout(x)
            x = _normalize(stream).to(dtype) @ weights[f"feedforward_input{layer}"]
            x = functional.gelu(x) @ weights[f"feedforward_output{layer}"]
            stream = stream + dropout(x)
        return dropout(_normalize(stream).to(dtype)) @ weights["projection"]

    def _compute_bias(self, distances: Tensor, is_visible: Tensor) -> Tensor:
        """Returns (..., heads, queries, keys) biases for (queries, keys) distances."""
        heads = torch.arange(self.head_count, device=distances.device)
        slopes = torch.exp2(-6 * (heads + 0.5) / self.head_count)
        return torch.where(is_visible, -slopes[:, None, None] * distances, -torch.inf)

    def _attend(self, queries: Tensor, keys_values: Tensor, bias: Tensor) -> Tensor:
        """Takes (batch, queries, size) and (batch, keys, 2 * size)."""
        queries, keys, values = (
            x.unflatten(2, (self.head_count, -1)).transpose(1, 2)
            for x in (queries, *keys_values.chunk(2, dim=2))
        )
        scores = torch.add(bias, queries @ keys.mT, alpha=queries.shape[-1] ** -0.5)
        outputs = scores.softmax(dim=-1).to(values.dtype) @ values
        return outputs.transpose(1, 2).flatten(2)

    def _get_cache(self, entries: np.ndarray, values: Tensor) -> KeyValueCache:
        """Returns the cache for ``values``' data type, which must hold ``entries``."""
        if values.dtype not in self._caches:
            self._caches[values.dtype] = KeyValueCache(self.settings.layers, values)
        cache = self._caches[values.dtype]
        if any(entry and entry.cache is not cache for entry in entries):
            raise LwrnnlmError("This state is another model's. Begin with start().")
        return cache

    def advance(
        self, weights: Tensors, state: DeviceState, values: Tensor
    ) -> DeviceState:
        cache, size = self._get_cache(state[0], values), values.shape[1]
        entries, host_slots = cache.extend_entries(state[0], ATTENTION_SPAN)
        # Histories of similar length are gathered together, to spare the padding.
        lengths = np.count_nonzero(host_slots != ROOT_SLOT, axis=1)
        order, groups, first = np.argsort(-lengths, kind="stable"), [], 0
        while first < len(order):
            length = lengths[order[first]]
            count = max(1, _MAX_GATHERED[values.device.type] // (2 * size * length))
            rows, first = order[first : first + count], first + count
            slots = copy_indices(host_slots[rows, :length], values.device)
            distances = torch.arange(length, device=values.device)
            bias = self._compute_bias(distances, (slots != ROOT_SLOT)[:, None, None])
            groups.append((copy_indices(rows, values.device), slots, bias))

        def attend(layer: int, projected: Tensor) -> Tensor:
            stored, outputs = cache.layers[layer], torch.empty_like(values)
            for rows, slots, bias in groups:
                stored[slots[:, 0]] = projected[rows, size:]
                queries = projected[rows, None, :size]
                keys_values = functional.embedding(slots, stored)
                outputs[rows] = self._attend(queries, keys_values, bias)[:, 0]
            return outputs

        return entries, self._run_layers(weights, values, attend, lambda x: x)

    def encode_batch(
        self, weights: Tensors, values: Tensor, sizes: np.ndarray, dropout: Dropout
    ) -> Tensor:
        length, size, device = len(sizes), values.shape[1], values.device
        steps, sentences = np.nonzero(np.arange(sizes[0]) < sizes[:, None])
        indices = copy_indices(sentences * length + steps, device)
        positions, spans = torch.arange(length, device=device), []
        for first in range(0, length, ATTENTION_SPAN):
            queries = slice(first, first + ATTENTION_SPAN)
            keys = slice(max(0, first - ATTENTION_SPAN), queries.stop)
            distances = positions[queries, None] - positions[keys]
            is_visible = (distances >= 0) & (distances < ATTENTION_SPAN)
            spans.append((queries, keys, self._compute_bias(distances, is_visible)))

        def attend(layer: int, projected: Tensor) -> Tensor:
            padded = projected.new_zeros(int(sizes[0]) * length, 3 * size)
            padded = padded.index_copy(0, indices, projected).view(-1, length, 3 * size)
            outputs = [
                self._attend(padded[:, queries, :size], padded[:, keys, size:], bias)
                for queries, keys, bias in spans
            ]
            return torch.cat(outputs, dim=1).flatten(0, 1).index_select(0, indices)

        return self._run_layers(weights, values, attend, dropout)
