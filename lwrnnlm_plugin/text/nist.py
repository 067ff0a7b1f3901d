"""NIST's transcript formats, as sclite reads them: trn, stm and ctm."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lwrnnlm_plugin.core.errors import create_file_error
from lwrnnlm_plugin.core.files import PathLike

Lines = Iterable[tuple[int, str]]

TRN_LINE = re.compile(r"(.*)\(\s*([^\s()]+)(?:\s+-?\d+)?\s*\)")
_ALTERNATION = re.compile(r"\{[^{}]*/[^{}]*\}|(?i:<ALT_BEGIN>)")
_IGNORED_SEGMENT = "IGNORE_TIME_SEGMENT_IN_SCORING"


class Segment(NamedTuple):
    """A line of an stm file, or a word of a ctm file. Times are in seconds."""

    line_number: int
    recording: str
    channel: str
    start: float
    end: float
    text: str

    @property
    def key(self) -> str:
        """An utterance id made of the recording, the channel and the times."""
        return f"{self.recording}-{self.channel}-{self.start:.3f}-{self.end:.3f}"

    @property
    def is_ignored(self) -> bool:
        """Whether the segment marks a time span that is not scored."""
        return _IGNORED_SEGMENT in self.text.upper()


def _skip_comments(path: PathLike, lines: Lines) -> Iterator[tuple[int, str]]:
    for line_number, line in lines:
        if line.startswith(";;"):
            continue
        if match := _ALTERNATION.search(line):
            raise create_file_error(
                path,
                line_number,
                f"sclite's alternations, such as {match[0][:60]!r}, are not supported. "
                "Keep one alternative of each, or score with sclite.",
            )
        yield line_number, line


def _join_words(words: Iterable[str]) -> str:
    """Joins words, except ``@``, which is sclite's empty word."""
    return " ".join(word for word in words if word != "@")


def parse_trn(path: PathLike, lines: Lines) -> Iterator[tuple[int, str, str]]:
    """Yields the line number, id and text of each ``words (id)`` line."""
    for line_number, line in _skip_comments(path, lines):
        if not (match := TRN_LINE.fullmatch(line)):
            raise create_file_error(
                path,
                line_number,
                f"expected a trn line, 'words (id)', but found {line[-60:]!r}. End "
                "every line with its id in parentheses.",
            )
        yield line_number, match[2], _join_words(match[1].split())


def _parse_times(fields: Sequence[str]) -> tuple[float, float] | None:
    try:
        first, second = map(float, fields)
    except ValueError:
        return None
    return (first, second) if math.isfinite(first + second) else None


def parse_stm(path: PathLike, lines: Lines) -> Iterator[Segment]:
    """Yields each ``recording channel speaker start end [<labels>] words`` line."""
    for line_number, line in _skip_comments(path, lines):
        fields = line.split()
        times, words = _parse_times(fields[3:5]), fields[5:]
        if times is None or times[1] < times[0]:
            raise create_file_error(
                path,
                line_number,
                "expected an stm line, 'recording channel speaker start end words' "
                f"with start <= end, but found {line[:60]!r}. Correct this line.",
            )
        if words and words[0].startswith("<") and words[0].endswith(">"):
            del words[0]
        yield Segment(line_number, fields[0], fields[1], *times, _join_words(words))


def parse_ctm(path: PathLike, lines: Lines) -> Iterator[Segment]:
    """Yields each ``recording channel start duration word [confidence]`` line."""
    for line_number, line in _skip_comments(path, lines):
        fields = line.split()
        times = _parse_times(fields[2:4])
        has_word = len(fields) > 4 and (
            fields[5:6] in ([], ["NA"]) or _parse_times([fields[5], "0"])
        )
        if times is None or times[1] < 0 or not has_word:
            raise create_file_error(
                path,
                line_number,
                "expected a ctm line, 'recording channel start duration word "
                f"[confidence]', but found {line[:60]!r}. Correct this line.",
            )
        start, duration = times
        text = _join_words(fields[4:5])
        yield Segment(line_number, fields[0], fields[1], start, start + duration, text)


def _group_by_channel(
    segments: Iterable[Segment],
) -> dict[tuple[str, str], list[Segment]]:
    groups = defaultdict(list)
    for segment in segments:
        groups[segment.recording, segment.channel].append(segment)
    for group in groups.values():
        group.sort(key=lambda segment: segment.start)
    return dict(groups)


def _join_segments(segments: Iterable[Segment]) -> str:
    return " ".join(segment.text for segment in segments if segment.text)


def join_by_recording(segments: Iterable[Segment]) -> dict[str, str]:
    """Returns each recording's text in time order.

    The id is the recording's, followed by ``-CHANNEL`` if the segments have several
    channels of any recording.
    """
    groups = _group_by_channel(
        segment for segment in segments if not segment.is_ignored
    )
    is_mono = len({recording for recording, _ in groups}) == len(groups)
    return {
        key[0] if is_mono else "-".join(key): _join_segments(group)
        for key, group in groups.items()
    }


def assign_words(
    segments: Iterable[Segment], words: Iterable[Segment]
) -> tuple[dict[str, str], dict[str, str]]:
    """Distributes a ctm file's words among an stm file's segments, as sclite does.

    Each segment in turn takes the next words whose midpoints precede its end, and a
    channel's last segment takes the remainder. Ignored segments discard theirs.

    Returns:
        References and hypotheses by id. A channel that only one of the files has is
        absent from the other's table.
    """
    refs: dict[str, str] = {}
    hyps: dict[str, str] = {}
    channel_words = _group_by_channel(words)
    for channel, group in _group_by_channel(segments).items():
        timed_words, index = channel_words.pop(channel, []), 0
        for segment in group:
            first_index = index
            # sclite holds a segment's times in single precision.
            end = math.inf if segment is group[-1] else float(np.float32(segment.end))
            while (
                index < len(timed_words)
                and (timed_words[index].start + timed_words[index].end) / 2 < end
            ):
                index += 1
            if segment.is_ignored:
                continue
            # Two speakers can overlap exactly.
            key = segment.key + f"-{segment.line_number}" * (segment.key in refs)
            refs[key] = segment.text
            if timed_words:
                hyps[key] = _join_segments(timed_words[first_index:index])
    for channel, timed_words in channel_words.items():
        hyps["-".join(channel)] = " ".join(word.text for word in timed_words)
    return refs, hyps
