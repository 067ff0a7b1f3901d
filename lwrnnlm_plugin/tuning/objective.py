"""A smooth approximation of the error count, and the optimizer that minimizes it.

The error count is piecewise constant, and on a small set its minimum is mostly noise.
Instead, the scores give each list a posterior p, and an utterance's loss is::

    -log(sum of p(h) * exp(-c * errors(h))) / c

That is the expected number of errors as the *error cost* c goes to 0, and the negative
log-likelihood of the best hypothesis as c grows. The acoustic weight is free here and
sets how sharp p is; all weights are divided by it afterward. A prior is added to the
sum of the losses, so it decides what a small set leaves open and has little effect on
a large one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize, minimize_scalar

from lwrnnlm_plugin.core.jit import kernel
from lwrnnlm_plugin.core.score_weights import (
    ACOUSTIC,
    FIRST_PASS_LM,
    Feature,
    FeatureValues,
    ScoreWeights,
)
from lwrnnlm_plugin.hypotheses.nbest import NBestLists
from lwrnnlm_plugin.rescoring.score_cache import TokenScores
from lwrnnlm_plugin.scoring.weights import MIN_LOG_PROB
from lwrnnlm_plugin.tuning.cross_validation import (
    compute_step_size,
    get_regularization_factor,
    needs_validation,
    split_folds,
)
from lwrnnlm_plugin.tuning.prior import FeatureStatistics, Prior, get_feature_spec

# The error cost with the lowest variance, and the one closest to the error count.
MAX_ERROR_COST, MIN_ERROR_COST = 3.0, 0.1
# Sets with up to this many errors are tuned with MAX_ERROR_COST.
_SMALL_ERROR_COUNT = 600
# These are in units of each feature's standard deviation within a list.
_RIDGE, _RIDGE_DIAGONAL_OFFSET = 0.02, 1e-3
_MIN_ACOUSTIC_WEIGHT, _MIN_MIXTURE_WEIGHT = 0.02, 1e-3
_NEGLIGIBLE_DEVIATION_RATIO = 0.1
# See FeatureSpec.is_count.
_MIN_COUNT_DEVIATION = 0.5
# Cross-validation counts errors under a softmax of this inverse temperature.
_VALIDATION_SHARPNESS = 8.0
# That count is noisier than the loss, so its gain has a lower threshold.
_MIN_ERROR_Z_SCORE = 1.0


def compute_error_cost(error_count: int) -> float:
    """Returns the loss's c, which falls as a set has more errors."""
    ratio = min(1.0, _SMALL_ERROR_COUNT / max(1, error_count))
    return max(MIN_ERROR_COST, MAX_ERROR_COST * ratio**2)


@dataclass(frozen=True, eq=False)
class Fit:
    """The best weights for one selection of LMs and other features.

    Attributes:
        groups: The indices of the LMs of each term.
        weights: The weights, with the acoustic one at 1. An LM's is its term's scale
            times its interpolation weight. Constant features are omitted.
        losses: The loss of each utterance.
        scores: The total score of each hypothesis, minus the mean of its list.
        error_cost: The loss's c.
        ignores_acoustic: Whether the acoustic score is a negligible part of the total.
    """

    groups: Sequence[tuple[int, ...]]
    weights: ScoreWeights
    losses: np.ndarray
    scores: np.ndarray
    error_cost: float
    ignores_acoustic: bool = False

    def shrink_weights(self, step_size: float) -> ScoreWeights:
        """Interpolates the weights between the first pass (0) and this fit (1)."""
        return ScoreWeights(
            (
                name,
                step_size * x + (1 - step_size) * (name in (ACOUSTIC, FIRST_PASS_LM)),
            )
            for name, x in self.weights.items()
        )


@kernel
def _compute_mixture_gradients(
    probs: np.ndarray, offsets: np.ndarray, mixture: np.ndarray
) -> np.ndarray:
    """Returns the gradient of scale * log(mixture) in each scale * mixture[k].

    The function is homogeneous, so its value is the gradient times those products.
    """
    gradients = np.zeros((len(offsets) - 1, len(mixture)))
    for row in range(len(gradients)):
        total, product = 0.0, 1.0
        for token in range(offsets[row], offsets[row + 1]):
            mixed = 0.0
            for k in range(len(mixture)):
                mixed += mixture[k] * probs[token, k]
            inverse = 1 / mixed
            for k in range(len(mixture)):
                gradients[row, k] += probs[token, k] * inverse - 1
            product *= mixed
            if product < 1e-200:
                total, product = total + np.log(product), 1.0
        total += np.log(product)
        for k in range(len(mixture)):
            gradients[row, k] += total
    return gradients


