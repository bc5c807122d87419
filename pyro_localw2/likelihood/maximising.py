"""Maximise a marginal likelihood: on one set of solves, and then from set to set."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..settings import SETTINGS
from .following import ridges
from .marginal import Marginal, banked, follow


class Maximum(NamedTuple):
    marginal: Marginal
    converged: bool


def objective(marginal: Marginal, vector: Tensor, barrier: float) -> tuple[Tensor, Tensor]:
    """The penalised log-likelihood and its gradient, for a ``(P,)`` vector."""
    with torch.enable_grad():
        vector = vector.detach().requires_grad_()
        penalty = marginal.family.penalty(vector[: len(marginal.family.free)], barrier)
        value = marginal.terms(vector[None]).sum() - penalty
        return value.detach(), torch.autograd.grad(value, vector)[0]


def scores(marginal: Marginal) -> Tensor:
    """``(N, P)``: the gradient of each subject's log-likelihood."""
    with torch.enable_grad():
        each = marginal.vector.repeat(len(marginal.joint), 1).requires_grad_()
        return torch.autograd.grad(marginal.terms(each).sum(), each)[0].nan_to_num(0, 0, 0)


def penalised(marginal: Marginal, barrier: float) -> float:
    return marginal.value - float(marginal.family.penalty(marginal.family.vector, barrier))


def improve(marginal: Marginal, barrier: float, radius: float) -> tuple[Marginal, float]:
    """The best point within ``radius`` that needs no new solve, and how much better it is."""
    start = marginal.vector
    if not len(start):
        return marginal, 0.0

    def bounded(away: Tensor) -> tuple[Tensor, Tensor]:
        share = (away / radius).tanh()
        value, gradient = objective(marginal, start + radius * share, barrier)
        pull = SETTINGS.nearness * away
        return value - pull @ away, gradient * (1 - share.square()) - 2 * pull

    each = scores(marginal)
    each = each - each.mean(0)
    curvature = each.T @ each
    curvature += torch.diag(0.1 + curvature.diagonal() * len(start) / len(each) / 10)
    inverse = torch.linalg.pinv(curvature, hermitian=True)
    away, gain = ascend(bounded, torch.zeros_like(start), inverse, SETTINGS.inner_steps)
    return marginal.at(start + radius * (away / radius).tanh()), gain


def ascend(
    function: Callable[[Tensor], tuple[Tensor, Tensor]], point: Tensor, inverse: Tensor, steps: int
) -> tuple[Tensor, float]:
    """BFGS from a given inverse curvature. Unlike SciPy's, it backs away from a NaN."""
    value, gradient = function(point)
    first = value
    for count in range(steps):
        step = inverse @ gradient
        expected = float(step @ gradient) / 2
        if not expected > (1e-9 if count == 0 else max(1e-3, 1e-2 * float(value - first))):
            break
        step = step / max(1.0, float(step.abs().max()))
        for _ in range(8):
            new, slope = function(point + step)
            if new > value + 1e-4 * step @ gradient and slope.isfinite().all():
                break
            step = step / 3
        else:
            break
        change = gradient - slope
        if (bend := step @ change) > 0:
            mix = torch.eye(len(step), dtype=step.dtype) - step[:, None] * change / bend
            inverse = mix @ inverse @ mix.T + step[:, None] * step / bend
        else:
            inverse = 2 * inverse
        point, value, gradient = point + step, new, slope
    return point, float((value - first).nan_to_num(0))


def maximise(
    marginal: Marginal,
    draws: int,
    barrier: float,
    tolerance: float,
    give_up: Callable[[Marginal, float], bool] = lambda marginal, gain: False,
    rounds: int = SETTINGS.most_rounds,
) -> Maximum:
    """Improve within a trust region, solve again, and repeat, until ``give_up`` of what is left.

    With no ``draws`` the likelihood is Laplace's.
    """
    steps, radius, stalls = None, SETTINGS.largest_step, 0
    for _ in range(rounds):
        marginal, steps = marginal.differentiable(steps)
        better, gain = improve(marginal, barrier, radius)
        # Each new bank has its own Monte Carlo error, which passes for a gain.
        noise = len(marginal.vector) * marginal.error**2 / len(marginal.joint)
        if gain < tolerance + noise or give_up(better, gain):
            return Maximum(better, gain < tolerance + noise)
        trial = visit(better, draws)
        rise = penalised(trial, barrier) - penalised(marginal, barrier)
        doubt = math.hypot(marginal.error, trial.error)
        reach = float((better.vector - marginal.vector).abs().max())
        if rise > gain / 2:
            radius = min(1.5 * radius, 2 * SETTINGS.largest_step)
        elif not rise > gain / 4 - doubt:
            radius = reach / 3
        if rise > -doubt:
            marginal = trial
        stalls += abs(rise) < tolerance + doubt and gain < 1
        if stalls > 2 * bool(draws) or radius < (0.01 if draws else 0.15):
            return Maximum(marginal.differentiable(steps)[0], gain < 1)
    return Maximum(marginal.differentiable(steps)[0], False)


def polished(marginal: Marginal, draws: int) -> Marginal:
    """With its curvature measured, for each shared value whose quadratic model is not exact.

    That is the change of the gradient at a new bank, half a standard error towards the top.
    """
    joint, own, vector = marginal.joint, len(marginal.family.free), marginal.vector
    exact = (
        ridges(marginal.local.fisher, marginal.local.root, joint.may_shift)[1] | joint.only_noise
    )
    indices = own + (~exact).nonzero()[:, 0]
    if not len(indices):
        return marginal
    steps = (0.5 / scores(marginal).norm(dim=0)).clamp(max=0.1)
    here, radius = visit(marginal, draws).differentiable()[0], 2 * float(steps.max())
    steps = steps.copysign(improve(here, SETTINGS.barrier, radius)[0].vector - here.vector)
    missing = torch.zeros(len(vector), len(vector), dtype=vector.dtype)
    for index in indices[:, None]:
        there = here.at(here.vector.index_add(0, index, steps[index]))
        solved = visit(there, draws).differentiable()[0]
        gradients = [objective(x, x.vector, 0.0)[1] for x in (there, solved)]
        missing[index] = ((gradients[0] - gradients[1]) / steps[index]).nan_to_num(0, 0, 0)
    missing = missing + missing.T
    missing[indices[:, None], indices] /= 2
    here = replace(here, bend=(here.vector, missing))
    return improve(here, SETTINGS.barrier, radius)[0]


def visit(marginal: Marginal, draws: int) -> Marginal:
    """Solve again, at the point where ``marginal`` is read."""
    found = follow(marginal, both=bool(draws))
    return banked(found, draws, marginal) if draws else found


def draws_for(units: int) -> int:
    """A power of 2, as Sobol points need."""
    fewest, most = SETTINGS.draws
    return min(max(2 ** math.ceil(math.log2(SETTINGS.bank_size / units)), fewest), most)
