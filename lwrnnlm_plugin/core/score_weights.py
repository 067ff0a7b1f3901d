"""The score formula of graphs, searches, rescoring and tuning: a dot product."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class Feature(NamedTuple):
    """The name of one term of a total score.

    Attributes:
        kind: What the feature measures, such as ``"lm"``.
        key: Distinguishes features of one kind: an index, or an extra score's name.
    """

    kind: str
    key: int | str = ""


# The first pass's total score, and its two parts.
FIRST_PASS = Feature("first_pass")
ACOUSTIC, FIRST_PASS_LM = Feature("acoustic"), Feature("first_pass_lm")
# The hypothesis's length, and its number of characters other than spaces.
WORDS, LETTERS = Feature("words"), Feature("letters")

# Each feature's values: an array with one entry per hypothesis, arc, word or token.
FeatureValues = Mapping[Feature, Any]


class ScoreWeights(dict[Feature, Any]):
    """The weight of each feature. A penalty is a negative weight.

    A weight is a number, or an array with one entry per row of the feature's values.
    """

    def compute_total(self, features: FeatureValues) -> Any:
        """Returns the dot product with ``features``, which may be any subset.

        A feature that has no weight is ignored. The sum of no features is 0.
        """
        return sum(self[name] * x for name, x in features.items() if name in self)

    def drop_zeros(self) -> ScoreWeights:
        """Returns the nonzero weights, whose features are the only ones to compute."""
        return ScoreWeights({name: x for name, x in self.items() if x})

    def get_extra_weights(self) -> dict[str, Any]:
        """Returns the weights of the ``"extra"`` features, by name."""
        return {str(name.key): x for name, x in self.items() if name.kind == "extra"}
