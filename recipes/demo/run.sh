#!/usr/bin/env bash
# Every stage in miniature, on Penn Treebank text and synthetic speech.
# --help lists the options. lwrnnlm_plugin/experiments/recipes/demo.py has the settings.
set -euo pipefail
# shellcheck source=local/recipe.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../local/recipe.sh"
set_up_recipe demo "$@"

run_stage 0  # data: text and synthetic speech
run_stage 1  # n-grams: Kneser-Ney (MKN) and Pitman-Yor (HPY)
run_stage 2  # RNN
run_stage 3  # LW: the latent words model
run_stage 4  # LRN: the latent words RNN
run_stage 5  # approximation: RNN, LW and LRN as n-grams
run_stage 6  # mixing and pruning
run_stage 7  # perplexity
run_stage 8  # graphs
run_stage 9  # first pass
run_stage 10 # rescoring
run_stage 11 # report
