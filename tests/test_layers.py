"""Imports go one way, and each outside library has one home."""

import ast
import tomllib
from importlib.util import resolve_name

import pytest
from helpers import ROOT

LAYERS = """
    errors limits progress graph ops formats runtime libraries shapes frontends kernels passes
    autodiff backends verify pipeline reports driver api cli
""".split()
HOMES = {"onnxruntime": "runtime", "click": "cli", "rich": "cli"}
SOURCES = [*(ROOT / "graphpass").rglob("*.py"), *(ROOT / "cli").glob("*.py")]


def imports_of(text, package):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def package_of(path):
    folders = path.parent.relative_to(ROOT).parts
    return ".".join(folders if folders[0] == "graphpass" else ("graphpass", *folders))


def test_relative_imports_are_seen():
    found = imports_of("from . import edit\nfrom ..api.dump import dump", "graphpass.graph")
    assert list(found) == ["graphpass.graph.edit", "graphpass.api.dump.dump"]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_only_from_earlier_layers(layer):
    later = LAYERS[LAYERS.index(layer) + 1 :]
    for path in SOURCES:
        if layer in path.relative_to(ROOT).with_suffix("").parts[:2]:
            for name in imports_of(path.read_text(), package_of(path)):
                package, _, rest = name.partition(".")
                assert package != "graphpass" or rest.partition(".")[0] not in later, (path, name)
                assert HOMES.get(package, layer) == layer, (path, name)


@pytest.mark.parametrize("layer", ["verify", "reports", "driver", "api", "cli"])
def test_only_the_pipeline_names_a_back_end(layer):
    for path in SOURCES:
        if layer in path.relative_to(ROOT).parts[:2]:
            for name in imports_of(path.read_text(), package_of(path)):
                assert not name.startswith("graphpass.backends"), (path, name)


def test_every_package_is_a_layer_and_goes_into_the_wheel():
    folders = {path.parent.relative_to(ROOT).parts for path in SOURCES} - {("cli",)}
    assert {parts[1] for parts in folders if parts[1:]} <= set(LAYERS)
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {".".join(parts) for parts in folders} | {"graphpass.cli"}
