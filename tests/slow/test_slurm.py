"""The Slurm executor, on the one-node cluster that with_slurm.sh starts."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fixtures import run
from job_helpers import compute_square, read_attempts, wait_until
from workspace import NEED_K2, command, contents

from lwrnnlm_plugin import LwrnnlmError
from lwrnnlm_plugin.core.jobs import run_jobs

pytestmark = pytest.mark.skipif(
    "LWRNNLM_TEST_SLURM" not in os.environ, reason="needs tests/slow/with_slurm.sh"
)


@pytest.fixture(autouse=True)
def job_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("LWRNNLM_EXECUTOR", "slurm")
    monkeypatch.setenv("LWRNNLM_JOB_DIR", str(tmp_path / "job directories"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), os.pathsep)
    return tmp_path / "job directories"


def run_squeue(*options):
    command = ["squeue", "--noheader", *options]
    return subprocess.check_output(command, text=True).splitlines()


@pytest.mark.parametrize("output", ["lw", "rnn", "lrn", "sampled.txt.gz", "first-pass"])
def test_result_equals_that_of_a_local_run(work, tmp_path, job_dir, output):
    if output in NEED_K2:
        pytest.importorskip("k2")
    previous_count = len(run_squeue("--states=all"))
    for executor, workers in (("local", 1), ("slurm", 2)):
        arguments = command(output, tmp_path / executor / output)
        if "--words" in arguments:
            # More than one shard, and so more than one job.
            arguments[arguments.index("--words") + 1] = "2000001"
        run("--executor", executor, *arguments, "--workers", workers)
    assert contents(tmp_path / "slurm") == contents(tmp_path / "local") != {}
    assert len(run_squeue("--states=all")) >= previous_count + 2
    assert not list(job_dir.iterdir())


def test_killed_job_is_retried_alone(tmp_path):
    jobs = [(tmp_path, i, "crash once" * (i == 4)) for i in range(24)]
    assert list(run_jobs(compute_square, jobs, 2)) == [i**2 for i in range(24)]
    attempt_ids = [read_attempts(tmp_path, i) for i in range(24)]
    assert [len(item) for item in attempt_ids] == [1 + (i == 4) for i in range(24)]
    assert attempt_ids[4][0] == attempt_ids[3][0]
    assert [item[-1] for item in attempt_ids].count(attempt_ids[4][1]) == 1


def test_canceled_job_is_retried(tmp_path):
    with ThreadPoolExecutor() as pool:
        results = pool.submit(
            list, run_jobs(compute_square, [(tmp_path, 3, "hang once")])
        )
        wait_until(lambda: read_attempts(tmp_path, 3))
        subprocess.run(["scancel", *read_attempts(tmp_path, 3)], check=True)
        assert results.result() == [9] and len(read_attempts(tmp_path, 3)) == 2


def test_permanent_failure_keeps_its_logs(tmp_path, job_dir):
    with pytest.raises(LwrnnlmError, match=r"failed 3 times.*See .*\.err"):
        list(run_jobs(int, ["no number"]))
    logs = [item.read_text() for item in job_dir.glob("*/logs/*.err")]
    assert len(logs) == 3 and all("ValueError" in item for item in logs)


def test_input_error_is_not_retried_and_cancels_the_other_jobs(tmp_path):
    with pytest.raises(LwrnnlmError, match="bad input"):
        list(
            run_jobs(compute_square, [(tmp_path, 0, "raise"), (tmp_path, 1, "hang")], 2)
        )
    assert len(read_attempts(tmp_path, 0)) == 1
    assert not run_squeue("--states=pending,running")


def test_sbatch_variables_select_the_resources(monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "other")
    monkeypatch.setenv("SBATCH_TIMELIMIT", "2:00:00")
    monkeypatch.setenv("SBATCH_MEM_PER_NODE", "1G")
    job_id, threads = run_jobs(os.getenv, ["SLURM_JOB_ID", "OMP_NUM_THREADS"], 2)
    row = run_squeue("--states=all", f"--jobs={job_id}", "--format=%P %l %m %t")
    assert row == ["other 2:00:00 1G CD"] and threads == "1"
    monkeypatch.setenv("SBATCH_PARTITION", "absent")
    with pytest.raises(LwrnnlmError, match=r"Slurm refused.*partition"):
        list(run_jobs(abs, [1]))


def test_jobs_are_one_array_that_is_limited_to_the_worker_count():
    def get_array_state(_):
        running = subprocess.check_output(["squeue", "-h", "--states=running"])
        return os.environ["SLURM_ARRAY_JOB_ID"], len(running.splitlines())

    wait_until(lambda: not run_squeue())
    ((_, running_count),) = set(run_jobs(get_array_state, range(8), 1))
    assert running_count == 1
