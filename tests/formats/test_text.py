"""Text as people save it, text with mistakes in it, and text that is noise."""

import itertools
import os
import re
import textwrap
from pathlib import Path

import onnx
import pytest
from helpers import SAMPLES, parse
from helpers import run_in_process as run
from hypothesis import HealthCheck, given, settings, strategies

import graphpass
from graphpass.formats.text.decode import decode_text

TORCHSCRIPT = Path(__file__).parent.parent / "data" / "torchscript"
TEXTS = {
    "onnx": (SAMPLES / "lstm_cell.onnxtxt").read_text(),
    "torchscript": (TORCHSCRIPT / "lstm_cell.script.txt").read_text(),
}
SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "big-endian utf-16": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "utf-32 without a mark": lambda text: text.encode("utf-32-le"),
    "cp1252": lambda text: f"# größe, 5 €\n{text}".encode("cp1252"),
    "coloured utf-16": lambda text: f"\x1b[32m{text}\x1b[0m".encode("utf-16"),
    "tabs": lambda text: text.replace("  ", "\t").encode(),
    "trailing blanks": lambda text: (text.replace("\n", "  \n") + "\n\n").encode(),
    "comments": lambda text: f"# größe (x) {{\n{text}\n# end".encode(),
    "coloured": lambda text: re.sub("(?m)^.+$", "\x1b[1;32m\\g<0>\x1b[0m", text).encode(),
    "pasted": lambda text: re.sub("(?m)^", "\u00a0   ", text).encode(),
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("kind", TEXTS)
def test_as_people_save_it(kind, form):
    Path("clean").write_text(TEXTS[kind])
    Path("模型 é.dat").write_bytes(SAVED[form](TEXTS[kind]))
    Path("graphpass.toml").write_bytes(SAVED[form]('version = 1\n  passes = "decompose"\n'))
    clean = run("dump", "clean", "--no-config", "--passes", "decompose")
    assert clean.returncode == 0 and run("dump", "模型 é.dat", "--passes").out == clean.out


@pytest.mark.parametrize("end", ["", "\n"], ids=["one length", "the next"])
@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *((name, "cp1252") for name in ("größe", "année", "œuvre")),
        *itertools.product(("größe", "入力", "вход", "είσοδος", "مدخل"), ("utf-8", "utf-16-le")),
    ],
)
def test_a_name_survives_in_a_short_file(name, encoding, end):
    text = f"g (float[2] {name}) => (y) {{ y = Neg ({name}) }}{end}"
    assert decode_text(text.encode(encoding)) == text


def test_a_binary_model_that_is_nearly_all_text_is_binary():
    model = parse("g (float[2] x) => (float[2] y) { y = Neg (x) }")
    model.doc_string = TEXTS["onnx"] * 20
    graphpass.optimize(model.SerializeToString(), "out.onnx", check=False)
    assert onnx.load("out.onnx").doc_string == model.doc_string


@pytest.mark.parametrize(
    ("body", "parts"),
    [
        ("y = Neg (x", ["m.txt:3:1", "}"]),
        ("y = Neg x)", ["m.txt:2:9", "y = Neg x)", "^"]),
        ("y = Neg (größe)", ["m.txt:2:", "'größe'"]),
        ("y = Neg (x) y = Abs (x)", ["m.txt:2:13", "'y'"]),
        ("y = Ngt (x)", ["m.txt:2:", "Ngt"]),
    ],
)
def test_mistakes_are_placed(body, parts):
    Path("m.txt").write_text(f"g (float[2] x) => (float[2] y) {{\n{body}\n}}")
    done = run("dump", "m.txt")
    assert done.returncode == 2 and [part for part in parts if part not in done.err] == []


@pytest.mark.parametrize(
    "statement", ["aten::softmax(%x, %huge, %none)", "prim::ListUnpack()"], ids=["range", "arity"]
)
def test_what_fuzzing_found(statement):
    text = f"""graph(%x : Float(2, 3)):
      %huge : int = prim::Constant[value=99999999999999999999]()
      %none : NoneType = prim::Constant()
      %y : Tensor = {statement}
      return (%y)""".encode()
    with pytest.raises(graphpass.InputError):
        next(graphpass.dump(text))


DOUBLING = """%last : {kind} = prim::Loop(%many, %yes, {start})
  block0(%i : int, %a : {kind}):
    %b : {kind} = aten::{op}(%a, %a)
    -> (%yes, %b)"""
