"""Running jobs on a Slurm cluster, as submitit job arrays.

Each array task runs a batch of jobs in order, and writes each result to a file of its
own. So when a task fails, the first job of its batch without a result is the cause.
"""

import os
import pickle
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lwrnnlm_plugin.core.errors import LwrnnlmError, import_optional
from lwrnnlm_plugin.core.progress import configure_logging, log

JOB_DIRECTORY_VARIABLE = "LWRNNLM_JOB_DIR"
MAX_ATTEMPTS = 3
_BATCHES_PER_WORKER = 4
# Slurm's default MaxArraySize is 1001, and a retry splits a batch in two.
_MAX_BATCHES = 500
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.5, 30.0
_MAX_FAILED_POLLS = 60
# squeue's codes for the states that a job never leaves.
_FINAL_STATES = frozenset(["BF", "CA", "CD", "DL", "F", "NF", "OOM", "PR", "TO"])


def _write_pickle(value: object, file: Path) -> None:
    import cloudpickle

    # The job directory is private and temporary, so it needs no locks or manifest.
    with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as stream:
        cloudpickle.dump(value, stream)
    os.replace(stream.name, file)


def _read_pickle(file: Path) -> Any:
    with open(file, "rb") as stream:
        return pickle.load(stream)


def _run_batch(directory: Path, log_level: int, batch: Sequence[int]) -> None:
    """Runs on a node. An input error is stored as the result, so it is not retried."""
    # submitit ignores the signal with which Slurm cancels a job.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    configure_logging(log_level)
    log.propagate = False
    function = _read_pickle(directory / "function")
    for index in batch:
        if not (result_file := directory / f"{index}.result").exists():
            try:
                result = function(_read_pickle(directory / f"{index}.job"))
            except LwrnnlmError as error:
                result = error
            _write_pickle(result, result_file)


class _JobArrays:
    """One array for all batches, and further arrays for the retries."""

    def __init__(
        self,
        directory: Path,
        job_count: int,
        workers: int,
        variables: Mapping[str, str],
    ) -> None:
        import submitit

        self._directory, self._workers = directory, workers
        self._executor = submitit.SlurmExecutor(directory / "logs")
        # All else is left to the cluster's defaults and the SBATCH_ variables.
        self._executor.update_parameters(
            job_name="lwrnnlm",
            time=None,
            wckey=None,
            use_srun=False,
            setup=[f"export {name}={value}" for name, value in variables.items()],
        )
        size = -(-job_count // min(_BATCHES_PER_WORKER * workers, _MAX_BATCHES))
        indices = list(range(job_count))
        self._unsubmitted = [indices[start : start + size] for start in indices[::size]]
        self._failed_poll_count = 0
        self._finished: set[int] = set()
        self.tasks: dict[Any, list[int]] = {}
        self.failure_counts: Counter[int] = Counter()

    def _submit_batches(self) -> None:
        """Submits an array, as soon as earlier arrays leave a worker idle."""
        from submitit.core.utils import FailedJobError

        idle_count = self._workers - len(self.tasks)
        if not self._unsubmitted or idle_count <= 0:
            return
        batches = self._unsubmitted[:_MAX_BATCHES]
        del self._unsubmitted[:_MAX_BATCHES]
        self._executor.update_parameters(array_parallelism=idle_count)
        run_batch = partial(_run_batch, self._directory, log.getEffectiveLevel())
        try:
            tasks = self._executor.map_array(run_batch, batches)
        except FailedJobError as error:
            raise LwrnnlmError(
                f"Slurm refused a job ({' '.join(str(error).split())}). Check "
                "SBATCH_PARTITION and the other SBATCH_ variables."
            ) from None
        self.tasks.update(zip(tasks, batches, strict=True))

    def _find_ended_tasks(self) -> list[Any]:
        """Runs squeue, because submitit's sacct needs a cluster with accounting."""
        options = "--noheader", "--all", "--array", "--states=all", "--format=%i %t"
        # A user's SQUEUE_ variables could filter out our jobs.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("SQUEUE_")
        }
        process = subprocess.run(
            ["squeue", *options, f"--user={os.getuid()}"],
            capture_output=True,
            text=True,
            env=environment,
        )
        if process.returncode:
            self._failed_poll_count += 1
            if self._failed_poll_count < _MAX_FAILED_POLLS:
                return []
            raise LwrnnlmError(
                f"squeue failed {_MAX_FAILED_POLLS} times ({process.stderr.strip()}). "
                "Run the same command again when Slurm is available."
            )
        self._failed_poll_count = 0
        rows = (line.partition(" ") for line in process.stdout.splitlines())
        active_ids = {job_id for job_id, _, state in rows if state not in _FINAL_STATES}
        return [task for task in self.tasks if task.job_id not in active_ids]

    def poll_tasks(self) -> bool:
        """Requeues the unfinished jobs of ended tasks, and returns if any has ended."""
        ended_tasks = self._find_ended_tasks()
        # Listing a directory also refreshes a network file system's cache of it.
        self._finished = {int(file.stem) for file in self._directory.glob("*.result")}
        for task in ended_tasks:
            if unfinished := sorted(set(self.tasks.pop(task)) - self._finished):
                self._requeue_jobs(unfinished[0], unfinished[1:], task)
        return bool(ended_tasks)

    def _requeue_jobs(self, failed: int, unstarted: list[int], task: Any) -> None:
        self.failure_counts[failed] += 1
        if self.failure_counts[failed] == MAX_ATTEMPTS:
            raise LwrnnlmError(
                f"A job failed {MAX_ATTEMPTS} times, last as Slurm job {task.job_id}. "
                f"See {task.paths.stderr}. If it ran out of memory or time, raise "
                "SBATCH_MEM_PER_NODE or SBATCH_TIMELIMIT."
            )
        log.warning("Slurm job %s failed; resubmitting its work.", task.job_id)
        self._unsubmitted += filter(None, ([failed], unstarted))

    def wait_for_result(self, index: int) -> Any:
        """Returns the result of job ``index``, or raises its input error."""
        interval = _MIN_POLL_SECONDS
        while index not in self._finished:
            self._submit_batches()
            time.sleep(interval)
            interval = min(1.3 * interval, _MAX_POLL_SECONDS)
            if self.poll_tasks():
                interval = _MIN_POLL_SECONDS
        result = _read_pickle(self._directory / f"{index}.result")
        if isinstance(result, LwrnnlmError):
            raise result
        return result


