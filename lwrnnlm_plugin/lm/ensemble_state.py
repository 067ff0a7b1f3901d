"""The joint state of several models that read one history."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from lwrnnlm_plugin.lm.protocol import LanguageModel, State


class EnsembleState:
    """Concatenates the states of several models into one tuple of arrays."""

    def __init__(self, models: Sequence[LanguageModel]) -> None:
        self.models = list(models)
        self._offsets = [0, *accumulate(len(model.start()) for model in models)]
        self.batch_size = min(model.batch_size for model in models)

    def start(self) -> State:
        """Returns every model's start state."""
        return tuple(array for model in self.models for array in model.start())

    def split_state(self, state: State) -> list[tuple[LanguageModel, State]]:
        """Pairs every model with its own part of the state."""
        member_states = (state[low:high] for low, high in pairwise(self._offsets))
        return list(zip(self.models, member_states, strict=True))

    def advance(self, state: State, rows: np.ndarray, words: np.ndarray) -> State:
        """Advances every model."""
        return tuple(
            array
            for model, member_state in self.split_state(state)
            for array in model.advance(member_state, rows, words)
        )

    def draw(
        self,
        state: State,
        rows: np.ndarray,
        member_indices: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Samples a word for each ``rows[i]`` from ``models[member_indices[i]]``."""
        words = np.empty(len(rows), np.int32)
        for index, (model, member_state) in enumerate(self.split_state(state)):
            if len(selected := np.flatnonzero(member_indices == index)):
                words[selected] = model.draw(member_state, rows[selected], rng)
        return words
