"""The recipes' step runner, with a mock program in place of the real commands."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from lwrnnlm_plugin import LwrnnlmError
from lwrnnlm_plugin.experiments.recipes import runner
from lwrnnlm_plugin.experiments.recipes.costs import format_cost_table
from lwrnnlm_plugin.experiments.recipes.recipe import Step, create_step
from lwrnnlm_plugin.experiments.recipes.stamps import compute_step_key

# It logs and prints its first argument, and creates its last. "wait" waits for the
# output of "release", and "fail" fails.
MOCK_PROGRAM = """#!/usr/bin/env bash
shift 3
echo "$1" | tee -a calls.log
[[ $1 != fail ]] || exit 3
[[ $1 != wait ]] || timeout 60 sh -c 'until [ -e exp/release ]; do sleep .01; done'
[[ ${*: -2:1} != --out ]] || echo "$LWRNNLM_WORKERS" >"${*: -1}"
"""
# The stamp format of release 0.2.0, for LRN_STEP, with a text.txt of "a b\\n".
LEGACY_STAMP = "lwrnnlm\ntrain\n--text\n./text.txt\n780509149 4\n--out\nexp/LRN\n"
LRN_STEP = create_step(
    "exp/LRN", "lwrnnlm", "train", "--text", "./text.txt", "--tuning-epochs", "2"
)


@pytest.fixture(autouse=True)
def _use_mock_program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("exp/steps").mkdir(parents=True)
    Path("calls.log").touch()
    Path("program").write_text(MOCK_PROGRAM)
    Path("program").chmod(0o755)
    monkeypatch.setattr(sys, "executable", "./program")


def create_mock_steps(*names):
    return [create_step(f"exp/{name}", "tool", name) for name in names]


def read_calls():
    return Path("calls.log").read_text().split()


def test_parallel_steps_overlap_and_get_one_worker_each():
    step_runner = runner.StepRunner("exp", 2, {})
    step_runner.run_parallel(create_mock_steps("wait", "release"))
    step_runner.run(*create_mock_steps("serial"))
    outputs = [Path("exp", name) for name in ("release", "wait", "serial")]
    assert [path.read_text() for path in outputs] == ["1\n", "1\n", "2\n"]
    assert outputs[0].stat().st_mtime_ns <= outputs[1].stat().st_mtime_ns


def test_failure_stops_later_steps_and_keeps_finished_ones():
    steps = create_mock_steps("first", "fail", "last")
    for _ in range(2):
        with pytest.raises(subprocess.CalledProcessError, match="status 3"):
            runner.StepRunner("exp", 1, {}).run_parallel(steps)
    assert read_calls() == ["first", "fail", "fail"]


def test_deleted_output_is_created_again():
    for _ in range(2):
        runner.StepRunner("exp", 1, {}).run(*create_mock_steps("model"))
        Path("exp/model").unlink()
    assert read_calls() == ["model", "model"]


def test_captured_output_replaces_no_file_of_the_user():
    def write_table(path, text):
        step = Step(path, ["tool", text], captures_stdout=True)
        runner.StepRunner("exp", 1, {}).run(step)
        return Path(path).read_text()

    assert [write_table("exp/table.md", text) for text in "ab"] == ["a\n", "b\n"]
    Path("exp/notes.md").write_text("mine")
    with pytest.raises(LwrnnlmError, match=r"notes\.md"):
        write_table("exp/notes.md", "a")
    assert Path("exp/notes.md").read_text() == "mine"


@pytest.mark.parametrize(
    ("argument", "changed_path", "is_input"),
    [
        ("--lm=model/", "model/model.json", True),
        ("--lm=model/", "model/notes.txt", False),
        ("dev=speech/", "speech/audio/a.wav", True),
        ("dev=speech/", "speech/.lwrnnlm-lock", False),
        ("onnx/encoder.onnx", "onnx/joiner.onnx", True),
        ("--cache-dir speech/", "speech/audio/a.wav", False),
    ],
)
def test_key_depends_only_on_inputs(argument, changed_path, is_input):
    for path in map(Path, ["model/model.json", "onnx/encoder.onnx", changed_path]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("old")
    step = Step("exp/output", ["tool", *argument.split()])
    key = compute_step_key(step)
    Path(changed_path).write_text("changed")
    assert (compute_step_key(step) != key) == is_input


@pytest.mark.parametrize(("text", "calls"), [("a b\n", []), ("a c\n", ["train"])])
def test_stamp_of_release_0_2_is_migrated_if_inputs_are_unchanged(text, calls):
    Path("text.txt").write_text(text)
    Path("exp/LRN").touch()
    Path("exp/steps/LRN").write_text(LEGACY_STAMP)
    runner.StepRunner("exp", 1, {}).run(LRN_STEP)
    assert read_calls() == calls
    assert Path("exp/steps/LRN").read_text().strip() == compute_step_key(LRN_STEP)


@pytest.mark.parametrize("is_edited", [False, True])
def test_output_of_release_0_2_is_replaced_unless_edited(is_edited):
    output, stamp = Path("exp/table.md"), Path("exp/steps/table.md")
    output.write_text("old\n")
    stamp.write_text("printing\n--out\nexp/table.md\nhelper\ntool\nold\n")
    if is_edited:
        os.utime(stamp, (0, 0))
    step = Step(str(output), ["tool", "new"], captures_stdout=True)
    with pytest.raises(LwrnnlmError) if is_edited else nullcontext():
        runner.StepRunner("exp", 1, {}).run(step)
    assert output.read_text() == ("old\n" if is_edited else "new\n")


def test_cost_table_sums_the_latest_run_of_each_step():
    rows = ["lm/MKN3g 9 9 9", "lm/MKN3g 1 20 3", "lm/HPY3g 4 50 6", "data 7 8 9"]
    Path("seconds.tsv").write_text("\n".join(rows).replace(" ", "\t"))
    assert format_cost_table("seconds.tsv", ["data", "n-grams"]).splitlines()[2:] == [
        "| 0 data | 1 | 7 | 9 | 8 |",
        "| 1 n-grams | 2 | 5 | 9 | 50 |",
    ]


@pytest.mark.parametrize(
    ("core_count", "gigabytes", "expected"), [(64, 32, 7), (4, 256, 4), (8, 2, 1)]
)
def test_job_count_fits_cores_and_memory(core_count, gigabytes, expected, monkeypatch):
    monkeypatch.setenv("LWRNNLM_WORKERS", str(core_count))
    monkeypatch.setattr(runner, "get_usable_memory", lambda: gigabytes << 30)
    assert runner.choose_job_count(3600) == expected
