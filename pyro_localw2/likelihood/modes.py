"""Each unit's modes, and the Gaussian patches that cover them.

The climb is Fisher's scoring. Its slopes are differences along the axes of the posterior, so one
step size suits every unit and ridge, and a kink does no harm.
"""

import math
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray as Array

from ..settings import SETTINGS
from .joint import IMPOSSIBLE, Joint
from .parameters import Parameters
from .running import Reading

NEGLIGIBLE = 12.0
"""Nats behind a unit's best mode: a weight that Laplace's error cannot raise to matter."""
_LENGTHS, _REACH = np.array([2.5, 1.0, 1.0, 0.35, 0.1, 0.02]), np.array([2.0, 16, 2, 2, 2, 2])
"""Of the steps that a line search tries, once each is cut to its reach."""
_POLISH = np.array([0.0, 2.0, 1.4, 1.0, 0.7, 0.4, 0.1])
_AT_ONCE = 2**22


class Patches(NamedTuple):
    """``R`` Gaussians, in the order of their units."""

    unit: Array
    mean: Array
    root: Array
    """``(R, d, d)``: any square root of the covariance."""
    log_mass: Array
    """Of the joint density under each."""

    def take(self, rows: Array | slice) -> "Patches":
        return Patches(*(field[rows] for field in self))

    @staticmethod
    def joined(*parts: "Patches") -> "Patches":
        """The heaviest of each unit first."""
        whole = Patches(*map(np.concatenate, zip(*parts, strict=True)))
        return whole.take(np.lexsort((-whole.log_mass, whole.unit)))

    def best(self, classes: int) -> "Patches":
        """The heaviest of each subject."""
        order = np.lexsort((-self.log_mass, self.unit // classes))
        return self.take(order[firsts(self.unit[order] // classes)])


def firsts(ordered: Array) -> Array:
    """Where each run of equal values begins."""
    return np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))


def flipped(matrices: Array) -> Array:
    return matrices.swapaxes(-1, -2)


def times(matrices: Array, vectors: Array) -> Array:
    return (matrices @ vectors[..., None])[..., 0]


def cholesky(matrices: Array) -> Array:
    """Also of those that only rounding keeps from being positive."""
    size = matrices.shape[-1]
    return np.linalg.cholesky(matrices * (1 + 1e-11 * np.eye(size)) + 1e-30 * np.eye(size))


@np.errstate(all="ignore")
def climb(at: Parameters, start: Patches, steps: int, power: float = 1.0) -> Patches:
    """Laplace's patch at the summit above each start, under the population to this ``power``."""
    joint, size, active = at.joint, start.mean.shape[1], np.arange(len(start.unit))
    point, roots, log_mass = start.mean.copy(), start.root.copy(), np.empty(len(active))
    for turn in range(steps + 1):
        unit, here = start.unit[active], point[active]
        value, gradient, fisher = _expand(joint, at.shared, unit, here, roots[active])
        log_prior, pull, precision = (power * x for x in at.quadratic(unit, here))
        value, factor = value + log_prior, cholesky(fisher + precision)
        roots[active] = root = flipped(np.linalg.inv(factor))
        white = times(flipped(root), gradient + pull)
        step, left = times(root, white), np.square(white).sum(1) / 2
        volume = size * math.log(2 * math.pi) / 2 - np.log(factor.diagonal(0, 1, 2)).sum(1)
        log_mass[active] = value + volume + np.minimum(left, SETTINGS.mode_tolerance)
        far = left > SETTINGS.mode_tolerance
        point[active[~far]] += step[~far]
        if turn == steps or not far.any():
            break
        active, unit, here, step, value = (x[far] for x in (active, unit, here, step, value))
        lengths = _LENGTHS * np.minimum(1, _REACH / abs(step).max(1, keepdims=True))
        trials = here[:, None] + lengths[..., None] * step[:, None]
        heights = joint.read(unit, trials, at.shared)["density"] + power * at.log_prob(unit, trials)
        best, rows = heights.argmax(1), np.arange(len(active))
        rose = heights[rows, best] > value + SETTINGS.mode_tolerance / 8
        point[active[rose]] = trials[rows, best][rose]
        if not len(active := active[rose]):
            break
    return Patches(start.unit, point, roots, log_mass)


@np.errstate(all="ignore")
def polished(at: Parameters, modes: Patches) -> Array:
    """The ``(R, d)`` summits, to a thousandth of a posterior SD where rounding allows."""
    joint, (unit, point, root, _) = at.joint, modes
    size, width = point.shape[1], SETTINGS.difference / (10 if joint.kernels else 3)

    def height(points: Array) -> Array:
        return np.nan_to_num(
            joint.density(unit, points, at.shared) + at.log_prob(unit, points), nan=-np.inf
        )

    for _ in range(SETTINGS.most_steps if size else 0):
        up, down = np.split(height(around(point, width * flipped(root))[:, 1:]), 2, 1)
        white = _finite(up - down) / (2 * width)
        trials = point[:, None] + _POLISH[:, None] * times(root, white)[:, None]
        best = height(trials).argmax(1)
        point = trials[np.arange(len(unit)), best]
        if (_POLISH[best] * np.linalg.norm(white, axis=1)).max() < 3e-4:
            break
    return point


def _expand(
    joint: Joint, shared: Array, unit: Array, point: Array, root: Array
) -> tuple[Array, Array, Array]:
    """The data's log density at each point, with its gradient and its information."""
    size = point.shape[1]
    if len(unit) > 1 < len(unit) * (2 * size + 1) * joint.bound.size / _AT_ONCE:
        halves = zip(*(np.array_split(x, 2) for x in (unit, point, root)), strict=True)
        each = [_expand(joint, shared, *half) for half in halves]
        return tuple(map(np.concatenate, zip(*each, strict=True)))  # type: ignore[return-value]
    moves = SETTINGS.difference * flipped(root)
    reading = joint.read(unit, around(point, moves), shared, described=True)
    centre, up, down = np.split(reading["density"], [1, 1 + size], 1)
    # At the edge of what can be solved, the difference is taken on one side.
    sides = np.isfinite(up) * 1.0 + np.isfinite(down)
    rise = np.where(np.isfinite(up), up, centre) - np.where(np.isfinite(down), down, centre)
    slopes = _changes(reading, size)
    fisher, back = slopes @ flipped(slopes), np.linalg.inv(moves)
    if joint.irregular:
        bend = _bend(joint, shared, unit, point, moves, reading["density"])
        values, axes = np.linalg.eigh(_finite(bend) - fisher)
        fisher = fisher + axes * values.clip(0)[:, None] @ flipped(axes)
    value = centre[:, 0].clip(IMPOSSIBLE)
    return value, times(back, _finite(rise / sides)), back @ fisher @ flipped(back)


def around(point: Array, moves: Array) -> Array:
    """Each point, then after each of its ``(R, n, d)`` moves, and then before each."""
    return point[:, None] + np.concatenate([np.zeros_like(point[:, None]), moves, -moves], 1)


def _finite(x: Array) -> Array:
    return np.where(abs(x) < 1e100, x, 0.0)


def _changes(reading: Reading, size: int) -> Array:
    """``(R, d, ...)`` changes of location and log scale, whose products are the information."""
    gap, scale, weight = (
        reading[k].reshape(*reading[k].shape[:2], -1) for k in ("gap", "scale", "weight")
    )
    up, down, root = slice(1, 1 + size), slice(1 + size, None), np.sqrt(weight[:, :1])
    location = (gap[:, up] - gap[:, down]) * (root / (2 * scale[:, :1]))
    spread = np.log(scale[:, up] / scale[:, down]) * (root / math.sqrt(2))
    return _finite(np.concatenate([location, spread], 2)).clip(-1e4, 1e4)


def _bend(
    joint: Joint, shared: Array, unit: Array, point: Array, moves: Array, on_axes: Array
) -> Array:
    """Minus the second differences of the density, along each pair of moves."""
    size = point.shape[1]
    bend = np.zeros((len(point), size, size))
    centre, up, down = np.split(on_axes, [1, 1 + size], 1)
    bend[:, range(size), range(size)] = own = 2 * centre - up - down
    if size > 1:
        i, j = np.array([*combinations(range(size), 2)]).T
        corners = around(point, moves[:, i] + moves[:, j])[:, 1:]
        diagonal = joint.read(unit, corners, shared)["density"]
        both = 2 * centre - sum(np.split(diagonal, 2, 1))
        bend[:, i, j] = bend[:, j, i] = (both - own[:, i] - own[:, j]) / 2
    return bend


def distinct(patches: Patches, within: float = NEGLIGIBLE, most: int = 32) -> Patches:
    """Those that lie outside the bulk of every heavier one of their unit, and matter."""
    heads = firsts(patches.unit)
    if len(heads) == len(patches.unit):
        return patches
    patches, kept = Patches.joined(patches), list[Array]()
    top = patches.log_mass[heads].repeat(np.diff(heads, append=len(patches.unit)))
    left = np.flatnonzero(patches.log_mass >= top - within)
    while len(left) and len(kept) < most:
        heads = firsts(patches.unit[left])
        kept.append(left[heads])
        head = left[heads].repeat(np.diff(heads, append=len(left)))
        away = patches.mean[left] - patches.mean[head]
        white = np.linalg.solve(patches.root[head], away[..., None])
        left = left[np.square(white).sum((1, 2)) > 4 + away.shape[1]]
    return patches.take(np.sort(np.concatenate(kept)))


def search(
    at: Parameters, subjects: Array, draws: int, starts: int, width: float = 1.0, steps: int = 25
) -> Patches:
    """The summits above the best of the draws that beat their neighbours: one on each hill.

    The population is taken to be ``width`` times as wide as it is.
    """
    joint, size, climbed = at.joint, at.joint.layout.size, []
    normal, neighbours = _scouts(draws, size)
    for units in np.array_split(every := joint.units(subjects), 1 + len(every) * draws // _AT_ONCE):
        prior = at.gaussians(units)
        prior = prior if prior.mean.shape[1] <= 3 else prior.merged()
        mean, root = (x.expand(len(units), *x.shape[1:]).numpy() for x in (prior.mean, prior.root))
        # A solution in the population's tail may still be the best.
        points = (mean[:, :, None] + 1.3 * width * normal @ flipped(root)).reshape(
            len(units) * mean.shape[1], len(normal), size
        )
        unit = units.repeat(mean.shape[1])
        score = (
            joint.read(unit, points, at.shared)["density"] + at.log_prob(unit, points) / width**2
        )
        beaten = sum((score[:, column] > score for column in neighbours.T), np.zeros(score.shape))
        order = np.argsort(np.where(beaten, np.inf, -score.clip(IMPOSSIBLE)), 1)[:, :starts]
        rows, ranks = np.nonzero(np.take_along_axis(beaten, order, 1) == 0)
        small = 0.01 * root.reshape(len(unit), size, size)[rows]
        start = Patches(unit[rows], points[rows, order[rows, ranks]], small, np.zeros(len(rows)))
        climbed.append(climb(at, start, steps, width**-2))
    return Patches.joined(*climbed)


@lru_cache(maxsize=16)
def _scouts(count: int, size: int) -> tuple[Array, Array]:
    """Evenly spread Normal points, of which the first is 0, and the nearest others to each."""
    from scipy.spatial import KDTree

    if not size:
        return np.zeros((1, 0)), np.zeros((1, 0), np.int64)
    engine = torch.quasirandom.SobolEngine(size, scramble=True, seed=count)
    normal = torch.special.ndtri(
        engine.draw(count, dtype=torch.float64).clamp(1e-9, 1 - 1e-9)
    ).numpy()
    normal[0] = 0
    return normal, KDTree(normal).query(normal, min(2 * size + 2, 8) + 1, eps=0.5)[1][:, 1:]
