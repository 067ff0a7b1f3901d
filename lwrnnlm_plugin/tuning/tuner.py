"""Tuning rescoring weights on a dev set, and selecting the LMs that help."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from lwrnnlm_plugin.core.errors import (
    LwrnnlmError,
    check_choice,
    check_range,
    create_file_error,
)
from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.core.score_weights import FIRST_PASS_LM, LETTERS, WORDS, Feature
from lwrnnlm_plugin.hypotheses.nbest import REFERENCE_SCORES, NBestLists
from lwrnnlm_plugin.metrics.bootstrap import compute_resampled_sums
from lwrnnlm_plugin.metrics.wer import compute_percentage, split_tokens
from lwrnnlm_plugin.rescoring.nbest import compute_total_scores
from lwrnnlm_plugin.rescoring.score_cache import TokenScores
from lwrnnlm_plugin.scoring.incremental import (
    REGISTERED_FEATURES,
    compute_extra_features,
)
from lwrnnlm_plugin.scoring.weights import Term, Weights
from lwrnnlm_plugin.tuning.objective import (
    MAX_ERROR_COST,
    MIN_ERROR_COST,
    Fit,
    Objective,
    compute_error_cost,
)

COMBINATIONS = ("auto", "linear", "log-linear")
# A gain is significant if this fraction of bootstrap resamples shows it.
CONFIDENCE = 0.9
# Long lists are tuned on this many top hypotheses under each intermediate fit.
_SHORTLIST_SIZE = 24
_MAX_SHORTLIST_ROUNDS = 3
# Fewer lists cannot show whether smoothing costs errors.
_MIN_UTTERANCES_TO_SHARPEN = 100
# A smaller step size is reported in a note.
_MIN_UNREPORTED_STEP_SIZE = 0.8

# The optional features in a fit: LMs, keyed by their index, and extra scores.
Selection = tuple[Feature, ...]


@dataclass(frozen=True)
class Tuning:
    """The result of tuning.

    Attributes:
        weights: The tuned weights.
        first_pass_wer: The tuning set's error rate without them.
        wer: Its error rate with them.
        dropped: The LMs and extra scores that got weight 0.
        notes: The reasons for that, and any weight at the edge of its range.
        step_size: The fraction of the fitted change from the first pass that
            cross-validation supports, and that ``weights`` applies.
    """

    weights: Weights
    first_pass_wer: float
    wer: float
    dropped: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    step_size: float = 1.0


def _compute_confidence(gains: np.ndarray) -> float:
    """Returns the fraction of bootstrap resamples in which there is a gain."""
    # Two fits of one model differ by the optimizer's tolerance, which is not a gain.
    return float(np.mean(compute_resampled_sums(gains)[0] > 0.02))


def _eliminate_features(
    fit: Callable[[Selection], Fit], selection: Selection
) -> tuple[Selection, dict[Feature, float]]:
    """Drops the least useful feature and refits, while the loss is not significant.

    Of two redundant features, one is dropped and the other then becomes significant.
    The loss is also measured from the full fit, so that small losses cannot add up.

    Returns:
        The remaining features, and the confidence in the gain of each dropped one.
    """
    full_fit, dropped = fit(selection), {}
    while selection:
        without = {x: tuple(y for y in selection if y != x) for x in selection}
        confidences = {
            name: max(
                _compute_confidence(fit(others).losses - baseline.losses)
                for baseline in {fit(selection), full_fit}
            )
            for name, others in without.items()
        }
        candidates = [x for x in reversed(selection) if confidences[x] < CONFIDENCE]
        if not candidates:
            break
        name = min(candidates, key=lambda x: round(fit(without[x]).losses.sum(), 2))
        selection, dropped[name] = without[name], confidences[name]
    return selection, dropped


@dataclass(frozen=True, eq=False)
class _Tuner:
    """A tuning set with its LMs' scores. ``neutral`` weights give the first pass."""

    lists: NBestLists
    lm_scores: Sequence[TokenScores]
    neutral: Weights
    ignored_scores: Sequence[str]

    @property
    def added_count(self) -> int:
        return len(self.lm_scores) - self.neutral.subtracted

    def check_options(self, combine: str) -> None:
        """Refuses tuning options that cannot apply to these lists and LMs."""
        choices = ("letters", "spelling", *self.lists.extra)
        for name in self.ignored_scores:
            if name.lower() not in REFERENCE_SCORES and name not in REGISTERED_FEATURES:
                check_choice("`ignore_scores`", name, choices)
        vocabularies = {x.vocabulary for x in self.lm_scores[: self.added_count]}
        if combine == "linear" and len(vocabularies) == self.added_count > 1:
            raise LwrnnlmError(
                '`combine="linear"` needs LMs with one vocabulary, but each of `lms` '
                "has its own. Train them with the same vocabulary, or omit `combine`."
            )

    def fit(
        self,
        objective: Objective,
        selection: Selection,
        is_linear: bool,
        error_cost: float = MAX_ERROR_COST,
    ) -> Fit:
        groups: dict[object, tuple[int, ...]] = {}
        for i in (int(name.key) for name in selection if name.kind == "lm"):
            is_interpolated = is_linear and i < self.added_count
            key = self.lm_scores[i].vocabulary if is_interpolated else i
            groups[key] = (*groups.get(key, ()), i)
        terms = list(groups.values())
        # Terms with one vocabulary share their OOV weights, which the first one holds.
        first_lms = {self.lm_scores[x[0]].vocabulary: x[0] for x in reversed(terms)}
        built_in = [
            Feature(x, i) for i in first_lms.values() for x in ("oov", "spelling")
        ]
        built_in += [LETTERS] if self.neutral.unit == "word" else []
        features = [WORDS, *(name for name in selection if name.kind == "extra")]
        ignored = {"letters", "spelling"}.intersection(self.ignored_scores)
        features += [name for name in built_in if name.kind not in ignored]
        return objective.fit(terms, features, error_cost)

    def build_weights(self, fit: Fit, step_size: float = 1.0) -> Weights:
        weights, terms = fit.shrink_weights(step_size), []
        for group in fit.groups:
            values = np.array([weights[Feature("lm", i)] for i in group])
            scale = float(values.sum())
            oov_penalty = 0.0 - weights.get(Feature("oov", group[0]), 0.0)
            spelling_scale = weights.get(Feature("spelling", group[0]), 0.0)
            if scale or oov_penalty or spelling_scale:
                mixture = tuple((values / scale).tolist()) if len(group) > 1 else (1.0,)
                scale *= 1 if group[0] < self.added_count else -1
                terms.append(Term(group, mixture, scale, oov_penalty, spelling_scale))
        return replace(
            self.neutral,
            terms=tuple(terms),
            first_pass_lm_scale=weights.get(FIRST_PASS_LM, 1.0),
            word_penalty=0.0 - weights.get(WORDS, 0.0),
            letter_bonus=weights.get(LETTERS, 0.0),
            extra=weights.get_extra_weights(),
        )

    def count_errors(self, weights: Weights) -> np.ndarray:
        """Returns the errors of each list's best hypothesis."""
        totals = compute_total_scores(self.lists, weights, self.lm_scores)
        return self.lists.errors(weights.unit)[self.lists.best(totals)]

    def build_objective(self, selection: Selection, is_linear: bool) -> Objective:
        """Shortlists the hypotheses that can win, in lists where errors differ."""
        lists, unit = self.lists, self.neutral.unit
        features = {Feature("extra", name): x for name, x in lists.extra.items()}
        features[WORDS] = lists.lengths(unit)
        if "letters" not in self.ignored_scores:
            features[LETTERS] = lists.lengths("char")
        is_contested = lists.find_contested(unit)
        ranks = np.arange(len(lists.texts)) - lists.offsets[lists.owners]
        is_listed, totals = np.zeros(len(ranks), bool), lists.score
        for _ in range(_MAX_SHORTLIST_ROUNDS):
            order = np.lexsort((-totals, ~lists.distinct, lists.owners))
            is_listed[order[ranks < _SHORTLIST_SIZE]] = True
            # Duplicates of a text would pool their posteriors, which decoding does not.
            indices = np.flatnonzero(
                is_listed & lists.distinct & is_contested[lists.owners]
            )
            objective = Objective(
                lists, indices, unit, features, self.lm_scores, self.added_count
            )
            if is_listed.all():
                break
            weights = self.build_weights(self.fit(objective, selection, is_linear))
            totals = compute_total_scores(lists, weights, self.lm_scores)
            if np.mean(is_listed[lists.best(totals)][is_contested]) > 0.995:
                break
        return objective

    def select_fit(
        self, objective: Objective, selection: Selection, combine: str, keep_all: bool
    ) -> tuple[Fit, dict[Feature, float]]:
        """Selects the combination, the features and the error cost."""
        fit = cache(lambda names, is_linear: self.fit(objective, names, is_linear))
        options = [True, False] if combine == "auto" else [combine == "linear"]
        is_linear = min(options, key=lambda x: fit(selection, x).losses.sum())
        dropped: dict[Feature, float] = {}
        if not keep_all:
            selection, dropped = _eliminate_features(
                lambda x: fit(x, is_linear), selection
            )
        first_pass_errors = int(self.count_errors(self.neutral).sum())
        error_cost = compute_error_cost(first_pass_errors)
        smooth = self.fit(objective, selection, is_linear, error_cost)
        is_small = objective.utterance_count < _MIN_UTTERANCES_TO_SHARPEN
        if error_cost == MIN_ERROR_COST or is_small:
            return smooth, dropped
        # Smoothing is reduced only where it clearly costs errors.
        sharp = self.fit(objective, selection, is_linear, MIN_ERROR_COST)
        errors = [self.count_errors(self.build_weights(x)) for x in (smooth, sharp)]
        is_worst = errors[0].sum() > max(first_pass_errors, errors[1].sum())
        if is_worst or _compute_confidence(errors[0] - errors[1]) >= CONFIDENCE:
            return sharp, dropped
        return smooth, dropped

    def describe_feature(self, name: Feature) -> str:
        """Returns what notes call an LM or an extra score."""
        if name.kind == "lm":
            return self.neutral.lms[int(name.key)]
        return f"the score {name.key!r}"

    def describe_active_bounds(self, fit: Fit) -> list[str]:
        notes = [
            f"The scale of {self.describe_feature(name)} is 0, at the edge of its "
            "range: the tuning set would give it the opposite sign."
            for name, weight in fit.weights.items()
            if name.kind == "lm" and weight == 0
        ]
        if fit.ignores_acoustic:
            notes.append(
                "The weights are at the edge of their range: the first pass's score "
                "has almost no weight. Check that higher scores are better, and that "
                "the tuning set is not in an LM's training text."
            )
        return notes


