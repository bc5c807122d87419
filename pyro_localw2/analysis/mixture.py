"""A Gaussian mixture that stands in for the density which a population lacks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_ITERATIONS = 60
_FLOOR = 1e-4
"""The least variance of a component, as a share of the whole mixture's."""


@dataclass(frozen=True)
class Mixture:
    """``G`` mixtures in ``d`` dimensions, whose ``C`` components each belong to one class.

    Points are whitened by ``centre`` and ``factor`` first, so a thin population stays well scaled.
    """

    centre: Tensor
    factor: Tensor
    owner: Tensor
    """``(C,)``: the class of each component."""
    weight: Tensor
    mean: Tensor
    covariance: Tensor

    def sample(self, groups: int, count: int) -> tuple[Tensor, Tensor]:
        """``(groups, count, d)`` points and their classes."""
        chosen = self.weight.expand(groups, -1).multinomial(count, replacement=True)
        group = (torch.arange(groups, device=chosen.device) % len(self.weight))[:, None]
        root = torch.linalg.cholesky(self.covariance)[group, chosen]
        mean = self.mean[group, chosen]
        white = mean + (root @ torch.randn_like(mean)[..., None])[..., 0]
        return self.centre + white @ self.factor.mT, self.owner[chosen]

    def log_density(self, groups: Tensor, points: Tensor, classes: Tensor) -> Tensor:
        """Of ``(len(groups), K, d)`` points, up to a constant for each group."""
        groups = groups if len(self.weight) > 1 else groups.new_zeros(1)
        white = _whiten(points, self.centre[groups], self.factor[groups])
        logits = _features(white) @ _natural(self.weight, self.mean, self.covariance)[groups]
        return logits.masked_fill(classes[..., None] != self.owner, -torch.inf).logsumexp(-1)


def fit_mixture(points: Tensor, classes: Tensor, sizes: tuple[int, ...]) -> Mixture:
    """Fit ``(G, M, d)`` points by EM, with the number of components per class that BIC prefers."""
    groups, count, width = points.shape
    centre = points.mean(1, keepdim=True)
    factor = root_of((points - centre).mT @ (points - centre) / count)
    white = _whiten(points, centre, factor)
    features, kinds = _features(white), int(classes.max()) + 1
    best: tuple[float, Mixture] | None = None
    for size in sizes:
        owner = torch.arange(kinds, device=points.device).repeat_interleave(size)
        barred = classes[..., None] != owner
        logits = -4 * torch.cdist(white, white[:, : len(owner)]).square()
        for _ in range(_ITERATIONS if size > 1 else 1):
            parts = _maximise(logits.masked_fill(barred, -torch.inf).softmax(-1), features, width)
            logits = features @ _natural(*parts)
        score = float(logits.masked_fill(barred, -torch.inf).logsumexp(-1).sum()) / groups
        score -= len(owner) * (width + 1) * (width + 2) / 4 * math.log(count)
        if best is not None and not score > best[0]:
            break
        best = score, Mixture(centre, factor, owner, *parts)
    assert best is not None
    return best[1]


def root_of(covariance: Tensor) -> Tensor:
    """A Cholesky factor that exists for a singular covariance too."""
    variance = covariance.diagonal(dim1=-2, dim2=-1)
    return torch.linalg.cholesky(covariance + torch.diag_embed(1e-9 * variance + 1e-18))


def _whiten(points: Tensor, centre: Tensor, factor: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor.mT, points - centre, upper=True, left=False)


def _features(points: Tensor) -> Tensor:
    """In these, a Gaussian's log density is linear, so both steps of EM are matrix products."""
    squares = (points[..., None] * points[..., None, :]).flatten(-2)
    return torch.cat([points.new_ones(*points.shape[:-1], 1), points, squares], -1)


def _natural(weight: Tensor, mean: Tensor, covariance: Tensor) -> Tensor:
    precision = covariance.inverse()
    linear = (precision @ mean[..., None])[..., 0]
    constant = weight.log() - (covariance.logdet() + (linear * mean).sum(-1)) / 2
    return torch.cat([constant[..., None], linear, -precision.flatten(-2) / 2], -1).mT


def _maximise(share: Tensor, features: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    mass, first, second = (share.mT @ features).split([1, width, width**2], -1)
    mass = mass + 1e-12
    mean, eye = first / mass, torch.eye(width).to(share)
    scatter = second.unflatten(-1, (width, width)) - first[..., None] * mean[..., None, :]
    # One made-up point keeps a component with few members from collapsing onto them.
    covariance = (scatter + 0.3 * eye) / (mass[..., None] + 0.3) + _FLOOR * eye
    return mass[..., 0] / share.shape[1], mean, covariance
