"""The paired bootstrap over utterances (Bisani and Ney 2004)."""

from dataclasses import dataclass

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.metrics.wer import Errors, compute_percentage

RESAMPLE_COUNT = 2000
_BATCH_DRAWS = 2_000_000
# A sign test needs this many equal changes to be significant at the 5% level.
_MIN_EQUAL_CHANGES = 6


@dataclass(frozen=True)
class Difference:
    """A system's error rate minus a baseline's, in points. Negative is better.

    All but ``change`` are None if there are too few utterances to estimate a variance.

    Attributes:
        change: The observed difference.
        low: The lower end of the 95% interval.
        high: Its upper end.
        probability_better: The fraction of resamples in which the system is better.
    """

    change: float
    low: float | None = None
    high: float | None = None
    probability_better: float | None = None

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval, or None if there is none."""
        return None if self.low is None or self.high is None else (self.low, self.high)

    @property
    def significant(self) -> bool:
        """Whether there is an interval, and it excludes zero."""
        low, high = self.interval or (0.0, 0.0)
        return low > 0 or high < 0

    def __str__(self) -> str:
        if self.interval is None:
            return f"{self.change:+.2f} (too few utterances for an interval)"
        return f"{self.change:+.2f} [{self.low:+.2f}, {self.high:+.2f}]"


def compute_resampled_sums(*columns: np.ndarray, seed: int = 0) -> np.ndarray:
    """Sums each column over the same resamples of its rows: (column, resample)."""
    rng, size = np.random.default_rng(seed), len(columns[0])
    sums = np.zeros((len(columns), RESAMPLE_COUNT))
    step = max(1, _BATCH_DRAWS // max(1, size))
    for start in range(0, RESAMPLE_COUNT if size else 0, step):
        rows = rng.integers(size, size=(min(step, RESAMPLE_COUNT - start), size))
        sums[:, start : start + step] = [column[rows].sum(1) for column in columns]
    return sums


def paired_bootstrap(system: Errors, baseline: Errors, seed: int = 0) -> Difference:
    """Compares two systems that were scored against the same references.

    Args:
        system: The errors of the system under test, from :func:`count_errors`.
        baseline: The errors of the system to compare it with.
        seed: The random seed of the resampling.

    Returns:
        The difference of the error rates, with its 95% confidence interval.
    """
    if system.ids != baseline.ids or (system.lengths != baseline.lengths).any():
        raise LwrnnlmError("Score both systems on the same references.")
    change = system.per_utterance - baseline.per_utterance
    errors, words = compute_resampled_sums(change, system.lengths, seed=seed)
    low, high = np.percentile(100 * errors / np.maximum(words, 1), [2.5, 97.5]).tolist()
    observed = compute_percentage(change.sum(), system.lengths.sum())
    if low == high and len(change) < (_MIN_EQUAL_CHANGES if observed else 2):
        return Difference(observed)
    return Difference(observed, low, high, float(np.mean(errors < 0)))
