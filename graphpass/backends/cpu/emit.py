"""The generated half of a library has the vector loops of each kernel, and its description.

`csrc/kernel.h` defines the structs that a description fills in.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from graphpass.backends.cpu.families.table import FAMILIES
from graphpass.graph.scope import GROUP_DOMAIN
from graphpass.kernels.expressions import CHEAP_PRIMITIVES
from graphpass.kernels.loop import (
    MAX_RANK,
    Apply,
    First,
    Immediate,
    Kernel,
    Load,
    Output,
    Reduce,
    RowLength,
    Store,
)
from graphpass.kernels.schedule import RowLoop, schedule
from graphpass.kernels.types import ElementType

_COSTLY_PRIMITIVE_COST = 4


def emit_library(ops: Mapping[str, Kernel]) -> str:
    """`ops` has a kernel for the name of each function. Functions may share one."""
    kernels = sorted(set(ops.values()), key=lambda kernel: kernel.name)
    headers = {FAMILIES[kernel.family].header for kernel in kernels} | {"simd/primitives.h"}
    library = _struct(domain=f'"{GROUP_DOMAIN}"', ops=_struct(count=len(ops), items="ops"))
    return "\n".join(
        [
            *(f'#include "{header}"' for header in sorted(headers)),
            "",
            *_assertions(kernels),
            "",
            *(line for kernel in kernels for line in _definition(kernel)),
            "static const gp_op ops[] = {",
            *(f'    GP_OP("{name}", {ops[name].name}),' for name in sorted(ops)),
            "};",
            f"const gp_library GP_EXTERN(gp_library) = {library};",
            "",
        ]
    )


def _assertions(kernels: Iterable[Kernel]) -> Iterator[str]:
    """Make the build fail where the Python and the C disagree about a constant."""
    relied_on = {("GP_MAX_RANK", MAX_RANK)}
    for kernel in kernels:
        if kernel.anchor is not None:
            relied_on.update(kernel.anchor.constants().items())
        for element in (*kernel.inputs, *(output.storage for output in kernel.outputs)):
            relied_on.add((f"sizeof(gp_stored_{element.name})", element.bytes))
    for name, value in sorted(relied_on):
        yield f'_Static_assert({name} == {value}, "the generator takes {name} for {value}");'


def _loads(kernel: Kernel) -> dict[int, Load]:
    return {r: item for r, item in enumerate(kernel.instructions) if isinstance(item, Load)}


def _stores(kernel: Kernel) -> list[tuple[ElementType, Store]]:
    return [(output.storage, store) for output in kernel.outputs for store in output.stores]


def _definition(kernel: Kernel) -> Iterator[str]:
    unit, loads = FAMILIES[kernel.family].unit, _loads(kernel)
    position = {register: index for index, register in enumerate(loads)}
    stores = (_list("int", (position[r] for r in store.loads)) for _, store in _stores(kernel))
    fields = {
        "run": f"GP_EXTERN(gp_run_{unit})",
        "row": f"{kernel.name}_row",
        "row_axes": kernel.row_axes,
        "cost": _cost(kernel),
        "inputs": _list("gp_type", map(_type, kernel.inputs)),
        "loads": _list("gp_load", map(_load, loads.values())),
        "stores": _list("gp_indices", stores),
        "outputs": _list("gp_output", map(_output, kernel.outputs)),
    }
    if kernel.anchor is not None:
        parameters = {name: _literal(value) for name, value in kernel.anchor.parameters().items()}
        fields["operands"] = _list("int", kernel.operands)
        fields["parameters"] = f"&(const gp_{unit}_parameters){_struct(**parameters)}"
    yield f"/* {kernel.variant} */"
    yield from _RowFunction(kernel).lines()
    yield f"static const gp_kernel {kernel.name} = {{"
    yield from (f"    .{name} = {value}," for name, value in fields.items())
    yield "};\n"


class _RowFunction:
    """Streams are numbered as the hand-written half expects: the loads, then the stores."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._streams = {register: index for index, register in enumerate(_loads(kernel))}

    def lines(self) -> Iterator[str]:
        count = len(self._streams) + len(_stores(self._kernel))
        yield f"static void {self._kernel.name}_row(const gp_stream *streams, int64_t count) {{"
        yield from (f"  const gp_stream s{n} = streams[{n}];" for n in range(count))
        for loop in schedule(self._kernel):
            yield from (f"  {line}" for line in (*self._before(loop), *self._loop(loop)))
        yield "}\n"

    def _before(self, loop: RowLoop) -> Iterator[str]:
        for register in loop.before:
            if isinstance(item := self._kernel.instructions[register], First):
                yield f"gp_{item.dtype} r{register};"
                yield "{"
                yield "  const int64_t i = 0;"
                yield from (f"  {self._assignment(source)}" for source in loop.firsts[register])
                yield f"  r{register} = gp_first_{item.dtype}(r{item.operand});"
                yield "}"
            else:
                yield self._assignment(register)

    def _loop(self, loop: RowLoop) -> Iterator[str]:
        reductions = loop.reductions.items()
        yield from (f"gp_f32 r{r} = gp_start_{reduce.kind}();" for r, reduce in reductions)
        yield "GP_FOR_EACH_VECTOR(i, done, count) {"
        yield from (f"  {self._assignment(register)}" for register in loop.inside)
        for r, reduce in reductions:
            arguments = f"r{r}, r{reduce.operand}, gp_new_lanes(i, done, count)"
            yield f"  r{r} = gp_step_{reduce.kind}({arguments});"
        if not reductions:
            for stream, (storage, store) in enumerate(_stores(self._kernel), len(self._streams)):
                yield f"  gp_store_{storage.name}(s{stream}, i, r{store.register});"
        yield "}"
        yield from (f"r{r} = gp_finish_{reduce.kind}(r{r});" for r, reduce in reductions)

    def _assignment(self, register: int) -> str:
        instructions = self._kernel.instructions
        instruction = instructions[register]
        if isinstance(instruction, Load):
            value = f"gp_load_{instruction.storage.name}(s{self._streams[register]}, i)"
        elif isinstance(instruction, Immediate):
            value = f"gp_bits_{instruction.dtype}({instruction.bits:#x}u)"
        elif isinstance(instruction, Apply):
            arguments = ", ".join(f"r{operand}" for operand in instruction.operands)
            operand_type = instructions[instruction.operands[-1]].dtype
            value = f"gp_{instruction.primitive}_{operand_type}({arguments})"
        else:
            assert isinstance(instruction, RowLength)
            value = "gp_splat(count)"
        return f"const gp_{instruction.dtype} r{register} = {value};"


