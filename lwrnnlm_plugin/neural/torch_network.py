"""Networks in torch, for GPUs: the CPU's model and optimizer, with autograd."""

from threading import RLock
from typing import Any, SupportsInt

import numpy as np
import torch
from torch import Tensor

from lwrnnlm_plugin.lm.protocol import State, select_states
from lwrnnlm_plugin.neural.batches import Batch
from lwrnnlm_plugin.neural.classes import Layout
from lwrnnlm_plugin.neural.elementwise import ADAM_DECAYS, ADAM_EPSILON
from lwrnnlm_plugin.neural.encoder import Arrays
from lwrnnlm_plugin.neural.network import (
    EMBEDDING_RATE,
    MAX_GRADIENT_RMS,
    OUTPUT_RATE,
    TABLE_NAMES,
    Network,
)
from lwrnnlm_plugin.neural.settings import NetworkSettings
from lwrnnlm_plugin.neural.torch_device import (
    copy_indices,
    has_bfloat16,
    open_device,
    report_out_of_memory,
)
from lwrnnlm_plugin.neural.torch_encoders import (
    DeviceState,
    RecurrentEncoder,
    Tensors,
    TorchEncoder,
    WindowEncoder,
)
from lwrnnlm_plugin.neural.torch_output import TorchOutputLayer, update_adagrad_squares
from lwrnnlm_plugin.neural.torch_transformer import TransformerEncoder

_ENCODERS: dict[str, type[TorchEncoder]] = {
    "lstm": RecurrentEncoder,
    "elman": RecurrentEncoder,
    "feedforward": WindowEncoder,
    "factorised": WindowEncoder,
    "transformer": TransformerEncoder,
}


def _clip_gradient(gradient: Tensor) -> Tensor:
    """Returns ``gradient`` as float32, clipped as in :meth:`Network.train_step`."""
    gradient = gradient.float()
    limit = MAX_GRADIENT_RMS * gradient.numel() ** 0.5
    scale = (limit / torch.linalg.vector_norm(gradient)).clamp_(max=1)
    return gradient.mul(scale).nan_to_num_(0)


