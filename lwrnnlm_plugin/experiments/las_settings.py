"""The settings of the small attention decoder. This module does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from lwrnnlm_plugin.core.errors import check_choice, check_range

FUSIONS = ("none", "deep", "cold")
# The field for each key of a model directory's settings.
_STORED_FIELDS = {
    "fusion": "fusion",
    "hidden_size": "hidden_size",
    "dropout": "dropout",
    "masking": "masking",
    "epochs": "epochs",
    "learning_rate": "learning_rate",
    "batch_size": "batch_size",
    "seed": "seed",
}


@dataclass(frozen=True)
class LasSettings:
    """The settings of one listen-attend-spell decoder.

    Args:
        fusion: ``"none"``, ``"deep"`` or ``"cold"``.
        hidden_size: The size of the LSTM and of the output's hidden layer.
        dropout: The fraction of units that is zeroed in training.
        masking: The fraction of input frames that is zeroed in training. The CTC model
            is nearly always correct, so without masking a decoder learns only to copy.
        epochs: The number of epochs. The best on the validation set is kept.
        learning_rate: Adam's initial learning rate, which decays linearly to 0.
        batch_size: The number of utterances in each update.
        seed: The seed of all random choices.
    """

    fusion: str = "none"
    hidden_size: int = 128
    dropout: float = 0.1
    masking: float = 0.1
    epochs: int = 16
    learning_rate: float = 0.005
    batch_size: int = 16
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("`fusion`", self.fusion, FUSIONS)
        check_range("`hidden_size`", self.hidden_size, 2, 4096)
        check_range("`dropout`", self.dropout, 0, 0.9)
        check_range("`masking`", self.masking, 0, 0.9)
        check_range("`epochs`", self.epochs, 1)
        check_range("`learning_rate`", self.learning_rate, 1e-6, 0.05)
        check_range("`batch_size`", self.batch_size, 1)
        check_range("`seed`", self.seed, 0, 2**32)

    def to_dict(self) -> dict[str, Any]:
        """Returns the settings by their stored keys."""
        return {key: getattr(self, name) for key, name in _STORED_FIELDS.items()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Inverts :meth:`to_dict`, and ignores other keys."""
        return cls(**{name: stored[key] for key, name in _STORED_FIELDS.items()})
