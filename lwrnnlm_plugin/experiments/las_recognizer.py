"""The small attention decoder in beam search."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from lwrnnlm_plugin.acoustic.outputs import Output, load_outputs
from lwrnnlm_plugin.core.checkpoints import compute_cache_key
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.experiments.las import LasNetwork, compress_frames, load_las
from lwrnnlm_plugin.experiments.lazy_model import LazyModel
from lwrnnlm_plugin.experiments.recognizers import Ctc, get_model_identity
from lwrnnlm_plugin.lm.protocol import State
from lwrnnlm_plugin.search.label_synchronous import Decoder

_FINAL_FRAME_COUNT, _MIN_FINAL_ATTENTION = 4, 0.1


class LasDecoder:
    """A :class:`Decoder` over a network in evaluation mode, and its own LM if any.

    A sentence may end only once attention is on the last few frames, or at the limit.
    Otherwise an improbable early end would outscore a long, correct sentence.

    Args:
        network: The trained network.
        log_probs: The CTC model's (frames, tokens) output for each utterance.
    """

    def __init__(self, network: LasNetwork, log_probs: Sequence[np.ndarray]) -> None:
        self._network, self.end = network, network.end
        self._inputs = [compress_frames(frames, self.end) for frames in log_probs]
        self._lengths = torch.tensor([len(frames) for frames in self._inputs])
        self.limits: Sequence[int] = (3 * self._lengths // 2 + 5).tolist()
        self._lm_state: State = ()

    def start(self) -> torch.Tensor:
        """See :class:`Decoder`."""
        self._encoded, self._state = self._network.encode(self._inputs)
        mask, self._length = self._encoded[1], 0
        first_final_frames = self._lengths[:, None] - _FINAL_FRAME_COUNT
        self._is_final_frame = torch.arange(mask.shape[1]) >= first_final_frames
        self._utterance_indices, rows = torch.arange(len(mask)), np.arange(len(mask))
        if lm := self._network.lm:
            self._lm_state = lm.start(len(rows))
        return self._score_next_tokens(rows, np.full(len(rows), self.end))

    def step(self, rows: np.ndarray, tokens: np.ndarray) -> torch.Tensor:
        """See :class:`Decoder`."""
        if lm := self._network.lm:
            self._lm_state = lm.advance(self._lm_state, rows, tokens)
        return self._score_next_tokens(rows, tokens)

    def _score_next_tokens(self, rows: np.ndarray, tokens: np.ndarray) -> torch.Tensor:
        network, index = self._network, torch.as_tensor(rows)
        self._utterance_indices = self._utterance_indices[index]
        self._state = network.attend(
            self._encoded,
            tuple(tensor[index] for tensor in self._state),
            network.embedding(torch.as_tensor(tokens)),
            self._utterance_indices,
        )
        lm_features = (
            network.compute_lm_features(self._lm_state) if network.lm else None
        )
        scores = network.compute_log_probs(self._state[0], self._state[2], lm_features)
        final_attention = self._state[3] * self._is_final_frame[self._utterance_indices]
        may_end = final_attention.sum(1) > _MIN_FINAL_ATTENTION
        self._length += 1
        may_end |= torch.tensor(self.limits)[self._utterance_indices] < self._length
        scores[~may_end, self.end] = -torch.inf
        return scores


@dataclass(frozen=True)
class Las(Ctc):
    """A decoder from :func:`train_las`, which reads each set's ``logprobs.npz``.

    Create one with :meth:`open`.

    Args:
        tokens: The CTC model's characters by id.
        model: As for :class:`Ctc`.
        path: The decoder's directory.
        swap_lm: For cold fusion, the path of an LM that replaces the decoder's own.
        version: The cache key of those files.
    """

    path: str = ""
    swap_lm: str | None = None
    version: str = ""
    _network: LazyModel[LasNetwork] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        load = partial(load_las, self.path, self.swap_lm)
        object.__setattr__(self, "_network", LazyModel(load))

    @classmethod
    def open(cls, path: PathLike, swap_lm: PathLike | None = None) -> Las:
        """Loads a decoder.

        Args:
            path: The directory that ``lwrnnlm train-las`` wrote.
            swap_lm: For cold fusion, an LM that replaces the decoder's own.
        """
        version = compute_cache_key(
            *map(get_model_identity, filter(None, [path, swap_lm]))
        )
        las = cls((), None, str(path), str(swap_lm) if swap_lm else None, version)
        object.__setattr__(las, "tokens", las._network.value.tokens)
        return las

    def get_identity(self, inputs: Sequence[Output]) -> object:
        files = self.path, self.swap_lm, self.version
        return "las", files, super().get_identity(inputs)

    def create_decoder(self, inputs: Mapping[str, Output]) -> tuple[Decoder, list[str]]:
        log_probs = load_outputs([*inputs.values()], len(self.tokens))
        return LasDecoder(self._network.value, log_probs), list(inputs)
