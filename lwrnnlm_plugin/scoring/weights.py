"""The weights of a second pass, for N-best lists and lattices.

A hypothesis's new score is::

    score + (first_pass_lm_scale - 1) * first_pass_lm - word_penalty * words
          + letter_bonus * letters + sum of weight * value, over the extra scores
          + sum of scale * log(mixture of LMs) - oov_penalty * OOV tokens
            + spelling_scale * log P(spellings of the OOV words), over the terms

The default weights therefore leave every first-pass score unchanged.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lwrnnlm_plugin.core.errors import (
    LwrnnlmError,
    check_choice,
    check_range,
    create_file_error,
)
from lwrnnlm_plugin.core.files import PathLike, read_lines, write_json
from lwrnnlm_plugin.core.score_weights import (
    FIRST_PASS,
    FIRST_PASS_LM,
    LETTERS,
    WORDS,
    Feature,
    ScoreWeights,
)
from lwrnnlm_plugin.lm.protocol import SCORINGS

FORMAT = 1
# The keys of weights.json. They are also the public attributes, and never change.
_TERM_KEYS = "members", "mixture", "scale", "oov_penalty", "spelling_scale"
_WEIGHTS_KEYS = (
    *("lms", "terms", "first_pass_lm_scale", "word_penalty", "extra", "subtracted"),
    *("scoring", "unit", "letter_bonus", "lm_fingerprints"),
)
_PARSING_ERRORS = (
    LwrnnlmError,
    ValueError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
)
# The floor of token scores, so that a zero probability cannot void a hypothesis.
MIN_LOG_PROB = -50.0

# Values by the LM's index in `Weights.lms`. Unused LMs may be omitted.
ByModel = Sequence[Any] | Mapping[int, Any]


def _check_finite(*values: float) -> None:
    for value in values:
        if not math.isfinite(value):
            raise LwrnnlmError(f"A weight is {value}, but must be finite.")


def check_mixture(vocabularies: set[Any]) -> None:
    """Refuses to interpolate LMs that have several distinct ``vocabularies``."""
    if len(vocabularies) > 1:
        raise LwrnnlmError(
            "The weights interpolate LMs whose vocabularies differ. Pass the models "
            "that they were tuned for."
        )


@dataclass(frozen=True)
class Term:
    """LMs with one vocabulary, interpolated at each token and then scaled.

    Attributes:
        members: Indices into :attr:`Weights.lms`.
        mixture: Each member's interpolation weight. They are positive and sum to 1.
        scale: Multiplies the mixture's log probability. Negative if subtracted.
        oov_penalty: Subtracted for each token outside the vocabulary.
        spelling_scale: Multiplies the log probability of each OOV word's spelling.
    """

    members: tuple[int, ...]
    mixture: tuple[float, ...] = (1.0,)
    scale: float = 0.0
    oov_penalty: float = 0.0
    spelling_scale: float = 0.0

    def __post_init__(self) -> None:
        _check_finite(self.scale, self.oov_penalty, self.spelling_scale, *self.mixture)
        if (
            len(self.members) != len(self.mixture)
            or not math.isclose(sum(self.mixture), 1, abs_tol=1e-3)
            or min(self.mixture) <= 0
        ):
            raise LwrnnlmError(
                f"`mixture` is {self.mixture}, but must have a positive weight for "
                f"each of {len(self.members)} `members`, and sum to 1."
            )

    def interpolate(self, scores: ByModel) -> np.ndarray:
        """Returns the mixture's log probabilities, from each LM's token scores."""
        log_probs = [
            np.fmax(scores[i], MIN_LOG_PROB).astype(np.float64) for i in self.members
        ]
        if len(log_probs) == 1:
            return log_probs[0]
        pairs = zip(self.mixture, log_probs, strict=True)
        return np.log(sum(weight * np.exp(values) for weight, values in pairs))


@dataclass(frozen=True)
class Weights:
    """The weights of first-pass scores, LMs and extra scores, as tuning saves them.

    Attributes:
        lms: The LMs' names, in the order given, with subtracted ones last.
        terms: The LMs' weights. An LM in no term has weight 0 and is not run.
        first_pass_lm_scale: 1 keeps the first pass's LM score, and 0 replaces it.
        word_penalty: Subtracted for each word. A negative one favors longer texts.
        extra: The weight of each extra score that the hypotheses carry, or that a
            registered scorer computes.
        subtracted: How many of ``lms``, from the end, are subtracted.
        scoring: What latent-word LMs were tuned with: marginal or viterbi.
        unit: What ``word_penalty`` counts: ``"word"``, or ``"char"`` if tuned on CER.
        letter_bonus: Added for each character other than a space.
        lm_fingerprints: A hash of the content of each of ``lms``, by which they are
            matched. If it is empty, they are matched by path or position.
    """

    lms: tuple[str, ...] = ()
    terms: tuple[Term, ...] = ()
    first_pass_lm_scale: float = 1.0
    word_penalty: float = 0.0
    extra: dict[str, float] = field(default_factory=dict)
    subtracted: int = 0
    scoring: str = "marginal"
    unit: str = "word"
    letter_bonus: float = 0.0
    lm_fingerprints: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _check_finite(self.first_pass_lm_scale, self.word_penalty, self.letter_bonus)
        _check_finite(*self.extra.values())
        check_choice("`scoring`", self.scoring, SCORINGS)
        check_choice("`unit`", self.unit, ("word", "char"))
        lm_count = len(self.lms)
        if not all(isinstance(i, int) and 0 <= i < lm_count for i in self.used):
            raise LwrnnlmError(
                f"`members` of the terms are {self.used}, but must be indices below "
                f"{lm_count}, the number of LMs."
            )
        if self.subtracted not in range(lm_count + 1):
            raise LwrnnlmError(
                f"`subtracted` is {self.subtracted!r}, but must be an integer from 0 "
                f"to {lm_count}, the number of LMs."
            )
        if self.lm_fingerprints:
            count = len(self.lm_fingerprints)
            check_range("The length of `lm_fingerprints`", count, lm_count, lm_count)

    @property
    def used(self) -> list[int]:
        """The indices of the LMs that have to be run."""
        return sorted({i for term in self.terms for i in term.members})

    def lm_weights(self) -> list[float]:
        """Returns each LM's scale times its interpolation weight."""
        totals = [0.0] * len(self.lms)
        for term in self.terms:
            for i, weight in zip(term.members, term.mixture, strict=True):
                totals[i] += term.scale * weight
        return totals

    def to_score_weights(self, lm_scale: float = 1.0) -> ScoreWeights:
        """Returns the nonzero weights. A term's features have its index as their key.

        Args:
            lm_scale: A further factor on the weights of all ``terms``.
        """
        weights = ScoreWeights({FIRST_PASS: 1.0})
        weights[FIRST_PASS_LM] = self.first_pass_lm_scale - 1
        weights[WORDS], weights[LETTERS] = -self.word_penalty, self.letter_bonus
        for name, weight in self.extra.items():
            weights[Feature("extra", name)] = weight
        for index, term in enumerate(self.terms):
            weights[Feature("lm", index)] = lm_scale * term.scale
            weights[Feature("oov", index)] = -lm_scale * term.oov_penalty
            weights[Feature("spelling", index)] = lm_scale * term.spelling_scale
        return weights.drop_zeros()

    def compute_length_features(
        self, count: Callable[[str], np.ndarray]
    ) -> dict[Feature, np.ndarray]:
        """Returns the length features that have a weight.

        Args:
            count: Takes ``"word"`` or ``"char"``, and returns the lengths in that unit.
        """
        features = {WORDS: count(self.unit)} if self.word_penalty else {}
        return features | ({LETTERS: count("char")} if self.letter_bonus else {})

    def to_dict(self) -> dict[str, Any]:
        """Returns the weights as ``weights.json`` and ``results.json`` store them."""
        terms = [{key: getattr(x, key) for key in _TERM_KEYS} for x in self.terms]
        stored = {key: getattr(self, key) for key in _WEIGHTS_KEYS}
        return stored | {"terms": tuple(terms), "extra": dict(self.extra)}

    def save(self, path: PathLike) -> None:
        """Writes the weights as JSON.

        Args:
            path: The file to write.
        """
        write_json(path, {"format": FORMAT, **self.to_dict()})

    @classmethod
    def load(cls, path: PathLike) -> Weights:
        """Reads saved weights. Missing fields take their defaults.

        Args:
            path: A file that :meth:`save` wrote.
        """
        text = "\n".join(line for _, line in read_lines(path, keep_blank=True))
        try:
            fields = json.loads(text)
            if (version := fields.pop("format", FORMAT)) != FORMAT:
                raise LwrnnlmError(f"the format is {version!r}, not {FORMAT}")
            for key in ("lms", "lm_fingerprints"):
                fields[key] = tuple(map(str, fields.get(key, ())))
            fields["terms"] = tuple(
                Term(**x | {k: tuple(x[k]) for k in ("members", "mixture") if k in x})
                for x in fields.get("terms", ())
            )
            return cls(**fields)
        except _PARSING_ERRORS as error:
            raise create_file_error(
                path,
                getattr(error, "lineno", None),
                f"the file holds no rescoring weights ({str(error).rstrip('.')}). "
                "Pass the weights.json that tuning wrote.",
            ) from None
