"""In a dump, comments of the form `# layer: NAME` give the nodes that follow their layers."""

from __future__ import annotations

import re
from collections.abc import Callable

import onnx

from graphpass.formats.protos import graphs_and_functions
from graphpass.graph.layers import LAYERS_KEY, Layers, layers_in_name

LAYER_COMMENT = "# layer:"

_NAME = r'(?:\w+|"(?:[^"\\]|\\.)+")'
_FIRST_RESULT = re.compile(rf'(?:\[{_NAME}\]\s*)?(?:""\s*,\s*)*({_NAME})\s*(?:=|,[^()]*=)')


def apply_layer_comments(model: onnx.ModelProto, text: str, unescape: Callable[[str], str]) -> None:
    """ONNX's parser drops comments, so a node's line is found by its first result."""
    by_result: dict[str, Layers] = {}
    layers: Layers | None = None
    follows_comment = False
    for line in map(str.strip, text.split("\n")):
        if line.startswith(LAYER_COMMENT):
            named = unescape(line.removeprefix(LAYER_COMMENT).strip())
            layers = (*(layers if layers and follows_comment else ()), *filter(None, [named]))
        elif layers is not None and (match := _FIRST_RESULT.match(line)):
            by_result[re.sub(r'\\(.)|"', r"\1", unescape(match[1]))] = layers
        follows_comment = line.startswith(LAYER_COMMENT)
    for owner in graphs_and_functions(model):
        for node in owner.node:
            own = by_result.get(next(filter(None, node.output), ""))
            if own is not None and own != layers_in_name(node.name):
                node.metadata_props.add(key=LAYERS_KEY, value="\n".join(own))
