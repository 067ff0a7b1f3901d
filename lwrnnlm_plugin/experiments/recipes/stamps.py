"""The cache keys of steps, which the files in ``EXP_DIR/steps`` store."""

import hashlib
import os
import subprocess
from collections.abc import Collection, Iterable, Iterator
from itertools import pairwise
from pathlib import Path

from lwrnnlm_plugin.core.checkpoints import compute_cache_key
from lwrnnlm_plugin.core.files import atomic_path
from lwrnnlm_plugin.core.locking import RESERVED_PREFIX
from lwrnnlm_plugin.core.ownership import MODEL_INDEX
from lwrnnlm_plugin.experiments.recipes.recipe import Step

_OUTPUT_FLAGS = ("--out", "--out-dir", "--cache-dir")
# Prints the stamp that release 0.2.0 wrote for the command in its arguments.
_LEGACY_STAMP_SCRIPT = r"""
previous=
for argument; do
  echo "$argument"
  if [[ $argument == */* && ! $previous =~ ^--(out|out-dir|cache-dir)$ ]]; then
    [[ -e $argument ]] || argument=${argument#*=}
    if [[ -f $argument/model.json ]]; then
      cksum <"$argument/model.json"
    elif [[ -d $argument ]]; then
      find -L "$argument" -type f ! -name '.lwrnnlm*' -printf '%P %s %T@\n' |
        sort | cksum
    elif [[ -f $argument ]]; then
      cksum <"$argument"
    fi
  fi
  previous=$argument
done
"""


def _describe_files(paths: Iterable[str | Path]) -> str:
    """Returns the name, size and modification time of each file."""
    statuses = {os.path.abspath(path): os.stat(path) for path in paths}
    return "\n".join(
        f"{path} {status.st_size} {status.st_mtime_ns}"
        for path, status in sorted(statuses.items())
    )


def _iterate_files(directory: Path) -> Iterator[str]:
    for parent, _, names in os.walk(directory, followlinks=True):
        for name in names:
            path = os.path.join(parent, name)
            if not name.startswith(RESERVED_PREFIX) and os.path.isfile(path):
                yield path


def _describe_input(path: Path) -> str:
    """Returns a string that changes whenever the file or directory changes."""
    if os.path.isfile(path / MODEL_INDEX):
        # The index has the checksums of all other files of the model.
        path /= MODEL_INDEX
    if os.path.isdir(path):
        return _describe_files(_iterate_files(path))
    if not os.path.isfile(path):
        return ""
    if path.suffix == ".onnx":
        # A transducer's decoder and joiner are next to its encoder.
        siblings = path.parent.glob("*.onnx")
        return _describe_files(sibling for sibling in siblings if sibling.is_file())
    with open(path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def compute_step_key(step: Step, input_paths: Collection[str] = ()) -> str:
    """Hashes the arguments of ``step`` and the state of its inputs.

    An argument is an input if it is ``PATH`` or ``NAME=PATH`` and not the value of an
    output option. Paths are made absolute, so the key is the same from any directory.

    Args:
        step: The step.
        input_paths: The paths to recognize besides those that contain a slash.
    """
    parts = [step.command[0]]
    for previous, argument in pairwise(step.command):
        prefix, path = "", argument
        if "=" in argument and not os.path.exists(argument):
            prefix, path = argument.split("=", 1)
        if previous in _OUTPUT_FLAGS:
            parts.append(os.path.abspath(argument))
        elif previous != "lwrnnlm" and ("/" in path or path in input_paths):
            location = os.path.abspath(path) if os.path.exists(path) else path
            parts += [prefix, location, _describe_input(Path(path))]
        else:
            parts.append(argument)
    return compute_cache_key(*parts)


def is_legacy_stamp(stamp: str) -> bool:
    """Returns whether ``stamp`` has the format of release 0.2.0."""
    return stamp.startswith(("lwrnnlm\n", "helper\n", "printing\n"))


def register_legacy_output(step: Step, stamp_path: Path) -> None:
    """Lets the output guard replace an output of release 0.2.0, which has no manifest.

    The stamp is the evidence that the recipe wrote it, unless a file has changed later.
    The guard recognizes models and the files in an ``--out-dir`` by itself.
    """
    output = Path(step.output)
    if not (step.captures_stdout or "--out" in step.command):
        return
    if output.is_symlink() or (output / MODEL_INDEX).exists():
        return
    stamp_time = stamp_path.stat().st_mtime_ns
    paths = [output, *output.rglob("*")] if output.is_dir() else [output]
    if all(path.lstat().st_ctime_ns <= stamp_time for path in paths):
        with atomic_path(output) as temporary_path:
            output.rename(temporary_path)


def matches_legacy_stamp(step: Step, stamp: str) -> bool:
    """Returns whether release 0.2.0 wrote ``stamp`` for the same command and inputs.

    Such a stamp lists the arguments, with a ``cksum`` after each input.
    """
    command = list(step.command)
    if command[0] != "lwrnnlm":
        command.insert(0, "helper")
    if step.captures_stdout:
        command[:0] = ["printing", "--out", step.output]
    script = ["bash", "-c", _LEGACY_STAMP_SCRIPT, "bash", *command]
    expected = os.fsdecode(subprocess.run(script, stdout=subprocess.PIPE).stdout)
    # The LRN stage now passes this option, whose value was the default in 0.2.0.
    return stamp in (
        expected,
        expected.replace("\n--tuning-epochs\n2\n--out", "\n--out"),
    )
