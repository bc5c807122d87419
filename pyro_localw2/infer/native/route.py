"""Whether a step runs the model or replays it, and the watch for anything that has changed."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pyro
import torch
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor

from ...compiler.operations import Untraceable
from ...data.arrays import forget_derived
from ...model.bound import BoundModel
from ...model.params import param_state
from ...model.run import Simulation
from ...population.covariates import covariates_of
from ...population.gate import Gate
from ...population.population import Population, covariate_columns
from ..losses.terms import gradient_only, retreat
from ..notices import Notices
from .surroundings import Surroundings

if TYPE_CHECKING:
    from .replay import Recorded

_FIRST_STEP = 4
"""A recording costs about as much as this many runs, which a shorter fit would not regain."""
_CHECK_EVERY = 50
_LOG = logging.getLogger(__name__.partition(".")[0])


def _unhandled() -> bool:
    """A handler around the step may change the model, or want to see its sites."""
    return all(getattr(x, "param_only", False) for x in _PYRO_STACK)


@dataclass(eq=False)
class Route:
    """A model is replayed while nothing that it can reach changes, and its runs keep agreeing."""

    populations: list[Population] = field(default_factory=list)
    bound: BoundModel | None = None
    seen: Surroundings | None = None
    """The surroundings after the last step, if it ran the model and could have replayed it."""
    calm: int = 0
    """The steps since the surroundings last changed."""
    recordings: int = 0
    recorded: "Recorded | None" = None
    recorded_in: Surroundings | None = None
    refusal: str | None = None

    def _surroundings(self, model: Any, args: Any, kwargs: dict[str, Any]) -> Surroundings:
        assert self.bound is not None
        store = param_state()["params"]
        weights = [(x.shared, x.loc, x.scale) for x in self.populations]
        params = [store.get(k) for k, x in self.bound.plain.nodes.items() if x["type"] == "param"]
        return Surroundings(*args, kwargs, model, torch.get_default_dtype(), params, *weights)

    def ran(self, bound: BoundModel, args: Any, populations: list[Population]) -> None:
        if _unhandled():
            self.bound, self.populations = bound, populations
            self.seen = self._surroundings(bound.model, args, bound.kwargs)

    def is_native(
        self, args: Any, kwargs: dict[str, Any], step: int, hierarchical: bool, notices: Notices
    ) -> bool:
        """Whether this step can be replayed."""
        if self.seen is None or self.bound is None or not _unhandled():
            return False
        if (now := self._surroundings(self.bound.model, args, kwargs)) != self.seen:
            if now.has_objects_of(self.seen) and now.contents != self.seen.contents:
                forget_derived()  # the write may be one that torch has not counted
            self.calm = 0
            return False
        if self.refusal is not None:
            return False
        if self.recorded_in is not self.seen and self.recorded_in != self.seen:
            self.recorded = None
        self.recorded_in = self.seen
        self.calm += 1
        try:
            if self.recorded is None and step >= _FIRST_STEP and self.calm >= 4**self.recordings:
                self._record(args, kwargs, hierarchical)
            elif self.recorded is not None and self.calm % _CHECK_EVERY == 0:
                self._check(args, kwargs, notices)
        except Exception as reason:  # the model has run, so whatever is raised is the recording's
            self.refuse(str(reason) if isinstance(reason, Untraceable) else repr(reason))
        return self.recorded is not None

    def refuse(self, reason: str) -> None:
        self.recorded, self.refusal = None, reason
        _LOG.info("Transport runs in torch, since the model was not recorded: %s.", reason)

    def _record(self, args: Any, kwargs: dict[str, Any], hierarchical: bool) -> None:
        from .recording import record  # imports numba

        assert self.bound is not None
        data = covariates_of(args, kwargs, [*covariate_columns(self.populations)])
        self.recordings += 1
        self.recorded = record(self.bound, self.populations, data, hierarchical)
        if self._surroundings(self.bound.model, args, kwargs) != self.seen:
            raise Untraceable("running it changes something")
        _LOG.info("Transport runs as native code.")

    def _check(self, args: Any, kwargs: dict[str, Any], notices: Notices) -> None:
        from .recording import check

        assert self.recorded is not None
        try:
            check(self.recorded)
        except Untraceable:
            with suppress(Untraceable):  # then it was only rounding that parted them
                self._record(args, kwargs, self.recorded.hierarchical)
                check(self.recorded)
                notices.say(
                    "replayed",
                    f"The model has changed within the last {_CHECK_EVERY} steps, which used it as "
                    "it was before. From now on it is run in every step. Pass what changes as an "
                    "argument, or use LocalW2Loss(compiled=False).",
                )
            raise

    def simulate(self, count: int, gates: list[Gate]) -> tuple[Simulation, Any]:
        """``count`` simulations, and a function from their distance to the loss's other terms."""
        recorded = self.recorded
        assert recorded is not None
        for name in [*recorded.run.nodes][1:]:  # SVI trains the params that it sees
            pyro.param(name)
        pairs = zip(recorded.sites.draw(count), gates, strict=True)
        drawn = [x._replace(points=gate(x.points)) for x, gate in pairs]
        simulation, cost = recorded.simulate(recorded.sites.rows(drawn))
        if simulation.failures and len(recorded.sites.etas):
            self.refuse("a kept site has to retreat from failed solves")

        def terms(distance: Any) -> Iterator[Tensor | float]:
            if cost is not None:
                yield gradient_only(cost)
            if simulation.failures:
                both = zip(self.populations, drawn, strict=True)
                sites = [part.constrain(x.points).values() for part, x in both if part.width]
                values = [y.reshape(*simulation.failed.shape, -1) for x in sites for y in x]
                yield distance.value.detach().abs() * retreat(values, simulation.failed)
            weights = [x.log_weight for x in drawn if x.log_weight is not None]
            if weights and distance.potential is not None:
                yield gradient_only((distance.potential().flatten() * sum(weights)).sum())

        return simulation, terms
