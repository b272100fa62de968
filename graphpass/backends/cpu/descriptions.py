"""A description tells the hand-written C about a kernel, in the structs of `csrc/kernel.h`."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

from graphpass.backends.cpu.family import Structs
from graphpass.backends.cpu.formats import ProductFormat
from graphpass.backends.cpu.isa import Feature
from graphpass.graph.domains import split_qualified
from graphpass.kernels.loop import Apply, Immediate, Kernel, Load, Output
from graphpass.kernels.types import ElementType

_NOT_FINITE = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}


def describe_library(ops: Mapping[str, Kernel], op_macro: str) -> Iterator[str]:
    """`ops` has a kernel for the name of each function. Functions may share one."""
    yield "static const gp_op ops[] = {"
    for key in sorted(ops, key=split_qualified):
        domain, name = split_qualified(key)
        yield f'    {op_macro}("{domain}", "{name}", {ops[key].name}),'
    yield "};"
    yield f"const gp_library GP_EXTERN(gp_library) = {c_struct(count=len(ops), items='ops')};"


def describe_kernel(kernel: Kernel, own_fields: Mapping[str, object]) -> Iterator[str]:
    """Define a `gp_kernel` with what it reads and writes, and the fields of one back end."""
    position = {register: index for index, register in enumerate(kernel.loads)}
    stores = (c_list("int", (position[r] for r in store.loads)) for _, store in kernel.stores)
    fields = {
        "row_axes": kernel.row_axes,
        "inputs": c_list("gp_type", map(_type, kernel.inputs)),
        "loads": c_list("gp_load", map(_load, kernel.loads.values())),
        "stores": c_list("gp_indices", stores),
        "outputs": c_list("gp_output", map(_output, kernel.outputs)),
        **own_fields,
    }
    yield f"static const gp_kernel {kernel.name} = {{"
    yield from (f"    .{name} = {value}," for name, value in fields.items())
    yield "};\n"


def _type(element: ElementType) -> str:
    return c_struct(onnx=element.onnx.value, bytes=element.bytes)


def _load(load: Load) -> str:
    if (piece := load.piece) is None:
        return c_struct(input=load.input, added_axes=load.added_axes)
    return c_struct(
        input=load.input,
        split_mode=f"GP_{piece.mode.name}",
        source=c_list("int", piece.source),
        axis=piece.axis,
        sizes=c_list("int64_t", piece.sizes),
        index=piece.index,
    )


def _output(output: Output) -> str:
    return c_struct(type=_type(output.storage), stores=len(output.stores), axis=output.axis)


def c_literal(value: object) -> str:
    """Print a parameter of an anchor. A tuple becomes an array, and a list a `gp_indices`."""
    if isinstance(value, tuple):
        return _braced(map(c_literal, value))
    if isinstance(value, list):
        return c_list("int", map(c_literal, value))
    if isinstance(value, Structs):
        return c_list(value.type_name, map(c_literal, value.items))
    if isinstance(value, Kernel):
        return f"{value.name}_inner"
    if isinstance(value, dict):
        members = {name: c_literal(member) for name, member in value.items() if name != "format"}
        if "format" in value:
            members["product"] = _product(value["format"])
        return c_struct(**members)
    if dataclasses.is_dataclass(value):
        return c_literal(vars(value))
    if isinstance(value, enum.Enum):
        return f"GP_{value.name}"
    if isinstance(value, float):
        return _NOT_FINITE[str(value)] if not math.isfinite(value) else value.hex()
    if isinstance(value, int):
        return str(value).lower()
    raise TypeError(f"{value!r} has no literal in C")


def _product(numbers: ProductFormat | ElementType | None) -> str:
    """Point to the record in `csrc/product/formats.h` for a format, or for a type of weights."""
    if isinstance(numbers, ElementType):
        return f"&GP_EXTERN(gp_{numbers.onnx.numpy().name})"
    return f"&GP_EXTERN(gp_{numbers.name if numbers else 'float32'})"


def product_units(value: object) -> Iterator[str]:
    """Name the files of `csrc` with the quantized products that some parameters point to."""
    if isinstance(value, ProductFormat):
        yield f"product/{value.name}.c"
    elif isinstance(value, dict | Structs):
        for member in value.items if isinstance(value, Structs) else value.values():
            yield from product_units(member)


def c_block(head: str, body: Iterable[str], tail: str = "}") -> Iterator[str]:
    yield head
    yield from (f"  {line}".rstrip() for line in body)
    yield tail


def c_value(kernel: Kernel, item: Immediate | Apply, name_of: Callable[[int], str]) -> str:
    """Print a call of a primitive, which every back end has under the same name."""
    if isinstance(item, Immediate):
        return f"gp_bits_{item.dtype}({item.bits:#x}u)"
    operand_type = kernel.instructions[item.operands[-1]].dtype
    return f"gp_{item.primitive}_{operand_type}({', '.join(map(name_of, item.operands))})"


def distinct(ops: Mapping[str, Kernel]) -> list[Kernel]:
    return sorted(set(ops.values()), key=lambda kernel: kernel.name)


def c_features(features: Iterable[Feature]) -> str:
    return " | ".join(f"GP_{feature.name}" for feature in features) or "0"


def _braced(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def c_struct(**members: object) -> str:
    return _braced(f".{name} = {value}" for name, value in members.items())


def c_list(item_type: str, items: Iterable[object]) -> str:
    listed = list(items)
    if not listed:
        return c_struct(count=0)
    return c_struct(count=len(listed), items=f"(const {item_type}[]){_braced(listed)}")
