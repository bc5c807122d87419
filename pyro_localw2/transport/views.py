"""Views: the ways of turning trajectories into point clouds."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field

import torch
from torch import Tensor

from ..settings import SETTINGS

View = Callable[[Tensor], Tensor]
"""Maps residuals ``(K, N, T, D)`` to ``(K, clouds, N, features)``, one point per subject.

The first axis holds the data and the simulations, and a view must treat them alike. The loss
averages over its clouds. If it has a method ``update(residuals)``, that is called with earlier
simulations, never with data; attributes ``neighbours`` and ``weight`` override the size of its
neighbourhoods, 32, and its weight in the sum, 1.
"""
_MOST_EXACT, _FACTORS = 256, 32
"""Beyond the first number of coordinates, `Paths` takes noise to be what so many axes leave."""


@dataclass(kw_only=True)
class TimeSlices:
    """The published view: one cloud per time, of which each step samples at most ``count``.

    In every view, ``neighbours`` is the size of a neighbourhood, and ``weight`` scales its term.
    """

    count: int = 8
    neighbours: int = 16
    weight: float = 0.5

    def __call__(self, residuals: Tensor) -> Tensor:
        times, channels = residuals.shape[-2:]
        if times > self.count:
            chosen = torch.tensor(evenly_spaced(self.count, times), device=residuals.device)
            residuals = residuals.index_select(-2, chosen)
        clouds = residuals.transpose(-2, -3)
        return clouds if channels == 1 else clouds * channels**-0.5


@dataclass(kw_only=True)
class Paths:
    """One cloud of whole paths, on their leading principal ``axes``, whitened halfway.

    Each time weighs as a likelihood would weigh it, by how little noise it has. Dividing each axis
    by its SD to the power ``whitening`` lets weak directions count; full whitening would chase the
    model's misfit. So would data far beyond the simulations, which is clipped at ``reach`` SDs.
    """

    axes: int = 16
    whitening: float = 0.5
    reach: float = 4.0
    neighbours: int = 128
    weight: float = 1.0
    _basis: Tensor | None = field(default=None, init=False, repr=False, compare=False)
    _limits: Tensor | None = field(default=None, init=False, repr=False, compare=False)

    def update(self, residuals: Tensor) -> None:
        """Learn the axes from earlier simulations."""
        times, channels = residuals.shape[-2:]
        # Averaging neighbouring times keeps the eigenproblem small on a dense grid.
        bins = min(times, max(96 // channels, 8))
        member = torch.arange(times, device=residuals.device) * bins // times
        pool = torch.nn.functional.one_hot(member).to(residuals)
        pool = pool / pool.sum(0).sqrt()
        recent = residuals.flatten(0, 1)[-2048:]
        if bins < times:  # as one product, and not one for each subject
            recent = (recent.mT.flatten(0, 1) @ pool).unflatten(0, (-1, channels)).mT
        points = recent.flatten(1)
        if bins * channels <= _MOST_EXACT:
            variance, directions = _weighted_axes(points.double())
        else:
            variance, directions = _leading_weighted_axes(points.double(), self.axes)
        variance = variance[-self.axes :].clamp(min=1e-8 * max(float(variance[-1]), 1e-6))
        total = (variance ** (1 - self.whitening)).sum()
        scaling = variance ** (-self.whitening / 2) / total.sqrt()
        basis = (directions[:, -self.axes :] * scaling).to(pool)
        self._basis = (pool @ basis.reshape(bins, -1)).reshape(times * channels, -1)
        reach = self.reach * variance.sqrt() * scaling
        self._limits = torch.stack([-reach, reach]).to(pool)

    def __call__(self, residuals: Tensor) -> Tensor:
        paths = residuals.flatten(-2).unsqueeze(-3)
        if self._basis is None or self._limits is None:
            return paths * paths.shape[-1] ** -0.5
        return (paths @ self._basis).clamp(*self._limits)


@dataclass
class Projections:
    """The clouds of a ``view``, by default `Paths`, along ``count`` random directions in each step.

    On a line, transport is a sort. So all subjects are compared at once, which resolves gaps
    and tails that a neighbourhood is too small to show.
    """

    view: View = field(default_factory=Paths)
    _: KW_ONLY
    count: int = 16
    neighbours: int = 4096
    weight: float = 1.0

    def update(self, residuals: Tensor) -> None:
        """Pass earlier simulations on to ``view``."""
        update_views([self.view], residuals)

    def __call__(self, residuals: Tensor) -> Tensor:
        return _project(self.view(residuals), self.count)


@dataclass(kw_only=True)
class SortedIncrements:
    """One cloud of each subject's increments in order of size, which forgets when they came.

    A subject's volatility sets the middle of that list and its jumps set the ends. Each increment
    is first standardised, given its time and the state that it starts from.
    """

    neighbours: int = 128
    weight: float = 1.0
    _paths: Paths = field(default_factory=lambda: Paths(axes=8, reach=8.0), init=False, repr=False)
    _law: Tensor | None = field(default=None, init=False, repr=False, compare=False)
    """The intercept and slope, in the state, of an increment's centre and of its log size."""

    def update(self, residuals: Tensor) -> None:
        """Learn the law of increments, and the axes, from earlier simulations."""
        if residuals.shape[-2] > 1:
            self._law = _law_of_increments(residuals.flatten(0, 1)[-2048:])
        ordered = self._ordered(residuals)
        self._paths.update(ordered - ordered.mean((0, 1)))

    def __call__(self, residuals: Tensor) -> Tensor:
        return self._paths(self._ordered(residuals))

    def _ordered(self, residuals: Tensor) -> Tensor:
        if self._law is None:
            return residuals
        centre, pull, size, growth = self._law
        state = residuals[..., :-1, :]
        surprise = residuals.diff(dim=-2) - centre - pull * state
        ordered = (surprise * (-size - growth * state.clamp(-3, 3)).exp()).sort(-2).values
        middle = ordered.narrow(-2, ordered.shape[-2] // 2, 1)
        # On the log scale, a quiet subject's volatility counts for as much as a wild one's.
        sizes = ((ordered - middle).abs().sort(-2).values + 0.2).log()
        return torch.cat([ordered.clamp(-60, 60) / 3, sizes], -2)


def evenly_spaced(count: int, times: int) -> list[int]:
    """At most so many of the times, from a random offset."""
    if times <= count:
        return [*range(times)]
    offset = int(torch.randint(times, ()))
    return [(offset + index * times) // count for index in range(count)]


def basis_of(paths: Paths) -> tuple[Tensor | None, Tensor | None]:
    """The axes that the view has learned, and the limits along them."""
    return paths._basis, paths._limits  # noqa: SLF001


def apply_views(views: Sequence[View], residuals: Tensor) -> list[Tensor]:
    """Each view's clouds. Projections of a view that comes earlier in the list reuse its clouds."""
    clouds: dict[int, Tensor] = {}
    for view in views:
        if type(view) is Projections and id(view.view) in clouds:
            clouds[id(view)] = _project(clouds[id(view.view)], view.count)
        else:
            clouds[id(view)] = view(residuals)
    return [clouds[id(view)] for view in views]


def update_views(views: Sequence[View], residuals: Tensor) -> None:
    for index, view in enumerate(views):
        shared = type(view) is Projections and any(view.view is other for other in views[:index])
        if hasattr(view, "update") and not shared:
            view.update(residuals)


def _project(points: Tensor, count: int) -> Tensor:
    if points.shape[-1] == 1:  # a line has one direction
        return points
    directions = points.new_empty(points.shape[-1], count).normal_()
    return (points @ directions).mT.reshape(len(points), -1, points.shape[2], 1)


def _weighted_axes(points: Tensor) -> tuple[Tensor, Tensor]:
    """Rising variances of the points, each coordinate weighed by its precision, and their axes.

    Noise is what all the other coordinates cannot predict, and the precision matrix measures it.
    """
    moments = points.T @ points / len(points)
    floor = SETTINGS.least_noise * torch.eye(len(moments)).to(moments)
    weights = (moments + floor).inverse().diag()
    weights = (weights / weights.mean()).sqrt()[:, None]
    variance, directions = torch.linalg.eigh(weights * moments * weights.T)
    return variance, weights * directions


def _leading_weighted_axes(points: Tensor, axes: int) -> tuple[Tensor, Tensor]:
    """The same at a cost linear in the coordinates. Noise is what the leading axes leave."""
    # A few points are fitted exactly by as many axes, which would hide their noise.
    left, sizes, right = torch.svd_lowrank(points, min(_FACTORS, 1 + len(points) // 8))
    weights = 1 / ((points - left * sizes @ right.T).square().mean(0) + SETTINGS.least_noise)
    weights = (weights / weights.mean()).sqrt()
    _, sizes, right = torch.svd_lowrank(points * weights, min(2 * axes, *points.shape))
    return sizes.flip(0).square() / len(points), weights[:, None] * right.flip(1)


def _law_of_increments(paths: Tensor) -> Tensor:
    def slope(x: Tensor, y: Tensor, over: tuple[int, ...]) -> Tensor:
        x = x - x.mean(0)
        return (x * y).mean(over) / (x.square().mean(over) + 1e-3)

    state, change = paths[:, :-1], paths.diff(dim=1)
    pull = slope(state, change, (0,))
    centre = (change - pull * state).median(0).values
    surprise = (change - centre - pull * state).abs()
    size = (surprise + 0.05 * surprise.mean(0) + 1e-4).log()
    growth = slope(state.clamp(-3, 3), size, (0, 1)).expand_as(pull)
    return torch.stack([centre, pull, (size - growth * state.clamp(-3, 3)).mean(0), growth])
