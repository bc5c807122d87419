"""The ways in which a fitted population may be wrong, as one vector in units of the priors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..._process import seeded
from ...data import Trajectories
from ...model.columns import labels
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

    The rest are the slopes on covariates and classes, each skew and peakedness, and class odds.
    """

    def __init__(self, populations: list[Population], shared: list[Scalar]) -> None:
        self.populations, self.moments = populations, [_Moments.of(x) for x in populations]
        odds = [x for population in populations for x in population.odds]
        self.scalars = shared + [
            Scalar("", "", x, i) for x in odds for i in range(x.numel()) if i % x.shape[1]
        ]
        self.unknowns = [
            Unknown(label, is_logarithmic(site.support), unit)
            for site in (site for population in populations for site in population.varying)
            for label, unit in zip(labels(site.name, site.free_shape), site.scale, strict=True)
        ]
        self.varying = len(self.unknowns)
        self.unknowns += [Unknown(x.label, x.log, x.scale) for x in shared]
        by_kind = [torch.cat(kind) for kind in zip(*(x.sizes() for x in self.moments), strict=True)]
        shares = torch.ones(len(self.scalars) - len(shared)).double()
        self.lengths = [*map(len, by_kind[:1]), len(shared), *map(len, by_kind[1:]), len(shares)]
        self.sizes = torch.cat([by_kind[0], torch.full((len(shared),), 0.2), *by_kind[1:], shares])
        """The step in each that changes the population by about its own width."""
        self.widest = (2 * self.sizes).clamp(max=0.5)
        """The longest step in each that stays about linear, if the data say nothing of it."""
        self.widest[: len(self.unknowns)] = 0.5

    @torch.no_grad()
    def take(self, step: Tensor, populations: list[Population], shared: list[Scalar]) -> None:
        """Apply a step in the centres, shared values and variances to these populations."""
        centres, values, variances = step.split(self.lengths[:3])
        by_label = dict(zip((x.label for x in self.scalars), values.tolist(), strict=False))
        for x in shared:
            x.leaf.data.view(-1)[x.position] += by_label.get(x.label, 0.0) * x.unit
        widths = [x.width for x in populations]
        parts = zip(
            populations, self.moments, centres.split(widths), variances.split(widths), strict=True
        )
        for population, moments, shift, change in parts:
            now = moments.covariance.diagonal()
            factor = (1 + change * now.clamp(min=1) / now).clamp(0.25, 4).sqrt()
            if (generator := population.generator) is not None:
                wanted, factor = _centre(population) + shift, factor.to(population.loc)
                slope = (1 - factor) * moments.slope.to(factor)
                generator.adjust(factor, 0 * factor, slope)
                generator.adjust(factor**0, (wanted - _centre(population)).to(factor), 0 * slope)

    @contextmanager
    def at(
        self, vector: Tensor, data: Trajectories | None, symmetric: bool = False
    ) -> Iterator[tuple[Values, Source]]:
        """With ``symmetric``, the draws are widened until the opposite move is possible too."""
        moves, scalars = self.split(vector[None], symmetric)
        with nudged(self.scalars, scalars[0].tolist()):
            yield moved_source(self.populations, data, lambda index, drawn: moves[index](drawn))

    def split(self, vectors: Tensor, symmetric: bool) -> tuple[list["partial[Tensor]"], Tensor]:
        """Each population's move, and the scalars' steps. Each vector has a share of the draws."""
        centres, shared, *others, odds = vectors.split(self.lengths, 1)
        sizes = zip(*(x.sizes() for x in self.moments), strict=True)
        pairs = zip([centres, *others], sizes, strict=True)
        kinds = [x.split([*map(len, like)], 1) for x, like in pairs]
        moves = [x.move([kind[i] for kind in kinds], symmetric) for i, x in enumerate(self.moments)]
        return moves, torch.cat([shared, odds], 1)


