"""Runs lhotse's prepare_csj on a normalized copy of the corpus's transcripts.

lhotse silently loses text where a file lacks its last newline or a tag is left
open, and names neither file nor line when it fails. The corpus itself is only read.
"""

import re
import tempfile
import wave
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click
from lhotse import RecordingSet
from lhotse.recipes import csj

from lwrnnlm_plugin.core.errors import create_file_error, format_names
from lwrnnlm_plugin.core.files import atomic_path
from lwrnnlm_plugin.core.progress import log, track_progress

ENCODING = "shift_jis"
SAMPLING_RATE = 16000
VOLUMES = ("core", "noncore")
# The talks that lhotse moves out of the volumes, by part.
FIXED_TALKS = {
    **{f"eval{i}": talks for i, talks in enumerate(csj._EVAL, 1)},
    "valid": csj._VALID,
    "excluded": csj._A01M0056,
}
TALK, UNIT, ORTHOGRAPHY, READING = 2, 3, 5, 10
_UNIT = re.compile(r"(\S+) [\d.]+-[\d.]+ (\S*)")
_TAG = re.compile(r"\(([A-Za-z0-9?]+)")
_ASCII_ALPHANUMERIC = re.compile(r"[A-Za-z0-9]")
_TAG_OR_EVENT = re.compile(rf"{_TAG.pattern}|<[^>]*>")

Row = tuple[int, list[str]]


def list_recording_ids(talk: str) -> list[str]:
    """Returns the names of a talk's recordings. A dialogue has one for each side."""
    return [f"{talk}-L", f"{talk}-R"] if talk.startswith("D") else [talk]


def find_talks(corpus: Path) -> list[Path]:
    """Returns the SDB files, and refuses a corpus that lhotse cannot partition."""
    files = [
        file
        for volume in VOLUMES
        for file in sorted(corpus.glob(f"MORPH/SDB/{volume}/[!.]*.sdb"))
    ]
    if not files:
        raise create_file_error(
            corpus,
            None,
            "there is no MORPH/SDB/core/*.sdb here. Give the directory of CSJ's USB "
            "edition that holds MORPH.",
        )
    fixed_talks = {talk for talks in FIXED_TALKS.values() for talk in talks}
    if missing := sorted(fixed_talks.difference(file.stem for file in files)):
        raise create_file_error(
            corpus / "MORPH/SDB",
            None,
            f"{len(missing)} of the {len(fixed_talks)} evaluation, validation and "
            f"excluded talks are missing: {format_names(missing)}. Copy the whole "
            "corpus.",
        )
    for volume in VOLUMES:
        if not any(
            file.parent.name == volume and file.stem not in fixed_talks
            for file in files
        ):
            message = "there are no training talks here. Copy the whole corpus."
            raise create_file_error(corpus / "MORPH/SDB" / volume, None, message)
    return files


def read_rows(file: Path) -> Iterator[Row]:
    """Yields each word's line number and columns."""
    try:
        text = file.read_text(ENCODING)
    except UnicodeDecodeError as error:
        raise create_file_error(
            file,
            error.object.count(b"\n", 0, error.start) + 1,
            "this is not Shift-JIS, as CSJ's own files are. Restore the file, or "
            "convert it with iconv -t SHIFT_JIS.",
        ) from None
    for line_number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        row = line.strip().split("\t")
        row += [""] * (READING + 1 - len(row))
        if not (row[TALK] and _UNIT.fullmatch(row[UNIT])):
            raise create_file_error(
                file,
                line_number,
                "expected tab-separated columns, the third a talk and the fourth like "
                "'0001 00000.100-00000.900 L:-001-001'. Restore the file.",
            )
        if unknown_tags := set(_TAG.findall(row[ORTHOGRAPHY])).difference(
            csj.DECISIONS
        ):
            message = f"lhotse knows no tag {min(unknown_tags)}. Correct or remove it."
            raise create_file_error(file, line_number, message)
        yield line_number, row


def close_tags(file: Path, rows: list[Row], column: int) -> None:
    """Closes each unclosed tag in one speaker's rows, at the end of its unit."""
    open_tag_rows = []
    for row_index, (line_number, row) in enumerate(rows):
        for bracket in re.findall(r"[()]", row[column]):
            if bracket == "(":
                open_tag_rows.append(row_index)
            elif open_tag_rows:
                open_tag_rows.pop()
            else:
                raise create_file_error(
                    file, line_number, "this ) closes no tag. Remove it."
                )
    for row_index in open_tag_rows:
        line_number, unit = rows[row_index][0], rows[row_index][1][UNIT].split()[0]
        last_row = [row for _, row in rows if row[UNIT].split()[0] == unit][-1]
        last_row[column] += ")"
        log.warning(
            "%s:%d: this tag is never closed, so it ends with its unit.",
            file,
            line_number,
        )


