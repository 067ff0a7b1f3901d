"""The recipes' options, set-up and data stages."""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from fixtures import toy_sentences
from recipe_helpers import RECIPE_MODULE, ROOT, list_finished_steps, run_recipe

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin.cli.recipe_step import load_tool, resolve_overrides
from lwrnnlm_plugin.experiments.recipes import runner
from lwrnnlm_plugin.experiments.recipes.__main__ import RECIPES, main


@pytest.fixture
def started_steps(tmp_path, monkeypatch):
    """Replaces the steps by a record of each one's command and environment."""
    calls = []

    def record_step(self, step, environment):
        calls.append((" ".join(step.command), environment))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner.StepRunner, "_update_step", record_step)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return calls


@pytest.mark.parametrize("name", RECIPES)
def test_script_lists_every_stage(name):
    script = (ROOT / "recipes" / name / "run.sh").read_text()
    stages = re.findall(r"^  (\d+) +(.*)", RECIPES[name].format_help(), re.MULTILINE)
    assert re.findall(r"^run_stage (\d+) +# ([^:\n]*)", script, re.MULTILINE) == stages
    assert RECIPES[name].get_options()["stop_stage"].default >= len(stages) - 1


@pytest.mark.parametrize("name", ["demo", "ptb", "librispeech"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--stages 1", "no option --stages"),
        ("--cer true", "no option --cer"),
        ("--stage one", "--stage is 'one', but must be an integer"),
        ("--nj 0", "--nj is '0', but must be an integer of at least 1"),
        ("--stage", "needs a value"),
        ("--config missing.conf", "missing.conf does not exist"),
    ],
)
def test_invalid_options_are_refused_before_any_work(
    name, arguments, message, tmp_path, capsys
):
    assert main([name, "--exp-dir", str(tmp_path / "exp"), *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "exp").exists()


def test_options_are_read_without_installed_libraries():
    command = [sys.executable, "-S", "-m", RECIPE_MODULE, "ptb", "--plan", "here"]
    plan = subprocess.check_output(command, cwd=ROOT, text=True)
    assert "exp_dir=here/exp/best\n" in plan


def test_command_line_overrides_config_which_overrides_preset(tmp_path, started_steps):
    (tmp_path / "my.conf").write_text(
        'echo reading\nlw_instances=$((4 * 5)) lw_sweeps=3\nlw_options="--seed  7"\n'
        "export LWRNNLM_EXECUTOR=slurm\n"
    )
    arguments = ["--lw-sweeps", "2", "--config", "my.conf", "--stop-stage", "3"]
    assert main(["ptb", *arguments]) == 0
    command, environment = started_steps[-1]
    expected = "--order 5 --instances 20 --sweeps 2 --seed 7 --out exp/ptb/best/lm/LW"
    assert command.endswith(expected)
    assert environment["LWRNNLM_EXECUTOR"] == "slurm"


def test_failing_config_is_refused(tmp_path, capsys):
    (tmp_path / "my.conf").write_text("order=$undefined_variable\n")
    assert main(["ptb", "--config", str(tmp_path / "my.conf")]) == 2
    assert "bash stopped while sourcing" in capsys.readouterr().err


def test_device_reaches_rescoring(tmp_path, started_steps):
    (tmp_path / "exp/demo/data").mkdir(parents=True)
    (tmp_path / "exp/demo/data/valid.txt").touch()
    (tmp_path / "exp/demo/speech/dev").mkdir(parents=True)
    arguments = ["--device", "cuda:1", "--lattice-rescoring", "true"]
    assert main(["demo", *arguments, "--stage", "10", "--stop-stage", "10"]) == 0
    devices = {
        command.split()[1]: environment["LWRNNLM_DEVICE"]
        for command, environment in started_steps
    }
    assert devices["rescore"] == devices["rescore-lattices"] == "cuda:1"


def test_only_speech_synthesis_imports_piper():
    importers = [
        path.name
        for path in ROOT.glob("lwrnnlm_plugin/**/*.py")
        if re.search(r"(import|from) (piper|\S*\.speak\b)", path.read_text("utf-8"))
    ]
    assert importers == ["speak.py"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            "train rnn --text a --epochs 5 --tied --text b --epochs=3 --no-tied",
            "train rnn --text a --epochs=3 --no-tied --text b",
        ),
        ("mix a a --valid --out --out b --out c", "mix a a --valid --out --out c"),
        (
            "decode --search-beam 9 --head ctc --lm-scale=1 --no-lattices --greedy",
            "decode --head ctc --greedy",
        ),
        ("decode --search-beam 9 --typo 1", "decode --search-beam 9 --typo 1"),
    ],
)
def test_later_options_override_the_presets(command, expected):
    assert resolve_overrides(command.split()) == expected.split()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("csj --corpus-dir .", "speech,japanese"),
        ("csj --stand-in true --stop-stage 8", "speech,japanese,onnx"),
        ("csj --stand-in true --stage 10", "speech,japanese,onnx"),
        ("csj --stand-in true", "--k2 speech,japanese,onnx"),
        ("demo", "--k2 speech,demo"),
        ("librispeech --corpus-dir .", "--k2 speech"),
        ("ptb", "ptb"),
        ("ptb --device cuda", "ptb,torch"),
    ],
)
def test_k2_is_set_up_only_for_the_first_pass(tmp_path, command, expected):
    name, *arguments = command.split()
    (tmp_path / "local").mkdir()
    (tmp_path / "recipes" / name).mkdir(parents=True)
    for script in [*ROOT.glob("local/*.sh"), ROOT / "recipes" / name / "run.sh"]:
        shutil.copy(script, tmp_path / script.relative_to(ROOT))
    (tmp_path / "lwrnnlm_plugin").symlink_to(ROOT / "lwrnnlm_plugin")
    (tmp_path / "local/setup.sh").write_text(
        f'#!/bin/sh\n[ "$1" != --find-python ] || exec echo "{sys.executable}"\n'
        'echo "$*" >&2; exit 7\n'
    )
    result = subprocess.run(
        [tmp_path / "recipes" / name / "run.sh", *arguments],
        env={**os.environ, "PYTHON": ""},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr.strip()) == (7, expected)


