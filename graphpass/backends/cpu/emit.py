"""Printing kernels as C: vector loops for each, and tables that tell the runtime its shapes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping

from graphpass.graph.scope import GROUP_DOMAIN
from graphpass.kernels.loop import Apply, First, Immediate, Kernel, Load, Reduce, Scalar, Store
from graphpass.kernels.products import Attention, Product
from graphpass.kernels.schedule import Schedule, schedule
from graphpass.kernels.terms import CHEAP_PRIMITIVES

_COSTLY_PRIMITIVE_COST = 4


def emit_library(ops: Mapping[str, Kernel]) -> str:
    """`ops` has a kernel for the name of each function. Functions may share one."""
    kernels = dict(sorted((kernel.name, kernel) for kernel in set(ops.values())))
    entries = (f'    GP_OP("{name}", {ops[name].name}),' for name in sorted(ops))
    return "\n".join(
        [
            '#include "kernel.h"',
            '#include "primitives.h"',
            "",
            *(line for kernel in kernels.values() for line in _definition(kernel)),
            "static const gp_op ops[] = {",
            *entries,
            "};",
            f'const gp_library GP_EXTERN(gp_library) = {{"{GROUP_DOMAIN}", {{{len(ops)}, ops}}}};',
            "",
        ]
    )


def _loads(kernel: Kernel) -> dict[int, Load]:
    return {r: item for r, item in enumerate(kernel.instructions) if isinstance(item, Load)}


def _stores(kernel: Kernel) -> list[tuple[Scalar, Store]]:
    return [(output.dtype, store) for output in kernel.outputs for store in output.stores]


def _definition(kernel: Kernel) -> Iterator[str]:
    loads = _loads(kernel)
    position = {register: index for index, register in enumerate(loads)}
    stores = (_list("int", (position[r] for r in store.loads)) for _, store in _stores(kernel))
    outputs = (f"{{{_type(o.dtype)}, {len(o.stores)}, {o.axis}}}" for o in kernel.outputs)
    kind = "pointwise" if kernel.product is None else type(kernel.product).__name__.lower()
    has_row = not isinstance(kernel.product, Attention) or len(kernel.instructions) > 1
    fields = {
        "row": f"{kernel.name}_row" if has_row else "NULL",
        "row_axes": kernel.row_axes,
        "cost": _cost(kernel),
        "inputs": _list("gp_type", map(_type, kernel.inputs)),
        "loads": _list("gp_load", map(_load, loads.values())),
        "stores": _list("gp_indices", stores),
        "outputs": _list("gp_output", outputs),
        "run": f"GP_EXTERN(gp_run_{kind})",
    }
    if kernel.product is not None:
        fields |= {"operands": _list("int", kernel.operands), kind: _product(kernel.product)}
    if has_row:
        yield from _RowFunction(kernel).lines()
    yield f"static const gp_kernel {kernel.name} = {{"
    yield from (f"    .{name} = {value}," for name, value in fields.items())
    yield "};\n"


class _RowFunction:
    """Streams are numbered as the runtime expects: the loads, then the stores."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._streams = {register: index for index, register in enumerate(_loads(kernel))}

    def lines(self) -> Iterator[str]:
        count = len(self._streams) + len(_stores(self._kernel))
        yield f"static void {self._kernel.name}_row(const gp_stream *streams, int64_t count) {{"
        yield from (f"  const gp_stream s{n} = streams[{n}];" for n in range(count))
        for stage in schedule(self._kernel):
            yield from (f"  {line}" for line in self._stage(stage))
        yield "}\n"

    def _stage(self, stage: Schedule) -> Iterator[str]:
        for register in stage.before:
            if isinstance(item := self._kernel.instructions[register], First):
                yield f"gp_{item.dtype} r{register};"
                yield "{"
                yield "  const int64_t i = 0;"
                yield from (f"  {self._assignment(source)}" for source in stage.firsts[register])
                yield f"  r{register} = gp_first_{item.dtype}(r{item.operand});"
                yield "}"
            else:
                yield self._assignment(register)
        reductions = stage.reductions.items()
        yield from (f"gp_f32 r{r} = gp_start_{reduce.kind}();" for r, reduce in reductions)
        yield "GP_FOR_EACH_VECTOR(i, count) {"
        yield from (f"  {self._assignment(register)}" for register in stage.inside)
        for r, reduce in reductions:
            arguments = f"r{r}, r{reduce.operand}, GP_NEW_LANES(i, count)"
            yield f"  r{r} = gp_step_{reduce.kind}({arguments});"
        if not reductions:
            for stream, (dtype, store) in enumerate(_stores(self._kernel), len(self._streams)):
                yield f"  gp_store_{dtype}(s{stream}, i, r{store.register});"
        yield "}"
        yield from (f"r{r} = gp_finish_{reduce.kind}(r{r});" for r, reduce in reductions)

    def _assignment(self, register: int) -> str:
        instructions = self._kernel.instructions
        instruction = instructions[register]
        dtype = instruction.dtype
        if isinstance(instruction, Load):
            value = f"gp_load_{dtype}(s{self._streams[register]}, i)"
        elif isinstance(instruction, Immediate):
            value = f"gp_bits_{dtype}({instruction.bits:#x}u)"
        elif isinstance(instruction, Apply):
            arguments = ", ".join(f"r{operand}" for operand in instruction.operands)
            operand_type = instructions[instruction.operands[-1]].dtype
            value = f"gp_{instruction.primitive}_{operand_type}({arguments})"
        else:
            value = "gp_splat(count)"
        return f"const gp_{dtype} r{register} = {value};"


def _load(load: Load) -> str:
    fields: list[object] = [load.input, load.added_axes]
    if (piece := load.piece) is not None:
        fields += [_list("int", piece.source), piece.axis, f"GP_{piece.division.name}"]
        fields += [_list("int64_t", piece.sizes), piece.index]
    return _braced(fields)


def _product(product: Product) -> str:
    if isinstance(product, Attention):
        orders = (_list("int", order) if order else "{0}" for order in product.orders)
        return _braced([_braced(orders), int(product.zeroes_nan), product.scale.hex()])
    values = dataclasses.asdict(product).items()
    return _braced(f".{n} = {_braced(v) if isinstance(v, tuple) else int(v)}" for n, v in values)


def _cost(kernel: Kernel) -> int:
    """Roughly the time for one element, in units of one load."""
    applied = (item for item in kernel.instructions if isinstance(item, Apply))
    costly = sum(instruction.primitive not in CHEAP_PRIMITIVES for instruction in applied)
    reductions = sum(isinstance(item, Reduce) for item in kernel.instructions)
    streams = len(_loads(kernel)) + len(_stores(kernel))
    return streams + reductions + costly * _COSTLY_PRIMITIVE_COST


def _type(dtype: Scalar) -> str:
    return f"GP_{dtype.name}"


def _braced(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def _list(item_type: str, items: Iterable[object]) -> str:
    listed = list(items)
    return f"{{{len(listed)}, (const {item_type}[]){_braced(listed)}}}"
