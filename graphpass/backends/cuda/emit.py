"""A kernel becomes a struct of CUDA C++ that says what one thread does with its tile.

`csrc/device` has the rest: which elements a tile holds, and how the threads of a row meet.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from graphpass.backends.cpu.descriptions import c_block, c_value
from graphpass.kernels.loop import Apply, First, Immediate, Kernel, Load, RowLength
from graphpass.kernels.schedule import RowLoop, schedule
from graphpass.kernels.types import FLOAT, FLOAT16

_WIDEST_ACCESS = 16


def lanes_of(kernel: Kernel) -> int:
    """Return the elements in a vector, as many of its smallest floats as one access moves."""
    stored = {*kernel.inputs, *(output.storage for output in kernel.outputs)}
    return _WIDEST_ACCESS // (FLOAT16 if FLOAT16 in stored else FLOAT).bytes


def emit_kernel(kernel: Kernel) -> str:
    """Return a translation unit with the kernel's entry points."""
    body, operands = _Body(kernel), len(kernel.loads) + len(kernel.stores)
    members = [f"enum {{ operands = {operands}, lanes = {lanes_of(kernel)} }};"]
    members += _function("run", body.in_registers())
    if kernel.row_axes:
        members += _function("run_in_loops", body.in_loops())
    lines = [
        f'#include "{kernel.family}.h"\n',
        *c_block(f"struct {kernel.name} {{", members, "};\n"),
        f"GP_{kernel.family.upper()}_ENTRIES({kernel.name})\n",
    ]
    return "\n".join(lines)


def _function(name: str, body: Iterable[str]) -> Iterator[str]:
    yield ""
    yield from c_block(f"template <class Tile> static GP_DEVICE void {name}(Tile tile) {{", body)


class _Body:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._loops = schedule(kernel, may_keep=False)
        self._operands = {register: index for index, register in enumerate(kernel.loads)}
        self._uniform = {r for loop in self._loops for r in (*loop.before, *loop.reductions)}

    def in_registers(self) -> Iterator[str]:
        """The tiles of a row cover it, so each value is computed once."""
        known: set[int] = set()
        for loop in self._loops:
            yield from self._before(loop)
            yield from self._inside(loop, [r for r in loop.inside if r not in known])
            yield from self._after(loop)
            known.update(loop.inside)

    def in_loops(self) -> Iterator[str]:
        for loop in self._loops:
            yield from self._before(loop)
            yield from c_block("GP_ALONG_ROW {", self._inside(loop, loop.inside))
            yield from self._after(loop)

    def _before(self, loop: RowLoop) -> Iterator[str]:
        for register in loop.before:
            item = self._kernel.instructions[register]
            if isinstance(item, First):
                # Every thread computes it anew, which is faster than waiting for one to share it.
                sources = map(self._varying, loop.firsts[register])
                result = f"return {self._element(item.operand, '0')};"
                head = f"const gp_{item.dtype} r{register} = [&](auto tile) {{"
                yield from c_block(head, [*sources, result], "}(tile.head());")
            else:
                yield f"const gp_{item.dtype} r{register} = {self._value(register)};"
        for register, reduce in loop.reductions.items():
            yield f"gp_{reduce.dtype} r{register} = gp_{reduce.kind}::start();"

    def _inside(self, loop: RowLoop, registers: Iterable[int]) -> Iterator[str]:
        yield from map(self._varying, registers)
        for register, reduce in loop.reductions.items():
            yield f"GP_FOLD({reduce.kind}, r{register}, {self._element(reduce.operand)});"
        if not loop.reductions:
            for operand, (storage, store) in enumerate(self._kernel.stores, len(self._operands)):
                yield f"GP_STORE({storage.name}, {operand}, {self._element(store.register)});"

    def _after(self, loop: RowLoop) -> Iterator[str]:
        for r, reduce in loop.reductions.items():
            yield f"r{r} = gp_across_row<gp_{reduce.kind}, {r}>(r{r});"

    def _varying(self, register: int) -> str:
        item = self._kernel.instructions[register]
        if isinstance(item, Load):
            return f"GP_LOAD({item.storage.name}, r{register}, {self._operands[register]});"
        return f"GP_LET({item.dtype}, r{register}, {self._value(register)});"

    def _element(self, register: int, index: str = "i") -> str:
        return f"r{register}" if register in self._uniform else f"r{register}[{index}]"

    def _value(self, register: int) -> str:
        item = self._kernel.instructions[register]
        if isinstance(item, Immediate | Apply):
            return c_value(self._kernel, item, self._element)
        assert isinstance(item, RowLength)
        return "tile.space.axes[0].size"
