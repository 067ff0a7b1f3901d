"""Running independent jobs in parallel.

Jobs take their seed from their own index, so results never depend on ``workers``.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import islice, pairwise
from typing import TypeVar

from lwrnnlm_plugin.core.errors import LwrnnlmError, check_choice, check_range
from lwrnnlm_plugin.core.progress import configure_logging, log
from lwrnnlm_plugin.core.symbols import EXECUTOR_VARIABLE, EXECUTORS

Job = TypeVar("Job")
Result = TypeVar("Result")

_JOB_ENVIRONMENT = {
    **{f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS")},
    "LWRNNLM_WORKERS": "1",
    EXECUTOR_VARIABLE: "local",
}


def get_worker_count(workers: int | None = None) -> int:
    """Returns ``workers``, or else ``LWRNNLM_WORKERS``, or else the CPU count."""
    if workers is None:
        setting = os.environ.get("LWRNNLM_WORKERS", "")
        if setting:
            try:
                workers = int(setting)
            except ValueError:
                raise LwrnnlmError(
                    f"LWRNNLM_WORKERS is {setting!r}, but must be a positive integer."
                ) from None
        elif hasattr(os, "sched_getaffinity"):
            workers = len(os.sched_getaffinity(0))
        else:
            workers = os.cpu_count() or 1
    check_range("`workers`", workers, 1)
    return workers


def run_jobs(
    function: Callable[[Job], Result], jobs: Sequence[Job], workers: int | None = None
) -> Iterator[Result]:
    """Yields ``function(job)`` in order, computed in new single-threaded processes.

    They run on this machine, or on a cluster if ``LWRNNLM_EXECUTOR`` is ``slurm``.
    They neither fork a running Numba or torch nor import the caller's script again.
    If a process crashes, only unfinished jobs are retried. The local executor runs
    in this process if there is only one worker or one job.
    """
    executor = os.environ.get(EXECUTOR_VARIABLE) or "local"
    check_choice(EXECUTOR_VARIABLE, executor, EXECUTORS)
    worker_count = min(get_worker_count(workers), len(jobs))
    if executor == "slurm" and worker_count:
        from lwrnnlm_plugin.core.slurm import run_on_slurm

        results = run_on_slurm(function, jobs, worker_count, _JOB_ENVIRONMENT)
    elif worker_count > 1:
        results = _run_in_processes(function, jobs, worker_count)
    else:
        results = (function(job) for job in jobs)
    with closing(results):
        for result_count, result in enumerate(results, 1):
            if result_count == len(jobs):
                # A caller may not resume after the last result, so clean up first.
                next(results, None)
            yield result


def _start_worker(log_level: int, parent_pid: int) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    configure_logging(log_level)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _run_in_processes(
    function: Callable[[Job], Result], jobs: Sequence[Job], worker_count: int
) -> Generator[Result, None, None]:
    import loky

    futures: dict[int, Future[Result]] = {}
    next_index = 0
    for pool_size in (worker_count, 1):
        pool = loky.ProcessPoolExecutor(
            pool_size,
            initializer=_start_worker,
            initargs=(log.getEffectiveLevel(), os.getpid()),
            env=_JOB_ENVIRONMENT,
        )
        try:
            for index in range(next_index, len(jobs)):
                if index not in futures:
                    futures[index] = pool.submit(function, jobs[index])
            while next_index < len(jobs):
                yield futures.pop(next_index).result()
                next_index += 1
            return
        except loky.BrokenProcessPool:
            if pool_size > 1:
                log.warning("A worker process crashed; running one job at a time.")
        finally:
            pool.shutdown(kill_workers=next_index < len(jobs))
        futures = {
            i: future
            for i, future in futures.items()
            if future.done() and not future.exception()
        }
    raise LwrnnlmError(
        "A worker process crashed even with one job at a time, probably because it ran "
        "out of memory. Use less text or a smaller model."
    )


def run_threads(
    function: Callable[[Job], Result], jobs: Iterable[Job], workers: int | None = None
) -> Iterator[Result]:
    """Like :func:`run_jobs`, in threads: for kernels, which run without the GIL.

    ``jobs`` is read at most two items per worker ahead, so memory stays bounded.
    """
    worker_count = get_worker_count(workers)
    if worker_count == 1:
        yield from map(function, jobs)
        return
    pool = ThreadPoolExecutor(worker_count)
    futures = (pool.submit(function, job) for job in jobs)
    try:
        # This is pool.map(function, jobs, buffersize=...), which needs Python 3.14.
        pending = deque(islice(futures, 2 * worker_count))
        while pending:
            pending.extend(islice(futures, 1))
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def partition_range(start: int, stop: int, count: int) -> list[slice]:
    """Splits ``[start, stop)`` into ``count`` spans of nearly equal size, or into 1."""
    start, size, count = int(start), int(stop - start), max(int(count), 1)
    boundaries = (start + size * i // count for i in range(count + 1))
    return [slice(*pair) for pair in pairwise(boundaries)]


def run_spans(
    function: Callable[[int, int], object], start: int, stop: int, grain: int = 50_000
) -> None:
    """Calls ``function(low, high)`` in threads, on a partition of ``[start, stop)``.

    ``grain`` is the minimum number of items in a span.
    """
    span_count = min(8 * get_worker_count(), (stop - start) // grain)
    if span_count <= 1:
        function(start, stop)
        return
    spans = partition_range(start, stop, span_count)
    deque(run_threads(lambda span: function(span.start, span.stop), spans), maxlen=0)


def derive_job_seed(seed: int, index: int) -> int:
    """Returns the seed of one job, distinct from those of every other run's jobs."""
    return (seed << 20) + index
