"""User-facing errors, parameter validation and optional imports."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

# For each optional module, the extra of setup.cfg that installs it.
EXTRAS = {
    "fugashi": "japanese",
    "lhotse": "speech",
    "num2words": "speech",
    "onnx": "onnx",
    "onnxruntime": "onnx",
    "submitit": "slurm",
    "torch": "torch",
    "transformers": "speech",
}


class LwrnnlmError(Exception):
    """An invalid input or setting. The message gives the cause and the remedy."""


class MissingDependencyError(LwrnnlmError, ImportError):
    """An optional dependency does not import. The message says how to install it."""


def create_file_error(path: object, line: int | None, message: str) -> LwrnnlmError:
    """Returns an error that starts with ``path:line:``, as compilers print them."""
    location = f"{path}:{line}" if line else path
    return LwrnnlmError(f"{location}: {message}")


def check_range(name: str, value: float, low: float, high: float | None = None) -> None:
    """Rejects a value outside ``[low, high]``. ``name`` is the message's subject."""
    if not (low <= value and (high is None or value <= high)):
        allowed = f"at least {low:,}" if high is None else f"from {low:,} to {high:,}"
        raise LwrnnlmError(f"{name} is {value:,}, but must be {allowed}.")


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    """Rejects a value outside ``choices``. ``name`` is the message's subject."""
    if value not in choices:
        raise LwrnnlmError(f"{name} is {value!r}; use one of {', '.join(choices)}.")


def describe_installation(module: str) -> str:
    """Returns the sentence that tells how to install an optional module."""
    if module not in EXTRAS:
        return f"Install it with: pip install {module}"
    return (
        f"Install the {EXTRAS[module]} extra, by running this in the project's "
        f'directory: pip install ".[{EXTRAS[module]}]"'
    )


def import_optional(module: str, purpose: str, remedy: str | None = None) -> ModuleType:
    """Imports an optional dependency, or raises an error that names its extra."""
    try:
        return import_module(module)
    except (ImportError, OSError) as error:
        remedy = remedy or describe_installation(module)
        raise MissingDependencyError(
            f"{purpose} needs {module}, which does not import ({error}). {remedy}"
        ) from error


@contextmanager
def explain_missing_extra(purpose: str) -> Iterator[None]:
    """Turns a failed import of an optional module into an error that names its extra.

    Args:
        purpose: What needs the module. It is the subject of the message.

    Raises:
        MissingDependencyError: If the block imports a module of ``EXTRAS`` that is not
            installed. Other errors propagate unchanged.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in EXTRAS:
            raise
        raise MissingDependencyError(
            f"{purpose} needs {error.name}, which is not installed. "
            f"{describe_installation(error.name)}"
        ) from None


def format_names(names: Sequence[str]) -> str:
    """Returns the first three names, for a message."""
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
