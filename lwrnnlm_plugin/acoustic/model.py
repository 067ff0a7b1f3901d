"""Acoustic models: icefall's ONNX and TorchScript exports, and Hugging Face's CTC."""

from __future__ import annotations

import re
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from lwrnnlm_plugin.acoustic.backend import (
    Backend,
    RunSettings,
    TransducerNetworks,
    compute_log_softmax,
)
from lwrnnlm_plugin.acoustic.onnx_files import (
    choose_encoder,
    is_onnx_model,
    list_weight_files,
)
from lwrnnlm_plugin.acoustic.onnx_model import OnnxBackend, OnnxTransducerNetworks
from lwrnnlm_plugin.acoustic.speech import get_file_identity
from lwrnnlm_plugin.acoustic.torch_model import (
    HuggingFaceBackend,
    TorchScriptBackend,
    TorchScriptTransducerNetworks,
    get_output_order,
    load_pretrained,
)
from lwrnnlm_plugin.core.checkpoints import compute_cache_key
from lwrnnlm_plugin.core.errors import (
    LwrnnlmError,
    check_choice,
    check_range,
    create_file_error,
)

INPUTS = ("auto", "waveform", "fbank")
HEADS = ("auto", "ctc", "transducer")


@dataclass
class _LoadedBackend:
    """A backend, if it is loaded, and the identity that its file had then."""

    backend: Backend | None = None
    file_identity: object = None


# By name and device. Copies of a model share an entry, which is freed with the last.
_loaded_backends: WeakValueDictionary[tuple[str, str], _LoadedBackend] = (
    WeakValueDictionary()
)


def load_hub_tokens(name: str, blank_first: bool = True) -> list[str]:
    """Returns the tokens of a Hugging Face CTC model by id.

    With ``blank_first``, the blank is swapped with token 0, as icefall's tools need.
    """
    if not AcousticModel(name).is_hugging_face:
        raise create_file_error(
            name,
            None,
            "an ONNX or TorchScript model has no token table. Pass its tokens.txt as "
            "`tokens`.",
        )
    order = get_output_order(load_pretrained("AutoConfig", name), blank_first)
    tokens = load_pretrained("AutoTokenizer", name).convert_ids_to_tokens(order)
    # Some vocabularies separate words with a space, which a table cannot store.
    tokens = [token.strip() or "|" for token in tokens]
    return [
        token if token not in tokens[:i] else f"<unused{i}>"
        for i, token in enumerate(tokens)
    ]


