"""The two moves of an ensemble transform Kalman filter (Bishop et al., MWR 129 (2001) 420).

After each move the members are rotated onto one fixed design, to which the noise is orthogonal.
That keeps their mean and covariance, and leaves no sampling error: the filter is exact for a linear
SDE, needs no inflation, and is smooth in the parameters. A state is then a mean and a ``root``,
whose columns are the anomalies along the design.
"""

import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...dynamics.sde.increments import Grid
from ...dynamics.sde.scheme import SDE, Scheme

_AXES = 16
"""Without jumps, a long interval is taken in legs that need no more axes of the design."""
_EXACT = 1e-6
"""A value whose forecast is this sharp, relative to its size, is known already."""


class State(NamedTuple):
    mean: Tensor
    """``(..., B, S)``."""
    root: Tensor
    """``(..., B, S, S)``."""


class Innovations(NamedTuple):
    """Each value against its forecast from all before it, ``(..., B, D)``."""

    gap: Tensor
    scale: Tensor
    terms: Tensor


@cache
def design(axes: int) -> Tensor:
    """``(M, axes)`` signs with orthonormal columns, and with every odd moment 0."""
    from scipy.linalg import hadamard

    half = torch.tensor(hadamard(2 ** math.ceil(math.log2(axes)))[:, :axes], dtype=torch.float64)
    return torch.cat([half, -half])


def times(matrix: Tensor, other: Tensor) -> Tensor:
    """A batched product, which for an inner size of 1 is far quicker elementwise."""
    return matrix * other if matrix.shape[-1] == 1 else matrix @ other


def placed(state: State, points: Tensor) -> Tensor:
    """``(..., M, B, S)`` members at ``(M, S)`` standard points."""
    if points.shape[1] == 1:
        return state.mean.unsqueeze(-3) + points[:, None] * state.root[..., 0].unsqueeze(-3)
    return state.mean.unsqueeze(-3) + (state.root @ points.T).movedim(-1, -3)


def gathered(members: Tensor, weights: Tensor | None = None, more: Tensor | float = 0.0) -> State:
    """The moments of ``(..., M, B, S)`` members, with ``more`` covariance."""
    share = 1 / members.shape[-3] if weights is None else weights[..., None]
    mean = (members * share).sum(-3)
    anomalies = (members - mean.unsqueeze(-3)) * share**0.5
    if members.shape[-1] == 1:
        return State(mean, (anomalies.square().sum(-3)[..., None] + more).sqrt())
    anomalies = anomalies.movedim(-3, -1)
    covariance = anomalies @ anomalies.mT + more
    jitter = torch.diag_embed(1e-13 * covariance.diagonal(0, -2, -1) + 1e-300)
    return State(mean, torch.linalg.cholesky_ex(covariance + jitter).L)


def advance(sde: SDE, scheme: Scheme, state: State, clock: np.ndarray, counts: int) -> State:
    """``(counts, B, ...)``: the state after the steps of ``clock``, given 0, 1, ... jumps."""
    size, steps = sde.problem.size, clock.shape[1] - 1
    leg = steps if counts > 1 else max(1, (max(_AXES, 2 * size) - size) // max(scheme.noises, 1))
    state = State(*(x.expand(counts, *x.shape) for x in state))
    for first in range(0, steps, max(leg, 1)):
        leg_clock = np.ascontiguousarray(clock[:, first : first + leg + 1])
        marks = sde.terms.jump_sd is not None
        points, noise = _drivers(size, scheme.noises, leg_clock.shape[1] - 1, counts, marks)
        members = placed(state, points.to(state.mean))
        problem = replace(sde.problem, initial=members, batch=members.shape[:3])
        problem = replace(problem, times=problem.times[..., :1])
        noise = noise[..., None].expand(-1, -1, -1, members.shape[2]).flatten(2).to(members.device)
        grid = Grid(leg_clock, np.array([leg_clock.shape[1] - 1]))
        state = gathered(scheme.or_nan(problem, grid, sde.rate, noise).view(members.shape))
    return state


@cache
def _drivers(size: int, noises: int, steps: int, counts: int, marks: bool) -> tuple[Tensor, Tensor]:
    """The members' standard points, and their ``(channels, steps, counts * M)`` noise."""
    signs = design(max(size + (noises + marks) * steps, 4 * (counts > 1 < steps)))
    members = len(signs)
    normal = signs[:, size : size + (noises + marks) * steps].T.reshape(-1, steps, 1, members)
    channels = list(normal.expand(-1, -1, counts, -1))
    if counts > 1:  # a pair of opposite members has the same jumps, spread over the steps
        jumps, pair = torch.zeros(steps, counts, members), torch.arange(members) % (members // 2)
        for count, index in ((k, i) for k in range(counts) for i in range(k)):
            when = ((pair * (2 * index + 1) + index + 0.5) / (members // 2) % 1 * steps).long()
            jumps[when, count, torch.arange(members)] += 1
        channels.insert(noises, jumps.double())
    noise = torch.stack(channels) if channels else torch.zeros(0, steps, counts, members)
    return signs[:, :size], noise.flatten(2).float()


def transform(
    gap: Tensor, slopes: Tensor, variance: Tensor, seen: Tensor, side: Tensor | None, size: Tensor
) -> tuple[State, Innovations]:
    """Take in one time's values, one after another, each by its symmetric square root.

    Args:
        gap, variance: ``(..., B, D)``: the forecasts less the values, and the noise's variance.
        slopes: ``(..., B, S, D)``: of the gaps, along the columns of the root.
        seen, side, size: ``(B, D)``: whether there is a value; 1 if it is only known to be lower,
            and -1 if higher; and its magnitude.

    Returns:
        The state along those columns, which was standard, and the innovations.
    """
    shift = torch.zeros_like(slopes[..., :1])
    root = torch.eye(slopes.shape[-2]).to(slopes).expand(*slopes.shape[:-1], -1)
    innovations = []
    for index in range(gap.shape[-1]):
        slope = slopes[..., index : index + 1].nan_to_num(0, 0, 0)
        along = times(root.mT, slope) if index else slope
        miss = gap[..., index] + (slope * shift).sum((-1, -2)) if index else gap[..., index]
        signal = along.square().sum((-1, -2))
        scale, least = (signal + variance[..., index]).sqrt(), _EXACT * size[:, index] + 1e-140
        used = seen[:, index] & ~((scale <= least) & (miss.abs() <= 4 * least))
        scale = torch.where(used, scale.maximum(least), 1.0)
        pull, learned = torch.where(used, -miss / scale, 0.0), signal * used / scale.square()
        terms = -pull.square() / 2 - scale.log() - math.log(2 * math.pi) / 2
        if side is not None:  # the moments of a truncated Normal
            sign = side[:, index]
            tail = torch.special.log_ndtr(sign * pull)
            ratio = (terms + scale.log() - tail).exp()
            learned = learned * torch.where(sign != 0, ratio * (ratio + sign * pull), 1.0)
            pull = torch.where(sign != 0, -sign * ratio, pull)
            terms = torch.where(sign != 0, tail, terms)
        moved = times(root, along) if index else along
        shift = shift + moved * (pull / scale)[..., None, None]
        shrink = (1 - (1 - learned).clamp(min=0).sqrt()) / signal.clamp(min=1e-300)
        root = root - moved * along.mT * shrink[..., None, None]
        innovations.append((torch.where(used, miss, 0.0), scale, torch.where(used, terms, 0.0)))
    columns = (torch.stack(x, -1) for x in zip(*innovations, strict=True))
    return State(shift[..., 0], root), Innovations(*columns)
