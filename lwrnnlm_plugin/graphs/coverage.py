"""The check that a symbol table or lexicon matches a vocabulary."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.core.symbols import SPECIAL_WORDS
from lwrnnlm_plugin.text.vocabulary import Vocabulary

MIN_COVERAGE = 0.5


def check_coverage(
    symbols: Sequence[str],
    is_covered: Sequence[bool] | np.ndarray,
    table_name: str,
    symbols_name: str,
    remedy: str,
    probabilities: np.ndarray | None = None,
    min_coverage: float = MIN_COVERAGE,
) -> None:
    """Raises if a table covers too few of ``symbols``, and warns if it lacks any.

    Args:
        symbols: The words or tokens that the table should have.
        is_covered: Whether it has each.
        table_name: The table's name in messages.
        symbols_name: The name of ``symbols`` in messages.
        remedy: The end of the error message.
        probabilities: Each symbol's weight. By default all are equal.
        min_coverage: The smallest acceptable fraction of the total weight.
    """
    weights = np.ones(len(symbols)) if probabilities is None else probabilities
    missing = np.flatnonzero(np.logical_not(is_covered) & (weights > 0))
    coverage = 1 - weights[missing].sum() / weights.sum() if weights.any() else 0.0
    ranked = missing[np.argsort(-weights[missing], kind="stable")]
    examples = " ".join(symbols[i] for i in ranked[:5])
    share = f"{coverage:.1%} of {symbols_name}"
    if probabilities is not None:
        share += " by probability"
    if coverage < min_coverage:
        raise LwrnnlmError(
            f"{table_name} covers only {share}, and lacks {examples!r}. {remedy}"
        )
    if len(missing):
        message = "%s covers %s. The other %d are omitted, such as %r."
        log.warning(message, table_name, share, len(missing), examples)


def check_token_coverage(
    vocab: Vocabulary,
    tokens: Sequence[str],
    path: object,
    min_coverage: float = MIN_COVERAGE,
) -> None:
    """Checks that an LM predicts the ``tokens`` that were read from ``path``.

    All entries have equal weight, as a word LM's most frequent words are tokens too.
    """
    entries = vocab.words[len(SPECIAL_WORDS) :]
    check_coverage(
        entries,
        list(map(set(tokens).__contains__, entries)),
        str(path),
        "the model's vocabulary",
        "The units do not match: train the model on the acoustic model's tokens.",
        min_coverage=min_coverage,
    )
