"""Linear interpolation of any models, at every token."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.core.storage import Record
from lwrnnlm_plugin.lm.ensemble_state import EnsembleState
from lwrnnlm_plugin.lm.protocol import LanguageModel, Scorer, State
from lwrnnlm_plugin.text.corpus import Corpus


def normalize_weights(
    weights: Sequence[float] | np.ndarray | None, count: int
) -> np.ndarray:
    """Returns ``count`` validated weights that sum to one; equal ones for None."""
    values = np.ones(count) if weights is None else np.array(weights, np.float64)
    if values.shape != (count,) or not (
        values.min() >= 0 and 0 < values.sum() < np.inf
    ):
        raise LwrnnlmError(
            f"`weights` is {values.tolist()}, but must be {count} finite numbers, one "
            "for each model: none negative, and not all 0."
        )
    return values / values.sum()


def interpolate_log_probs(
    scores: Sequence[np.ndarray], weights: np.ndarray
) -> np.ndarray:
    """Returns the log of the weighted mean of the probabilities."""
    max_score = np.nan_to_num(np.max(scores, axis=0), neginf=0)
    total = sum(
        weight * np.exp(logp - max_score)
        for weight, logp in zip(weights, scores, strict=True)
    )
    with np.errstate(divide="ignore"):
        return (max_score + np.log(total)).astype(np.float32)


def fit_mixture_weights(scores: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the weights that maximize the tokens' likelihood, found by EM."""
    likelihoods = np.exp(scores - np.max(scores, axis=0), dtype=np.float64)
    weights = normalize_weights(None, len(scores))
    for _ in range(2000):
        gradient = likelihoods @ (1 / (weights @ likelihoods)) / likelihoods.shape[1]
        weights *= gradient
        # By concavity, no other weights gain more than this many nats per token.
        if gradient.max() - 1 < 1e-6:
            break
    return weights / weights.sum()


class SentenceMixture(Scorer):
    """A mixture of scorers that may need the whole sentence.

    Attributes:
        members: Scorers with one vocabulary.
        weights: Their weights, which sum to one.
    """

    def __init__(
        self,
        members: Sequence[Scorer],
        weights: Sequence[float] | np.ndarray | None = None,
    ) -> None:
        if not members or any(member.vocab != members[0].vocab for member in members):
            raise LwrnnlmError(
                "A mixture needs models with one vocabulary. Train them on the same "
                "text, or with the same vocabulary file."
            )
        self.members, self.vocab = list(members), members[0].vocab
        self.weights = normalize_weights(weights, len(members))
        self.is_probability = all(member.is_probability for member in members)

    def token_scores(self, corpus: Corpus) -> np.ndarray:
        scores = [member.token_scores(corpus) for member in self.members]
        return interpolate_log_probs(scores, self.weights)

    def to_record(self) -> Record:
        parts = {
            f"member-{i}": member.to_record() for i, member in enumerate(self.members)
        }
        return Record("mixture", {"weights": self.weights.tolist()}, parts=parts)


class Mixture(SentenceMixture, LanguageModel):
    """A linear interpolation of language models, computed exactly at each token.

    Args:
        members: Models with one vocabulary.
        weights: Their weights, which are scaled to sum to one. By default, equal.
    """

    def __init__(
        self,
        members: Sequence[LanguageModel],
        weights: Sequence[float] | np.ndarray | None = None,
    ) -> None:
        super().__init__(members, weights)
        self.batch_size = min(member.batch_size for member in members)
        self.releases_gil = all(member.releases_gil for member in members)
        lengths = [member.context_length for member in members]
        if None not in lengths:
            self.context_length = max(length or 0 for length in lengths)

    @cached_property
    def _ensemble(self) -> EnsembleState:
        return EnsembleState(cast(list[LanguageModel], self.members))

    def with_scoring(self, scoring: str, **search: Any) -> Scorer:
        members = [member.with_scoring(scoring, **search) for member in self.members]
        models = [member for member in members if isinstance(member, LanguageModel)]
        if len(models) < len(members):
            return SentenceMixture(members, self.weights)
        return Mixture(models, self.weights) if search else self

    def start(self) -> State:
        return self._ensemble.start()

    def log_probs(
        self, state: State, rows: np.ndarray, words: np.ndarray
    ) -> np.ndarray:
        pairs = self._ensemble.split_state(state)
        scores = [member.log_probs(part, rows, words) for member, part in pairs]
        return interpolate_log_probs(scores, self.weights)

    def advance(self, state: State, rows: np.ndarray, words: np.ndarray) -> State:
        return self._ensemble.advance(state, rows, words)

    def step(
        self, state: State, rows: np.ndarray, words: np.ndarray
    ) -> tuple[np.ndarray, State]:
        pairs = self._ensemble.split_state(state)
        steps = [member.step(part, rows, words) for member, part in pairs]
        next_state = tuple(array for _, part in steps for array in part)
        return interpolate_log_probs(
            [scores for scores, _ in steps], self.weights
        ), next_state

    def distribution(self, state: State) -> np.ndarray:
        pairs = self._ensemble.split_state(state)
        scores = [member.distribution(part) for member, part in pairs]
        return interpolate_log_probs(scores, self.weights)

    def draw(
        self, state: State, rows: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        member_indices = rng.choice(len(self.members), len(rows), p=self.weights)
        return self._ensemble.draw(state, rows, member_indices, rng)

    @classmethod
    def from_record(
        cls, record: Record, deserialize_member: Callable[[Record], LanguageModel]
    ) -> Mixture:
        """Returns the mixture that :meth:`to_record` serialized."""
        weights = record.settings["weights"]
        parts = (record.parts[f"member-{i}"] for i in range(len(weights)))
        return cls([deserialize_member(part) for part in parts], weights)
