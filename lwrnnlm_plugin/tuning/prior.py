"""The prior distribution of the weights, which a small dev set cannot determine.

The weights here are log odds: how much one unit of a feature adds to the log odds that
a hypothesis is the best of its list. An LM's weight in these units varies little
between recognizers. The first pass's weight is relative to the standard deviation of
its scores, so the prior does not depend on their scale. Each marginal is a Student's
t distribution, whose heavy tails let strong evidence override it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lwrnnlm_plugin.core.score_weights import Feature
from lwrnnlm_plugin.scoring.incremental import REGISTERED_FEATURES, FeatureSpec
from lwrnnlm_plugin.scoring.lm_scorer import LmScorer
from lwrnnlm_plugin.scoring.oov_model import SPELLING_SPEC

_DEGREES_OF_FREEDOM = 4.0
# The median of the first pass's weight times its standard deviation, the scale of that
# product's log, and an offset that keeps the log finite at a weight of 0.
_FIRST_PASS_MEDIAN, _FIRST_PASS_LOG_SCALE, _FIRST_PASS_OFFSET = 2.0, 0.4, 0.3
# LMs whose scores have a larger standard deviation get a proportionally lower weight.
_MAX_LM_DEVIATION = 5.0
# At the mode, the length term cancels this fraction of the LMs' mean log probability.
_LENGTH_COMPENSATION = 0.5
# By kind. The prior mean of LMs is that of the total weight of all LMs of the kind.
_BUILT_IN_SPECS = {
    **LmScorer.features,
    "subtracted_lm": LmScorer.features["lm"]._replace(prior_mean=0.05),
    "spelling": SPELLING_SPEC,
    "first_pass_lm": FeatureSpec(lower_bound=0.0),
    "words": FeatureSpec(0.0, 0.7, is_count=True),
    "letters": FeatureSpec(0.0, 0.12, is_count=True),
    "graph_words": FeatureSpec(is_count=True),
    "graph_unknowns": FeatureSpec(is_count=True),
}
# The scale for a feature in unknown units, in units of its standard deviation.
_STANDARDIZED_SCALE = 0.5


def get_feature_spec(feature: Feature) -> FeatureSpec:
    """Returns the spec of a built-in or registered feature, or else the default."""
    name = str(feature.key)
    if feature.kind == "extra" and name in REGISTERED_FEATURES:
        return REGISTERED_FEATURES[name].features[name]
    return _BUILT_IN_SPECS.get(feature.kind, FeatureSpec())


class FeatureStatistics(NamedTuple):
    """The statistics of one feature on the tuning set.

    Attributes:
        name: The feature. A subtracted LM's has the kind ``"subtracted_lm"``.
        deviation: Its standard deviation within a list.
        mean: Its mean over all hypotheses.
    """

    name: Feature
    deviation: float
    mean: float


@dataclass(frozen=True, eq=False)
class Prior:
    """Independent t distributions of ``transform @ weights - location``.

    Attributes:
        transform: A row for each weight but the first pass's.
        location: The mode of each row's value.
        first_pass_deviation: The standard deviation of the first pass's scores.
    """

    transform: np.ndarray
    location: np.ndarray
    first_pass_deviation: float

    @classmethod
    def from_statistics(
        cls, features: Sequence[FeatureStatistics], first_pass_deviation: float
    ) -> Prior:
        """Builds the prior. ``features[0]`` is the acoustic score."""
        kinds = [feature.name.kind for feature in features]
        means, scales = np.array(
            [_get_marginal(x, kinds.count(x.name.kind)) for x in features]
        ).T
        transform = np.eye(len(features))
        if "first_pass_lm" in kinds:
            # At the mode, the first pass's LM keeps its weight against the acoustics.
            transform[kinds.index("first_pass_lm"), 0] = -1
        lengths = [kinds.index(x) for x in ("letters", "words") if x in kinds]
        if lengths:
            row = lengths[0]
            for column, feature in enumerate(features):
                if feature.name.kind in ("lm", "subtracted_lm"):
                    per_length = feature.mean / features[row].mean
                    transform[row, column] = _LENGTH_COMPENSATION * per_length
        transform /= scales[:, None]
        return cls(transform[1:], (means / scales)[1:], first_pass_deviation)

    def compute_penalty(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Returns the negative log density, up to a constant, and its gradient."""
        sharpness = weights[0] * self.first_pass_deviation + _FIRST_PASS_OFFSET
        log_ratio = np.log(sharpness / (_FIRST_PASS_MEDIAN + _FIRST_PASS_OFFSET))
        residuals = np.append(
            self.transform @ weights - self.location, log_ratio / _FIRST_PASS_LOG_SCALE
        )
        exponent = _DEGREES_OF_FREEDOM + 1
        derivatives = exponent * residuals / (_DEGREES_OF_FREEDOM + residuals**2)
        gradient = derivatives[:-1] @ self.transform
        gradient[0] += (
            derivatives[-1]
            * self.first_pass_deviation
            / sharpness
            / _FIRST_PASS_LOG_SCALE
        )
        penalty = exponent / 2 * np.log1p(residuals**2 / _DEGREES_OF_FREEDOM).sum()
        return float(penalty), gradient


def _get_marginal(feature: FeatureStatistics, count: int) -> tuple[float, float]:
    """Returns the mean and scale of one of ``count`` weights of the same kind."""
    spec = get_feature_spec(feature.name)
    scale = spec.prior_scale or _STANDARDIZED_SCALE / feature.deviation
    if feature.name.kind in ("lm", "subtracted_lm"):
        factor = min(1.0, _MAX_LM_DEVIATION / feature.deviation)
        return factor * spec.prior_mean / count, factor * scale
    return spec.prior_mean, scale
