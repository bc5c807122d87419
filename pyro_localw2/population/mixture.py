"""A Gaussian mixture that stands in for the density which a network or particles lack."""

import math

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from ..settings import SETTINGS
from .gaussians import Gaussians, root_of
from .shapes import Density, Parametric

_ITERATIONS = 30
_FLOOR = 1e-4
"""The least variance of a component, as a share of the whole mixture's."""


class StandIn(Parametric):
    """Fitted to a generator's draws jointly with their inputs, and then conditioned on these.

    Its weights only shift and stretch it. `adjustment` says how to do the same to the generator.
    """

    centre_name, spread_name = "shift", "stretch"

    def __init__(self, inputs: Tensor, draws: Tensor, components: int) -> None:
        super().__init__()
        self.used, self.centre = (inputs != inputs[0]).any(0), draws.mean(0)
        points = torch.cat([inputs[:, self.used], draws], 1)
        self.joint = fit_mixture(points, components)
        if components > 1:
            self.joint = _with_strays(self.joint, fit_mixture(points, 1))
        self.components, self.sd = self.joint.mean.shape[1], draws.std(0)
        zero = torch.zeros_like(self.centre)
        self.pack(shift=zero, stretch=zero, slope=zero.new_zeros(inputs.shape[1], len(zero)))

    def density(self, inputs: Tensor, weights: Tensor) -> Density:
        joint, given = self.joint, inputs[:, self.used]
        n = given.shape[1]
        log_weight, mean, root = joint.log_weight, joint.mean[..., n:], joint.root[..., n:, n:]
        if n:
            known = Gaussians(joint.log_weight, joint.mean[..., :n], joint.root[..., :n, :n])
            white = known.whitener @ (given[:, None] - known.mean)[..., None]
            log_weight = (known.log_peak - white.square().sum((2, 3)) / 2).log_softmax(1)
            mean = mean + (joint.root[..., n:, :n] @ white)[..., 0]
        factor, shift, slope = (x[:, None] for x in self.adjustment(weights))
        mean = factor * mean + shift + (inputs[:, None] @ slope[:, 0] if n else 0)
        return Density(Gaussians(log_weight, mean, factor[..., None] * root))

    def adjustment(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The arguments of `Generator.adjust`."""
        w = self.unpack(weights)
        factor = w["stretch"].exp()
        return factor, w["shift"] + (1 - factor) * self.centre, w["slope"]

    def moments(self, w: dict[str, Array]) -> tuple[Array, Array]:
        return self.centre.numpy() + w["shift"], self.sd.numpy() * np.exp(w["stretch"])

    def rescale(self, w: dict[str, Array], shift: Array, stretch: Array) -> None:
        w["shift"] = (self.centre.numpy() + w["shift"] - shift) / stretch - self.centre.numpy()
        w["stretch"], w["slope"] = w["stretch"] - np.log(stretch), w["slope"] / stretch[:, None]

    def free(self, covariates: Tensor, classes: Tensor) -> Tensor:
        mask = torch.ones_like(self.weights, dtype=torch.bool)
        self.unpack(mask)["slope"] &= covariates[:, None]
        return mask


def _with_strays(mixture: Gaussians, whole: Gaussians) -> Gaussians:
    """Or the few subjects beyond a generator's reach would stretch all of it."""
    share, width = SETTINGS.strays
    weights = mixture.log_weight + math.log1p(-share), whole.log_weight + math.log(share)
    parts = weights, (mixture.mean, whole.mean), (mixture.root, width * whole.root)
    return Gaussians(*(torch.cat(part, 1) for part in parts))


def fit_mixture(points: Tensor, components: int) -> Gaussians:
    """Expectation-maximisation on ``(M, d)`` points, from seeds that are far apart."""
    centre, width = points.mean(0), points.shape[1]
    # Whitened first, so that a thin population stays well scaled.
    factor = root_of((points - centre).T @ (points - centre) / len(points))
    white = torch.linalg.solve_triangular(factor, (points - centre).T, upper=False).T
    # In these features a Gaussian's log density is linear, so both steps are matrix products.
    squares = (white[:, :, None] * white[:, None]).flatten(1)
    features, eye = torch.cat([torch.ones_like(white[:, :1]), white, squares], 1), torch.eye(width)
    distances = (white - white[0]).square().sum(1, keepdim=True)
    for _ in range(components - 1):
        seed = white[(distances.amin(1) + 1e-30).multinomial(1)]
        distances = torch.cat([distances, (white - seed).square().sum(1, keepdim=True)], 1)
    logits = -4 * distances
    for _ in range(_ITERATIONS if components > 1 else 1):
        mass, first, second = (logits.softmax(1).T @ features).split([1, width, width**2], 1)
        mass = mass + 1e-12
        mean = first / mass
        scatter = second.view(-1, width, width) - first[:, :, None] * mean[:, None]
        # A part of a made-up point keeps a component with few members from collapsing onto them.
        covariance = (scatter + 0.3 * eye) / (mass[..., None] + 0.3) + _FLOOR * eye
        precision = covariance.inverse()
        linear = (precision @ mean[..., None])[..., 0]
        constant = mass[:, 0].log() - (covariance.logdet() + (linear * mean).sum(1)) / 2
        logits = features @ torch.cat([constant[:, None], linear, -precision.flatten(1) / 2], 1).T
    log_weight, root = mass[:, 0].log() - math.log(len(points)), factor @ root_of(covariance)
    return Gaussians(log_weight[None], (centre + mean @ factor.T)[None], root[None])
