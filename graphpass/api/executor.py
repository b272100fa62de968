"""`graphpass.Executor`: running a graph through plans that are specialized to its arguments."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike

from graphpass.autodiff.split import Half, split_forward_backward
from graphpass.driver import resolve
from graphpass.driver.build import LibraryBuilder
from graphpass.driver.job import Job, ModelLike
from graphpass.driver.scratch import temporary_directory
from graphpass.driver.settings import PathLike, Settings
from graphpass.errors import InputError, RunError, suggestion
from graphpass.formats.save import save_model
from graphpass.frontends.edits import Edits
from graphpass.graph.constants import Array
from graphpass.passes.base import Context
from graphpass.pipeline.manager import run_pipeline
from graphpass.pipeline.targets import target_for
from graphpass.runtime.engine import Engine
from graphpass.runtime.setup import SessionSetup
from graphpass.verify.feeds import Case, conform


@dataclass(frozen=True)
class ArgumentSpec:
    """All that a plan depends on. Sizes are no part of it."""

    arguments: tuple[tuple[str, str, int], ...]
    """The name, dtype and rank of each argument that is present."""
    requires_grad: tuple[str, ...]
    provider: str


class Plan:
    """An optimized graph, ready to run."""

    def __init__(self, spec: ArgumentSpec, forward: Half, threads: int) -> None:
        self.spec = spec
        self.subgraphs: tuple[str, ...] = ()
        """The differentiable subgraphs that stayed regions of their own."""
        self.saved: tuple[str, ...] = ()
        self.backward: Executor | None = None
        """The executor of the backward graph, once that has run."""
        self._backward_half: Half | None = None
        self._threads, self._engine, self._lock = threads, Engine(), threading.Lock()
        self._folder = temporary_directory()  # it holds the data file while the plan lives
        model = Path(self._folder.name, "plan.onnx")
        libraries = _build_kernels(forward, model.parent, spec.provider)
        save_model(forward.model, model)
        self._inputs = {value.name or "" for value in forward.model.graph.inputs}
        self._engine.open(0, SessionSetup(model, libraries, True, threads, spec.provider))
        weakref.finalize(self, self._folder.cleanup)

    def _run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        return self._engine.run(0, {name: a for name, a in feed.items() if name in self._inputs})

    def _backward_executor(self) -> Executor:
        with self._lock:
            if self.backward is None:
                assert self._backward_half is not None
                self.backward = _BackwardExecutor(self._backward_half, self._threads)
        return self.backward


class Call(Mapping[str, Array]):
    """The outputs of one run by name, with what its backward needs."""

    def __init__(self, plan: Plan, feed: dict[str, Array], results: dict[str, Array]) -> None:
        self.plan = plan
        self._known = feed | results
        self._outputs = {name: a for name, a in results.items() if name not in plan.saved}

    def __getitem__(self, name: str) -> Array:
        return self._outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def backward(self, gradients: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Take the gradients of some outputs, and return those that were required, by name."""
        if (half := self.plan._backward_half) is None:
            raise InputError("nothing in this call requires a gradient")
        floats = {
            name: a for name, a in self.items() if getattr(a, "dtype", np.dtype(int)).kind == "f"
        }
        for name in gradients:
            if name not in floats:
                raise InputError(f"there is no float output {name!r}. {suggestion(name, floats)}")
        known = dict(self._known)
        for name, output in floats.items():
            seed = (
                np.asarray(gradients[name], output.dtype)
                if name in gradients
                else np.zeros_like(output)
            )
            if seed.shape != output.shape:
                raise InputError(
                    f"the gradient of {name!r} is {list(seed.shape)}, not {list(output.shape)}"
                )
            known[f"{name}.grad"] = seed
        feed = {
            n: known[n] for value in half.model.graph.inputs if (n := value.name or "") in known
        }
        results = self.plan._backward_executor().run(feed, provider=self.plan.spec.provider)
        return {name.removesuffix(".grad"): data for name, data in results.items()}


