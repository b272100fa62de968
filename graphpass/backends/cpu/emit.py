"""The generated half of a library has the vector loops of each kernel, and its description.

`csrc/kernel.h` defines the structs that a description fills in.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Iterable, Iterator, Mapping

from graphpass.backends.cpu.families.table import FAMILIES
from graphpass.backends.cpu.family import Structs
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
from graphpass.kernels.schedule import (
    MAX_HOISTED,
    RowLoop,
    hoistable,
    is_costly,
    needed_for,
    schedule,
    spare_store,
)
from graphpass.kernels.types import ElementType

_COSTLY_PRIMITIVE_COST = 4
_NOT_FINITE = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}


def emit_library(ops: Mapping[str, Kernel]) -> str:
    """`ops` has a kernel for the name of each function. Functions may share one."""
    kernels = sorted(set(ops.values()), key=lambda kernel: kernel.name)
    headers = {FAMILIES[kernel.family].header for kernel in kernels} | {"simd/primitives.h"}
    anchors = (kernel.anchor for kernel in kernels if kernel.anchor is not None)
    inner = dict.fromkeys(kernel for anchor in anchors for kernel in anchor.inner_kernels())
    library = _struct(domain=f'"{GROUP_DOMAIN}"', ops=_struct(count=len(ops), items="ops"))
    return "\n".join(
        [
            *(f'#include "{header}"' for header in sorted(headers)),
            "",
            *_assertions(kernels),
            "",
            *(line for kernel in inner for line in _inner_definition(kernel)),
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


def _inner_definition(kernel: Kernel) -> Iterator[str]:
    """The family's header says how a row function becomes what its C calls."""
    yield from _RowFunction(kernel, is_inner=True).lines()
    streams = len(_loads(kernel)) + len(_stores(kernel))
    yield f"GP_DEFINE_INNER({kernel.name}_inner, {kernel.name}_row, {streams})\n"


