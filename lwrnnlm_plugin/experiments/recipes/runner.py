"""Running steps as subprocesses, and skipping those that are up to date."""

import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lwrnnlm_plugin.core.files import atomic_write
from lwrnnlm_plugin.core.jobs import get_worker_count
from lwrnnlm_plugin.core.memory import get_usable_memory
from lwrnnlm_plugin.experiments.recipes.costs import COST_FILE, Cost, append_cost
from lwrnnlm_plugin.experiments.recipes.options import UsageError
from lwrnnlm_plugin.experiments.recipes.recipe import Step, log_event
from lwrnnlm_plugin.experiments.recipes.stamps import (
    compute_step_key,
    is_legacy_stamp,
    matches_legacy_stamp,
    register_legacy_output,
)

# The rest is left to the parent process, the page cache and the operating system.
_MEMORY_SHARE = 0.8
_LAUNCHER_MODULE = "lwrnnlm_plugin.cli.recipe_step"
_SINGLE_CORE_ENVIRONMENT = {"LWRNNLM_WORKERS": "1", "OMP_NUM_THREADS": "1"}


def choose_job_count(job_megabytes: int, verbose: bool = True) -> int:
    """Returns one job for each core, as far as they fit in memory, and at least 1."""
    core_count, megabytes = get_worker_count(), get_usable_memory() >> 20
    job_count = max(1, min(core_count, int(_MEMORY_SHARE * megabytes) // job_megabytes))
    if verbose and job_count < core_count:
        log_event(
            f"Using --nj {job_count} on {core_count} cores: a job takes up to "
            f"{job_megabytes:,} MB, and {megabytes:,} MB are usable."
        )
    return job_count


def lock_experiment_directory(exp_dir: str) -> None:
    """Takes the lock that ``run.sh`` takes, until this process and its steps end."""
    os.makedirs(f"{exp_dir}/steps", exist_ok=True)
    descriptor = os.open(f"{exp_dir}/steps/lock", os.O_WRONLY | os.O_CREAT, 0o666)
    os.set_inheritable(descriptor, True)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UsageError(
            f"another run is using {exp_dir}. Wait, or change --exp-dir."
        ) from None


class StepRunner:
    """Runs steps, and records a stamp in ``steps/`` and a cost for each finished one.

    A command that fails raises :class:`subprocess.CalledProcessError`.

    Args:
        exp_dir: The experiment directory.
        job_count: The number of workers of one step, or of parallel steps.
        environment: Additional environment variables for the commands.
        input_paths: Arguments that are paths even if they contain no slash.
    """

    def __init__(
        self,
        exp_dir: str,
        job_count: int,
        environment: Mapping[str, str],
        input_paths: Collection[str] = (),
    ) -> None:
        self._exp_dir, self._job_count = exp_dir, job_count
        self._environment = {**os.environ, "LWRNNLM_WORKERS": str(job_count)}
        self._environment.update(environment)
        self._input_paths = input_paths
        self._write_lock = threading.Lock()

    def run(self, step: Step) -> None:
        """Runs ``step`` with all workers, unless it is up to date."""
        self._run_steps([step], self._environment)

    def run_parallel(self, steps: Iterable[Step]) -> None:
        """Runs independent ``steps`` on one core each, unless they are up to date."""
        self._run_steps(steps, self._environment | _SINGLE_CORE_ENVIRONMENT)

    def run_command(self, command: Sequence[str]) -> None:
        """Runs ``command`` unconditionally, and records neither stamp nor cost."""
        self._execute(command, self._environment, captures_stdout=False)

    def write_output(self, path: str, content: bytes) -> None:
        """Writes a file atomically, unless that would replace a file of the user's."""
        with self._write_lock, atomic_write(path, "wb") as stream:
            stream.write(content)

    def _run_steps(self, steps: Iterable[Step], environment: dict[str, str]) -> None:
        """After a failure or an interrupt, starts no step but awaits running ones."""
        aborted = threading.Event()

        def run_unless_aborted(step: Step) -> None:
            try:
                if not aborted.is_set():
                    self._update_step(step, environment)
            except BaseException:
                aborted.set()
                raise

        with ThreadPoolExecutor(self._job_count) as executor:
            try:
                list(executor.map(run_unless_aborted, steps))
            finally:
                aborted.set()

    def _update_step(self, step: Step, environment: dict[str, str]) -> None:
        name = step.output.removeprefix(f"{self._exp_dir}/")
        stamp_path = Path(self._exp_dir, "steps", name.replace("/", "."))
        key = f"{compute_step_key(step, self._input_paths)}\n"
        if os.path.exists(step.output) and stamp_path.is_file():
            stamp = os.fsdecode(stamp_path.read_bytes())
            if stamp == key:
                return
            if is_legacy_stamp(stamp):
                with self._write_lock:
                    register_legacy_output(step, stamp_path)
                if matches_legacy_stamp(step, stamp):
                    stamp_path.write_text(key)
                    return
        stamp_path.unlink(missing_ok=True)
        try:
            stdout, cost = self._execute(
                step.command, environment, step.captures_stdout
            )
        except subprocess.CalledProcessError as error:
            if error.returncode == -signal.SIGKILL:
                log_event(f"Error: {name} was killed, perhaps for lack of memory.")
            raise
        if step.captures_stdout:
            self.write_output(step.output, stdout)
        append_cost(f"{self._exp_dir}/{COST_FILE}", name, cost)
        stamp_path.write_text(key)
        log_event(f"Made {name} in {cost.wall_seconds:.0f} s")

    def _execute(
        self, command: Sequence[str], environment: dict[str, str], captures_stdout: bool
    ) -> tuple[bytes, Cost]:
        """Returns the captured standard output of ``command``, and its cost."""
        start_time = time.monotonic()
        sys.stdout.flush()
        with subprocess.Popen(
            [sys.executable, "-m", _LAUNCHER_MODULE, *command],
            env=environment,
            stdout=subprocess.PIPE if captures_stdout else None,
            # The command inherits the lock, which then outlives a killed recipe.
            close_fds=False,
        ) as process:
            stdout = process.stdout.read() if process.stdout else b""
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        cpu_seconds = usage.ru_utime + usage.ru_stime
        wall_seconds = time.monotonic() - start_time
        return stdout, Cost(wall_seconds, usage.ru_maxrss >> 10, cpu_seconds)
