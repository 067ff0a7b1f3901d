"""NIST's CTM format: one word per line, with its time."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.core.files import PathLike, atomic_write


class TimedWord(NamedTuple):
    """A word, with its start and duration in seconds."""

    word: str
    start: float
    duration: float


def write_ctm(
    path: PathLike, words: Mapping[str, Iterable[TimedWord]], channel: str = "1"
) -> None:
    """Writes ``id channel start duration word`` lines, sorted as sclite needs them.

    Args:
        path: The output file.
        words: The words of each utterance or recording, by its id.
        channel: The channel name, for all words.
    """
    with atomic_write(path) as stream:
        for key in sorted(words):
            for word, start, duration in sorted(words[key], key=lambda item: item[1]):
                has_valid_times = 0 <= start < math.inf and 0 <= duration < math.inf
                if not has_valid_times or f"{key} {word}".split() != [key, word]:
                    raise LwrnnlmError(
                        f"CTM cannot hold {word!r} of {key!r} at {start} s for "
                        f"{duration} s. Give ids and words without spaces, and "
                        "times of 0 or more."
                    )
                stream.write(f"{key} {channel} {start:.3f} {duration:.3f} {word}\n")
