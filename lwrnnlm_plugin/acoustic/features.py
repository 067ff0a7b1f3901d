"""Waveforms and filterbank features, computed without torch."""

from __future__ import annotations

import io
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lwrnnlm_plugin.core.errors import import_optional
from lwrnnlm_plugin.text.transcripts import SPEECH_EXTRA

FBANK_SHIFT = 0.01
DEFAULT_BIN_COUNT = 80
# icefall's LOG_EPS, with which it pads features.
_FBANK_PADDING = math.log(1e-10)
# Shorter audio is zero-padded, as the models' subsampling layers reject it.
_MIN_SECONDS = 0.25


@dataclass(frozen=True)
class Waveform:
    """Audio in memory, with the part of a lhotse cut's interface that models use.

    Attributes:
        samples: float32 values from -1 to 1, with shape (channels, samples).
        sampling_rate: Samples per second.
    """

    samples: np.ndarray
    sampling_rate: int
    has_features = False
    has_recording = True

    @property
    def duration(self) -> float:
        """The length in seconds."""
        return self.samples.shape[1] / self.sampling_rate

    def load_audio(self) -> np.ndarray:
        """Returns ``samples``."""
        return self.samples

    def resample(self, sampling_rate: int) -> Waveform:
        """Returns the same audio at ``sampling_rate``."""
        from scipy.signal import resample_poly

        samples = resample_poly(self.samples, sampling_rate, self.sampling_rate, axis=1)
        return replace(self, samples=samples, sampling_rate=sampling_rate)


def read_waveform(source: Path | bytes, start: float, end: float) -> Waveform | None:
    """Reads ``start`` to ``end`` seconds, or returns None if libsndfile cannot.

    Raises:
        ValueError: If ``start`` is not within the audio.
    """
    soundfile = import_optional("soundfile", "Reading audio", SPEECH_EXTRA)
    try:
        stream = soundfile.SoundFile(
            io.BytesIO(source) if isinstance(source, bytes) else source
        )
    except soundfile.LibsndfileError:
        return None
    with stream:
        rate, duration = stream.samplerate, stream.frames / stream.samplerate
        if start >= duration:
            raise ValueError(f"it starts at {start:g} s, in audio of {duration:g} s")
        stream.seek(round(start * rate))
        sample_count = round((min(end, duration) - start) * rate)
        return Waveform(stream.read(sample_count, "float32", always_2d=True).T, rate)


def load_samples(cut: Any, rate: int) -> np.ndarray:
    """Returns the first channel of a cut or a :class:`Waveform`, at ``rate`` Hz."""
    samples = (cut if cut.sampling_rate == rate else cut.resample(rate)).load_audio()[0]
    return np.pad(samples, (0, max(0, int(_MIN_SECONDS * rate) - len(samples))))


def compute_fbank(
    cut: Any, sampling_rate: int, bin_count: int = DEFAULT_BIN_COUNT
) -> np.ndarray:
    """Returns icefall's (frames, ``bin_count``) log-mel features.

    A cut that has stored features and no recording gives those features.
    """
    if cut.has_features and not cut.has_recording:
        return cut.load_features().astype(np.float32)
    fbank = import_optional(
        "kaldi_native_fbank", "Computing fbank features", SPEECH_EXTRA
    )
    options = fbank.FbankOptions()
    options.frame_opts.samp_freq = sampling_rate
    options.frame_opts.dither = 0
    options.frame_opts.snip_edges = False
    options.mel_opts.num_bins = bin_count
    options.mel_opts.high_freq = -400
    extractor = fbank.OnlineFbank(options)
    extractor.accept_waveform(sampling_rate, load_samples(cut, sampling_rate).tolist())
    extractor.input_finished()
    frames = map(extractor.get_frame, range(extractor.num_frames_ready))
    return np.array(list(frames), np.float32)


def pad_features(features: np.ndarray, frame_count: int) -> np.ndarray:
    """Appends ``frame_count`` frames of silence."""
    return np.pad(features, ((0, frame_count), (0, 0)), constant_values=_FBANK_PADDING)
