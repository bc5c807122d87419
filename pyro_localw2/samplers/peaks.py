"""The modes of a batch of densities, by climbing from many starts at once."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .density import Density, State, squared
from .frame import Frame

MOST_PEAKS = 32
"""For one density. Each has pilot chains of its own."""
NEGLIGIBLE = 12.0
"""Nats of mass behind the best mode: 6 in a million, with room for Laplace's error."""
_MEMORY, _MOST_STEPS = 8, 150
"""Of L-BFGS, which in a frame that is nearly round needs far fewer."""
_SUMMIT = 1e-3
"""A climb ends when its next step promises fewer nats than this."""
_PATIENCE = 12
"""So many summits in a row that are no new peak end the search, as on a flat ridge."""
_NEWTON = 3
"""Hessians for one summit. The first only shows on what scale to take the next."""
_OFF_PEAK = 0.3
"""A climb that ends so many SDs from the top, by its Hessian, has only stalled on a ridge."""
_DIFFERENCE = 0.05
"""For a Hessian, in SDs: above a solver's rounding, and within the curvature."""


class Peaks(NamedTuple):
    """``(B, M, ...)``, the heaviest first. A density with fewer repeats its first, with no mass."""

    point: Tensor
    value: Tensor
    root: Tensor
    """The symmetric root of the covariance of Laplace's approximation."""
    log_mass: Tensor


def find_peaks(density: Density, starts: Tensor) -> tuple[Peaks, Tensor]:
    """Also tells which starts led to another summit than the heaviest peak."""
    ends, widths, summits = climb(density, starts)
    candidates: list[Peaks] = []
    unvisited, misses = summits, 0
    while not candidates or (
        unvisited.any() and len(candidates) < 2 * MOST_PEAKS and misses < _PATIENCE
    ):
        index = ends.value.masked_fill(~unvisited, -math.inf).argmax(1, keepdim=True)
        top, root, sound = _polished(density, ends.take(index), widths.gather(1, index))
        sound &= unvisited.any(1, keepdim=True)
        for peak in candidates:
            sound &= _outside(top.point, peak.point, peak.root[:, 0]) | peak.log_mass.isinf()
        mass = top.value + torch.linalg.slogdet(root).logabsdet[:, None]
        mass = mass.masked_fill(~sound, -math.inf)
        candidates.append(Peaks(top.point, top.value, root[:, None], mass))
        misses = 0 if sound.any() else misses + 1
        # Where there is no peak there is no bulk either, and only the climbs nearby are given up.
        bulk = root.where(sound[..., None], torch.eye(root.shape[2]) / 2)
        unvisited = (unvisited & _outside(ends.point, top.point, bulk)).scatter(1, index, False)
    peaks = Peaks(*(torch.cat(field, 1) for field in zip(*candidates, strict=True)))
    mass, order = peaks.log_mass.sort(dim=1, descending=True, stable=True)
    kept = mass > mass[:, :1] - NEGLIGIBLE
    real = mass[:, :1].isfinite()
    kept[:, 0], mass[:, 0] = True, mass[:, 0].clamp(min=-1e30)
    count = min(int(kept.sum(1).max()), MOST_PEAKS)
    rows, order = torch.arange(len(order))[:, None], torch.where(kept, order, order[:, :1])
    mass = mass.masked_fill(~kept, -math.inf)[:, :count].log_softmax(1)
    point, value, root = (field[rows, order[:, :count]] for field in peaks[:3])
    elsewhere = real & summits & _outside(ends.point, point[:, :1], root[:, 0])
    return Peaks(point, value, root, mass), elsewhere


def climb(density: Density, starts: Tensor) -> tuple[State, Tensor, Tensor]:
    """L-BFGS from each start. Returns the ends, their rough SDs, and which are summits.

    A step that fails is shortened at the next call, so that no start waits for a line search.
    """
    state = density.at(starts)
    scale = 1 / state.gradient.norm(dim=2, keepdim=True).clamp(min=1)
    length, done = torch.ones_like(scale), state.value.isinf()
    moves = changes = starts.new_zeros(_MEMORY, *starts.shape)
    for step in range(_MOST_STEPS):
        direction = _direction(state.gradient, moves, changes, scale)
        promise = (direction * state.gradient).sum(2)
        rounding = _SUMMIT + 1e-6 * state.value.abs()
        summit = (promise < rounding) & (squared(state.gradient) * scale[..., 0] < 1) & (step > 2)
        # At a kink the gradient never vanishes, but no step gains.
        done = done | summit | (length[..., 0] * promise < _SUMMIT / 100) & (length[..., 0] < 1e-2)
        if done.all():
            break
        tried = density.at(state.point + length * direction)
        better = ~done & (tried.value >= state.value + 1e-4 * length[..., 0] * promise)
        move, change = tried.point - state.point, state.gradient - tried.gradient
        curvature = (move * change).sum(2, keepdim=True)
        learn = better[..., None] & (curvature > 0)
        moves = torch.where(learn, torch.cat([moves[1:], move[None]]), moves)
        changes = torch.where(learn, torch.cat([changes[1:], change[None]]), changes)
        scale = torch.where(learn, curvature / squared(change)[..., None], scale)
        length = torch.where(better[..., None], torch.where(learn, 1.0, 2 * length), length / 4)
        state = tried.where(better, state)
    return state, scale[..., 0].sqrt(), done & state.value.isfinite()


def _direction(gradient: Tensor, moves: Tensor, changes: Tensor, scale: Tensor) -> Tensor:
    inverse = (1 / (moves * changes).sum(3, keepdim=True)).nan_to_num(0, 0, 0)
    direction, shares = gradient, []
    for index in reversed(range(_MEMORY)):
        shares.append(inverse[index] * (moves[index] * direction).sum(2, keepdim=True))
        direction = direction - shares[-1] * changes[index]
    direction = scale * direction
    for index, share in enumerate(reversed(shares)):
        back = inverse[index] * (changes[index] * direction).sum(2, keepdim=True)
        direction = direction + (share - back) * moves[index]
    return direction


def _outside(points: Tensor, centre: Tensor, root: Tensor) -> Tensor:
    return squared(Frame(centre, root).locate(points)) > 1


def _polished(density: Density, top: State, width: Tensor) -> tuple[State, Tensor, Tensor]:
    """Newton's steps from ``(B, 1)`` summits. Returns Laplace's root, and which are true peaks."""
    root = width[..., None].clamp(1e-6, 1e3) * torch.eye(top.point.shape[2])
    for turn in range(_NEWTON):
        moves = _DIFFERENCE * root
        up, down = density.at(top.point + torch.cat([moves, -moves], 1)).gradient.chunk(2, 1)
        hessian = torch.linalg.solve(2 * moves, down - up)
        curvature, axes = torch.linalg.eigh((hessian + hessian.mT).nan_to_num(0, 0, 0) / 2)
        root = (axes * curvature.abs().clamp(1e-8, 1e16)[:, None] ** -0.5) @ axes.mT
        white = top.gradient @ root
        sound = (curvature[:, :1] > 0) & (squared(white) < _OFF_PEAK**2)
        if turn == _NEWTON - 1 or (turn and sound.all()):
            break
        tried = density.at(top.point + white / white.norm(dim=2, keepdim=True).clamp(min=1) @ root)
        top = tried.where(tried.value > top.value, top)
    return top, root, sound
