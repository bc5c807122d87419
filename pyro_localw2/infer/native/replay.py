"""Simulate a study without running its model, from one run that was recorded as native code.

The code leads from each subject's draw and the shared values, through any solves, to the parameters
of every measurement's distribution. Torch then draws from those as it does in a run of the model.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from ...compiler.expression import ZERO, Expr, equal, rows, where
from ...compiler.mapping import Inputs, Mapped
from ...compiler.slopes import Slopes, slopes_of, stacked
from ...dynamics.ode.compiled import Replay
from ...dynamics.solution import Solution
from ...model.bound import BoundModel
from ...model.coordinates import Coordinates
from ...model.observations import Observation
from ...model.run import Run, Simulation, Values
from ...population.population import Population, Standard


@dataclass(frozen=True, eq=False)
class Sites:
    """A subject's row has each population's point and classes, and then the kept sites' etas."""

    populations: list[Population]
    inputs: list[Tensor | None]
    """Each population's covariates, for the ``subjects``."""
    subjects: int
    etas: Coordinates

    def draw(self, copies: int) -> list[Standard]:
        given = (x if x is None else x.repeat(copies, 1) for x in self.inputs)
        pairs = zip(self.populations, given, strict=True)
        return [population.standard(copies * self.subjects, x) for population, x in pairs]

    def rows(self, drawn: Sequence[Standard]) -> Tensor:
        """``(K * N, columns)``, with fresh etas."""
        count, like = len(drawn[0].points), self.etas.loc
        parts = [y for x in drawn for y in (x.points, *x.classes.values())]
        parts += [like.new_empty(count, len(x.loc)).normal_() for x in self.etas.sites]
        if len(parts) == 1:
            return parts[0]
        return torch.cat([x.reshape(count, x.numel() // count).to(like) for x in parts], 1)

    def values(self, draws: Tensor) -> Values:
        """Each site's values, from ``(K, N, columns)`` rows."""
        values, start = Values(), 0
        for population in self.populations:
            if population.width:
                points = draws[..., start : (start := start + population.width)]
                values |= population.constrain(points)
            for site in population.discrete:
                label = draws[..., start : (start := start + math.prod(site.shape))]
                label = label.reshape(*draws.shape[:2], *site.shape).detach()
                values[site.name] = label if site.support["kind"] == "bernoulli" else label.long()
        return values | (self.etas.constrain(draws[..., start:]) if len(self.etas) else {})


@dataclass(frozen=True, eq=False)
class Recorded:
    """A model as native code. It reads a subject's row of this ``width``, and then the ``leaves``.

    ``groups`` are the parameters of each site in turn and, if it is ``hierarchical``, the cost of
    the draw under its priors.
    """

    bound: BoundModel
    sites: Sites
    width: int
    leaves: list[Tensor]
    run: Run
    hierarchical: bool
    solves: list[Replay]
    groups: tuple[tuple[Expr, ...], ...]
    dtypes: list[torch.dtype]
    data: Inputs
    observed: list[Tensor]
    """A copy of each site's measurements, with NaN for a gap."""

    def simulate(self, draws: Tensor, moves: Any = 0.0) -> tuple[Simulation, Tensor | None]:
        """A simulation at the arguments of `parameters`, and any mean cost under the priors."""
        parameters, status = self.parameters(draws, moves)
        given = iter(parameters)
        sites = [Redrawn(x, [next(given) for _ in parameters_of(x)]) for x in self.run.sites]
        like = parameters[0]
        run = replace(self.run, outer=like.shape[:1], solutions=[Solution(like, status)])
        vars(run)["sites"] = sites
        cost = parameters[-1][:, :, 0, 0].mean() if self.hierarchical else None
        return Simulation.of(run.outcomes(), [run]), cost

    def parameters(self, draws: Tensor, moves: Any = 0.0) -> tuple[Sequence[Tensor], np.ndarray]:
        """Each group as ``(K, N, T, D)``, and the solves' status, at ``K * N`` subjects' rows.

        ``moves`` are added to the shared values, and may have a row for each of those.
        """
        wanted = torch.is_grad_enabled() and any(x.requires_grad for x in (draws, *self.leaves))
        moving = self.slopes.moving if wanted else ((),) * len(self.solves)
        count, (subjects, times) = len(draws), self.data.value.shape[:2]
        shared = np.concatenate([[], *(x.numpy(force=True).ravel() for x in self.leaves)])
        points, subject = np.empty((count, self.width + len(shared))), np.arange(count) % subjects
        points[:, : self.width], points[:, self.width :] = draws.numpy(force=True), shared + moves
        given = Inputs(points, self.data.subject, shared=self.data.shared, rows=subject)
        solves = zip(self.solves, moving, strict=True)
        solved = [solve(Mapped(solve.inputs)(given)[0], subject, x) for solve, x in solves]
        status = reduce(np.maximum, [x for _, x in solved], np.zeros(count, np.int64))
        states = stacked([x for x, _ in solved]) if solved else given.state
        given = given._replace(value=self.data.value, state=states[:1])
        shape = len(self.groups), -1, subjects, times, len(self.groups[0])
        groups = Mapped((), self.groups)(given)[1].reshape(shape)
        parameters = [torch.from_numpy(x).to(y) for x, y in zip(groups, self.dtypes, strict=True)]
        if not wanted:
            return parameters, status
        pull_back = partial(self._pull_back, given._replace(state=states))
        return _Attached.apply(parameters, pull_back, draws, *self.leaves), status

    @cached_property
    def slopes(self) -> Slopes:
        outputs = [x for group in self.groups for x in group]
        # What is masked may be NaN, and must add nothing.
        pairs = zip(rows("pull", 0, len(outputs)), outputs, strict=True)
        total = sum((pull * where(equal(pull, 0), 0, x) for pull, x in pairs), ZERO)
        leaves = rows("own", 0, self.width + sum(map(torch.numel, self.leaves)))
        etas = len(self.sites.etas)  # they need no gradient, and so no tangents
        leaves[self.width - etas : self.width] = rows("unused", 0, etas)
        solves = tuple((x.size, x.inputs) for x in self.solves)
        return slopes_of(total, solves, len(leaves), tuple(leaves))

    @np.errstate(all="ignore")
    def _pull_back(self, given: Inputs, grads: Sequence[Tensor]) -> list[np.ndarray]:
        pull = np.array([x.numpy().reshape(-1, *x.shape[2:]) for x in grads], np.float64)
        gradient = self.slopes.gradient(given, self.slopes.summed(given._replace(pull=pull))[0])
        gradients, shared, start = [gradient[:, : self.width]], gradient[:, self.width :].sum(0), 0
        for leaf in self.leaves:
            gradients.append(shared[start : (start := start + leaf.numel())].reshape(leaf.shape))
        return gradients


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameters: list[Tensor], pull_back: Any, *inputs: Tensor) -> Any:
        ctx.pull_back, ctx.dtypes = pull_back, [x.dtype for x in inputs]
        return tuple(parameters)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        pairs = zip(ctx.pull_back(grads), ctx.dtypes, strict=True)
        return None, None, *(torch.from_numpy(x).to(dtype) for x, dtype in pairs)


class Redrawn(Observation):
    """A site with other ``(K, N, T, D)`` parameters, which may have spare channels."""

    def __init__(self, site: Observation, values: Sequence[Tensor]) -> None:
        attributes = vars(site).items()
        vars(self).update({k: x for k, x in attributes if k not in ("base", "simulated", "stops")})
        size, self.site = site.measured.shape[2], site
        self.parameters = [x if x.shape[3] == size else x[..., :size] for x in values]

    @cached_property
    def base(self) -> Any:  # type: ignore[override]
        named: dict[str, Any] = dict(zip(parameters_of(self.site), self.parameters, strict=True))
        return type(self.site.base)(**named, validate_args=False)

    @cached_property
    def simulated(self) -> Tensor:
        """The usual two need no distribution, which costs more to make than to draw from."""
        if (kind := type(self.site.base)) is dist.Normal:
            loc, scale = self.parameters
            return torch.addcmul(loc, scale, torch.randn_like(loc))
        return self.parameters[0] if kind is dist.Delta else super().simulated

    def tidy(self, tensor: Tensor) -> Tensor:
        return tensor


def parameters_of(site: Observation) -> list[str]:
    """The names of those from which its distribution can be made again."""
    if type(base := site.base) is dist.Delta:
        return ["v"]
    names = [*base.arg_constraints]
    if "probs" in names:
        names.remove("probs" if getattr(base, "_is_logits", "logits" in vars(base)) else "logits")
    return names
