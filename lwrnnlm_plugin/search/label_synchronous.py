"""Label-synchronous beam search over a decoder's scores plus language models'.

One call searches several utterances under several weights. Each such pair has its own
beam, but a hypothesis that is in many beams is one row of the decoder and is scored
once. A grid of weights therefore costs a few searches, not one for each point.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

import numpy as np
import torch

from lwrnnlm_plugin.core.errors import LwrnnlmError, check_range
from lwrnnlm_plugin.core.score_weights import ACOUSTIC, WORDS, Feature, ScoreWeights
from lwrnnlm_plugin.hypotheses.hypothesis import Hypothesis
from lwrnnlm_plugin.scoring.incremental import create_scorers
from lwrnnlm_plugin.scoring.prefix_scores import PrefixCache, PrefixScorer
from lwrnnlm_plugin.text.speller import Prefix, Speller, SpellerState

# The LMs score this many extensions for each hypothesis that a beam can hold.
_CANDIDATES_PER_HYPOTHESIS = 4
# A text has a repetition loop if it ends in this many copies of a phrase, and reaches
# this fraction of the token limit. Real speech stays far below it.
_MIN_LOOP_REPEATS, _MIN_LOOP_LENGTH_RATIO = 4, 0.75


class Decoder(Protocol):
    """A batch of hypotheses that are extended together, sorted by utterance.

    Attributes:
        end: The token that ends a sentence.
        limits: For each utterance, the most tokens that may come before its end.
    """

    end: int
    limits: Sequence[int]

    def start(self) -> torch.Tensor:
        """Starts a row per utterance, and returns (rows, tokens) log probabilities."""

    def step(self, rows: np.ndarray, tokens: np.ndarray) -> torch.Tensor:
        """Sets row ``i`` to ``rows[i]`` plus ``tokens[i]``, and scores next tokens."""


@dataclass(frozen=True)
class FusionWeights:
    """The weights of the terms that are added to the decoder's log probability.

    Attributes:
        lm_scales: The factor of each LM's score. A negative one subtracts that LM.
        length_bonus: Added for each word or, in unsegmented text, each character.
        extra: The weight of each feature of a registered scorer, by name.
    """

    lm_scales: tuple[float, ...] = ()
    length_bonus: float = 0.0
    extra: Mapping[str, float] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for scale in self.lm_scales:
            check_range("An LM's scale", scale, -100, 100)
        check_range("`length_bonus`", self.length_bonus, -100, 100)
        for name, weight in self.extra.items():
            check_range(f"The weight of {name!r}", weight, -1e6, 1e6)

    def to_score_weights(self) -> ScoreWeights:
        """Returns the nonzero weights. An LM's feature has its index as the key."""
        weights = ScoreWeights({ACOUSTIC: 1.0, WORDS: self.length_bonus})
        weights |= {Feature("lm", i): x for i, x in enumerate(self.lm_scales)}
        weights |= {Feature("extra", name): x for name, x in self.extra.items()}
        return weights.drop_zeros()


@dataclass(frozen=True)
class FusionBeam:
    """The pruning limits of a search.

    Attributes:
        beam: The most hypotheses to keep after each token.
        margin: The largest score difference from the best hypothesis, in nats.
    """

    beam: int = 8
    margin: float = 12.0

    def __post_init__(self) -> None:
        check_range("`beam`", self.beam, 1, 10_000)
        check_range("`margin`", self.margin, 0)


def _select_top_k(
    beam_ids: np.ndarray, scores: np.ndarray, k: int, margin: float
) -> np.ndarray:
    """Returns the indices of each beam's ``k`` best scores within ``margin``."""
    best = np.full(beam_ids.max(initial=0) + 1, -np.inf)
    np.maximum.at(best, beam_ids, scores)
    indices = np.flatnonzero((scores >= best[beam_ids] - margin) & (scores > -np.inf))
    order = indices[np.lexsort((-scores[indices], beam_ids[indices]))]
    ranks = np.arange(len(order)) - np.searchsorted(beam_ids[order], beam_ids[order])
    return order[ranks < k]


