# shellcheck shell=bash
# Sourced by each recipes/NAME/run.sh. The options, presets and steps of a recipe are in
# lwrnnlm_plugin/experiments/recipes/NAME.py.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
recipe_module=lwrnnlm_plugin.experiments.recipes

# set_up_recipe NAME ARGUMENT...: checks the options, installs what they need, and locks
# the experiment directory. If PYTHON is set, that interpreter is used as it is.
set_up_recipe() {
  local argument plan planner
  recipe_name=$1
  shift
  # Reading the options needs only the standard library and this clone.
  python=${PYTHON:-$("$root/local/setup.sh" --find-python)}
  planner=(env "PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}" "$python" -P
    -m "$recipe_module" "$recipe_name")
  for argument in "$@"; do
    [[ $argument != --help && $argument != -h ]] || exec "${planner[@]}" --help
  done
  recipe_arguments=() setup_arguments=() exp_dir='' stage='' stop_stage=''
  plan=$("${planner[@]}" --plan "$(dirname "${BASH_SOURCE[1]}")" "$@")
  # This sets the five variables above, and exports what --config files export.
  eval "$plan"

  python=${PYTHON:-$("$root/local/setup.sh" "${setup_arguments[@]}")}
  mkdir -p "$exp_dir/steps"
  exec {lock}>"$exp_dir/steps/lock"
  if ! flock -n "$lock"; then
    echo "Error: another run is using $exp_dir. Wait, or change --exp-dir." >&2
    exit 2
  fi
}

# run_stage N: runs stage N, if it is between --stage and --stop-stage.
run_stage() {
  if ((stage <= $1 && $1 <= stop_stage)); then
    "$python" -m "$recipe_module" "$recipe_name" --only-stage "$1" "${recipe_arguments[@]}"
  fi
}
