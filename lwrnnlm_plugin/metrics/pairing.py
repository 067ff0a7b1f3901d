"""Reading references and hypotheses, and rejecting mismatched pairs."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cached_property

from lwrnnlm_plugin.core.errors import (
    LwrnnlmError,
    check_choice,
    create_file_error,
    format_names,
)
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.metrics.wer import Transcripts
from lwrnnlm_plugin.text import nist
from lwrnnlm_plugin.text.transcripts import DuplicateIdError, TextFile

FORMATS = ("auto", "kaldi", "plain", "trn")
_NO_IDS_REMEDY = (
    "If the files have one sentence per line and no ids, pass `layout='plain'`."
)
_PUNCTUATION = re.compile(r'[.,!?;:"“”«»…、。，．！？；：「」]')
# Differences of notation that count as errors, each with the function that removes it.
_NOTATIONS: dict[str, Callable[[str], str]] = {
    "punctuation": lambda word: _PUNCTUATION.sub("", word),
    "character width or another compatibility form (Unicode NFKC)": (
        lambda word: unicodedata.normalize("NFKC", word)
    ),
}


class TranscriptFile:
    """A file of references or hypotheses, which can be paired more than once.

    Args:
        path: The file, or a Kaldi directory.
        layout: One of :data:`FORMATS`. See :func:`read_pair`.
        encoding: The file's encoding.
        is_hypothesis: Whether the file holds hypotheses.
    """

    def __init__(
        self, path: PathLike, layout: str, encoding: str, is_hypothesis: bool = False
    ) -> None:
        check_choice("`layout`", layout, FORMATS)
        self.path, self.layout, self._is_hypothesis = path, layout, is_hypothesis
        default_format = "plain" if layout == "plain" else "kaldi"
        text_format = "trn" if layout == "trn" else "auto"
        self._file = TextFile(path, text_format, encoding, default_format)
        self.text_format = self._file.text_format
        if layout == "kaldi" and self.text_format in ("trn", "stm", "ctm"):
            raise create_file_error(
                path,
                None,
                f"this file is in the {self.text_format} format, not 'id words' lines. "
                "Convert it, or compute its error rate with `layout='auto'`.",
            )
        self._file.check_format()

    @cached_property
    def lines(self) -> list[str]:
        """All lines, blank ones included."""
        return [line for _, line in self._file.read_lines(keep_blank=True)]

    @cached_property
    def segments(self) -> list[nist.Segment]:
        """The lines of an stm or ctm file."""
        return list(self._file.read_segments())

    @cached_property
    def table(self) -> dict[str, str]:
        """The texts by id. A first column that looks like words is refused."""
        is_kaldi = self.text_format == "kaldi"
        try:
            table = self._file.read_table(self._is_hypothesis)
        except DuplicateIdError as error:
            raise LwrnnlmError(f"{error} {_NO_IDS_REMEDY * is_kaldi}".strip()) from None
        keys = list(table)
        if (
            is_kaldi
            and self.layout == "auto"
            and not self._file.is_in_kaldi_directory
            and sum(map(_is_wordlike, keys)) > len(keys) / 2
            and not _is_series(keys)
        ):
            raise create_file_error(
                self.path,
                None,
                f"the lines start with {format_names(keys)}, which look like words "
                f"and not ids. {_NO_IDS_REMEDY} If these are ids, pass "
                "`layout='kaldi'`, or `layout='trn'` for 'words (id)' lines.",
            )
        return table


def _is_wordlike(key: str) -> bool:
    if not key.isascii():
        return not any(character in "0123456789_-" for character in key)
    return key.strip('.,!?;:"').replace("'", "").isalpha()


def _is_series(keys: Sequence[str]) -> bool:
    """Detects ids such as a, b, c or uttA, uttB, whose last letter increments."""
    last_letters = "".join(sorted(key[-1].lower() for key in keys))
    has_common_prefix = len(keys) > 1 and len({key[:-1] for key in keys}) == 1
    return has_common_prefix and last_letters.startswith(("ab", "ac", "bc"))


def _pair_by_line(ref: TranscriptFile, hyp: TranscriptFile) -> list[dict[str, str]]:
    refs, hyps = ref.lines, hyp.lines
    size = min(len(refs), len(hyps))
    if any(refs[size:] + hyps[size:]):
        raise create_file_error(
            hyp.path,
            None,
            f"this file has {len(hyps):,} lines, and {ref.path} has {len(refs):,}. "
            "Keep a blank line for each empty hypothesis, or start every line with an "
            "id.",
        )
    for file in ref, hyp:
        if file.text_format != "plain":
            raise create_file_error(
                file.path,
                None,
                f"this file is in the {file.text_format} format, so `layout='plain'` "
                "would count its ids as words. Use `layout='auto'`.",
            )
    return [{str(i + 1): lines[i] for i in range(size)} for lines in (refs, hyps)]


def _pair_tables(ref: TranscriptFile, hyp: TranscriptFile) -> Sequence[dict[str, str]]:
    if ref.layout == "plain":
        return _pair_by_line(ref, hyp)
    if (ref.text_format, hyp.text_format) == ("stm", "ctm"):
        return nist.assign_words(ref.segments, hyp.segments)
    if ref.text_format == hyp.text_format == "stm":
        return [
            {line.key: line.text for line in file.segments if not line.is_ignored}
            for file in (ref, hyp)
        ]
    return [
        nist.join_by_recording(file.segments)
        if file.text_format == "stm"
        else file.table
        for file in (ref, hyp)
    ]


def check_case(refs: Transcripts, hyps: Transcripts, name: object) -> None:
    """Refuses hypotheses whose case differs from that of their references."""
    ref_words, hyp_words = (" ".join(texts.values()).split() for texts in (refs, hyps))
    exact, folded = set(ref_words), {word.lower() for word in ref_words}
    match_count = sum(word in exact for word in hyp_words)
    folded_count = sum(word.lower() in folded for word in hyp_words)
    if folded_count > 2 * match_count and folded_count >= len(hyp_words) / 2:
        raise create_file_error(
            name,
            None,
            f"only {match_count / len(hyp_words):.1%} of the hypotheses' words occur "
            "in the references, because the case differs. Give both the same case, or "
            "compute the error rate with `ignore_case=True`.",
        )


def warn_of_notation(refs: Transcripts, hyps: Transcripts, name: object) -> None:
    """Warns of a notation that one side uses, where the other has words without it."""
    sides = [set(" ".join(texts.values()).split()) for texts in (refs, hyps)]
    for notation, remove in _NOTATIONS.items():
        marked = [
            sorted(word for word in words if remove(word) != word) for words in sides
        ]
        for index, side_name in enumerate(("references", "hypotheses")):
            unmarked = sides[1 - index] | {""}
            examples = [word for word in marked[index] if remove(word) in unmarked]
            if examples and not marked[1 - index]:
                log.warning(
                    "%s: only the %s have %s (%s), and each such difference counts as "
                    "an error. Normalize both files alike.",
                    *(name, side_name, notation),
                    format_names(list(map(repr, examples[:4]))),
                )


def pair_files(
    ref: TranscriptFile, hyp: TranscriptFile, ignore_case: bool = False
) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the references and hypotheses of two open files by id."""
    refs, hyps = _pair_tables(ref, hyp)
    remedy = _NO_IDS_REMEDY if ref.text_format == hyp.text_format == "kaldi" else ""
    if not any(refs.values()):
        message = f"there are no reference words here. {remedy or 'Check the file.'}"
        raise create_file_error(ref.path, None, message)
    if hyps and refs.keys().isdisjoint(hyps):
        raise create_file_error(
            hyp.path,
            None,
            f"none of its ids ({format_names(list(hyps))}) is in {ref.path} "
            f"({format_names(list(refs))}). Give the same set's files. "
            f"{remedy}".strip(),
        )
    if ignore_case:
        refs, hyps = (
            {key: text.upper() for key, text in texts.items()} for texts in (refs, hyps)
        )
    check_case(refs, hyps, hyp.path)
    warn_of_notation(refs, hyps, hyp.path)
    return refs, hyps


def read_pair(
    ref: PathLike,
    hyp: PathLike,
    *,
    layout: str = "auto",
    ignore_case: bool = False,
    encoding: str = "utf-8",
) -> tuple[dict[str, str], dict[str, str]]:
    """Returns references and hypotheses by id.

    Args:
        ref: ``id words`` lines, a Kaldi directory, a lhotse or NeMo manifest, a table
            with a text column, or a trn, stm or ctm file.
        hyp: The same. A ctm file's words are assigned to stm segments by time.
        layout: ``"auto"`` detects each file's format, and refuses ``id words`` lines
            whose ids look like ordinary words. ``"kaldi"`` accepts those, ``"trn"``
            reads both files as trn, and ``"plain"`` pairs lines without ids in order.
        ignore_case: Whether to convert both to upper case.
        encoding: The files' encoding.
    """
    references = TranscriptFile(ref, layout, encoding)
    hypotheses = TranscriptFile(hyp, layout, encoding, is_hypothesis=True)
    return pair_files(references, hypotheses, ignore_case)
