"""Timing programs in fresh processes.

A group of rows is any file of this directory that has a function ``rows``::

    def rows() -> Iterator[Row]:
        yield Row("sort/en/1M", "sort", 2, partial(sorting, language="en"))

    def sorting(bench: Bench, language: str) -> Result:
        text = corpora.text(bench, language, "1M")
        peer = bench.run(bench.program("sort"), text)
        ours = bench.call(our_sort, str(text))
        agree(ours.value == peer.output, "the orders differ")
        return Result(ours, peer, "same order")

Such files import heavy libraries only inside the functions that need them.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
LWRNNLM = (sys.executable, "-m", "lwrnnlm_plugin")
# A command is run again only while its runs have taken less than this in all.
_REPEAT_BUDGET_SECONDS = 4.0
_CALL = """
import json, sys
sys.path.insert(0, {directory!r})
from {module} import {function} as function
print("\\n" + json.dumps(function(*json.loads(sys.argv[1]))))
"""


class MissingError(Exception):
    """A peer or an input that a row needs is not here."""


class RowError(Exception):
    """A program failed, or the two sides' results differ."""


@dataclass(frozen=True)
class Cost:
    """What one side of a row took.

    Attributes:
        wall: Seconds on the clock.
        cpu: Seconds of all its threads and processes, if known.
        megabytes: The peak resident memory of its largest process, if known.
        output: What it printed.
        messages: What it printed to standard error.
        value: What the function returned, after :meth:`Bench.call`.
    """

    wall: float
    cpu: float | None = None
    megabytes: float | None = None
    output: str = ""
    messages: str = ""
    value: Any = None

    def only(self, seconds: float) -> "Cost":
        """Returns the cost of a part that the process timed itself."""
        return replace(self, wall=seconds, cpu=None)


@dataclass(frozen=True)
class Result:
    """Both sides of a row, and a few words on how their results compare."""

    ours: Cost
    peer: Cost
    note: str


@dataclass(frozen=True)
class Row:
    """One comparison.

    Attributes:
        name: Such as ``count/en/7M/3-gram``. Patterns choose rows by it.
        peer: What the table calls the other side.
        target: The peer's time over ours that is aimed at, if any.
        measure: Runs both sides, and checks that they agree.
        default: Whether the row runs when no pattern is given.
    """

    name: str
    peer: str
    target: float | None
    measure: Callable[["Bench"], Result]
    default: bool = True


def with_defaults(rows: Iterable[Row], patterns: str) -> Iterator[Row]:
    """Yields the rows, of which those that match a pattern run by default."""
    for row in rows:
        matches = (fnmatchcase(row.name, pattern) for pattern in patterns.split())
        yield replace(row, default=any(matches))


def agree(condition: bool, difference: str) -> None:
    """Fails the row unless ``condition`` holds."""
    if not condition:
        raise RowError(f"the results disagree: {difference}")


@dataclass(frozen=True)
class Bench:
    """What rows work with.

    Attributes:
        work: Keeps inputs and finished rows.
        texts: The user's text for each language, ``"en"`` or ``"ja"``.
        repeats: The most runs of a short command. The fastest counts.
    """

    work: Path
    texts: dict[str, Path]
    repeats: int

    @property
    def scratch(self) -> Path:
        """A directory that is emptied after each row."""
        return self.work / f"scratch-{os.getpid()}"

    def program(self, name: str) -> str:
        """Returns the path of a peer's program."""
        if not (path := shutil.which(name)):
            raise MissingError(f"{name} is neither in --peers nor on the PATH")
        return path

    def need_modules(self, *names: str) -> None:
        """Skips the row unless these Python modules are installed."""
        for name in names:
            if not find_spec(name):
                raise MissingError(f"the Python module {name} is not installed")

    def cached(self, name: str, make: Callable[[Path], object]) -> Path:
        """Returns an input file or directory, which ``make(path)`` writes only once."""
        path = self.work / "inputs" / name
        if not path.exists():
            print(f"  making {name}", file=sys.stderr)
            path.parent.mkdir(exist_ok=True)
            make(self.scratch / f"new-{name}")
            (self.scratch / f"new-{name}").rename(path)
        return path

    def run(
        self,
        *command: object,
        stdin: Path | None = None,
        env: dict[str, str] | None = None,
        once: bool = False,
    ) -> Cost:
        """Times a command, start-up included. ``env`` adds to the environment."""
        words = [str(word) for word in command]
        runs = [self._run(words, stdin, env or {})]
        while (
            not once
            and len(runs) < self.repeats
            and sum(run.wall for run in runs) < _REPEAT_BUDGET_SECONDS
        ):
            runs.append(self._run(words, stdin, env or {}))
        return min(runs, key=lambda run: run.wall)

    def _run(self, words: list[str], stdin: Path | None, env: dict[str, str]) -> Cost:
        report = self.scratch / "cost"
        with open(stdin or os.devnull, "rb") as source:
            done = subprocess.run(
                [sys.executable, "-IS", HERE / "stopwatch.py", report, *words],
                stdin=source,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                env=os.environ | env,
            )
        if done.returncode:
            print(done.stderr[-2000:], file=sys.stderr)
            raise RowError(f"{Path(words[0]).name} ended with status {done.returncode}")
        wall, cpu, megabytes = map(float, report.read_text().split())
        return Cost(wall, cpu, megabytes, done.stdout, done.stderr)

    def lwrnnlm(self, *arguments: object, **options: Any) -> Cost:
        """Times one of our commands. The options are those of :meth:`run`."""
        return self.run(*LWRNNLM, *arguments, **options)

    def python(self, code: str, *arguments: object, **options: Any) -> Cost:
        """Times a script, which finds the arguments in ``sys.argv[1:]``."""
        return self.run(sys.executable, "-c", code, *arguments, **options)

    def call(
        self, function: Callable[..., Any], *arguments: Any, **options: Any
    ) -> Cost:
        """Times a function of this directory. Arguments and result travel as JSON."""
        code = _CALL.format(
            directory=str(HERE), module=function.__module__, function=function.__name__
        )
        cost = self.python(code, json.dumps(arguments, default=str), **options)
        return replace(cost, value=json.loads(cost.output.splitlines()[-1]))

    def perplexity(self, model: Path, text: Path, *options: object) -> float:
        """Returns what ``lwrnnlm ppl`` says."""
        done = self.lwrnnlm("ppl", model, "--text", text, "--json", *options, once=True)
        return json.loads(done.output)["ppl"]