def _definition(kernel: Kernel) -> Iterator[str]:
    unit, loads = FAMILIES[kernel.family].unit, _loads(kernel)
    position = {register: index for index, register in enumerate(loads)}
    stores = (_list("int", (position[r] for r in store.loads)) for _, store in _stores(kernel))
    fields = {
        "run": f"GP_EXTERN(gp_run_{unit})",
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
    if kernel.instructions:
        fields |= _RowFunction(kernel).fields()
        yield from _RowFunction(kernel).lines()
    yield f"static const gp_kernel {kernel.name} = {{"
    yield from (f"    .{name} = {value}," for name, value in fields.items())
    yield "};\n"


class _RowFunction:
    """Streams are numbered as the hand-written half expects: loads, stores, then hoisted values."""

    def __init__(self, kernel: Kernel, *, is_inner: bool = False) -> None:
        self._kernel, self._name = kernel, kernel.name
        self._streams = {register: index for index, register in enumerate(_loads(kernel))}
        # An inner kernel has one caller, which hoists nothing and gains from inlining it.
        self._hoistable = {} if is_inner else hoistable(kernel)
        self._linkage = "GP_INLINE" if is_inner else "GP_OUT_OF_LINE"
        self._has_modes = bool(kernel.row_axes or self._hoistable)

    def fields(self) -> dict[str, str]:
        """Return the members of `gp_kernel` that point to the functions."""
        fields = {"row": f"{self._name}_row"}
        if self._has_modes:
            fields["row_in_mode"] = f"{self._name}_row_in_mode"
        if self._hoistable:
            values = (
                _struct(row=f"{self._name}_r{r}", loads=_list("int", map(self._streams.get, loads)))
                for r, loads in self._hoistable.items()
            )
            fields["hoistable"] = _list("gp_hoistable", values)
        return fields

    def lines(self) -> Iterator[str]:
        parameters = "const gp_stream *streams, int64_t count"
        if not self._has_modes:
            yield from self._function(f"static void {self._name}_row({parameters})", self._body())
            return
        general = f"{self._name}_row_in_mode"
        head = f"{self._linkage} void {general}({parameters}, gp_row_mode mode)"
        yield from self._function(head, self._body())
        plain = [f"{general}(streams, count, (gp_row_mode){{0}});"]
        yield from self._function(f"static void {self._name}_row({parameters})", plain)
        if self._hoistable:
            yield f'_Static_assert(GP_MAX_HOISTED == {MAX_HOISTED}, "the generator differs");'
        for register in self._hoistable:
            head = f"static void {self._name}_r{register}({parameters})"
            yield from self._function(head, self._hoisted_body(register))

    @staticmethod
    def _function(head: str, body: Iterable[str]) -> Iterator[str]:
        yield f"{head} {{"
        yield from (f"  {line}" for line in body)
        yield "}\n"

    def _body(self) -> Iterator[str]:
        count = len(self._streams) + len(_stores(self._kernel))
        yield from (f"const gp_stream s{n} = streams[{n}];" for n in range(count))
        for n, register in enumerate(self._hoistable):
            yield f"const gp_stream h{register} = gp_hoisted_stream(streams + {count}, mode, {n});"
        for loop in schedule(self._kernel):
            yield from self._before(loop)
            if self._hoistable and not self._kernel.row_axes:
                yield from self._loop_with_all_hoisted(loop)
            yield from self._row_loop(loop) if self._kernel.row_axes else self._flat_loop(loop)

    def _hoisted_body(self, result: int) -> Iterator[str]:
        """It has one store. The hoistable values that it reads are no larger, and so are ready."""
        store = len(self._streams)
        ready = {r: store + 1 + n for n, r in enumerate(self._hoistable) if r != result}
        loads = (self._streams[r] for r in self._hoistable[result])
        yield from (f"const gp_stream s{n} = streams[{n}];" for n in (*loads, store))
        yield "GP_FOR_EACH_VECTOR(i, done, count) {"
        for r in needed_for(self._kernel, [result], ready):
            value = f"gp_load_f32(streams[{ready[r]}], i)" if r in ready else self._value(r)
            yield f"  {self._declaration(r, value)}"
        yield f"  gp_store_f32(s{store}, i, r{result});"
        yield "}"

    def _before(self, loop: RowLoop) -> Iterator[str]:
        for register in loop.before:
            if isinstance(item := self._kernel.instructions[register], First):
                yield f"gp_{item.dtype} r{register};"
                yield "{"
                yield "  const int64_t i = 0;"
                yield from (f"  {self._assignment(source)}" for source in loop.firsts[register])
                yield f"  r{register} = gp_first_{item.dtype}(r{item.operand}, mode);"
                yield "}"
            else:
                yield self._assignment(register)

    def _flat_loop(self, loop: RowLoop) -> Iterator[str]:
        yield "GP_FOR_EACH_VECTOR(i, done, count) {"
        yield from (f"  {line}" for line in (*map(self._assignment, loop.inside), *self._stores()))
        yield "}"

    def _loop_with_all_hoisted(self, loop: RowLoop) -> Iterator[str]:
        """What is left is often so little that the tests for each value would show."""
        stored = (store.register for _, store in _stores(self._kernel))
        needed = needed_for(self._kernel, stored, self._hoistable)
        yield f"if (mode.hoisted == {2 ** len(self._hoistable) - 1}) {{"
        yield "  GP_FOR_EACH_VECTOR(i, done, count) {"
        for r in (r for r in loop.inside if r in needed):
            value = f"gp_load_f32(h{r}, i)" if r in self._hoistable else self._value(r)
            yield f"    {self._declaration(r, value)}"
        yield from (f"    {line}" for line in self._stores())
        yield "  }"
        yield "  return;"
        yield "}"

    def _row_loop(self, loop: RowLoop) -> Iterator[str]:
        reductions = loop.reductions.items()
        spare = f"s{len(self._streams) + (spare_store(self._kernel) or 0)}"
        computed = (self._kernel.instructions[r] for r in loop.inside if r != loop.reused)
        # A costly body hides the latency of a reduction by itself.
        chains = "1" if any(map(is_costly, computed)) else "GP_CHAINS"
        yield from (f"gp_chains c{r} = gp_start_{reduce.kind}();" for r, reduce in reductions)
        yield "{"
        if loop.reused is not None:
            yield f"  const gp_f32 last = gp_load_f32({spare}, gp_last_vector(count));"
        yield f"  GP_ALONG_ROW({chains}, {{"
        for register in loop.inside:
            if register == loop.reused:
                yield f"    const gp_f32 r{register} = is_last ? last : gp_load_f32({spare}, i);"
            else:
                yield f"    {self._assignment(register)}"
        for r, reduce in reductions:
            yield f"    gp_step_{reduce.kind}(&c{r}.of[chain], r{reduce.operand}, lanes);"
        if loop.kept is not None:
            yield f"    gp_store_f32({spare}, i, r{loop.kept});"
        if not reductions:
            yield from (f"    {line}" for line in self._stores())
        yield "  });"
        yield "}"
        for r, reduce in reductions:
            yield self._declaration(r, f"gp_finish_{reduce.kind}(c{r}, {chains}, mode)")

    def _stores(self) -> Iterator[str]:
        for stream, (storage, store) in enumerate(_stores(self._kernel), len(self._streams)):
            yield f"gp_store_{storage.name}(s{stream}, i, r{store.register});"

    def _assignment(self, register: int) -> str:
        value = self._value(register)
        if register in self._hoistable:
            value = f"h{register}.data ? gp_load_f32(h{register}, i) : {value}"
        return self._declaration(register, value)

    def _declaration(self, register: int, value: str) -> str:
        return f"const gp_{self._kernel.instructions[register].dtype} r{register} = {value};"

    def _value(self, register: int) -> str:
        instructions = self._kernel.instructions
        instruction = instructions[register]
        if isinstance(instruction, Load):
            return f"gp_load_{instruction.storage.name}(s{self._streams[register]}, i)"
        if isinstance(instruction, Immediate):
            return f"gp_bits_{instruction.dtype}({instruction.bits:#x}u)"
        if isinstance(instruction, Apply):
            arguments = ", ".join(f"r{operand}" for operand in instruction.operands)
            operand_type = instructions[instruction.operands[-1]].dtype
            return f"gp_{instruction.primitive}_{operand_type}({arguments})"
        assert isinstance(instruction, RowLength)
        return "gp_row_length(count, mode)"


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
    if isinstance(value, Structs):
        return _list(value.type_name, map(_literal, value.items))
    if isinstance(value, Kernel):
        return f"{value.name}_inner"
    if isinstance(value, dict):
        return _struct(**{name: _literal(member) for name, member in value.items()})
    if dataclasses.is_dataclass(value):
        return _literal(vars(value))
    if isinstance(value, enum.Enum):
        return f"GP_{value.name}"
    if isinstance(value, float):
        return _NOT_FINITE[str(value)] if not math.isfinite(value) else value.hex()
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
