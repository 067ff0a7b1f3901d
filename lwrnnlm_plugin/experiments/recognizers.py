"""The recognizers that shallow fusion adds LMs to: Whisper and CTC models."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from lwrnnlm_plugin.acoustic.ctc_decoder import CtcDecoder
from lwrnnlm_plugin.acoustic.features import load_samples
from lwrnnlm_plugin.acoustic.model import AcousticModel, load_hub_tokens
from lwrnnlm_plugin.acoustic.outputs import (
    Output,
    find_outputs,
    load_arrays,
    load_outputs,
)
from lwrnnlm_plugin.acoustic.speech import Audio, SpeechSet, get_file_identity
from lwrnnlm_plugin.acoustic.torch_model import load_pretrained
from lwrnnlm_plugin.acoustic.whisper import WhisperDecoder
from lwrnnlm_plugin.core.errors import LwrnnlmError, import_optional
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.experiments.acoustic_checks import validate_acoustic_model
from lwrnnlm_plugin.experiments.lazy_model import LazyModel
from lwrnnlm_plugin.graphs.lang import read_tokens
from lwrnnlm_plugin.search.label_synchronous import Decoder
from lwrnnlm_plugin.text.normalization.english import normalize_english
from lwrnnlm_plugin.text.speller import Speller
from lwrnnlm_plugin.text.symbol_table import SymbolTable
from lwrnnlm_plugin.text.transcripts import SPEECH_EXTRA

# Each utterance's audio or acoustic output, by set name and utterance id.
Inputs = dict[str, dict[str, Any]]

_TOKENS_PER_SECOND = 8
_PAUSE_SECONDS = 0.2


def get_model_identity(path: PathLike) -> object:
    """Returns a value that changes whenever a model's file or directory does."""
    files = sorted(Path(path).glob("*")) or [Path(path)]
    return [get_file_identity(file) for file in files]


class FusionRecognizer(ABC):
    """A reference to a model. It is small enough to send to a job, which loads it.

    Attributes:
        batch_size: The number of utterances to search at once.
    """

    batch_size: ClassVar[int] = 32

    @property
    @abstractmethod
    def runs_on_cpu(self) -> bool:
        """Whether the model's device is the CPU."""

    def match_case(self, words: Sequence[str]) -> FusionRecognizer:
        """Returns this recognizer, set to emit the letter case of ``words``."""
        return self

    def sort_ids(self, inputs: Mapping[str, Any]) -> list[str]:
        """Returns the utterance ids in the order in which to batch them."""
        return list(inputs)

    @abstractmethod
    def create_speller(self) -> Speller:
        """Returns the converter from the decoder's tokens to text."""

    @abstractmethod
    def prepare_inputs(
        self, sets: Mapping[str, SpeechSet], cache_dir: PathLike, workers: int | None
    ) -> Inputs:
        """Returns each utterance's input for :meth:`create_decoder`."""

    @abstractmethod
    def get_identity(self, inputs: Sequence[Any]) -> object:
        """Returns a value for cache keys, which changes if the inputs' scores may."""

    @abstractmethod
    def create_decoder(self, inputs: Mapping[str, Any]) -> tuple[Decoder, list[str]]:
        """Returns a decoder, and the utterance id of each of its segments."""


@dataclass(frozen=True)
class Ctc(FusionRecognizer):
    """A CTC model, for prefix beam search.

    Args:
        tokens: The acoustic model's tokens by id.
        model: The model to run. If None, each speech directory's ``logprobs.npz`` is
            read.
    """

    tokens: tuple[str, ...]
    model: AcousticModel | None = None

    @property
    def runs_on_cpu(self) -> bool:
        return self.model is None or self.model.device == "cpu"

    def sort_ids(self, inputs: Mapping[str, Output]) -> list[str]:
        sizes = (array.size for array in load_arrays([*inputs.values()]))
        return [key for _, key in sorted(zip(sizes, inputs, strict=True))]

    def create_speller(self) -> Speller:
        return Speller.of_tokens(self.tokens)

    def prepare_inputs(
        self, sets: Mapping[str, SpeechSet], cache_dir: PathLike, workers: int | None
    ) -> Inputs:
        return find_outputs(sets, self.model, cache_dir, workers)

    def get_identity(self, inputs: Sequence[Output]) -> object:
        # The path of a cached output contains the cache key of its acoustic model.
        files = [(get_file_identity(file), name) for file, name in inputs]
        return "ctc", self.tokens, files

    def create_decoder(self, inputs: Mapping[str, Output]) -> tuple[Decoder, list[str]]:
        blank_id = SymbolTable(self.tokens).blank_id
        log_probs = load_outputs([*inputs.values()], len(self.tokens), blank_id)
        return CtcDecoder(log_probs, blank_id), list(inputs)


def load_ctc_recognizer(
    tokens: PathLike | None, acoustic_model: str | None, device: str, encoding: str
) -> Ctc:
    """Returns a :class:`Ctc` for a token file, an acoustic model's name, or both."""
    model = None
    if acoustic_model:
        model = AcousticModel(acoustic_model, device=device, head="ctc")
    if tokens:
        model = validate_acoustic_model(model, tokens, encoding)
        return Ctc(tuple(read_tokens(tokens, encoding)), model)
    if not model or not model.is_hugging_face:
        raise LwrnnlmError("Give `tokens`, to name the CTC model's outputs.")
    return Ctc(tuple(load_hub_tokens(model.name)), model)


