"""Installing the last commit into an environment that has its own torch, or none."""

import json
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib.metadata import distributions, version
from importlib.util import find_spec
from pathlib import Path

import pytest
from recipe_helpers import RECIPE_MODULE, ROOT
from workspace import command, write_inputs

PREINSTALLED = [name for name in ("torch", "numpy", "k2") if find_spec(name)]


def run_process(*arguments, cwd):
    excluded_variables = ("PYTHONPATH", "NUMBA_CACHE_DIR", "VIRTUAL_ENV")
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in excluded_variables
    }
    result = subprocess.run(arguments, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def create_user_environment(directory):
    """Returns the bin directory of a new environment that links to torch and k2."""
    venv.create(directory, with_pip=True, symlinks=True)
    (packages,) = directory.glob("lib/python*/site-packages")
    linked_packages = [
        package
        for package in distributions()
        if package.name in PREINSTALLED or package.name.startswith("nvidia")
    ]
    top_level_names = {
        file.parts[0]: package for package in linked_packages for file in package.files
    }
    for name in top_level_names.keys() - {"..", "__pycache__"}:
        (packages / name).symlink_to(top_level_names[name].locate_file(name))
    if "k2" in PREINSTALLED:
        run_process(directory / "bin/pip", "install", "graphviz", cwd=directory)
    return directory / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_from_text_to_wer_outside_the_checkout(tmp_path, source):
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_process(
            sys.executable, "-m", "pip", "wheel", "--no-deps", package, cwd=tmp_path
        )
        (package,) = tmp_path.glob("*.whl")
        names = [Path(name).name for name in zipfile.ZipFile(package).namelist()]
        assert {"py.typed", "LICENSE", "report.html.jinja", "report.css"} <= set(names)
        assert "conftest.py" not in names
    bin_directory = create_user_environment(tmp_path / "env")
    install = [bin_directory / "pip", "install", "--no-compile", package]
    # The dry run comes first, since the links lead to the real packages.
    plan = json.loads(
        run_process(*install, "-q", "--dry-run", "--report", "-", cwd=tmp_path)
    )
    assert set(PREINSTALLED).isdisjoint(
        item["metadata"]["name"] for item in plan["install"]
    )
    run_process(*install, cwd=tmp_path)

    def run_lwrnnlm(*arguments):
        return run_process(bin_directory / "lwrnnlm", *arguments, cwd=tmp_path)

    write_inputs(tmp_path)
    report = json.loads(run_lwrnnlm("doctor", "--json"))
    assert all(report["versions"][name] == version(name) for name in PREINSTALLED)
    outputs, results = ["3gram.arpa", "rescored"], "rescored"
    if "k2" in PREINSTALLED:
        outputs += ["1gram", "lang", "HLG.pt", "first-pass", "lattices"]
        results = "lattices"
    for output in outputs:
        run_lwrnnlm(*command(output))
    files = ["--ref", "data/test", "--hyp", f"{results}/test/hyp.txt"]
    assert json.loads(run_lwrnnlm("wer", *files, "--json"))["wer"] == 0
    run_lwrnnlm(
        "report",
        "--results",
        ".",
        "--system",
        results,
        "--set",
        "test",
        "--out-dir",
        "report",
    )
    assert "<svg" in (tmp_path / "report/report.html").read_text("utf-8")
    recipe = [
        bin_directory / "python",
        "-m",
        RECIPE_MODULE,
        "librispeech",
        "--stop-stage",
        "1",
    ]
    inputs = ["--lm-text", "train.txt", "--dev", "data/dev", "--test", "data/test"]
    run_process(*recipe, *inputs, "--tokens", "tokens.txt", cwd=tmp_path)
    assert (tmp_path / "exp/librispeech/small/lm/HPY3g/model.json").exists()


def test_readme_commands_need_no_torch_under_the_latest_python(tmp_path):
    python = shutil.which("python3.15") or sys.executable
    run_process(python, "-m", "venv", "env", cwd=tmp_path)
    bin_directory = tmp_path / "env/bin"
    package = f"git+{ROOT.as_uri()}"
    run_process(bin_directory / "pip", "install", "--no-compile", package, cwd=tmp_path)

    def run_lwrnnlm(*arguments):
        return run_process(bin_directory / "lwrnnlm", *arguments, cwd=tmp_path)

    write_inputs(tmp_path)
    run_lwrnnlm(*command("3gram.arpa"))
    run_lwrnnlm(*command("rnn"))
    results = json.loads(run_lwrnnlm(*command("rescored"), "--lm", "rnn", "--json"))
    assert results["wer"] < results["first_pass_wer"]
    report = json.loads(run_lwrnnlm("doctor", "--json"))
    assert report["versions"]["torch"] == "not installed"
    assert [step["outcome"] for step in report["steps"]] == ["ok"] * 3 + ["skipped"] * 3
