"""Kaldi's N-best lists: a directory of the tables that ``nbest-to-linear`` writes."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from lwrnnlm_plugin.core.errors import check_range, create_file_error
from lwrnnlm_plugin.core.files import PathLike, read_lines
from lwrnnlm_plugin.hypotheses.hypothesis import UtteranceList
from lwrnnlm_plugin.text.transcripts import read_table

_WORD_TABLES = ("words_text", "text")
_ACOUSTIC_TABLES = ("acwt", "ac_cost")
_GRAPH_TABLES = ("lmwt.withlm", "lm_cost")
# The suffixes of the lmwt.* tables that are not extra scores.
_RESERVED_SUFFIXES = ("withlm", "nolm", "lmonly", "interp")


def _find_table(directory: Path, names: tuple[str, ...]) -> Path | None:
    files = (
        directory / f"{name}{suffix}" for name in names for suffix in ("", ".gz", ".xz")
    )
    return next((file for file in files if file.is_file()), None)


def _require_table(directory: Path, names: tuple[str, ...]) -> Path:
    if file := _find_table(directory, names):
        return file
    raise create_file_error(
        directory,
        None,
        f"there is no {' or '.join(names)} here. Kaldi's lists need the words (as "
        "text, from int2sym.pl), the acoustic costs and the graph costs. ESPnet's "
        "need its logdir/output.*/*best_recog directories.",
    )


def _read_scores(file: Path, words: dict[str, str], encoding: str) -> dict[str, float]:
    """Reads a table of costs, one for each hypothesis, and negates them."""
    scores = {}
    for line_number, line in read_lines(file, encoding):
        try:
            key, cost = line.split()
            if key in scores or not math.isfinite(float(cost)):
                raise ValueError
        except ValueError:
            raise create_file_error(
                file,
                line_number,
                f"expected a new key and a finite cost, but found {line[:60]!r}. "
                "Write the table with ark,t.",
            ) from None
        scores[key] = -float(cost)
    if unpaired := scores.keys() ^ words.keys():
        raise create_file_error(
            file,
            None,
            f"{min(unpaired)!r} is in only one of this table and the words. Write all "
            "tables from the same lists.",
        )
    return scores


def _read_directory(
    directory: Path, acoustic_scale: float, encoding: str
) -> Iterator[UtteranceList]:
    words_file = _require_table(directory, _WORD_TABLES)
    words = read_table(words_file, encoding)
    acoustic = _read_scores(
        _require_table(directory, _ACOUSTIC_TABLES), words, encoding
    )
    graph = _read_scores(_require_table(directory, _GRAPH_TABLES), words, encoding)
    no_lm_file = _find_table(directory, ("lmwt.nolm",))
    no_lm_scores = _read_scores(no_lm_file, words, encoding) if no_lm_file else {}
    extra = {
        name: _read_scores(file, words, encoding)
        for file in sorted(directory.glob("lmwt.*"))
        if (name := file.name.split(".")[1]) not in _RESERVED_SUFFIXES
    }
    lists: dict[str, dict[int, str]] = defaultdict(dict)
    for key in words:
        utterance_id, _, rank = key.rpartition("-")
        if not (utterance_id and rank.isdecimal()) or int(rank) in lists[utterance_id]:
            raise create_file_error(
                words_file,
                None,
                f"the key {key!r} does not end in a rank, or repeats one. Keys look "
                "like utt-1, utt-2, as lattice-to-nbest makes them.",
            )
        lists[utterance_id][int(rank)] = key
    for utterance_id, keys_by_rank in lists.items():
        keys = [keys_by_rank[rank] for rank in sorted(keys_by_rank)]
        scores = {name: [table[key] for key in keys] for name, table in extra.items()}
        scores["score"] = [acoustic_scale * acoustic[key] + graph[key] for key in keys]
        scores["first_pass_lm"] = [
            graph[key] - no_lm_scores.get(key, 0) for key in keys
        ]
        yield UtteranceList(utterance_id, [words[key] for key in keys], scores)


def read_kaldi_lists(
    path: PathLike, acoustic_scale: float = 0.1, encoding: str = "utf-8"
) -> Iterator[UtteranceList]:
    """Yields the lists of a directory, or of its ``archives.N`` subdirectories.

    With ``lmwt.nolm``, the graph's lexicon and transition costs are kept apart from
    the LM's. Any other ``lmwt.NAME`` is an extra score.
    """
    check_range("`acoustic_scale`", acoustic_scale, 1e-6, 1e6)
    archives = [
        child for child in sorted(Path(path).glob("archives.*")) if child.is_dir()
    ]
    for directory in archives or [Path(path)]:
        yield from _read_directory(directory, acoustic_scale, encoding)
