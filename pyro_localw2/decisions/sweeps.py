"""Improve a policy, forwards and backwards in turn, until its cost has settled."""

from typing import Any

import torch
from torch import Tensor

from .._process import seeded
from .costates import Control, Law, Rule

_FIRST_STEPS, _MOST_STEPS, _MOST_SWEEPS = 32, 1000, 30
_SETTLED, _PACE = 2e-3, 0.03
"""The relative change of the cost at which it has settled, and the states' change in a step."""
_EXPLORERS, _THEIR_WEIGHT = 4, 0.01
"""Every so many particles start off the others' way, to show the policy what to do there."""


def solve(problem: Control, span: tuple[float, float], guess: Tensor) -> Law:
    """On a coarse clock first, and then on one that is fine enough for the controlled states."""

    def first(time: float, states: Tensor) -> Tensor:
        return guess.expand(len(states), -1)

    rule: Any = first
    steps = _FIRST_STEPS
    for _ in range(4):
        clock = torch.linspace(*span, steps + 1, dtype=torch.float64)
        needed = steps_for(problem, rule, clock)
        if rule is not first and min(needed, _MOST_STEPS) < 1.3 * steps:
            break
        # Ten times coarser is still stable, and brings the fine sweeps near their end.
        steps = min(max(steps, needed // 10 if rule is first else needed), _MOST_STEPS)
        rule = _sweep(problem, rule, torch.linspace(*span, steps + 1, dtype=torch.float64))
    return rule


def steps_for(problem: Control, rule: Rule, clock: Tensor) -> int:
    """From how fast a small push of the states dies or grows."""
    states, dt, paces = problem.forward(rule, clock, problem.initial)[0], float(clock.diff()[0]), []
    states = states.nan_to_num(0, 0, 0)
    scale = states.abs().flatten(0, 1).median(0).values + 1e-12
    for index in range(0, len(clock) - 1, max(1, len(clock) // 8)):
        push = 1e-4 * scale * torch.randn_like(states[0]).sign()
        noise = 0 * problem.draw(dt)
        time = float(clock[index])
        one, other = (
            problem.step(time, dt, x, rule(time, x), noise)[0] - x
            for x in (states[index], states[index] + push)
        )
        paces.append(((other - one) / push).abs().mean(1).nanmedian())
    return int(float(torch.stack(paces).nan_to_num(0, 0).quantile(0.75)) * (len(clock) - 1) / _PACE)


def _sweep(problem: Control, rule: Any, clock: Tensor) -> Law:
    half = len(problem.initial) // 2
    explores = (torch.arange(half) % _EXPLORERS == 0).repeat(2)
    weights = torch.where(explores, _THEIR_WEIGHT, 1.0).double()
    seed = int(torch.randint(2**31, ()))
    states = problem.forward(rule, clock, problem.initial)[0].nan_to_num(0, 0, 0).flatten(0, 1)
    spread = (states - states.median(0).values).abs().median(0).values
    pushes = torch.randn(half, len(spread)).repeat(2, 1)
    initial = problem.initial + explores[:, None] * spread * pushes

    def tried(rule: Rule) -> tuple[Tensor, Tensor, float, float]:
        with seeded(seed):
            states, inputs, costs = problem.forward(rule, clock, initial)
        typical = costs[~explores]
        return states, inputs, float(typical.mean()), float(typical.abs().mean())

    states, inputs, cost, _ = tried(rule)
    check_finite(torch.tensor(cost))
    damping, gain = 0.0, torch.inf
    for _ in range(_MOST_SWEEPS):
        law = problem.backward(clock, states, inputs, weights, damping)
        *paths, new_cost, size = tried(law)
        gain = (cost - new_cost) / size
        stalled = damping > 8 and isinstance(rule, Law) and -0.01 < gain < 0
        if abs(gain) < _SETTLED / (1 + damping) or stalled:
            return law
        if gain > 0:
            rule, (states, inputs), cost = law, paths, new_cost
            damping = damping / 3 if damping > 0.5 else 0.0
        else:
            damping = 1 + 3 * damping
    raise RuntimeError(
        f"The policy did not converge: after {_MOST_SWEEPS} sweeps its cost still changed by "
        f"{abs(gain):.1%}. Give the input bounds or a cost of its own, or use more particles."
    )


def check_finite(costs: Tensor) -> None:
    if not costs.isfinite().all():
        raise RuntimeError(
            "The policy did not converge: the cost of some subject is not finite. Give the design "
            "inputs that keep the states in range, or tighten the bounds."
        )
