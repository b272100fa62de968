"""The table of settings agrees with the functions, the commands and the manual."""

import inspect
from pathlib import Path

import pytest
from graphpass.cli.main import cli
from helpers import ROOT, SAMPLES
from helpers import run_in_process as run

import graphpass
from graphpass.api.commands import Keywords
from graphpass.driver.settings import TABLE, Settings, rows_of, settings_from
from graphpass.pipeline.targets import TARGETS

FUNCTIONS = ["optimize", "grad", "dump", "check", "save_golden", "bench"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_the_keywords_and_defaults_of_its_rows(name):
    parameters = inspect.signature(getattr(graphpass, name)).parameters.values()
    settings = {p.name: p for p in parameters if p.kind == p.KEYWORD_ONLY or p.name in TABLE}
    assert settings.keys() == rows_of(name).keys()
    defaults = {key: p.default for key, p in settings.items() if p.default is not p.empty}
    assert settings_from(defaults) == Settings(strict=name == "check")


def test_every_keyword_has_a_type_and_only_its_functions_take_it():
    assert Keywords.__annotations__.keys() == TABLE.keys() - {"wrt"}
    with pytest.raises(TypeError, match="tune"):
        graphpass.dump(SAMPLES / "mlp.onnx", tune=True)


@pytest.mark.parametrize("name", cli.commands)
def test_a_command_has_the_flags_of_its_rows(name):
    flags = {flag: p.name for p in cli.commands[name].params for flag in p.opts}
    for keyword, row in rows_of(name).items():
        assert row.flag is None or (flags[row.flag] == keyword and row.help)


def test_the_choices_are_those_that_exist():
    assert TABLE["target"].choices == tuple(TARGETS) and TABLE["provider"].choices == (
        "cpu",
        "cuda",
    )
    assert {name for row in TABLE.values() for name in row.commands.split()} == set(FUNCTIONS)


def test_every_keyword_and_key_is_documented():
    for keyword in inspect.signature(graphpass.optimize).parameters:
        assert f" {keyword}: " in graphpass.optimize.__doc__
    manual = (ROOT / "docs" / "commands.md").read_text()
    for name, row in TABLE.items():
        assert not row.in_config or f"`{name.replace('_', '-')}`" in manual


def test_a_list_may_be_one_item_or_any_iterable():
    settings = settings_from({"skip": (n for n in ("a", "b")), "arch": "avx2", "inputs": {"x": 1}})
    assert (settings.skip, settings.arch, settings.inputs) == (("a", "b"), ("avx2",), ({"x": 1},))


def test_a_found_config_file_cannot_grant_trust():
    Path("graphpass.toml").write_text("trust-library = true\nthreads = 2\nseconds = 0")
    done = run("bench", SAMPLES / "mlp.onnx")
    assert done.returncode == 2 and "has to be named" in done.err
    assert "2 threads" in run("bench", SAMPLES / "mlp.onnx", "--config", "graphpass.toml").out
