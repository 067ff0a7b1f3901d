"""Whisper for beam search, on the weights of a Hugging Face model.

Hugging Face's own cache holds a copy of the audio's keys and values for every
hypothesis. Here all of an utterance's hypotheses attend to one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

KeyValues = tuple[torch.Tensor, torch.Tensor]
_QUERY_BLOCK_SIZE = 250


def _split_heads(attention: Any, values: torch.Tensor) -> torch.Tensor:
    """Turns (batch, length, width) into (batch, head, length, head width)."""
    return values.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)


def _project_key_values(attention: Any, inputs: torch.Tensor) -> KeyValues:
    keys = _split_heads(attention, attention.k_proj(inputs))
    values = _split_heads(attention, attention.v_proj(inputs))
    return keys.contiguous(), values.contiguous()


def _project_queries(attention: Any, inputs: torch.Tensor) -> torch.Tensor:
    return _split_heads(attention, attention.q_proj(inputs) * attention.head_dim**-0.5)


def _attend(queries: torch.Tensor, memory: KeyValues) -> torch.Tensor:
    """Returns (batch, length, width)."""
    weights = (queries @ memory[0].transpose(2, 3)).softmax(-1)
    return (weights @ memory[1]).transpose(1, 2).flatten(2)


def _feed_forward(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    return hidden + layer.fc2(
        layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden)))
    )


def _encode(encoder: Any, features: torch.Tensor) -> torch.Tensor:
    """Runs the encoder, with blocks of queries whose weights fit the CPU cache."""
    gelu = torch.nn.functional.gelu
    hidden = gelu(encoder.conv2(gelu(encoder.conv1(features)))).transpose(1, 2)
    hidden = hidden.contiguous() + encoder.embed_positions.weight
    for layer in encoder.layers:
        attention, inputs = layer.self_attn, layer.self_attn_layer_norm(hidden)
        memory = _project_key_values(attention, inputs)
        queries = _project_queries(attention, inputs)
        attended = [
            _attend(block.contiguous(), memory)
            for block in queries.split(_QUERY_BLOCK_SIZE, 2)
        ]
        hidden = _feed_forward(
            layer, hidden + attention.out_proj(torch.cat(attended, 1))
        )
    return encoder.layer_norm(hidden)


class WhisperDecoder:
    """A :class:`Decoder` that runs the encoder once for each utterance.

    It outputs text tokens only: ids above the end token's, such as timestamps, are
    masked.

    Args:
        network: A ``WhisperForConditionalGeneration``, in evaluation mode.
        features: (utterances, mel bins, frames), from its feature extractor.
        prompt: The tokens that name the language and the task.
        limits: Each transcript's maximum length. The network's own limit also applies.
        suppressed_tokens: Tokens that are masked before the softmax.
    """

    @torch.no_grad()
    def __init__(
        self,
        network: Any,
        features: torch.Tensor,
        prompt: Sequence[int],
        limits: Sequence[int],
        suppressed_tokens: Sequence[int] = (),
    ) -> None:
        self._decoder, self._prompt = network.model.decoder, prompt
        self.end: int = network.config.eos_token_id
        max_length = network.config.max_target_positions - len(prompt)
        self.limits: Sequence[int] = [min(limit, max_length) for limit in limits]
        self._output = network.proj_out.weight[: self.end + 1]
        self._bias = self._output.new_zeros(self.end + 1)
        masked_ids = [token for token in suppressed_tokens if token < self.end]
        self._bias[masked_ids] = -torch.inf
        self._encoder_memory: list[list[KeyValues]] = []
        for utterance in features.to(self._output).split(1):
            encoded = _encode(network.model.encoder, utterance)
            layers = self._decoder.layers
            self._encoder_memory.append(
                [_project_key_values(layer.encoder_attn, encoded) for layer in layers]
            )

    def start(self) -> torch.Tensor:
        """See :class:`Decoder`."""
        self._utterance_ids = rows = np.arange(len(self._encoder_memory))
        self._past: list[KeyValues] = []
        for token in self._prompt[:-1]:
            self._run_decoder(rows, np.full(len(rows), token))
        return self.step(rows, np.full(len(rows), self._prompt[-1]))

    @torch.no_grad()
    def step(self, rows: np.ndarray, tokens: np.ndarray) -> torch.Tensor:
        """See :class:`Decoder`."""
        hidden = self._decoder.layer_norm(self._run_decoder(rows, tokens))[:, 0]
        logits = torch.nn.functional.linear(hidden, self._output, self._bias)
        return logits.float().log_softmax(-1)

    @torch.no_grad()
    def _run_decoder(self, rows: np.ndarray, tokens: np.ndarray) -> torch.Tensor:
        decoder, past, self._past = self._decoder, self._past, []
        self._utterance_ids = self._utterance_ids[rows]
        utterance_ids, sizes = np.unique(self._utterance_ids, return_counts=True)
        device = self._bias.device
        index, token_ids = torch.as_tensor(np.stack([rows, tokens]), device=device)
        position = decoder.embed_positions.weight[past[0][0].shape[2] if past else 0]
        hidden = decoder.embed_tokens(token_ids[:, None]) + position
        for depth, layer in enumerate(decoder.layers):
            attention, inputs = layer.self_attn, layer.self_attn_layer_norm(hidden)
            keys, values = _project_key_values(attention, inputs)
            if past:
                keys = torch.cat([past[depth][0].index_select(0, index), keys], 2)
                values = torch.cat([past[depth][1].index_select(0, index), values], 2)
            self._past.append((keys, values))
            attended = _attend(_project_queries(attention, inputs), (keys, values))
            hidden = hidden + attention.out_proj(attended)

            attention = layer.encoder_attn
            inputs = layer.encoder_attn_layer_norm(hidden).transpose(0, 1)
            queries = _project_queries(attention, inputs).split(sizes.tolist(), 2)
            memories = (self._encoder_memory[i][depth] for i in utterance_ids)
            attended = torch.cat(list(map(_attend, queries, memories)), 1)
            hidden = hidden + attention.out_proj(attended.transpose(0, 1))
            hidden = _feed_forward(layer, hidden)
        return hidden
