"""Copies sets of Japanese text or speech, and segments the transcripts into words."""

import json
import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from lwrnnlm_plugin.core.errors import create_file_error
from lwrnnlm_plugin.core.files import atomic_path, atomic_write, read_lines
from lwrnnlm_plugin.core.inputs import protect_inputs
from lwrnnlm_plugin.core.progress import log, track_progress
from lwrnnlm_plugin.experiments.set_names import parse_named_sets
from lwrnnlm_plugin.text.normalization.japanese import Segmenter
from lwrnnlm_plugin.text.transcripts import (
    detect_text_format,
    read_sentences,
    read_table,
)

MAX_EXAMPLE_COUNT = 50_000


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with atomic_write(path) as stream:
        stream.writelines(f"{line}\n" for line in lines)


def copy_text(path: Path, out: Path, segmenter: Segmenter, encoding: str) -> None:
    lines: Iterable[tuple[int, str]] = read_lines(path, encoding)
    if (text_format := detect_text_format(path, encoding=encoding)) != "plain":
        lines = read_sentences(path, text_format, encoding)
    segmented = (
        segmenter(line) for _, line in track_progress(lines, path.name, "line")
    )
    write_lines(out, filter(None, segmented))


def copy_kaldi_directory(
    path: Path, out: Path, segmenter: Segmenter, encoding: str
) -> None:
    def resolve_source(source: str) -> str:
        if source.endswith("|"):
            return f"cd {shlex.quote(str(path))} && {source}"
        return str(path / source)

    for name, convert in (
        ("text", segmenter),
        ("wav.scp", resolve_source),
        ("segments", str),
    ):
        if name != "segments" or (path / name).exists():
            table = read_table(path / name, encoding)
            write_lines(
                out / name, (f"{key} {convert(value)}" for key, value in table.items())
            )


def copy_manifest(path: Path, out: Path, segmenter: Segmenter, encoding: str) -> None:
    """Writes cuts, from cuts or from supervisions beside their recordings."""
    from lwrnnlm_plugin.experiments.recipes.tools.csj_sets import (
        create_cuts,
        read_manifest,
    )

    # This refuses a manifest that lacks a transcript, by file and line.
    read_table(path, encoding)
    items = list(read_manifest(path, encoding))
    if items and not hasattr(items[0], "supervisions"):
        recordings = path.with_name(path.name.replace("supervisions", "recordings"))
        if recordings == path or not recordings.exists():
            log.warning("%s has no recordings beside it, so it is text only.", path)
            copy_text(
                path, out.with_suffix("").with_suffix(".txt"), segmenter, encoding
            )
            return
        items = create_cuts(recordings, items)

    def segment_supervision(supervision: Any) -> Any:
        return replace(supervision, text=segmenter(supervision.text))

    cuts = (cut.map_supervisions(segment_supervision).to_dict() for cut in items)
    write_lines(out, (json.dumps(cut, ensure_ascii=False) for cut in cuts))


def train_segmenter(example_path: str) -> Segmenter:
    """Trains a segmenter on evenly spaced lines, and logs its accuracy on others."""
    lines = [line for _, line in read_lines(example_path)]
    stride = max(2, len(lines) // MAX_EXAMPLE_COUNT)
    segmenter = Segmenter(lines[::stride])
    test_lines = lines[1::stride][: MAX_EXAMPLE_COUNT // 10]
    log.info(
        "Segmentation matches %.1f%% of the words of other training lines (UniDic "
        "alone: %.1f%%).",
        *(
            100 * candidate.agreement(test_lines)
            for candidate in (segmenter, Segmenter())
        ),
    )
    return segmenter


@click.command()
@click.argument("sets", nargs=-1, metavar="NAME=PATH...")
@click.option("--like", help="Segmented text, whose word boundaries to learn.")
@click.option("--encoding", default="utf-8")
@click.option("--out", required=True)
def main(sets: tuple[str, ...], like: str | None, encoding: str, out: str) -> None:
    """Writes a directory NAME or NAME.jsonl.gz for speech, and NAME.txt for text."""
    paths = parse_named_sets(sets)
    segmenter = train_segmenter(like) if like else Segmenter()
    with protect_inputs(paths.values()), atomic_path(out) as directory:
        for name, path in paths.items():
            copy, target = copy_text, f"{name}.txt"
            if (path / "wav.scp").exists():
                copy, target = copy_kaldi_directory, name
            elif detect_text_format(path, encoding=encoding) == "lhotse":
                copy, target = copy_manifest, f"{name}.jsonl.gz"
            copy(path, directory / target, segmenter, encoding)
            text = directory / f"{name}.txt"
            if text.exists() and not text.stat().st_size:
                raise create_file_error(
                    path, None, "there are no words here. Check the path."
                )
