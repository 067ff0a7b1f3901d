"""N-best lists, and their JSON Lines format."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, starmap
from pathlib import Path
from typing import Any

import numpy as np

from lwrnnlm_plugin.core.checkpoints import compute_cache_key
from lwrnnlm_plugin.core.errors import LwrnnlmError, create_file_error, format_names
from lwrnnlm_plugin.core.files import PathLike, read_lines
from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.hypotheses.hypothesis import Hypothesis, UtteranceList
from lwrnnlm_plugin.hypotheses.nbest_espnet import (
    find_espnet_directories,
    read_espnet_lists,
)
from lwrnnlm_plugin.hypotheses.nbest_kaldi import read_kaldi_lists
from lwrnnlm_plugin.metrics.alignment import count_edits, encode_words
from lwrnnlm_plugin.metrics.pairing import check_case
from lwrnnlm_plugin.metrics.wer import split_tokens
from lwrnnlm_plugin.text.transcripts import read_table

Record = Mapping[str, Any]

_EXAMPLE = '{"id": "a", "ref": "HI", "hyps": [{"text": "HI", "score": -1.5}]}'
# These come from the reference, so tuning their weights would leak the labels.
REFERENCE_SCORES = frozenset(
    ["wer", "cer", "errors", "edits", "edit_distance", "oracle"]
)
# Decoders add up scores in float32, so their best path may score this much too low.
_ROUNDING_TOLERANCE = 2e-3
# Tuning squares scores, which must stay finite.
_MAX_SCORE = 1e100


@dataclass(frozen=True, eq=False)
class NBestLists:
    """The concatenated hypotheses of many utterances. No list is empty.

    Attributes:
        name: The name of these lists in messages.
        ids: The utterances' ids.
        offsets: Utterance ``i`` has ``texts[offsets[i] : offsets[i + 1]]``.
        texts: The hypotheses.
        score: The first pass's total, as a natural log. Higher is better.
        first_pass_lm: The part of ``score`` that came from the first pass's LM.
        extra: Additional scores, by name.
        refs: The references that are known, by id.
    """

    name: str
    ids: list[str]
    offsets: np.ndarray
    texts: list[str]
    score: np.ndarray
    first_pass_lm: np.ndarray
    extra: dict[str, np.ndarray]
    refs: dict[str, str]
    _errors: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    @classmethod
    def from_hypotheses(
        cls,
        hypotheses: Mapping[str, Sequence[Hypothesis]],
        refs: Mapping[str, str] | None = None,
        name: str = "lists",
        extra: Mapping[str, Mapping[str, Sequence[float]]] | None = None,
    ) -> NBestLists:
        """Builds lists from search results.

        Args:
            hypotheses: Each utterance's hypotheses by id, best first. The scores of a
                list with one hypothesis are set to 0, as they decide nothing.
            refs: References by id. Those without a list are ignored.
            name: The name of the lists in messages.
            extra: By utterance id and then by name, an additional score for each
                hypothesis.
        """

        def to_columns(utterance_id: str, rows: Sequence[Hypothesis]) -> UtteranceList:
            texts, totals, lm_scores = zip(
                *(rows or [Hypothesis("", 0.0)]), strict=True
            )
            scores: dict[str, Sequence[float]] = {
                **(extra or {}).get(utterance_id, {}),
                "score": totals,
                "first_pass_lm": lm_scores,
            }
            if any(len(column) != len(texts) for column in scores.values()):
                raise LwrnnlmError(
                    f"`extra` must have {len(texts)} of each score for "
                    f"{utterance_id!r}."
                )
            reference = refs.get(utterance_id) if refs else None
            return UtteranceList(utterance_id, texts, scores, reference)

        return _build_lists(starmap(to_columns, hypotheses.items()), name)

    @classmethod
    def from_records(cls, records: Iterable[Record], name: str = "lists") -> NBestLists:
        """Builds lists from parsed lines of the JSON Lines format.

        Args:
            records: One dict for each utterance.
            name: The name of the lists in messages.
        """
        return _build_lists(_parse_records(enumerate(records, 1), name), name)

    @cached_property
    def owners(self) -> np.ndarray:
        """The index of each hypothesis's utterance."""
        return np.repeat(np.arange(len(self.ids)), np.diff(self.offsets))

    @cached_property
    def content(self) -> str:
        """A hash of the hypotheses' words."""
        return compute_cache_key(
            np.frombuffer(json.dumps(self.texts).encode(), np.uint8)
        )

    @cached_property
    def _word_counts(self) -> np.ndarray:
        return np.diff(encode_words(self.texts)[1]) - 1

    @cached_property
    def _character_counts(self) -> np.ndarray:
        return np.array([len(split_tokens(text, "char")) for text in self.texts])

    def lengths(self, unit: str = "word") -> np.ndarray:
        """Returns each hypothesis's number of words or characters."""
        if unit == "word":
            return self._word_counts
        return self._character_counts

    def errors(self, unit: str = "word") -> np.ndarray:
        """Returns each hypothesis's number of errors: 0 if it has no reference."""
        if unit not in self._errors:
            refs, texts = [self.refs.get(key, "") for key in self.ids], self.texts
            if unit != "word":
                refs = [" ".join(split_tokens(text, unit)) for text in refs]
                texts = [" ".join(split_tokens(text, unit)) for text in texts]
            has_reference = np.array([key in self.refs for key in self.ids])[
                self.owners
            ]
            self._errors[unit] = (
                count_edits(refs, texts, self.owners).sum(1) * has_reference
            )
        return self._errors[unit]

    def find_contested(self, unit: str = "word") -> np.ndarray:
        """Returns True for each list whose hypotheses differ in their errors."""
        errors, starts = self.errors(unit), self.offsets[:-1]
        return np.maximum.reduceat(errors, starts) > np.minimum.reduceat(errors, starts)

    @cached_property
    def distinct(self) -> np.ndarray:
        """False for each hypothesis whose text has a higher score in the same list."""
        mask = np.zeros(len(self.texts), bool)
        for span in self.spans():
            ranked = np.argsort(-self.score[span.start : span.stop], kind="stable")
            indices = (span.start + ranked[::-1]).tolist()
            mask[list({self.texts[i]: i for i in indices}.values())] = True
        return mask

    def best(self, scores: np.ndarray) -> np.ndarray:
        """Returns the index of each list's highest score. The first wins a tie."""
        starts = self.offsets[:-1]
        best_scores = np.maximum.reduceat(scores, starts)[self.owners]
        indices = np.where(scores == best_scores, np.arange(len(scores)), len(scores))
        return np.minimum.reduceat(indices, starts)

    def transcripts(self, chosen: np.ndarray) -> dict[str, str]:
        """Returns texts by id, given one hypothesis index for each utterance."""
        texts = (" ".join(self.texts[i].split()) for i in chosen.tolist())
        return dict(zip(self.ids, texts, strict=True))

    def spans(self) -> Iterator[range]:
        """Yields the indices of each utterance's hypotheses."""
        return (range(*span) for span in pairwise(self.offsets.tolist()))


