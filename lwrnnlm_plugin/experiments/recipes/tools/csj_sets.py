"""Writes CSJ's training text and evaluation cuts, segmented, from lhotse manifests."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import lhotse
from lhotse.recipes import csj

from lwrnnlm_plugin.core.errors import create_file_error
from lwrnnlm_plugin.core.files import atomic_path, atomic_write, read_lines
from lwrnnlm_plugin.core.progress import track_progress

# A rule of 1 takes what follows a tag's semicolon, which for these tags is nothing.
MODES: dict[str, dict[str, int]] = {
    "disfluent": {},
    "fluent": {"F": 1, "D": 1, "D2": 1},
}
HELD_OUT_PARTS = ("valid", "eval1", "eval2", "eval3", "excluded")
# The limits within which icefall joins units into utterances.
MAX_GAP_SECONDS = 1.0
MAX_UTTERANCE_SECONDS = 10.0


def read_manifest(path: Path, encoding: str = "utf-8") -> Iterator[Any]:
    """Yields the recordings, supervisions or cuts of a JSON Lines file."""
    for line_number, line in read_lines(path, encoding):
        try:
            yield lhotse.serialization.deserialize_item(json.loads(line))
        except (ValueError, TypeError, KeyError, AttributeError, AssertionError):
            message = "this is not a lhotse manifest entry. Prepare the file again."
            raise create_file_error(path, line_number, message) from None


def create_cuts(recordings: Path, supervisions: list[Any]) -> list[Any]:
    """Returns a cut for each supervision, under the supervision's id."""
    recording_cuts = {item.id: item.to_cut() for item in read_manifest(recordings)}
    cuts = []
    for supervision in supervisions:
        try:
            cut = replace(
                recording_cuts[supervision.recording_id], supervisions=[supervision]
            )
            cuts += cut.trim_to_supervisions(keep_overlapping=False)
        except (KeyError, AssertionError):
            message = (
                f"no recording here holds all of {supervision.id}. Run `lhotse fix`."
            )
            raise create_file_error(recordings, None, message) from None
    return cuts


def _keep_raw_transcript(supervision: Any, path: Path) -> Any:
    if "raw" not in (supervision.custom or {}):
        raise create_file_error(
            path,
            None,
            f"{supervision.id} has no custom.raw, which holds the word boundaries. "
            "Give the manifests of `lhotse prepare csj`.",
        )
    return replace(supervision, text="", custom={"raw": supervision.custom["raw"]})


class Manifests:
    """icefall's ``data/manifests``, or its directory of ``csj_cuts_*`` files."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._has_only_cuts = not self._get_path("supervisions", "eval1").exists()
        if self._has_only_cuts and not self._get_path("cuts", "eval1").exists():
            raise create_file_error(
                directory,
                None,
                "there is no csj_supervisions_eval1.jsonl.gz or csj_cuts_eval1.jsonl.gz"
                ". Without its -t, `lhotse prepare csj` leaves the evaluation talks "
                "in the training set: run it with -t, or give --corpus-dir.",
            )

    def _get_path(self, kind: str, part: str) -> Path:
        return self._directory / f"csj_{kind}_{part}.jsonl.gz"

    def _iterate_utterances(self, part: str) -> Iterator[Any]:
        """Joins units as icefall does, which drops those with a withheld name."""
        path, talks = self._get_path("supervisions", part), defaultdict(list)
        for unit in read_manifest(path):
            talks[unit.recording_id].append(_keep_raw_transcript(unit, path))
        for talk in sorted(talks):
            units = sorted(talks.pop(talk), key=lambda unit: unit.id)
            yield from csj.concat_csj_supervisions(
                units, MAX_GAP_SECONDS, MAX_UTTERANCE_SECONDS
            )

    def read_cuts(self, part: str) -> list[Any]:
        """Returns a held-out part's utterances in the order of their talks."""
        if not self._has_only_cuts:
            return create_cuts(
                self._get_path("recordings", part), [*self._iterate_utterances(part)]
            )
        path = self._get_path("cuts", part)
        cuts = list(read_manifest(path))
        for cut in cuts:
            cut.supervisions = [_keep_raw_transcript(cut.supervisions[0], path)]
            cut.id = cut.supervisions[0].id
        return sorted(cuts, key=lambda cut: cut.id)

    def iterate_training_supervisions(self) -> Iterator[Any]:
        """Yields the training utterances' supervisions, each once."""
        if self._has_only_cuts:
            path = self._get_path("cuts", "train")
            for cut in read_manifest(path):
                if "_sp" not in cut.id:
                    yield _keep_raw_transcript(cut.supervisions[0], path)
        else:
            for part in ("core", "noncore"):
                yield from self._iterate_utterances(part)


def list_missing_audio(cuts: list[Any]) -> list[str]:
    """Returns the audio files that ``cuts`` need and that do not exist."""
    paths = {
        source.source
        for cut in cuts
        if cut.has_recording and not cut.has_features
        for source in cut.recording.sources
        if source.type == "file"
    }
    return sorted(path for path in paths if not Path(path).is_file())


def write_sets(directory: Path, mode: str, valid_utterances: int, out: Path) -> None:
    """Writes ``train.txt``, and ``PART.jsonl.gz`` for each held-out part.

    A part whose audio is incomplete also gets ``PART.missing``, which lists the files.
    """
    manifests = Manifests(directory)
    parser = csj.CSJSDBParser(csj.DECISIONS | MODES[mode])

    def parse_words(supervision: Any) -> str:
        return " ".join(parser.parse(supervision.custom["raw"], sep=" ").split())

    with atomic_path(out) as temporary_directory:
        temporary_directory.mkdir()
        held_out_recordings: set[str] = set()
        for part in HELD_OUT_PARTS:
            cuts = manifests.read_cuts(part)
            held_out_recordings.update(cut.supervisions[0].recording_id for cut in cuts)
            if part == "valid" and 0 < (count := valid_utterances) < len(cuts):
                cuts = [cuts[i * len(cuts) // count] for i in range(count)]
            if missing := list_missing_audio(cuts):
                with atomic_write(temporary_directory / f"{part}.missing") as stream:
                    stream.writelines(f"{path}\n" for path in missing)
            with atomic_write(temporary_directory / f"{part}.jsonl.gz") as stream:
                for cut in cuts:
                    (supervision,) = cut.supervisions
                    supervision.text = parse_words(supervision)
                    supervision.custom = None
                    stream.write(json.dumps(cut.to_dict(), ensure_ascii=False) + "\n")
        lines = {}
        for supervision in track_progress(
            manifests.iterate_training_supervisions(), "Training text", "utt"
        ):
            if supervision.recording_id in held_out_recordings:
                raise create_file_error(
                    directory,
                    None,
                    f"{supervision.recording_id} is in both a held-out set and the "
                    "training set. Remove these manifests, and prepare all of them "
                    "again with `lhotse prepare csj -t`.",
                )
            lines[supervision.id] = parse_words(supervision)
        with atomic_write(temporary_directory / "train.txt") as stream:
            stream.writelines(f"{lines[key]}\n" for key in sorted(lines) if lines[key])


@click.command()
@click.argument("manifests", type=click.Path(path_type=Path))
@click.option("--mode", type=click.Choice(list(MODES)), default="disfluent")
@click.option("--valid-utterances", type=click.IntRange(min=0), default=0)
@click.option("--out", type=click.Path(path_type=Path), required=True)
def main(manifests: Path, mode: str, valid_utterances: int, out: Path) -> None:
    write_sets(manifests, mode, valid_utterances, out)