NESTED_LOOPS = """= prim::Loop(%many, %yes)
  block0(%i : int):
    = prim::Loop(%many, %yes)
      block0(%j : int):
        -> (%yes)
    -> (%yes)"""


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("%y : Tensor[] = aten::chunk(%x, %huge, %zero)", "a list of more than"),
        ("%y : Tensor[] = aten::split(%x, %one, %one)", "a list of more than"),
        ("%y : Tensor[] = aten::unbind(%x, %one)\n%z : Tensor[] = aten::list(%y)", "a list of"),
        ("%y : int[] = aten::mul(%list, %huge)", "a list of more than"),
        ("%y : int[] = aten::mul(%huge, %list)", "a list of more than"),
        ("%y : float = aten::pow(%huge, %huge)", "not supported with these"),
        (DOUBLING.format(kind="int[]", start="%list", op="add"), "a list of more than"),
        (DOUBLING.format(kind="int", start="%huge", op="mul"), "not supported with these"),
        (NESTED_LOOPS, "does not seem to end"),
    ],
)
def test_a_number_in_the_text_cannot_use_up_the_machine(statement, cause):
    text = textwrap.dedent("""\
        graph(%x : Float(*, 4000000000)):
          %zero : int = prim::Constant[value=0]()
          %one : int = prim::Constant[value=1]()
          %many : int = prim::Constant[value=60000]()
          %huge : int = prim::Constant[value=4000000000]()
          %yes : bool = prim::Constant[value=1]()
          %list : int[] = prim::ListConstruct(%one)
        {}
          return (%x)""").format(textwrap.indent(statement, "  "))
    with pytest.raises(graphpass.InputError, match=cause):
        next(graphpass.dump(text.encode()))


@pytest.mark.parametrize("version", [2**63 - 1, -1])
def test_an_impossible_opset_is_named(version):
    header = f'<ir_version: 10, opset_import: ["": {version}]>'
    with pytest.raises(graphpass.InputError, match=f"has version {version}"):
        next(graphpass.dump(f"{header} g (float x) => (y) {{ y = Neg (x) }}".encode()))


def test_what_onnxs_printer_loses_survives():
    model = parse("""<ir_version: 10, opset_import: ["": 21, "f": 1]>
        g (float[2] x, bool c) => (float[2] y) {
            a = f.scale (x)
            y = If <then_branch = t () => (p) { p = Neg (a) },
                    else_branch = e () => (q) { q = Abs (a) }> (c)
        }
        <domain: "f", opset_import: ["": 21]>
        scale <alpha: float = 3.0> (x) => (y) { y = LeakyRelu <alpha: float = @alpha> (x) }""")
    model.graph.node[1].attribute[0].g.name = "needs/quotes"
    model.graph.node[0].doc_string = 'two\nlines "quoted"'
    model.graph.node[0].metadata_props.add(key="größe", value="\x00")
    model.graph.initializer.add(
        name="nibbles", dims=[3], data_type=onnx.TensorProto.INT4, raw_data=b"\x7f\x01"
    )
    for source, output in (
        (model, "direct.onnx"),
        (model, "m.onnxtxt"),
        ("m.onnxtxt", "back.onnx"),
    ):
        graphpass.optimize(source, output, passes="", check=False)
    back, direct = onnx.load("back.onnx"), onnx.load("direct.onnx")
    assert (back.graph.node, back.functions) == (direct.graph.node, direct.functions)
    assert onnx.numpy_helper.to_array(back.graph.initializer[0]).astype(int).tolist() == [-1, 7, 1]


SEEDS = [
    *(path.read_text() for path in sorted(TORCHSCRIPT.glob("*.txt")) if path.stat().st_size < 9000),
    TEXTS["onnx"],
]
ODD = [
    "",
    "-1",
    "0",
    "99999999999999999999",
    "1e999",
    "None",
    "(",
    ")",
    "[",
    "]",
    '"',
    "\\",
    "%",
    "\n",
    "é",
]


@settings(
    max_examples=int(os.environ.get("GRAPHPASS_FUZZ", 500)),
    derandomize="GRAPHPASS_FUZZ" not in os.environ,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    strategies.randoms(use_true_random=True), strategies.text(strategies.characters(), max_size=4)
)
def test_any_text_gives_a_graph_or_a_clean_error(chance, noise):
    tokens = re.findall(r"%[\w.]+|\w+::\w+|\w+|\s+|.", chance.choice(SEEDS))
    for _ in range(chance.randint(1, 3)):
        index = chance.randrange(len(tokens))
        # A token of the same sort gets past the syntax, into the conversion of the ops.
        alike = [t for t in tokens if t[:1] == tokens[index][:1] or (t + tokens[index]).isdigit()]
        tokens[index] = chance.choice(chance.choice([alike, alike, tokens, ODD, [noise]]))
    try:
        stage = next(graphpass.dump("".join(tokens).encode(errors="replace"), passes=""))
    except graphpass.InputError as error:
        assert str(error).startswith("<input>")
    else:
        assert "=>" in stage.text()