def _parse_scores(hypotheses: Sequence[Record], key: str) -> list[float]:
    values: list[Any] = [hypothesis.get(key) for hypothesis in hypotheses]
    for rank, value in enumerate(values, 1):
        if type(value) is float and abs(value) < _MAX_SCORE:
            continue
        if not _is_number(value) or not abs(value) < _MAX_SCORE:
            problem = (
                f"has {value!r} as its" if key in hypotheses[rank - 1] else "has no"
            )
            raise LwrnnlmError(
                f"hypothesis {rank} {problem} {key!r}. Give every hypothesis a finite "
                "number for that key."
            )
    return values


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def _parse_record(record: Any, line_number: int) -> UtteranceList:
    try:
        key, reference, hypotheses = record["id"], record.get("ref"), record["hyps"]
        texts = [hypothesis["text"] for hypothesis in hypotheses]
        if type(key) not in (int, str) or not isinstance(hypotheses, list | tuple):
            raise TypeError
        # This raises on values other than strings, and on JSON's lone surrogates.
        "".join([str(key), "" if reference is None else reference, *texts]).encode()
    except (TypeError, KeyError, AttributeError, UnicodeError):
        raise LwrnnlmError(f"found no N-best list. Write each as {_EXAMPLE}") from None
    scores = {}
    if len(hypotheses) > 1:
        scores = {
            name: _parse_scores(hypotheses, name)
            for name in sorted({"score"}.union(*hypotheses))
            if name == "score" or any(_is_number(row.get(name)) for row in hypotheses)
        }
    return UtteranceList(
        str(key).strip(), texts or [""], scores, reference, line_number
    )


def _parse_records(
    records: Iterable[tuple[int, Record]], name: object
) -> Iterator[UtteranceList]:
    for line_number, record in records:
        try:
            yield _parse_record(record, line_number)
        except LwrnnlmError as error:
            raise create_file_error(name, line_number, str(error)) from None


