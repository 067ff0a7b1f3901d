"""The usual LSTM language model on a GPU: cuDNN, bfloat16 and a full softmax.

Training follows icefall's ``rnn_lm/train.py``: tied tables, Adam at a constant rate,
and a gradient norm of at most 5. It is given dropout, batches of similar lengths that
are already on the GPU, and a fused optimizer, which all work in its favor.
"""

import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from _torch_lstm import END_ID, PADDING_ID, Lstm, encode_texts, load_lstm
from torch import Tensor

_STREAM_COUNT = 8192
_SCORING_BATCH_TOKENS = 16384


def _autocast() -> torch.autocast:
    return torch.autocast("cuda", torch.bfloat16)


def _pad_batches(
    sentences: list[list[int]], batch_tokens: int
) -> list[tuple[np.ndarray, Tensor]]:
    """Returns the sentence indices and padded targets of each batch."""
    lengths = np.array([len(sentence) for sentence in sentences])
    shuffled = np.random.default_rng(0).permutation(len(sentences))
    order, batches = shuffled[np.argsort(-lengths[shuffled], kind="stable")], []
    while len(order):
        width = lengths[order[0]]
        indices, order = np.split(order, [max(1, batch_tokens // width)])
        targets = np.full((len(indices), width), PADDING_ID)
        is_token = np.arange(width) < lengths[indices, None]
        targets[is_token] = [token for index in indices for token in sentences[index]]
        batches.append((indices, torch.from_numpy(targets).cuda()))
    return batches


def train(
    text: str, valid: str, settings: dict[str, Any], started: float
) -> list[tuple[float, float]]:
    """Trains until an epoch gains nothing. Returns each epoch's perplexity and time.

    ``settings`` holds ``size``, ``dropout``, ``rate``, ``batch_tokens`` and ``epochs``.
    """
    torch.manual_seed(0)
    word_count, texts = encode_texts(text, valid)
    training, held_out = (_pad_batches(x, settings["batch_tokens"]) for x in texts)
    model = Lstm(word_count, settings["size"], settings["dropout"]).cuda()
    optimizer = torch.optim.Adam(
        model.parameters(), settings["rate"], weight_decay=1e-6, fused=True
    )
    history: list[tuple[float, float]] = []
    for _ in range(settings["epochs"]):
        model.train()
        for index in torch.randperm(len(training)).tolist():
            targets = training[index][1]
            optimizer.zero_grad()
            with _autocast():
                loss = model.compute_losses(targets).sum() / (targets >= 0).sum()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
            optimizer.step()
        model.eval()
        with torch.no_grad(), _autocast():
            total = sum(model.compute_losses(x).sum().item() for _, x in held_out)
        perplexity = math.exp(total / sum(map(len, texts[1])))
        history.append((perplexity, time.time() - started))
        print(f"Epoch {len(history)}: perplexity {perplexity:.1f}", file=sys.stderr)
        if perplexity > min(history)[0]:
            break
    return history


def sample(path: str, token_count: int) -> float:
    """Draws ``token_count`` tokens in streams, and returns the seconds taken."""
    model = load_lstm(path).cuda().bfloat16()
    model.lstm.flatten_parameters()

    def draw_tokens(step_count: int) -> Tensor:
        x, state = torch.full((_STREAM_COUNT, 1), END_ID, device="cuda"), None
        steps = []
        for _ in range(step_count):
            logits, state = model(x, state)
            sums = logits[:, 0].softmax(dim=1, dtype=torch.float32).cumsum(dim=1)
            x = torch.searchsorted(sums, torch.rand_like(sums[:, :1]) * sums[:, -1:])
            state = tuple(part * (x != END_ID) for part in state)
            steps.append(x)
        return torch.cat(steps, dim=1).cpu()

    draw_tokens(3)
    started = time.perf_counter()
    draw_tokens(math.ceil(token_count / _STREAM_COUNT))
    return time.perf_counter() - started


def score(path: str, ids: str) -> tuple[list[float], float]:
    """Scores encoded lists twice, and returns the second run's scores and seconds."""
    model = load_lstm(path).cuda().bfloat16()
    model.lstm.flatten_parameters()
    sentences = [x for hyps in json.loads(Path(ids).read_text()) for x in hyps]
    for _ in ("warm-up", "timed"):
        started, scores = time.perf_counter(), np.empty(len(sentences))
        batches = _pad_batches(sentences, _SCORING_BATCH_TOKENS)
        losses = [model.compute_losses(targets) for _, targets in batches]
        for (indices, _), loss in zip(batches, losses, strict=True):
            scores[indices] = -loss.float().cpu().numpy()
    return scores.tolist(), time.perf_counter() - started
