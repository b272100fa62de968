"""Each product against a plain reference, with no model, at every edge of its tiles."""

import ctypes
import itertools
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from graphpass.backends.cpu import build as building
from graphpass.backends.cpu import isa, toolchain
from graphpass.backends.cpu.formats import FORMATS
from graphpass.backends.cpu.layouts import PANEL
from graphpass.backends.cpu.rounded_layout import Round

FLOATS = {"float32": np.float32, "float16": np.float16, "bfloat16": ir.DataType.BFLOAT16.numpy()}
WIDENED, PAIRS, NATIVE = range(3)
ROWS = range(1, 21)
"""This has two of the tallest tiles, and every way in which the last two share their rows."""
COLUMNS = sorted({1, *(8 * units + off for units in range(1, 19) for off in (0, 1))})
MOST_ROWS, MOST_COLUMNS = 24, 160
UNTOUCHED = np.float32(-7777)


class Call(ctypes.Structure):
    """It mirrors products/call.h."""

    _numbers = "rows columns depth slice result_stride accumulates widens form"
    _numbers += " runs bits block rounds_left all_columns"
    _arrays = "left right offsets bias bounds terms row_factors column_factors"
    _arrays += " scales zeros left_scales left_sums result scratch"
    _fields_ = (
        *((name, ctypes.c_int64) for name in _numbers.split()),
        *((name, ctypes.c_void_p) for name in _arrays.split()),
    )


class Products:
    def __init__(self, arch):
        quantized = [each.name for each in FORMATS]
        listed = " ".join(f"X({name})" for name in [*FLOATS, *quantized])
        integer = '#define GP_ITEMS_ARE_SIGNED {}\n#define NAME {}\n#include "tests/integer.c"\n'
        sources = [
            *(f'#include "product/{name}.c"\n' for name in ["driver", "float32", "half"]),
            *(f'#include "product/{name}.c"\n' for name in quantized),
            f'#define NUMBER_TYPES(X) {listed}\n#include "tests/products.c"\n',
            integer.format(0, "multiply_unsigned_rows"),
            integer.format(1, "multiply_signed_rows"),
        ]
        own = building.c_files(Path(__file__).parent / "products")
        files = building.c_files(building._CSRC) | {f"tests/{n}": text for n, text in own.items()}
        with toolchain.build_folder() as folder:
            builder = building._Build(toolchain.find_compiler(), folder, files)
            built = builder.library(
                [building._Unit(s, tuple(arch.flags)) for s in sources], ["-lm"]
            )
            self.path = Path(shutil.copy(built, ".")).absolute()
        self.library = ctypes.CDLL(str(self.path))
        self.library.has_form.restype = ctypes.c_bool
        self.forms = [form for form in (WIDENED, PAIRS, NATIVE) if self.library.has_form(form)]

    def check(self, name, expected, *, rows=ROWS, error=0, before=None, unit=None, **members):
        """Compare each corner of the product, and see that nothing beyond its units is written.

        A member may be a function of the rows. `unit` is the rows and columns that are written.
        """
        down, across = unit or (1, self.library.column_unit())
        scratch, result = np.zeros(1 << 16, np.float32), np.empty((MOST_ROWS + 1, 177), np.float32)
        members |= {"result": result, "result_stride": result.shape[1], "scratch": scratch}
        for height, width in itertools.product(rows, COLUMNS):
            own = {key: m(height) if callable(m) else m for key, m in members.items()}
            own = {k: np.ascontiguousarray(m) if np.ndim(m) else m for k, m in own.items()}
            values = {k: m.ctypes.data if np.ndim(m) else m for k, m in own.items()}
            call = Call(rows=height, columns=width, accumulates=before is not None, **values)
            result[:] = UNTOUCHED
            if before is not None:
                result[:height, :width] = before[:height, :width]
            getattr(self.library, f"multiply_{name}")(ctypes.byref(call))
            off = np.abs(result[:height, :width] - expected[:height, :width]).max()
            assert off <= error, (height, width)
            result[: height + -height % down, : width + -width % across] = UNTOUCHED
            assert (result == UNTOUCHED).all(), (height, width)

    def assert_every_tile_ran(self):
        assert self.library.count_idle_tiles() == 0


