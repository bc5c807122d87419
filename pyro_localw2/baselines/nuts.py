"""Pyro's NUTS on a derived model, in coordinates that a variational fit makes nearly round."""

from typing import Any

import torch
from pyro.infer import MCMC, NUTS
from torch import Tensor
from torch.linalg import solve_triangular

from .models import SUBJECTS, BayesianModel, gaussian, log_joint
from .variational import GaussianPosterior

_ADAPT_MASS_FROM = 300
"""A shorter warm-up estimates the scales worse than the variational fit has already."""


class Whitening:
    """An exact change of variables, under which the variational fit is a standard Normal.

    In a hierarchy a subject is placed by its approximate likelihood and the *current* population.
    That is the centred form where its data are dense, and the non-centred one where they are
    sparse, so neither kind of funnel appears.
    """

    def __init__(self, bayesian: BayesianModel, guide: GaussianPosterior) -> None:
        self.bayesian, self.guide, self.factors = bayesian, guide, guide.factors
        self.size = guide.centre.numel() + guide.means.numel()
        if bayesian.hierarchical:
            precision, pull = self._population(guide.shared_values(guide.centre)[0])
            values, axes = torch.linalg.eigh(self.factors.double().cholesky_inverse() - precision)
            self.precisions = (axes * values.clamp(min=0)[:, None]) @ axes.mT
            self.pulls = (self.precisions + precision) @ guide.means.double()[..., None] - pull

    def __call__(self, point: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor], Tensor]:
        """Shared and own standard coordinates, the shared values, and the log Jacobian."""
        guide, count = self.guide, len(self.guide.centre)
        shared = guide.centre + guide.log_sd.exp() * point[:count]
        values, volume = guide.shared_values(shared)
        noise = point[count:].view(*guide.means.shape, 1)
        if not self.bayesian.hierarchical:
            return shared, guide.means + (self.factors @ noise)[..., 0], values, volume
        precision, pull = self._population(values)
        root = torch.linalg.cholesky_ex(self.precisions + precision).L
        half = solve_triangular(root, self.pulls + pull, upper=False)
        own = solve_triangular(root.mT, half + noise, upper=True)[..., 0].to(point)
        return shared, own, values, volume - root.diagonal(0, -2, -1).log().sum().to(point)

    def potential(self, args: tuple[Any, ...], point: Tensor) -> Tensor:
        _, own, values, volume = self(point)
        values = {**values, SUBJECTS: self.bayesian.own.free(own)}
        return -log_joint(self.bayesian, args, values) - volume

    def _population(self, values: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The precision in standard coordinates, and its product with the mean."""
        mean, factor = gaussian(values)
        own = self.bayesian.own
        inverse = solve_triangular(factor.double(), own.scale.double().diag(), upper=False)
        precision = inverse.T @ inverse
        return precision, precision @ own.standard(mean).double()[:, None]


def run_chain(
    whitening: Whitening, args: tuple[Any, ...], warmup: int, draws: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Standard coordinates, ``(draws, G)`` and ``(draws, N, P)``, and which draws diverged."""
    # Twice as wide as the variational fit, so that R-hat has a disagreement to detect.
    start = 2 * torch.randn(whitening.size).to(whitening.factors)
    if not whitening.potential(args, start).isfinite():
        start = torch.zeros_like(start)
    kernel = NUTS(
        potential_fn=lambda z: whitening.potential(args, z["point"]),
        step_size=0.25,
        adapt_mass_matrix=warmup >= _ADAPT_MASS_FROM,
    )
    mcmc = MCMC(kernel, draws, warmup, initial_params={"point": start}, disable_progbar=True)
    mcmc.run()
    diverged = torch.zeros(draws, dtype=torch.bool)
    diverged[mcmc.diagnostics()["divergences"]["chain 0"]] = True
    with torch.no_grad():
        points = [whitening(point) for point in mcmc.get_samples()["point"]]
    return torch.stack([x[0] for x in points]), torch.stack([x[1] for x in points]), diverged
