"""The interface that each file format of acoustic model implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

import numpy as np


class TransducerNetworks(Protocol):
    """A stateless transducer's decoder and joiner, on NumPy arrays.

    Attributes:
        context_size: The number of previous tokens in the decoder's input.
        vocab_size: The number of tokens, the blank included.
    """

    context_size: int
    vocab_size: int

    def run_decoder(self, contexts: np.ndarray) -> np.ndarray:
        """Maps (n, context_size) token ids to (n, joiner_dim) projected outputs."""

    def run_joiner(self, frames: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        """Maps two projected (n, joiner_dim) arrays to (n, vocab_size) logits."""


class RunSettings(NamedTuple):
    """The same-named fields of an ``AcousticModel``."""

    input: str
    sampling_rate: int
    pad_frames: int
    blank_first: bool


class Backend(ABC):
    """A loaded acoustic model.

    Attributes:
        heads: Those of ``"ctc"`` and ``"transducer"`` that it has, in that order.
    """

    heads: tuple[str, ...] = ("ctc",)

    @abstractmethod
    def run(
        self, cut: Any, head: str, settings: RunSettings
    ) -> tuple[np.ndarray, float]:
        """Returns a row for each frame, and the seconds that the rows cover.

        The rows are CTC logits, or a transducer's projected encoder output.
        """

    @abstractmethod
    def get_unused_settings(self, head: str, model_input: str) -> dict[str, str]:
        """Maps each parameter that has no effect with ``head`` to the reason."""


# Completes "`pad_frames` has no effect ...".
UNPADDED_CTC = {"pad_frames": "with a non-streaming CTC model"}


def get_input_conflict(model_input: str, required_input: str) -> dict[str, str]:
    """Lists ``input`` as unused if it contradicts ``required_input``."""
    if model_input in ("auto", required_input):
        return {}
    return {"input": f"with this model, whose input is {required_input}"}


def compute_log_softmax(logits: np.ndarray) -> np.ndarray:
    """Returns log-probabilities over the last axis."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
