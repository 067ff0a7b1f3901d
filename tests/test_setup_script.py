"""Which environment local/setup.sh chooses, and what it installs there."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest
from mock_python import create_environment

ROOT = Path(__file__).parents[1]
PROGRAMS = "bash cat cksum date dirname grep mkdir mv sed touch tr uname"
needs_x86_linux = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"),
    reason="needs x86-64 Linux",
)


@pytest.fixture(autouse=True)
def _enter_clone(tmp_path, monkeypatch):
    """Enters a minimal clone. ``programs`` has the script's tools, but no Python."""
    monkeypatch.chdir(tmp_path)
    for directory in ("local", "lwrnnlm_plugin", "programs"):
        Path(directory).mkdir()
    for name in ("local/setup.sh", "setup.cfg", ".python-version"):
        shutil.copy(ROOT / name, name)
    Path("lwrnnlm_plugin/__init__.py").touch()
    Path("pip.log").touch()
    for name in PROGRAMS.split():
        Path("programs", name).symlink_to(shutil.which(name))


def install_pythons(*versions):
    return [
        create_environment(Path(f"python-{version}"), version) for version in versions
    ]


def run_setup(search_path, *arguments, exit_code=0, **variables):
    path = ":".join(str(Path(entry).absolute()) for entry in [*search_path, "programs"])
    result = subprocess.run(
        ["local/setup.sh", *arguments],
        env={"PATH": path, "PIP_LOG": "pip.log", "PYENV_ROOT": "pyenv", **variables},
        capture_output=True,
        text=True,
    )
    assert result.returncode == exit_code, result.stderr
    return result


def read_pip_calls():
    return Path("pip.log").read_text().splitlines()


def assert_prints_interpreter(result, path):
    assert result.stdout == f"{Path(path).absolute()}\n"


def test_default_environment_is_unpinned_and_installed_once():
    pythons = install_pythons("3.15", "3.11", "3.14")
    for _ in range(2):
        assert_prints_interpreter(run_setup(pythons, "ptb,onnx"), ".venv/bin/python")
    assert Path(".venv/version").read_text() == "3.14"
    assert read_pip_calls() == [".venv install --quiet --no-compile -e .[ptb,onnx]"]


def test_find_python_skips_old_versions_and_installs_nothing():
    result = run_setup(install_pythons("3.10", "3.13"), "--find-python")
    assert_prints_interpreter(result, "python-3.13/bin/python3.13")
    assert not (read_pip_calls() or Path(".venv").exists())


def test_recreated_environment_gets_its_extras_again():
    pythons = install_pythons("3.14")
    run_setup(pythons, "ptb")
    shutil.rmtree(".venv")
    run_setup(pythons, "onnx")
    run_setup(pythons, "ptb")
    assert [call.split()[-1] for call in read_pip_calls()] == [
        ".[ptb]",
        ".[onnx]",
        ".[ptb]",
    ]


@needs_x86_linux
def test_k2_environment_is_created_although_the_pyenv_shim_fails():
    Path("programs/python3.11").symlink_to(shutil.which("false"))
    create_environment(Path("pyenv/versions/3.11.7"), "3.11")
    pythons = install_pythons("3.14")
    assert_prints_interpreter(run_setup(pythons, "--k2"), ".venv-k2/bin/python")
    assert Path(".venv-k2/version").read_text() == "3.11"
    assert read_pip_calls()[-1].endswith(".[speech] torch==1.13.1 numpy==1.*")
    assert not Path(".venv").exists()
    activated = [".venv-k2/bin", *pythons]
    assert_prints_interpreter(run_setup(activated), ".venv/bin/python")


@pytest.mark.parametrize("options", [[], ["--k2"]])
def test_user_environment_is_pinned_and_plan_is_printed_first(options):
    user_environment = create_environment(Path("icefall"), "3.12", has_k2=True)
    result = run_setup([user_environment, *install_pythons("3.14")], *options)
    assert_prints_interpreter(result, "icefall/bin/python3")
    (call,) = read_pip_calls()
    assert call.startswith("icefall ") and "torch==2.4.0+cu121 numpy==1.*" in call
    plan_index = result.stderr.index("will install: lwrnnlm_plugin-0.2.0 xopen-2.1.0")
    assert plan_index < result.stderr.index("pip is installing")


@pytest.mark.parametrize("options", [[], ["--k2"]])
def test_venv_of_release_0_2_keeps_its_torch_and_k2(options):
    create_environment(Path(".venv"), "3.11", has_k2=True)
    result = run_setup(install_pythons("3.14", "3.11"), *options)
    assert_prints_interpreter(result, ".venv/bin/python")
    (call,) = read_pip_calls()
    assert "torch==2.4.0+cu121" in call and not Path(".venv-k2").exists()


def test_venv_with_python_3_10_is_moved_and_not_deleted():
    create_environment(Path(".venv"), "3.10", has_k2=True)
    result = run_setup(install_pythons("3.14"))
    (backup,) = Path().glob(".venv-old-*")
    assert (backup / "site/k2.py").exists() and backup.name in result.stderr
    assert Path(".venv/version").read_text() == "3.14"


def test_python_3_15_is_used_if_it_is_the_only_one():
    pythons = install_pythons("3.15")
    assert "install Python 3.14" in run_setup(pythons).stderr
    assert Path(".venv/version").read_text() == "3.15"
    result = run_setup(pythons, "japanese", exit_code=1, PIP_FAILS="1")
    assert "uv python install 3.14" in result.stderr and not result.stdout


@pytest.mark.parametrize(
    ("version", "has_k2", "arguments", "message"),
    [
        ("3.10", False, [], "uv python install 3.14"),
        ("3.10", True, [], "has k2, but this package needs Python 3.11"),
        pytest.param("3.15", False, ["--k2"], "install 3.11", marks=needs_x86_linux),
        ("3.14", False, ["speech,onxx"], "there is no extra onxx"),
        ("3.14", False, ["--k3"], "unexpected argument --k3"),
    ],
)
def test_error_names_the_remedy_and_changes_nothing(
    version, has_k2, arguments, message
):
    python = create_environment(Path("python"), version, has_k2=has_k2)
    result = run_setup([python], *arguments, exit_code=1)
    assert message in result.stderr
    assert not (result.stdout or read_pip_calls() or list(Path().glob(".venv*")))
