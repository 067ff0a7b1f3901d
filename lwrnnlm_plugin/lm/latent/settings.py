"""The settings of latent words models. Importing them loads no library."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from lwrnnlm_plugin.core.errors import check_choice, check_range
from lwrnnlm_plugin.core.symbols import MAX_ORDER

AVERAGES = ("token", "sentence")


@dataclass(frozen=True)
class LwSettings:
    """How an LW model is trained.

    Attributes:
        order: The order of the latent n-gram.
        instances: Independent Gibbs chains, each of which gives one instance.
        sweeps: Passes of each chain over the text.
        chain_order: The highest order used while sampling. The latent words that
            result are then modeled at ``order``.
        alpha: The strength of the emissions' unigram prior.
        beta: The strength of their prior on a latent word emitting itself.
        draws: Candidates for each token, or 0 to score the whole vocabulary.
    """

    order: int = 3
    instances: int = 10
    sweeps: int = 8
    chain_order: int = 3
    alpha: float = 1.0
    beta: float = 3.0
    draws: int = 7

    def __post_init__(self) -> None:
        check_range("`order`", self.order, 1, MAX_ORDER)
        check_range("`chain_order`", self.chain_order, 1, MAX_ORDER)
        check_range("`instances`", self.instances, 1, 1000)
        check_range("`sweeps`", self.sweeps, 1)
        check_range("`alpha`", self.alpha, 1e-6, 1e9)
        check_range("`beta`", self.beta, 0, 1e9)
        check_range("`draws`", self.draws, 0, 1000)

    def to_dict(self) -> dict[str, Any]:
        """Returns the settings by their stored keys, whose order is stored too."""
        return {
            "order": self.order,
            "instances": self.instances,
            "sweeps": self.sweeps,
            "chain_order": self.chain_order,
            "alpha": self.alpha,
            "beta": self.beta,
            "draws": self.draws,
        }


@dataclass(frozen=True)
class MarginalSettings:
    """The beam settings of marginal scoring, which sums over latent paths.

    Scores are normalized probabilities at any setting; wider ones lower the perplexity.

    Attributes:
        beam: The maximum number of latent histories in a state.
        candidates: The shortlist size: how many latent words each instance scores
            separately for one observed word. The others are pooled.
        merge: Histories whose last ``merge`` words (at most 2) are equal are merged.
            With 0, none are.
        floor: Histories below this fraction of the best one's weight are pruned.
    """

    beam: int = 8
    candidates: int = 32
    merge: int = 2
    floor: float = 0.01

    def __post_init__(self) -> None:
        check_range("`beam`", self.beam, 1, 100_000)
        check_range("`candidates`", self.candidates, 1)
        check_range("`merge`", self.merge, 0, 2)
        check_range("`floor`", self.floor, 0, 1)

    def to_dict(self) -> dict[str, Any]:
        """Returns the settings by their stored keys."""
        return {
            "beam": self.beam,
            "candidates": self.candidates,
            "merge": self.merge,
            "floor": self.floor,
        }

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> MarginalSettings:
        """Returns the settings that :meth:`to_dict` serialized."""
        return cls(
            values["beam"], values["candidates"], values["merge"], values["floor"]
        )


@dataclass(frozen=True)
class ViterbiSettings:
    """How Viterbi scoring looks for the best latent path.

    Attributes:
        paths: Candidate paths for each sentence, divided among the instances.
            The observed words are always a further candidate.
        sweeps: Each candidate is the best of this many Gibbs samples.
        average: Whether instances are averaged at every ``"token"``, or once for a
            ``"sentence"`` as in the paper's Equation 7.
    """

    paths: int = 10
    sweeps: int = 4
    average: str = "token"

    def __post_init__(self) -> None:
        check_range("`paths`", self.paths, 1, 100_000)
        check_range("`sweeps`", self.sweeps, 1)
        check_choice("`average`", self.average, AVERAGES)