class Objective:
    """The loss over a selection of the hypotheses of some lists.

    Args:
        lists: The tuning set.
        indices: The sorted indices of the selected hypotheses.
        unit: The errors to count: ``"word"`` or ``"char"``.
        features: The values for all hypotheses of any features besides the first
            pass's and the LMs'.
        lm_scores: Each LM's scores of all hypotheses.
        added_count: How many of the LMs, from the start, are not subtracted.
    """

    def __init__(
        self,
        lists: NBestLists,
        indices: np.ndarray,
        unit: str,
        features: FeatureValues,
        lm_scores: Sequence[TokenScores] = (),
        added_count: int = 0,
    ) -> None:
        _, self._starts, self._list_ids = np.unique(
            lists.owners[indices], return_index=True, return_inverse=True
        )
        errors = lists.errors(unit)[indices]
        self._errors = (
            errors - np.minimum.reduceat(errors, self._starts)[self._list_ids]
        )
        self.utterance_count = len(self._starts)
        # At MAX_ERROR_COST, the loss is close to a negative log-likelihood over c.
        factor = get_regularization_factor(self.utterance_count)
        self._prior_weight = factor**2 / MAX_ERROR_COST
        acoustic = lists.score - lists.first_pass_lm
        features = {ACOUSTIC: acoustic, FIRST_PASS_LM: lists.first_pass_lm, **features}
        columns = {name: values[indices] for name, values in features.items()}
        self._lm_scores = [scores.select_hypotheses(indices) for scores in lm_scores]
        for i, tokens in enumerate(self._lm_scores):
            log_probs = np.fmax(tokens.scores, MIN_LOG_PROB)
            columns |= tokens.compute_features(
                i, log_probs if i < added_count else -log_probs
            )
        self._subtracted = [
            Feature("lm", i) for i in range(added_count, len(lm_scores))
        ]
        self._means = {name: float(x.mean()) for name, x in columns.items()}
        self._first_pass = self._subtract_list_means(lists.score[indices])
        self._columns = {k: self._subtract_list_means(x) for k, x in columns.items()}
        self._deviations = {name: float(x.std()) for name, x in self._columns.items()}

    def _subtract_list_means(self, values: np.ndarray) -> np.ndarray:
        means = np.add.reduceat(values, self._starts) / np.bincount(self._list_ids)
        return values - means[self._list_ids]

    def _compute_softmax(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each list's log normalizer, and each hypothesis's posterior."""
        maxima = np.maximum.reduceat(scores, self._starts)
        masses = np.exp(scores - maxima[self._list_ids])
        sums = np.add.reduceat(masses, self._starts)
        return maxima + np.log(sums), masses / sums[self._list_ids]

    def _compute_losses(
        self, scores: np.ndarray, error_cost: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each utterance's loss, and the gradient in ``scores``."""
        log_sums, posterior = self._compute_softmax(scores)
        tilted_log_sums, tilted = self._compute_softmax(
            scores - error_cost * self._errors
        )
        return (log_sums - tilted_log_sums) / error_cost, (
            posterior - tilted
        ) / error_cost

    def _has_variance(self, name: Feature) -> bool:
        """Returns whether a feature's weight can change any ranking."""
        return self._deviations.get(name, 0) > 1e-6

    def _build_prior(self, names: Sequence[Feature], deviations: np.ndarray) -> Prior:
        statistics = []
        for name, deviation in zip(names, deviations.tolist(), strict=True):
            alias = Feature("subtracted_lm") if name in self._subtracted else name
            statistics.append(FeatureStatistics(alias, deviation, self._means[name]))
        return Prior.from_statistics(statistics, float(self._first_pass.std()))

    def _compute_first_pass_losses(self, error_cost: float) -> np.ndarray:
        """Returns each utterance's loss under the first pass, at its best sharpness."""
        scores = self._first_pass / (self._first_pass.std() or 1)
        prior = Prior.from_statistics([FeatureStatistics(ACOUSTIC, 1.0, 0.0)], 1.0)

        def compute_total(sharpness: float) -> float:
            penalty, _ = prior.compute_penalty(np.array([sharpness]))
            losses, _ = self._compute_losses(sharpness * scores, error_cost)
            return losses.sum() + _RIDGE * sharpness**2 + self._prior_weight * penalty

        best = minimize_scalar(compute_total, bounds=(0, 50), options={"xatol": 0.05})
        return self._compute_losses(best.x * scores, error_cost)[0]

    def _compute_expected_errors(self, scores: np.ndarray) -> np.ndarray:
        """Returns each list's error count, smoothed only where scores nearly tie."""
        sharpness = _VALIDATION_SHARPNESS / (self._first_pass.std() or 1)
        _, posterior = self._compute_softmax(sharpness * scores)
        return np.add.reduceat(posterior * self._errors, self._starts)

    def cross_validate(self, fit: Fit) -> float:
        """Returns the step size from the first pass toward a fit, from 0 to 1.

        The fit is repeated without each fold. On the held-out utterances, it must lower
        both the loss and the errors, and the less certain gain sets the step size.
        """
        if not needs_validation(self.utterance_count):
            return 1.0
        tuned_by_default = ACOUSTIC.kind, FIRST_PASS_LM.kind, "lm"
        names = [name for name in fit.weights if name.kind not in tuned_by_default]
        losses, errors = np.zeros((2, self.utterance_count))
        for held_out in split_folds(self.utterance_count):
            fold_fit = self.fit(fit.groups, names, fit.error_cost, ~held_out)
            losses[held_out] = fold_fit.losses[held_out]
            errors[held_out] = self._compute_expected_errors(fold_fit.scores)[held_out]
        error_gains = self._compute_expected_errors(self._first_pass) - errors
        return min(
            compute_step_size(self._compute_first_pass_losses(fit.error_cost) - losses),
            compute_step_size(error_gains, _MIN_ERROR_Z_SCORE),
        )

    def fit(
        self,
        groups: Sequence[tuple[int, ...]],
        features: Sequence[Feature],
        error_cost: float,
        is_training: np.ndarray | None = None,
    ) -> Fit:
        """Tunes the weights of some LMs and features, along with the first pass's.

        Args:
            groups: The indices of the LMs of each term.
            features: The other features.
            error_cost: The loss's c.
            is_training: True for each utterance to tune on. By default, all. The result
                has the losses of the others too.
        """
        mask = (
            np.ones(self.utterance_count) if is_training is None else 1.0 * is_training
        )
        hypothesis_mask = mask[self._list_ids]
        names = [ACOUSTIC, *filter(self._has_variance, [FIRST_PASS_LM, *features])]
        mixtures = []
        for group in groups:
            if len(group) > 1:
                scores = np.stack([self._lm_scores[i].scores for i in group], axis=1)
                probs = np.exp(np.fmax(scores, MIN_LOG_PROB))
                span = slice(len(names), len(names) + len(group))
                mixtures.append((span, probs, self._lm_scores[group[0]].offsets))
            names += [Feature("lm", i) for i in group]
        matrix = np.stack([self._columns[name] for name in names], axis=1)
        specs = list(map(get_feature_spec, names))
        # The optimizer's variables are the weights times these standard deviations.
        deviations = np.maximum(
            [self._deviations[x] if self._has_variance(x) else 1 for x in names],
            [_MIN_COUNT_DEVIATION * spec.is_count for spec in specs],
        )
        lower_bounds = deviations * [spec.lower_bound for spec in specs]
        lower_bounds[0] = _MIN_ACOUSTIC_WEIGHT if self._has_variance(ACOUSTIC) else 1.0
        for span, _, _ in mixtures:
            lower_bounds[span] = _MIN_MIXTURE_WEIGHT
        # The ridge is on the total score's variance, so duplicates gain nothing.
        ridge = matrix.T @ matrix / len(matrix) / np.outer(deviations, deviations)
        np.fill_diagonal(ridge, 1 + _RIDGE_DIAGONAL_OFFSET)
        ridge *= _RIDGE
        prior, prior_weight = self._build_prior(names, deviations), self._prior_weight

        def compute_losses(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            weights = point / deviations
            for span, probs, offsets in mixtures:
                mixture = weights[span] / weights[span].sum()
                matrix[:, span] = _compute_mixture_gradients(probs, offsets, mixture)
            losses, gradient = self._compute_losses(matrix @ weights, error_cost)
            return losses, (gradient * hypothesis_mask) @ matrix / deviations

        def compute_objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            losses, gradient = compute_losses(point)
            penalty, prior_gradient = prior.compute_penalty(point / deviations)
            return (
                losses @ mask + point @ ridge @ point + prior_weight * penalty,
                gradient
                + 2 * ridge @ point
                + prior_weight * prior_gradient / deviations,
            )

        initial = np.array([0.3 * (name.kind == "lm") for name in names])
        initial[0] = 1.0
        if FIRST_PASS_LM in names:
            initial[1] = min(1.0, deviations[1] / deviations[0])
        point = minimize(
            compute_objective,
            initial,
            jac=True,
            method="L-BFGS-B",
            bounds=[(bound, np.inf) for bound in lower_bounds],
            options={"ftol": 1e-8, "maxiter": 200},
        ).x
        values = point / deviations / (point[0] / deviations[0])
        losses, _ = compute_losses(point)
        scores = matrix @ values
        ignores_acoustic = self._has_variance(ACOUSTIC) and (
            self._deviations[ACOUSTIC]
            < _NEGLIGIBLE_DEVIATION_RATIO * self._subtract_list_means(scores).std()
        )
        weights = ScoreWeights(zip(names, values.tolist(), strict=True))
        return Fit(groups, weights, losses, scores, error_cost, bool(ignores_acoustic))
