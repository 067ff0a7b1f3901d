"""Splits a directory of stored acoustic outputs into train and valid, by speaker."""

from pathlib import Path
from typing import Any

import click
import numpy as np

from lwrnnlm_plugin.acoustic.outputs import find_outputs, load_arrays
from lwrnnlm_plugin.acoustic.speech import STORED_OUTPUTS, read_speech
from lwrnnlm_plugin.core.errors import create_file_error, format_names
from lwrnnlm_plugin.core.files import atomic_path
from lwrnnlm_plugin.core.inputs import protect_inputs
from lwrnnlm_plugin.metrics.wer import write_transcripts
from lwrnnlm_plugin.text.transcripts import read_table


@click.command()
@click.argument("directory", type=click.Path(path_type=Path))
@click.option("--held-out", type=click.IntRange(min=1), help="The last N speakers.")
@click.option("--out", required=True)
def main(directory: Path, held_out: int, out: str) -> None:
    texts, speaker_path = read_table(directory / "text"), directory / "utt2spk"
    speakers = read_table(speaker_path)
    if missing := [key for key in texts if key not in speakers]:
        raise create_file_error(
            speaker_path, None, f"no speaker for {format_names(missing)}. Add them."
        )
    speaker_names = sorted({speakers[key] for key in texts})
    if len(speaker_names) <= held_out:
        cause = f"there are only {len(speaker_names)} speakers"
        raise create_file_error(
            speaker_path, None, f"{cause}. Lower --held-out, or add speakers."
        )
    outputs = find_outputs({"all": read_speech(directory)}, None, out)["all"]
    with (
        protect_inputs([directory, directory / STORED_OUTPUTS]),
        atomic_path(out) as output_directory,
    ):
        for part, part_speakers in (
            ("train", speaker_names[:-held_out]),
            ("valid", speaker_names[-held_out:]),
        ):
            keys = [key for key in texts if speakers[key] in part_speakers]
            write_transcripts(
                output_directory / part / "text", {key: texts[key] for key in keys}
            )
            arrays: list[Any] = list(load_arrays([outputs[key] for key in keys]))
            np.savez(
                output_directory / part / STORED_OUTPUTS,
                **dict(zip(keys, arrays, strict=True)),
            )
