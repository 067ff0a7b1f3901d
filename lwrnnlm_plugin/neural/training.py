"""Training one network."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from lwrnnlm_plugin.core.checkpoints import Checkpoint
from lwrnnlm_plugin.core.errors import LwrnnlmError, check_range
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.progress import log, track_progress
from lwrnnlm_plugin.core.storage import Record
from lwrnnlm_plugin.lm.protocol import LanguageModel
from lwrnnlm_plugin.neural.backends import open_network
from lwrnnlm_plugin.neural.batches import Batcher
from lwrnnlm_plugin.neural.classes import Layout, make_layout
from lwrnnlm_plugin.neural.encoder import Arrays
from lwrnnlm_plugin.neural.model import NeuralModel
from lwrnnlm_plugin.neural.network import (
    Network,
    append_class_counts,
    initialize_moments,
    initialize_weights,
)
from lwrnnlm_plugin.neural.settings import SHAPE_FIELDS, NetworkSettings, choose_device
from lwrnnlm_plugin.text.corpus import Corpus
from lwrnnlm_plugin.text.reading import Text, as_corpus
from lwrnnlm_plugin.text.vocabulary import Vocabulary

# Below this many words, a full softmax costs less than the recurrent layer does.
_MIN_WORDS_FOR_CLASSES = 1000
_WARM_UP_STEPS = 50
_WARM_START_RATE = 0.3
# Weight decay and weight averaging are applied at this interval, in batches.
_DECAY_INTERVAL = 16


@dataclass(frozen=True)
class Schedule:
    """The batches of each epoch, and a learning rate that rises and then falls to 0."""

    batcher: Batcher
    epochs: int
    peak_rate: float
    seed: int

    def rate(self, step: int) -> float:
        steps = self.epochs * len(self.batcher)
        warm_up = step / min(_WARM_UP_STEPS, steps / 4)
        return self.peak_rate * min(warm_up, 1 - (step - 1) / steps)


# BLAS rounds differently for each thread count, and a seed must fix the weights.
@threadpool_limits.wrap(limits=1, user_api="blas")
def run_epoch(
    network: Network, schedule: Schedule, epoch: int, label: str
) -> list[Arrays]:
    """Trains one epoch. Returns the last weights, and any average of recent ones."""
    settings, batcher = network.settings, schedule.batcher
    rng = np.random.default_rng([schedule.seed, 1 + epoch])
    sums: dict[str, Any] = {}
    snapshots, decay = 0, 1.0
    for batch_number, batch in enumerate(
        track_progress(batcher.epoch(rng), label, "batch", len(batcher)), 1
    ):
        step = epoch * len(batcher) + batch_number
        rate = schedule.rate(step)
        loss = network.train_step(batch, rate, step, int(rng.integers(2**32)))
        decay *= 1 - settings.weight_decay * rate / settings.learning_rate / len(
            batcher
        )
        if batch_number % _DECAY_INTERVAL and batch_number < len(batcher):
            continue
        # Weights that have overflowed stay so, and reading the loss waits for a GPU.
        if not math.isfinite(loss):
            raise LwrnnlmError(f"{label}: training diverged. Lower `learning_rate`.")
        for weights in network.weights.values():
            if weights.ndim == 2:
                weights *= decay
        decay = 1.0
        if settings.averaging and 2 * batch_number > len(batcher):
            sums = {name: sums.get(name, 0) + x for name, x in network.weights.items()}
            snapshots += 1
    results = [
        {name: network.to_numpy(x).copy() for name, x in network.weights.items()}
    ]
    if snapshots > 1:
        results.append(
            {name: network.to_numpy(x / snapshots) for name, x in sums.items()}
        )
    return results


def _compute_perplexity(model: NeuralModel, valid: Corpus) -> float:
    return float(np.exp(-model.token_scores(valid)[valid.known].mean(dtype=np.float64)))


def _choose_class_count(settings: NetworkSettings, corpus: Corpus) -> int | None:
    """Returns 1 for a full softmax, or None to let the vocabulary's size decide."""
    if settings.output != "auto" or settings.classes:
        return 1 if settings.output == "full" else settings.classes
    return 1 if np.count_nonzero(corpus.counts()) < _MIN_WORDS_FOR_CLASSES else None


def get_initial_networks(model: LanguageModel, vocab: Vocabulary) -> list[NeuralModel]:
    """Returns the networks of ``model``, a single network or an ensemble."""
    networks = list(getattr(model, "members", [model]))
    if not all(isinstance(x, NeuralModel) and x.vocab == vocab for x in networks):
        raise LwrnnlmError(
            "`init` must be a network with the vocabulary of the model to train. "
            "Train it on the same text with the same vocabulary."
        )
    return networks


