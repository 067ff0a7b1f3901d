"""Sampling from many n-gram models without advancing the state of each."""

from collections.abc import Sequence

import numpy as np

from lwrnnlm_plugin.core.symbols import BOS
from lwrnnlm_plugin.lm.ensemble_state import EnsembleState
from lwrnnlm_plugin.lm.ngram.model import NgramModel
from lwrnnlm_plugin.lm.protocol import LanguageModel, State


class WindowState(EnsembleState):
    """An ensemble of n-gram models whose state is the last ``width`` words.

    Only the member that a word is sampled from looks them up.
    """

    def __init__(self, models: Sequence[LanguageModel], width: int) -> None:
        super().__init__(models)
        self.width = width

    def start(self) -> State:
        return (np.full((1, self.width), BOS, np.int32),)

    def advance(self, state: State, rows: np.ndarray, words: np.ndarray) -> State:
        return (np.column_stack([state[0][rows, 1:], words]),)

    def draw(
        self,
        state: State,
        rows: np.ndarray,
        member_indices: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        words = np.empty(len(rows), np.int32)
        for index, model in enumerate(self.models):
            selected = np.flatnonzero(member_indices == index)
            model_state, model_rows = model.start(), np.zeros(len(selected), np.int64)
            # Reading <s> takes an n-gram to its start, from any state.
            for column in state[0][rows[selected]].T:
                model_state = model.advance(model_state, model_rows, column)
                model_rows = np.arange(len(selected))
            words[selected] = model.draw(model_state, model_rows, rng)
        return words


def create_sampling_ensemble(ensemble: EnsembleState) -> EnsembleState:
    """Returns a :class:`WindowState` if it needs fewer lookups, else ``ensemble``."""
    models, width = ensemble.models, ensemble.models[0].context_length
    is_uniform = all(
        isinstance(model, NgramModel) and model.context_length == width
        for model in models
    )
    if is_uniform and width and width < len(models):
        return WindowState(models, width)
    return ensemble
