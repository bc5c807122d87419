import ast
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import pyro_localw2

PACKAGE = Path(pyro_localw2.__file__).parent
LAYERS = ["data", "transport", "compiler", "dynamics", "model", "population", "samplers"]
LAYERS += ["likelihood", "infer", "analysis", "decisions", "formats", "baselines"]
LAYERS += ["regression", "problems", "library", "command"]
HELPERS = {"settings", "_kernels", "_kernel_cache", "_devices", "_files", "_process"}


def imports(paths):
    for path in paths:
        package = ".".join(path.parent.relative_to(PACKAGE.parent).parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_above_it(layer):
    names = [name.split(".") for name in imports((PACKAGE / layer).rglob("*.py"))]
    ours = {name[1] for name in names if name[0] == "pyro_localw2"}
    assert ours <= {*LAYERS[: LAYERS.index(layer) + 1], *HELPERS}
    assert layer not in LAYERS[:3] or not any(name[0] == "pyro" for name in names)
    assert not [
        x for x in names if x[0] == "pyro_localw2" and x[-1][0] == "_" and x[-1] not in HELPERS
    ]


def test_a_folder_can_be_taken_in_at_a_glance():
    folders = Counter(path.parent for path in PACKAGE.rglob("*.py"))
    assert {folder.name: count for folder, count in folders.items() if count > 18} == {}


def test_no_modules_import_each_other():
    """Also through a package, which stands for all that its ``__init__`` imports."""
    modules = {
        ".".join(x.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): x
        for x in PACKAGE.rglob("*.py")
    }
    graph = {
        module: {x if x in modules else x.rpartition(".")[0] for x in imports([path])} & {*modules}
        for module, path in modules.items()
    }
    assert "pyro_localw2.data" in graph["pyro_localw2.decisions.control"]
    TopologicalSorter(graph).prepare()  # raises on a cycle


def test_importing_loads_nothing_heavy():
    code = (
        "import sys, pyro; a = set(sys.modules); import pyro_localw2; print(*set(sys.modules) - a)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "pyro_localw2" in loaded
    heavy = {"numba", "llvmlite", "scipy", "pandas", "matplotlib", "ot", "torchsde", "joblib"}
    assert not heavy & set(loaded)
    assert not {"pyro_localw2.samplers", "pyro_localw2.regression"} & set(loaded)