class TorchNetwork(Network):
    """A network on a torch device.

    Attributes:
        device: Where the weights are.
        output: The output layer.
        torch_encoder: The layers before it.
        use_half_precision: Whether training and sampling multiply in 16 bits.
        lock: Held during long calls. Threads that launch kernels in turn would only
            contend for the interpreter.
    """

    @report_out_of_memory()
    def __init__(
        self,
        device: str,
        settings: NetworkSettings,
        layout: Layout,
        weights: Arrays,
        moments: Arrays,
    ) -> None:
        self.device = open_device(device)
        super().__init__(settings, layout, weights, moments)
        self.output = TorchOutputLayer(
            layout, self.weights["output"], self.weights["output_bias"]
        )
        self.torch_encoder = _ENCODERS[settings.architecture](settings)
        self.use_half_precision = settings.mixed_precision and has_bfloat16(self.device)
        self.lock = RLock()

    def to_device(self, array: np.ndarray) -> Any:
        # A key-value cache's entries are Python objects, which stay on the host.
        if array.dtype == object:
            return array
        return torch.from_numpy(np.require(array, None, ["C", "W"])).to(self.device)

    def to_numpy(self, array: Any) -> np.ndarray:
        return array.cpu().numpy() if isinstance(array, Tensor) else array

    def cast_encoder_weights(self, dtype: torch.dtype) -> Tensors:
        """Returns all weights but the tables, as ``dtype``."""
        names = [name for name in self.weights if name not in TABLE_NAMES]
        return {name: self.weights[name].to(dtype) for name in names}

    def embed_inputs(self, inputs: Tensor) -> Tensor:
        """Returns each input row's own vector plus its class's."""
        return self.embedding[inputs] + self.embedding[self.output.class_rows[inputs]]

    def advance_on_device(
        self, weights: Tensors, state: DeviceState, inputs: Tensor
    ) -> DeviceState:
        """Returns the states after each has read its input, in their data type."""
        values = self.embed_inputs(inputs).to(state[-1].dtype)
        return self.torch_encoder.advance(weights, state, values)

    def create_generator(self, seed: SupportsInt) -> torch.Generator:
        """Returns a random number generator on the network's device."""
        return torch.Generator(self.device).manual_seed(int(seed))

    @report_out_of_memory()
    def advance(self, state: State, rows: np.ndarray, inputs: np.ndarray) -> State:
        if not len(rows):
            return select_states(state, rows)
        selected = tuple(map(self.to_device, select_states(state, rows)))
        indices = copy_indices(inputs, self.device)
        with self.lock:
            result = self.advance_on_device(self.weights, selected, indices)
        return tuple(map(self.to_numpy, result))

    @report_out_of_memory()
    def block_log_probs(self, hidden: np.ndarray, first_block: int) -> np.ndarray:
        return self.output.score_blocks(self.to_device(hidden), first_block)

    @report_out_of_memory()
    def log_probs(
        self, hidden: np.ndarray, rows: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        distinct, inverse = np.unique(rows, return_inverse=True)
        indices = copy_indices(np.stack([inverse, targets]), self.device)
        inputs = self.to_device(hidden[distinct])
        return self.to_numpy(self.output.score_targets(inputs, *indices))

    @report_out_of_memory()
    def draw(
        self, hidden: np.ndarray, rows: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        generator = self.create_generator(rng.integers(2**63))
        return self.to_numpy(
            self.output.draw_targets(self.to_device(hidden[rows]), generator)
        )

    @report_out_of_memory()
    def train_step(self, batch: Batch, rate: float, step: int, seed: int) -> Tensor:
        generator, keep = self.create_generator(seed), 1 - self.settings.dropout
        dtype = output_dtype = torch.float32
        if self.use_half_precision:
            dtype, output_dtype = self.torch_encoder.half_dtype, torch.bfloat16

        def apply_dropout(values: Tensor) -> Tensor:
            if keep == 1:
                return values
            mask = torch.empty_like(values).bernoulli_(keep, generator=generator)
            return values * mask / keep

        distinct, inverse = np.unique(batch.inputs, return_inverse=True)
        rows = copy_indices(distinct, self.device)
        vectors = self.embed_inputs(rows).requires_grad_()
        weights = {
            name: x.detach().requires_grad_()
            for name, x in self.cast_encoder_weights(dtype).items()
        }
        with torch.enable_grad():
            indices = copy_indices(inverse, self.device)
            values = apply_dropout(vectors).index_select(0, indices).to(dtype)
            hidden = self.torch_encoder.encode_batch(
                weights, values, batch.sizes, apply_dropout
            )
            hidden = hidden.to(output_dtype)
        squares = self.moments["output.squares"]
        loss, d_hidden = self.output.train_step(
            hidden.detach(), batch.targets, squares, rate * OUTPUT_RATE
        )
        gradients = torch.autograd.grad(hidden, [vectors, *weights.values()], d_hidden)
        d_vectors, *d_weights = map(_clip_gradient, gradients)
        self._update_embedding(distinct, rows, d_vectors, rate * EMBEDDING_RATE)
        self._update_encoder(
            list(weights), d_weights, self.compute_adam_rate(rate, step)
        )
        return loss

    def _update_embedding(
        self, host_rows: np.ndarray, rows: Tensor, gradient: Tensor, rate: float
    ) -> None:
        """Takes an Adagrad step on the distinct input ``rows`` and their classes."""
        classes, inverse = np.unique(
            self.layout.class_rows[host_rows], return_inverse=True
        )
        sums = gradient.new_zeros(len(classes), gradient.shape[1])
        sums.index_add_(0, copy_indices(inverse, self.device), gradient)
        rows = torch.cat([rows, copy_indices(classes, self.device)])
        gradient = torch.cat([gradient, sums])
        squares = self.moments["embedding.squares"][rows]
        scales = update_adagrad_squares(squares, gradient)
        self.moments["embedding.squares"][rows] = squares
        self.embedding.index_add_(0, rows, gradient * scales[:, None], alpha=-rate)

    def _update_encoder(
        self, names: list[str], gradients: list[Tensor], rate: float
    ) -> None:
        """Takes an Adam step on the weights called ``names``."""
        for name, gradient in zip(names, gradients, strict=True):
            means, squares = (self.moments[f"{name}.{x}"] for x in ("means", "squares"))
            means.lerp_(gradient, 1 - ADAM_DECAYS[0])
            squares.lerp_(gradient.square(), 1 - ADAM_DECAYS[1])
            deviation = squares.sqrt().add_(ADAM_EPSILON)
            self.weights[name].addcdiv_(means, deviation, value=-rate)
