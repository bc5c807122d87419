"""Batches of Gaussian mixtures: the form that every population's density takes."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class Gaussians:
    """``U`` mixtures of ``C`` components in ``d`` dimensions. ``U`` may be 1 in any field."""

    log_weight: Tensor
    mean: Tensor
    root: Tensor
    """``(U, C, d, d)`` Cholesky factors."""

    @staticmethod
    def one(mean: Tensor, root: Tensor) -> "Gaussians":
        return Gaussians(mean.new_zeros(1, 1), mean[:, None], root[:, None])

    def beside(self, other: "Gaussians") -> "Gaussians":
        """The joint law of two independent vectors."""
        first, second = self.mean.shape[-1], other.mean.shape[-1]
        mean = pad(self.mean, (0, second))[:, :, None] + pad(other.mean, (first, 0))[:, None]
        upper, lower = pad(self.root, (0, second) * 2), pad(other.root, (first, 0) * 2)
        root = upper[:, :, None] + lower[:, None]
        log_weight = self.log_weight[:, :, None] + other.log_weight[:, None]
        return Gaussians(*(x.flatten(1, 2) for x in (log_weight, mean, root)))

    @cached_property
    def whitener(self) -> Tensor:
        eye = torch.eye(self.root.shape[-1], dtype=self.root.dtype, device=self.root.device)
        return torch.linalg.solve_triangular(self.root, eye, upper=False)

    @cached_property
    def log_peak(self) -> Tensor:
        """``(U, C)``: each component's weighted log density at its mean."""
        volume = self.root.diagonal(0, -2, -1).log().sum(-1)
        return self.log_weight - volume - self.mean.shape[-1] * math.log(2 * math.pi) / 2

    def log_prob(self, points: Tensor) -> Tensor:
        """The ``(U, K)`` log densities of ``(U, K, d)`` points."""
        white = self.whitener @ (points.mT[:, None] - self.mean[..., None])
        terms = self.log_peak[..., None] - white.square().sum(-2) / 2
        return terms[:, 0] if terms.shape[1] == 1 else terms.logsumexp(1)

    def choose(self, uniform: Tensor) -> Tensor:
        """The component that each of ``(U, K)`` uniform numbers selects."""
        edges = self.log_weight.detach().softmax(-1).cumsum(-1)[:, None, :-1]
        return (uniform[..., None] > edges).sum(-1)

    def place(self, component: Tensor, normal: Tensor) -> Tensor:
        """``(U, K, d)`` draws from these components, made of standard Normal ones."""
        by_component = self.mean[:, :, None] + normal[:, None] @ self.root.mT
        return by_component.gather(1, component[:, None, :, None].expand_as(normal[:, None]))[:, 0]

    def merged(self) -> "Gaussians":
        """The one Gaussian with the same mean and covariance."""
        if self.mean.shape[1] == 1:
            return self
        weight = self.log_weight.softmax(-1)[..., None]
        mean = (weight * self.mean).sum(1)
        offset = (self.mean - mean[:, None])[..., None]
        scatter = self.root @ self.root.mT + offset @ offset.mT
        return Gaussians.one(mean, root_of((weight[..., None] * scatter).sum(1)))


def root_of(covariance: Tensor) -> Tensor:
    """A Cholesky factor that exists for a singular covariance too."""
    variance = covariance.diagonal(dim1=-2, dim2=-1)
    return torch.linalg.cholesky(covariance + torch.diag_embed(1e-11 * variance + 1e-18))
