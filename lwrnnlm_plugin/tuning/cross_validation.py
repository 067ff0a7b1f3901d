"""Cross-validation: how much of a tuned change the evidence of a dev set supports."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

_MIN_FOLDS, _MAX_FOLDS = 2, 10
# The fold count times the utterance count stays near this, which bounds the time.
_UTTERANCE_BUDGET = 1000
# A held-out gain of at most this many standard errors leaves the baseline unchanged.
_MIN_Z_SCORE = 1.25
# Up to this many utterances, the prior and that threshold apply in full.
_SMALL_SET_SIZE = 200


def get_regularization_factor(utterance_count: int) -> float:
    """Returns 1 for a small set, and beyond that falls like the weights' variance."""
    return min(1.0, _SMALL_SET_SIZE / utterance_count)


def needs_validation(utterance_count: int) -> bool:
    """Returns whether a set is small enough for a few weights to overfit it."""
    return utterance_count < _UTTERANCE_BUDGET


def split_folds(utterance_count: int) -> Iterator[np.ndarray]:
    """Yields, for each fold, a mask that is true at its held-out utterances."""
    fold_count = np.clip(_UTTERANCE_BUDGET // utterance_count, _MIN_FOLDS, _MAX_FOLDS)
    folds = np.arange(utterance_count) % fold_count
    return (folds == fold for fold in np.unique(folds))


def compute_step_size(gains: np.ndarray, min_z_score: float = _MIN_Z_SCORE) -> float:
    """Returns the fraction of a tuned change to apply, given its held-out gains.

    This is a positive-part James-Stein factor: 0 for a gain within noise, and close to
    1 for a gain of many standard errors. The standard error is that under a mean of 0,
    so a gain on a single utterance gives 0 however large it is.

    Args:
        gains: For each utterance, the baseline's loss minus the loss under weights that
            were tuned without that utterance.
        min_z_score: The gain, in standard errors, up to which a small set gives 0.
    """
    threshold = min_z_score * get_regularization_factor(len(gains))
    z_score = float(gains.sum() / max(float(np.linalg.norm(gains)), 1e-9))
    return 1 - (threshold / max(z_score, threshold)) ** 2


def select_grid_point(errors: np.ndarray, coordinates: np.ndarray) -> int:
    """Selects a point of a grid of weights, shrunk toward the prior's mode.

    Args:
        errors: The error counts, as (point, utterance).
        coordinates: Each point's offset from the prior weights, in standard deviations
            of the prior, as (point, weight).

    Returns:
        The index of a point. Without evidence, it is the one nearest to the prior.
    """
    penalties = (coordinates**2).sum(axis=1) / 2
    baseline, gains = np.argmin(penalties), np.zeros(errors.shape[1])
    for held_out in split_folds(len(gains)):
        selected = np.argmin(errors[:, ~held_out].sum(axis=1) + penalties)
        gains[held_out] = (errors[baseline] - errors[selected])[held_out]
    offsets = coordinates - coordinates[baseline]
    best = offsets[np.argmin(errors.sum(axis=1) + penalties)]
    distances = np.linalg.norm(offsets - compute_step_size(gains) * best, axis=1)
    # Rounding to the grid must not give a point that is worse than the baseline.
    distances[errors.sum(axis=1) > errors[baseline].sum()] = np.inf
    return int(np.argmin(distances))
