"""Feedback control of an SDE by the McKean-Pontryagin principle.

That is the method of Opper and Reich, arXiv:2506.10506.

Particles go forwards under the present policy, in the gauge that frees them from the costates. The
costates then go backwards, as a regression on the particles, and at each step the input minimises
the Hamiltonian given the state. Parameters ride along as constant states, unseen by the policy.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement
from math import comb
from typing import NamedTuple

import torch
from torch import Tensor

_FEATURES, _DEGREE = 60, 5
_RIDGE = 1e-9


class Regression(NamedTuple):
    """Linear, plus a polynomial that levels off beyond the particles, so as to extrapolate."""

    centre: Tensor
    scale: Tensor
    weights: Tensor

    def __call__(self, points: Tensor) -> Tensor:
        return _features((points - self.centre) / self.scale) @ self.weights

    @staticmethod
    def of(points: Tensor, targets: Tensor, weights: Tensor) -> "Regression":
        finite = points.isfinite().all(1) & targets.isfinite().all(1)
        usable = weights.nan_to_num(0, 0, 0).where(finite, 0.0)
        points, targets = (torch.where(usable[:, None] > 0, x, 0.0) for x in (points, targets))
        centre, share = points[usable > 0].mean(0), (usable / usable.sum())[:, None]
        scale = points[usable > 0].std(0, correction=0).maximum(1e-9 * centre.abs() + 1e-30)
        features = _features((points - centre) / scale)
        gram = features.T @ (share * features)
        # Curvatures are dearer than slopes, so that a linear answer is found exactly.
        ridge = _RIDGE * (1 + 1e3 * (torch.arange(len(gram)) > points.shape[1]))
        solution = torch.linalg.solve(gram + ridge.to(gram).diag(), features.T @ (share * targets))
        return Regression(centre, scale, solution)


def _features(standard: Tensor) -> Tensor:
    columns = [torch.ones_like(standard[:, :1]), standard]
    last = squashed = 2 * (standard / 3).tanh()
    for earlier, factor in _monomials(standard.shape[1]):
        columns.append(last := last[:, earlier] * squashed[:, factor])
    return torch.cat(columns, 1)


@cache
def _monomials(size: int) -> list[tuple[list[int], list[int]]]:
    """For each degree from 2, how each of its products follows from one of the degree before."""
    steps, before = [], list(combinations_with_replacement(range(size), 1))
    for degree in range(2, _DEGREE + 1):
        if comb(size + degree, degree) > _FEATURES * (3 if degree == 2 else 1):
            break
        terms = list(combinations_with_replacement(range(size), degree))
        steps.append(([before.index(x[:-1]) for x in terms], [x[-1] for x in terms]))
        before = terms
    return steps


Rule = Callable[[float, Tensor], Tensor]
"""From a time and ``(M, S)`` states to ``(M, U)`` inputs."""


@dataclass(frozen=True)
class Law:
    """A rule as one regression for each step, within bounds."""

    clock: Tensor
    pieces: list[Regression]
    bounds: tuple[Tensor, Tensor]

    def __call__(self, time: float, states: Tensor) -> Tensor:
        index = int(torch.searchsorted(self.clock[1:-1], time + 1e-9 * float(self.clock.diff()[0])))
        return self.pieces[index](states).clamp(*self.bounds)


@dataclass(frozen=True)
class Control:
    """``step(time, dt, states, inputs, noise)`` gives the next states, and the cost of the step."""

    step: Callable[[float, float, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    final: Callable[[Tensor], Tensor]
    draw: Callable[[float], Tensor]
    """The noise of a step. The second half of the particles has the first half's, reversed."""
    initial: Tensor
    parameters: Tensor
    bounds: tuple[Tensor, Tensor]

    def forward(self, rule: Rule, clock: Tensor, initial: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The ``(steps + 1, M, S)`` states, the ``(steps, M, U)`` inputs and the ``(M,)`` costs."""
        states, inputs, total = [initial], [], initial.new_zeros(len(initial))
        for time, dt in zip(clock.tolist(), clock.diff().tolist(), strict=False):
            inputs.append(rule(time, states[-1]))
            state, cost = self.step(time, dt, states[-1], inputs[-1], self.draw(dt))
            states.append(state)
            total = total + cost
        return torch.stack(states), torch.stack(inputs), total + self.final(states[-1])

    @torch.enable_grad()
    def backward(
        self, clock: Tensor, states: Tensor, inputs: Tensor, weights: Tensor, damping: float
    ) -> Law:
        """A better rule. ``damping`` holds it nearer these inputs."""

        def costate(state: Tensor) -> Tensor:
            if later is not None:
                return later(torch.cat([state, self.parameters], 1))
            state = state.detach().requires_grad_()
            return _gradient(self.final(state).sum() + 0 * state.sum(), state)

        def hamiltonian(state: Tensor, given: Tensor) -> Tensor:
            """It has the gradients of the cost from here on. Opposite noises cancel errors."""
            noises = noise, noise.roll(len(noise) // 2, 0)
            both = [self.step(time, dt, state, given, x) for x in noises]
            totals = [(after * costate(after.detach())).sum() + cost.sum() for after, cost in both]
            return torch.stack(totals).mean()

        def slope(given: Tensor) -> Tensor:
            given = given.detach().requires_grad_()
            return _gradient(hamiltonian(state, given), given)

        later, pieces = None, []
        reach = 0.01 * (inputs.nan_to_num(0, 0, 0).abs().mean((0, 1)) + 1e-3)
        for index in reversed(range(len(inputs))):
            time, dt = float(clock[index]), float(clock[index + 1] - clock[index])
            state, given, noise = states[index].detach(), inputs[index], self.draw(dt)
            gradient = slope(given)
            hessian = torch.stack([slope(given + x) - gradient for x in reach.diag()], 2) / reach
            hessian = ((hessian + hessian.mT) / 2).nan_to_num(0, 0, 0)
            # Where the cost is not convex in the input, or is flat, a typical curvature serves.
            typical = hessian.diagonal(0, 1, 2).abs().mean(0)
            least = 1e-4 * gradient.nan_to_num(0, 0, 0).abs().mean(0) / reach
            typical = typical.maximum(least) + 1e-300
            values, axes = torch.linalg.eigh(hessian / (typical[:, None] * typical).sqrt())
            values = values.clamp(min=0.1) * (1 + damping)
            move = axes @ (axes.mT @ (gradient / typical.sqrt())[..., None] / values[..., None])
            newton = given - move[..., 0] / typical.sqrt()
            pieces.append(Regression.of(state, newton, weights * values.mean(1)))
            state = state.requires_grad_()
            costates = _gradient(hamiltonian(state, pieces[-1](state).clamp(*self.bounds)), state)
            later = Regression.of(
                torch.cat([state.detach(), self.parameters], 1), costates, weights
            )
        return Law(clock, pieces[::-1], self.bounds)


def _gradient(total: Tensor, point: Tensor) -> Tensor:
    return torch.autograd.grad(total, point, materialize_grads=True)[0]
