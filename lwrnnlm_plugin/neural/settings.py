"""A network's shape and training settings. This module imports no library."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from typing import Any

from lwrnnlm_plugin.core.errors import LwrnnlmError, check_choice, check_range
from lwrnnlm_plugin.core.symbols import MAX_ORDER

# The usual order of each architecture that sees only a window of words.
WINDOW_ORDERS = {"feedforward": 5, "factorised": 2}
ARCHITECTURES = ("lstm", "elman", "transformer", *WINDOW_ORDERS)
OUTPUTS = ("auto", "class", "full")
DEVICE_VARIABLE = "LWRNNLM_DEVICE"
# The torch code that serves GPUs, run on the CPU so that it can be checked anywhere.
TORCH_ON_CPU = "torch-cpu"

SHAPE_FIELDS = (
    "architecture",
    "hidden_size",
    "layers",
    "output",
    "classes",
    "tied",
    "order",
)
# The keys of model.json. Their names and order are part of checkpoint keys too.
_STORED_KEYS = (
    *("architecture", "hidden_size", "layers", "output", "classes", "tied", "dropout"),
    *("weight_decay", "averaging", "epochs", "tuning_epochs", "patience"),
    *("learning_rate", "batch_tokens", "mixed_precision", "device", "order"),
)


def choose_device(device: str | None = None) -> str:
    """Returns ``device``, or else ``LWRNNLM_DEVICE``, or else ``"cpu"``."""
    device = device or os.environ.get(DEVICE_VARIABLE) or "cpu"
    if not re.fullmatch(rf"cpu|cuda(:\d+)?|{TORCH_ON_CPU}", device):
        raise LwrnnlmError(f"`device` is {device!r}; use cpu, cuda or cuda:N.")
    return device


@dataclass(frozen=True)
class NetworkSettings:
    """The settings of one network.

    Attributes:
        architecture: ``"lstm"``; ``"elman"``, the paper's sigmoid network;
            ``"transformer"``, which needs torch; ``"feedforward"``; or
            ``"factorised"``, which has no non-linearity.
        hidden_size: Units in each layer, and the length of a word's embedding.
        layers: Hidden layers.
        output: ``"class"`` predicts a class and then a word in it; ``"full"`` is one
            softmax. ``"auto"`` takes classes, unless there are few words.
        classes: About how many classes; by default 2/3 of the square root of the
            number of words in the text.
        tied: Whether a word's input and output vectors are the same.
        dropout: The fraction of embedding and layer outputs zeroed in training.
        weight_decay: The log of how much weights shrink in an epoch at the peak rate.
        averaging: Whether each epoch also tries the mean of its recent weights.
        epochs: The maximum number of passes over the text.
        tuning_epochs: The maximum after a warm start. At its default, a lower
            ``epochs`` holds too.
        patience: Epochs with no gain on validation text before training stops.
        learning_rate: The peak rate, which falls linearly to 0 at the epoch limit.
        batch_tokens: Tokens in each update. At its default, small texts get fewer.
        mixed_precision: Whether training may multiply in bfloat16 where that is
            faster. Weights, sums and all scoring stay float32.
        device: ``"cpu"``, ``"cuda"`` or ``"cuda:N"``; see :func:`choose_device`.
        order: A feed-forward (5) or factorised (2) network sees one word fewer.
    """

    architecture: str = "lstm"
    hidden_size: int = 256
    layers: int = 1
    output: str = "auto"
    classes: int | None = None
    tied: bool = True
    dropout: float = 0.25
    weight_decay: float = 0.6
    averaging: bool = True
    epochs: int = 8
    tuning_epochs: int = 2
    patience: int = 2
    learning_rate: float = 0.008
    batch_tokens: int = 1024
    mixed_precision: bool = True
    device: str | None = None
    order: int | None = None

    def __post_init__(self) -> None:
        check_choice("`architecture`", self.architecture, ARCHITECTURES)
        check_choice("`output`", self.output, OUTPUTS)
        self._check_count("hidden_size", 8192)
        self._check_count("layers", 8)
        self._check_count("batch_tokens", 1 << 17)
        for name in ("epochs", "tuning_epochs", "patience"):
            self._check_count(name)
        if self.classes is not None:
            self._check_count("classes", 4096)
            if self.output == "full":
                raise LwrnnlmError('Give `classes` or `output="full"`, not both.')
        if self.order is not None:
            self._check_count("order", MAX_ORDER, minimum=2)
            if self.architecture not in WINDOW_ORDERS:
                raise LwrnnlmError(
                    f"The {self.architecture} architecture has no window. Leave out "
                    '`order`, or give `architecture="feedforward"`.'
                )
        check_range("`dropout`", self.dropout, 0, 0.9)
        check_range("`weight_decay`", self.weight_decay, 0, 1)
        check_range("`learning_rate`", self.learning_rate, 1e-6, 0.05)
        if self.device is not None:
            choose_device(self.device)

    @property
    def window(self) -> int | None:
        """How many words the network sees, or None if it is recurrent."""
        order = self.order or WINDOW_ORDERS.get(self.architecture)
        return order and order - 1

    def _check_count(
        self, name: str, maximum: int | None = None, minimum: int = 1
    ) -> None:
        parameter, value = f"`{name}`", getattr(self, name)
        if not isinstance(value, int):
            raise LwrnnlmError(f"{parameter} is {value!r}, but must be a whole number.")
        check_range(parameter, value, minimum, maximum)

    def to_dict(self) -> dict[str, Any]:
        """Returns the settings under their keys in ``model.json``."""
        return {key: getattr(self, key) for key in _STORED_KEYS}

    def format_checkpoint_key(self) -> bytes:
        """Returns the settings as checkpoint keys hash them.

        The device may change between runs, and the weights' shapes tell the order.
        """
        values = self.to_dict() | {"device": None}
        pairs = (f"{key}={value!r}" for key, value in values.items() if key != "order")
        return f"NetworkSettings({', '.join(pairs)})".encode()

    def is_default(self, name: str) -> bool:
        """Tells whether the field ``name`` has its default value."""
        return bool(getattr(self, name) == getattr(NetworkSettings, name))

    def count_epochs(self, is_warm_start: bool) -> int:
        """Returns the maximum number of epochs."""
        if not is_warm_start:
            return self.epochs
        if self.is_default("tuning_epochs"):
            return min(self.epochs, self.tuning_epochs)
        return self.tuning_epochs

    def replace_shape(self, other: NetworkSettings) -> NetworkSettings:
        """Returns these training settings, for a network built as ``other`` is."""
        return replace(self, **{name: getattr(other, name) for name in SHAPE_FIELDS})