def _build_lists(
    utterances: Iterable[UtteranceList],
    name: object,
    given_refs: Mapping[str, str] | None = None,
) -> NBestLists:
    starts: dict[str, int] = {}
    refs: dict[str, str] = {}
    texts: list[str] = []
    blocks: list[tuple[int, np.ndarray]] = []
    names: list[str] = []
    for utterance in utterances:
        key = utterance.id
        try:
            if key.split() != [key]:
                raise LwrnnlmError(f"the id {key!r} is not one word. Rename it.")
            if key in starts:
                raise LwrnnlmError(f"the id {key!r} appears twice. Make ids unique.")
            # A list's only hypothesis is selected whatever its scores are.
            if len(utterance.texts) > 1:
                own_names = sorted(utterance.scores)
                if own_names != (names := names or own_names):
                    raise LwrnnlmError(
                        f"these hypotheses have the scores {', '.join(own_names)}, but "
                        f"earlier ones have {', '.join(names)}. Give all the same."
                    )
                block = np.array(list(map(utterance.scores.get, names)), np.float64)
                blocks.append((len(texts), block))
        except LwrnnlmError as error:
            raise create_file_error(name, utterance.line_number, str(error)) from None
        if utterance.reference is not None:
            refs[key] = utterance.reference
        starts[key] = len(texts)
        texts += utterance.texts
    if not starts:
        raise create_file_error(
            name, None, "there are no N-best lists here. Check the input."
        )
    if given_refs is not None:
        refs = dict(given_refs)
        _add_missing_lists(starts, texts, refs, name)
    if refs and (unscored := [key for key in starts if key not in refs]):
        message = "%s: %d utterances have no reference and are not scored: %s"
        log.warning(message, name, len(unscored), format_names(unscored))
    table = np.zeros((len(names), len(texts)))
    for start, block in blocks:
        table[:, start : start + block.shape[1]] = block
    if len(invalid := np.argwhere(~(np.abs(table) < _MAX_SCORE))):
        row, index = invalid[0]
        message = f"{names[row]!r} of {texts[index]!r} is {table[row, index]}."
        raise create_file_error(name, None, f"{message} Give finite scores.")
    extra = dict(zip(names, table, strict=True))
    for score_name in [
        column for column in names if column.lower() in REFERENCE_SCORES
    ]:
        log.warning(
            "%s: %r depends on the reference, so it is ignored.", name, score_name
        )
        del extra[score_name]
    score, lm_score = (
        extra.pop(column, np.zeros(len(texts))) for column in ("score", "first_pass_lm")
    )
    offsets = np.array([*starts.values(), len(texts)])
    _resolve_rounding_ties(score, offsets[:-1], name)
    check_case(refs, {key: texts[starts[key]] for key in refs}, name)
    return NBestLists(
        str(name), list(starts), offsets, texts, score, lm_score, extra, refs
    )


def _add_missing_lists(
    starts: dict[str, int], texts: list[str], refs: Mapping[str, str], name: object
) -> None:
    missing = [key for key in refs if key not in starts]
    if len(missing) == len(refs):
        raise create_file_error(
            name, None, "no id here has a reference. Pass this data set's `refs`."
        )
    if missing:
        message = "%s: %d utterances have no list and count as deletions: %s"
        log.warning(message, name, len(missing), format_names(missing))
    for key in missing:
        starts[key] = len(texts)
        texts.append("")


def _resolve_rounding_ties(score: np.ndarray, starts: np.ndarray, name: object) -> None:
    """Raises a first hypothesis's score to the best if only rounding separates them."""
    best_scores = np.maximum.reduceat(score, starts)
    is_tied = best_scores - score[starts] <= _ROUNDING_TOLERANCE
    score[starts[is_tied]] = best_scores[is_tied]
    if not is_tied.all():
        log.warning(
            "%s: in %d of %d lists the first hypothesis does not have the highest "
            "score. The highest counts as the first pass. Scores must be logs, not "
            "costs; for Kaldi's lists, check `acoustic_scale`.",
            name,
            np.count_nonzero(~is_tied),
            len(is_tied),
        )


def _read_json_records(path: PathLike, encoding: str) -> Iterator[tuple[int, Record]]:
    for line_number, line in read_lines(path, encoding):
        try:
            yield line_number, json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            raise create_file_error(
                path,
                line_number,
                f"this is not JSON ({getattr(error, 'msg', 'too large')}). Give a "
                "directory of Kaldi's or ESPnet's lists, or one utterance per line: "
                f"{_EXAMPLE}",
            ) from None


def is_kaldi_directory(path: PathLike) -> bool:
    """Returns whether :func:`read_nbest` reads ``path`` as Kaldi's lists."""
    return Path(path).is_dir() and not find_espnet_directories(path)


@track_inputs("path", "refs")
def read_nbest(
    path: PathLike,
    refs: PathLike | None = None,
    *,
    acoustic_scale: float = 0.1,
    encoding: str = "utf-8",
) -> NBestLists:
    """Reads a JSON Lines file, or a directory of Kaldi's or ESPnet's lists.

    Args:
        path: The file, which may be compressed, or the directory.
        refs: A file of ``id words`` lines, which replace the references in the lists.
            For a directory, the default is its ``ref.txt``.
        acoustic_scale: The scale of the acoustic costs in Kaldi's first pass.
        encoding: The files' encoding.
    """
    if is_kaldi_directory(path):
        utterances = read_kaldi_lists(path, acoustic_scale, encoding)
    elif Path(path).is_dir():
        utterances = read_espnet_lists(path, encoding)
    else:
        utterances = _parse_records(_read_json_records(path, encoding), path)
    if refs is None and (Path(path) / "ref.txt").exists():
        refs = Path(path) / "ref.txt"
    references = None if refs is None else read_table(refs, encoding)
    return _build_lists(utterances, path, references)
