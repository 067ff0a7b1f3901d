"""The base class of all recipes, and the steps that their stages run."""

from __future__ import annotations

import inspect
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from lwrnnlm_plugin.experiments.recipes.options import (
    Assignment,
    Option,
    UsageError,
    convert_values,
    declare_option,
    format_entry,
    format_options,
    parse_integer,
)

if TYPE_CHECKING:
    from lwrnnlm_plugin.experiments.recipes.runner import StepRunner


class Step(NamedTuple):
    """A command that runs again only if its arguments or inputs have changed.

    Attributes:
        output: A path below the experiment directory that exists after the command.
        command: ``lwrnnlm`` or the name of a module in ``tools``, then its arguments.
        captures_stdout: Whether ``output`` is the command's standard output.
    """

    output: str
    command: Sequence[str]
    captures_stdout: bool = False


class Stage(NamedTuple):
    """A stage's title, and the method that runs its steps."""

    title: str
    run: Callable[[], None]


def create_step(output: str, *command: str) -> Step:
    """Returns the step that runs ``command`` with ``--out output``."""
    return Step(output, [*command, "--out", output])


def repeat_option(flag: str, values: Iterable[str]) -> list[str]:
    """Returns ``flag`` and one of ``values`` in turn, for each value."""
    return [argument for value in values for argument in (flag, value)]


def log_event(message: str) -> None:
    """Prints ``message`` on standard error, after the time of day."""
    sys.stderr.write(f"{time.strftime('%H:%M:%S')} {message}\n")


class Recipe:
    """Options and numbered stages. A subclass's docstring heads its ``--help``.

    Paths are strings, so that commands get them as the user wrote them.

    Attributes:
        extras: The extras of ``setup.cfg`` that the recipe needs.
        needs_k2: Whether the selected stages import k2.
        job_megabytes: The peak memory of one job, which limits the default ``--nj``.
        environment: Environment variables for all steps.
        runner: Runs the steps. It is set before the first stage.
    """

    option_heading: ClassVar[str] = "General options"
    extras: str
    needs_k2 = False
    job_megabytes = 1000
    runner: StepRunner

    stage: int = declare_option("N", "The first stage to run.", 0)
    stop_stage: int = declare_option("N", "The last stage to run.", 11)
    exp_dir: str = declare_option("DIR", "The directory for all outputs.")
    nj: str = declare_option(
        "N",
        "The number of parallel jobs. Default: one for each core, as far as they fit "
        "in memory.",
    )
    config: list[str] = declare_option(
        "FILE", "A shell file that sets options, with _ for -: stop_stage=3.", ()
    )
    device: str = declare_option("NAME")

    def __init__(self, assignments: Sequence[Assignment], exp_root: str) -> None:
        """Checks the options, and completes them from the preset.

        Args:
            assignments: The options that the user gave.
            exp_root: The default experiment directory, or its parent if the recipe has
                several presets.

        Raises:
            UsageError: If an option or a combination of options is invalid.
        """
        options = self.get_options()
        vars(self).update(convert_values(assignments, options))
        if self.nj:
            parse_integer("nj", self.nj, minimum=1)
        if not re.fullmatch("(cpu|cuda(:[0-9]+)?)?", self.device):
            raise UsageError(f"--device is {self.device!r}; use cpu, cuda or cuda:N.")
        self.environment = {"TOKENIZERS_PARALLELISM": "false"}
        if self.device:
            self.environment["LWRNNLM_DEVICE"] = self.device
        self.input_paths = {
            value for name, value in assignments if options[name].is_path
        }
        self.configure(exp_root)

    @classmethod
    def get_options(cls) -> dict[str, Option]:
        """Returns the options of the class and its bases, by attribute name."""
        return dict(inspect.getmembers(cls, lambda value: isinstance(value, Option)))

    @classmethod
    def format_help(cls) -> str:
        """Returns the text of ``--help``."""
        stages = cls.__new__(cls).list_stages()
        sections = [
            inspect.cleandoc(cls.__doc__ or ""),
            "Stages (a step runs again only if its inputs or settings have changed):\n"
            + "\n".join(
                format_entry(str(number), stage.title)
                for number, stage in enumerate(stages)
            ),
        ]
        remaining = cls.get_options()
        for base in cls.__mro__:
            options = {
                name: remaining.pop(name) for name in vars(base) if name in remaining
            }
            if text := format_options(options):
                sections.append(
                    f"{vars(base).get('option_heading', 'Options')}:\n{text}"
                )
        sections.append(f"Extras that it needs, and run.sh installs: {cls.extras}")
        return "\n\n".join(sections)

    def configure(self, exp_root: str) -> None:
        """Applies the preset, and refuses invalid combinations of options."""
        raise NotImplementedError

    def list_stages(self) -> list[Stage]:
        """Returns the stages, which are numbered from 0 whatever the options are."""
        raise NotImplementedError

    def check_earlier_stages(self) -> None:
        """Refuses a ``--stage`` whose inputs have not been prepared."""

    def set_defaults(self, **defaults: str | int) -> None:
        """Sets each of the named options that has no value yet."""
        for name, value in defaults.items():
            if getattr(self, name) == "":
                setattr(self, name, str(value))

    def includes_stage(self, number: int) -> bool:
        """Returns whether ``number`` is between ``--stage`` and ``--stop-stage``."""
        return self.stage <= number <= self.stop_stage

    def get_setup_arguments(self) -> list[str]:
        """Returns the arguments with which ``local/setup.sh`` installs the extras."""
        device = self.device or os.environ.get("LWRNNLM_DEVICE") or "cpu"
        extras = self.extras if device == "cpu" else f"{self.extras},torch"
        return ["--k2", extras] if self.needs_k2 else [extras]