def _add_registered_features(lists: NBestLists, ignored: Sequence[str]) -> NBestLists:
    """Returns ``lists`` with the nonzero registered features as extra scores."""
    names = [x for x in REGISTERED_FEATURES if x not in (*lists.extra, *ignored)]
    features = compute_extra_features(names, lists.texts)
    extra = {str(name.key): values for name, values in features.items() if values.any()}
    return replace(lists, extra=extra | lists.extra) if extra else lists


def tune(
    lists: NBestLists,
    scores: Sequence[TokenScores],
    names: Sequence[str] | None = None,
    *,
    subtracted: int = 0,
    ignore_scores: Sequence[str] = (),
    combine: str = "auto",
    keep_all: bool = False,
    unit: str = "word",
    scoring: str = "marginal",
) -> Tuning:
    """Tunes all weights jointly, against the errors on ``lists``.

    Args:
        lists: The dev set. Utterances with no reference are ignored.
        scores: Each LM's scores of it, with those to subtract last.
        names: The LMs' names.
        subtracted: How many LMs are subtracted.
        ignore_scores: Extra scores and registered features to omit. The names
            ``"letters"`` and ``"spelling"`` omit those terms.
        combine: How LMs with one vocabulary combine: ``"linear"`` at each token,
            ``"log-linear"``, or ``"auto"`` for whichever suits the dev set.
        keep_all: Whether to keep even LMs whose gain is within bootstrap noise,
            and skip the cross-validation.
        unit: ``"word"`` for WER, or ``"char"`` for CER.
        scoring: How the LMs were scored, to be saved with the weights.
    """
    check_choice("`combine`", combine, COMBINATIONS)
    check_range("`subtracted`", subtracted, 0, len(scores))
    check_references(lists)
    lm_names = tuple(names or (f"LM {i + 1}" for i in range(len(scores))))
    neutral = Weights(lm_names, subtracted=subtracted, scoring=scoring, unit=unit)
    lists = _add_registered_features(lists, ignore_scores)
    tuner = _Tuner(lists, scores, neutral, ignore_scores)
    tuner.check_options(combine)
    selection = (
        *(Feature("lm", i) for i in range(len(scores))),
        *(Feature("extra", name) for name in lists.extra if name not in ignore_scores),
    )
    first_pass_errors, weights, notes = tuner.count_errors(neutral), neutral, []
    dropped: dict[Feature, float] = {}
    if not lists.find_contested(unit).any():
        notes.append("No weights can change the errors on the tuning set.")
    else:
        objective = tuner.build_objective(selection, combine != "log-linear")
        fit, dropped = tuner.select_fit(objective, selection, combine, keep_all)
        step_size = 1.0 if keep_all else objective.cross_validate(fit)
        weights = tuner.build_weights(fit, step_size)
        notes += [
            f"{tuner.describe_feature(name)} gets weight 0: its gain on the tuning set "
            f"is within bootstrap noise (a gain in {confidence:.0%} of resamples, and "
            f"{CONFIDENCE:.0%} is needed)."
            for name, confidence in dropped.items()
        ]
        gains = first_pass_errors - tuner.count_errors(weights)
        # Without any new score, only a clear gain may change the first pass.
        is_better = (
            _compute_confidence(gains) >= 0.975
            if len(dropped) == len(selection)
            else step_size > 0 and gains.sum() >= 0
        )
        if is_better or keep_all:
            notes += tuner.describe_active_bounds(fit)
            if step_size < _MIN_UNREPORTED_STEP_SIZE:
                notes.append(
                    f"Cross-validation supports {step_size:.0%} of the tuned change "
                    "from the first pass, and only that is applied. A larger tuning "
                    "set may gain more."
                )
        else:
            weights = neutral
    if weights is neutral:
        dropped, step_size = dict.fromkeys(selection, 0.0), 0.0
        notes.append(
            "All new scores get weight 0 and the first pass is unchanged, as no tuned "
            "weights make clearly fewer errors in cross-validation."
        )
    for note in notes:
        log.warning(note)
    length = sum(len(split_tokens(text, unit)) for text in lists.refs.values())
    return Tuning(
        weights,
        compute_percentage(first_pass_errors.sum(), length),
        compute_percentage(tuner.count_errors(weights).sum(), length),
        tuple(map(tuner.describe_feature, dropped)),
        tuple(notes),
        step_size,
    )


def check_references(lists: NBestLists) -> None:
    """Refuses a tuning set that has no references."""
    if not lists.refs:
        raise create_file_error(
            lists.name,
            None,
            'tuning needs references. Give each list a "ref", or a reference file.',
        )
