"""Running a recipe in tests."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
RECIPE_MODULE = "lwrnnlm_plugin.experiments.recipes"


def run_recipe(name, *arguments, exit_code=0, as_module=False, cwd=None):
    """Runs a recipe with this interpreter, and returns all of its output."""
    program = [ROOT / "recipes" / name / "run.sh"]
    if as_module:
        program = [sys.executable, "-m", RECIPE_MODULE, name]
    result = subprocess.run(
        [*program, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHON": sys.executable},
        capture_output=True,
        encoding="utf-8",
    )
    assert result.returncode == exit_code, result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout + result.stderr


def list_finished_steps(log):
    """Returns the names of the steps that ran, according to a recipe's output."""
    return {line.split()[2] for line in log.splitlines() if " Made " in line}
