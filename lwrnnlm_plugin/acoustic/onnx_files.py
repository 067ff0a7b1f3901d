"""Finds the files of icefall's ONNX exports by their names.

A CTC model is one file, ``model.onnx`` or ``ctc-SUFFIX.onnx``. A transducer is
``encoder-SUFFIX.onnx``, ``decoder-SUFFIX.onnx`` and ``joiner-SUFFIX.onnx``. Each may
have ``.int8.onnx`` and ``.fp16.onnx`` variants.
"""

from __future__ import annotations

import re
from pathlib import Path

from lwrnnlm_plugin.core.errors import create_file_error

# In order of preference.
_PRECISIONS = ("", ".fp16", ".int8")
_NAME = re.compile(r"(.*?)(\.fp16|\.int8)?\.onnx")
_ACOUSTIC_NAME = re.compile("model|ctc|encoder")


def _split_name(file: Path) -> tuple[str, str]:
    """Returns the stem and the precision of an ``*.onnx`` file."""
    match = _NAME.fullmatch(file.name)
    assert match
    return match[1], match[2] or ""


def is_onnx_model(path: Path) -> bool:
    """Returns whether ``path`` is an ONNX file, or a directory of an ONNX export."""
    if not path.is_dir():
        return path.suffix == ".onnx"
    has_hub_weights = any(path.glob("*.safetensors")) or any(path.glob("pytorch_*.bin"))
    return any(path.glob("*.onnx")) and not has_hub_weights


def _get_head(file: Path) -> str | None:
    """Returns a file's head, or None for a decoder or a joiner."""
    if re.search("decoder|joiner", file.name):
        return None
    return "transducer" if "encoder" in file.name else "ctc"


def find_encoders(path: Path) -> dict[str, list[Path]]:
    """Maps each head to its candidate files, each in its highest precision."""
    if not path.is_dir():
        if not path.is_file():
            raise create_file_error(
                path, None, "there is no such file. Check the path."
            )
        files = [path]
    else:
        # The directory may also hold a language model, such as with-state-*.onnx.
        variants = [
            file for file in path.glob("*.onnx") if _ACOUSTIC_NAME.search(file.name)
        ]
        variants.sort(
            key=lambda file: _PRECISIONS.index(_split_name(file)[1]), reverse=True
        )
        files = sorted({_split_name(file)[0]: file for file in variants}.values())
    encoders = {
        head: matches
        for head in ("ctc", "transducer")
        if (matches := [file for file in files if _get_head(file) == head])
    }
    if not encoders:
        raise create_file_error(
            path,
            None,
            "found no CTC model or encoder. Pass a CTC model's file, or a "
            "transducer's encoder*.onnx with its decoder and joiner beside it.",
        )
    return encoders


def choose_encoder(path: Path, head: str) -> Path:
    """Returns the one file that takes the features for ``head``."""
    files = find_encoders(path).get(head, [])
    if len(files) != 1:
        raise create_file_error(
            path,
            None,
            f"expected one {head} export, but found {[file.name for file in files]}. "
            "Pass the file to use.",
        )
    return files[0]


def find_transducer_part(encoder: Path, part: str) -> Path:
    """Returns the ``"decoder"`` or ``"joiner"`` that was exported with ``encoder``.

    It has the encoder's precision if that file exists. Releases of int8 models often
    hold only a float32 decoder.
    """
    stem, precision = _split_name(encoder)
    stem = stem.replace("encoder", part, 1)
    candidates = [
        encoder.with_name(f"{stem}{suffix}.onnx")
        for suffix in (precision, *_PRECISIONS)
    ]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    raise create_file_error(
        candidates[0],
        None,
        f"this {part} of {encoder.name} is missing. Put all three files of the export "
        "into one directory, under the names that icefall gave them.",
    )


def list_weight_files(encoder: Path) -> list[Path]:
    """Returns ``encoder`` and its external data, which icefall names after it."""
    names = (f"{encoder.stem}.weights", f"{encoder.name}.data")
    return [encoder, *filter(Path.exists, map(encoder.with_name, names))]
