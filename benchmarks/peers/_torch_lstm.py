"""The usual torch LSTM language model: padded batches, and all logits at each step."""

import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

END_ID, PADDING_ID = 1, -100
_STREAMS = 256


class Lstm(torch.nn.Module):
    """One layer, with tied embeddings."""

    def __init__(self, words: int, size: int, dropout: float = 0.25) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(words, size)
        self.lstm = torch.nn.LSTM(size, size, batch_first=True)
        self.output = torch.nn.Linear(size, words)
        self.embedding.weight = self.output.weight
        self.dropout = torch.nn.Dropout(dropout)

    def forward(self, x: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        hidden, state = self.lstm(self.dropout(self.embedding(x)), state)
        return self.output(self.dropout(hidden)), state

    def losses(self, sentences: list[Tensor]) -> Tensor:
        """Returns each sentence's summed loss."""
        return self.compute_losses(pad_sequence(sentences, True, PADDING_ID))

    def compute_losses(self, y: Tensor) -> Tensor:
        """Returns the summed loss of each row of padded targets."""
        logits = self(functional.pad(y[:, :-1].clamp(min=0), (1, 0), value=END_ID))[0]
        losses = functional.cross_entropy(
            logits.flatten(0, 1), y.flatten(), reduction="none"
        )
        return losses.view(y.shape).sum(dim=1, dtype=torch.float32)


def _batches(sentences: list[Tensor], size: int) -> Iterator[list[Tensor]]:
    """Yields sentences of like length together, in a random order."""
    ordered = sorted(sentences, key=len)
    for index in torch.randperm(math.ceil(len(ordered) / size)).tolist():
        yield ordered[index * size :][:size]


def encode_texts(*paths: str) -> tuple[int, list[list[list[int]]]]:
    """Returns the vocabulary's size, and each file's sentences with their ends."""
    ids = {"<s>": 0, "</s>": END_ID}
    texts = [
        [
            [*(ids.setdefault(x, len(ids)) for x in line.split()), END_ID]
            for line in Path(path).read_text("utf-8").splitlines()
        ]
        for path in paths
    ]
    return len(ids), texts


def train(text: str, valid: str, size: int, epochs: int, started: float) -> Any:
    """Trains with Adam. Returns each epoch's perplexity, and the seconds until then."""
    torch.manual_seed(0)
    word_count, texts = encode_texts(text, valid)
    training, held_out = (list(map(torch.tensor, x)) for x in texts)
    model, history = Lstm(word_count, size), []
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(epochs):
        model.train()
        for batch in _batches(training, 32):
            optimizer.zero_grad()
            (model.losses(batch).sum() / sum(map(len, batch))).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
            optimizer.step()
        model.eval()
        with torch.no_grad():
            loss = sum(model.losses(x).sum().item() for x in _batches(held_out, 32))
        history.append(
            (math.exp(loss / sum(map(len, held_out))), time.time() - started)
        )
    return history


def load_lstm(path: str) -> Lstm:
    """Opens saved weights for inference."""
    weights = torch.load(path)
    model = Lstm(*weights["output.weight"].shape)
    model.embedding.weight = torch.nn.Parameter(weights["embedding.weight"])
    model.load_state_dict(weights)
    return model.eval().requires_grad_(False)


def sample(path: str, words: int) -> float:
    """Draws so many tokens in streams, and returns their mean log probability."""
    torch.manual_seed(0)
    model, x, state = load_lstm(path), torch.full((_STREAMS, 1), END_ID), None
    drawn, total = 0, 0.0
    while drawn < words:
        logits, state = model(x, state)
        probabilities = logits[:, 0].softmax(dim=1)
        # Inverting the sums is faster than torch.multinomial on a CPU.
        sums = probabilities.cumsum(dim=1)
        x = torch.searchsorted(sums, torch.rand(_STREAMS, 1) * sums[:, -1:])
        state = tuple(part * (x != END_ID) for part in state)
        drawn += _STREAMS
        total += probabilities.gather(1, x).log().sum().item()
    return total / drawn


def score(path: str, ids: str) -> tuple[list[float], float]:
    """Scores encoded lists, each as one padded batch, and says how long that took."""
    model, scores = load_lstm(path), []
    lists = [list(map(torch.tensor, x)) for x in json.loads(Path(ids).read_text())]
    started = time.perf_counter()
    for hyps in lists:
        # icefall pads a whole list at once, but on a CPU parts of it run faster.
        for first in range(0, len(hyps), 100):
            scores += (-model.losses(hyps[first : first + 100])).tolist()
    return scores, time.perf_counter() - started
