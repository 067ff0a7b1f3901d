"""The package's modules form no import cycle. setup.cfg holds the levels."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import lwrnnlm_plugin

ROOT = Path(lwrnnlm_plugin.__file__).parent


def iterate_imports(node):
    """Yields every name imported at run time, function-level imports included."""
    if isinstance(node, ast.ImportFrom):
        yield node.module
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from iterate_imports(child)


def test_modules_sort_topologically():
    graph = {
        ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): set(
            iterate_imports(ast.parse(path.read_text("utf-8")))
        )
        for path in ROOT.rglob("*.py")
    }
    order = list(TopologicalSorter(graph).static_order())
    errors, main = (f"lwrnnlm_plugin.{name}" for name in ("core.errors", "cli.main"))
    assert order.index(errors) < order.index(main)
