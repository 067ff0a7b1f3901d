"""icefall's ONNX exports, run by onnxruntime without torch."""

from __future__ import annotations

import os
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
    DEFAULT_BIN_COUNT,
    FBANK_SHIFT,
    compute_fbank,
    pad_features,
)
from lwrnnlm_plugin.acoustic.onnx_files import (
    choose_encoder,
    find_encoders,
    find_transducer_part,
)
from lwrnnlm_plugin.core.errors import LwrnnlmError, create_file_error, import_optional
from lwrnnlm_plugin.core.jobs import get_worker_count
from lwrnnlm_plugin.text.transcripts import SPEECH_EXTRA

# The values of `model_type` in icefall's exports. Other toolkits' models can have the
# same input names, but take differently scaled or normalized features.
_MODEL_TYPES = (
    "conformer",
    "conv-emformer",
    "lstm",
    "tdnn",
    "zapformer",
    "zipformer",
    "zipformer2",
    "zipformer2_ctc",
)
# Those whose streaming states start as zeros, and are all returned by the encoder.
_STREAMING_MODEL_TYPES = ("conv-emformer", "lstm", "zipformer", "zipformer2")
_DTYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(int32)": np.int32,
    "tensor(int64)": np.int64,
}
_OUTPUT_NAMES = {"ctc": ("log_probs", "log_prob"), "transducer": ("encoder_out",)}
_EXPORT_AGAIN = "Export the model with icefall's export-onnx.py or export-onnx-ctc.py."


def _choose_provider(onnxruntime: Any, device: str) -> Any:
    if device == "cpu":
        return "CPUExecutionProvider"
    if not device.startswith("cuda"):
        raise LwrnnlmError(f"`device` is {device!r}; use cpu, cuda or cuda:N for ONNX.")
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise LwrnnlmError(
            f"`device` is {device!r}, but this onnxruntime has no "
            "CUDAExecutionProvider. Replace onnxruntime by onnxruntime-gpu, or pass "
            '`device="cpu"`.'
        )
    return "CUDAExecutionProvider", {"device_id": int(device.partition(":")[2] or 0)}