def _select_top_tokens(
    log_probs: torch.Tensor, k: int, must_end: np.ndarray, end_token: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the scores and tokens of each row's ``k`` best extensions."""
    log_probs = log_probs.detach()
    best = log_probs.topk(min(k, log_probs.shape[1]))
    scores, tokens = best.values.cpu().double().numpy(), best.indices.cpu().numpy()
    if np.isnan(scores).any():
        raise LwrnnlmError("The decoder's scores are NaN. Check its weights and input.")
    if must_end.any():
        scores[must_end], tokens[must_end, 0] = -np.inf, end_token
        scores[must_end, 0] = log_probs[:, end_token].cpu().double().numpy()[must_end]
    return scores, tokens


def _remove_trailing_repetition(words: Sequence[str]) -> Sequence[str]:
    """Keeps one copy of a repeated final phrase. The last word may be truncated."""
    length = len(words)
    for period in range(1, len(words) // _MIN_LOOP_REPEATS + 1):
        end = len(words) - 1
        while end > period and words[end - 1] == words[end - 1 - period]:
            end -= 1
        if len(words) - end >= (_MIN_LOOP_REPEATS - 1) * period:
            length = min(length, end)
    return words[:length]


def _compute_text_features(
    lms: Sequence[PrefixScorer],
    extra_caches: Sequence[PrefixCache],
    prefixes: list[Prefix],
    rows: np.ndarray,
    weights: ScoreWeights,
) -> dict[Feature, np.ndarray]:
    """Returns each prefix's features. An LM skips prefixes where it has no weight.

    Candidate ``i`` is ``prefixes[rows[i]]``, and has entry ``i`` of each weight.
    """
    features = {WORDS: np.array([prefix.length for prefix in prefixes])}
    for index, lm in enumerate(lms):
        if (name := Feature("lm", index)) in weights:
            needed = np.flatnonzero(np.bincount(rows, weights[name] != 0))
            features[name] = np.zeros(len(prefixes))
            features[name][needed] = lm([prefixes[i] for i in needed.tolist()])
    for cache in extra_caches:
        features |= cache.scorer.name_columns(cache.score_prefixes(prefixes))
    return features


@torch.no_grad()
def beam_search(
    decoder: Decoder,
    speller: Speller,
    lms: Sequence[PrefixScorer],
    weights: Sequence[FusionWeights],
    beam: FusionBeam | None = None,
) -> list[list[Hypothesis]]:
    """Searches a batch of utterances with shallow fusion, under several weights.

    A hypothesis's score is the decoder's log probability, plus each LM's times its
    scale, plus the length bonus and any extra features. All of them include the
    sentence's end. If the decoder repeats a phrase nearly up to its token limit, the
    text has the phrase once.

    Args:
        decoder: Scores the next tokens of a batch, as :class:`CtcDecoder` does.
        speller: Converts the decoder's tokens to words.
        lms: The LMs.
        weights: The weights to search under, each with one scale for each LM.
        beam: The pruning limits.

    Returns:
        For each of ``weights``, the best hypothesis of each utterance.
    """
    for point in weights:
        if len(point.lm_scales) != len(lms):
            raise LwrnnlmError(
                f"`lm_scales` is {point.lm_scales}, but must have one scale for each "
                f"of the {len(lms)} LMs."
            )
    beam, limits = beam or FusionBeam(), np.asarray(decoder.limits)
    batch_size, beam_count = len(limits), len(limits) * len(weights)
    candidate_count = _CANDIDATES_PER_HYPOTHESIS * beam.beam
    points = [point.to_score_weights() for point in weights]
    beam_weights = ScoreWeights(
        (name, np.repeat([point.get(name, 0.0) for point in points], batch_size))
        for name in set().union(*points)
    )
    extra_names = sorted(beam_weights.get_extra_weights())
    extra_caches = list(map(PrefixCache, create_scorers(extra_names)))
    best_texts, best_scores = [""] * beam_count, np.full(beam_count, -np.inf)
    # These have one entry per row of the decoder.
    drafts, utterances = [SpellerState()] * batch_size, np.arange(batch_size)
    acoustic, log_probs = np.zeros(batch_size), decoder.start()
    # These have one entry per hypothesis of each beam.
    beam_ids, totals = np.arange(beam_count), np.zeros(beam_count)
    rows = beam_ids % batch_size
    for length in count():
        must_end = limits[utterances] <= length
        scores, tokens = _select_top_tokens(
            log_probs, candidate_count, must_end, decoder.end
        )
        width = scores.shape[1]
        beam_ids, estimates = beam_ids.repeat(width), totals[:, None] + scores[rows]
        candidates = _select_top_k(
            beam_ids, estimates.ravel(), candidate_count, beam.margin
        )
        extensions = rows[candidates // width] * width + candidates % width
        extensions, rows = np.unique(extensions, return_inverse=True)
        beam_ids, parents = beam_ids[candidates], extensions // width
        acoustic = acoustic[parents] + scores.ravel()[extensions]
        tokens = tokens.ravel()[extensions]
        has_ended = tokens == decoder.end
        drafts = [
            drafts[row] if token == decoder.end else speller.extend(drafts[row], token)
            for row, token in zip(parents.tolist(), tokens.tolist(), strict=True)
        ]
        prefixes = list(map(speller.prefix, drafts, has_ended.tolist()))
        row_weights = ScoreWeights((k, x[beam_ids]) for k, x in beam_weights.items())
        features = _compute_text_features(
            lms, extra_caches, prefixes, rows, row_weights
        )
        features[ACOUSTIC] = acoustic
        totals = row_weights.compute_total({k: x[rows] for k, x in features.items()})

        kept = _select_top_k(beam_ids, totals, beam.beam, beam.margin)
        is_new_best = has_ended[rows] & (totals > best_scores[beam_ids])
        for i in kept[is_new_best[kept]][::-1]:
            words: Sequence[str] = prefixes[rows[i]].words
            if length >= _MIN_LOOP_LENGTH_RATIO * limits[beam_ids[i] % batch_size]:
                words = _remove_trailing_repetition(words)
            best_texts[beam_ids[i]], best_scores[beam_ids[i]] = (
                " ".join(words),
                totals[i],
            )
        is_active = ~has_ended[rows] & (totals >= best_scores[beam_ids] - beam.margin)
        if not len(kept := kept[is_active[kept]]):
            break
        active, rows = np.unique(rows[kept], return_inverse=True)
        beam_ids, totals, acoustic = beam_ids[kept], totals[kept], acoustic[active]
        drafts = [drafts[i] for i in active.tolist()]
        utterances = utterances[parents[active]]
        log_probs = decoder.step(parents[active], tokens[active])
    for lm in lms:
        lm.forget()
    results = list(map(Hypothesis, best_texts, best_scores.tolist()))
    return [results[i : i + batch_size] for i in range(0, beam_count, batch_size)]
