"""Speech data sets: Kaldi-style directories and lhotse cuts."""

from __future__ import annotations

import json
import math
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from lwrnnlm_plugin.acoustic.features import read_waveform
from lwrnnlm_plugin.core.errors import (
    LwrnnlmError,
    create_file_error,
    format_names,
    import_optional,
)
from lwrnnlm_plugin.core.files import PathLike, read_lines
from lwrnnlm_plugin.text.transcripts import SPEECH_EXTRA, read_table

STORED_OUTPUTS = "logprobs.npz"

_COMMAND_REMEDY = "If you trust this file, pass `allow_commands=True`."


class Audio(NamedTuple):
    """One utterance's audio.

    Attributes:
        identity: The input to its cache key, which changes whenever the audio may have.
        open_cut: Returns it as a lhotse cut or a ``Waveform``.
    """

    identity: object
    open_cut: Callable[[], Any]


@dataclass(frozen=True)
class SpeechSet:
    """Utterances to decode.

    Attributes:
        path: The directory or manifest.
        references: Each utterance's transcript, or None if there are none.
        audio: Returns each utterance's audio, by id.
    """

    path: Path
    references: dict[str, str] | None
    audio: Callable[[], dict[str, Audio]]

    def order_ids(self, ids: list[str], source: object) -> list[str]:
        """Returns the ids to decode, and rejects a transcript that has no speech."""
        if missing := sorted(set(self.references or ()).difference(ids)):
            raise create_file_error(
                source,
                None,
                f"{len(missing)} utterances of the transcripts are missing here: "
                f"{format_names(missing)}. Add them, or remove their transcripts.",
            )
        if not ids:
            raise create_file_error(
                source, None, "there are no utterances. Check the path."
            )
        return list(dict.fromkeys([*(self.references or ()), *ids]))


def get_file_identity(path: PathLike) -> object:
    """Returns a file's path, size and mtime, or only ``path`` if it is absent."""
    file = Path(path)
    if not file.exists():
        return str(path)
    return str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns


def _import_lhotse() -> Any:
    return import_optional("lhotse", "Reading audio", SPEECH_EXTRA)


@lru_cache(maxsize=1)
def _run_command(command: str, directory: Path) -> bytes:
    process = subprocess.run(command, shell=True, cwd=directory, capture_output=True)
    if process.returncode:
        raise LwrnnlmError(f"{command!r} failed: {process.stderr[-200:]!r}")
    return process.stdout


def _open_cut(directory: Path, source: str, start: float, end: float) -> Any:
    is_piped = source.endswith("|")
    audio = _run_command(source[:-1], directory) if is_piped else directory / source
    if waveform := read_waveform(audio, start, end):
        return waveform
    # lhotse has more decoders than libsndfile, but it imports torch.
    recording = _import_lhotse().Recording
    cut = (
        recording.from_bytes(audio, "piped") if is_piped else recording.from_file(audio)
    ).to_cut()
    return cut.truncate(offset=start, duration=min(end, cut.duration) - start)


def _read_segments(
    path: Path, recordings: dict[str, str], encoding: str
) -> Iterator[tuple[str, str, float, float]]:
    seen = set()
    for line_number, line in read_lines(path, encoding):
        try:
            key, recording, *times = line.split()
            start, end = map(float, times[:2])
            end = math.inf if end == -1 else end
            is_valid = recording in recordings and 0 <= start < end and key not in seen
        except ValueError:
            is_valid = False
        if not is_valid:
            raise create_file_error(
                path,
                line_number,
                "expected a new utterance id, a recording of wav.scp, and a start "
                f"before an end in seconds, but found {line[:60]!r}. Correct this "
                "line.",
            )
        seen.add(key)
        yield key, recording, start, end