def _cost(kernel: Kernel) -> int:
    """Estimate the time for one element, in units of one load."""
    applied = (item for item in kernel.instructions if isinstance(item, Apply))
    costly = sum(instruction.primitive not in CHEAP_PRIMITIVES for instruction in applied)
    reductions = sum(isinstance(item, Reduce) for item in kernel.instructions)
    streams = len(_loads(kernel)) + len(_stores(kernel))
    return streams + reductions + costly * _COSTLY_PRIMITIVE_COST


def _type(element: ElementType) -> str:
    return _struct(onnx=element.onnx.value, bytes=element.bytes)


def _load(load: Load) -> str:
    if (piece := load.piece) is None:
        return _struct(input=load.input, added_axes=load.added_axes)
    return _struct(
        input=load.input,
        split_mode=f"GP_{piece.mode.name}",
        source=_list("int", piece.source),
        axis=piece.axis,
        sizes=_list("int64_t", piece.sizes),
        index=piece.index,
    )


def _output(output: Output) -> str:
    return _struct(type=_type(output.storage), stores=len(output.stores), axis=output.axis)


def _literal(value: object) -> str:
    """Print a parameter of an anchor. A tuple becomes an array, and a list a `gp_indices`."""
    if isinstance(value, tuple):
        return _braced(map(_literal, value))
    if isinstance(value, list):
        return _list("int", map(_literal, value))
    if isinstance(value, float):
        return value.hex()
    if isinstance(value, int):
        return str(value).lower()
    raise TypeError(f"{value!r} has no literal in C")


def _braced(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def _struct(**members: object) -> str:
    return _braced(f".{name} = {value}" for name, value in members.items())


def _list(item_type: str, items: Iterable[object]) -> str:
    listed = list(items)
    if not listed:
        return _struct(count=0)
    return _struct(count=len(listed), items=f"(const {item_type}[]){_braced(listed)}")
