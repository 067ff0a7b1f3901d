"""One hypothesis, and one utterance's list of them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Hypothesis(NamedTuple):
    """A word sequence, with the natural-log scores of its best alignment.

    Attributes:
        text: The space-separated words.
        score: The first pass's total.
        first_pass_lm: The part of ``score`` that is not acoustic.
    """

    text: str
    score: float
    first_pass_lm: float = 0.0


class UtteranceList(NamedTuple):
    """One utterance's hypotheses as columns, from which ``NBestLists`` are built.

    Attributes:
        id: The utterance's id.
        texts: The hypotheses.
        scores: By name, one score for each hypothesis.
        reference: The transcript, if it is known.
        line_number: The list's line in a JSON Lines file.
    """

    id: str
    texts: Sequence[str]
    scores: Mapping[str, Sequence[float]]
    reference: str | None = None
    line_number: int | None = None
