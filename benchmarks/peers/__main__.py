"""Times each step beside its peer, and prints a Markdown table.

PATTERNS choose rows by name, as in 'count/*' or '*/ja/*'. Finished rows are kept in
the work directory, and a later run prints them without timing them again.
"""

import json
import os
import shutil
import sys
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path

import click
import table
from harness import HERE, Bench, MissingError, Row, RowError

_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)
_DIRECTORY = click.Path(file_okay=False, resolve_path=True, path_type=Path)


def _chosen_rows(patterns: tuple[str, ...]) -> list[Row]:
    modules = [import_module(file.stem) for file in sorted(HERE.glob("[a-z]*.py"))]
    rows = [row for x in modules if hasattr(x, "rows") for row in x.rows()]
    for pattern in patterns:
        if not any(fnmatchcase(row.name, pattern) for row in rows):
            raise click.UsageError(f"No row is named {pattern!r}. See --list '*'.")
    if not patterns:
        return [row for row in rows if row.default]
    return [row for row in rows if any(fnmatchcase(row.name, x) for x in patterns)]


def _keep_to_one_text(bench: Bench) -> None:
    """Refuses to mix figures of two texts in one work directory."""
    for language, path in bench.texts.items():
        record, name = (
            bench.work / f"{language}.source",
            f"{path} {path.stat().st_size}",
        )
        if record.exists() and record.read_text() != name:
            raise click.UsageError(
                f"{bench.work} holds another text than {path}. Give a new --work."
            )
        record.write_text(name)


def _figures(bench: Bench, row: Row, redo: bool) -> table.Figures:
    file = bench.work / "rows" / f"{row.name.replace('/', '_')}.json"
    if redo:
        file.unlink(missing_ok=True)
    if not file.exists():
        click.echo(row.name, err=True)
        bench.scratch.mkdir(exist_ok=True)
        try:
            figures = table.figures_of(row.measure(bench))
            (bench.scratch / file.name).write_text(json.dumps(figures))
            (bench.scratch / file.name).replace(file)
        except MissingError as error:
            figures = {"note": f"Not run: {error}"}
        except RowError as error:
            figures = {"note": f"**Failed**: {error}", "failed": True}
        finally:
            shutil.rmtree(bench.scratch)
        click.echo(f"  {table.line(row, figures)}", err=True)
        if row.target and "ours" in figures:
            click.echo(f"  The target is {row.target:.3g}×.", err=True)
        return figures
    return json.loads(file.read_text())


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("patterns", nargs=-1)
@click.option("--english", type=_FILE, help="Text, a sentence a line.")
@click.option("--japanese", type=_FILE, help="Likewise, with spaces between words.")
@click.option("--lists", type=_FILE, help="English 1000-best lists, as JSON Lines.")
@click.option(
    "--peers", type=_DIRECTORY, multiple=True, help="Searched before the PATH."
)
@click.option(
    "--work", type=_DIRECTORY, default="exp/peers", help="For inputs and rows."
)
@click.option("--redo", is_flag=True, help="Time the chosen rows again.")
@click.option("--repeats", type=click.IntRange(min=1), default=3, help="Of short runs.")
@click.option("--list", "only_list", is_flag=True, help="Only name the chosen rows.")
def main(
    patterns: tuple[str, ...],
    english: Path | None,
    japanese: Path | None,
    lists: Path | None,
    peers: tuple[Path, ...],
    work: Path,
    redo: bool,
    repeats: int,
    only_list: bool,
) -> None:
    rows = _chosen_rows(patterns)
    if only_list:
        click.echo("\n".join(row.name for row in rows))
        return
    os.environ["PATH"] = os.pathsep.join([*map(str, peers), *os.get_exec_path()])
    given = {"en": english, "ja": japanese, "lists": lists}
    # An installed package has its bytecode, as the peers' libraries do.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    texts = {name: x for name, x in given.items() if x}
    bench = Bench(work, texts, repeats)
    (work / "rows").mkdir(parents=True, exist_ok=True)
    _keep_to_one_text(bench)
    finished = [(row, _figures(bench, row, redo)) for row in rows]
    click.echo(table.markdown(finished))
    sys.exit(any("failed" in figures for _, figures in finished))


if __name__ == "__main__":
    main(prog_name="python benchmarks/peers")
