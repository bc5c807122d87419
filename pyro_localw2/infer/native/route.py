"""Whether a step runs the model or replays it, and the watch for anything that has changed."""

import logging
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import pyro
import torch
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor

from ...compiler.operations import Untraceable
from ...model.bound import BoundModel
from ...model.params import param_state
from ...model.run import Simulation
from ...population.covariates import covariates_of
from ...population.gate import Gate
from ...population.population import Population
from ..losses.terms import gradient_only, retreat

if TYPE_CHECKING:
    from .replay import Recorded

_FIRST_STEP = 4
"""A recording costs about as much as this many runs, which a shorter fit would not regain."""
_CHECK_EVERY = 50
_MOST_SEEN, _MOST_ELEMENTS, _FEW = 400, 256, 8
_LIBRARIES = {"torch", "pyro", "numpy", __name__.partition(".")[0]}
_LOG = logging.getLogger(__name__.partition(".")[0])


@dataclass(eq=False)
class Surroundings:
    """What a model can reach, nearest first: its arguments, closure, globals and attributes."""

    objects: list[Any]
    marks: list[Any]

    @staticmethod
    def of(*roots: Any) -> "Surroundings":
        waiting, objects, marks, seen = [*roots], list[Any](), list[Any](), set[int]()
        for x in waiting:
            if x is None or type(x) in (float, int, bool, str) or isinstance(x, np.generic):
                marks.append(x)
                continue
            if isinstance(x, Tensor):  # torch counts writes, and an optimiser's are followed
                marks.append(-1 if x.requires_grad or x.is_inference() else x._version)  # noqa: SLF001
                if x.numel() <= _FEW and not x.requires_grad:  # also those through .data
                    marks.append(str(x.tolist()))
            elif isinstance(x, np.ndarray):
                marks.append(x.flat[:: 1 + x.size // _MOST_ELEMENTS].tobytes())
            elif id(x) not in seen and len(waiting) < _MOST_SEEN:
                seen.add(id(x))
                waiting += _reached(x)[:_MOST_ELEMENTS]
            if not isinstance(x, tuple | list | dict | MethodType):
                objects.append(x)
        return Surroundings(objects, marks)

    def __eq__(self, other: Any) -> bool:
        same = other is not None and len(self.objects) == len(other.objects)
        return (
            same
            and all(map(operator.is_, self.objects, other.objects))
            and self.marks == other.marks
        )


def _reached(x: Any) -> list[Any]:
    if isinstance(x, tuple | list):
        return [*x]
    if isinstance(x, dict):
        return [y for item in x.items() for y in item]
    if isinstance(x, FunctionType):
        cells = [cell.cell_contents for cell in x.__closure__ or () if _filled(cell)]
        ours = str(x.__module__).partition(".")[0] not in _LIBRARIES
        named = [x.__globals__.get(name) for name in _names_in(x.__code__)] if ours else []
        return [*cells, *(y for y in named if y is not None), *(x.__defaults__ or ())]
    if isinstance(x, MethodType):
        return [x.__self__, x.__func__]
    if isinstance(x, partial):
        return [x.func, *x.args, *x.keywords.values()]
    if isinstance(x, ModuleType | type):
        return []
    own = [y for name, y in getattr(x, "__dict__", {}).items() if name != "_derived"]
    methods = [getattr(type(x), name, None) for name in ("forward", "__call__")]
    return own + [y for y in methods if isinstance(y, FunctionType)]


def _filled(cell: Any) -> bool:
    try:
        return cell.cell_contents is not cell
    except ValueError:
        return False


def _names_in(code: CodeType) -> list[str]:
    inner = (x for x in code.co_consts if isinstance(x, CodeType))
    return [*code.co_names, *(name for x in inner for name in _names_in(x))]


def _unhandled() -> bool:
    """A handler around the step may change the model, or want to see its sites."""
    return all(getattr(x, "param_only", False) for x in _PYRO_STACK)


@dataclass(eq=False)
class Route:
    """A model is replayed while nothing that it can reach changes, and its runs keep agreeing."""

    populations: list[Population] = field(default_factory=list)
    bound: BoundModel | None = None
    seen: Surroundings | None = None
    """As the last step left them, if it ran the model and could have replayed it."""
    calm: int = 0
    recordings: int = 0
    recorded: "Recorded | None" = None
    recorded_in: Surroundings | None = None
    refusal: str | None = None

    def _surroundings(self, model: Any, args: Any, kwargs: dict[str, Any]) -> Surroundings:
        assert self.bound is not None
        store = param_state()["params"]
        own = [(x.shared, str([x.loc.tolist(), x.scale.tolist()])) for x in self.populations]
        params = [store.get(k) for k, x in self.bound.plain.nodes.items() if x["type"] == "param"]
        return Surroundings.of(*args, kwargs, model, torch.get_default_dtype(), params, *own)

    def ran(self, bound: BoundModel, args: Any, populations: list[Population]) -> None:
        if self.refusal is None and _unhandled():
            self.bound, self.populations = bound, populations
            self.seen = self._surroundings(bound.model, args, bound.kwargs)

    def is_native(self, args: Any, kwargs: dict[str, Any], step: int, hierarchical: bool) -> bool:
        """Whether this step can be replayed."""
        if self.seen is None or self.bound is None or not _unhandled():
            return False
        if self._surroundings(self.bound.model, args, kwargs) != self.seen:
            self.calm = 0
            return False
        if self.recorded_in is not self.seen and self.recorded_in != self.seen:
            self.recorded = None
        self.recorded_in = self.seen
        self.calm += 1
        try:
            if self.recorded is None and step >= _FIRST_STEP and self.calm >= 4**self.recordings:
                self._record(args, kwargs, hierarchical)
            elif self.recorded is not None and self.calm % _CHECK_EVERY == 0:
                from .recording import check

                check(self.recorded)
        except Exception as reason:  # the model has run, so whatever is raised is the recording's
            self.refuse(str(reason) if isinstance(reason, Untraceable) else repr(reason))
        return self.recorded is not None

    def refuse(self, reason: str) -> None:
        self.recorded, self.seen, self.refusal = None, None, reason
        _LOG.info("Transport runs in torch, since the model was not recorded: %s.", reason)

    def _record(self, args: Any, kwargs: dict[str, Any], hierarchical: bool) -> None:
        from .recording import record  # imports numba

        assert self.bound is not None
        names = [x for each in self.populations for x in each.encoding.columns]
        data, self.recordings = covariates_of(args, kwargs, names), self.recordings + 1
        self.recorded = record(self.bound, self.populations, data, hierarchical)
        if self._surroundings(self.bound.model, args, kwargs) != self.seen:
            raise Untraceable("running it changes something")
        _LOG.info("Transport runs as native code.")

    def simulate(self, count: int, gates: list[Gate]) -> tuple[Simulation, Any]:
        """With a function of the distance, which gives the terms that `SimulationLoss` adds."""
        made = self.recorded
        assert made is not None
        for name in [*made.run.nodes][1:]:  # SVI trains the params that it sees
            pyro.param(name)
        pairs = zip(made.sites.draw(count), gates, strict=True)
        drawn = [x._replace(points=gate(x.points)) for x, gate in pairs]
        simulation, cost = made.simulate(made.sites.rows(drawn))
        if simulation.failures and len(made.sites.etas):
            self.refuse("a kept site has to retreat from failed solves")

        def terms(distance: Any) -> Iterator[Tensor | float]:
            if cost is not None:
                yield gradient_only(cost)
            if simulation.failures:
                own = zip(self.populations, drawn, strict=True)
                sites = [each.constrain(x.points).values() for each, x in own if each.width]
                values = [y.reshape(*simulation.failed.shape, -1) for x in sites for y in x]
                yield distance.value.detach().abs() * retreat(values, simulation.failed)
            weights = [x.log_weight for x in drawn if x.log_weight is not None]
            if weights and distance.potential is not None:
                yield gradient_only((distance.potential().flatten() * sum(weights)).sum())

        return simulation, terms
