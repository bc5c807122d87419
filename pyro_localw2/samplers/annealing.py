"""Tempered sequential Monte Carlo (Del Moral, Doucet and Jasra, J. R. Stat. Soc. B 68 (2006) 411).

Particles follow ``reference^(1 - β) target^β`` from ``β = 0`` to 1. Points are ``(1, N, d)``.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .density import Density, State, accepted, squared
from .mixtures import Mixture, chosen, drawn, fit_mixture
from .warmup import hamiltonian

_KEPT = 0.6
"""The effective share of the particles that a reweighting leaves."""
_ACCEPTANCE, _JUMPS = 0.8, 2
_MEMORY, _MOST_ROUNDS = 0.15, 8
"""Particles move until no rank correlation with their starts is above this, or so many times."""
_MOST_PASSES = 8
"""Of fitting and moving at the target, while the particles' means still drift."""


class Level(NamedTuple):
    """The particles at one power of the target, with what moves them."""

    power: float
    log_evidence: float
    points: Tensor
    mixture: Mixture
    step: float


class Annealed(NamedTuple):
    levels: list[Level]
    error: float
    """The Monte Carlo SD of the last level's log evidence."""
    doubts: list[str]


def between(reference: Density, target: Density, power: Tensor | float) -> Density:
    """``power`` is one number, or ``(1, N)``."""
    share = torch.as_tensor(power, dtype=torch.float64)
    if (share == 1).all():
        return target

    def with_gradient(points: Tensor) -> tuple[Tensor, Tensor]:
        return _blend(reference.at(points), target.at(points), share)[1:]

    return Density(lambda x: reference.value(x).lerp(target.value(x), share), with_gradient)


def _blend(start: State, end: State, share: Tensor) -> State:
    gradient = start.gradient.lerp(end.gradient, share[..., None])
    return State(start.point, start.value.lerp(end.value, share), gradient)


def largest_power(log_weights: Callable[[float], Tensor], most: float) -> float:
    """Up to ``most``, whose weights keep enough particles. It is found on a logarithmic scale."""
    low, high, power = -200.0, math.log(most), most
    for _ in range(22):
        weights = log_weights(power).softmax(0)
        if 1 / squared(weights) >= _KEPT * len(weights):
            if (low := math.log(power)) == high:
                return most
        else:
            high = math.log(power)
        power = math.exp((low + high) / 2)
    return math.exp(low)


def resampled(weights: Tensor) -> Tensor:
    """Systematically, which keeps the particles in order, and so each family in one half."""
    marks = (torch.arange(len(weights)) + torch.rand((), dtype=torch.float64)) / len(weights)
    return torch.searchsorted(weights.cumsum(0) / weights.sum(), marks).clamp(max=len(weights) - 1)


def walk(density: Density, mixture: Mixture, points: Tensor, step: Tensor) -> tuple[Tensor, float]:
    """A Hamiltonian move in the frame of a component that each point draws, and its acceptance."""
    label = drawn(mixture.terms(points))
    alone = bool((mixture.log_weight.isfinite().sum(0) == 1).all())
    share = Density.by_autograd(lambda x: mixture.terms(x).log_softmax(0).gather(0, label))

    def with_gradient(u: Tensor) -> tuple[Tensor, Tensor]:
        point, value, gradient = density.at(mixture.place(label, u))
        if not alone:
            log_share, slope = share.with_gradient(point)
            value, gradient = value + log_share, gradient + slope
        return value, chosen(gradient @ mixture.root, label)

    inside = Density(lambda u: with_gradient(u)[0], with_gradient)
    start = inside.at(chosen(mixture.white(points), label))
    state, chance = hamiltonian(inside, start, step, 1.0)
    moved = (state.point != start.point).any(2, keepdim=True)
    return mixture.place(label, state.point).where(moved, points), float(chance.mean())


def jump(density: Density, mixture: Mixture, points: Tensor) -> Tensor:
    """To fresh draws of the mixture, with Metropolis tests."""
    log_weight = density.value(points) - mixture.log_prob(points)
    for _ in range(_JUMPS):
        fresh = mixture.draw(points.shape[1])
        fresh_log_weight = density.value(fresh) - mixture.log_prob(fresh)
        take = accepted(fresh_log_weight - log_weight)[0]
        points = fresh.where(take[..., None], points)
        log_weight = fresh_log_weight.where(take, log_weight)
    return points