class Executor:
    """Runs a model, with or without gradients. It may be called from several threads.

    A weight that is not among the arguments is a constant of the plan.
    """

    def __init__(
        self,
        model: ModelLike,
        *,
        weights: PathLike | None = None,
        trust_dim_names: bool = False,
        threads: int = 0,
        max_plans: int = 16,
    ) -> None:
        if max_plans < 1 or threads < 0:
            raise InputError("max_plans has to be positive, and threads not negative")
        self._model = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        if not isinstance(self._model, bytes):
            if not Path(self._model).is_file():
                raise InputError(f"{self._model}: there is no such file")
            self._model = Path(self._model).absolute()
        self._weights = None if weights is None else Path(weights).absolute()
        self._trusts_dim_names, self._threads, self._max_plans = trust_dim_names, threads, max_plans
        self._plans: OrderedDict[ArgumentSpec, Plan] = OrderedDict()
        self._cache_lock, self._build_lock = threading.Lock(), threading.Lock()

    @property
    def plans(self) -> tuple[Plan, ...]:
        """The cache holds these plans. The least recently used comes first."""
        with self._cache_lock:
            return tuple(self._plans.values())

    def run(
        self,
        inputs: Mapping[str, ArrayLike | None],
        *,
        requires_grad: str | Iterable[str] = (),
        provider: str = "cpu",
    ) -> Call:
        """Run the model.

        `inputs` may name weights too, and None stands for an absent one. `requires_grad` takes
        globs.
        """
        feed = {name: np.asarray(data) for name, data in inputs.items() if data is not None}
        kinds = sorted((name, array.dtype.name, array.ndim) for name, array in feed.items())
        patterns = {requires_grad} if isinstance(requires_grad, str) else set(requires_grad)
        spec = ArgumentSpec(tuple(kinds), tuple(sorted(patterns)), provider)
        try:
            plan = self._cached(spec) or self._add(spec, feed)
            return Call(plan, feed, plan._run(feed))
        except RunError as error:
            raise InputError(f"the model does not run on these inputs: {error}") from error

    def _cached(self, spec: ArgumentSpec) -> Plan | None:
        with self._cache_lock:
            if spec in self._plans:
                self._plans.move_to_end(spec)
            return self._plans.get(spec)

    def _add(self, spec: ArgumentSpec, feed: dict[str, Array]) -> Plan:
        # Calls that have their plan go on while another is built.
        with self._build_lock:
            plan = self._cached(spec) or self._build(spec, feed)
            with self._cache_lock:
                self._plans[spec] = plan
                if len(self._plans) > self._max_plans:
                    self._plans.popitem(last=False)
        return plan

    def _load(self, spec: ArgumentSpec, feed: dict[str, Array]) -> ir.Model:
        return Job(Settings(weights=self._weights, inputs=[feed])).open(self._model)[1]

    def _build(self, spec: ArgumentSpec, feed: dict[str, Array]) -> Plan:
        model = self._load(spec, feed)
        _specialize(model, feed)
        Edits(wrt=spec.requires_grad, trusts_dim_names=self._trusts_dim_names).apply(model)
        conform(Case("the arguments", feed), model)
        settings = Settings(provider=spec.provider, wrt=spec.requires_grad)
        context = Context(model, resolve.target_of(settings))
        run_pipeline(context, resolve.pipeline_of(settings, context.target))
        if not spec.requires_grad:
            return Plan(spec, Half(context.model, context.kernels), self._threads)
        halves = split_forward_backward(context)
        plan = Plan(spec, halves.forward, self._threads)
        plan.subgraphs, plan.saved = halves.subgraphs, halves.saved
        plan._backward_half = halves.backward
        return plan


class _BackwardExecutor(Executor):
    """The backward graph was optimized together with the forward, where more shapes were known."""

    def __init__(self, half: Half, threads: int) -> None:
        super().__init__(b"", threads=threads)
        self._half = half

    def _load(self, spec: ArgumentSpec, feed: dict[str, Array]) -> ir.Model:
        return self._half.model.clone()

    def _build(self, spec: ArgumentSpec, feed: dict[str, Array]) -> Plan:
        if spec.requires_grad:
            return super()._build(spec, feed)
        return Plan(spec, self._half, self._threads)


def _build_kernels(half: Half, folder: Path, provider: str) -> tuple[Path, ...]:
    """Return the libraries to load. Where kernels cannot run, this warns and the plan has none."""
    builder, library = LibraryBuilder(target_for(None, provider).backend, folder), None
    try:
        library = builder.for_pipeline(half.kernels)
    except InputError as error:
        builder.notes.append(f"the model runs without generated kernels, because {error}")
    for note in builder.notes:
        warnings.warn(note, stacklevel=2)
    return () if library is None else (library,)


def _specialize(model: ir.Model, feed: Mapping[str, Array]) -> None:
    """Make inputs of exactly what is given, and give them the ranks that they lack."""
    graph = model.graph
    for name, weight in graph.initializers.items():
        if name in feed and not weight.is_graph_input():
            graph.inputs.append(weight)
        elif name not in feed and weight.is_graph_input():
            graph.inputs.remove(weight)
    for value in graph.inputs:
        if value.name in feed and value.shape is None and isinstance(value.type, ir.TensorType):
            value.shape = ir.Shape([None] * feed[value.name or ""].ndim)
