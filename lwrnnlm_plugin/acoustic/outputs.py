"""Acoustic model outputs: stored with a data set, or computed once and cached."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lwrnnlm_plugin.acoustic.model import AcousticModel
from lwrnnlm_plugin.acoustic.speech import STORED_OUTPUTS, Audio, SpeechSet
from lwrnnlm_plugin.core.checkpoints import compute_cache_key
from lwrnnlm_plugin.core.errors import LwrnnlmError, create_file_error
from lwrnnlm_plugin.core.files import PathLike, atomic_write
from lwrnnlm_plugin.core.jobs import run_jobs
from lwrnnlm_plugin.core.progress import track_progress

# Replaces -inf, so that every token remains possible.
_MIN_LOG_PROB = -1000.0
_FRAME_SHIFT = "frame_shift"
# A worker process unpickles a copy of the model for each job. The first copy is kept
# here, so that the weights stay loaded between jobs.
_running_models: set[AcousticModel] = set()


class Output(NamedTuple):
    """The ``.npz`` file with one utterance's frames, and the array's name in it."""

    file: Path
    name: str


@contextmanager
def _explain_read_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except (MemoryError, FileNotFoundError, PermissionError):
        raise
    except Exception:
        # NumPy passes on whatever zipfile, zlib or its header's parser raises.
        raise create_file_error(
            file,
            None,
            "this file is not a complete .npz archive of numbers. Write it again with "
            "numpy.savez, or remove it if it is in the cache.",
        ) from None


def load_arrays(outputs: Sequence[Output]) -> Iterator[np.ndarray]:
    """Yields each output as float32."""
    with ExitStack() as stack:
        archives: dict[Path, np.lib.npyio.NpzFile] = {}
        for file, name in outputs:
            with _explain_read_errors(file):
                if file not in archives:
                    archives[file] = stack.enter_context(np.load(file))
                array = archives[file][name].astype(np.float32)
            yield array


def load_outputs(
    outputs: Sequence[Output], num_tokens: int, blank_id: int = 0
) -> list[np.ndarray]:
    """Returns finite (frames, tokens) log-probabilities, of at least one frame each.

    An empty output becomes one frame of ``blank_id``.
    """
    arrays = []
    for (file, name), array in zip(outputs, load_arrays(outputs), strict=True):
        if array.shape[1:] != (num_tokens,):
            raise create_file_error(
                file,
                None,
                f"{name} has shape {array.shape}, but tokens.txt has {num_tokens} "
                "tokens. Build the lang dir from this acoustic model's tokens.",
            )
        if not len(array):
            array = np.full((1, num_tokens), _MIN_LOG_PROB, np.float32)
            array[0, blank_id] = 0
        if not array.max() < np.inf or 0 <= array.min() < array.max() <= 1:
            raise create_file_error(
                file,
                None,
                f"{name} holds NaN, infinity or plain probabilities. Give "
                "natural-log probabilities.",
            )
        arrays.append(np.maximum(array, _MIN_LOG_PROB))
    return arrays


def read_frame_shift(outputs: Sequence[Output]) -> float | None:
    """Returns the seconds between frames, if the files store it."""
    shifts = []
    for file in list(dict.fromkeys(output.file for output in outputs))[:20]:
        with _explain_read_errors(file), np.load(file) as archive:
            shifts += [float(archive[_FRAME_SHIFT])] if _FRAME_SHIFT in archive else []
    # Models drop a few frames at the edges, so the smallest estimate is the best.
    return round(min(shifts), 2 if min(shifts) > 0.01 else 3) if shifts else None


def _compute_output(job: tuple[AcousticModel, str, Audio, Path]) -> None:
    model, utterance_id, audio, file = job
    _running_models.add(model)
    try:
        frames, seconds = model.run(audio.open_cut())
        if frames.ndim != 2:
            raise ValueError("the model's output is not (batch, frames, tokens)")
        if not np.isfinite(frames.max(initial=0)):
            raise ValueError("the model's output is not finite")
    except (LwrnnlmError, MemoryError):
        raise
    except Exception as error:
        # Audio back ends and third-party models may raise any exception.
        cause = [line for line in str(error).splitlines() if line.strip()] or [""]
        raise LwrnnlmError(
            f"{model.name} could not process {utterance_id} ({cause[-1][:200]}). Check "
            "its audio, and `input` for a TorchScript model."
        ) from error
    shift = seconds / max(1, len(frames))
    with atomic_write(file, "wb") as stream:
        np.savez(stream, log_probs=frames.astype(np.float16), frame_shift=shift)


def _find_stored_outputs(speech: SpeechSet) -> dict[str, Output]:
    file = speech.path / STORED_OUTPUTS
    if not file.is_file():
        raise create_file_error(
            speech.path, None, f"there is no {file.name}. Pass `acoustic_model`."
        )
    with _explain_read_errors(file), np.load(file) as archive:
        ids = [name for name in archive.files if name != _FRAME_SHIFT]
    return {
        utterance_id: Output(file, utterance_id)
        for utterance_id in speech.order_ids(ids, file)
    }


def find_outputs(
    sets: Mapping[str, SpeechSet],
    model: AcousticModel | None,
    cache_dir: PathLike,
    workers: int | None = None,
) -> dict[str, dict[str, Output]]:
    """Returns the outputs by set and id, running the model on what the cache lacks.

    Without a model, each data set's ``logprobs.npz`` is used.
    """
    if model is None:
        return {name: _find_stored_outputs(speech) for name, speech in sets.items()}
    directory, jobs = Path(cache_dir) / model.compute_cache_key(), {}
    outputs: dict[str, dict[str, Output]] = {name: {} for name in sets}
    for name, speech in sets.items():
        audio = speech.audio()
        for utterance_id in speech.order_ids(list(audio), speech.path):
            file = directory / f"{compute_cache_key(audio[utterance_id].identity)}.npz"
            outputs[name][utterance_id] = Output(file, "log_probs")
            if not file.exists():
                jobs[file] = model, utterance_id, audio[utterance_id], file
    results = run_jobs(
        _compute_output, [*jobs.values()], workers if model.device == "cpu" else 1
    )
    try:
        for _ in track_progress(results, "Acoustic model", "utt", len(jobs)):
            pass
    finally:
        _running_models.discard(model)
        model.unload()
    return outputs
