"""How long the command takes to start."""

from collections.abc import Iterator

from harness import Bench, Result, Row, agree


def _help(bench: Bench) -> Result:
    ours, peer = bench.lwrnnlm("--help"), bench.python("import click")
    agree("approximate" in ours.output, "the help lists no commands")
    return Result(ours, peer, "")


def rows() -> Iterator[Row]:
    yield Row("start/help", "`import click`", 0.8, _help)