@dataclass(frozen=True)
class _Moments:
    """One population's draws, about their regression on its inputs."""

    mean: Tensor
    inputs: Tensor
    """Their mean. A slope turns about it, or those of all classes together would be a shift."""
    slope: Tensor
    covariance: Tensor
    pairs: Tensor
    bends: int
    """The number of moves in skew and peakedness: two for each coordinate of a free shape."""

    @staticmethod
    def of(population: Population) -> "_Moments":
        drawn = population.standard(_DRAWS)
        points, inputs = drawn.points.cpu().double(), drawn.inputs.cpu().double()
        inputs = torch.nn.functional.pad(inputs, (1, 0), value=1.0)
        weights = torch.linalg.pinv(inputs) @ points
        offsets, width, options = points - inputs @ weights, population.width, population.options
        paired = options.get("correlated", True) and width <= _MOST_PAIRED
        pairs = torch.triu_indices(width, width, 1)[:, : None if paired else 0]
        covariance = offsets.T @ offsets / _DRAWS + 1e-12 * torch.eye(width)
        bends = 0 if options.get("hidden") == [] else 2 * width
        return _Moments(weights[0], inputs[:, 1:].mean(0), weights[1:], covariance, pairs, bends)

    def sizes(self) -> list[Tensor]:
        sd = self.covariance.diagonal().sqrt().clamp(0.02, 1)
        covariances = sd[self.pairs].prod(0) / COVARIANCE_UNIT / 2
        bends = torch.ones(self.bends).double()
        return [sd, sd.square(), covariances, sd.repeat(len(self.slope)), bends]

    def move(self, steps: list[Tensor], symmetric: bool) -> "partial[Tensor]":
        centres, variances, covariances, slopes, bends = steps
        change, units = variances.diag_embed(), self.covariance.diagonal().clamp(min=1).sqrt()
        change[:, *self.pairs] = change[:, *self.pairs.flip(0)] = COVARIANCE_UNIT * covariances
        change, base = change * units * units[:, None], self.covariance
        if symmetric:
            base = base + _power(_absolute(change) - base, 1.0)
        linear = _power(self.covariance, -0.5) @ _power(base + change, 0.5)
        shifts = torch.cat([centres[:, None], slopes.view(len(slopes), *self.slope.shape)], 1)
        return partial(self._apply, linear, shifts, bends)

    def _apply(self, linear: Tensor, shifts: Tensor, bends: Tensor, drawn: Standard) -> Tensor:
        points = drawn.points.cpu().double().unflatten(0, (len(linear), -1))
        inputs = drawn.inputs.cpu().double().unflatten(0, (len(linear), -1))
        typical = self.mean + inputs @ self.slope
        offsets, sd = points - typical, self.covariance.diagonal().sqrt()
        if self.bends:  # the middle moves, or narrows, and a Gaussian keeps its mean and SD
            bump, (skew, peak) = (-(offsets / sd).square() / 2).exp(), bends[:, None].chunk(2, 2)
            narrowed = SIMULATED.peak * peak * offsets * (bump - 0.5**1.5)
            offsets = offsets + SIMULATED.skew * skew * sd * (bump - 0.5**0.5) + narrowed
        shift = shifts[:, :1] + (inputs - self.inputs) @ shifts[:, 1:]
        return (typical + shift + offsets @ linear).flatten(0, 1).to(drawn.points)


def _centre(population: Population) -> Tensor:
    with seeded(0):
        return population.standard(_DRAWS).points.mean(0).cpu().double()


def _power(matrix: Tensor, power: float) -> Tensor:
    """Of the positive part of a symmetric matrix."""
    values, axes = torch.linalg.eigh(matrix)
    return axes * values[..., None, :].clamp(min=1e-14) ** power @ axes.mT


def _absolute(matrix: Tensor) -> Tensor:
    return _power(matrix, 1.0) + _power(-matrix, 1.0)
