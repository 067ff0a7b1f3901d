"""CTC as a label-synchronous decoder, through prefix probabilities.

Let ψ(h) be the probability that the transcript begins with h. Then token c follows h
with probability ψ(hc) / ψ(h), and the rest of the mass is that of ending at h.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from lwrnnlm_plugin.core.arrays import compute_row_splits, validate_ids
from lwrnnlm_plugin.core.errors import check_range
from lwrnnlm_plugin.core.jit import kernel

# Relative to the prefix probability. Smaller values become 0, to avoid denormals.
_MIN_PROBABILITY = 1e-150


@kernel
def _advance_forward(
    frames: np.ndarray,
    spans: np.ndarray,
    forward: np.ndarray,
    rows: np.ndarray,
    is_repeat: np.ndarray,
    tokens: np.ndarray,
    token_probs: np.ndarray,
    blank_id: int,
) -> np.ndarray:
    """Returns each row's forward variables after its token, divided by the new ψ.

    Their shape is (rows, frames + 1, 2), for paths that end in a blank or a token.
    """
    new_forward = np.zeros((len(rows), forward.shape[1], 2))
    for i in range(len(rows)):
        old, new = forward[rows[i]], new_forward[i]
        for t in range(spans[i, 1] - spans[i, 0]):
            frame = frames[spans[i, 0] + t]
            entering = (old[t, 0] + (0.0 if is_repeat[i] else old[t, 1])) / token_probs[
                i
            ]
            blank = (new[t, 0] + new[t, 1]) * frame[blank_id]
            token = (new[t, 1] + entering) * frame[tokens[i]]
            new[t + 1, 0] = blank if blank > _MIN_PROBABILITY else 0.0
            new[t + 1, 1] = token if token > _MIN_PROBABILITY else 0.0
    return new_forward


@kernel
def _compute_token_probs(
    frames: np.ndarray,
    spans: np.ndarray,
    forward: np.ndarray,
    last_tokens: np.ndarray,
    blank_id: int,
) -> np.ndarray:
    """Returns each row's probabilities of the next token, and of the end as a blank."""
    token_probs = np.zeros((len(spans), frames.shape[1]))
    for i in range(len(spans)):
        length, repeat_prob, row = spans[i, 1] - spans[i, 0], 0.0, token_probs[i]
        for t in range(length):
            mass, frame = forward[i, t, 0] + forward[i, t, 1], frames[spans[i, 0] + t]
            if mass > 0:
                for token in range(len(row)):
                    row[token] += mass * frame[token]
                repeat_prob += forward[i, t, 0] * frame[last_tokens[i]]
        row[last_tokens[i]] = repeat_prob
        row[blank_id] = forward[i, length, 0] + forward[i, length, 1]
    return token_probs


class CtcDecoder:
    """A :class:`Decoder` that sums over all alignments. The blank's id ends a sentence.

    Args:
        log_probs: A (frames, tokens) array for each utterance.
        blank_id: The blank's column.
    """

    end: int = 0

    def __init__(self, log_probs: Sequence[np.ndarray], blank_id: int = 0) -> None:
        check_range("`blank_id`", blank_id, 0, log_probs[0].shape[1] - 1)
        self.end = blank_id
        self.limits: Sequence[int] = [len(array) for array in log_probs]
        joined = torch.from_numpy(np.concatenate(log_probs, dtype=np.float64))
        self._frames = joined.softmax(1).numpy()
        splits = compute_row_splits(np.array(self.limits)).astype(np.int64)
        self._utterance_spans = np.column_stack([splits[:-1], splits[1:]])

    def start(self) -> torch.Tensor:
        """Returns the first token's log probabilities, a row for each utterance."""
        self._spans = self._utterance_spans
        self._forward = np.zeros((len(self._spans), max(self.limits) + 1, 2))
        for row, (start, stop) in zip(self._forward, self._spans, strict=True):
            row[: stop - start + 1, 0] = np.cumprod(
                [1, *self._frames[start:stop, self.end]]
            )
        return self._compute_log_probs(np.full(len(self._spans), self.end, np.int32))

    def step(self, rows: np.ndarray, tokens: np.ndarray) -> torch.Tensor:
        """Appends a token to some hypotheses, and returns the next log probabilities.

        Args:
            rows: Indices into the previous result.
            tokens: The token id to append to each.
        """
        rows = validate_ids(rows, len(self._spans))
        tokens = validate_ids(tokens, self._frames.shape[1], len(rows))
        self._spans = self._spans[rows]
        self._forward = _advance_forward(
            self._frames,
            self._spans,
            self._forward,
            rows,
            self._last_tokens[rows] == tokens,
            tokens,
            self._token_probs[rows, tokens],
            self.end,
        )
        return self._compute_log_probs(tokens)

    def _compute_log_probs(self, last_tokens: np.ndarray) -> torch.Tensor:
        self._last_tokens = last_tokens
        self._token_probs = _compute_token_probs(
            self._frames, self._spans, self._forward, last_tokens, self.end
        )
        self._token_probs[self._token_probs < _MIN_PROBABILITY] = 0
        return torch.from_numpy(self._token_probs).log()
