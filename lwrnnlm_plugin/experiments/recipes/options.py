"""Declaring recipe options, and reading them from a command line or a shell file."""

import os
import re
import shlex
import subprocess
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lwrnnlm_plugin.core.errors import LwrnnlmError

BOOLEANS = ("true", "false")
HELP_WIDTH = 88
_HELP_INDENT = 23

# An option's attribute name and one value.
Assignment = tuple[str, str]


class UsageError(LwrnnlmError):
    """An invalid option or combination of options. The exit status is 2."""


@dataclass(frozen=True)
class Option:
    """An option ``--some-name VALUE``, which sets the attribute ``some_name``.

    Attributes:
        metavar: The value's name in the help.
        help: The description. Without one, only a ``--config`` file sets the option.
        default: An empty string leaves the value to the preset. An option with an
            integer default is converted, and one with a tuple may be repeated.
        choices: The allowed values, if they are limited.
        is_path: Whether the value must be an existing path.
    """

    metavar: str
    help: str = ""
    default: str | int | tuple[()] = ""
    choices: tuple[str, ...] = ()
    is_path: bool = False


def declare_option(*arguments: Any, **keywords: Any) -> Any:
    """Returns an :class:`Option`, typed so that its attribute has the value's type."""
    return Option(*arguments, **keywords)


def format_flag(name: str) -> str:
    """Returns the command-line flag of the attribute ``name``."""
    return f"--{name.replace('_', '-')}"


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    """Raises :class:`UsageError` unless ``value`` is one of ``choices``."""
    if value not in choices:
        raise UsageError(
            f"{format_flag(name)} is {value!r}; use one of: {' '.join(choices)}."
        )


def check_exists(path: str) -> None:
    """Raises :class:`UsageError` unless ``path`` exists."""
    if not os.path.exists(path):
        raise UsageError(f"{path} does not exist. Check the path.")


def parse_integer(name: str, value: str, minimum: int | None = None) -> int:
    """Converts the value of the option ``name``, or raises :class:`UsageError`."""
    if re.fullmatch("-?[0-9]+", value) and (minimum is None or int(value) >= minimum):
        return int(value)
    limit = "" if minimum is None else f" of at least {minimum}"
    raise UsageError(
        f"{format_flag(name)} is {value!r}, but must be an integer{limit}."
    )


def parse_arguments(arguments: Sequence[str], names: Iterable[str]) -> list[Assignment]:
    """Parses pairs ``--some-name VALUE``, as icefall's ``parse_options.sh`` does."""
    names_by_flag = {format_flag(name): name for name in names}
    assignments = []
    for index in range(0, len(arguments), 2):
        flag, *values = arguments[index : index + 2]
        if flag not in names_by_flag:
            raise UsageError(
                f"there is no option {flag}. Write options as --name VALUE; --help "
                "lists them."
            )
        if not values:
            raise UsageError(f"{flag} needs a value.")
        assignments.append((names_by_flag[flag], values[0]))
    return assignments


def convert_values(
    assignments: Sequence[Assignment], options: Mapping[str, Option]
) -> dict[str, Any]:
    """Returns every option's checked value. Of a single-valued one, the last counts."""
    converted: dict[str, Any] = {}
    for name, option in options.items():
        is_repeatable = isinstance(option.default, tuple)
        values = [value for key, value in assignments if key == name]
        for value in values if is_repeatable else values[-1:]:
            if option.choices and value != option.default:
                check_choice(name, value, option.choices)
            if option.is_path and value != option.default:
                check_exists(value)
        if is_repeatable:
            converted[name] = values
        elif values and isinstance(option.default, int):
            converted[name] = parse_integer(name, values[-1])
        else:
            converted[name] = values[-1] if values else option.default
    return converted


def read_config_files(
    paths: Sequence[str], options: Mapping[str, Option], recipe_directory: str
) -> tuple[list[Assignment], dict[str, str]]:
    """Sources shell files in bash, with a variable for each of ``options``.

    Args:
        paths: The files, in order.
        options: The recipe's options. Each variable starts at its option's default.
        recipe_directory: The value of the variable ``here``.

    Returns:
        The options that the files change, and the environment variables that they
        change. ``PYTHON`` counts as an environment variable even if not exported.
    """
    for path in paths:
        check_exists(path)
    script = ["set -euo pipefail", "export PYTHON"]
    script.append(f"here={shlex.quote(recipe_directory)}")
    for name, option in options.items():
        default = "()" if option.default == () else shlex.quote(str(option.default))
        script.append(f"{name}={default}")
    # Three sections of NUL-terminated NAME=VALUE entries, separated by empty entries.
    script.append(r"env -0; printf '\0'")
    script += [f"source {shlex.quote(os.path.abspath(path))} >&2" for path in paths]
    script.append(r"env -0; printf '\0'")
    entries = " ".join(f'"${{{name}[@]/#/{name}=}}"' for name in options)
    script.append(rf"printf '%s\0' {entries}")
    result = subprocess.run(["bash", "-c", "\n".join(script)], stdout=subprocess.PIPE)
    sections = os.fsdecode(result.stdout).removesuffix("\0").split("\0\0")
    if result.returncode or len(sections) != 3:
        raise UsageError(
            f"bash stopped while sourcing --config {', '.join(paths)}. Correct the "
            "file, and save it with Unix line endings."
        )
    before, after, variables = (
        [entry.partition("=")[::2] for entry in section.split("\0")]
        for section in sections
    )
    assignments = [
        (name, value.removesuffix("\r"))
        for name, value in variables
        if value != str(options[name].default)
    ]
    return assignments, {
        key: value for key, value in after if (key, value) not in before
    }


def format_entry(term: str, description: str) -> str:
    """Formats one entry of a two-column list in the help."""
    indent = " " * _HELP_INDENT
    head = f"  {term} ".ljust(_HELP_INDENT)
    lines = textwrap.wrap(
        description, HELP_WIDTH - _HELP_INDENT, break_on_hyphens=False
    )
    separator = f"\n{indent}"
    if len(head) > _HELP_INDENT:
        head = head.rstrip() + separator
    return head + separator.join(lines)


def format_options(options: Mapping[str, Option]) -> str:
    """Formats the help of those ``options`` that have any."""
    return "\n".join(
        format_entry(
            f"{format_flag(name)} {option.metavar}",
            option.help + (f" Default: {option.default}." if option.default else ""),
        )
        for name, option in options.items()
        if option.help
    )
