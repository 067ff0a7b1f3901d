"""The decoder and joiner of a stateless transducer, and its greedy search."""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from lwrnnlm_plugin.acoustic.backend import compute_log_softmax
from lwrnnlm_plugin.acoustic.model import AcousticModel
from lwrnnlm_plugin.core.errors import create_file_error

# icefall's decoders embed this id as a zero vector, as they pad in training.
_NO_TOKEN = -1


class Joiner:
    """Scores the next token, given an encoder frame and the last few tokens.

    It runs on the CPU, takes and returns NumPy arrays, and does not keep the encoder.

    Attributes:
        context_size: The number of previous tokens in the decoder's input.
        vocab_size: The number of tokens, the blank included.
    """

    def __init__(self, model: AcousticModel) -> None:
        self._name, self._networks = model.name, model.load_transducer_networks()
        self.context_size = self._networks.context_size
        self.vocab_size = self._networks.vocab_size
        self._frame_width = self.predict(np.zeros((1, self.context_size), int)).shape[1]
        self._masks_padding = self._probe_padding()

    def _probe_padding(self) -> bool:
        """Returns whether the decoder masks the id -1.

        An older TorchScript decoder raises on it. An older or traced ONNX decoder
        reads it as the last token.
        """
        contexts = np.full((2, self.context_size), self.vocab_size - 1)
        contexts[0, :-1] = _NO_TOKEN
        try:
            padded, wrapped = self.predict(contexts)
        except (IndexError, RuntimeError):
            return False
        return not np.allclose(padded, wrapped, rtol=0, atol=1e-6)

    def predict(self, contexts: np.ndarray) -> np.ndarray:
        """Returns the decoder's (n, width) output for (n, context_size) tokens."""
        return self._networks.run_decoder(contexts)

    def log_probs(self, frames: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        """Joins (n, width) projected encoder frames with predictions."""
        if frames.shape[1] != self._frame_width:
            raise create_file_error(
                self._name,
                None,
                f"the encoder's output has {frames.shape[1]} dimensions, and the "
                f"decoder's has {self._frame_width}. Use the three files of one run of "
                "icefall's export-onnx.py, which includes the joiner's projections.",
            )
        return compute_log_softmax(self._networks.run_joiner(frames, predictions))

    def decode_greedy(
        self,
        encoded: np.ndarray,
        blank_id: int = 0,
        skipped_ids: Container[int | None] = (),
    ) -> list[int]:
        """Returns what icefall's ``greedy_search_batch`` emits.

        Args:
            encoded: The projected encoder output, with shape (frames, width).
            blank_id: The blank, which also starts the decoder's context.
            skipped_ids: Tokens that count as blanks, as ``<unk>`` does in icefall.
        """
        padding_id = _NO_TOKEN if self._masks_padding else blank_id
        tokens, prediction = [padding_id] * (self.context_size - 1) + [blank_id], None
        for frame in encoded:
            if prediction is None:
                prediction = self.predict(np.array([tokens[-self.context_size :]]))
            token = int(self.log_probs(frame[None], prediction).argmax())
            if token != blank_id and token not in skipped_ids:
                tokens.append(token)
                prediction = None
        return tokens[self.context_size :]
