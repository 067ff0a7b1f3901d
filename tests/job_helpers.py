"""Jobs that record each attempt, and fail on request."""

import os
import signal
import time
from pathlib import Path

from lwrnnlm_plugin.core.errors import LwrnnlmError


def wait_until(condition):
    for _ in range(12_000):
        if condition():
            return
        time.sleep(0.01)
    raise TimeoutError


def read_attempts(directory, index):
    """Returns the Slurm job id, or else the process id, of each attempt at a job."""
    file = Path(directory) / f"attempts-{index}"
    return file.read_text().split() if file.exists() else []


def compute_square(job):
    directory, index, failure_mode = job
    is_first_attempt = not read_attempts(directory, index)
    with open(Path(directory) / f"attempts-{index}", "a") as stream:
        print(os.environ.get("SLURM_JOB_ID", os.getpid()), file=stream)
    if failure_mode == "crash once, last":
        wait_until(lambda: read_attempts(directory, 5))
        time.sleep(0.3 * is_first_attempt)
    if failure_mode == "crash" or (is_first_attempt and "crash once" in failure_mode):
        os.kill(os.getpid(), signal.SIGKILL)
    if failure_mode == "raise":
        raise LwrnnlmError("bad input")
    if failure_mode == "hang" or (is_first_attempt and failure_mode == "hang once"):
        time.sleep(100)
    return index**2
