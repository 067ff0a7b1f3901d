"""Writes cuts for LibriSpeech's dev and test parts, and its training transcripts."""

from pathlib import Path

import click
import lhotse
from lhotse.recipes import prepare_librispeech

from lwrnnlm_plugin.core.errors import create_file_error
from lwrnnlm_plugin.core.files import atomic_path, atomic_write
from lwrnnlm_plugin.core.jobs import get_worker_count
from lwrnnlm_plugin.text.transcripts import read_table


@click.command()
@click.argument("corpus", type=click.Path(path_type=Path))
@click.option("--out", required=True)
def main(corpus: Path, out: str) -> None:
    parts = sorted(
        path.name
        for pattern in ("dev-*", "test-*")
        for path in corpus.glob(pattern)
        if path.is_dir()
    )
    if not parts:
        raise create_file_error(
            corpus,
            None,
            "there is no dev-clean here. Give the directory that holds it.",
        )
    manifests = prepare_librispeech(
        corpus.resolve(), dataset_parts=parts, num_jobs=get_worker_count()
    )
    with atomic_path(out) as directory:
        # Only the text of the training parts is needed, so their audio is not opened.
        with atomic_write(directory / "train.txt") as stream:
            for path in sorted(corpus.glob("train-*/*/*/*.trans.txt")):
                stream.writelines(f"{text}\n" for text in read_table(path).values())
        for part, manifest in manifests.items():
            cuts = lhotse.CutSet.from_manifests(
                recordings=manifest["recordings"], supervisions=manifest["supervisions"]
            )
            cuts = cuts.trim_to_supervisions(keep_overlapping=False)
            cuts.to_file(directory / f"{part}.jsonl.gz")
