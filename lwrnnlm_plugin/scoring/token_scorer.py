"""A language model over an acoustic model's token ids."""

from __future__ import annotations

from typing import Any

import numpy as np

from lwrnnlm_plugin.core.arrays import validate_ids
from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.symbols import EOS, SPECIAL_WORDS, UNK
from lwrnnlm_plugin.lm.loading import as_model
from lwrnnlm_plugin.lm.protocol import LanguageModel, State, select_states
from lwrnnlm_plugin.scoring.lm_scorer import LmScorer
from lwrnnlm_plugin.scoring.weights import MIN_LOG_PROB
from lwrnnlm_plugin.text.labels import Labels, as_labels
from lwrnnlm_plugin.text.symbol_table import WORD_START_MARK
from lwrnnlm_plugin.text.vocabulary import Vocabulary


def _map_tokens(vocab: Vocabulary, tokens: Labels) -> np.ndarray | None:
    """Returns the LM's id of each acoustic token, or None if it predicts words."""
    kind, lm_tokens = vocab.units.kind, set(vocab.words[len(SPECIAL_WORDS) :])
    if kind == "piece":
        lm_tokens.update(Labels(vocab.units.pieces()).ordinary)
    symbols = tokens.table.get_lm_symbols(vocab.units.boundary)
    unmatched = sorted(lm_tokens.difference(symbols))
    if kind == "piece":
        unmatched += sorted(tokens.ordinary - lm_tokens)
    if not unmatched or (kind == "char" and 10 * len(unmatched) < len(lm_tokens)):
        return np.maximum(vocab.ids(symbols), UNK)
    if kind == "word" and not any(WORD_START_MARK in word for word in lm_tokens):
        tokens.check_model(vocab)
        return None
    raise LwrnnlmError(
        f"The LM and the acoustic model have different tokenizers: {len(unmatched):,} "
        f"tokens, such as {unmatched[0]!r}, are in only one of them. Train the LM with "
        "the acoustic model's bpe.model or characters."
    )


class TokenScorer(LmScorer):
    """An LM that also reads and predicts the tokens of an acoustic model.

    Args:
        model: The LM, or its path. One with another tokenizer is refused.
        tokens: The acoustic model's symbol table.

    Attributes:
        lm_ids: The LM's id of each token, or None if the LM predicts words.
    """

    def __init__(self, model: LanguageModel | PathLike, tokens: Any) -> None:
        super().__init__(as_model(model))
        self.tokens = as_labels(tokens)
        self.lm_ids = _map_tokens(self.model.vocab, self.tokens)

    def check_token_level(self, purpose: str) -> None:
        """Refuses an LM of words, which cannot serve ``purpose``."""
        if self.lm_ids is None:
            raise LwrnnlmError(
                f"Unit mismatch: {purpose} scores each token, and this LM predicts "
                "words. Train it with the acoustic model's bpe.model, or use "
                "modified_beam_search_lm_rescore."
            )

    def validate_tokens(self, tokens: Any) -> np.ndarray:
        """Returns token ids as an array, if the symbol table has them all."""
        tokens = np.asarray(tokens, np.int64)
        self.tokens.check(tokens)
        return validate_ids(tokens, len(self.tokens.symbols))

    def encode_tokens(self, tokens: Any) -> np.ndarray:
        """Returns the LM's ids of the acoustic model's ``tokens``."""
        assert self.lm_ids is not None
        return self.lm_ids[self.validate_tokens(tokens)]

    def start_batch(self, batch_size: int) -> State:
        """Returns ``batch_size`` states at the start of a sentence."""
        return select_states(self.start(), np.zeros(batch_size, np.int64))

    def score_next_tokens(self, state: State, end_token: int) -> np.ndarray:
        """Returns floored (batch, tokens) log probabilities, as float32."""
        assert self.lm_ids is not None
        columns = self.lm_ids.copy()
        columns[end_token] = EOS
        log_probs = self.model.distribution(state)[:, columns]
        return np.fmax(log_probs, MIN_LOG_PROB).astype(np.float32, copy=False)