def split_at_pauses(
    samples: np.ndarray, max_length: int, pause_length: int
) -> list[np.ndarray]:
    """Splits audio into segments of at most ``max_length`` samples.

    Each split is at the center of the ``pause_length`` samples with the least energy.
    """
    segments = []
    while len(samples) > max_length:
        # A very short, silent last segment would cause hallucinated words.
        low, high = max_length // 2, min(max_length, len(samples) - max_length // 6)
        cumulative = np.cumsum(np.r_[0, samples[low:high]] ** 2, dtype=np.float64)
        energies = cumulative[pause_length:] - cumulative[:-pause_length]
        end = low + int(np.argmin(energies)) + pause_length // 2
        segments.append(samples[:end])
        samples = samples[end:]
    return [*segments, samples]


class _WhisperModel(NamedTuple):
    network: Any
    extractor: Any
    token_texts: list[str]
    prompt: list[int]
    suppressed_ids: list[int]


def _load_whisper(name: str, device: str, bfloat16: bool) -> _WhisperModel:
    import_optional("transformers", "Whisper", SPEECH_EXTRA)

    def load(class_name: str) -> Any:
        try:
            return load_pretrained(class_name, name)
        except LwrnnlmError as error:
            raise LwrnnlmError(
                f"{name} does not load ({str(error.__context__)[:200]}). Give a "
                "Whisper model's Hugging Face name or directory."
            ) from None

    if (model_type := load("AutoConfig").model_type) != "whisper":
        raise LwrnnlmError(f"{name} is a {model_type} model. Give a Whisper model.")
    network, tokenizer = load("WhisperForConditionalGeneration"), load("AutoTokenizer")
    config = network.generation_config
    task = ["en", "transcribe"] if getattr(config, "is_multilingual", True) else []
    prompt = [f"<|{token}|>" for token in ("startoftranscript", *task, "notimestamps")]
    text_ids = [[token] for token in range(network.config.eos_token_id)]
    texts = tokenizer.backend_tokenizer.decode_batch(text_ids)
    # English needs no token that is only a part of a UTF-8 character.
    fragment_ids = [token for token, text in enumerate(texts) if "\ufffd" in text]
    return _WhisperModel(
        network.to(device, torch.bfloat16 if bfloat16 else torch.float32).eval(),
        load("AutoFeatureExtractor"),
        [re.sub(r"\s", " ", text) for text in texts],
        tokenizer.convert_tokens_to_ids(prompt),
        [*(config.suppress_tokens or ()), *fragment_ids],
    )


@dataclass(frozen=True)
class Whisper(FusionRecognizer):
    """A Whisper model that transcribes English, normalized by ``normalize_english``.

    Args:
        name: A Hugging Face name or directory.
        device: ``cpu``, ``cuda`` or ``cuda:N``.
        bfloat16: Whether to run in bfloat16 instead of float32.
        upper: Whether to emit upper case instead of lower case.
    """

    name: str
    device: str = "cpu"
    bfloat16: bool = False
    upper: bool = True
    _model: LazyModel[_WhisperModel] = field(init=False, repr=False, compare=False)
    batch_size: ClassVar[int] = 8

    def __post_init__(self) -> None:
        load = partial(_load_whisper, self.name, self.device, self.bfloat16)
        object.__setattr__(self, "_model", LazyModel(load))

    @property
    def runs_on_cpu(self) -> bool:
        return self.device == "cpu"

    def match_case(self, words: Sequence[str]) -> FusionRecognizer:
        upper = sum(map(str.isupper, words)) >= sum(map(str.islower, words))
        # Unlike dataclasses.replace, a copy shares the loaded model.
        object.__setattr__(recognizer := copy(self), "upper", upper)
        return recognizer

    def create_speller(self) -> Speller:
        normalize = partial(normalize_english, upper=self.upper)
        return Speller(self._model.value.token_texts, normalize)

    def prepare_inputs(
        self, sets: Mapping[str, SpeechSet], cache_dir: PathLike, workers: int | None
    ) -> Inputs:
        inputs: Inputs = {}
        for name, speech in sets.items():
            audio = speech.audio()
            ids = speech.order_ids([*audio], speech.path)
            inputs[name] = {key: audio[key] for key in ids}
        return inputs

    def get_identity(self, inputs: Sequence[Audio]) -> object:
        settings = get_model_identity(self.name), self.device, self.bfloat16, self.upper
        return "whisper", settings, [audio.identity for audio in inputs]

    def create_decoder(self, inputs: Mapping[str, Audio]) -> tuple[Decoder, list[str]]:
        (network, extractor, _, prompt, suppressed_ids) = self._model.value
        rate, ids, segments = extractor.sampling_rate, [], []
        for key, audio in inputs.items():
            try:
                samples = load_samples(audio.open_cut(), rate)
            except (LwrnnlmError, MemoryError):
                raise
            except Exception as error:
                # Audio back ends raise arbitrary exception types.
                raise LwrnnlmError(
                    f"The audio of {key} does not open ({str(error)[:200]}). Check it."
                ) from error
            pause_length = int(_PAUSE_SECONDS * rate)
            for segment in split_at_pauses(samples, extractor.n_samples, pause_length):
                ids.append(key)
                segments.append(segment)
        batch = extractor(segments, sampling_rate=rate, return_tensors="pt")
        limits = [_TOKENS_PER_SECOND * (len(part) // rate + 2) for part in segments]
        features = batch.input_features
        return WhisperDecoder(network, features, prompt, limits, suppressed_ids), ids
