#!/usr/bin/env bash
# Sets up an environment and runs the tests.
#
#   local/test.sh [--k2] [PYTEST_ARGUMENT...]
#
# Without --k2, the tests that need k2 are skipped unless the environment has it. With
# --k2, they run in an environment with k2, and skipping one is a failure.
# If PYTHON is set, that interpreter is used, and nothing is installed.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

setup=(local/setup.sh)
arguments=()
for argument in "$@"; do
  if [[ $argument == --k2 ]]; then
    setup+=(--k2)
    argument=--require-module=k2
  fi
  arguments+=("$argument")
done
python=${PYTHON:-$("${setup[@]}" speech,test,oracles)}
"$python" -m pytest "${arguments[@]}"
