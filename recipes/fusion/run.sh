#!/usr/bin/env bash
# No LM, shallow, deep and cold fusion in a small listen-attend-spell decoder.
# --help lists the options. lwrnnlm_plugin/experiments/recipes/fusion.py has the settings.
set -euo pipefail
# shellcheck source=local/recipe.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../local/recipe.sh"
set_up_recipe fusion "$@"

run_stage 0 # data: held-out speakers and text
run_stage 1 # character LMs: an RNN and an n-gram
run_stage 2 # decoders: without an LM, and with cold and deep fusion
run_stage 3 # decoding
run_stage 4 # report
