"""Tuning rescoring weights on N-best lists."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lwrnnlm_plugin.rescoring.nbest import Lists, Model, as_lists, as_scorers
from lwrnnlm_plugin.tuning.tuner import Tuning, check_references, tune


def tune_nbest(
    dev: Lists,
    lms: Sequence[Model],
    subtract: Sequence[Model] = (),
    *,
    scoring: str = "marginal",
    **options: Any,
) -> Tuning:
    """Runs LMs over dev lists, and tunes all weights.

    Args:
        dev: Lists with references, or their path.
        lms: The LMs to add.
        subtract: The LMs to subtract, such as a model of a decoder's internal LM.
        scoring: ``"marginal"`` or ``"viterbi"``, for LMs with latent words.
        options: Passed to :func:`lwrnnlm_plugin.tuning.tuner.tune`.

    Returns:
        The weights in ``weights``, with the dev set's WER before and after.
    """
    lists = as_lists(dev)
    check_references(lists)
    scorers = as_scorers(lms, scoring) + as_scorers(subtract, scoring)
    scores = [scorer(lists) for scorer in scorers]
    names = [scorer.name for scorer in scorers]
    tuning = tune(
        lists, scores, names, subtracted=len(subtract), scoring=scoring, **options
    )
    fingerprints = tuple(scorer.fingerprint for scorer in scorers)
    return replace(
        tuning, weights=replace(tuning.weights, lm_fingerprints=fingerprints)
    )
