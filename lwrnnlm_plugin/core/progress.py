"""Progress bars and messages, all on standard error."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

log = logging.getLogger("lwrnnlm")
_LOG_INTERVAL_SECONDS = 30.0


def _create_bar(is_terminal: bool, **settings: Any) -> Any:
    from tqdm import tqdm

    class LogFileBar(tqdm):
        """Prints whole lines, which are never redrawn or erased."""

        def display(self, msg: str | None = None, pos: int | None = None) -> bool:
            if msg is None:
                print(self, file=sys.stderr, flush=True)
            return False

    return (tqdm if is_terminal else LogFileBar)(
        ncols=None if is_terminal else 0, leave=False, **settings
    )


class Progress:
    """A tqdm bar that is created after its delay, so short runs never import tqdm."""

    def __init__(self, items: Iterable[Any], label: str, unit: str, total: int | None):
        self._items, self._is_terminal = items, sys.stderr.isatty()
        self._interval = 1 if self._is_terminal else _LOG_INTERVAL_SECONDS
        self._settings = {"desc": label, "unit": unit, "total": total}
        self._is_scaled = total is not None and total >= 10_000
        self._start_time, self._count = time.time(), 0
        self._bar: Any = None

    def update(self, count: int = 1) -> None:
        """Adds finished items."""
        self._count += count
        if self._bar is None and time.time() - self._start_time >= self._interval:
            self._bar = _create_bar(
                self._is_terminal,
                unit_scale=self._is_scaled,
                delay=self._interval,
                mininterval=self._interval,
                maxinterval=2 * self._interval,
                **self._settings,
            )
            self._bar.start_t = self._bar.last_print_t = self._start_time
        if self._bar is not None:
            self._bar.update(self._count - self._bar.n)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def __iter__(self) -> Iterator[Any]:
        with self:
            for item in self._items:
                yield item
                self.update()


def track_progress(
    items: Iterable[Any] | None, label: str, unit: str = "it", total: int | None = None
) -> Progress:
    """Returns a bar that appears after a second, or every 30 seconds in a log file."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    return Progress(() if items is None else items, label, unit, total)


class _StderrHandler(logging.Handler):
    """Prints messages above any progress bars."""

    def __init__(self, translate: Callable[[str], str]) -> None:
        super().__init__()
        self._translate = translate

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm_module = sys.modules.get("tqdm") if sys.stderr.isatty() else None
        write: Any = tqdm_module.tqdm.write if tqdm_module else print
        write(prefix + self._translate(record.getMessage()), file=sys.stderr)


def configure_logging(
    level: int = logging.INFO, translate: Callable[[str], str] = str
) -> None:
    """Prints the package's messages of at least ``level``, after ``translate``."""
    log.handlers = [_StderrHandler(translate)]
    log.setLevel(level)