def normalize_transcript(file: Path) -> str:
    """Returns an SDB file's text normalized so that lhotse reads every unit."""
    rows = list(read_rows(file))
    if not rows:
        raise create_file_error(file, None, "this file is empty. Restore it.")
    sides = [rows]
    if len(list_recording_ids(file.stem)) > 1:
        sides = [[row for row in rows if side in row[1][UNIT]] for side in ("L:", "R:")]
    for side in sides:
        for column in (ORTHOGRAPHY, READING):
            close_tags(file, side, column)
    for line_number, row in rows:
        if _ASCII_ALPHANUMERIC.search(_TAG_OR_EVENT.sub("", row[ORTHOGRAPHY])):
            log.warning(
                "%s:%d: lhotse drops ASCII letters and digits, as in %r. To keep "
                "them, write them in full width.",
                *(file, line_number, row[ORTHOGRAPHY]),
            )
            break
    return "".join("\t".join(row) + "\n" for _, row in rows)


def get_end_time(file: Path) -> float:
    """Returns the end time, in seconds, of the last unit of a normalized SDB file."""
    units = {
        line.split("\t")[UNIT] for line in file.read_text(ENCODING).split("\n")[:-1]
    }
    return max(float(unit.split()[1].partition("-")[2]) for unit in units)


def link_audio(
    files: list[Path], audio_directory: Path, directory: Path, end_time: float
) -> None:
    """Fills ``directory`` with a link to each talk's recordings in ``audio``.

    lhotse reads each recording's length even if only the text is needed. So a missing
    one links to a silent placeholder, which is longer than ``end_time`` seconds.
    """
    placeholder, missing = directory / "placeholder.wav", []
    for file in files:
        (directory / file.parent.name).mkdir(parents=True, exist_ok=True)
        for name in list_recording_ids(file.stem):
            path = Path(file.parent.name, f"{name}.wav")
            if not (target := audio_directory / path).is_file():
                missing.append(name)
                target = placeholder
            (directory / path).symlink_to(target)
    if missing:
        log.warning(
            "%s lacks %d recordings: %s. Their text is still prepared, but "
            "decoding needs the audio of the sets that it decodes.",
            *(audio_directory, len(missing), format_names(missing)),
        )
        with wave.open(str(placeholder), "wb") as stream:
            stream.setparams((1, 2, SAMPLING_RATE, 0, "NONE", ""))
            for _ in range(int(end_time) + 2):
                stream.writeframesraw(bytes(2 * SAMPLING_RATE))


def write_manifests(corpus: Path, out: Path) -> None:
    """Writes ``csj_{recordings,supervisions}_PART.jsonl.gz`` for all seven parts."""
    files = find_talks(corpus)
    with (
        atomic_path(out) as directory,
        tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory,
    ):
        corpus_copy = Path(temporary_directory)
        audio_directory = corpus.resolve() / "WAV"
        end_time = 0.0
        for file in track_progress(files, "Checking transcripts", "talk"):
            target = corpus_copy / file.relative_to(corpus)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(normalize_transcript(file), ENCODING)
            end_time = max(end_time, get_end_time(target))
        link_audio(files, audio_directory, corpus_copy / "WAV", end_time)
        try:
            # Without a transcript directory, the evaluation talks stay in training.
            parts = csj.prepare_csj(corpus_copy, corpus_copy / "transcripts", nj=1)
        except MemoryError:
            raise
        except Exception as error:
            raise create_file_error(
                corpus,
                None,
                f"lhotse cannot prepare this corpus ({error!r:.300}). Check the file "
                "that it names, or give --manifest-dir.",
            ) from None
        directory.mkdir()
        for part, manifests in parts.items():
            recordings = []
            for recording in manifests["recordings"]:
                (source,) = recording.sources
                wav = audio_directory / Path(source.source).relative_to(
                    corpus_copy / "WAV"
                )
                source = replace(source, source=str(wav))
                recordings.append(replace(recording, sources=[source]))
            manifests["recordings"] = RecordingSet.from_recordings(recordings)
            # lhotse 2 also returns "cuts", which point into the temporary copy.
            for kind in ("recordings", "supervisions"):
                manifests[kind].to_file(directory / f"csj_{kind}_{part}.jsonl.gz")


@click.command()
@click.argument("corpus", type=click.Path(path_type=Path))
@click.option("--out", type=click.Path(path_type=Path), required=True)
def main(corpus: Path, out: Path) -> None:
    write_manifests(corpus, out)
