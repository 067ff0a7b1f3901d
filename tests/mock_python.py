"""A mock Python interpreter for the tests of local/setup.sh.

A copy at PREFIX/bin/NAME reports the version in PREFIX/version, and imports from the
standard library and PREFIX/site. ``-m venv`` and ``-m pip`` are simulated, and pip's
arguments are appended to the file that PIP_LOG names.
"""

import os
import sys
from pathlib import Path


def create_environment(prefix, version, *, has_k2=False):
    """Writes an environment with mock interpreters, and returns its bin directory."""
    (prefix / "bin").mkdir(parents=True)
    (prefix / "site").mkdir()
    (prefix / "site/pip.py").touch()
    (prefix / "version").write_text(version)
    source = Path(__file__).read_text()
    if not source.startswith("#!"):
        source = f'#!/bin/sh\n"exec" "{sys.executable}" "-IS" "$0" "$@"\n{source}'
    for name in ("python", "python3", f"python{version}"):
        (prefix / "bin" / name).write_text(source)
        (prefix / "bin" / name).chmod(0o755)
    if has_k2:
        install_k2(prefix, torch_version="2.4.0+cu121")
    return prefix / "bin"


def install_k2(prefix, torch_version):
    (prefix / "site/k2.py").touch()
    for name, version in {"torch": torch_version, "numpy": "1.26.4"}.items():
        (metadata := prefix / f"site/{name}-{version}.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def run_pip(prefix, arguments):
    if "--dry-run" in arguments:
        print("Would install lwrnnlm_plugin-0.2.0 xopen-2.1.0")
        return
    with open(os.environ["PIP_LOG"], "a") as log:
        print(prefix.name, *arguments, file=log)
    print("pip is installing", file=sys.stderr)
    if os.environ.get("PIP_FAILS"):
        sys.exit(1)
    if "requirements/k2.txt" in arguments:
        install_k2(prefix, torch_version="1.13.1")
    package = prefix / "site/lwrnnlm_plugin"
    if "-e" in arguments:
        package.unlink(missing_ok=True)
        package.symlink_to(Path("lwrnnlm_plugin").resolve())


def main():
    prefix = Path(__file__).absolute().parents[1]
    version = (prefix / "version").read_text()
    match [argument for argument in sys.argv[1:] if argument != "-I"]:
        case ["-m", "venv", directory]:
            create_environment(Path(directory), version)
        case ["-m", "pip", *arguments]:
            run_pip(prefix, arguments)
        case ["-c", code]:
            sys.executable = os.path.abspath(__file__)
            sys.path.append(str(prefix / "site"))
            sys.modules["ensurepip"] = sys.modules["venv"] = sys
            sys.version_info = tuple(map(int, version.split(".")))
            exec(code, {})


if __name__ == "__main__":
    main()
