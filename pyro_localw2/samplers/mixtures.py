"""A mixture fitted to particles. It gives each mode a frame, and proposes jumps between modes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from .density import State, squared

_DEGREES = 8
"""Of the Student's t that half of all proposals come from, whose tails cover a skewed mode's."""
_MOST_COMPONENTS, _EM_STEPS = 32, 6
_WORTH = 0.02
"""Nats for each held-out particle that a larger mixture must gain."""
_SHRINKAGES = (0.0, 0.1, 0.5, 1.0)
"""Of the correlations, which few particles in many dimensions overstate."""


def broad(shape: Sequence[int]) -> Tensor:
    """Standard draws along the last axis, half from a Normal and half from a Student's t."""
    stretch = torch.randn(*shape[:-1], _DEGREES).double().square().mean(-1).rsqrt()
    stretch = torch.where(torch.rand_like(stretch) < 0.5, stretch, 1.0)
    return stretch[..., None] * torch.randn(*shape).double()


def log_normal(u: Tensor) -> Tensor:
    return -(squared(u) + u.shape[-1] * math.log(2 * math.pi)) / 2


def log_broad(u: Tensor) -> Tensor:
    size, half = u.shape[-1], _DEGREES / 2
    peak = math.lgamma(half + size / 2) - math.lgamma(half)
    peak -= size / 2 * math.log(_DEGREES * math.pi)
    student = peak - (half + size / 2) * (squared(u) / _DEGREES).log1p()
    return torch.logaddexp(log_normal(u), student) - math.log(2)


@dataclass(frozen=True)
class Mixture:
    """``K`` components for ``(1, N, d)`` points, each of which may weigh them in its own way."""

    log_weight: Tensor
    """``(K, N)``, or ``(K, 1)``."""
    mean: Tensor
    """``(K, 1, d)``."""
    root: Tensor
    """``(K, d, d)`` Cholesky factors."""

    @cached_property
    def whitener(self) -> Tensor:
        eye = torch.eye(self.root.shape[1], dtype=torch.float64)
        return torch.linalg.solve_triangular(self.root, eye, upper=False)

    def white(self, points: Tensor) -> Tensor:
        return (points - self.mean) @ self.whitener.mT

    def terms(self, points: Tensor, gaussian: bool = False) -> Tensor:
        """``(K, N)`` weighted log densities of the components, which are `broad` by default."""
        volume = self.root.diagonal(0, 1, 2).log().sum(1, keepdim=True)
        log_standard = log_normal if gaussian else log_broad
        return self.log_weight - volume + log_standard(self.white(points))

    def log_prob(self, points: Tensor) -> Tensor:
        return self.terms(points).logsumexp(0, keepdim=True)

    def place(self, label: Tensor, u: Tensor) -> Tensor:
        return chosen(self.mean + u @ self.root.mT, label)

    def draw(self, count: int) -> Tensor:
        label = drawn(self.log_weight.expand(-1, count))
        return self.place(label, broad((1, count, self.root.shape[1])))

    def columns(self, index: Tensor) -> "Mixture":
        return replace(self, log_weight=self.log_weight[:, index])

    def pooled(self) -> "Mixture":
        """One mixture for all points."""
        return replace(self, log_weight=self.log_weight.logsumexp(1, True).log_softmax(0))


def drawn(log_odds: Tensor) -> Tensor:
    """``(1, N)`` labels, from ``(K, N)`` odds."""
    return (log_odds - torch.empty_like(log_odds).exponential_().log()).max(0, True).indices


def chosen(by_component: Tensor, label: Tensor) -> Tensor:
    """``(1, N, d)`` of ``(K, N, d)``."""
    return by_component.gather(0, label[..., None].expand(-1, -1, by_component.shape[2]))


def fit_mixture(state: State, weights: Tensor | None = None) -> Mixture:
    """Each half of the particles gets the mixture that was fitted to the other, by EM.

    So no particle's move depends on where it is, which would bias the evidence; and the held-out
    half chooses the number of components.
    """
    count, size = state.point.shape[1:]
    weights = torch.ones(count).double() if weights is None else weights
    second = torch.arange(count) >= count // 2
    halves = torch.stack([~second, second]) * (weights + 1e-300)
    halves = halves / halves.sum(1, keepdim=True)
    weights, squared_gradient = halves.sum(0) / 2, state.gradient[0].square().clamp(max=1e200)
    widest = weights @ (state.point[0] - weights @ state.point[0]).square() + 1e-200

    def estimate(shares: Tensor, shrinkage: float = 0.0) -> tuple[Mixture, Mixture]:
        """From ``(2 K, N)`` shares: the mixtures for the particles' own half, and for the other."""
        half = halves.repeat(len(shares) // 2, 1)
        total = (mass := shares * half).sum(1, keepdim=True)
        mass = mass / total.clamp(min=1e-300)
        away = state.point - (mean := mass[:, None] @ state.point)
        scatter = (mass[..., None] * away).mT @ away
        variance, effective = scatter.diagonal(0, 1, 2), 1 / squared(mass)[:, None].clamp(1e-9, 1)
        # Gradients show a width that one particle cannot, and it never exceeds the true one.
        least = (
            (1 / (mass @ squared_gradient)).minimum(widest) / effective
            + 1e-10 * variance
            + 1e-16 * widest
        )
        shrunk = torch.where(effective < 2 * size, 1.0, shrinkage)
        scatter = scatter * (1 - shrunk[..., None]) + (shrunk * variance + least).diag_embed()
        root = torch.linalg.cholesky(scatter)
        return tuple(Mixture((total * x).log(), mean, root) for x in (half > 0, half == 0))  # type: ignore[return-value]

    def score(mixture: Mixture) -> float:
        return float(mixture.log_prob(state.point)[0] @ weights)

    # In units of the gradients, modes are far apart along the axes that part them.
    scaled = state.point[0] * (weights @ squared_gradient).sqrt()
    distances, tried = list[Tensor](), []
    most = min(max(1 / float(squared(weights)) / max(16, 2 * size), 2), _MOST_COMPONENTS)
    for doubling in range(int(math.log2(most)) + 1):
        while len(distances) < 2**doubling:  # the seeds of k-means++
            nearest = torch.stack(distances).amin(0) if distances else 1.0
            seeds = (halves * (nearest + 1e-9)).nan_to_num().multinomial(1)
            distances.append(squared(scaled - scaled[seeds]))
        labels = torch.stack(distances).argmin(0)
        shares = (labels == torch.arange(2**doubling)[:, None, None]).flatten(0, 1).double()
        for _ in range(_EM_STEPS if doubling else 0):
            shares = estimate(shares)[0].terms(state.point, gaussian=True).softmax(0)
        tried.append((score(estimate(shares)[1]) - _WORTH * doubling, -doubling, shares))
        if doubling + max(tried)[1] >= 2:
            break
    shares, shrinkages = max(tried)[2], _SHRINKAGES if size > 4 else (0.0,)
    return max((estimate(shares, x)[1] for x in shrinkages), key=score)
