"""Runs one step of a recipe: ``python -m lwrnnlm_plugin.cli.recipe_step NAME ARG...``.

NAME is ``lwrnnlm``, or a module of ``experiments.recipes.tools``.
"""

import sys
from importlib import import_module

import click

from lwrnnlm_plugin.cli.main import Command, main
from lwrnnlm_plugin.core.progress import configure_logging


def resolve_overrides(arguments: list[str]) -> list[str]:
    """Returns the arguments of ``lwrnnlm`` without the options that do not apply.

    A recipe appends the user's options to those of its preset, and ``lwrnnlm`` refuses
    a repeated single-valued option, so only the last value of each is kept. One
    ``--decode-options`` serves greedy and graph decoding, so ``decode --greedy`` loses
    the options of the graph search.
    """
    command: click.Command | None = main
    index = 0
    while isinstance(command, click.Group) and index < len(arguments):
        command = command.get_command(click.Context(command), arguments[index])
        index += 1
    if command is None:
        return arguments
    options = {
        flag: parameter
        for parameter in command.params
        if isinstance(parameter, click.Option)
        for flag in (*parameter.opts, *parameter.secondary_opts)
    }
    # Each argument with its values, by option name, or else by index.
    groups: dict[object, list[str]] = {0: arguments[:index]}
    while index < len(arguments):
        flag, separator, _ = arguments[index].partition("=")
        option, count = options.get(flag), 1
        if option and not option.is_flag and not separator:
            count += option.nargs
        key = option.name if option and not option.multiple else index
        groups[key] = arguments[index : index + count]
        index += count
    if "greedy" in groups:
        from lwrnnlm_plugin.experiments.first_pass_options import GRAPH_OPTIONS

        for flag in GRAPH_OPTIONS:
            groups.pop(options[flag].name, None)
    return [argument for group in groups.values() for argument in group]


def load_tool(name: str) -> click.Command:
    """Returns the tool ``name`` as a command that reports errors as messages."""
    tool = import_module(f"lwrnnlm_plugin.experiments.recipes.tools.{name}").main
    return Command(name, params=tool.params, callback=tool.callback, help=tool.help)


def run_step(name: str, *arguments: str) -> None:
    """Runs ``lwrnnlm`` or the tool ``name`` with ``arguments``, and exits."""
    if name == "lwrnnlm":
        main(resolve_overrides(list(arguments)), prog_name=name)
    configure_logging()
    try:
        tool = load_tool(name)
    except ModuleNotFoundError as error:
        sys.exit(
            f"Error: the step {name} needs {error.name}, which is not installed. "
            "Install the extras that the recipe's --help names."
        )
    tool(arguments, prog_name=name)


if __name__ == "__main__":
    run_step(*sys.argv[1:])
