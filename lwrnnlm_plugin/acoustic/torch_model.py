"""Acoustic models that torch runs: TorchScript files and Hugging Face CTC models."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from lwrnnlm_plugin.acoustic.backend import (
    UNPADDED_CTC,
    Backend,
    RunSettings,
    get_input_conflict,
)
from lwrnnlm_plugin.acoustic.features import (
    FBANK_SHIFT,
    compute_fbank,
    load_samples,
    pad_features,
)
from lwrnnlm_plugin.core.errors import LwrnnlmError, create_file_error, import_optional
from lwrnnlm_plugin.text.transcripts import SPEECH_EXTRA

_USE_ONNX = (
    "Use the model's ONNX export: run icefall's export-onnx.py (export-onnx-ctc.py "
    "for CTC, export-onnx-streaming*.py for a causal Zipformer), and give the "
    "encoder*.onnx or CTC .onnx file that it writes."
)


def _import_torch(device: str) -> Any:
    torch = import_optional(
        "torch", "A TorchScript or Hugging Face model", SPEECH_EXTRA
    )
    if device.startswith("cuda"):
        device_count = torch.cuda.device_count()
        if int(device.partition(":")[2] or 0) >= device_count:
            raise LwrnnlmError(
                f"`device` is {device!r}, but torch finds {device_count} CUDA devices. "
                'Pass `device="cpu"`.'
            )
    return torch


def find_jit_function(name: str, private_module: str) -> Any:
    """Returns ``torch.jit.<name>``, or None if this torch has no such function.

    torch 2.16 removed the public names, and keeps them in ``private_module``.
    """
    import torch

    if function := getattr(torch.jit, name, None):
        return function
    try:
        return getattr(import_module(f"torch.jit.{private_module}"), name, None)
    except ImportError:
        return None


def _load_script_module(file: Path, device: str) -> Any:
    if not file.is_file():
        raise create_file_error(file, None, "there is no such file. Check the path.")
    torch = _import_torch(device)
    load = hasattr(torch, "jit") and find_jit_function("load", "_serialization")
    if not load:
        message = f"torch {torch.__version__} cannot load TorchScript. {_USE_ONNX}"
        raise create_file_error(file, None, message)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.simplefilter("ignore", DeprecationWarning)
            return load(str(file), map_location=device).eval()
    except (RuntimeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise create_file_error(
            file,
            None,
            f"torch {torch.__version__} cannot load this as TorchScript ({cause}). A "
            f"training checkpoint must be exported first. {_USE_ONNX}",
        ) from None


@contextmanager
def _use_inference_mode() -> Iterator[Any]:
    """Yields torch, without gradients and without TorchScript's optimizer."""
    import torch

    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode())
        # Optimizing for each new input length takes longer than running.
        if optimized_execution := find_jit_function("optimized_execution", "_fuser"):
            stack.enter_context(optimized_execution(False))
        yield torch


def _count_required_arguments(module: Any) -> int:
    """Returns how many arguments a script module's ``forward`` needs."""
    arguments = module.forward.schema.arguments[1:]
    return sum(not argument.has_default_value() for argument in arguments)


class TorchScriptBackend(Backend):
    """A whole model from icefall's ``export.py --jit 1``, or any scripted CTC model."""

    def __init__(self, file: Path, device: str) -> None:
        self._device = device
        self._network = network = _load_script_module(file, device)
        # conformer_ctc has an `encoder` and a `ctc_output` too, but its encoder takes
        # subsampled frames. Only its `forward` runs the whole model.
        is_conformer = any(
            hasattr(network, name)
            for name in ("encoder_output_layer", "ctc_output_module")
        )
        has_ctc, has_joiner = hasattr(network, "ctc_output"), hasattr(network, "joiner")
        self._calls_encoder = (
            hasattr(network, "encoder") and (has_ctc or has_joiner) and not is_conformer
        )
        self._takes_fbank = self._calls_encoder or is_conformer
        if has_joiner:
            self.heads = ("ctc",) * has_ctc + ("transducer",)
        if self._calls_encoder and _count_required_arguments(network.encoder) > 2:
            message = "a TorchScript encoder with streaming states is not supported."
            raise create_file_error(file, None, f"{message} {_USE_ONNX}")

    def get_unused_settings(self, head: str, model_input: str) -> dict[str, str]:
        """Maps each parameter that has no effect with ``head`` to the reason."""
        if head == "transducer":
            return get_input_conflict(model_input, "fbank")
        return UNPADDED_CTC

    def run(
        self, cut: Any, head: str, settings: RunSettings
    ) -> tuple[np.ndarray, float]:
        """Returns a row for each frame, and the seconds that the rows cover."""
        network, seconds = self._network, cut.duration
        takes_fbank = settings.input == "fbank" or (
            settings.input == "auto" and self._takes_fbank
        )
        array = (compute_fbank if takes_fbank else load_samples)(
            cut, settings.sampling_rate
        )
        if head == "transducer":
            array = pad_features(array, settings.pad_frames)
            seconds += settings.pad_frames * FBANK_SHIFT
        with _use_inference_mode() as torch:
            inputs = torch.from_numpy(array)[None].to(self._device)
            lengths = torch.tensor([len(array)], device=self._device)
            if head == "transducer":
                encoded, lengths = network.encoder(inputs, lengths)[:2]
                outputs = network.joiner.encoder_proj(encoded[:, : int(lengths[0])])
            elif takes_fbank and self._calls_encoder:
                outputs = network.ctc_output(network.encoder(inputs, lengths)[0])
            else:
                argument_count = max(1, _count_required_arguments(network))
                outputs = network(*(inputs, lengths)[:argument_count])
                outputs = outputs if isinstance(outputs, torch.Tensor) else outputs[0]
            return outputs[0].float().cpu().numpy(), seconds


