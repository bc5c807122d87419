"""The ways in which a fitted population may be wrong, as one vector in units of the priors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...data import Trajectories
from ...model.run import Source, Values
from ...model.supports import is_logarithmic
from ...population.moves import Scalar, moved_source, nudged
from ...population.population import Population, Standard
from .flat import COVARIANCE_UNIT, Unknown
from .settings import SIMULATED

_DRAWS = 4096
_MOST_PAIRED = 8


class Moves:
    """Centres, shared values, variances and covariances, as in `Information`, and then the rest.

    The rest are the slopes on covariates and classes, the odds of the classes, and two bends of
    each site's shape.
    """

    def __init__(self, populations: list[Population], shared: list[Scalar]) -> None:
        self.populations, self.own = populations, [_Own.of(x) for x in populations]
        odds = [x for each in populations for x in each.odds]
        self.scalars = shared + [
            Scalar("", "", x, i) for x in odds for i in range(x.numel()) if i % x.shape[1]
        ]
        self.unknowns = [
            Unknown(label, is_logarithmic(site.support), unit)
            for each in populations
            for label, (site, unit) in zip(
                each.labels, [(x, unit) for x in each.varying for unit in x.scale], strict=True
            )
        ]
        self.varying = len(self.unknowns)
        self.unknowns += [Unknown(x.label, x.log, x.scale) for x in shared]
        by_kind = [torch.cat(kind) for kind in zip(*(x.sizes() for x in self.own), strict=True)]
        shares = torch.ones(len(self.scalars) - len(shared)).double()
        self.lengths = [*map(len, by_kind[:1]), len(shared), *map(len, by_kind[1:]), len(shares)]
        self.sizes = torch.cat([by_kind[0], torch.full((len(shared),), 0.2), *by_kind[1:], shares])
        """The step in each that changes the population by about its own width."""

    @contextmanager
    def at(
        self, vector: Tensor, data: Trajectories | None, symmetric: bool = False
    ) -> Iterator[tuple[Values, Source]]:
        """With ``symmetric``, the draws are widened until the opposite move is possible too."""
        centres, shared, *others, odds = vector.split(self.lengths)
        each = zip(*(x.sizes() for x in self.own), strict=True)
        kinds = [
            x.split([*map(len, like)]) for x, like in zip([centres, *others], each, strict=True)
        ]
        moves = [x.move([kind[i] for kind in kinds], symmetric) for i, x in enumerate(self.own)]
        with nudged(self.scalars, torch.cat([shared, odds]).tolist()):
            yield moved_source(self.populations, data, lambda index, drawn: moves[index](drawn))


@dataclass(frozen=True)
class _Own:
    """One population's draws, about their regression on its inputs."""

    mean: Tensor
    slope: Tensor
    covariance: Tensor
    pairs: Tensor
    bends: int

    @staticmethod
    def of(population: Population) -> "_Own":
        drawn = population.standard(_DRAWS)
        points, inputs = drawn.points.cpu().double(), drawn.inputs.cpu().double()
        inputs = torch.nn.functional.pad(inputs, (1, 0), value=1.0)
        weights = torch.linalg.pinv(inputs) @ points
        offsets, width, options = points - inputs @ weights, population.width, population.options
        paired = options.get("correlated", True) and width <= _MOST_PAIRED
        pairs = torch.triu_indices(width, width, 1)[:, : None if paired else 0]
        bends = 0 if options.get("hidden") == [] or width > _MOST_PAIRED else 2
        covariance = offsets.T @ offsets / _DRAWS + 1e-12 * torch.eye(width)
        return _Own(weights[0], weights[1:], covariance, pairs, bends)

    def sizes(self) -> list[Tensor]:
        sd = self.covariance.diagonal().sqrt().clamp(0.02, 1)
        covariances = sd[self.pairs].prod(0) / COVARIANCE_UNIT / 2
        bends = torch.full((self.bends * len(sd),), 1 / SIMULATED.bend).double()
        return [sd, sd.square(), covariances, sd.repeat(len(self.slope)), bends]

    def move(self, steps: list[Tensor], symmetric: bool) -> "partial[Tensor]":
        centres, variances, covariances, slopes, bends = steps
        change, units = torch.diag(variances), self.covariance.diagonal().clamp(min=1).sqrt()
        change[*self.pairs] = change[*self.pairs.flip(0)] = COVARIANCE_UNIT * covariances
        change, base = change * units * units[:, None], self.covariance
        if symmetric:
            base = base + _power(_absolute(change) - base, 1.0)
        linear = _power(self.covariance, -0.5) @ _power(base + change, 0.5)
        shifts = torch.cat([centres[None], slopes.view_as(self.slope)])
        return partial(self._apply, linear, shifts, SIMULATED.bend * bends)

    def _apply(self, linear: Tensor, shifts: Tensor, bends: Tensor, drawn: Standard) -> Tensor:
        inputs, sd = drawn.inputs.cpu().double(), self.covariance.diagonal().sqrt()
        typical = self.mean + inputs @ self.slope
        z = (drawn.points.cpu() - typical) / sd
        if self.bends:  # the middle moves, or narrows, against the tails
            bump, (skew, peak) = (-z.square() / 2).exp(), bends.view(2, -1)
            z = z + skew * (bump - 0.707) + peak * z * (bump - 0.354)
        return (typical + shifts[0] + inputs @ shifts[1:] + z * sd @ linear).to(drawn.points)


def _power(matrix: Tensor, power: float) -> Tensor:
    """Of the positive part of a symmetric matrix."""
    values, axes = torch.linalg.eigh(matrix)
    return axes * values.clamp(min=1e-14) ** power @ axes.T


def _absolute(matrix: Tensor) -> Tensor:
    return _power(matrix, 1.0) + _power(-matrix, 1.0)
