"""The root command, and the conversion of errors to messages."""

import errno
import gc
import io
import os
import sys
from functools import partial
from importlib import import_module
from typing import Any

import click

from lwrnnlm_plugin import __version__
from lwrnnlm_plugin.cli import guard
from lwrnnlm_plugin.cli.messages import collect_options, translate_parameters
from lwrnnlm_plugin.core.errors import LwrnnlmError, explain_missing_extra
from lwrnnlm_plugin.core.symbols import EXECUTOR_VARIABLE, EXECUTORS

_OPTIONS_KEY = "lwrnnlm.options"
# Each command is the function of that name in the given module of this package. Its
# summary is stored here, so that listing the commands imports none of them.
_COMMANDS = {
    "train": ("training", "Train an n-gram, a network, or an LW or LRN model."),
    "ppl": ("scoring", "Measure perplexity."),
    "score": ("scoring", "Print each line's log probability."),
    "inspect": ("inspection", "Show a model's settings, size or latent words."),
    "sample": ("deriving", "Generate text."),
    "approximate": ("deriving", "Approximate any model as an n-gram."),
    "mix": ("deriving", "Interpolate models."),
    "prune": ("deriving", "Prune an n-gram to a size."),
    "lang": ("graphs", "Build a lang directory in icefall's layout."),
    "compile": ("graphs", "Compile an n-gram into a decoding graph."),
    "decode": ("decoding", "Decode speech through a graph."),
    "nbest": ("lattices", "Extract N-best lists from lattices."),
    "rescore": ("rescoring", "Rescore N-best lists."),
    "rescore-lattices": ("lattices", "Rescore whole lattices."),
    "fuse": ("fusion", "Decode with an LM inside the beam search."),
    "train-las": ("fusion", "Train a small attention decoder, to compare fusions."),
    "wer": ("evaluation", "Count word and character errors."),
    "report": ("evaluation", "Tabulate perplexity and WER."),
    "export": ("exporting", "Write models for icefall and sherpa-onnx."),
    "doctor": ("doctor", "Check the installation."),
}


class Command(click.Command):
    """A command that reports input errors as messages, not tracebacks."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with explain_missing_extra("This command"):
                return super().invoke(ctx)
        except LwrnnlmError as error:
            message = translate_parameters(str(error), ctx.meta.get(_OPTIONS_KEY, {}))
            raise click.ClickException(message) from None
        except MemoryError:
            raise click.ClickException(
                "Out of memory. Use fewer --workers, less text or a smaller model."
            ) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = (
                "Free some space, and run this again"
                if is_disk_full
                else "Check the path"
            )
            raise click.ClickException(f"{error}. {remedy}.") from None


class _RootGroup(Command, click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:
            guard.check_repeated_options(guard.parse_command_line(ctx, args))
        return super().parse_args(ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, remainder = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            ctx.meta[_OPTIONS_KEY] = collect_options(command)
            guard.guard_command(ctx, command, remainder)
        return name, command, remainder

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def format_commands(
        self, ctx: click.Context, formatter: click.HelpFormatter
    ) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, entry[1]) for name, entry in _COMMANDS.items()])

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in _COMMANDS:
            return None
        module = import_module(f"{__package__}.{_COMMANDS[name][0]}")
        return getattr(module, name.replace("-", "_"))


@click.group(
    cls=_RootGroup,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(__version__)
@click.option(
    "--executor",
    type=click.Choice(EXECUTORS),
    help=f"Where independent jobs run.  [default: ${EXECUTOR_VARIABLE}, or local]",
)
def main(executor: str | None) -> None:
    """Latent words language models for k2 and icefall, from text to WER.

    MODEL is a model directory or an ARPA file. Progress goes to standard error.
    """
    from lwrnnlm_plugin.core.progress import configure_logging

    # At the default threshold, garbage collection takes a tenth of the import time.
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A character that the terminal cannot encode must not abort the command.
        sys.stdout.reconfigure(errors="backslashreplace")
    if executor:
        os.environ[EXECUTOR_VARIABLE] = executor
    options = click.get_current_context().meta.get(_OPTIONS_KEY, {})
    configure_logging(translate=partial(translate_parameters, options=options))