class TorchScriptTransducerNetworks:
    """The decoder and joiner of a TorchScript file, on the CPU, without its encoder."""

    def __init__(self, file: Path) -> None:
        network = _load_script_module(file, "cpu")
        try:
            self._decoder, self._joiner = network.decoder, network.joiner
            self._project = self._joiner.decoder_proj
            self.context_size: int = self._decoder.context_size
            self.vocab_size: int = self._decoder.vocab_size
        except AttributeError as error:
            raise create_file_error(
                file,
                None,
                f"this is not one of icefall's stateless transducers ({error}). "
                "Export the whole model with export.py --jit 1.",
            ) from None

    def run_decoder(self, contexts: np.ndarray) -> np.ndarray:
        """Maps (n, context_size) token ids to (n, joiner_dim) projected outputs."""
        with _use_inference_mode() as torch:
            outputs = self._decoder(torch.from_numpy(contexts).long(), need_pad=False)
            return self._project(outputs)[:, 0].numpy()

    def run_joiner(self, frames: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        """Maps two projected (n, joiner_dim) arrays to (n, vocab_size) logits."""
        with _use_inference_mode() as torch:
            pair = (
                torch.from_numpy(array)[:, None, None]
                for array in (frames, predictions)
            )
            return self._joiner(*pair, project_input=False)[:, 0, 0].numpy()


def load_pretrained(kind: str, name: str) -> Any:
    """Returns ``transformers.<kind>.from_pretrained(name)``."""
    transformers = import_optional("transformers", "A Hugging Face model", SPEECH_EXTRA)
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            return getattr(transformers, kind).from_pretrained(name)
    except (OSError, ValueError, KeyError) as error:
        raise LwrnnlmError(
            f"{name} does not load as a Hugging Face CTC model ({str(error)[:200]}). "
            "Give such a model's name or directory, an ONNX export or a TorchScript "
            "file."
        ) from None


def get_output_order(config: Any, blank_first: bool) -> list[int]:
    """Returns all token ids; with ``blank_first``, the blank's is swapped with 0."""
    order, blank_id = list(range(config.vocab_size)), config.pad_token_id or 0
    if blank_first:
        order[0], order[blank_id] = blank_id, 0
    return order


class HuggingFaceBackend(Backend):
    """An ``AutoModelForCTC``. Its weights are loaded when first needed."""

    def __init__(self, name: str, device: str) -> None:
        _import_torch(device)
        self._name, self._device = name, device
        self._extractor = load_pretrained("AutoFeatureExtractor", name)
        self._network: Any = None

    def get_unused_settings(self, head: str, model_input: str) -> dict[str, str]:
        """Maps each parameter that has no effect with ``head`` to the reason."""
        rate = self._extractor.sampling_rate
        return {
            "sampling_rate": f"with a Hugging Face model, whose rate is {rate}",
            **UNPADDED_CTC,
            **get_input_conflict(model_input, "waveform"),
        }

    def run(
        self, cut: Any, head: str, settings: RunSettings
    ) -> tuple[np.ndarray, float]:
        """Returns a row for each frame, and the seconds that the rows cover."""
        if self._network is None:
            network = load_pretrained("AutoModelForCTC", self._name)
            self._network = network.float().to(self._device).eval()
        rate = self._extractor.sampling_rate
        inputs = self._extractor(
            load_samples(cut, rate), sampling_rate=rate, return_tensors="pt"
        )
        with _use_inference_mode():
            logits = self._network(**inputs.to(self._device)).logits[0].cpu().numpy()
        order = get_output_order(self._network.config, settings.blank_first)
        return logits[:, order], cut.duration
