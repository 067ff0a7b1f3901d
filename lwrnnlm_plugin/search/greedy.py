"""Greedy CTC decoding, without a language model."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby

import numpy as np

from lwrnnlm_plugin.graphs.lang import Lang
from lwrnnlm_plugin.text.word_segmentation import segment_words


def decode_ctc_greedy(log_probs: np.ndarray, blank_id: int = 0) -> list[int]:
    """Returns each frame's best token, with repeats and blanks removed."""
    runs = groupby(log_probs.argmax(axis=1).tolist())
    return [token_id for token_id, _ in runs if token_id != blank_id]


class Transcriber:
    """Decodes token ids, and segments text without spaces by the lang dir's words."""

    def __init__(self, lang: Lang) -> None:
        self._lang = lang

    def __call__(self, tokens: Iterable[int]) -> str:
        table = self._lang.symbol_table
        text = table.decode(tokens)
        if table.boundary or table.kind == "word":
            return text
        return " ".join(segment_words(text, self._lang.word_ids))
