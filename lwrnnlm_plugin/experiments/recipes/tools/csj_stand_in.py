"""Makes a miniature corpus in CSJ's layout. It holds nothing of CSJ but talk ids.

Its text is model-written. Its speech is synthetic, and not a voice: each character
is a chord of three tones, in noise.
"""

import zlib
from collections.abc import Iterator
from pathlib import Path
from random import Random

import click
import numpy as np
import soundfile

from lwrnnlm_plugin.core.files import atomic_path
from lwrnnlm_plugin.experiments.recipes.tools.csj_manifests import (
    ENCODING,
    FIXED_TALKS,
    VOLUMES,
    list_recording_ids,
)
from lwrnnlm_plugin.experiments.recipes.tools.csj_stand_in_text import (
    HOMOPHONES,
    Word,
    generate_shop_sentence,
    generate_talk_sentence,
)
from lwrnnlm_plugin.text.normalization.japanese import normalize

SAMPLING_RATE = 16000
TRAINING_TALKS = (
    "A01F9001",
    "S01M9002",
    "D01F9003",
    "R01M9004",
    "A02M9005",
    "S02F9006",
)
# Three bands of 16 tones each, evenly spaced in mels.
TONE_FREQUENCIES = 700 * np.expm1(np.linspace(0.4, 2.3, 48)).reshape(3, 16)
NOISE_DEVIATION = 0.12
KATAKANA = {code: code + 0x60 for code in range(ord("ぁ"), ord("ゖ"))}


class RecordingSynthesizer:
    """One speaker's synthetic recording, which is built by appending samples."""

    def __init__(self, rng: Random) -> None:
        self._noise_rng = np.random.default_rng(rng.getrandbits(32))
        self._character_samples = 16 * rng.randint(110, 135)
        self._pitch = rng.uniform(0.995, 1.005)
        self._chunks: list[np.ndarray] = []
        self.seconds = 0.0

    def _append_samples(self, samples: np.ndarray) -> None:
        self._chunks.append(samples)
        self.seconds += len(samples) / SAMPLING_RATE

    def append_silence(self, seconds: float) -> None:
        self._append_samples(np.zeros(round(seconds * SAMPLING_RATE)))

    def append_speech(self, text: str) -> None:
        phases = (
            2 * np.pi * self._pitch * np.arange(self._character_samples) / SAMPLING_RATE
        )
        for character in text:
            code = zlib.crc32(HOMOPHONES.get(character, character).encode())
            chord = TONE_FREQUENCIES[
                [0, 1, 2], [code % 16, code // 16 % 16, code // 256 % 16]
            ]
            amplitudes = self._noise_rng.uniform(0.02, 0.1, 3)
            tones = amplitudes @ np.sin(np.outer(chord, phases))
            self._append_samples(tones * np.hanning(self._character_samples))

    def save(self, path: Path) -> None:
        self.append_silence(0.3)
        samples = np.concatenate(self._chunks)
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(
            path,
            samples + self._noise_rng.normal(0, NOISE_DEVIATION, len(samples)),
            SAMPLING_RATE,
        )


def generate_units(
    rng: Random, count: int, is_held_out: bool
) -> Iterator[tuple[float, list[Word]]]:
    """Yields the pause before each unit, and its words."""
    for _ in range(count):
        words, draw = generate_talk_sentence(rng, is_held_out), rng.random()
        if draw < 0.03:
            yield 1.1, [Word("(R ××)", "××"), Word("です", "です")]
        elif draw < 0.06:
            yield 1.1, [Word("(F えー)", "えー")]
        elif draw < 0.09:
            yield 0.3, [Word("<雑音>", "")]
        split_indices = [
            i for i, word in enumerate(words[:-1], 1) if word.orthography == "の"
        ]
        if not split_indices or draw < 0.7:
            yield 1.1, words
            continue
        # Across two units, lhotse removes an M tag, and merges those under an L tag.
        tag = rng.choice(["", "M", "L"])
        if tag:
            words[0] = words[0]._replace(orthography=f"({tag} {words[0].orthography}")
            words[-1] = words[-1]._replace(orthography=f"{words[-1].orthography})")
        yield 1.1, words[: split_indices[0]]
        yield 0.0 if tag == "L" else 0.3, words[split_indices[0] :]


def format_sdb_line(talk: str, unit: str, word: Word) -> str:
    """Returns a word's 17 columns. Its reading keeps any kanji."""
    reading = word.orthography.translate(KATAKANA)
    part_of_speech = "感動詞" if "(F " in word.orthography else "その他"
    columns = ["0", "0", talk, unit, "", word.orthography, "", "", "", word.spoken]
    return "\t".join([*columns, reading, part_of_speech, *[""] * 5]) + "\n"


def write_talk(corpus: Path, volume: str, talk: str, count: int) -> None:
    rng, timed_units = Random(talk), []
    for name, side in zip(list_recording_ids(talk), "LR", strict=False):
        synthesizer = RecordingSynthesizer(rng)
        for pause_seconds, words in generate_units(
            rng, count, talk not in TRAINING_TALKS
        ):
            synthesizer.append_silence(pause_seconds)
            start = synthesizer.seconds
            synthesizer.append_speech("".join(word.spoken for word in words))
            synthesizer.append_silence(0.2 * (synthesizer.seconds == start))
            timed_units.append((start, synthesizer.seconds, side, words))
        synthesizer.save(corpus / "WAV" / volume / f"{name}.wav")
    lines = [
        format_sdb_line(
            talk, f"{unit_number:04} {start:09.3f}-{end:09.3f} {side}:-001-{i:03}", word
        )
        for unit_number, (start, end, side, words) in enumerate(sorted(timed_units), 1)
        for i, word in enumerate(words, 1)
    ]
    path = corpus / "MORPH/SDB" / volume / f"{talk}.sdb"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(lines), ENCODING, newline="\r\n")


def write_corpus(corpus: Path, sentence_count: int) -> None:
    """Writes ``sentence_count`` sentences per training speaker, and fewer otherwise."""
    counts = dict.fromkeys(TRAINING_TALKS, sentence_count)
    for part, talks in FIXED_TALKS.items():
        divisor = 100 if part == "valid" else 30
        counts |= dict.fromkeys(talks, max(1, sentence_count // divisor))
    for talk_index, (talk, count) in enumerate(counts.items()):
        write_talk(corpus, VOLUMES[talk_index % 2], talk, count)


def write_shop_set(directory: Path, count: int) -> None:
    """Writes a Kaldi-style directory whose transcripts are not segmented."""
    rng = Random(0)
    texts = {f"shop-{i:03}": generate_shop_sentence(rng) for i in range(count)}
    for key, text in texts.items():
        synthesizer = RecordingSynthesizer(rng)
        synthesizer.append_speech(normalize(text).replace(" ", ""))
        synthesizer.save(directory / f"{key}.wav")
    (directory / "text").write_text(
        "".join(f"{key} {text}\n" for key, text in texts.items()), "utf-8"
    )
    (directory / "wav.scp").write_text("".join(f"{key} {key}.wav\n" for key in texts))


@click.command()
@click.option("--sentences", type=click.IntRange(1, 3000), required=True)
@click.option("--out", required=True)
def main(sentences: int, out: str) -> None:
    with atomic_path(out) as directory:
        write_corpus(directory / "CSJ", sentences)
        write_shop_set(directory / "shop", max(5, sentences // 4))
