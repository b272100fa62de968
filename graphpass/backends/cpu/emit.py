"""The generated half of a library has the vector loops of each kernel, and its description."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from graphpass.backends.cpu.descriptions import (
    c_block,
    c_features,
    c_list,
    c_literal,
    c_struct,
    c_value,
    describe_kernel,
    describe_library,
    distinct,
)
from graphpass.backends.cpu.families.table import FAMILIES
from graphpass.backends.cpu.formats import ProductFormat
from graphpass.backends.cpu.isa import BASELINE, Arch, meets
from graphpass.kernels.loop import (
    MAX_RANK,
    Apply,
    First,
    Immediate,
    Kernel,
    Load,
    Reduce,
    RowLength,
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

_COMMON_HEADERS = {"isa/features.h", "kernel.h", "simd/primitives.h"}
_COSTLY_PRIMITIVE_COST = 4
_EACH_VECTOR = "GP_FOR_EACH_VECTOR(i, done, count) {"


def emit_library(ops: Mapping[str, Kernel], arch: Arch = BASELINE) -> str:
    """`ops` has a kernel for the name of each function. Functions may share one."""
    kernels = distinct(ops)
    anchors = [kernel.anchor for kernel in kernels if kernel.anchor is not None]
    headers = {FAMILIES[anchor.family].header for anchor in anchors} | _COMMON_HEADERS
    inner = dict.fromkeys(kernel for anchor in anchors for kernel in anchor.inner_kernels())
    return "\n".join(
        [
            *(f'#include "{header}"' for header in sorted(headers)),
            "",
            *_assertions(kernels),
            "",
            *(line for kernel in inner for line in _inner_definition(kernel)),
            *(line for kernel in kernels for line in _definition(kernel, arch)),
            *describe_library(ops, "GP_OP"),
            "",
        ]
    )


def needs_of(kernel: Kernel) -> tuple[str, ...]:
    """Return the features of which a CPU needs one. A product's format decides, if there is one."""
    if kernel.anchor is None:
        return ()
    product = kernel.anchor.parameters().get("format")
    return product.needs if isinstance(product, ProductFormat) else kernel.anchor.needs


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


def _inner_definition(kernel: Kernel) -> Iterator[str]:
    """The family's header says how a row function becomes what its C calls."""
    yield from _RowFunction(kernel, is_inner=True).lines()
    streams = len(kernel.loads) + len(kernel.stores)
    yield f"GP_DEFINE_INNER({kernel.name}_inner, {kernel.name}_inner_row, {streams})\n"


def _definition(kernel: Kernel, arch: Arch) -> Iterator[str]:
    unit = FAMILIES[kernel.family].unit
    fields: dict[str, object] = {"run": f"GP_EXTERN(gp_run_{unit})", "cost": _cost(kernel)}
    if kernel.anchor is not None:
        fields["operands"] = c_list("int", kernel.anchor.by_slot(kernel.operands))
        fields["parameters"] = (
            f"&(const gp_{unit}_parameters){c_literal(kernel.anchor.parameters())}"
        )
    if not meets(arch.features, needs := needs_of(kernel)):
        fields["needs"] = c_features(each for each in arch.optional if each in needs)
    yield f"/* {kernel.variant} */"
    yield f"OrtStatus *{fields['run']}(gp_call *);"
    if kernel.instructions:
        fields |= _RowFunction(kernel).fields()
        yield from _RowFunction(kernel).lines()
    yield from describe_kernel(kernel, fields)