def test_step_runs_again_only_after_a_change(tmp_path):
    directory = tmp_path / "my $(files)"
    (directory / "dev").mkdir(parents=True)
    sentences = toy_sentences(np.random.default_rng(0), 200, 12)
    (directory / "text.txt").write_text("\n".join(sentences))
    (directory / "dev/text").write_text("u1 w0 w2\n")
    (directory / "my.conf").write_text(f"exp_dir='{directory}/exp' test=(dev)\n")

    def run_steps(*arguments, **keywords):
        common = ["--config", "my.conf", "--lm-text", "text.txt", "--dev", "dev"]
        arguments = [*common, "--stop-stage", 1, *arguments]
        log = run_recipe("librispeech", *arguments, cwd=directory, **keywords)
        return list_finished_steps(log)

    assert run_steps() == {"data", "lm/MKN3g", "lm/HPY3g"}
    assert run_steps("--exp-dir", "exp", as_module=True) == set()
    # The sentences are the same, so the prepared text and its models do not change.
    (directory / "text.txt").write_text("\r\n".join(sentences))
    assert run_steps() == {"data"}
    assert run_steps("--train-words", 300) == {"data", "lm/MKN3g", "lm/HPY3g"}
    assert len(lwrnnlm.load_model(directory / "exp/lm/MKN3g").vocab) == 15
    # Subsampling the prepared text into its own directory would replace the input.
    text = (prepared := directory / "exp/data/train.txt").read_text()
    run_steps("--lm-text", prepared, "--train-words", 100, exit_code=1)
    assert prepared.read_text() == text


@pytest.mark.parametrize("as_module", [False, True])
def test_second_run_in_one_directory_is_refused(tmp_path, as_module):
    runner.lock_experiment_directory(str(tmp_path))
    log = run_recipe("ptb", "--exp-dir", tmp_path, exit_code=2, as_module=as_module)
    assert "another run is using" in log


def test_librispeech_is_read_through_lhotse(tmp_path):
    pytest.importorskip("lhotse")
    import soundfile

    for speaker, part in enumerate(["train-clean-100", "dev-clean", "test-clean"]):
        chapter = tmp_path / "LibriSpeech" / part / str(speaker) / "7"
        chapter.mkdir(parents=True)
        key = f"{speaker}-7-0000"
        soundfile.write(chapter / f"{key}.flac", np.zeros(1600), 16000)
        (chapter / f"{speaker}-7.trans.txt").write_text(f"{key} A CAT SAT\n")
    run_recipe(
        *("librispeech", "--corpus-dir", tmp_path / "LibriSpeech"),
        *("--exp-dir", tmp_path / "exp", "--stop-stage", 0, "--nj", 1),
    )
    for name in "train", "valid":
        assert (tmp_path / f"exp/data/{name}.txt").read_text() == "A CAT SAT\n"
    with gzip.open(tmp_path / "exp/manifests/test-clean.jsonl.gz") as stream:
        assert json.load(stream)["id"] == "2-7-0000"


def test_ptb_table_fits_weights_on_validation_text(tmp_path, toy_corpus, toy_valid):
    models = [lwrnnlm.train_ngram(toy_corpus, order) for order in (1, 2, 3)]
    singles = ["MKN5g", "HPY5g", "RNN5g", "LW5g", "LRN5g", "ALL5g", "RNN", "LW", "LRN"]
    for index, name in enumerate([*singles, "pruned"]):
        models[index % 3].save(tmp_path / name)
    lwrnnlm.write_text(toy_valid, tmp_path / "valid.txt")
    lwrnnlm.write_text(toy_corpus, tmp_path / "test.txt")
    arguments = ["--lm-dir", str(tmp_path), "--text-dir", str(tmp_path)]
    table = CliRunner().invoke(load_tool("ptb_table"), arguments).stdout
    mixed = lwrnnlm.mix([models[0], models[2]], toy_valid, static=False)
    expected = lwrnnlm.perplexity(mixed, toy_corpus).ppl
    (row,) = (line for line in table.splitlines() if line.startswith("| RNN+LRN |"))
    assert row.split(" | ")[3] == f"{expected:.1f} (107.6)"
