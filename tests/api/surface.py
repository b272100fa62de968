"""Describes the public surface of the installed graphpass, as one fact to a line.

It uses only what is public, so that it runs against every release. A release stores its facts,
less those about names that the manual does not show:

    python tests/api/surface.py > tests/data/released/surface-N.txt
"""

import contextlib
import dataclasses
import enum
import inspect
import io
import json
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

import numpy as np
from graphpass.cli.main import cli, run

import graphpass

MODEL = """<ir_version: 10, opset_import: ["": 20]>
g (float[n,4] x) => (float[n,4] y) { t = Tanh (x) u = OP (t) y = Neg (u) }"""

PLUGIN = '''
from __future__ import annotations
import dataclasses, typing
import graphpass

@dataclasses.dataclass
class Probe(graphpass.Pass):
    """Uses all of the context, and changes the model if it is asked to."""

    whole: int = 1
    number: float | None = None
    text: typing.Optional[str] = None
    breaks: bool = False

    def run(self, context):
        node = next(iter(next(context.graphs())))
        seen = context.dtype(node.outputs[0]).name, context.shape(node.outputs[0])
        context.count(repr((self.whole, self.number, self.text, *seen)), 2)
        context.remark(node, context.model.graph.name)
        if self.breaks:
            node.op_type = "Sin"

PASSES = {"probe": Probe}
'''

CONFIG = """
version = 1
passes = ["cse", "dce"]
skip = "fold"
options = { batchmm = { min_side = 2 } }
plugins = ["plugin.py"]
target = "portable"
arch = ["baseline"]
shapes = { x = [1, "n"], z = "2x3" }
dims = { n = 2 }
weights = "weights.npz"
dtypes = { x = "float32" }
outputs = ["u"]
start-at = "t"
opset = 21
inputs = ["inputs.npz", "x=x.npy"]
seed = 3
provider = "cuda"
custom_ops = ["ops.so"]
check = false
strict = true
tf32 = true
library = false
tune = true
external-data = true
freeze-initializers = true
trust-dim-names = true
rtol = 0.5
atol = { y = 1, "*" = 2 }
"""

READING = "--shape x=1xn --dim n=2 --weights w.npz --dtype int64 --dtype x=float32"
RUNNING = "--inputs a.npz --inputs x=b.npy --seed 3 --provider cuda --tf32 --custom-ops ops.so"
PIPELINE = (
    "--passes cse --skip a,b --skip c --plugin p.py --target portable --outputs u --start-at t "
    "--freeze-initializers --trust-dim-names --opset 21"
)
BUILDING = f"{PIPELINE} {RUNNING} --no-library --arch avx2,baseline --no-check --strict"
CALLS = {
    "optimize": (
        "optimize m.txt -o out.onnx",
        f"{BUILDING} --format text --tune --external-data --rtol 1 --atol y=2 --reproducer r",
    ),
    "grad": ("grad m.txt --wrt x z -o out", BUILDING),
    "dump": ("dump m.txt --diff", f"{PIPELINE} --wrt x"),
    "check": ("check m.txt", f"{RUNNING} --golden g.npz --rtol y=1 --atol 2 --trust-library"),
    "save_golden": ("check m.txt --save-golden g.npz", "--inputs a.npz --seed 3"),
    "bench": ("bench m.txt", f"{RUNNING} --threads 2 --seconds 1 --no-by-op --trust-library"),
}
"""For each function: the command line that calls it, and flags for all of its keywords."""

REPORTS = [
    "optimize m.txt -o out.onnx --plugin plugin.py",
    "optimize m.txt -o out.onnx --plugin plugin.py --passes probe{breaks} --reproducer r",
    "check m.txt m.txt",
    "check m.txt other.txt",
    "bench m.txt --seconds 0",
    "grad m.txt --wrt x -o out --no-library",
    "optimize missing.onnx",
    "optimize m.txt --no-such-flag",
]
TABLES = {"ops_before", "ops_after", "ops", "counts", "shapes"}
"""The JSON objects whose keys come from the model."""


def facts():
    """Writes files into the working folder."""
    Path("m.txt").write_text(MODEL.replace("OP", "Exp"))
    Path("other.txt").write_text(MODEL.replace("OP", "Sin"))
    Path("plugin.py").write_text(PLUGIN)
    Path("config.toml").write_text(CONFIG)
    parts = (exports, results, flags, keywords, passes, reports, plugin_interface)
    return sorted({fact for part in parts for fact in part()})


def command(line):
    out = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(io.StringIO()):
        status = run(shlex.split(line))
    return status, out.buffer.getvalue().decode()


def exports():
    for name in graphpass.__all__:
        item = getattr(graphpass, name)
        yield f"export {name}"
        if not inspect.isclass(item):
            yield from signature(name, item)
            continue
        for base in (*(getattr(graphpass, other) for other in graphpass.__all__), Mapping):
            if inspect.isclass(base) and base is not item and issubclass(item, base):
                yield f"class {name} derives from {exported_name(base)}"
        if issubclass(item, enum.Enum):
            yield from (f"member {name}.{member.name} = {member.value}" for member in item)
        if dataclasses.is_dataclass(item):
            yield from (f"field {name}.{field.name}" for field in dataclasses.fields(item))
        for attribute, member in vars(item).items():
            if inspect.isfunction(member) and not attribute.startswith("_"):
                yield from signature(f"{name}.{attribute}", member)
    yield from signature("Executor", graphpass.Executor)
    yield f"a custom pass has to define {sorted(graphpass.Pass.__abstractmethods__)}"


