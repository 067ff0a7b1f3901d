#!/usr/bin/env bash
# Installs the package into a Python environment, and prints that interpreter's path.
#
#   local/setup.sh [--k2] [EXTRAS]
#   local/setup.sh --find-python
#
#   EXTRAS         Comma-separated extras from setup.cfg. The default is "speech".
#   --k2           The interpreter must import k2.
#   --find-python  Prints any interpreter that is Python 3.11 or later; installs nothing.
#
# The environment is the first of these that applies:
#   1. That of `python3`, if it imports k2. Its torch and k2 are never changed.
#   2. .venv, with the Python of .python-version and the latest libraries. With --k2,
#      only if it already imports k2, as the .venv of release 0.2.0 does.
#   3. .venv-k2, with Python 3.11, torch 1.13.1 and k2 1.23.4, the last k2 on PyPI.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

exit_with_error() {
  printf 'Error: ' >&2
  printf '%s\n' "$@" >&2
  exit 1
}

needs_k2=false
find_only=false
extras=
for argument in "$@"; do
  if [[ $argument == --help || $argument == -h ]]; then
    sed -n '2,/^[^#]/s/^# \{0,1\}//p' local/setup.sh
    exit
  elif [[ $argument == --k2 ]]; then
    needs_k2=true
  elif [[ $argument == --find-python && $# == 1 ]]; then
    find_only=true
  elif [[ $argument == -* || $extras ]]; then
    exit_with_error "unexpected argument $argument. Usage: local/setup.sh [--k2] [EXTRAS]"
  else
    extras=$argument
  fi
done
extras=${extras:-speech}
# pip only warns about an unknown extra.
known_extras=$(sed -n '/^\[options.extras_require/,/^\[/s/^\([a-z0-9-]*\) =$/\1/p' setup.cfg)
for extra in ${extras//,/ }; do
  grep -qxFe "$extra" <<<"$known_extras" ||
    exit_with_error "there is no extra $extra. Choose from: ${known_extras//$'\n'/, }."
done
default_version=$(<.python-version)

imports_k2() { "$1" -c 'import k2' 2>/dev/null; }

is_supported() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }

get_version() { "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null; }

describe_python_installation() {
  echo "Install Python $1 with one of these commands, and run this again:"
  echo "  uv python install $1"
  echo "  pyenv install $1"
  echo "  conda create -n lwrnnlm python=$1 && conda activate lwrnnlm"
}

# find_python VERSION...: prints an interpreter of the first version that is installed
# and can create a virtual environment.
find_python() {
  local version candidate
  for version in "$@"; do
    # Within this clone, pyenv's shims obey .python-version and may refuse to run. So
    # try every match on PATH, and then pyenv's interpreters themselves.
    while read -r candidate; do
      if [[ $(get_version "$candidate") == "$version" ]] &&
        "$candidate" -c 'import ensurepip, venv' 2>/dev/null; then
        echo "$candidate"
        return
      fi
    done < <(
      type -aP "python$version" python3 || true
      compgen -G "${PYENV_ROOT:-${HOME:-}/.pyenv}/versions/$version*/bin/python3" || true
    )
  done
  return 1
}

is_usable_venv() { is_supported "$1/bin/python" && "$1/bin/python" -c 'import pip' 2>/dev/null; }

# create_venv DIRECTORY INTERPRETER
create_venv() {
  local backup
  if [[ -e $1 || -L $1 ]]; then
    backup=$1-old-$(date +%Y%m%d-%H%M%S)
    echo "$1 has no working Python 3.11 or later with pip. Moving it to $backup." >&2
    mv "$1" "$backup"
  fi
  echo "Creating $1 with Python $(get_version "$2")" >&2
  "$2" -m venv "$1" >&2
}

find_base_python() {
  # Python 3.15 comes last, as some extras have no wheels for it.
  find_python "$default_version" 3.13 3.12 3.11 3.15 ||
    exit_with_error "found no Python from 3.11 to 3.15 with the venv and ensurepip modules." \
      "$(describe_python_installation "$default_version")"
}

prepare_default_venv() {
  local base
  is_usable_venv .venv && return
  base=$(find_base_python)
  create_venv .venv "$base"
  if [[ $(get_version "$base") == 3.15 ]]; then
    echo "Under Python 3.15, ONNX models, Japanese segmentation and the demo are unavailable." \
      "For those, install Python $default_version and remove .venv." >&2
  fi
}

prepare_k2_venv() {
  local base python=.venv-k2/bin/python
  local alternative="Or activate an environment with your own k2: https://k2-fsa.github.io/k2/installation/"
  imports_k2 $python && return
  [[ $(uname -sm) == "Linux x86_64" ]] ||
    exit_with_error "the k2 on PyPI runs only on x86-64 Linux. Use such a machine." "$alternative"
  if ! is_usable_venv .venv-k2; then
    base=$(find_python 3.11) ||
      exit_with_error "the k2 on PyPI needs Python 3.11, with the venv and ensurepip modules." \
        "$(describe_python_installation 3.11)" "$alternative"
    create_venv .venv-k2 "$base"
  fi
  echo "Installing torch 1.13.1 and k2 1.23.4 into .venv-k2" >&2
  $python -m pip install --quiet --no-compile -r requirements/beside-k2.txt >&2
  $python -m pip install --quiet --no-deps -r requirements/k2.txt >&2
  $python -c 'import k2'
}

# Prints an identifier of this environment, if it has this clone's package installed.
get_installation_id() {
  "$python" -I -c 'import importlib.util, os, sys
origin = importlib.util.find_spec("lwrnnlm_plugin").origin
assert os.path.samefile(origin, "lwrnnlm_plugin/__init__.py")
print(sys.executable, os.lstat(sys.executable).st_ctime_ns)' 2>/dev/null
}

get_stamp_path() {
  local id
  id=$(get_installation_id) || return
  echo "build/installed-$({ echo "$id $extras"; cat setup.cfg; } | cksum | tr ' ' -)"
}

install_package() {
  local arguments=(--no-compile -e ".[$extras]") pins plan
  if imports_k2 "$python"; then
    # k2 is built for one torch, and that torch for one major version of NumPy.
    read -ra pins < <("$python" -c 'from importlib.metadata import version
print("torch==" + version("torch"), "numpy==" + version("numpy").split(".")[0] + ".*")')
    arguments+=("${pins[@]}")
  fi
  echo "Installing the package with [$extras] for $python" >&2
  if $is_user_environment; then
    echo "This is your own environment. Its torch and k2 will not be changed." >&2
    # --dry-run needs pip 22.2.
    plan=$("$python" -m pip install --dry-run "${arguments[@]}" 2>/dev/null |
      sed -n 's/^Would install //p') || true
    echo "pip will install: ${plan:-the package and the missing requirements of [$extras]}" >&2
    echo "To use another environment, press Ctrl-C and deactivate this one." >&2
  fi
  "$python" -m pip install --quiet "${arguments[@]}" >&2
}

if $find_only; then
  for python in python3 "$PWD"/.venv{,-k2}/bin/python; do
    is_supported "$python" && break
    python=
  done
  python=${python:-$(find_base_python)}
  # Unlike a pyenv shim, sys.executable does not depend on the working directory.
  exec "$python" -c 'import sys; print(sys.executable)'
fi

is_user_environment=false
python=$(command -v python3 || true)
if [[ $python && $python != "$PWD"/.venv/* && $python != "$PWD"/.venv-k2/* ]] &&
  imports_k2 "$python"; then
  is_user_environment=true
  is_supported "$python" ||
    exit_with_error "$python has k2, but this package needs Python 3.11 or later." \
      "Install k2 under a newer Python, or deactivate this environment, and run this again."
elif $needs_k2 && ! { is_usable_venv .venv && imports_k2 .venv/bin/python; }; then
  prepare_k2_venv
  python=$PWD/.venv-k2/bin/python
else
  prepare_default_venv
  python=$PWD/.venv/bin/python
fi

if ! stamp=$(get_stamp_path) || [[ ! -e $stamp ]]; then
  if ! install_package; then
    [[ $(get_version "$python") == 3.15 ]] ||
      exit_with_error "pip could not install [$extras] for $python. Its message is above."
    exit_with_error "pip could not install [$extras] for $python." \
      "fugashi and onnxruntime have no wheels for its Python 3.15. Remove .venv if it exists." \
      "$(describe_python_installation "$default_version")"
  fi
  mkdir -p build
  touch "$(get_stamp_path)"
fi
echo "$python"
