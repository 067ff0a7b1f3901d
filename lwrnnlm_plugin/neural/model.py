"""One network as a language model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from threading import Lock
from typing import Any

import numpy as np

from lwrnnlm_plugin.core.arrays import validate_ids
from lwrnnlm_plugin.core.errors import LwrnnlmError, explain_missing_extra
from lwrnnlm_plugin.core.jobs import run_threads
from lwrnnlm_plugin.core.progress import track_progress
from lwrnnlm_plugin.core.storage import Record
from lwrnnlm_plugin.core.symbols import BOS
from lwrnnlm_plugin.lm.protocol import LanguageModel, State
from lwrnnlm_plugin.neural.backends import needs_torch, open_network
from lwrnnlm_plugin.neural.classes import Layout
from lwrnnlm_plugin.neural.encoder import Arrays
from lwrnnlm_plugin.neural.network import (
    ARCHITECTURE_ENCODERS,
    Network,
    get_weight_shapes,
)
from lwrnnlm_plugin.neural.settings import NetworkSettings, choose_device
from lwrnnlm_plugin.text.corpus import Corpus
from lwrnnlm_plugin.text.vocabulary import Vocabulary

# Sentences that a GPU samples at once, and the words of each of its shards.
_GPU_STREAMS, _GPU_SHARD_WORDS = 1 << 16, 1 << 26
_OPENING_LOCK = Lock()


class NeuralModel(LanguageModel):
    """A neural language model, whose state starts afresh with each sentence.

    A state's last array is the top layer's (batch, hidden size) float32 output.

    Attributes:
        settings: How the network is built and was trained.
        layout: The word classes, and each word's row in the tables.
        weights: float32 arrays by name.
        history: The validation perplexity after each epoch.
        device: Where the network runs. It is not saved; see :meth:`to`.
    """

    def __init__(
        self,
        vocab: Vocabulary,
        settings: NetworkSettings,
        layout: Layout,
        weights: Arrays,
        history: list[float] | None = None,
    ) -> None:
        self.vocab, self.layout, self.weights = vocab, layout, weights
        self.settings = replace(settings, device=None)
        self.history = history or []
        self.device = choose_device(settings.device)
        self.context_length = settings.window
        self._uses_torch = needs_torch(self.device, settings)
        is_on_gpu = self.device.startswith("cuda")
        # Each process would hold its own copy of the weights on the GPU.
        self.releases_gil = is_on_gpu or not self._uses_torch
        self.batch_size = 8192 if is_on_gpu else 1024
        self.words_per_shard = _GPU_SHARD_WORDS if is_on_gpu else None
        self._opened_network: Network | None = None

    def to(self, device: str | None) -> NeuralModel:
        """Returns the same model, run on ``"cpu"``, ``"cuda"`` or ``"cuda:N"``."""
        settings = replace(self.settings, device=device)
        return NeuralModel(
            self.vocab, settings, self.layout, self.weights, self.history
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened_network": None}

    @property
    def _network(self) -> Any:
        """The weights on their device, where the first use puts them."""
        if self._opened_network is None:
            with _OPENING_LOCK:
                self._opened_network = self._opened_network or open_network(
                    self.device, self.settings, self.layout, self.weights, {}
                )
        return self._opened_network

    @cached_property
    def word_classes(self) -> np.ndarray | None:
        """Each word's class, or None for a full softmax. ``<s>`` has that of ``</s>``.

        The words of a class are of similar frequency in the training text.
        """
        layout = self.layout
        return layout.blocks[layout.rows] if layout.classes > 1 else None

    @cached_property
    def _initial_state(self) -> State:
        return ARCHITECTURE_ENCODERS[self.settings.architecture].create_initial_state(
            self.settings
        )

    def _validate_state(
        self, state: State, rows: np.ndarray | None
    ) -> tuple[State, Any]:
        """Returns a state and its rows as kernels take them."""
        shapes = [(len(state[0]), *array.shape[1:]) for array in self._initial_state]
        if [array.shape for array in state] != shapes:
            raise LwrnnlmError("This state is another model's. Begin with start().")
        pairs = zip(state, self._initial_state, strict=True)
        state = tuple(np.require(x, like.dtype, ["C", "W"]) for x, like in pairs)
        return state, None if rows is None else validate_ids(rows, len(state[0]))

    def start(self) -> State:
        return self.advance(self._initial_state, np.array([0]), np.array([BOS]))

    def hidden(self, state: State) -> np.ndarray:
        """Returns what the output layer reads, as (batch, hidden size)."""
        return self._validate_state(state, None)[0][-1]

    def log_probs(
        self, state: State, rows: np.ndarray, words: np.ndarray
    ) -> np.ndarray:
        state, rows = self._validate_state(state, rows)
        words = validate_ids(words, len(self.vocab), len(rows))
        scores = self._network.log_probs(state[-1], rows, self.layout.rows[words])
        return scores + self.layout.log_shares[words]

    def advance(self, state: State, rows: np.ndarray, words: np.ndarray) -> State:
        state, rows = self._validate_state(state, rows)
        words = validate_ids(words, len(self.vocab), len(rows))
        return self._network.advance(state, rows, self.layout.rows[words])

    def draw(
        self, state: State, rows: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        state, rows = self._validate_state(state, rows)
        return self.layout.draw_words(self._network.draw(state[-1], rows, rng), rng)

    def distribution(self, state: State) -> np.ndarray:
        layout, hidden = self.layout, self._validate_state(state, None)[0][-1]
        within = self._network.block_log_probs(hidden, 0)
        scores = within.take(layout.rows, axis=1)
        scores += within.take(layout.class_rows[layout.rows], axis=1)
        scores += layout.log_shares
        return scores

    def expectation(
        self, values: np.ndarray
    ) -> Callable[[State, np.ndarray], np.ndarray]:
        """Needs only the class softmax if each class's words have the same value."""
        values = np.asarray(values, np.float64).reshape(len(self.vocab))
        classes = self.layout.blocks[self.layout.rows[BOS + 1 :]]
        by_class = np.empty(self.layout.classes)
        by_class[classes] = values[BOS + 1 :]
        if not np.array_equal(by_class[classes], values[BOS + 1 :]):
            return super().expectation(values)

        def mean(state: State, rows: np.ndarray) -> np.ndarray:
            state, rows = self._validate_state(state, rows)
            scores = self._network.block_log_probs(state[-1][rows], len(by_class))
            return np.einsum("ij,j->i", np.exp(scores), by_class)

        return mean

    def _score_batch(self, corpus: Corpus) -> np.ndarray:
        if not self._uses_torch:
            return super().token_scores(corpus)
        with explain_missing_extra("A Transformer or a network on a GPU"):
            from lwrnnlm_plugin.neural.torch_streams import score_sentences

        validate_ids(corpus.tokens, len(self.vocab))
        return score_sentences(self._network, corpus)

    def token_scores(self, corpus: Corpus) -> np.ndarray:
        size = self.batch_size
        if len(corpus) <= size:
            return self._score_batch(corpus)
        edges = corpus.offsets[size:-1:size]
        parts = (Corpus(self.vocab, part) for part in np.split(corpus.tokens, edges))
        # torch has threads of its own, or else one GPU.
        results = run_threads(self._score_batch, parts, 1 if self._uses_torch else None)
        return np.concatenate(
            list(track_progress(results, "Scoring", "batch", len(edges) + 1))
        )

    def sample(self, words: int, rng: np.random.Generator) -> np.ndarray:
        if not self._uses_torch:
            return super().sample(words, rng)
        with explain_missing_extra("A Transformer or a network on a GPU"):
            from lwrnnlm_plugin.neural.torch_streams import sample_sentences

        # A Transformer's streams each hold a sentence of keys and values.
        is_wide = self.words_per_shard and self.settings.architecture != "transformer"
        stream_count = _GPU_STREAMS if is_wide else self.batch_size
        return sample_sentences(self._network, words, stream_count, rng)

    def to_record(self) -> Record:
        arrays = {
            **self.weights,
            "rows": self.layout.rows,
            "starts": self.layout.starts,
        }
        return Record(
            "neural", {**self.settings.to_dict(), "history": self.history}, arrays
        )

    @classmethod
    def from_record(cls, record: Record, vocab: Vocabulary) -> NeuralModel:
        """Undoes :meth:`to_record`."""
        settings = dict(record.settings)
        history = settings.pop("history")
        # Copies, since kernels would compile a second time for read-only arrays.
        arrays = {name: np.array(array) for name, array in record.arrays.items()}
        layout = Layout(arrays.pop("rows"), arrays.pop("starts"))
        model = cls(vocab, NetworkSettings(**settings), layout, arrays, history)
        shapes = {name: array.shape for name, array in arrays.items()}
        if len(layout.rows) != len(vocab) or shapes != get_weight_shapes(
            model.settings, layout
        ):
            raise LwrnnlmError(
                "The network's weights do not match its settings or vocabulary. Undo "
                "any change to model.json, or train the model again."
            )
        return model
