"""Applying rescoring weights to N-best lists."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError, create_file_error
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.score_weights import FIRST_PASS, FIRST_PASS_LM, Feature
from lwrnnlm_plugin.hypotheses.nbest import NBestLists, read_nbest
from lwrnnlm_plugin.lm.protocol import Scorer
from lwrnnlm_plugin.metrics.bootstrap import paired_bootstrap
from lwrnnlm_plugin.metrics.icefall_files import write_icefall_files
from lwrnnlm_plugin.metrics.wer import (
    compute_percentage,
    count_errors,
    write_set_transcripts,
)
from lwrnnlm_plugin.rescoring.lm_matching import match_weights
from lwrnnlm_plugin.rescoring.score_cache import ListScorer
from lwrnnlm_plugin.scoring.incremental import (
    REGISTERED_FEATURES,
    compute_extra_features,
)
from lwrnnlm_plugin.scoring.weights import ByModel, Weights, check_mixture

# A loaded model, its path, or a ListScorer of either.
Model = ListScorer | Scorer | PathLike
Lists = NBestLists | PathLike


@dataclass(frozen=True, eq=False)
class Rescored:
    """One set after rescoring.

    Attributes:
        lists: The N-best lists.
        scores: Each hypothesis's new score.
        oov_rates: The percentage of the references' tokens that are OOV for each
            LM in use, by the LM's name.
    """

    lists: NBestLists
    scores: np.ndarray
    oov_rates: dict[str, float]

    @property
    def hyps(self) -> dict[str, str]:
        """The new best text of every utterance, by id."""
        return self.lists.transcripts(self.lists.best(self.scores))

    @property
    def first_pass(self) -> dict[str, str]:
        """The first pass's best text of every utterance, by id."""
        return self.lists.transcripts(self.lists.best(self.lists.score))

    def summary(self) -> dict[str, Any]:
        """Returns the set's entry of ``results.json``. Rates need references."""
        lists, hyps, first_pass = self.lists, self.hyps, self.first_pass
        counts = {
            "utterances": len(hyps),
            "changed": sum(text != first_pass[key] for key, text in hyps.items()),
            "empty": sum(not text for text in hyps.values()),
        }
        if not lists.refs:
            return dict.fromkeys(["wer", "first_pass_wer", "oracle_wer"]) | counts
        after, before = (count_errors(lists.refs, x) for x in (hyps, first_pass))
        oracle_errors = np.minimum.reduceat(lists.errors(), lists.offsets[:-1])
        interval = paired_bootstrap(after, before).interval
        return {
            "wer": after.rate,
            "first_pass_wer": before.rate,
            "oracle_wer": compute_percentage(oracle_errors.sum(), after.lengths.sum()),
            "cer": count_errors(lists.refs, hyps, "char").rate,
            "first_pass_cer": count_errors(lists.refs, first_pass, "char").rate,
            "wer_change_interval": list(interval) if interval else None,
            "oov_rates": self.oov_rates,
            **counts,
        }

    def save(self, directory: PathLike) -> None:
        """Writes ``hyp.txt`` and, with references, ``ref.txt`` and icefall's files."""
        refs, hyps = self.lists.refs, self.hyps
        write_set_transcripts(directory, hyps, refs or None)
        if refs:
            systems = {"first-pass": self.first_pass, "rescored": hyps}
            write_icefall_files(directory, Path(directory).name, refs, systems)


def as_lists(lists: Lists) -> NBestLists:
    """Returns ``lists``, or reads them if it is a path."""
    return lists if isinstance(lists, NBestLists) else read_nbest(lists)


def as_scorers(models: Sequence[Model], scoring: str) -> list[ListScorer]:
    """Wraps each model or path that is not yet a :class:`ListScorer`."""
    if isinstance(models, str | os.PathLike):
        raise LwrnnlmError(f"Pass a list of models, not the single path {models}.")
    return [x if isinstance(x, ListScorer) else ListScorer(x, scoring) for x in models]


def compute_total_scores(
    lists: NBestLists, weights: Weights, lm_scores: ByModel
) -> np.ndarray:
    """Returns each hypothesis's new score, from the used LMs' :class:`TokenScores`."""
    score_weights = weights.to_score_weights()
    features = {FIRST_PASS: lists.score, FIRST_PASS_LM: lists.first_pass_lm}
    features |= weights.compute_length_features(lists.lengths)
    absent = [
        name for name in score_weights.get_extra_weights() if name not in lists.extra
    ]
    missing = [name for name in absent if name not in REGISTERED_FEATURES]
    if FIRST_PASS_LM in score_weights and not lists.first_pass_lm.any():
        missing.append("first_pass_lm")
    if missing and len(lists.texts) > len(lists.ids):
        raise create_file_error(
            lists.name,
            None,
            f"the weights use the score {missing[0]!r}, which these hypotheses lack. "
            "Add it, or tune on lists from the same first pass.",
        )
    registered = [name for name in absent if name in REGISTERED_FEATURES]
    features |= compute_extra_features(registered, lists.texts)
    features |= {Feature("extra", name): x for name, x in lists.extra.items()}
    for index, term in enumerate(weights.terms):
        check_mixture({lm_scores[i].vocabulary for i in term.members})
        tokens = lm_scores[term.members[0]]
        mixed = term.interpolate({i: lm_scores[i].scores for i in term.members})
        features |= tokens.compute_features(index, mixed)
    return score_weights.compute_total(features)


def rescore_nbest(
    lists: Lists,
    lms: Sequence[Model],
    weights: Weights,
    subtract: Sequence[Model] = (),
    *,
    match_lms: str = "content",
) -> Rescored:
    """Applies weights to lists. Only the LMs that have a weight are run.

    Args:
        lists: The lists, or their path. References are optional.
        lms: The LMs that the weights were tuned for, in any order.
        weights: From :func:`tune_nbest` or :meth:`Weights.load`.
        subtract: The subtracted LMs, likewise.
        match_lms: ``"content"`` refuses other LMs. ``"position"`` applies the weights
            to the given LMs in order, unchecked.

    Returns:
        The new scores, with the best texts in ``hyps`` and WERs in ``summary()``.
    """
    lists = as_lists(lists)
    scorers = as_scorers(lms, weights.scoring) + as_scorers(subtract, weights.scoring)
    weights = match_weights(
        weights, scorers[: len(lms)], scorers[len(lms) :], match_lms
    )
    totals = compute_total_scores(
        lists, weights, {i: scorers[i](lists) for i in weights.used}
    )
    used = [scorers[i] for i in weights.used if lists.refs]
    return Rescored(lists, totals, {x.name: x.oov_rate(lists.refs) for x in used})
