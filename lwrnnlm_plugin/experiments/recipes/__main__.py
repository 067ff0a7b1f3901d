"""Runs a recipe: ``python -m lwrnnlm_plugin.experiments.recipes NAME [OPTIONS]``.

``local/recipe.sh`` uses two further options. ``--plan RECIPE_DIRECTORY`` checks the
options and prints shell variables that describe the run. ``--only-stage N`` runs one
stage of the selected range, while the caller holds the experiment directory's lock.
"""

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.experiments.recipes.csj import CsjRecipe
from lwrnnlm_plugin.experiments.recipes.demo import DemoRecipe
from lwrnnlm_plugin.experiments.recipes.fusion import FusionRecipe
from lwrnnlm_plugin.experiments.recipes.librispeech import LibriSpeechRecipe
from lwrnnlm_plugin.experiments.recipes.options import (
    Assignment,
    UsageError,
    format_entry,
    format_flag,
    parse_arguments,
    parse_integer,
    read_config_files,
)
from lwrnnlm_plugin.experiments.recipes.ptb import PtbRecipe
from lwrnnlm_plugin.experiments.recipes.recipe import Recipe, log_event

RECIPES: dict[str, type[Recipe]] = {
    "csj": CsjRecipe,
    "demo": DemoRecipe,
    "fusion": FusionRecipe,
    "librispeech": LibriSpeechRecipe,
    "ptb": PtbRecipe,
}
_HELP_FLAGS = {"--help", "-h"}


def _format_usage() -> str:
    lines = [f"Usage: python -m {__package__} RECIPE [--help] [--NAME VALUE]...\n"]
    for name, recipe_class in RECIPES.items():
        lines.append(format_entry(name, recipe_class.format_help().partition("\n")[0]))
    return "\n".join(lines)


def _format_plan(
    recipe: Recipe, assignments: Sequence[Assignment], environment: Mapping[str, str]
) -> str:
    """Returns the shell code that ``local/recipe.sh`` evaluates."""
    arguments = [
        argument
        for name, value in [*assignments, ("exp_dir", recipe.exp_dir)]
        for argument in (format_flag(name), value)
    ]
    lines = [
        f"recipe_arguments=({shlex.join(arguments)})",
        f"setup_arguments=({shlex.join(recipe.get_setup_arguments())})",
        f"exp_dir={shlex.quote(recipe.exp_dir)}",
        f"stage={recipe.stage} stop_stage={recipe.stop_stage}",
    ]
    lines += [
        f"export {name}={shlex.quote(value)}"
        for name, value in environment.items()
        if name.isidentifier()
    ]
    return "\n".join(lines)


def _run_stages(recipe: Recipe, only_stage: int | None) -> None:
    from lwrnnlm_plugin.experiments.recipes import runner

    if only_stage is None:
        runner.lock_experiment_directory(recipe.exp_dir)
    recipe.check_earlier_stages()
    job_count = int(recipe.nj or 0) or runner.choose_job_count(
        recipe.job_megabytes, verbose=only_stage in (None, max(recipe.stage, 0))
    )
    recipe.runner = runner.StepRunner(
        recipe.exp_dir, job_count, recipe.environment, recipe.input_paths
    )
    for number, stage in enumerate(recipe.list_stages()):
        if recipe.includes_stage(number) and only_stage in (None, number):
            log_event(f"Stage {number}: {stage.title}")
            stage.run()


def _run_recipe(name: str, arguments: Sequence[str]) -> None:
    if name not in RECIPES:
        raise UsageError(f"there is no recipe {name!r}.\n\n{_format_usage()}")
    recipe_class = RECIPES[name]
    if _HELP_FLAGS.intersection(arguments[::2]):
        print(recipe_class.format_help())
        return
    options = recipe_class.get_options()
    # Only a --config file may set an unlisted option, which --plan then passes on.
    has_plan = "--only-stage" in arguments[::2]
    names = [key for key, option in options.items() if option.help or has_plan]
    parsed = parse_arguments(arguments, [*names, "plan", "only_stage"])
    del options["config"]
    assignments = [(key, value) for key, value in parsed if key in options]
    recipe_directory, only_stage = map(dict(parsed).get, ("plan", "only_stage"))
    environment: dict[str, str] = {}
    if config_paths := [value for key, value in parsed if key == "config"]:
        configured, environment = read_config_files(
            config_paths, options, recipe_directory or "."
        )
        assignments = configured + assignments
        os.environ.update(environment)
    if recipe_directory:
        recipe = recipe_class(assignments, f"{recipe_directory}/exp")
        print(_format_plan(recipe, assignments, environment))
    else:
        number = parse_integer("only_stage", only_stage) if only_stage else None
        _run_stages(recipe_class(assignments, f"exp/{name}"), number)


def main(arguments: Sequence[str]) -> int:
    """Runs the recipe that ``arguments`` name, and returns the exit status."""
    if not arguments or arguments[0] in _HELP_FLAGS:
        print(_format_usage())
        return 0
    try:
        _run_recipe(arguments[0], arguments[1:])
    except (LwrnnlmError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except subprocess.CalledProcessError as error:
        # The command has printed its own message.
        return error.returncode if error.returncode > 0 else 128 - error.returncode
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