class _RowFunction:
    """Streams are numbered as the hand-written half expects: loads, stores, then hoisted values."""

    def __init__(self, kernel: Kernel, *, is_inner: bool = False) -> None:
        # One library may have the same kernel as an inner one and as an op.
        self._kernel, self._name = kernel, f"{kernel.name}_inner" if is_inner else kernel.name
        self._streams = {register: index for index, register in enumerate(kernel.loads)}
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
                c_struct(
                    row=f"{self._name}_r{r}", loads=c_list("int", map(self._streams.get, loads))
                )
                for r, loads in self._hoistable.items()
            )
            fields["hoistable"] = c_list("gp_hoistable", values)
        return fields

    def lines(self) -> Iterator[str]:
        parameters = "const gp_stream *streams, int64_t count"
        plain, general = f"static void {self._name}_row({parameters})", f"{self._name}_row_in_mode"
        functions: dict[str, Iterable[str]] = {plain: self._body()}
        if self._has_modes:
            functions = {
                f"{self._linkage} void {general}({parameters}, gp_row_mode mode)": self._body(),
                plain: [f"{general}(streams, count, (gp_row_mode){{0}});"],
            }
        if self._hoistable:
            yield f'_Static_assert(GP_MAX_HOISTED == {MAX_HOISTED}, "the generator differs");'
        for r in self._hoistable:
            functions[f"static void {self._name}_r{r}({parameters})"] = self._hoisted_body(r)
        for head, body in functions.items():
            yield from c_block(f"{head} {{", body, "}\n")

    def _body(self) -> Iterator[str]:
        count = len(self._streams) + len(self._kernel.stores)
        yield from (f"const gp_stream s{n} = streams[{n}];" for n in range(count))
        for n, register in enumerate(self._hoistable):
            yield f"const gp_stream h{register} = gp_hoisted_stream(streams + {count}, mode, {n});"
        for loop in schedule(self._kernel):
            yield from self._before(loop)
            if self._kernel.row_axes:
                yield from self._row_loop(loop)
                continue
            if self._hoistable:
                yield from self._loop_with_all_hoisted(loop)
            yield from c_block(_EACH_VECTOR, [*map(self._assignment, loop.inside), *self._stores()])

    def _hoisted_body(self, result: int) -> Iterator[str]:
        """There is one store. The hoistable values that go into it are no larger, and so ready."""
        store = len(self._streams)
        ready = {
            r: f"streams[{n}]" for n, r in enumerate(self._hoistable, store + 1) if r != result
        }
        loads = (self._streams[r] for r in self._hoistable[result])
        yield from (f"const gp_stream s{n} = streams[{n}];" for n in (*loads, store))
        values = self._given(needed_for(self._kernel, [result], ready), ready)
        yield from c_block(_EACH_VECTOR, [*values, f"gp_store_f32(s{store}, i, r{result});"])

    def _given(self, registers: Iterable[int], streams: Mapping[int, str]) -> Iterator[str]:
        """Compute the registers, but read those that have a stream."""
        for r in registers:
            value = f"gp_load_f32({streams[r]}, i)" if r in streams else self._value(r)
            yield self._declaration(r, value)

    def _before(self, loop: RowLoop) -> Iterator[str]:
        for register in loop.before:
            if isinstance(item := self._kernel.instructions[register], First):
                yield f"gp_{item.dtype} r{register};"
                sources = map(self._assignment, loop.firsts[register])
                first = f"r{register} = gp_first_{item.dtype}(r{item.operand}, mode);"
                yield from c_block("{", ["const int64_t i = 0;", *sources, first])
            else:
                yield self._assignment(register)

    def _loop_with_all_hoisted(self, loop: RowLoop) -> Iterator[str]:
        """What is left is often so little that the tests for each value would show."""
        stored = (store.register for _, store in self._kernel.stores)
        needed = needed_for(self._kernel, stored, self._hoistable)
        streams = {r: f"h{r}" for r in self._hoistable}
        values = self._given((r for r in loop.inside if r in needed), streams)
        body = [*c_block(_EACH_VECTOR, [*values, *self._stores()]), "return;"]
        yield from c_block(f"if (mode.hoisted == {2 ** len(self._hoistable) - 1}) {{", body)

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
        for stream, (storage, store) in enumerate(self._kernel.stores, len(self._streams)):
            yield f"gp_store_{storage.name}(s{stream}, i, r{store.register});"

    def _assignment(self, register: int) -> str:
        value = self._value(register)
        if register in self._hoistable:
            value = f"h{register}.data ? gp_load_f32(h{register}, i) : {value}"
        return self._declaration(register, value)

    def _declaration(self, register: int, value: str) -> str:
        return f"const gp_{self._kernel.instructions[register].dtype} r{register} = {value};"

    def _value(self, register: int) -> str:
        item = self._kernel.instructions[register]
        if isinstance(item, Load):
            return f"gp_load_{item.storage.name}(s{self._streams[register]}, i)"
        if isinstance(item, Immediate | Apply):
            return c_value(self._kernel, item, "r{}".format)
        assert isinstance(item, RowLength)
        return "gp_row_length(count, mode)"


def _cost(kernel: Kernel) -> int:
    """Estimate the time for one element, in units of one load."""
    costly = sum(map(is_costly, kernel.instructions))
    reductions = sum(isinstance(item, Reduce) for item in kernel.instructions)
    streams = len(kernel.loads) + len(kernel.stores)
    return streams + reductions + costly * _COSTLY_PRIMITIVE_COST