def anneal(
    reference: Density, target: Density, points: Tensor, log_share: float, scouts: Mixture
) -> Annealed:
    """From draws of the reference, at which both densities are finite, as this share of them is.

    A narrow mode has next to no weight at a small power, and is lost. So the last level also jumps
    to the ``scouts``, which know of modes by other means.
    """
    count, power, log_evidence, step = points.shape[1], 0.0, log_share, 0.8
    levels = [Level(power, log_evidence, points, fit_mixture(reference.at(points)), step)]
    variance = -2 * math.expm1(log_share) / count
    while power < 1:
        start, end = reference.at(points), target.at(points)
        ratio = (end.value - start.value)[0].nan_to_num(-1e300, -1e300, -1e300)
        rise = largest_power(ratio.mul, 1 - power)
        power = 1.0 if rise == 1 - power else power + rise
        weights = (rise * ratio).softmax(0)
        log_evidence += float((rise * ratio).logsumexp(0)) - math.log(count)
        variance += float(squared(weights)) - 1 / count
        index, state = resampled(weights), _blend(start, end, torch.tensor(power).double())
        mixture = fit_mixture(state, weights).columns(index)
        density = between(reference, target, power)
        points, step, _ = _mix(density, mixture, points[:, index], step)
        levels.append(Level(power, log_evidence, points, mixture, step))
    for _ in range(_MOST_PASSES):
        before, points = points, jump(target, scouts, points)
        mixture = fit_mixture(target.at(points))
        points, step, memory = _mix(target, mixture, points, step)
        shift = _ranks(torch.cat([before, points], 1))[:count].mean(0).abs().max()
        drift = shift * math.sqrt(2 * count)  # in standard errors
        if drift < 4:
            break
    bridged, bridge_variance = _bridge(target, mixture, points)
    gap = (log_evidence - bridged) / math.sqrt(variance + bridge_variance + 0.05**2)
    if bridge_variance < variance or gap < -4:
        log_evidence, variance = bridged, bridge_variance
    levels[-1] = Level(1.0, log_evidence, points, mixture, step)
    doubts = []
    if memory > 0.7 or drift >= 4:
        doubts.append(
            "The particles have not mixed, so the draws are few and the modes' weights are rough."
        )
    if gap > 4:
        doubts.append(
            "Two estimates of the evidence disagree, so some of the posterior may be missing."
        )
    doubts = [f"{doubt} Use more particles, or a non-centred model." for doubt in doubts]
    return Annealed(levels, math.sqrt(max(variance, 0)), doubts)


def _mix(
    density: Density, mixture: Mixture, points: Tensor, step: float
) -> tuple[Tensor, float, float]:
    """The moved points, the tuned step, and the largest rank correlation with their starts."""
    start = _ranks(torch.cat([points, mixture.log_prob(points)[..., None]], 2))
    for _ in range(_MOST_ROUNDS):
        points, chance = walk(density, mixture, points, torch.tensor(step).double())
        points = jump(density, mixture, points)
        step = min(max(step * math.exp(2 * (chance - _ACCEPTANCE)), 0.02), 1.5)
        now = _ranks(torch.cat([points, mixture.log_prob(points)[..., None]], 2))
        if (memory := float((start * now).mean(0).max())) < _MEMORY + 3 / math.sqrt(len(now)):
            break
    return points, step, memory


def _ranks(points: Tensor) -> Tensor:
    """``(N, d)``, with a mean of 0 and an SD of 1."""
    ranks = points[0].argsort(0).argsort(0).double()
    return (ranks - ranks.mean(0)) / ranks.std(0)


def _bridge(target: Density, mixture: Mixture, points: Tensor) -> tuple[float, float]:
    """The log evidence and its variance, by bridge sampling (Meng and Wong, 1996)."""
    from scipy.optimize import brentq

    both = points, mixture.draw(points.shape[1])
    particles, fresh = ((target.value(x) - mixture.log_prob(x))[0].clamp(min=-1e300) for x in both)

    def excess(log_evidence: float) -> float:
        return float(
            (fresh - log_evidence).sigmoid().sum() - (log_evidence - particles).sigmoid().sum()
        )

    log_evidence = brentq(
        excess, float(particles.min()) - 50, float(max(particles.max(), fresh.max())) + 50
    )
    overlap = float((fresh - log_evidence).sigmoid().mean()) + 1e-12
    return log_evidence, 2 * max(1 / overlap - 2, 1e-3) / len(
        particles
    )  # twice, for their correlation
