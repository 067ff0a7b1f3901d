"""Word, character and mixed error rates, joined by utterance id, in percent."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError, check_choice, format_names
from lwrnnlm_plugin.core.files import PathLike, atomic_write
from lwrnnlm_plugin.core.outputs import remove_output
from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.metrics.alignment import (
    AlignmentLimitError,
    count_edits,
    fold_typography,
)
from lwrnnlm_plugin.text.word_segmentation import CJK_RANGES

# Each utterance's text, by id.
Transcripts = Mapping[str, str]

METRIC_UNITS = {"wer": "word", "cer": "char", "mer": "mixed"}
_MIXED_TOKEN = re.compile(rf"[{CJK_RANGES}]|[^\s{CJK_RANGES}]+")


@dataclass(frozen=True, eq=False)
class Errors:
    """The errors of one system on one set, utterance by utterance.

    Attributes:
        ids: The references' ids, in their order.
        lengths: The number of tokens in each reference.
        edits: Substitutions, deletions and insertions, as (utterance, 3).
        missing: Ids with no hypothesis. Their words count as deletions.
        unexpected: Ids with no reference. They cannot be scored.
    """

    ids: tuple[str, ...]
    lengths: np.ndarray
    edits: np.ndarray
    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()

    @property
    def per_utterance(self) -> np.ndarray:
        """The number of errors in each utterance."""
        return self.edits.sum(axis=1)

    @property
    def total(self) -> int:
        """The number of errors."""
        return int(self.edits.sum())

    @property
    def rate(self) -> float:
        """Errors per hundred reference tokens."""
        return compute_percentage(self.total, self.lengths.sum())

    def summary(self) -> dict[str, Any]:
        """Returns the totals, as they are stored in JSON."""
        substitutions, deletions, insertions = self.edits.sum(axis=0).tolist()
        return {
            "errors": self.total,
            "substitutions": substitutions,
            "deletions": deletions,
            "insertions": insertions,
            "words": int(self.lengths.sum()),
            "utterances": len(self.ids),
            "missing": list(self.missing),
            "unexpected": list(self.unexpected),
        }


def compute_percentage(part: float, whole: float) -> float:
    """Returns ``part`` as a percentage of ``whole``, which counts as at least 1."""
    return 100 * float(part) / max(1.0, float(whole))


def split_tokens(text: str, unit: str = "word") -> list[str]:
    """Splits text into the tokens of an error rate, after :func:`fold_typography`.

    Args:
        text: A transcript.
        unit: ``"word"``; ``"char"``, which omits spaces; or ``"mixed"``: each
            Chinese or Japanese character, and each word of any other script.
    """
    text = fold_typography(text)
    if unit == "mixed":
        return _MIXED_TOKEN.findall(text)
    return text.split() if unit == "word" else list("".join(text.split()))


def count_errors(refs: Transcripts, hyps: Transcripts, unit: str = "word") -> Errors:
    """Scores hypotheses as ``sclite -s`` does: case and punctuation count.

    Unlike there, the variants that :func:`fold_typography` merges are equal.

    Args:
        refs: The references, by id.
        hyps: The hypotheses, by id, in any order.
        unit: ``"word"`` for WER, ``"char"`` for CER, or ``"mixed"`` for MER.

    Returns:
        The edit counts of each utterance, and the error rate.
    """
    check_choice("`unit`", unit, tuple(METRIC_UNITS.values()))
    ref_tokens = [split_tokens(text, unit) for text in refs.values()]
    hyp_texts = [" ".join(split_tokens(hyps.get(key, ""), unit)) for key in refs]
    try:
        edits = count_edits([" ".join(tokens) for tokens in ref_tokens], hyp_texts)
    except AlignmentLimitError as error:
        message = f"Utterance {list(refs)[error.index]}: {error}"
        raise AlignmentLimitError(message, error.index) from None
    return Errors(
        tuple(refs),
        np.array([len(tokens) for tokens in ref_tokens], np.int64),
        edits,
        tuple(key for key in refs if key not in hyps),
        tuple(key for key in hyps if key not in refs),
    )


def warn_of_unmatched(errors: Errors, name: object) -> None:
    """Reports the ids that only the references, or only the hypotheses, have."""
    for ids, consequence in (
        (errors.missing, "have no hypothesis and count as deletions"),
        (errors.unexpected, "have no reference and are not scored"),
    ):
        if ids:
            log.warning(
                "%s: %d utterances %s: %s",
                name,
                len(ids),
                consequence,
                format_names(ids),
            )


def write_transcripts(path: PathLike, texts: Transcripts) -> None:
    """Writes Kaldi's ``id words`` lines. An empty text gives only the id."""
    with atomic_write(path) as stream:
        for key, text in texts.items():
            if key.split() != [key]:
                raise LwrnnlmError(f"The id {key!r} is empty or has spaces. Rename it.")
            stream.write(" ".join([key, *text.split()]) + "\n")


def write_set_transcripts(
    directory: PathLike, hyps: Transcripts, refs: Transcripts | None
) -> None:
    """Writes ``hyp.txt`` and, if there are references, ``ref.txt``.

    Without references, an earlier run's ``ref.txt`` is removed, and a user's stays.
    """
    # ref.txt is first, so that a refusal to overwrite it leaves no new hyp.txt.
    if refs is None:
        remove_output(Path(directory) / "ref.txt")
    else:
        write_transcripts(Path(directory) / "ref.txt", refs)
    write_transcripts(Path(directory) / "hyp.txt", hyps)
