"""``mu`` and ``tau`` of ``k ~ LogNormal(mu, tau)``, where the population of ``k`` is learned.

The data see only that population. These are the values under which it is most probable, and so for
a Gaussian one they are its own maximum-likelihood centre and spread.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy import ndarray as Array
from torch.distributions import MultivariateNormal

from ..._process import default_device, seeded
from ...likelihood.joint import Joint
from ...model.bound import as_far_as
from ...model.observations import unwrapped
from ...model.run import Run, Values
from ...population.learned import even_values
from ...population.population import Population
from .newton import maximise, positive

_DRAWS = 4096
_WEIGHT = 1e3
"""The prior is fitted as if to so many subjects."""


def wants_correlations(joint: Joint) -> bool:
    """Whether the model gives a learned site a covariance matrix, or a correlation is known."""
    if known := joint.knowledge and joint.knowledge.known:
        given = [*known.fixed, *known.earlier]
        if any(kind == "correlation" and value for _, kind, value, *_ in given):
            return all(x.options.get("correlated", True) for x in joint.populations)
    sites = [
        x
        for each in joint.populations
        if each.options.get("correlated", True)
        for x in each.varying
    ]
    nodes = (joint.bound.plain.nodes.get(site.name) for site in sites)
    return any(x and isinstance(unwrapped(x["fn"]), MultivariateNormal) for x in nodes)


@dataclass(frozen=True, eq=False)
class Description:
    """The mean log prior of the populations' draws, as a function of the ``unseen`` values."""

    joint: Joint
    draws: Values
    shared: Array
    unseen: Array
    noise = 0.0, 0.0

    @staticmethod
    def of(
        joint: Joint, populations: list[Population], shared: Array, unseen: Array
    ) -> "Description":
        with default_device(joint.runner.device), seeded(0):
            draws = even_values(populations, joint.bound, 2 * math.ceil(_DRAWS / 2 / len(joint)))
        return Description(joint, draws, shared, unseen)

    @cached_property
    def objective(self) -> tuple[float, Array]:
        joint, batches = self.joint, []
        leaves, count = joint.shared.leaves, len(next(iter(self.draws.values())))

        @torch.enable_grad()
        def read(run: Run) -> Values:
            sites = [run.nodes[name] for name in self.draws]
            total = torch.stack([x["fn"].log_prob(x["value"]).double().sum() for x in sites]).sum()
            batches.append([total.item(), *joint.shared.gradient(total + 0 * leaves[0].sum())])
            return {}

        with (
            joint.shared.at(self.shared, True) as shared,
            default_device(joint.runner.device),
            seeded(0),
        ):
            as_far_as(joint.bound, [*self.draws], gradient=True).map(
                read, shared, self.draws, count
            )
        total = _WEIGHT / count / len(joint) * np.sum(batches, 0)
        return total[0], total[1:][self.unseen]

    def information(self) -> Array:
        steps = 1e-3 * np.eye(len(self.unseen))
        rows = np.array([self.moved(-x).objective[1] - self.moved(x).objective[1] for x in steps])
        return (rows + rows.T) / 4e-3

    def moved(self, step: Array) -> "Description":
        shared = self.shared.copy()
        shared[self.unseen] += step
        return replace(self, shared=shared)


@dataclass(frozen=True, eq=False)
class Hyperparameters:
    """Their maximum, which follows a small change of the populations by one step of Newton's."""

    top: Description | None
    inverse: Array

    @staticmethod
    def of(
        joint: Joint, populations: list[Population], shared: Array, seen: Array
    ) -> "Hyperparameters":
        unseen = np.setdiff1d(np.arange(len(shared)), seen)
        if not len(unseen) or not any(x.varying or x.discrete for x in populations):
            return Hyperparameters(None, np.zeros((0, 0)))
        summit = maximise(Description.of(joint, populations, shared, unseen), 1e-3, steps=200)
        top = summit.surface.moved(summit.step)
        return Hyperparameters(top, np.linalg.inv(positive(top.information())))

    def given(self, populations: list[Population], shared: Array) -> Array:
        """The shared values, with these among them."""
        if (top := self.top) is None:
            return shared
        shared = shared.copy()
        shared[top.unseen] = top.shared[top.unseen]
        here = Description.of(top.joint, populations, shared, top.unseen)
        return here.moved(self.inverse @ here.objective[1]).shared