def _read_kaldi_audio(
    directory: Path, encoding: str, allow_commands: bool
) -> dict[str, Audio]:
    table = directory / "wav.scp"
    recordings = read_table(table, encoding)
    identities: dict[str, object] = {}
    for key, source in recordings.items():
        if source.endswith("|"):
            if not allow_commands:
                raise create_file_error(
                    table, None, f"{key} is a piped command. {_COMMAND_REMEDY}"
                )
            identities[key] = str(directory.resolve()), source
        elif (directory / source).is_file():
            identities[key] = get_file_identity(directory / source)
        else:
            remedy = "Give a path that is absolute or relative to this directory."
            raise create_file_error(
                table, None, f"{key}: {source!r} is not a file. {remedy}"
            )
    segments = [(key, key, 0.0, math.inf) for key in recordings]
    if (directory / "segments").exists():
        segments = list(_read_segments(directory / "segments", recordings, encoding))
    return {
        key: Audio(
            (identities[recording], start, end),
            partial(_open_cut, directory, recordings[recording], start, end),
        )
        for key, recording, start, end in segments
    }


def _has_command(item: Any) -> bool:
    """Returns whether any audio source within a cut's JSON is one that lhotse runs."""
    if isinstance(item, dict):
        return item.get("type") == "command" or _has_command(list(item.values()))
    return isinstance(item, list) and any(map(_has_command, item))


def _read_cuts(path: Path, encoding: str, allow_commands: bool) -> SpeechSet:
    audio: dict[str, Audio] = {}
    texts: dict[str, str] = {}
    missing_audio: dict[int, str] = {}
    deserialize = _import_lhotse().serialization.deserialize_item
    for line_number, line in read_lines(path, encoding):
        try:
            fields = json.loads(line)
            is_piped = _has_command(fields)
            cut = deserialize(fields)
            segments = sorted(cut.supervisions, key=lambda segment: segment.start)
            is_valid = cut.id not in audio and cut.id.split() == [cut.id]
        except (ValueError, TypeError, KeyError, AttributeError, AssertionError):
            is_valid = False
        if not is_valid:
            raise create_file_error(
                path,
                line_number,
                "expected a lhotse cut with a unique id, without spaces. Pass a "
                "manifest of cuts or a Kaldi-style directory.",
            )
        if is_piped and not allow_commands:
            raise create_file_error(
                path, line_number, f"{cut.id} is a piped command. {_COMMAND_REMEDY}"
            )
        sources = getattr(getattr(cut, "recording", None), "sources", [])
        paths = [source.source for source in sources if source.type == "file"]
        files = list(map(get_file_identity, paths))
        if missing := [file for file in paths if not Path(file).is_file()]:
            if cut.has_features:
                cut = cut.drop_recording()
            else:
                missing_audio.setdefault(line_number, missing[0])
        audio[cut.id] = Audio((line, files), partial(lambda value: value, cut))
        if segments and all(segment.text is not None for segment in segments):
            texts[cut.id] = " ".join(segment.text for segment in segments)

    def get_audio() -> dict[str, Audio]:
        if missing_audio:
            line_number, file = next(iter(missing_audio.items()))
            raise create_file_error(
                path,
                line_number,
                f"the audio file {file} is missing, as is that of "
                f"{len(missing_audio) - 1} other cuts. Copy the audio there.",
            )
        return audio

    return SpeechSet(path, texts or None, get_audio)


def read_speech(
    path: PathLike, encoding: str = "utf-8", allow_commands: bool = False
) -> SpeechSet:
    """Opens a Kaldi-style directory or a manifest of lhotse cuts.

    Args:
        path: A directory has ``wav.scp``, with paths relative to it, or else
            ``logprobs.npz``. It may have ``text`` and ``segments``.
        encoding: The encoding of the text files.
        allow_commands: Whether to run piped commands that output audio.
    """
    location = Path(path)
    if not location.is_dir():
        return _read_cuts(location, encoding, allow_commands)
    text = location / "text"
    references = read_table(text, encoding) if text.exists() else {}
    audio = partial(_read_kaldi_audio, location, encoding, allow_commands)
    return SpeechSet(location, references or None, audio)
