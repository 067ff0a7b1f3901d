"""Checks that apply to every command line, before the command starts.

They rely on the commands' own parameters, so a new command needs no code here: its
outputs are ``--out`` and ``--out-dir``, and its other paths are inputs.
"""

import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click

from lwrnnlm_plugin.core.errors import LwrnnlmError

_OUTPUT_PARAMETERS = ("out", "out_dir", "cache_dir")


class CommandLine(NamedTuple):
    """One command's arguments, parsed but not converted.

    Attributes:
        context: The command's context. No callback has run in it.
        values: All values of each parameter that was given, by its name.
        remainder: For a group, the subcommand's name and arguments.
    """

    context: click.Context
    values: dict[str, list[Any]]
    remainder: list[str]


def parse_command_line(context: click.Context, arguments: list[str]) -> CommandLine:
    """Parses with click's own parser, but keeps every value of a repeated option."""
    command = copy.copy(context.command)
    command.params = [copy.copy(parameter) for parameter in command.params]
    for parameter in command.params:
        if isinstance(parameter, click.Option) and not parameter.count:
            parameter.multiple = True
    try:
        parsed, remainder, _ = command.make_parser(context).parse_args(list(arguments))
    except click.UsageError:
        # The command reports this itself when it parses the same arguments.
        return CommandLine(context, {}, [])
    help_option = command.get_help_option(context)
    if help_option and help_option.name in parsed:
        return CommandLine(context, {}, [])
    values = {
        name: [value] if isinstance(value, str) else list(value)
        for name, value in parsed.items()
        if isinstance(value, str | list | tuple)
    }
    return CommandLine(context, values, remainder)


def check_repeated_options(line: CommandLine) -> None:
    """Refuses different values for an option that would keep only the last one."""
    for option in line.context.command.params:
        if not isinstance(option, click.Option) or option.multiple:
            continue
        first, *others = line.values.get(option.name or "") or [None]
        if not (different := [value for value in others if value != first]):
            continue
        if option.secondary_opts:
            conflict = f"{option.opts[0]} and {option.secondary_opts[0]} are both given"
        else:
            conflict = (
                f"{option.opts[0]} takes one value, but got {first!r} and "
                f"{different[0]!r}"
            )
        raise click.UsageError(f"{conflict}. Give only one of them.", line.context)


def _list_inputs(line: CommandLine) -> Iterator[str]:
    for parameter in line.context.command.params:
        metavar = parameter.metavar or ""
        is_path = isinstance(parameter.type, click.Path) or "MODEL" in metavar
        if parameter.name in _OUTPUT_PARAMETERS or not (is_path or "NAME=" in metavar):
            continue
        for value in line.values.get(parameter.name or "", ()):
            # `decode --tune-on dev` may name a set, and ./dev may be its output.
            if not metavar.startswith("NAME|") or "=" in value or os.sep in value:
                yield value
    if line.context.command.name == "report":
        for directory in line.values.get("folder", ()):
            for system in line.values.get("systems", ()):
                # Without weights.json, results.json can be an earlier report's.
                if Path(directory, system, "weights.json").exists():
                    yield os.path.join(directory, system, "results.json")


def _get_sets(line: CommandLine, parameter_name: str) -> dict[str, Path]:
    from lwrnnlm_plugin.experiments.set_names import parse_named_sets

    try:
        return parse_named_sets(line.values.get(parameter_name, ()))
    except LwrnnlmError:
        # The command reports this itself.
        return {}


def _list_speech_results(sets: dict[str, Path]) -> Iterator[str]:
    for name, path in sets.items():
        yield f"{name}/hyp.txt"
        if (path / "text").is_file():
            yield f"{name}/ref.txt"


def _list_results(line: CommandLine) -> Iterator[str]:
    """Yields files that a long-running command is certain to write in ``--out-dir``.

    Any other file is checked when it is written, and a refusal is then rolled back.
    """
    command_name = line.context.command.name
    if command_name in ("rescore", "rescore-lattices"):
        yield from ("results.json", "weights.json")
        sets = _get_sets(line, "nbest") | _get_sets(line, "lattices")
        yield from (f"{name}/hyp.txt" for name in sets)
    elif command_name == "decode":
        yield "first-pass.json"
        yield from _list_speech_results(sets := _get_sets(line, "speech"))
        if "graph" in line.values and all(line.values.get("store_lattices", ())):
            yield from (f"{name}/lattices.npz" for name in sets)
    elif command_name == "fuse":
        yield "results.json"
        names = list(_list_speech_results(_get_sets(line, "speech")))
        for system in _get_sets(line, "lms"):
            yield from (f"{system}/{name}" for name in names)


def _check_outputs(root: click.Context, line: CommandLine) -> None:
    from lwrnnlm_plugin.core import inputs, outputs
    from lwrnnlm_plugin.core.ownership import find_model_files

    for directory in line.values.get("out_dir", ()):
        # This comes before inputs are protected: `--weights D/weights.json --out-dir D`
        # is valid, because the same content is not written again.
        outputs.check_output_files(
            Path(directory) / name for name in _list_results(line)
        )
    root.with_resource(inputs.protect_inputs(_list_inputs(line)))
    for path in line.values.get("out", ()):
        if os.path.isfile(path):
            outputs.check_standalone_file(path)
        elif find_model_files(Path(path)):
            outputs.check_model_directory(path)


def guard_command(
    parent: click.Context, command: click.Command, arguments: list[str]
) -> None:
    """Checks a subcommand's arguments, and protects its inputs until it ends."""
    context = click.Context(command, parent, command.name)
    line = parse_command_line(context, arguments)
    check_repeated_options(line)
    if isinstance(command, click.Group):
        name, *remainder = line.remainder or [""]
        if subcommand := command.get_command(context, name):
            guard_command(context, subcommand, remainder)
    elif line.values.keys() & _OUTPUT_PARAMETERS:
        _check_outputs(parent.find_root(), line)