def check_shape(
    settings: NetworkSettings, init: NeuralModel, names: Iterable[str]
) -> None:
    """Refuses those of the settings ``names`` that conflict with init's shape."""
    window = init.settings.window
    fixed = {name: getattr(init.settings, name) for name in SHAPE_FIELDS} | {
        "output": "class" if init.layout.classes > 1 else "full",
        "classes": init.settings.classes or init.layout.classes,
        "order": window and window + 1,
    }
    for name in names:
        if (value := getattr(settings, name)) not in (fixed[name], "auto"):
            raise LwrnnlmError(
                f"`{name}` is {value}, but the network of `init` has "
                f"{fixed[name]}, and keeps its shape. Omit one of the two."
            )


def _create_batcher(
    corpus: Corpus, layout: Layout, settings: NetworkSettings
) -> Batcher:
    if settings.is_default("batch_tokens"):
        return Batcher(corpus, layout, settings.batch_tokens)
    return Batcher(corpus, layout, settings.batch_tokens, min_batch_count=1)


def train_network(
    text: Text,
    valid: Text,
    settings: NetworkSettings | None = None,
    *,
    seed: int = 0,
    init: NeuralModel | None = None,
    checkpoint_dir: PathLike | None = None,
    label: str = "RNN",
) -> NeuralModel:
    """Trains a network, and returns the weights that do best on ``valid``.

    Args:
        text: The training text.
        valid: Validation text. Words outside the vocabulary are not counted.
        settings: The network's shape and training. By default, those of ``init``.
        seed: On a CPU, the same seed gives the same model in any process.
        init: A network to continue from, at a lower rate and for at most
            ``settings.tuning_epochs``. Its vocabulary, classes and shape are kept,
            and ``settings`` may not ask for others.
        checkpoint_dir: Where each epoch is saved. The same call resumes from there.
        label: What progress messages call the network.
    """
    check_range("`seed`", seed, 0)
    settings = settings or (init.settings if init else NetworkSettings())
    corpus = as_corpus(text, init.vocab if init else None)
    valid = as_corpus(valid, corpus.vocab)
    epochs, peak_rate = settings.count_epochs(bool(init)), settings.learning_rate
    if init:
        check_shape(settings, init, filterfalse(settings.is_default, SHAPE_FIELDS))
        settings = settings.replace_shape(init.settings)
        peak_rate *= _WARM_START_RATE
    layout = (
        init.layout
        if init
        else make_layout(corpus, _choose_class_count(settings, corpus))
    )
    schedule = Schedule(
        _create_batcher(corpus, layout, settings), epochs, peak_rate, seed
    )
    counts = schedule.batcher.counts
    if init:
        weights = {name: array.copy() for name, array in init.weights.items()}
    else:
        weights = initialize_weights(
            settings, layout, counts, np.random.default_rng(seed)
        )
    moments = initialize_moments(
        weights, append_class_counts(counts, layout) * bool(init)
    )
    start = (array for _, array in sorted(weights.items()))
    checkpoint = Checkpoint.of(
        checkpoint_dir,
        *(
            "network",
            np.frombuffer(settings.format_checkpoint_key(), np.uint8),
            seed,
            bool(init),
            *start,
        ),
        *(corpus.tokens, layout.rows, valid.tokens, valid.known),
    )
    best: Arrays = {}
    history: list[float] = []
    if saved := checkpoint.load():
        history = saved.settings["history"]
        weights, moments, best = (
            {name: np.array(array) for name, array in saved.parts[part].arrays.items()}
            for part in ("weights", "moments", "best")
        )
        log.info("%s: resuming after epoch %d.", label, len(history))
    network = open_network(
        choose_device(settings.device), settings, layout, weights, moments
    )
    for epoch in range(len(history), epochs):
        if history and epoch - 1 - np.argmin(history) >= settings.patience:
            break
        candidates = run_epoch(network, schedule, epoch, f"{label} epoch {epoch + 1}")
        models = [NeuralModel(corpus.vocab, settings, layout, x) for x in candidates]
        perplexities = [_compute_perplexity(model, valid) for model in models]
        if not history or min(perplexities) < min(history):
            best = candidates[np.argmin(perplexities)]
        history.append(min(perplexities))
        log.info(
            "%s epoch %d of %d: validation perplexity %.1f",
            *(label, epoch + 1, epochs, history[-1]),
        )
        moments = {name: network.to_numpy(x) for name, x in network.moments.items()}
        state = {"weights": candidates[0], "moments": moments, "best": best}
        parts = {name: Record("arrays", arrays=x) for name, x in state.items()}
        checkpoint.save(Record("training", {"history": history}, parts=parts))
    return NeuralModel(corpus.vocab, settings, layout, best, history)
