"""One sample of a latent words model's parameters."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lwrnnlm_plugin.core.storage import Record
from lwrnnlm_plugin.lm.latent.emission import Emission
from lwrnnlm_plugin.lm.ngram.model import NgramModel
from lwrnnlm_plugin.lm.protocol import LanguageModel
from lwrnnlm_plugin.text.vocabulary import Vocabulary


@dataclass(frozen=True, eq=False)
class Instance:
    """Emissions and transitions.

    Attributes:
        emission: P(observed word | latent word).
        ngram: An LW's transitions. In an LRN it only proposes Viterbi candidates.
        network: An LRN's transitions.
        assignment: In an LW, the chain's last latent word for each training token.
    """

    emission: Emission
    ngram: NgramModel
    network: LanguageModel | None = None
    assignment: np.ndarray | None = None

    @property
    def transitions(self) -> LanguageModel:
        """The model of the latent words."""
        return self.network or self.ngram

    def to_record(self) -> Record:
        """Returns the instance as it is saved."""
        parts = {"emission": self.emission.to_record(), "ngram": self.ngram.to_record()}
        if self.network is not None:
            parts["network"] = self.network.to_record()
        arrays = {} if self.assignment is None else {"assignment": self.assignment}
        return Record("instance", arrays=arrays, parts=parts)

    @classmethod
    def from_record(cls, record: Record, vocab: Vocabulary) -> Instance:
        """Returns the instance that :meth:`to_record` serialized."""
        network = None
        if "network" in record.parts:
            from lwrnnlm_plugin.neural.model import NeuralModel

            network = NeuralModel.from_record(record.parts["network"], vocab)
        return cls(
            Emission.from_record(record.parts["emission"]),
            NgramModel.from_record(record.parts["ngram"], vocab),
            network,
            record.arrays.get("assignment"),
        )
