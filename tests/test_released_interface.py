"""The interface of release 0.2.0, which may grow but not otherwise change.

released_interface.json was recorded from that release. Edit it only for a deliberate
break, which needs an upgrade step in the changelog. In its signatures, ``=...`` marks
an optional parameter. In its options, ``=`` marks one that takes a value, followed by
the choices if it has any, and a final ``...`` marks one that can be repeated.
"""

import inspect
import json
import pkgutil
import re
import shutil
import subprocess
from inspect import Parameter
from pathlib import Path

import click
import pytest
from fixtures import run_cli_expecting_error

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin.cli.main import main

ROOT = Path(__file__).parents[1]
RELEASED = json.loads(Path(__file__).with_name("released_interface.json").read_text())
POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
TRAIN_LW = "train", "lw", "--text", "train.txt", "--sweeps", 1, "--instances", 2


def parse_signature(text):
    return inspect.signature(eval(f"lambda {text}: None"))


def find_incompatibilities(released_text, current):
    """Returns the parameters for which a call to the released signature would fail."""
    old, new = parse_signature(released_text).parameters, current.parameters
    names = []
    for index, (name, parameter) in enumerate(old.items()):
        if parameter.kind in VARIADIC:
            is_compatible = any(x.kind == parameter.kind for x in new.values())
        elif name not in new:
            is_compatible = False
        elif parameter.kind in POSITIONAL:
            is_compatible = new[name].kind == parameter.kind and (
                list(new).index(name) == index
            )
        else:
            is_compatible = new[name].kind in (
                Parameter.KEYWORD_ONLY,
                Parameter.POSITIONAL_OR_KEYWORD,
            )
        if not is_compatible:
            names.append(name)
    for name, parameter in new.items():
        was_required = name in old and old[name].default is Parameter.empty
        is_required = (
            parameter.default is Parameter.empty and parameter.kind not in VARIADIC
        )
        if is_required and not was_required:
            names.append(name)
    return names


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        ("a, b=1, d=1, *, c=1, e=1", []),
        ("a=1, b=1, c=1", []),
        ("a, renamed=1, *, c=1", ["b"]),
        ("a, d=1, b=1, *, c=1", ["b"]),
        ("a, *, b=1, c=1", ["b"]),
        ("a, b, *, c=1", ["b"]),
        ("a, b=1, *, c=1, d", ["d"]),
    ],
)
def test_signature_comparison_allows_only_additions(current, expected):
    signature = parse_signature(current)
    assert find_incompatibilities("a, b=..., *, c=...", signature) == expected


def test_record_has_77_exports_and_20_commands():
    assert len(RELEASED["exports"]) == 77
    assert sum(x.count(" ") == 1 for x in RELEASED["commands"]) == 20


@pytest.mark.parametrize("name", RELEASED["exports"])
def test_export_keeps_its_signature(name):
    assert name in lwrnnlm.__all__
    value = getattr(lwrnnlm, name)
    if name == "LwrnnlmError":
        assert issubclass(value, Exception) and str(value("message")) == "message"
    else:
        signature = inspect.signature(value)
        assert not find_incompatibilities(RELEASED["exports"][name], signature)


@pytest.mark.parametrize("name", RELEASED["members"])
def test_member_keeps_its_signature(name):
    member = pkgutil.resolve_name(f"lwrnnlm_plugin:{name}")
    if (released := RELEASED["members"][name]) is not None:
        signature = inspect.signature(member)
        parameters = [x for x in signature.parameters.values() if x.name != "self"]
        assert not find_incompatibilities(released, inspect.Signature(parameters))


@pytest.mark.parametrize("path", RELEASED["modules"])
def test_documented_module_path_imports(path):
    value = pkgutil.resolve_name(":".join(path.rsplit(".", 1)))
    signature = inspect.signature(value)
    assert not find_incompatibilities(RELEASED["modules"][path], signature)


