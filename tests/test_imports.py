"""No module imports itself by way of others.

import-linter compares siblings only, so it misses a circle through a package's `__init__.py`.
"""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest


def imports_in(top):
    """What each module of a package imports, also within functions and for type checking."""
    paths = {
        ".".join(path.relative_to(top.parent).with_suffix("").parts): path
        for path in top.rglob("*.py")
    }
    graph = {name.removesuffix(".__init__"): set() for name in paths}
    for name, path in paths.items():
        imported = graph[name.removesuffix(".__init__")]
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                dotted = (f"{base}.{alias.name}" for alias in node.names)
                imported.update(module if module in graph else base for module in dotted)
    return graph


def test_the_package_has_no_import_circle():
    graph = imports_in(Path(__file__).parents[1] / "ckptd")
    assert "ckptd.cli.demo_run" in graph["ckptd.cli.demo"]
    TopologicalSorter(graph).prepare()


def test_a_lazy_import_of_a_parent_counts(tmp_path):
    (top := tmp_path / "top").mkdir()
    (top / "__init__.py").write_text("from top import child\nmain = 1\n")
    (top / "child.py").write_text("def run():\n    from . import main\n")
    with pytest.raises(CycleError):
        TopologicalSorter(imports_in(top)).prepare()
