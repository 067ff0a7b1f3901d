"""The interface of a network on any device, and its initialization.

Networks take table rows (see ``Layout``), not word ids. The weights are float32
arrays by name: ``output`` and ``output_bias``; ``embedding``, unless it is tied to
``output``; and the architecture's own.
"""

from abc import ABC, abstractmethod
from typing import Any, SupportsFloat

import numpy as np

from lwrnnlm_plugin.core.memory import allocate_zeros
from lwrnnlm_plugin.lm.protocol import State
from lwrnnlm_plugin.neural import elementwise
from lwrnnlm_plugin.neural.batches import Batch
from lwrnnlm_plugin.neural.classes import Layout
from lwrnnlm_plugin.neural.encoder import Arrays, Encoder
from lwrnnlm_plugin.neural.feedforward import FeedForward
from lwrnnlm_plugin.neural.recurrent import Recurrent
from lwrnnlm_plugin.neural.settings import NetworkSettings
from lwrnnlm_plugin.neural.transformer import Transformer

ARCHITECTURE_ENCODERS: dict[str, Encoder] = {
    "lstm": Recurrent(
        (0, 1, 0, 0), 1.0, 2, elementwise.lstm_forward, elementwise.lstm_backward
    ),
    "elman": Recurrent(
        (0,), 0.25, 1, elementwise.elman_forward, elementwise.elman_backward
    ),
    "feedforward": FeedForward((0,), 0.25, use_tanh=True),
    "factorised": FeedForward((0,), 0.1, use_tanh=False),
    "transformer": Transformer((0,), 0.25),
}
# Adagrad's rate for the two tables, as a multiple of the learning rate.
OUTPUT_RATE = 40.0
EMBEDDING_RATE = 20.0
# A gradient with a larger root mean square is scaled down to this.
MAX_GRADIENT_RMS = 100.0
# A row's initial sum of squares, and about what each use of the row adds to it.
_INITIAL_SQUARES = {"output": (1.0, 0.1), "embedding": (0.003, 0.003)}
_TABLE_INIT_RANGE = 0.4
_MATRIX_INIT_RANGE = 2.0
TABLE_NAMES = ("output", "output_bias", "embedding")


def get_weight_shapes(
    settings: NetworkSettings, layout: Layout
) -> dict[str, tuple[int, ...]]:
    """Returns the name and shape of each of a network's weights."""
    shapes = ARCHITECTURE_ENCODERS[settings.architecture].shapes(settings)
    shapes["output_bias"] = (len(layout.blocks),)
    for name in ("output",) if settings.tied else ("output", "embedding"):
        shapes[name] = len(layout.blocks), settings.hidden_size
    return shapes


def initialize_weights(
    settings: NetworkSettings,
    layout: Layout,
    counts: np.ndarray,
    rng: np.random.Generator,
) -> Arrays:
    """Returns random weights that predict about the unigram of the rows' counts."""
    weights = {}
    for name, shape in get_weight_shapes(settings, layout).items():
        weights[name] = allocate_zeros(shape, np.float32)
        if len(shape) == 2:
            init_range = (
                _TABLE_INIT_RANGE
                if name in TABLE_NAMES
                else _MATRIX_INIT_RANGE / shape[0] ** 0.5
            )
            weights[name] += (rng.random(shape, np.float32) - 0.5) * init_range
        elif name not in TABLE_NAMES:
            biases = ARCHITECTURE_ENCODERS[settings.architecture].gate_biases
            weights[name] += np.repeat(biases, shape[0] // len(biases))
    counts = append_class_counts(counts + 0.5, layout)
    totals = np.add.reduceat(counts, layout.starts[:-1])
    weights["output_bias"] += np.log(counts / totals[layout.blocks])
    return weights


def append_class_counts(counts: np.ndarray, layout: Layout) -> np.ndarray:
    """Extends counts of the words' rows to the whole table."""
    return np.append(counts, np.add.reduceat(counts, layout.starts[:-2]))


def initialize_moments(weights: Arrays, use_counts: np.ndarray) -> Arrays:
    """Returns an initial optimizer state, given each table row's ``use_counts``."""
    moments = {
        f"{name}.{moment}": np.zeros_like(array)
        for name, array in weights.items()
        if name not in TABLE_NAMES
        for moment in ("means", "squares")
    }
    for name, (first, per_use) in _INITIAL_SQUARES.items():
        moments[f"{name}.squares"] = (first + per_use * use_counts).astype(np.float32)
    return moments


class Network(ABC):
    """A network's weights on a device. Arguments and results are NumPy arrays.

    Attributes:
        weights: NumPy arrays or tensors, by name.
        moments: The optimizer's state, likewise. Only training needs it.
    """

    def __init__(
        self,
        settings: NetworkSettings,
        layout: Layout,
        weights: Arrays,
        moments: Arrays,
    ) -> None:
        self.settings, self.layout = settings, layout
        self.weights = {name: self.to_device(array) for name, array in weights.items()}
        self.moments = {name: self.to_device(array) for name, array in moments.items()}
        self.embedding = self.weights["output" if settings.tied else "embedding"]
        self.encoder = ARCHITECTURE_ENCODERS[settings.architecture]

    def compute_adam_rate(self, rate: float, step: int) -> float:
        """Returns the encoder's bias-corrected Adam rate. Steps count from 1."""
        first, second = (1 - decay**step for decay in elementwise.ADAM_DECAYS)
        return float(rate * self.encoder.learning_rate_scale * second**0.5 / first)

    @abstractmethod
    def to_device(self, array: np.ndarray) -> Any:
        """Returns an array as the device holds it, sharing its memory if it can."""

    @abstractmethod
    def to_numpy(self, array: Any) -> np.ndarray:
        """Undoes :meth:`to_device`."""

    @abstractmethod
    def advance(self, state: State, rows: np.ndarray, inputs: np.ndarray) -> State:
        """Returns the given rows of a state, after each has read its input."""

    @abstractmethod
    def log_probs(
        self, hidden: np.ndarray, rows: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        """Returns the log probability of each target after its row of ``hidden``."""

    @abstractmethod
    def draw(
        self, hidden: np.ndarray, rows: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Returns a random target after each of the given rows of ``hidden``."""

    @abstractmethod
    def block_log_probs(self, hidden: np.ndarray, first_block: int) -> np.ndarray:
        """Returns each table row's log probability in its block, from one block on."""

    @abstractmethod
    def train_step(
        self, batch: Batch, rate: float, step: int, seed: int
    ) -> SupportsFloat:
        """Updates the weights on the batch's summed loss, and returns that loss.

        The tables take row-wise Adagrad steps, which leave unused rows alone and move
        rare words far. A tied table takes one step for each of its two roles. All
        other weights take an Adam step. ``seed`` fixes the dropout.

        The gradient of each layer's weights, and that of the input vectors, is scaled
        down to a root mean square of :data:`MAX_GRADIENT_RMS`. One that has overflowed
        counts as zero. Converting the loss to a float waits for the device.
        """
