"""Opening a torch device, and copying arrays to it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.neural.settings import TORCH_ON_CPU


def open_device(name: str) -> torch.device:
    """Returns the torch device called ``name``, once it is known to exist."""
    device = torch.device("cpu" if name == TORCH_ON_CPU else name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise LwrnnlmError(
            f"`device` is {name}, but torch {torch.__version__} sees "
            f'{torch.cuda.device_count()} GPUs. Use `device="cpu"`, or another GPU.'
        )
    return device


def has_bfloat16(device: torch.device) -> bool:
    """Tells whether ``device`` is a GPU whose tensor cores multiply in bfloat16."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def copy_indices(indices: np.ndarray, device: torch.device) -> Tensor:
    """Returns ``indices`` as int64 on ``device``, without waiting for its kernels."""
    tensor = torch.from_numpy(np.require(indices, np.int64, ["C", "W"]))
    if device.type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


@contextmanager
def report_out_of_memory() -> Iterator[None]:
    """Turns a failed GPU allocation into an error that names the remedies."""
    try:
        yield
    except torch.cuda.OutOfMemoryError:
        raise LwrnnlmError(
            "The GPU is out of memory. Lower `workers`, `batch_tokens` or "
            '`hidden_size`, or use `device="cpu"`.'
        ) from None
