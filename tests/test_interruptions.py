"""Kills, full disks and concurrent runs. slow/ has the first two for each command."""

import pytest
from interruptions import check_concurrent_runs, check_full_disk, check_kills
from workspace import command, make, write_inputs

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def _write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path)


@pytest.mark.parametrize("output", ["1gram", "3gram.arpa"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_rerun_recovers_from_a_kill_at_any_step(output, overwrite):
    assert check_kills(output, overwrite=overwrite) > 4


def test_kill_leaves_a_users_files_in_a_model_directory():
    user_files = "notes", "vocabulary/notes"
    assert check_kills("1gram", 2, overwrite=True, user_files=user_files) > 4


@pytest.mark.parametrize("output", ["1gram", "3gram.arpa", "lw"])
def test_full_disk_is_reported_and_a_rerun_recovers(output):
    assert check_full_disk(output) > 1


def test_concurrent_runs_leave_one_complete_model():
    check_concurrent_runs(command("1gram", "trial"), command("3gram.arpa", "trial"))


def test_concurrent_runs_leave_one_set_of_results():
    make("3gram.arpa", "1gram")
    first = [*command("rescored", "trial"), "--cache-dir", "cache"]
    check_concurrent_runs(
        first, [argument.replace("3gram.arpa", "1gram") for argument in first]
    )
