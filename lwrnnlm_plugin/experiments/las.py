"""A small listen-attend-spell decoder, whose frozen encoder is a CTC model's output."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from lwrnnlm_plugin.core.errors import LwrnnlmError, create_file_error
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.core.storage import Record, read_record, write_record
from lwrnnlm_plugin.experiments.las_settings import LasSettings
from lwrnnlm_plugin.integrations.fusion_layers import ColdFusion, DeepFusion, FrozenLm
from lwrnnlm_plugin.lm.loading import as_model, deserialize_model
from lwrnnlm_plugin.lm.protocol import LanguageModel, State
from lwrnnlm_plugin.text.symbol_table import SymbolTable
from lwrnnlm_plugin.text.vocabulary import Vocabulary

_BLANK_THRESHOLD, _LOG_PROB_RANGE = 0.98, 12.0
# The initial logits of shifting the attention by 0 to 3 frames.
_SHIFT_LOGITS = (0.0, 3.0, 0.5, -1.0)
_ATTENTION_FLOOR = 1e-8

# The LSTM's hidden and cell states, the context vector, and the attention weights.
DecoderState = tuple[torch.Tensor, ...]
# The encoder's (batch, frames, size) output, and a mask that is -inf on its padding.
EncoderOutput = tuple[torch.Tensor, torch.Tensor]


def compress_frames(log_probs: np.ndarray, blank_id: int = 0) -> torch.Tensor:
    """Returns the encoder's input: about one frame for each spoken token.

    Frames with a high blank probability are removed, and each run of frames with one
    best token is max-pooled. A blank frame is added at each end. An output frame holds
    the probabilities, and their logs scaled to [0, 1].
    """
    frames = torch.from_numpy(log_probs).float().log_softmax(1).numpy()
    is_blank = frames[:, blank_id] > np.log(_BLANK_THRESHOLD)
    best_tokens = np.where(is_blank, -1, frames.argmax(1))
    starts = np.flatnonzero(np.diff(best_tokens, prepend=-2))
    runs = np.maximum.reduceat(frames, starts)[~is_blank[starts]]
    boundary = np.where(np.arange(frames.shape[1]) == blank_id, 0, -np.inf)[None]
    pooled = np.concatenate([boundary, runs, boundary], dtype=np.float32)
    compressed = torch.from_numpy(pooled)
    return torch.cat([compressed.exp(), (1 + compressed / _LOG_PROB_RANGE).relu()], 1)


def _multiply_by_utterance(
    rows: torch.Tensor, matrices: torch.Tensor, utterance_indices: torch.Tensor | None
) -> torch.Tensor:
    """Multiplies each row by its utterance's matrix, without copying the matrices."""
    if utterance_indices is None:
        return (rows[:, None] @ matrices)[:, 0]
    first_rows = torch.searchsorted(utterance_indices, utterance_indices)
    beam_indices = torch.arange(len(rows)) - first_rows
    beams = rows.new_zeros(len(matrices), int(beam_indices.max()) + 1, rows.shape[1])
    beams[utterance_indices, beam_indices] = rows
    return (beams @ matrices)[utterance_indices, beam_indices]