@pytest.fixture
def products(build, request):
    """`build` has set the compiler up for the instruction set."""
    name = request.node.callspec.params["build"]
    return Products(isa.ARCHES.get(name, isa.BASELINE))


def whole(*shape, low=-8, high=8, dtype=np.float32):
    """Sums of products of such numbers are exact in any order."""
    return np.random.default_rng(shape).integers(low, high + 1, shape).astype(dtype)


def reference(left, right):
    """Add up the products one step of the depth at a time."""
    steps = zip(left.astype(float).T, right.astype(float), strict=True)
    return sum(np.outer(column, line) for column, line in steps)


def in_panels(lines):
    """Turn [line, column, ...] into [panel, line, column in the panel, ...]."""
    return lines.reshape(len(lines), -1, PANEL, *lines.shape[2:]).swapaxes(0, 1).copy()


def by_runs(left, runs):
    """Return a function that gives the first rows as [run, row, depth of a run]."""
    return lambda rows: left[:rows].reshape(rows, runs, -1).swapaxes(0, 1)


BEFORE, BIAS = whole(MOST_ROWS, MOST_COLUMNS), whole(MOST_COLUMNS)
BOUNDS = np.array([-90, 70], np.float32)


@pytest.mark.parametrize("name", FLOATS)
def test_floats(build, products, name):
    left, right = whole(MOST_ROWS, 30), whole(30, MOST_COLUMNS)
    product = reference(left, right)
    operands = {"left": left, "right": in_panels(right.astype(FLOATS[name])), "depth": 30}
    products.check(name, product, **operands)
    products.assert_every_tile_ran()

    finished = np.clip(product + BEFORE + BIAS, *BOUNDS)
    operands |= {"before": BEFORE, "bias": BIAS, "bounds": BOUNDS, "slice": 12}
    products.check(name, finished, **operands)
    if name != "float32":
        products.check(name, finished, rows=range(9, 21), widens=True, **operands)
        return
    # A slice is a part of one run, two whole runs, or all three.
    for depth in (4, 20, 30):
        in_runs = {"left": by_runs(left, 3), "runs": 3, "depth": 10, "slice": depth}
        products.check(name, finished, **operands | in_runs)


@pytest.mark.parametrize("product_format", FORMATS, ids=lambda each: each.name)
def test_quantized(build, products, product_format):
    depth = product_format.block + 5
    random = np.random.default_rng(0)
    left = random.standard_normal((MOST_ROWS, 2 * depth), np.float32)
    right = random.standard_normal((2, depth, MOST_COLUMNS), np.float32)
    one, two = (Round(own.shape, product_format, PANEL).on_array(own) for own in (right[:1], right))
    first, second = reference(left[:, :depth], right[0]), reference(left[:, depth:], right[1])
    # A typical sum is the root of the depth, and a block spends about 3 bits on its length.
    error = np.sqrt(2 * depth) * 2.0 ** (5 - product_format.bits)
    for form in products.forms:
        shared = {
            "name": product_format.name,
            "all_columns": MOST_COLUMNS,
            "error": error,
            "depth": depth,
            "form": form,
        }
        one_run = {"left": left[:, :depth], "right": one}
        products.check(expected=first + 9 * BEFORE, before=9 * BEFORE, **one_run, **shared)
        two_runs = {"left": by_runs(left, 2), "right": two, "runs": 2}
        finished = np.clip(first + second + BIAS, *BOUNDS / 4)
        products.check(expected=finished, bias=BIAS, bounds=BOUNDS / 4, **two_runs, **shared)
    products.assert_every_tile_ran()


