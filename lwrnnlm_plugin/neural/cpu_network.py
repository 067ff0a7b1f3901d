"""Networks on a CPU: compiled kernels, with explicit backward passes."""

from functools import cached_property

import numpy as np

from lwrnnlm_plugin.lm.protocol import State
from lwrnnlm_plugin.neural.batches import Batch
from lwrnnlm_plugin.neural.elementwise import (
    apply_adagrad,
    apply_adam,
    apply_dropout,
    clip_gradient,
)
from lwrnnlm_plugin.neural.encoder import (
    Arrays,
    CpuEncoder,
    get_layer_names,
    scatter_add_rows,
)
from lwrnnlm_plugin.neural.network import (
    EMBEDDING_RATE,
    MAX_GRADIENT_RMS,
    OUTPUT_RATE,
    Network,
)
from lwrnnlm_plugin.neural.output import OutputLayer

# Caching each word's projection to the gates halves the cost of a step.
_MAX_CACHED_PROJECTION_VALUES = 1 << 24


class CpuNetwork(Network):
    """Runs in the calling thread alone, so results never depend on thread counts."""

    encoder: CpuEncoder

    def to_device(self, array: np.ndarray) -> np.ndarray:
        return np.require(array, np.float32, ["C", "W"])

    def to_numpy(self, array: np.ndarray) -> np.ndarray:
        return array

    @cached_property
    def _output(self) -> OutputLayer:
        return OutputLayer(
            self.layout, self.weights["output"], self.weights["output_bias"]
        )

    def _embed(self, inputs: np.ndarray) -> np.ndarray:
        """A word's input is its own vector plus its class's."""
        return self.embedding[inputs] + self.embedding[self.layout.class_rows[inputs]]

    @cached_property
    def _projections(self) -> tuple[np.ndarray, np.ndarray]:
        """The projection cache for the most frequent rows, and its validity mask."""
        rows, width = self.layout.word_rows, len(self.weights[get_layer_names(0)[2]])
        table = np.zeros(
            (min(rows, _MAX_CACHED_PROJECTION_VALUES // width), width), np.float32
        )
        return table, np.zeros(rows, bool)

    def advance(self, state: State, rows: np.ndarray, inputs: np.ndarray) -> State:
        table, is_cached = self._projections
        # Threads share the table, so a row is marked after it is written, and the
        # mark is read first.
        missing = np.flatnonzero(~is_cached[inputs])
        gates = table.take(inputs, axis=0, mode="clip")
        if len(missing):
            distinct, indices = np.unique(inputs[missing], return_inverse=True)
            projected = self.encoder.project(self.weights, 0, self._embed(distinct))
            gates[missing], cacheable = (
                projected[indices],
                distinct[distinct < len(table)],
            )
            table[cacheable] = projected[: len(cacheable)]
            is_cached[cacheable] = True
        return self.encoder.advance(self.weights, state, rows, gates)

    def log_probs(
        self, hidden: np.ndarray, rows: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        return self._output.log_probs(hidden, rows, targets)

    def draw(
        self, hidden: np.ndarray, rows: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        return self._output.draw(hidden, rows, rng)

    def block_log_probs(self, hidden: np.ndarray, first_block: int) -> np.ndarray:
        return self._output.block_log_probs(hidden, first_block)

    def train_step(self, batch: Batch, rate: float, step: int, seed: int) -> float:
        settings, moments = self.settings, self.moments
        vars(self).pop("_projections", None)
        seeds = np.random.default_rng(seed).integers(2**32, size=settings.layers + 1)

        def apply_layer_dropout(values: np.ndarray, level: int) -> np.ndarray:
            apply_dropout(values.ravel(), float(settings.dropout), seeds[level])
            return values

        distinct, indices = np.unique(
            batch.inputs.astype(np.int64), return_inverse=True
        )
        values, backwards = apply_layer_dropout(self._embed(distinct), 0), []
        for layer in range(settings.layers):
            values, backward = self.encoder.forward(
                self.weights,
                layer,
                batch.sizes,
                values,
                indices,
                settings.mixed_precision,
            )
            values, indices = (
                apply_layer_dropout(values, layer + 1),
                np.arange(len(values)),
            )
            backwards.append(backward)
        loss, gradient = self._output.train_step(
            values, batch.targets, moments["output.squares"], rate * OUTPUT_RATE
        )
        gradients: Arrays = {}
        for layer in reversed(range(settings.layers)):
            gradient = backwards[layer](
                apply_layer_dropout(gradient, layer + 1), gradients
            )
        for array in apply_layer_dropout(gradient, 0), *gradients.values():
            clip_gradient(array.ravel(), MAX_GRADIENT_RMS)
        self._update_embedding(distinct, gradient, rate * EMBEDDING_RATE)
        for name, gradient in gradients.items():
            state = moments[f"{name}.means"].ravel(), moments[f"{name}.squares"].ravel()
            weights = self.weights[name].ravel()
            apply_adam(
                weights, gradient.ravel(), *state, self.compute_adam_rate(rate, step)
            )
        return loss

    def _update_embedding(
        self, rows: np.ndarray, gradient: np.ndarray, rate: float
    ) -> None:
        classes, indices = np.unique(self.layout.class_rows[rows], return_inverse=True)
        table = self.embedding, self.moments["embedding.squares"]
        apply_adagrad(*table, rows, gradient, rate)
        apply_adagrad(
            *table, classes, scatter_add_rows(gradient, indices, len(classes)), rate
        )
