"""The --require-module option, which CI relies on to run the k2 tests."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SKIPPED_TEST = "def test_x():\n    pytest.skip('needs json')"
SKIPPED_MODULE = "pytest.skip('needs json', allow_module_level=True)"


@pytest.mark.parametrize(
    ("source", "module", "exit_code", "message"),
    [
        (SKIPPED_TEST, "csv", 0, "1 skipped"),
        (SKIPPED_TEST, "json", 1, "forbids: Skipped: needs json"),
        (SKIPPED_MODULE, "json", 2, "forbids: Skipped: needs json"),
        (SKIPPED_TEST, "no_such_module", 4, "No module named 'no_such_module'"),
    ],
    ids=["other-module", "skipped-test", "skipped-module", "missing-module"],
)
def test_required_module_forbids_skips(tmp_path, source, module, exit_code, message):
    (tmp_path / "test_x.py").write_text(f"import pytest\n{source}\n")
    options = ["-p", "required_modules", f"--require-module={module}"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options],
        cwd=tmp_path,
        env={
            **os.environ,
            "PYTHONPATH": str(Path(__file__).parent),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        },
        capture_output=True,
        text=True,
    )
    assert result.returncode == exit_code
    assert message in result.stdout + result.stderr