def test_results_keep_their_documented_members(toy_rnn):
    sentences = ["w0 w1", "w2"]
    assert lwrnnlm.perplexity(toy_rnn, sentences).ppl > 1
    assert toy_rnn.members[0].to("cpu").score(sentences).shape == (2,)
    hypotheses = [{"text": "w0", "score": -1.0}, {"text": "w2", "score": -2.0}]
    lists = lwrnnlm.NBestLists.from_records(
        [{"id": "u", "ref": "w0", "hyps": hypotheses}]
    )
    weights = lwrnnlm.tune_nbest(lists, [toy_rnn]).weights
    assert isinstance(weights, lwrnnlm.Weights)
    assert list(lwrnnlm.rescore_nbest(lists, [toy_rnn], weights).hyps) == ["u"]


@pytest.mark.parametrize("path", RELEASED["commands"])
def test_command_keeps_its_options(path):
    released, command = RELEASED["commands"][path], main
    for name in path.split()[1:]:
        command = command.get_command(click.Context(command), name)
        assert command is not None
    options = [x for x in command.params if isinstance(x, click.Option)]
    by_name = {name: x for x in options for name in x.opts + x.secondary_opts}
    for text in released["options"].split():
        name, takes_value, choices = text.removesuffix("...").partition("=")
        option = by_name[name]
        assert option.is_flag == (not takes_value), name
        assert option.multiple or not text.endswith("..."), name
        if isinstance(option.type, click.Choice):
            assert set(choices.split("|")) <= set(option.type.choices), name
    required_names = set(released["required"].split())
    assert all(required_names & set(x.opts) for x in options if x.required)
    arguments = [x for x in command.params if isinstance(x, click.Argument)]
    assert len(arguments) >= len(released["arguments"])
    for argument, count in zip(arguments, released["arguments"], strict=False):
        assert argument.nargs in (count, -1)
    assert not any(x.required for x in arguments[len(released["arguments"]) :])


@pytest.mark.parametrize("recipe", RELEASED["recipes"])
def test_recipe_keeps_its_options(recipe):
    script = ROOT / "recipes" / recipe / "run.sh"
    usage = subprocess.check_output([script, "--help"], text=True)
    options = re.findall(r"--[a-z][a-z0-9-]*", usage)
    assert set(RELEASED["recipes"][recipe].split()) <= set(options)


@pytest.fixture
def _enter_directory_with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.txt").write_text("a b\nb a\n")


@pytest.mark.usefixtures("_enter_directory_with_text")
class TestEnvironmentVariables:
    def test_workers(self, monkeypatch):
        monkeypatch.setenv("LWRNNLM_WORKERS", "0")
        assert "workers" in run_cli_expecting_error(*TRAIN_LW, "--out", "lw").lower()

    def test_executor(self, monkeypatch):
        monkeypatch.setenv("LWRNNLM_EXECUTOR", "sge")
        assert "'sge'" in run_cli_expecting_error(*TRAIN_LW, "--out", "lw")

    def test_device(self, monkeypatch):
        monkeypatch.setenv("LWRNNLM_DEVICE", "tpu")
        model = ROOT / "tests/format1/rnn"
        assert "'tpu'" in run_cli_expecting_error("ppl", model, "--text", "train.txt")

    def test_job_directory(self, monkeypatch, tmp_path):
        """Slurm's commands are links to ``false``, so the submission fails."""
        Path("bin").mkdir()
        for name in ("sbatch", "scancel", "squeue", "srun"):
            Path("bin", name).symlink_to(shutil.which("false"))
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))
        monkeypatch.setenv("LWRNNLM_EXECUTOR", "slurm")
        monkeypatch.setenv("LWRNNLM_JOB_DIR", "jobs")
        assert "Slurm" in run_cli_expecting_error(*TRAIN_LW, "--out", "lw")
        assert Path("jobs").is_dir()
