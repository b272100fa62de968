"""In a dump, comments of the form `# layer: NAME` give the nodes that follow their layers."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator

import onnx

from graphpass.formats.protos import bodies
from graphpass.graph.layers import LAYERS_KEY, Layers, layers_in_name

LAYER_COMMENT = "# layer:"

_NAME = r'(?:\w+|"(?:[^"\\]|\\.)+")'
_FIRST_RESULT = re.compile(rf'(?:\[{_NAME}\]\s*)?(?:""\s*,\s*)*({_NAME})\s*(?:=|,[^()]*=)')


def apply_layer_comments(model: onnx.ModelProto, text: str, unescape: Callable[[str], str]) -> None:
    """ONNX's parser drops comments, so a node's line is found by its first result."""
    by_result: dict[str, deque[Layers | None]] = defaultdict(deque)
    layers: Layers | None = None
    follows_comment = False
    for line in map(str.strip, text.split("\n")):
        if line.startswith(LAYER_COMMENT):
            named = unescape(line.removeprefix(LAYER_COMMENT).strip())
            named = named.encode(errors="replace").decode()
            layers = (*(layers if layers and follows_comment else ()), *filter(None, [named]))
        elif match := _FIRST_RESULT.match(line):
            by_result[re.sub(r'\\(.)|"', r"\1", unescape(match[1]))].append(layers)
        follows_comment = line.startswith(LAYER_COMMENT)
    for node in _as_written([*model.graph.node, *(n for f in model.functions for n in f.node)]):
        lines = by_result[next(filter(None, node.output), "")]
        if lines and (own := lines.popleft()) is not None and own != layers_in_name(node.name):
            node.metadata_props.add(key=LAYERS_KEY, value="\n".join(own))


def _as_written(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Functions and branches may share the names of results, so the order tells those apart."""
    pending = list(nodes)[::-1]
    while pending:
        yield (node := pending.pop())
        pending += [inner for body in bodies(node) for inner in body.node][::-1]
