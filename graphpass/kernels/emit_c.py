"""Printing kernels as C: a vector loop for each, and tables that tell the driver its shapes."""

from __future__ import annotations

from collections.abc import Iterable

from graphpass.graph.scope import GROUP_DOMAIN
from graphpass.kernels.loop import Immediate, Kernel, Load, Scalar, Store
from graphpass.kernels.terms import CHEAP_PRIMITIVES

_MEMORY_COST = 1
_COSTLY_PRIMITIVE_COST = 4


def emit_library(kernels: Iterable[Kernel]) -> str:
    by_name = dict(sorted((kernel.name, kernel) for kernel in set(kernels)))
    return "\n".join(
        [
            '#include "kernel.h"',
            '#include "primitives.h"',
            "",
            *(f"{_row_function(kernel)}\n{_descriptor(kernel)}" for kernel in by_name.values()),
            f'const char gp_domain[] = "{GROUP_DOMAIN}";',
            "const gp_op gp_ops[] = {",
            *(f"    GP_OP({name}_kernel)," for name in by_name),
            "};",
            f"const int gp_op_count = {len(by_name)};",
            "",
        ]
    )


def _loads(kernel: Kernel) -> dict[int, Load]:
    return {r: item for r, item in enumerate(kernel.instructions) if isinstance(item, Load)}


def _stores(kernel: Kernel) -> list[tuple[Scalar, Store]]:
    return [(output.dtype, store) for output in kernel.outputs for store in output.stores]


def _row_function(kernel: Kernel) -> str:
    """Streams are numbered as the driver expects: the loads, then the stores."""
    streams = {register: index for index, register in enumerate(_loads(kernel))}
    statements = []
    for register, instruction in enumerate(kernel.instructions):
        dtype = instruction.dtype
        if isinstance(instruction, Load):
            value = f"gp_load_{dtype}(s{streams[register]}, i)"
        elif isinstance(instruction, Immediate):
            value = f"gp_bits_{dtype}({instruction.bits:#x}u)"
        else:
            operand_type = kernel.instructions[instruction.operands[-1]].dtype
            arguments = ", ".join(f"r{operand}" for operand in instruction.operands)
            value = f"gp_{instruction.primitive}_{operand_type}({arguments})"
        statements.append(f"const gp_{dtype} r{register} = {value};")
    stores = _stores(kernel)
    for stream, (dtype, store) in enumerate(stores, len(streams)):
        statements.append(f"gp_store_{dtype}(s{stream}, i, r{store.register});")
    return "\n".join(
        [
            f"static void {kernel.name}(const gp_stream *streams, int64_t count) {{",
            *(f"  const gp_stream s{n} = streams[{n}];" for n in range(len(streams) + len(stores))),
            "  GP_FOR_EACH_VECTOR(i, count) {",
            *(f"    {statement}" for statement in statements),
            "  }",
            "}",
            "",
        ]
    )


def _descriptor(kernel: Kernel) -> str:
    loads = _loads(kernel)
    position = {register: index for index, register in enumerate(loads)}
    stores = (_list("int", (position[r] for r in store.loads)) for _, store in _stores(kernel))
    outputs = (f"{{{_type(o.dtype)}, {len(o.stores)}, {o.axis}}}" for o in kernel.outputs)
    return "\n".join(
        [
            f"static const gp_kernel {kernel.name}_kernel = {{",
            f'    .name = "{kernel.name}",',
            f"    .row = {kernel.name},",
            "    .lanes = GP_LANES,",
            f"    .cost = {_cost(kernel)},",
            f"    .inputs = {_list('gp_type', map(_type, kernel.inputs))},",
            f"    .loads = {_list('gp_load', map(_load, loads.values()))},",
            f"    .stores = {_list('gp_indices', stores)},",
            f"    .outputs = {_list('gp_output', outputs)},",
            "};",
            "",
        ]
    )


def _load(load: Load) -> str:
    piece = load.piece
    if piece is None:
        return f"{{.input = {load.input}}}"
    return (
        f"{{{load.input}, {_list('int', piece.source)}, {piece.axis}, GP_{piece.division.name}, "
        f"{_list('int64_t', piece.sizes)}, {piece.index}}}"
    )


def _cost(kernel: Kernel) -> int:
    """Roughly the time for one element, in units of one load."""
    applied = [i for i in kernel.instructions if not isinstance(i, Load | Immediate)]
    costly = sum(instruction.primitive not in CHEAP_PRIMITIVES for instruction in applied)
    streams = len(_loads(kernel)) + len(_stores(kernel))
    return streams * _MEMORY_COST + costly * _COSTLY_PRIMITIVE_COST


def _type(dtype: Scalar) -> str:
    return f"GP_{dtype.name}"


def _list(item_type: str, items: Iterable[object]) -> str:
    texts = [str(item) for item in items]
    return f"{{{len(texts)}, (const {item_type}[]){{{', '.join(texts)}}}}}"
