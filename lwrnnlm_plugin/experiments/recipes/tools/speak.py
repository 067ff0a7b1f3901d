"""Makes a Kaldi-style directory of synthetic speech from Penn Treebank sentences.

This is the only module that imports Piper, which is under the GPL. Only the demo recipe
runs it, in a process of its own.
"""

import re
from typing import Any

import click
import numpy as np
import soundfile
from huggingface_hub import hf_hub_download
from piper_tts import PiperVoice, SynthesisConfig

from lwrnnlm_plugin.core.files import atomic_path, read_lines
from lwrnnlm_plugin.core.progress import track_progress

VOICES = ("ljspeech", "john")
# Whole words only: no <unk>, no N for a number, no split clitics, no abbreviations.
SPEAKABLE = re.compile(r"(?!.*\bN\b)[A-Z]+( [A-Z]+){7,17}")


def load_voice(name: str) -> Any:
    """Downloads one of Piper's voices, or finds it in the Hugging Face cache."""
    file = f"en/en_US/{name}/medium/en_US-{name}-medium.onnx"
    model, config = (
        hf_hub_download("rhasspy/piper-voices", path) for path in (file, f"{file}.json")
    )
    return PiperVoice.load(model, config)


def synthesize_sentence(voice: Any, sentence: str, snr: float, seed: int) -> np.ndarray:
    """Returns the sentence's samples, with white noise at ``snr`` decibels."""
    # Piper is deterministic only with both of its noise scales at 0.
    settings = SynthesisConfig(noise_scale=0, noise_w_scale=0, volume=0.7)
    chunks = voice.synthesize(f"{sentence.capitalize()}.", settings)
    samples = np.concatenate([chunk.audio_float_array for chunk in chunks])
    noise_deviation = samples.std() * 10 ** (-snr / 20)
    return samples + np.random.default_rng(seed).normal(
        0, noise_deviation, len(samples)
    )


@click.command()
@click.argument("text")
@click.option("--utterances", type=click.IntRange(min=1), required=True)
@click.option("--snr", type=float, required=True, help="Signal to noise, in dB.")
@click.option("--out", required=True)
def main(text: str, utterances: int, snr: float, out: str) -> None:
    lines = [line for _, line in read_lines(text) if SPEAKABLE.fullmatch(line)]
    lines = list(dict.fromkeys(lines))
    lines = lines[:: max(1, len(lines) // utterances)][:utterances]
    voices = {name: load_voice(name) for name in VOICES}
    tables: dict[str, list[str]] = {"text": [], "wav.scp": [], "utt2spk": []}
    with atomic_path(out) as directory:
        (directory / "audio").mkdir(parents=True)
        for index, sentence in enumerate(
            track_progress(lines, "Synthesizing", "sentence")
        ):
            name = VOICES[index % len(VOICES)]
            key = f"{name}-{click.format_filename(out, shorten=True)}-{index:04}"
            file, voice = f"audio/{key}.wav", voices[name]
            samples = synthesize_sentence(voice, sentence, snr, index)
            soundfile.write(directory / file, samples, voice.config.sample_rate)
            for rows, value in zip(
                tables.values(), (sentence, file, name), strict=True
            ):
                rows.append(f"{key} {value}\n")
        for table, rows in tables.items():
            (directory / table).write_text("".join(sorted(rows)))