class _Session:
    """One ONNX file.

    Attributes:
        file: Its path.
        metadata: Its custom metadata.
        inputs: Each input's description, by name.
        output_names: The names of its outputs, in order.
    """

    def __init__(self, file: Path, device: str = "cpu", thread_count: int = 1) -> None:
        onnxruntime = import_optional(
            "onnxruntime", "An ONNX acoustic model", SPEECH_EXTRA
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = thread_count, 1
        # Errors are raised too, so they need not be logged.
        options.log_severity_level = 4
        provider = _choose_provider(onnxruntime, device)
        try:
            self._session = onnxruntime.InferenceSession(str(file), options, [provider])
        except MemoryError:
            raise
        except Exception as error:
            # onnxruntime's exception classes have no common base.
            raise create_file_error(
                file,
                None,
                f"onnxruntime cannot load this file ({str(error).strip()[-200:]}). If "
                "it is truncated or a Git LFS pointer, download it again.",
            ) from None
        if device != "cpu" and provider[0] not in self._session.get_providers():
            raise LwrnnlmError(
                f"`device` is {device!r}, but onnxruntime cannot initialize it. Check "
                'the CUDA installation, or pass `device="cpu"`.'
            )
        self.file = file
        self.metadata = self._session.get_modelmeta().custom_metadata_map
        self.inputs = {node.name: node for node in self._session.get_inputs()}
        self.output_names = [node.name for node in self._session.get_outputs()]

    def get_integer(self, key: str) -> int:
        """Returns a positive integer from the metadata."""
        value = self.metadata.get(key, "")
        if not value.isdecimal() or not int(value):
            message = f"the metadata's {key} is {value!r}, not a positive integer."
            raise create_file_error(self.file, None, f"{message} {_EXPORT_AGAIN}")
        return int(value)

    def run(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Casts ``inputs`` to the declared types, and returns all outputs by name."""
        typed_inputs = {
            name: np.asarray(value, _DTYPES[self.inputs[name].type])
            for name, value in inputs.items()
        }
        outputs = self._session.run(None, typed_inputs)
        return dict(zip(self.output_names, outputs, strict=True))

    def run_batch(self, *arrays: np.ndarray) -> np.ndarray:
        """Returns the first output, row by row if the batch size is fixed at 1."""
        if len(arrays[0]) > 1 and next(iter(self.inputs.values())).shape[:1] == [1]:
            rows = zip(*(array[:, None] for array in arrays), strict=True)
            return np.concatenate([self.run_batch(*row) for row in rows])
        outputs = self.run(dict(zip(self.inputs, arrays, strict=True)))
        return outputs[self.output_names[0]].astype(np.float32, copy=False)


class OnnxEncoder:
    """A CTC model or a transducer's encoder, streaming or not.

    Attributes:
        bin_count: The number of mel bins in its input.
        is_streaming: Whether it takes fixed-size chunks and states.
    """

    def __init__(self, file: Path, head: str, device: str = "cpu") -> None:
        thread_count = get_worker_count()
        if (limit := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            thread_count = min(thread_count, max(1, int(limit)))
        self._session = session = _Session(file, device, thread_count)
        self._state_names = [
            name for name in session.inputs if name not in ("x", "x_lens")
        ]
        self.is_streaming = "decode_chunk_len" in session.metadata
        if problem := self._find_problem(head):
            raise create_file_error(file, None, f"{problem}. {_EXPORT_AGAIN}")
        bin_count = session.inputs["x"].shape[2]
        self.bin_count = bin_count if isinstance(bin_count, int) else DEFAULT_BIN_COUNT
        if self.is_streaming:
            self._chunk_size = session.get_integer("T")
            self._chunk_shift = session.get_integer("decode_chunk_len")

    def _find_problem(self, head: str) -> str | None:
        """Returns why the file cannot be run correctly, if it cannot."""
        session = self._session
        model_type = session.metadata.get("model_type")
        if model_type not in (None, *_MODEL_TYPES):
            return f"model_type {model_type!r} is not one of icefall's ASR models"
        if (feature := session.metadata.get("feature", "fbank")) != "fbank":
            return f"it takes {feature} features, and only fbank is supported"
        shape = session.inputs["x"].shape if "x" in session.inputs else []
        if len(shape) != 3 or (self._state_names and not self.is_streaming):
            names = ", ".join(list(session.inputs)[:5])
            return f"its inputs are {names}, not x (batch, frames, bins) and x_lens"
        if session.output_names[0] not in _OUTPUT_NAMES[head]:
            return (
                f"its first output is {session.output_names[0]}, but a file with this "
                f"name must give {_OUTPUT_NAMES[head][0]}. Only a transducer's encoder "
                "has 'encoder' in its name"
            )
        if not self.is_streaming:
            is_fixed = isinstance(shape[1], int)
            return f"it takes exactly {shape[1]} frames" if is_fixed else None
        if model_type not in _STREAMING_MODEL_TYPES:
            return (
                f"streaming {model_type} exports are not supported, only streaming "
                f"{', '.join(_STREAMING_MODEL_TYPES)} and non-streaming ones"
            )
        for name in self._state_names:
            if f"new_{name}" not in session.output_names:
                return f"this streaming export has no output new_{name}"
        return None

    def run(self, features: np.ndarray) -> tuple[np.ndarray, int]:
        """Returns the output frames, and the number of input frames that they cover."""
        if self.is_streaming:
            return self._run_chunks(features)
        inputs = {"x": features[None], "x_lens": np.array([len(features)])}
        frames, *lengths = self._session.run(
            {name: inputs[name] for name in self._session.inputs}
        ).values()
        return frames[0, : lengths[0][0] if lengths else None], len(features)

    def _run_chunks(self, features: np.ndarray) -> tuple[np.ndarray, int]:
        size, shift, session = self._chunk_size, self._chunk_shift, self._session
        starts = range(0, len(features), shift)
        features = pad_features(features, max(0, starts[-1] + size - len(features)))
        # The batch size is the only symbolic dimension of a state.
        states = {
            name: np.zeros(
                [
                    dim if isinstance(dim, int) else 1
                    for dim in session.inputs[name].shape
                ]
            )
            for name in self._state_names
        }
        chunks = []
        for start in starts:
            outputs = session.run({"x": features[None, start : start + size], **states})
            states = {name: outputs[f"new_{name}"] for name in states}
            chunks.append(outputs[session.output_names[0]][0])
        return np.concatenate(chunks), len(starts) * shift


class OnnxTransducerNetworks:
    """The decoder and joiner that were exported with an encoder."""

    def __init__(self, encoder: Path) -> None:
        self._decoder, self._joiner = (
            _Session(find_transducer_part(encoder, part))
            for part in ("decoder", "joiner")
        )
        self.context_size = self._decoder.get_integer("context_size")
        self.vocab_size = self._decoder.get_integer("vocab_size")
        for session, count in ((self._decoder, 1), (self._joiner, 2)):
            if len(session.inputs) != count:
                message = f"it has {len(session.inputs)} inputs, not {count}."
                raise create_file_error(
                    session.file, None, f"{message} {_EXPORT_AGAIN}"
                )

    def run_decoder(self, contexts: np.ndarray) -> np.ndarray:
        """Maps (n, context_size) token ids to (n, joiner_dim) projected outputs."""
        return self._decoder.run_batch(contexts)

    def run_joiner(self, frames: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        """Maps two projected (n, joiner_dim) arrays to (n, vocab_size) logits."""
        return self._joiner.run_batch(frames, predictions)


class OnnxBackend(Backend):
    """An ONNX file or a directory of them. An encoder is loaded when first needed."""

    def __init__(self, path: Path, device: str) -> None:
        self._path, self._device = path, device
        self._encoders: dict[str, OnnxEncoder] = {}
        self.heads = tuple(find_encoders(path))

    def _get_encoder(self, head: str) -> OnnxEncoder:
        if head not in self._encoders:
            file = choose_encoder(self._path, head)
            self._encoders[head] = OnnxEncoder(file, head, self._device)
        return self._encoders[head]

    def _is_padded(self, head: str) -> bool:
        return self._get_encoder(head).is_streaming or head == "transducer"

    def get_unused_settings(self, head: str, model_input: str) -> dict[str, str]:
        """Maps each parameter that has no effect with ``head`` to the reason."""
        padding = {} if self._is_padded(head) else UNPADDED_CTC
        return padding | get_input_conflict(model_input, "fbank")

    def run(
        self, cut: Any, head: str, settings: RunSettings
    ) -> tuple[np.ndarray, float]:
        """Returns a row for each frame, and the seconds that the rows cover."""
        encoder = self._get_encoder(head)
        features = compute_fbank(cut, settings.sampling_rate, encoder.bin_count)
        if self._is_padded(head):
            features = pad_features(features, settings.pad_frames)
        frames, frame_count = encoder.run(features)
        return frames.astype(np.float32, copy=False), frame_count * FBANK_SHIFT
