"""The local executor, and progress in log files. Slurm's tests are in slow/."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from job_helpers import compute_square, read_attempts, wait_until

from lwrnnlm_plugin import LwrnnlmError
from lwrnnlm_plugin.core import progress
from lwrnnlm_plugin.core.jobs import run_jobs, run_threads


def test_only_unfinished_jobs_are_retried_after_a_crash(tmp_path):
    jobs = [(tmp_path, i, "") for i in range(6)]
    jobs[0] = tmp_path, 0, "crash once, last"
    assert list(run_jobs(compute_square, jobs, 2)) == [0, 1, 4, 9, 16, 25]
    assert [len(read_attempts(tmp_path, i)) for i in range(5)] == [2, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("failure_mode", "message"),
    [("crash", "crashed even with one job"), ("raise", "bad input")],
)
def test_permanent_failure_is_reported(tmp_path, failure_mode, message):
    with pytest.raises(LwrnnlmError, match=message):
        list(
            run_jobs(
                compute_square, [(tmp_path, 0, failure_mode), (tmp_path, 1, "")], 2
            )
        )
    assert len(read_attempts(tmp_path, 0)) == (2 if failure_mode == "crash" else 1)


def _start_python(code):
    imports = "from lwrnnlm_plugin.core.jobs import *; from job_helpers import *; "
    return subprocess.Popen(
        [sys.executable, "-c", imports + code],
        cwd=Path(__file__).parent,
        stderr=subprocess.PIPE,
    )


def test_workers_exit_cleanly_if_the_caller_stops_at_the_last_result():
    process = _start_python(
        "x = run_jobs(abs, [1, -2], 2); assert next(x) + next(x) == 3"
    )
    assert process.communicate()[1] == b"" and process.returncode == 0


def test_workers_exit_when_the_parent_is_killed(tmp_path):
    jobs = [(str(tmp_path), i, "hang") for i in range(2)]
    process = _start_python(f"list(run_jobs(compute_square, {jobs}, 2))")
    wait_until(lambda: read_attempts(tmp_path, 0) and read_attempts(tmp_path, 1))
    process.kill()
    # The workers share the pipe, so it closes only when they have exited too.
    process.communicate(timeout=60)
    assert process.returncode == -9


def test_unknown_or_unavailable_executor_is_reported(monkeypatch):
    monkeypatch.setenv("LWRNNLM_EXECUTOR", "sge")
    with pytest.raises(LwrnnlmError, match="use one of local, slurm"):
        list(run_jobs(abs, [1]))
    monkeypatch.setenv("LWRNNLM_EXECUTOR", "slurm")
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(LwrnnlmError, match=r"not on the PATH|needs submitit"):
        list(run_jobs(abs, [1]))


def test_progress_prints_whole_lines_to_a_log_file(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LOG_INTERVAL_SECONDS", 0)
    progress.configure_logging()
    for _ in progress.track_progress(range(2), "Counting"):
        progress.log.warning("Check this.")
    lines = capsys.readouterr().err.split("\n")
    assert lines.count("Warning: Check this.") == 2 and " 2/2 " in lines[-2]
    assert all(
        line.startswith(("Counting", "Warn")) and line.isprintable()
        for line in lines[:-1]
    )


@pytest.mark.parametrize("setting", ["two", "1.5", "-1", "0"])
def test_invalid_workers_variable_is_refused(monkeypatch, setting):
    monkeypatch.setenv("LWRNNLM_WORKERS", setting)
    with pytest.raises(LwrnnlmError, match=setting):
        list(run_jobs(abs, [1]))


def test_threads_keep_the_order_and_read_a_bounded_number_of_jobs_ahead():
    jobs = iter(range(0, -100, -1))
    results = run_threads(abs, jobs, 3)
    assert [next(results) for _ in range(10)] == list(range(10))
    results.close()
    assert next(jobs) == -16
    assert list(run_threads(abs, range(0, -100, -1), 3)) == list(range(100))
