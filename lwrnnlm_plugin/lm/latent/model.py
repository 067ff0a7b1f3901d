"""The latent words model: emissions over n-gram (LW) or network (LRN) transitions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from lwrnnlm_plugin.core.arrays import validate_ids
from lwrnnlm_plugin.core.errors import LwrnnlmError, check_choice
from lwrnnlm_plugin.core.storage import Record
from lwrnnlm_plugin.lm.ensemble_state import EnsembleState
from lwrnnlm_plugin.lm.latent.beam import expand_histories, prune_beam
from lwrnnlm_plugin.lm.latent.instance import Instance
from lwrnnlm_plugin.lm.latent.settings import MarginalSettings, ViterbiSettings
from lwrnnlm_plugin.lm.latent.shortlist import Shortlist, build_shortlist
from lwrnnlm_plugin.lm.latent.viterbi import ViterbiScorer
from lwrnnlm_plugin.lm.latent.window_state import create_sampling_ensemble
from lwrnnlm_plugin.lm.protocol import (
    SCORINGS,
    LanguageModel,
    Scorer,
    State,
    select_states,
)
from lwrnnlm_plugin.lm.streams import sample_streams
from lwrnnlm_plugin.text.vocabulary import Vocabulary

_Expectation = Callable[[State, np.ndarray], np.ndarray]


@dataclass
class _Extensions:
    """The latent extensions of a batch of arcs, as :func:`prune_beam` takes them.

    Attributes:
        scores: The log probability of each arc's observed word.
        histories: The active histories of all arcs, as rows of the flattened beams.
        arc_offsets: Where each arc's histories start.
        offsets: For each instance, where each history's extensions start.
        latent: For each instance, the latent word of each extension.
        mass: For each instance, the probability of each extension.
    """

    scores: np.ndarray
    histories: np.ndarray
    arc_offsets: np.ndarray
    offsets: list[np.ndarray]
    latent: list[np.ndarray]
    mass: list[np.ndarray]


def _flatten_beams(state: State) -> State:
    """Turns (batch, beam, ...) arrays into one batch of latent histories."""
    return tuple(array.reshape(-1, *array.shape[2:]) for array in state)


class LatentModel(LanguageModel):
    """P(w, h) = prod_k (1/T) sum_t P_t(w_k | h_k) P_t(h_k | h_<k), summed over h.

    Scores are marginal: a true left-to-right probability. A state is a beam of latent
    histories: their weights, their last latent words, then each instance's
    transition state, all as (batch, beam, ...).

    Attributes:
        instances: The T instances, which share one latent history.
        settings: The training settings, which are saved with the model.
        search: The beam settings of marginal scoring.
    """

    def __init__(
        self,
        instances: Sequence[Instance],
        settings: dict[str, Any] | None = None,
        search: MarginalSettings | None = None,
    ) -> None:
        self.instances = list(instances)
        self.vocab = instances[0].ngram.vocab
        self.settings = settings or {}
        self.search = search or MarginalSettings()
        self._ensemble = EnsembleState([instance.transitions for instance in instances])
        self.batch_size = max(1, min(512, 8192 // self.search.beam))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.instances, self.settings, self.search)

    def with_scoring(self, scoring: str, **search: Any) -> Scorer:
        check_choice("`scoring`", scoring, SCORINGS)
        settings = ViterbiSettings() if scoring == "viterbi" else self.search
        if unknown_names := search.keys() - vars(settings).keys():
            raise LwrnnlmError(
                f'`{min(unknown_names)}` does not apply to `scoring="{scoring}"`.'
            )
        settings = replace(settings, **search)
        if isinstance(settings, ViterbiSettings):
            return ViterbiScorer(self, self.instances, settings)
        return LatentModel(self.instances, self.settings, settings) if search else self

    @cached_property
    def _shortlists(self) -> list[tuple[Shortlist, _Expectation]]:
        result, size = [], self.search.candidates
        for instance in self.instances:
            classes = getattr(instance.network, "word_classes", None)
            shortlist = build_shortlist(instance.emission, size, classes)
            expectation = instance.transitions.expectation(shortlist.residual)
            result.append((shortlist, expectation))
        return result

    def _pack_beams(
        self, weights: np.ndarray, latent: np.ndarray, transition_state: State
    ) -> State:
        """Builds beams from one row of ``transition_state`` per positive weight."""
        is_active, arrays = weights > 0, []
        for array in transition_state:
            arrays.append(np.zeros(weights.shape + array.shape[1:], array.dtype))
            arrays[-1][is_active] = array
        return (weights / weights.sum(axis=1, keepdims=True), latent, *arrays)

    def start(self) -> State:
        weights = np.eye(1, self.search.beam)
        latent = np.zeros(weights.shape, np.int32)
        return self._pack_beams(weights, latent, self._ensemble.start())

    def hidden(self, state: State) -> np.ndarray:
        """Returns an LRN's concatenated network outputs, averaged over the beam."""
        weights, outputs = state[0], []
        members = self._ensemble.split_state(_flatten_beams(state[2:]))
        for transitions, member_state in members:
            if not hasattr(transitions, "hidden"):
                raise LwrnnlmError("An LW has no hidden state. Use an RNN or an LRN.")
            outputs.append(transitions.hidden(member_state).reshape(*weights.shape, -1))
        return np.einsum("ib,ibh->ih", weights, np.concatenate(outputs, axis=2))

    def _extend_histories(
        self, state: State, rows: np.ndarray, words: np.ndarray
    ) -> _Extensions:
        words = validate_ids(words, len(self.vocab), len(rows))
        arcs, slots = np.nonzero(state[0][rows])
        histories = np.asarray(rows, np.int64)[arcs] * self.search.beam + slots
        weights = state[0].ravel()[histories] / len(self.instances)
        distinct, inverse = np.unique(histories, return_inverse=True)
        arc_offsets = np.searchsorted(arcs, np.arange(len(rows) + 1))
        result = _Extensions(np.zeros(len(rows)), histories, arc_offsets, [], [], [])
        observed, offset = words[arcs], 0
        members = self._ensemble.split_state(_flatten_beams(state[2:]))
        for index, (transitions, member_state) in enumerate(members):
            shortlist, expectation = self._shortlists[index]
            sources, entries, offsets = expand_histories(observed, shortlist.starts)
            latent = shortlist.latent[entries]
            scores = transitions.log_probs(member_state, histories[sources], latent)
            mass = np.exp(scores, dtype=np.float64) * shortlist.probabilities[entries]
            # Latent words outside the shortlist continue as the observed word itself.
            residual = expectation(member_state, distinct)[inverse]
            mass[offsets[:-1]] += residual * shortlist.residual_distribution[observed]
            mass *= weights[sources]
            result.scores += np.add.reduceat(mass, offsets[arc_offsets[:-1]])
            result.offsets.append(offsets + offset)
            result.latent.append(latent)
            result.mass.append(mass)
            offset += len(mass)
        with np.errstate(divide="ignore"):
            result.scores = np.log(result.scores).astype(np.float32)
        return result

    def log_probs(
        self, state: State, rows: np.ndarray, words: np.ndarray
    ) -> np.ndarray:
        chunk_size, parts = 4 * self.batch_size, [np.empty(0, np.float32)]
        for i in range(0, len(rows), chunk_size):
            chunk = slice(i, i + chunk_size)
            extensions = self._extend_histories(state, rows[chunk], words[chunk])
            parts.append(extensions.scores)
        return np.concatenate(parts)

    def step(
        self, state: State, rows: np.ndarray, words: np.ndarray
    ) -> tuple[np.ndarray, State]:
        if not len(rows):
            return np.empty(0, np.float32), select_states(state, np.arange(0))
        extensions, search = self._extend_histories(state, rows, words), self.search
        last_latent = state[1].ravel()[extensions.histories].astype(np.int64)
        # The merge key is what two histories must share, besides the new latent word.
        weights, sources, latent = prune_beam(
            extensions.arc_offsets,
            (extensions.histories, 0 * last_latent, last_latent)[search.merge],
            np.stack(extensions.offsets),
            np.concatenate(extensions.latent),
            np.concatenate(extensions.mass),
            search.beam,
            float(search.floor),
        )
        is_active = weights > 0
        histories = extensions.histories[sources[is_active]]
        transition_state = self._ensemble.advance(
            _flatten_beams(state[2:]), histories, latent[is_active]
        )
        return extensions.scores, self._pack_beams(weights, latent, transition_state)

    def advance(self, state: State, rows: np.ndarray, words: np.ndarray) -> State:
        return self.step(state, rows, words)[1]

    def distribution(self, state: State) -> np.ndarray:
        total = np.zeros((len(state[0]), len(self.vocab)))
        for row, weights in enumerate(state[0]):
            slots = np.flatnonzero(weights)
            transition_state = tuple(array[row, slots] for array in state[2:])
            members = self._ensemble.split_state(transition_state)
            for index, (transitions, member_state) in enumerate(members):
                shortlist, _ = self._shortlists[index]
                latent = weights[slots] @ np.exp(transitions.distribution(member_state))
                mass = latent[shortlist.latent] * shortlist.probabilities
                total[row] += np.add.reduceat(mass, shortlist.starts[:-1])
                residual = latent @ shortlist.residual
                total[row] += residual * shortlist.residual_distribution
        with np.errstate(divide="ignore"):
            return np.log(total / len(self.instances)).astype(np.float32)

    def _sample_words(
        self,
        ensemble: EnsembleState,
        transition_state: State,
        rows: np.ndarray,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Samples an instance per row, and returns its latent and observed words."""
        instance_indices = rng.integers(len(self.instances), size=len(rows))
        latent = ensemble.draw(transition_state, rows, instance_indices, rng)
        words = np.empty_like(latent)
        for index, instance in enumerate(self.instances):
            selected = np.flatnonzero(instance_indices == index)
            words[selected] = instance.emission.draw(latent[selected], rng)
        return latent, words

    def draw(
        self, state: State, rows: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        sums = np.cumsum(state[0][rows], axis=1)
        slots = (sums < rng.random((len(rows), 1)) * sums[:, -1:]).sum(axis=1)
        histories = rows * self.search.beam + slots
        transition_state = _flatten_beams(state[2:])
        return self._sample_words(self._ensemble, transition_state, histories, rng)[1]

    def sample(self, words: int, rng: np.random.Generator) -> np.ndarray:
        def sample_step(transition_state: State) -> tuple[np.ndarray, State]:
            rows = np.arange(len(transition_state[0]))
            latent, observed = self._sample_words(ensemble, transition_state, rows, rng)
            return observed, ensemble.advance(transition_state, rows, latent)

        ensemble = create_sampling_ensemble(self._ensemble)
        return sample_streams(ensemble.start(), sample_step, words, ensemble.batch_size)

    def to_record(self) -> Record:
        parts = {
            f"instance-{i}": instance.to_record()
            for i, instance in enumerate(self.instances)
        }
        settings = {**self.settings, "search": self.search.to_dict()}
        return Record("latent", settings, parts=parts)

    @classmethod
    def from_record(cls, record: Record, vocab: Vocabulary) -> LatentModel:
        """Returns the model that :meth:`to_record` serialized."""
        settings = dict(record.settings)
        search = MarginalSettings.from_dict(settings.pop("search"))
        parts = (part for part in record.parts.values() if part.kind == "instance")
        instances = [Instance.from_record(part, vocab) for part in parts]
        return cls(instances, settings, search)
