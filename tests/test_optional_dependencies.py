"""A missing optional dependency gives an error that names its extra."""

import configparser
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from lwrnnlm_plugin import LwrnnlmError
from lwrnnlm_plugin.core.errors import EXTRAS, explain_missing_extra, import_optional

TORCH_REMEDY = 'pip install ".[torch]"'


def test_each_named_extra_installs_its_module():
    config = configparser.ConfigParser()
    config.read(Path(__file__).parents[1] / "setup.cfg")
    for module, extra in EXTRAS.items():
        requirement = re.compile(rf"^{module}\b", re.MULTILINE)
        assert requirement.search(config["options.extras_require"][extra])
        assert not requirement.search(config["options"]["install_requires"])


def test_failed_import_of_torch_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(LwrnnlmError, match=re.escape(TORCH_REMEDY)):
        import_optional("torch", "Fusion")
    with (
        pytest.raises(ImportError, match=f"Fusion needs .*{re.escape(TORCH_REMEDY)}"),
        explain_missing_extra("Fusion"),
    ):
        import_module("torch")


def test_other_failed_imports_propagate():
    with pytest.raises(ModuleNotFoundError), explain_missing_extra("Fusion"):
        import_module("no_such_module")


WITHOUT_TORCH = """
import sys

sys.modules["torch"] = None
import lwrnnlm_plugin as lwrnnlm
from fixtures import run_cli_expecting_error

def print_error(function, *arguments):
    try:
        function(*arguments)
    except lwrnnlm.LwrnnlmError as error:
        print(error)

for name in lwrnnlm.__all__:
    print_error(getattr, lwrnnlm, name)
print_error(lambda: lwrnnlm.load_model("format1/rnn").to("cuda").score(["THE"]))
text, out = "format1/checkpoints/valid.txt", sys.argv[1]
for command in [
    f"fuse --las format1/las/cold --speech format1/las/speech --out-dir {out}",
    f"ppl format1/rnn --text {text} --device cuda",
    f"train rnn --text {text} --valid {text} --device cuda --out {out}",
]:
    print(run_cli_expecting_error(*command.split()).splitlines()[-1])
"""


def test_exports_and_commands_name_the_extra_without_torch(tmp_path):
    lines = subprocess.check_output(
        [sys.executable, "-c", WITHOUT_TORCH, tmp_path / "out"],
        cwd=Path(__file__).parent,
        text=True,
    ).splitlines()
    assert all(TORCH_REMEDY in line for line in lines), lines
    assert any(line.startswith("DeepFusion needs torch") for line in lines)
    assert lines[-4].startswith("A Transformer or a network on a GPU needs torch")
