"""Translating the parameter names in library messages into command-line options.

Library messages write a parameter in backticks, as `hidden_size` or `device="cpu"`.
"""

import re

import click

_PARAMETER = re.compile(r"""`([a-z][a-z0-9_]*)(?:=["']?([^`"']*)["']?)?`""")
# Options whose name is not the parameter's name with hyphens.
_RENAMED_PARAMETERS = {
    "ignore_scores": "--ignore-score",
    "input": "--model-input",
    "layout": "--format",
    "length_bonuses": "--length-bonus",
    "lm_scales": "--lm-scale",
    "lms": "--lm",
    "max_size": "--vocab-size",
    "sets": "--set",
    "subtract_scales": "--subtract-scale",
    "systems": "--system",
    "subtract": "--subtract-lm",
}


def collect_options(command: click.Command) -> dict[str, click.Option]:
    """Returns the options of a command and its subcommands, by each of their flags."""
    commands = [command, *getattr(command, "commands", {}).values()]
    return {
        flag: parameter
        for each in commands
        for parameter in each.params
        if isinstance(parameter, click.Option)
        for flag in parameter.opts
    }


def translate_parameters(message: str, options: dict[str, click.Option]) -> str:
    """Replaces the parameters in ``message`` by their flags among ``options``."""

    def format_option(match: re.Match[str]) -> str:
        name, value = match.groups()
        flag = f"--{name.replace('_', '-')}"
        flag = flag if flag in options else _RENAMED_PARAMETERS.get(name, flag)
        if flag not in options:
            return match[0]
        if value == "False" and options[flag].secondary_opts:
            return options[flag].secondary_opts[0]
        return flag if value in (None, "True") else f"{flag} {value}"

    return _PARAMETER.sub(format_option, message)
