"""ESPnet's N-best lists: the ``Nbest_recog`` directories of ``asr_inference``."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from lwrnnlm_plugin.core.errors import create_file_error
from lwrnnlm_plugin.core.files import PathLike, read_lines
from lwrnnlm_plugin.hypotheses.hypothesis import UtteranceList

_RANK = re.compile(r"([0-9]+)best_recog")
# ESPnet writes str(score), so the number may be inside a tensor's repr.
_SCORE = re.compile(r"(?:tensor|np\.float\d+)\(\s*([^\s,()]+)[^()]*\)|(\S+)")


def find_espnet_directories(path: PathLike) -> list[tuple[int, Path]]:
    """Returns each ``Nbest_recog`` directory with its rank N, sorted by rank.

    Args:
        path: The output directory of one job, the ``logdir`` of all jobs, or the
            directory that contains ``logdir``.
    """
    for pattern in ("", "output.*/", "logdir/output.*/"):
        directories = [
            (int(match[1]), directory)
            for directory in Path(path).glob(f"{pattern}*best_recog")
            if (match := _RANK.fullmatch(directory.name))
        ]
        if directories:
            return sorted(directories)
    return []


def _read_table(file: Path, encoding: str) -> dict[str, tuple[int, str]]:
    """Returns the line number and the value of each utterance."""
    if not file.is_file():
        raise create_file_error(
            file,
            None,
            "this file is missing. ESPnet's lists need the files 'text' and 'score' "
            "for each rank; asr_inference writes 'text' only if it has a --token_type.",
        )
    table = {}
    for line_number, line in read_lines(file, encoding):
        utterance_id, *value = line.split(maxsplit=1)
        if utterance_id in table:
            message = (
                f"the id {utterance_id!r} appears twice. Give each utterance its own."
            )
            raise create_file_error(file, line_number, message)
        table[utterance_id] = line_number, "".join(value).strip()
    return table


def _parse_score(file: Path, line_number: int, value: str) -> float:
    match = _SCORE.fullmatch(value)
    try:
        score = float(match[1] or match[2]) if match else math.nan
    except ValueError:
        score = math.nan
    if not math.isfinite(score):
        raise create_file_error(
            file,
            line_number,
            f"expected a finite score such as -4.1 or tensor(-4.1), but found "
            f"{value[:60]!r}. Decode this utterance again, or remove it.",
        )
    return score


def read_espnet_lists(
    path: PathLike, encoding: str = "utf-8"
) -> Iterator[UtteranceList]:
    """Yields the lists under a directory.

    An utterance with fewer than N hypotheses is absent from the last ranks.
    """
    lists: dict[str, list[tuple[str, float]]] = defaultdict(list)
    for rank, directory in find_espnet_directories(path):
        texts, scores = (
            _read_table(directory / name, encoding) for name in ("text", "score")
        )
        if unpaired := texts.keys() ^ scores.keys():
            raise create_file_error(
                directory,
                None,
                f"{min(unpaired)!r} is in only one of 'text' and 'score'. Check that "
                "the decoding job finished.",
            )
        for utterance_id, (line_number, text) in texts.items():
            if len(lists[utterance_id]) != rank - 1:
                raise create_file_error(
                    directory / "text",
                    line_number,
                    f"{utterance_id!r} has rank {rank} here, after "
                    f"{len(lists[utterance_id])} other hypotheses. Give all ranks of "
                    "one decoding run.",
                )
            score = _parse_score(directory / "score", *scores[utterance_id])
            lists[utterance_id].append((text, score))
    for utterance_id, rows in lists.items():
        ranked_texts, ranked_scores = zip(*rows, strict=True)
        yield UtteranceList(utterance_id, ranked_texts, {"score": ranked_scores})