@dataclass(frozen=True)
class AcousticModel:
    """A CTC model or a transducer. It is loaded on first use.

    Attributes:
        name: An ONNX export (a CTC model's file, a transducer's ``encoder*.onnx``, or
            their directory), a TorchScript file, or a Hugging Face name or directory.
        input: A TorchScript model's input: ``"waveform"`` as (1, samples), or
            icefall's 80-bin ``"fbank"``. ``"auto"`` infers it from the submodules.
        sampling_rate: The input rate of an ONNX or TorchScript model, in Hz.
        device: ``cpu``, ``cuda`` or ``cuda:N``. Of a transducer, only the encoder
            runs there.
        head: ``"ctc"`` or ``"transducer"``. ``"auto"`` is CTC if the model has it.
        pad_frames: Frames of silence after the input of a transducer or a streaming
            CTC model. A streaming model needs them to emit its last tokens.
        blank_first: Whether a Hugging Face model's blank is swapped with its output 0,
            as in ``load_hub_tokens``. Decoding sets it to match ``tokens.txt``.
    """

    name: str
    input: str = "auto"
    sampling_rate: int = 16000
    device: str = "cpu"
    head: str = "auto"
    pad_frames: int = 30
    blank_first: bool = True

    def __post_init__(self) -> None:
        check_choice("`input`", self.input, INPUTS)
        check_choice("`head`", self.head, HEADS)
        check_range("`pad_frames`", self.pad_frames, 0, 1000)
        check_range("`sampling_rate`", self.sampling_rate, 1000, 384_000)
        if not re.fullmatch(r"cpu|mps|(cuda|xpu)(:\d+)?", self.device):
            raise LwrnnlmError(f"`device` is {self.device!r}; use cpu, cuda or cuda:N.")
        entry = _loaded_backends.setdefault((self.name, self.device), _LoadedBackend())
        object.__setattr__(self, "_loaded", entry)

    def __reduce__(self) -> tuple[Any, ...]:
        # The backend is not pickled: each process loads its own.
        return type(self), astuple(self)

    @property
    def is_onnx(self) -> bool:
        """Whether ``name`` is an ONNX file or a directory of them."""
        return is_onnx_model(Path(self.name))

    @property
    def is_torchscript(self) -> bool:
        """Whether ``name`` is a file in another format than ONNX."""
        path = Path(self.name)
        return not self.is_onnx and (path.is_file() or path.suffix == ".pt")

    @property
    def is_hugging_face(self) -> bool:
        """Whether ``name`` is a Hugging Face model, which has its own token table."""
        return not (self.is_onnx or self.is_torchscript)

    def _get_backend(self) -> Backend:
        loaded = _loaded_backends[self.name, self.device]
        file_identity = get_file_identity(self.name)
        if loaded.backend is None or loaded.file_identity != file_identity:
            if self.is_onnx:
                loaded.backend = OnnxBackend(Path(self.name), self.device)
            elif self.is_torchscript:
                loaded.backend = TorchScriptBackend(Path(self.name), self.device)
            else:
                loaded.backend = HuggingFaceBackend(self.name, self.device)
            loaded.file_identity = file_identity
        return loaded.backend

    def unload(self) -> None:
        """Frees the weights. They are loaded again on the next use."""
        _loaded_backends[self.name, self.device].backend = None

    def with_head(self) -> AcousticModel:
        """Resolves ``"auto"``, and rejects a head that the model lacks."""
        heads = self._get_backend().heads
        if self.head not in ("auto", *heads):
            raise LwrnnlmError(
                f'{self.name} has no {self.head} head. Pass `head="{heads[0]}"`.'
            )
        return replace(self, head=heads[0]) if self.head == "auto" else self

    def get_unused_parameters(self) -> dict[str, str]:
        """Maps each parameter that has no effect on this model to the reason."""
        head = self.with_head().head
        return self._get_backend().get_unused_settings(head, self.input)

    def load_transducer_networks(self) -> TransducerNetworks:
        """Loads the decoder and joiner on the CPU."""
        if self.is_onnx:
            return OnnxTransducerNetworks(choose_encoder(Path(self.name), "transducer"))
        return TorchScriptTransducerNetworks(Path(self.name))

    def compute_cache_key(self) -> str:
        """Returns a key that changes whenever the outputs may."""
        path = Path(self.name)
        if self.is_onnx:
            files = list_weight_files(choose_encoder(path, self.with_head().head))
        else:
            files = sorted(path.glob("*")) or [path]
        # These values and their order name the directories of existing caches.
        values = [list(map(get_file_identity, files)), self.input, self.sampling_rate]
        if self.head == "transducer" or self.is_onnx:
            values.append(self.pad_frames)
        if not self.blank_first:
            values.append(False)
        return compute_cache_key(tuple(values))

    def run(self, cut: Any) -> tuple[np.ndarray, float]:
        """Runs the model on one utterance.

        Args:
            cut: A lhotse cut or a ``Waveform``.

        Returns:
            A row for each frame, and the seconds that the rows cover. The rows are log
            probabilities, or a transducer's projected encoder output.
        """
        head = self.with_head().head
        settings = RunSettings(
            self.input, self.sampling_rate, self.pad_frames, self.blank_first
        )
        frames, seconds = self._get_backend().run(cut, head, settings)
        return compute_log_softmax(frames) if head == "ctc" else frames, seconds
