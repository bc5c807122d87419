"""Tempered sequential Monte Carlo, for many independent posteriors at once."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .mixture import root_of

_KEPT = 0.5
"""Each stage raises the power until this share of the particles is effective."""
_MOST_STAGES = 100
_MOST_MOVES = 12
_ACCEPTED = 1.5
"""A stage moves the particles until each has been replaced this often, on average."""


class Particles(NamedTuple):
    """``K`` particles for each of ``S`` subjects."""

    points: Tensor
    """``(S, K, d)``: the coordinates that move."""
    origin: Tensor
    """``(S, K)``: the first particle that each descends from, which holds its discrete sites."""
    log_prior: Tensor
    log_likelihood: Tensor


Target = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From subjects, their points and their origins to the log prior and the log likelihood."""


def effective_size(log_weight: Tensor) -> Tensor:
    return (1 / log_weight.softmax(-1).square().sum(-1)).nan_to_num(0.0)


def resample(log_weight: Tensor, count: int) -> Tensor:
    """``(S, count)`` indices, by systematic resampling."""
    weight = log_weight.softmax(-1).nan_to_num(1 / log_weight.shape[-1])
    levels = (torch.arange(count) + torch.rand(len(weight), 1)).to(weight) / count
    cumulative = weight.cumsum(-1)
    chosen = torch.searchsorted(cumulative, levels * cumulative[:, -1:] * (1 - 1e-12), right=True)
    return chosen.clamp(max=weight.shape[-1] - 1)


def temper(target: Target, particles: Particles) -> Tensor:
    """Carry draws from the prior to the posterior, in place, and return the log evidence."""
    subjects, count = particles.origin.shape
    power = particles.log_likelihood.new_zeros(subjects)
    evidence = torch.zeros_like(power)
    for stage in range(_MOST_STAGES):
        active = (power < 1).nonzero()[:, 0]
        if not len(active):
            break
        likelihood, rest = particles.log_likelihood[active], 1 - power[active]
        step = rest if stage == _MOST_STAGES - 1 else _next_step(likelihood, rest)
        log_weight = step[:, None] * likelihood
        evidence[active] += log_weight.logsumexp(1) - torch.tensor(count).log()
        power[active] = torch.where(step < rest, power[active] + step, 1.0)
        chosen = resample(log_weight, count)
        for field in particles:
            field[active] = field[active[:, None], chosen]
        _move(target, particles, active, power)
    return evidence


def _next_step(likelihood: Tensor, rest: Tensor) -> Tensor:
    """Bisect on the logarithm, since the first steps of a sharp likelihood are tiny."""
    wanted = _KEPT * likelihood.isfinite().sum(1)
    low, high = torch.full_like(rest, -60.0), rest.log()
    for _ in range(14):
        middle = (low + high) / 2
        enough = effective_size(middle.exp()[:, None] * likelihood) >= wanted
        low, high = torch.where(enough, middle, low), torch.where(enough, high, middle)
    return torch.where(effective_size(rest[:, None] * likelihood) >= wanted, rest, low.exp())


def _move(target: Target, particles: Particles, active: Tensor, power: Tensor) -> None:
    accepted = torch.zeros_like(power)
    for move in range(_MOST_MOVES):
        points, origin, prior, likelihood = (field[active] for field in particles)
        proposal, correction = (_differential if move % 2 else _independent)(points)
        new_prior, new_likelihood = target(active, proposal, origin)
        gain = new_prior - prior + power[active, None] * (new_likelihood - likelihood)
        accept = torch.rand_like(gain).log() < gain + correction
        particles.points[active] = torch.where(accept[..., None], proposal, points)
        particles.log_prior[active] = torch.where(accept, new_prior, prior)
        particles.log_likelihood[active] = torch.where(accept, new_likelihood, likelihood)
        accepted[active] += accept.double().mean(1)
        active = active[accepted[active] < _ACCEPTED]
        if not len(active):
            break


def _independent(points: Tensor) -> tuple[Tensor, Tensor]:
    """Propose from a Gaussian fitted to the other half of the particles.

    One fitted to the particles that it moves would bias the evidence upwards.
    """
    count = points.shape[1]
    proposal, correction = torch.empty_like(points), torch.empty_like(points[..., 0])
    halves = slice(count // 2), slice(count // 2, count)
    for own, other in (halves, halves[::-1]):
        centre = points[:, other].mean(1, keepdim=True)
        offset = points[:, other] - centre
        root = root_of(1.1 * offset.mT @ offset / offset.shape[1]).mT
        old = torch.linalg.solve_triangular(root, points[:, own] - centre, upper=True, left=False)
        new = torch.randn_like(old)
        proposal[:, own] = centre + new @ root
        correction[:, own] = (new.square().sum(-1) - old.square().sum(-1)) / 2
    return proposal, correction


def _differential(points: Tensor) -> tuple[Tensor, Tensor]:
    """Step along the difference of two other particles, which follows ridges and separate modes."""
    subjects, count, width = points.shape
    rows = torch.arange(subjects, device=points.device)[:, None]
    first, second = torch.randint(count, (2, subjects, count), device=points.device)
    size = 1.7 / width**0.5 * (-2.5 * torch.rand_like(points[..., :1])).exp()
    # Where all particles have one ancestor, their differences alone would never part them.
    jitter = 1e-6 * torch.randn_like(points)
    return points + size * (points[rows, first] - points[rows, second]) + jitter, size.new_zeros(())