@pytest.mark.parametrize("name", ["unsigned_rows", "signed_rows"])
def test_integers(build, products, name):
    words, is_slab = 7, name == "signed_rows"
    row_factors, column_factors = whole(MOST_ROWS, dtype="i4"), whole(MOST_COLUMNS, dtype="i4")
    terms = 100 * (row_factors if is_slab else column_factors)[::-1]
    for form in products.forms:
        signed = {"low": -64, "high": 64} if form == PAIRS else {"low": -128, "high": 127}
        kinds = [{"low": 0, "high": 255, "dtype": "u1"}, signed | {"dtype": "i1"}]
        left = whole(MOST_ROWS, 4 * words, **kinds[is_slab])
        right = whole(4 * words, MOST_COLUMNS, **kinds[not is_slab])
        lines = right.reshape(words, 4, -1).swapaxes(1, 2)
        expected = reference(left, right) + np.outer(row_factors, column_factors)
        products.check(
            name,
            expected + (terms[:, None] if is_slab else terms),
            unit=(1, PANEL),
            left=left,
            right=lines[::-1] if is_slab else in_panels(lines),
            offsets=np.arange(words, dtype="i4")[::-1] * MOST_COLUMNS if is_slab else None,
            depth=words,
            form=form,
            terms=terms,
            row_factors=row_factors,
            column_factors=column_factors,
        )
    products.assert_every_tile_ran()


def test_filters_over_a_slab(build, products):
    depth, filters = 23, 2 * PANEL
    weights, slab, bias = whole(depth, filters), whole(400), whole(filters)
    offsets = whole(depth, low=0, high=200, dtype="i4")
    lines = slab[offsets[:, None] + np.arange(MOST_COLUMNS)]
    expected = reference(weights.T, lines) + bias[:, None]
    operands = {"left": in_panels(weights), "right": slab, "offsets": offsets, "terms": bias}
    for step in (0, 8):
        products.check("filters", expected, unit=(8, PANEL), depth=depth, slice=step, **operands)
    products.assert_every_tile_ran()


def in_bytes(items, bits):
    """Of two weights in a byte, the earlier is in the low bits."""
    return items if bits == 8 else items[:, 0::2] | items[:, 1::2] << 4


@pytest.mark.parametrize("bits", [4, 8])
def test_blockwise(build, products, bits):
    block, blocks = 16, 4
    depth, unsigned = block * blocks, {"low": 0, "high": 2**bits - 1, "dtype": "u1"}
    items, zeros = whole(MOST_COLUMNS, depth, **unsigned), whole(MOST_COLUMNS, blocks, **unsigned)
    scales, left = whole(MOST_COLUMNS, blocks, low=-3, high=3), whole(MOST_ROWS, depth)
    weights = (items - zeros.repeat(block, 1).astype(float)) * scales.repeat(block, 1)
    shared = {"right": in_bytes(items, bits), "zeros": in_bytes(zeros, bits), "scales": scales}
    shared |= {"name": "blockwise", "depth": depth, "bits": bits, "block": block}
    expected = reference(left, weights.T)
    products.check(expected=expected, left=left, widens=True, slice=3 * block, **shared)
    products.check(expected=expected, left=left, **shared)
    products.assert_every_tile_ran()

    # With 4 bits, the even items of each 8 go before the odd ones.
    ordered = left.reshape(-1, 4, 2).swapaxes(1, 2) if bits == 4 else left
    left_scales = whole(MOST_ROWS, blocks, low=1, high=3)
    shared |= {"left": ordered.astype("i1").reshape(left.shape), "left_scales": left_scales}
    shared |= {"left_sums": left.reshape(-1, blocks, block).sum(axis=2), "rounds_left": True}
    expected = reference(left * left_scales.repeat(block, 1), weights.T)
    for form in products.forms:
        products.check(expected=expected, form=form, **shared)


def test_a_tile_that_is_missing_traps(build, products):
    script = f"import ctypes; ctypes.CDLL({str(products.path)!r}).multiply_without_tiles()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert done.returncode in (-signal.SIGILL, -signal.SIGTRAP)