def run_on_slurm(
    function: Callable[[Any], Any],
    jobs: Sequence[Any],
    workers: int,
    environment: Mapping[str, str],
) -> Generator[Any, None, None]:
    """Yields ``function(job)`` for each job, in order.

    Args:
        function: A callable that cloudpickle can serialize.
        jobs: Its arguments, one for each call.
        workers: The maximum number of array tasks that run at once.
        environment: Variables to set on the nodes.
    """
    import_optional("submitit", "Running jobs on Slurm")
    if not all(map(shutil.which, ("sbatch", "squeue", "scancel", "srun"))):
        raise LwrnnlmError(
            "Slurm's commands are not on the PATH. Run this on a cluster's login "
            "node, or use the local executor."
        )
    parent = Path(os.environ.get(JOB_DIRECTORY_VARIABLE) or ".").resolve()
    parent.mkdir(parents=True, exist_ok=True)
    # The directory holds pickles, so only its owner has access to it.
    directory = Path(tempfile.mkdtemp(prefix="lwrnnlm-jobs-", dir=parent))
    arrays = _JobArrays(directory, len(jobs), workers, environment)
    try:
        _write_pickle(function, directory / "function")
        for index, job in enumerate(jobs):
            _write_pickle(job, directory / f"{index}.job")
        log.info("Running %d jobs on Slurm, with logs in %s", len(jobs), directory)
        yield from map(arrays.wait_for_result, range(len(jobs)))
        # Let the last tasks exit, so that Slurm does not record them as canceled.
        for _ in range(10):
            if arrays.tasks and not arrays.poll_tasks():
                time.sleep(_MIN_POLL_SECONDS)
    finally:
        # Canceling whole arrays keeps their pending tasks from starting meanwhile.
        if array_ids := {task.job_id.partition("_")[0] for task in arrays.tasks}:
            subprocess.run(["scancel", "--quiet", *array_ids], capture_output=True)
        if MAX_ATTEMPTS not in arrays.failure_counts.values():
            shutil.rmtree(directory, ignore_errors=True)