class LasNetwork(nn.Module):
    """A convolutional encoder, forward attention, and an LSTM decoder.

    The attention weights are those of the previous step, shifted by 0 to 3 frames as
    the LSTM predicts, times content-based weights. An hour of speech suffices to learn
    that alignment.

    Args:
        tokens: The CTC model's characters by id.
        settings: The size and the kind of fusion.
        lm: For deep or cold fusion, the frozen LM.

    Attributes:
        end: The blank's id, which starts and ends a sentence.
        history: Each epoch's ``train`` and ``valid`` loss, in nats per token.
    """

    def __init__(
        self,
        tokens: Sequence[str],
        settings: LasSettings,
        lm: LanguageModel | PathLike | None = None,
    ) -> None:
        super().__init__()
        if (lm is None) != (settings.fusion == "none"):
            raise LwrnnlmError(
                f"`fusion` is {settings.fusion!r}. Deep and cold fusion, and only "
                "they, take an `lm`."
            )
        self.tokens, self.settings = tuple(tokens), settings
        self.end = SymbolTable(tokens).blank_id
        self.history: list[dict[str, float]] = []
        size, half_size = settings.hidden_size, settings.hidden_size // 2
        self.encoder = nn.Conv1d(2 * len(tokens), half_size, 3, padding=1)
        self.embedding = nn.Embedding(len(tokens), half_size)
        self.cell = nn.LSTMCell(2 * half_size, size)
        self.attention = nn.Linear(size, half_size + len(_SHIFT_LOGITS))
        self.attention.bias.data[half_size:] = torch.tensor(_SHIFT_LOGITS)
        self.dropout = nn.Dropout(settings.dropout)
        self.lm = None if lm is None else FrozenLm(lm, tokens, self.end)
        self.fusion: DeepFusion | ColdFusion | None = None
        if self.lm and settings.fusion == "deep":
            self.fusion = DeepFusion(self.lm.hidden(self.lm.start(1)).shape[1])
        elif self.lm:
            self.fusion = ColdFusion(size + half_size, len(tokens), half_size)
        extra_size = self.fusion.extra_size if self.fusion else 0
        self.output_hidden = nn.Linear(size + half_size + extra_size, size)
        self.output = nn.Linear(size, len(tokens))

    def compute_lm_features(self, state: State) -> torch.Tensor:
        """Returns the fusion layer's input: the LM's hidden states or its logits."""
        if self.lm is None:
            raise LwrnnlmError("This decoder has no LM.")
        is_deep = self.settings.fusion == "deep"
        return self.lm.hidden(state) if is_deep else self.lm.logits(state)

    def encode(
        self, inputs: Sequence[torch.Tensor]
    ) -> tuple[EncoderOutput, DecoderState]:
        """Returns the encoding of compressed frames, and the initial decoder state."""
        frames = pad_sequence(list(inputs), batch_first=True)
        values = self.encoder(frames.transpose(1, 2)).tanh().transpose(1, 2)
        padding = [torch.zeros(len(utterance)) for utterance in inputs]
        mask = pad_sequence(padding, batch_first=True, padding_value=-torch.inf)
        hidden = torch.zeros(len(inputs), self.settings.hidden_size)
        weights = torch.eye(1, mask.shape[1]).expand_as(mask)
        return (values.contiguous(), mask), (hidden, hidden, values[:, 0], weights)

    def attend(
        self,
        encoded: EncoderOutput,
        state: DecoderState,
        embedded: torch.Tensor,
        utterance_indices: torch.Tensor | None = None,
    ) -> DecoderState:
        """Consumes one embedded token, and updates the attention.

        ``utterance_indices`` is sorted, and maps rows to utterances. If it is None,
        each utterance has one row.
        """
        (values, mask), shift_count = encoded, len(_SHIFT_LOGITS)
        hidden, cells = self.cell(torch.cat([embedded, state[2]], 1), state[:2])
        query_size = values.shape[2]
        query, shift_logits = self.attention(hidden).split([query_size, shift_count], 1)
        padded = nn.functional.pad(state[3], (shift_count - 1, 0))
        previous = padded.unfold(1, shift_count, 1)
        shifted = (previous * shift_logits.softmax(1).flip(1)[:, None]).sum(2)
        keys = values.transpose(1, 2)
        logits = (
            _multiply_by_utterance(query, keys, utterance_indices) / query_size**0.5
        )
        mask = mask if utterance_indices is None else mask[utterance_indices]
        weights = (logits + (shifted + _ATTENTION_FLOOR).log() + mask).softmax(1)
        context = _multiply_by_utterance(weights, values, utterance_indices)
        return hidden, cells, context, weights

    def compute_log_probs(
        self,
        hidden: torch.Tensor,
        context: torch.Tensor,
        lm_features: torch.Tensor | None,
    ) -> torch.Tensor:
        """Returns the next token's log probabilities."""
        state = torch.cat([hidden, context], -1)
        if self.fusion:
            state = self.fusion(state, lm_features)
        logits = self.output(self.output_hidden(self.dropout(state)).relu())
        return logits.log_softmax(-1)

    def forward(
        self,
        inputs: Sequence[torch.Tensor],
        targets: Sequence[torch.Tensor],
        lm_features: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Returns the log probability of each target, which includes the end token."""
        padded = pad_sequence(list(targets), batch_first=True, padding_value=-1)
        tokens = padded.clamp(min=0)
        previous = nn.functional.pad(tokens[:, :-1], (1, 0), value=self.end)
        (encoded, state), steps = self.encode(inputs), []
        for embedded in self.dropout(self.embedding(previous)).unbind(1):
            steps.append(state := self.attend(encoded, state, embedded))
        hidden = torch.stack([step[0] for step in steps], 1)
        context = torch.stack([step[2] for step in steps], 1)
        scores = self.compute_log_probs(hidden, context, lm_features)
        target_scores = scores.gather(2, tokens[..., None])[..., 0]
        return (target_scores * (padded >= 0)).sum(1)

    @track_inputs("self")
    def save(self, path: PathLike) -> None:
        """Writes a model directory, which includes the LM."""
        settings = self.settings.to_dict()
        settings |= {"tokens": self.tokens, "history": self.history}
        parameters = self.get_stored_parameters().items()
        arrays = {key: parameter.detach().numpy() for key, parameter in parameters}
        record = Record("las", settings, arrays)
        if self.lm:
            model = self.lm.model
            record.parts = {"lm": model.to_record(), "words": model.vocab.to_record()}
        write_record(path, record)

    def get_stored_parameters(self) -> dict[str, torch.Tensor]:
        """Returns every parameter, by its key in a model directory."""
        layers: dict[str, nn.Module] = {
            "listener": self.encoder,
            "embedding": self.embedding,
            "cell": self.cell,
            "attention": self.attention,
        }
        if self.fusion:
            if isinstance(self.fusion, ColdFusion):
                layers["fusion.project"] = self.fusion.project
            layers["fusion.gate"] = self.fusion.gate
        layers |= {"mixer": self.output_hidden, "output": self.output}
        return {
            key: parameter
            for prefix, layer in layers.items()
            for key, parameter in layer.named_parameters(prefix)
        }


def load_las(
    path: PathLike, swap_lm: LanguageModel | PathLike | None = None
) -> LasNetwork:
    """Loads a decoder that :func:`train_las` trained.

    Args:
        path: The decoder's directory.
        swap_lm: For cold fusion, any LM of the decoder's tokens to replace its own.

    Returns:
        The network, in evaluation mode.
    """
    if (record := read_record(path)).kind != "las":
        raise create_file_error(
            path, None, "this is no decoder. Give one from train-las."
        )
    settings, lm = LasSettings.from_dict(record.settings), None
    if swap_lm is not None:
        if settings.fusion != "cold":
            message = "only cold fusion can change its LM. Remove `swap_lm`."
            raise create_file_error(path, None, message)
        lm = as_model(swap_lm)
    elif "lm" in record.parts:
        vocab = Vocabulary.from_record(record.parts["words"])
        lm = deserialize_model(record.parts["lm"], vocab)
    network = LasNetwork(record.settings["tokens"], settings, lm)
    for key, parameter in network.get_stored_parameters().items():
        parameter.data.copy_(torch.tensor(record.arrays[key]).view_as(parameter))
    network.history = record.settings["history"]
    return network.eval()
