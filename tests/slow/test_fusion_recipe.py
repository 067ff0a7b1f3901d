"""The whole fusion recipe, on synthetic acoustic outputs."""

from recipe_helpers import list_finished_steps, run_recipe
from workspace import write_inputs, write_lines


def test_recipe_reports_every_system_and_repeats_no_step(tmp_path):
    write_inputs(tmp_path)
    write_lines(tmp_path / "data/dev/utt2spk", (f"dev-{i} s{i % 8}" for i in range(24)))
    arguments = ["--lm-text", "train.txt", "--tokens", "tokens.txt"]
    arguments += ["--train", "data/dev", "--test", "data/test", "--exp-dir", "exp"]
    arguments += ["--rnn-options", "--hidden-size 16 --epochs 2"]
    arguments += ["--las-options", "--hidden-size 16 --epochs 2"]
    first_log = run_recipe("fusion", *arguments, cwd=tmp_path)
    table = (tmp_path / "exp/report/fusion.md").read_text()
    for row in ("no-lm", "shallow", "deep", "cold", "cold-swapped minus cold"):
        assert f"| {row} " in table
    second_log = run_recipe("fusion", *arguments, cwd=tmp_path)
    assert table in first_log and table in second_log
    assert not list_finished_steps(second_log)