def exported_name(kind):
    return next((n for n in graphpass.__all__ if getattr(graphpass, n) is kind), kind.__name__)


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    yield f"call {name} requires {[p.name for p in parameters if p.default is p.empty]}"
    for position, parameter in enumerate(parameters):
        if parameter.kind != parameter.KEYWORD_ONLY and parameter.name != "self":
            yield f"call {name} takes {parameter.name} at {position}"
        if parameter.default is not parameter.empty:
            default = "<function>" if callable(parameter.default) else repr(parameter.default)
            yield f"call {name} has {parameter.name}={default}"


def results():
    """Follows what the functions return, so that classes which are not exported count too."""
    executor = graphpass.Executor("m.txt")
    roots = {
        "optimize": graphpass.optimize("m.txt", "out.onnx", plugins=["plugin.py"]),
        "check": graphpass.check("m.txt", "other.txt"),
        "bench": graphpass.bench(["m.txt"], seconds=0),
        "grad": graphpass.grad("m.txt", "x", "out", library=False),
        "dump": list(graphpass.dump("m.txt", passes="dce")),
        "Executor": executor,
        "Executor.run": executor.run({"x": np.ones((2, 4), np.float32)}),
        "MismatchError": graphpass.MismatchError("", None, None, None),
    }
    for name, result in roots.items():
        yield from attributes(f"result {name}", result)


def attributes(path, item):
    if isinstance(item, list | tuple):
        for element in item:
            yield from attributes(path, element)
    elif type(item).__module__.startswith("graphpass") and not isinstance(item, enum.Enum):
        for name in set(dir(item)) - set(dir(Exception)):
            if not name.startswith("_"):
                yield f"{path}.{name}"
                yield from attributes(f"{path}.{name}", getattr(item, name))


def flags():
    for name, group in {"graphpass": cli, **cli.commands}.items():
        required = [p.opts[-1] for p in group.params if p.required and p.opts[0][0] == "-"]
        yield f"command {name} requires {sorted(required)}"
        arguments = [p for p in group.params if p.param_type_name == "argument"]
        for position, argument in enumerate(arguments):
            count = f"nargs={argument.nargs} required={argument.required}"
            yield f"command {name} argument {position} {count}"
        for option in (p for p in group.params if p.param_type_name == "option"):
            for flag in (*option.opts, *option.secondary_opts):
                yield f"command {name} {flag}{'' if option.is_flag else ' VALUE'}"
                if option.multiple:
                    yield f"command {name} {flag} repeats"
                for choice in getattr(option.type, "choices", ()):
                    yield f"command {name} {flag} {choice}"


def keywords():
    """Shows which keyword each flag and each config key sets, and to what."""
    for name, (line, more) in CALLS.items():
        parameters = inspect.signature(getattr(graphpass, name)).parameters
        for kind, extra in (("flags", f"{READING} {more}"), ("config", "--config config.toml")):
            with mock.patch.object(graphpass, name, side_effect=KeyboardInterrupt) as function:
                command(f"{line} {extra}")
            given = function.call_args.kwargs if function.called else {}
            for keyword, value in given.items():
                if keyword != "progress" and value != parameters[keyword].default:
                    yield f"{kind} of {name} set {keyword} = {json.dumps(value, default=str)}"


def passes():
    name = None
    for line in command("dump --passes --plugin plugin.py")[1].splitlines():
        if found := re.match(r"  (\S+)", line):
            name = found[1]
            yield f"pass {name}"
        elif found := re.match(r" +(\w+)=(\S*)", line):
            yield f"pass {name} option {found[1]}: {option_type(found[2])}"


def option_type(default):
    if default.startswith("<"):
        return default.strip("<>")
    return "bool" if default in ("True", "False") else type(json.loads(default)).__name__


def reports():
    for line in REPORTS:
        status, text = command(f"{line} --json -")
        yield f"exit {status}: {line}"
        if text:
            document = json.loads(text)
            title = f"json {document['command']} schema {document['schema']} exit {status}: "
            yield from json_keys(title, document)
    for error in (graphpass.InternalError("a fault"), KeyboardInterrupt()):
        with mock.patch.object(graphpass, "bench", side_effect=error):
            yield f"exit {command('bench m.txt')[0]}: {type(error).__name__}"


def json_keys(path, item):
    if isinstance(item, list):
        for element in item:
            yield from json_keys(path, element)
    elif isinstance(item, dict) and path.rpartition(".")[2] not in TABLES:
        for key, value in item.items():
            yield f"{path}.{key}"
            yield from json_keys(f"{path}.{key}", value)


def plugin_interface():
    pipeline = "probe{whole=2,number=0.5,text=a}"
    *_, last = graphpass.dump("m.txt", passes=pipeline, plugins=["plugin.py"])
    (remark,) = last.record.remarks
    yield f"plugin counts {last.record.counts}"
    yield f"plugin remarks {remark.op_type}: {remark.reason}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        sys.stdout.write("".join(f"{fact}\n" for fact in facts()))
