"""Views: the ways of turning trajectories into point clouds."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

View = Callable[[Tensor], Tensor]
"""Maps residuals ``(K, N, T, D)`` to ``(K, clouds, N, features)``, one point per subject.

The first axis holds the data and the simulations, and a view must treat them alike. The loss
averages over its clouds. If it has a method ``update(residuals)``, that is called with earlier
simulations, never with data; attributes ``neighbours`` and ``weight`` override the size of its
neighbourhoods, 32, and its weight in the sum, 1.
"""


@dataclass
class TimeSlices:
    """The published view: one cloud per time, of which each step samples at most ``count``."""

    count: int = 8
    neighbours: int = 16
    weight: float = 0.5

    def __call__(self, residuals: Tensor) -> Tensor:
        times, channels = residuals.shape[-2:]
        if times > self.count:
            spaced = (torch.arange(self.count) + torch.rand(())) * (times / self.count)
            chosen = spaced.long().clamp(max=times - 1).to(residuals.device)
            residuals = residuals.index_select(-2, chosen)
        return residuals.transpose(-2, -3) * channels**-0.5


@dataclass
class Paths:
    """One cloud of whole paths, on their leading principal ``axes``, whitened halfway.

    Dividing each axis by its SD to the power ``whitening`` lets weak directions count. Full
    whitening would chase the model's misfit.
    """

    axes: int = 16
    whitening: float = 0.5
    neighbours: int = 128
    weight: float = 1.0
    basis: Tensor | None = field(default=None, init=False, repr=False, compare=False)

    def update(self, residuals: Tensor) -> None:
        times, channels = residuals.shape[-2:]
        # Averaging neighbouring times keeps the eigenproblem small on a dense grid.
        bins = min(times, max(96 // channels, 8))
        member = torch.arange(times, device=residuals.device) * bins // times
        pool = torch.nn.functional.one_hot(member).to(residuals)
        pool = torch.kron(pool / pool.sum(0).sqrt(), torch.eye(channels).to(pool))
        points = (residuals.flatten(0, 1)[-2048:].flatten(1) @ pool).double()
        variance, directions = torch.linalg.eigh(points.T @ points / len(points))
        variance = variance[-self.axes :].clamp(min=1e-8 * max(float(variance[-1]), 1e-6))
        scaling = (
            variance ** (-self.whitening / 2) / (variance ** (1 - self.whitening)).sum().sqrt()
        )
        self.basis = pool @ (directions[:, -self.axes :] * scaling).to(pool)

    def __call__(self, residuals: Tensor) -> Tensor:
        paths = residuals.flatten(-2)
        points = paths * paths.shape[-1] ** -0.5 if self.basis is None else paths @ self.basis
        return points.unsqueeze(-3)


@dataclass
class Projections:
    """The clouds of another view, seen along ``count`` random directions in each step.

    On a line, transport is a sort. So all subjects are compared at once, which resolves gaps
    and tails that a neighbourhood is too small to show.
    """

    view: View = field(default_factory=Paths)
    count: int = 16
    neighbours: int = 4096
    weight: float = 1.0

    def update(self, residuals: Tensor) -> None:
        if hasattr(self.view, "update"):
            self.view.update(residuals)

    def __call__(self, residuals: Tensor) -> Tensor:
        points = self.view(residuals)
        directions = torch.randn(self.count, points.shape[-1]).to(points)
        return (directions @ points.mT).flatten(1, 2).unsqueeze(-1)


@dataclass
class SortedIncrements:
    """One cloud of each subject's increments in order of size, which forgets when they came.

    A subject's volatility sets the middle of that list and its jumps set the ends.
    """

    neighbours: int = 128
    weight: float = 1.0
    paths: Paths = field(default_factory=Paths, init=False, repr=False, compare=False)

    def update(self, residuals: Tensor) -> None:
        ordered = self._ordered(residuals)
        self.paths.update(ordered - ordered.mean((0, 1)))

    def __call__(self, residuals: Tensor) -> Tensor:
        return self.paths(self._ordered(residuals))

    @staticmethod
    def _ordered(residuals: Tensor) -> Tensor:
        return residuals.diff(dim=-2).sort(-2).values if residuals.shape[-2] > 1 else residuals
