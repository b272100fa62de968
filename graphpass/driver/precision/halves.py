"""The search for the target portable, which finds the nodes that have to stay in float32.

First those stay whose values may leave float16's range. If the error is still too large, the rest
is cut into ever smaller runs of nodes, to find the few that cause most of it.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
import shutil
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from graphpass.driver import resolve
from graphpass.driver.compilation import Compilation, StagedModel
from graphpass.driver.precision import half_probe
from graphpass.driver.precision.choose import Choice
from graphpass.driver.precision.gauges import Gauge, on_cpu, read_gauges, saved
from graphpass.driver.precision.report import LayerPrecision
from graphpass.driver.precision.search import Search
from graphpass.driver.precision.trials import RECORD, real_inputs
from graphpass.errors import InputError, RunError
from graphpass.formats.load import load_model
from graphpass.graph.constants import constant_tensor
from graphpass.graph.dataflow import downstream, size_sources
from graphpass.graph.layers import layer_of
from graphpass.graph.names import node_label
from graphpass.graph.walk import operands, reachable, users
from graphpass.ops import versions
from graphpass.ops.float16 import CASTS
from graphpass.ops.kinds import PRODUCTS
from graphpass.passes import float16_limits as limits
from graphpass.passes.base import Context
from graphpass.passes.precision import WIDE, NumberType
from graphpass.passes.to_float16 import Part, ToFloat16, parts_of, with_weights
from graphpass.pipeline.manager import NamedPass, run_pipeline, with_pass
from graphpass.progress import Step
from graphpass.runtime.sessions import run_once
from graphpass.runtime.setup import Feed
from graphpass.shapes.analysis import Facts
from graphpass.verify.model_under_test import ModelUnderTest
from graphpass.verify.rounded import with_every_value_rounded

FLOAT16 = NumberType(bits=16, name="float16")

_HEADROOM = 16
"""On other inputs, a value may be this many times as large or as small as it was seen to be."""
_MAX_CUTS = 48
_MIN_ISLAND = 3
"""Fewer nodes among others of float32 do not repay their casts."""
_WEIGHTS_WORTH = 4
_NOT_REPORTED = CASTS | {"Constant", "ConstantOfShape", "If", "Loop", "Range", "Shape", "Size"}


class HalfSearch(Search):
    """A layer is a run of the model's parts here, and its key is that of a Python slice."""

    def __init__(self, job: Compilation) -> None:
        names = real_inputs(job.cases)
        self._path = _before_conversion(job)
        model = load_model(self._path)
        self._parts, self._facts = parts_of(model), Facts(model)
        floats = (v for v in model.graph.inputs if self._facts[v].dtype == ir.DataType.FLOAT)
        unknown = {value for value in floats if value.name not in names and not value.const_value}
        self._reasons = self._known_beforehand(model, unknown)
        self._runs: list[str] = []
        self._refused_ops: set[str] = set()
        probe = load_model(self._path)
        half_probe.add_switches(probe, self._candidates())
        super().__init__(job, on_cpu(job, "the probe", saved(job, probe)))
        self._reasons = self._out_of_range() | self._reasons
        if unknown and not job.cases:
            job.notes.append(
                "without real inputs, the scale of the data is not known, so the nodes that follow "
                f"it only store their weights in float16. {RECORD}"
            )
        elif not job.cases:
            job.notes.append(
                f"the budget and the ranges were checked on generated inputs. {RECORD}"
            )

    def _known_beforehand(self, model: ir.Model, unknown: set[ir.Value]) -> dict[Part, str]:
        reasons: dict[Part, str] = {}
        reasons.update(limits.nodes_at_risk(model, self._facts, unknown).items())
        deciding, scaled = size_sources(model), downstream(model.graph, unknown)
        for part in self._parts:
            values = part.outputs if isinstance(part, ir.Node) else [part]
            if not deciding.isdisjoint(values):
                reasons[part] = "it decides a size, which any error could change"
            elif isinstance(part, ir.Value) and (tensor := constant_tensor(part)):
                results = (value for reader in users(part) for value in reader.outputs)
                if not limits.holds(tensor.numpy(), is_any_scale=not scaled.isdisjoint(results)):
                    reasons[part] = "some of its weights are too large or too small for float16"
        return reasons

    def _candidates(self) -> list[int]:
        return [index for index, part in enumerate(self._parts) if part not in self._reasons]

    def _out_of_range(self) -> dict[Part, str]:
        self._job.settings.progress("measuring the range of every value")
        model = load_model(self._path)
        parts, facts = parts_of(model), Facts(model)
        gauges: dict[ir.Node, list[Gauge]] = {}
        owners: dict[Gauge, Part] = {}
        for index in self._candidates():
            if isinstance(node := parts[index], ir.Node):
                values = (v for v in limits.floats_of(node, facts) if not constant_tensor(v))
                gauges[node] = [Gauge(1, partial(half_probe.largest_size, v)) for v in values]
                owners |= dict.fromkeys(gauges[node], self._parts[index])
        readings = read_gauges(self._job, model, gauges, list(self._trials.expected))
        idle = (owner for gauge, owner in owners.items() if gauge not in readings)
        reasons = dict.fromkeys(idle, "it does not run on these inputs")
        for gauge in sorted(readings, key=lambda gauge: readings[gauge].item()):
            peak, owner = readings[gauge].item(), owners[gauge]
            if peak * _HEADROOM > limits.LARGEST:
                problem = "overflows" if peak > limits.LARGEST else "leaves too little room in"
                reasons[owner] = f"a value reaches {peak:.2g}, which {problem} float16"
            elif 0 < peak < limits.LEAST_NORMAL * _HEADROOM:
                reasons[owner] = f"a value stays under {peak:.2g}, where float16 loses digits"
        return reasons

    def _gains(self) -> dict[str, dict[NumberType, float]]:
        """Cut the run in two that has the most error for its worth, unless all can be rounded."""
        candidates, worth = self._candidates(), self._worth()

        def entry(first: int, end: int) -> tuple[float, int, int]:
            error = self._quick_error({f"{first}:{end}": FLOAT16})
            return -(error**2), first, end

        runs, done = [(0.0, 0, len(candidates))] if candidates else [], []
        used = self._used_by_all({f"0:{len(candidates)}": FLOAT16})
        is_too_much = self._trials.forecast(used) > 1
        if is_too_much:
            self._trials.learn_from(used)
        for cut in range(_MAX_CUTS if is_too_much else 0):
            while runs and runs[0][2] - runs[0][1] == 1:
                done.append(heapq.heappop(runs))
            if not runs:
                break
            self._job.settings.progress(
                Step("finding the nodes that cost the most", cut, _MAX_CUTS)
            )
            _, first, end = heapq.heappop(runs)
            for own in itertools.pairwise((first, (first + end) // 2, end)):
                heapq.heappush(runs, entry(*own))
        gains = {f"{a}:{b}": {FLOAT16: sum(worth[a:b])} for _, a, b in sorted([*runs, *done])}
        self._runs = list(gains)
        return gains

    def _worth(self) -> list[float]:
        """A product is taken to cost what its weights do."""

        def weights(part: Part) -> int:
            if isinstance(part, ir.Node):
                return sum(map(weights, operands(part))) if part.op_type in PRODUCTS else 0
            return tensor.size if (tensor := constant_tensor(part)) else 0

        sizes = [weights(self._parts[index]) for index in self._candidates()]
        total = max(sum(sizes), 1) / _WEIGHTS_WORTH
        return [size / total + 1 / len(sizes) for size in sizes]

    def _in_runs(self, choice: Choice) -> set[Part]:
        candidates = self._candidates()
        runs = (candidates[slice(*map(int, key.split(":")))] for key in choice)
        return {self._parts[index] for run in runs for index in run}

    def _converted(self, choice: Choice) -> set[Part]:
        """A node needs its weights in float16, and enough neighbours."""
        chosen = self._in_runs(choice)
        weights = {part for part in chosen if isinstance(part, ir.Value)}
        nodes = {
            part
            for part in chosen
            if isinstance(part, ir.Node) and part.op_type not in self._refused_ops
            if chosen.issuperset(with_weights(part))
        }

        def neighbours(node: ir.Node) -> list[ir.Node]:
            return [other for other in (*node.predecessors(), *node.successors()) if other in nodes]

        converted: set[Part] = set(weights)
        while nodes:
            island = reachable([next(iter(nodes))], neighbours)
            nodes.difference_update(island)
            if len(island) >= _MIN_ISLAND or any(node.op_type in PRODUCTS for node in island):
                converted.update(island)
        return converted

    def _run(self, choice: Choice, feed: Feed) -> Feed:
        chosen = self._in_runs(choice)
        switches = np.array([part in chosen for part in self._parts], bool)
        return self._probe.run(feed | {half_probe.SWITCHES: switches})

    def _pipeline(self, choice: Choice) -> list[NamedPass]:
        converted = self._converted(choice)
        while (culprit := self._breaking_the_optimizer(converted)) is not None:
            self._refused_ops.add(culprit.op_type)
            converted = self._converted(choice)
        return with_pass(self._job.pipeline, ToFloat16, self._pass_for(converted))

    def _pass_for(self, converted: Container[Part]) -> ToFloat16:
        return ToFloat16(frozenset(i for i, part in enumerate(self._parts) if part in converted))

    def _breaking_the_optimizer(self, converted: set[Part]) -> ir.Node | None:
        """onnxruntime refuses some valid graphs of float16, and its optimizer crashes on others.
        Return the first node with which that happens.
        """
        nodes = [part for part in self._parts if isinstance(part, ir.Node) and part in converted]

        def fails(count: int) -> bool:
            context = Context(load_model(self._path), self._job.target)
            self._pass_for(converted.difference(nodes[count:])).run(context)
            setup = resolve.reference_setup(self._job.settings, saved(self._job, context.model))
            try:
                run_once(replace(setup, optimized=True), self._trials.chosen_on[0].feed)
            except RunError:
                return True
            finally:
                shutil.rmtree(Path(str(setup.model)).parent)
            return False

        self._job.settings.progress("trying onnxruntime's optimizer on it")
        if not fails(len(nodes)) or fails(0):
            return None
        return nodes[bisect.bisect_left(range(len(nodes)), True, lo=1, key=fails) - 1]

    def _finished(self, staged: StagedModel) -> ModelUnderTest:
        subject = on_cpu(self._job, "the optimized model", staged.runnable)
        if (setup := with_every_value_rounded(subject)) is None:
            return subject
        return on_cpu(self._job, subject.label, Path(str(setup.model)))

    def _describe(self, choice: Choice) -> Sequence[LayerPrecision]:
        converted, chosen = self._converted(choice), self._in_runs(choice)
        used: dict[Part, float | None] = {}
        for key in set(self._runs) - choice.keys():
            used |= dict.fromkeys(self._in_runs({key: FLOAT16}), self._used_alone(key, FLOAT16))
        layers = []
        for node in (part for part in self._parts if isinstance(part, ir.Node)):
            if node.op_type in _NOT_REPORTED or not limits.floats_of(node, self._facts):
                continue
            own = with_weights(node)[::-1]
            cause = next((part for part in own if part not in chosen), None)
            reason = None
            if cause is not None:
                reason = self._reasons.get(cause) or self._why_not_lower()
            elif node.op_type in self._refused_ops:
                reason = "onnxruntime fails on this model with that op in float16"
            elif node not in converted:
                reason = (
                    "its neighbours stay in float32, so the casts would cost more than it gains"
                )
            layer = LayerPrecision(
                name=node_label(node),
                op_type=node.op_type,
                layer=layer_of(node),
                bits=WIDE if reason else FLOAT16.bits,
                share=None,
                reason=reason,
                budget_used=None if cause is None else used.get(cause),
            )
            layers.append(layer)
        return layers


def _before_conversion(job: Compilation) -> Path:
    """Write the model as the pass float16 will find it."""
    kinds = [type(entry.action) for entry in job.pipeline]
    if ToFloat16 not in kinds:
        raise InputError("--precision needs the pass float16, which this pipeline lacks")
    context = Context(job.source.load(), job.target)
    run_pipeline(context, job.pipeline[: kinds.index(ToFloat16)], job.settings.progress)
    if (opset := context.model.opset_imports.get("", 0)) < versions.WHERE:
        raise InputError(f"float16 needs opset {versions.WHERE}, not {opset}. Add --opset 13")
    return saved(job, context.model)
