"""Adaptive importance sampling of a density that is near a standard Normal.

Each round draws from Student's t's that were fitted to all earlier draws, and every draw is weighed
against the mixture of all rounds (Cornuet, Marin, Mira and Robert, Scand. J. Stat. 39, 2012).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray as Array
from pyro.ops.stats import fit_generalized_pareto

from ...population.mixture import fit_mixture

_TAILS = 10
_MOST = 6
"""Draws that are weighed for each that is asked for."""


class Weighted(NamedTuple):
    points: Array
    weights: Array
    """They add up to 1."""

    @property
    def effective(self) -> float:
        return float(1 / np.square(self.weights).sum())

    @property
    def pareto_k(self) -> float:
        """The shape of the weights' tail (Vehtari et al., J. Mach. Learn. Res. 25, 2024)."""
        count = len(self.weights)
        tail = np.sort(self.weights)[-1 - int(min(count / 5, 3 * count**0.5)) :]
        return float(fit_generalized_pareto(torch.from_numpy(tail[1:] - tail[0] + 1e-300))[0])

    def resampled(self, count: int) -> Array:
        """Indices by systematic resampling, in a random order."""
        places = (torch.randperm(count) + torch.rand(())).double().numpy() / count
        return np.searchsorted(self.weights.cumsum(), places).clip(max=len(self.weights) - 1)


class _Student(NamedTuple):
    mean: Array
    root: Array
    draws: int

    def draw(self) -> Array:
        from scipy.special import chdtri, ndtri

        engine = torch.quasirandom.SobolEngine(len(self.mean) + 1, scramble=True)
        uniform = engine.draw(self.draws, dtype=torch.float64).numpy().clip(1e-9, 1 - 1e-9)
        white = ndtri(uniform[:, 1:]) * np.sqrt(_TAILS / chdtri(_TAILS, uniform[:, :1]))
        return self.mean + white @ self.root.T

    def log_mass(self, points: Array) -> Array:
        squares = np.square(np.linalg.solve(self.root, (points - self.mean).T)).sum(0)
        height = math.log(self.draws) - np.linalg.slogdet(self.root)[1]
        return height - (_TAILS + len(self.mean)) / 2 * np.log1p(squares / _TAILS)


def importance_sample(log_density: Callable[[Array], float], size: int, wanted: int) -> Weighted:
    """Until ``wanted`` draws are effective, or too many have been spent."""
    from scipy.special import softmax

    new = [_Student(np.zeros(size), 1.1 * np.eye(size), max(128, 16 * size))]
    proposals, points, values = list[_Student](), np.zeros((0, size)), np.zeros(0)
    while True:
        proposals += new
        fresh = np.vstack([x.draw() for x in new])
        points, values = np.vstack([points, fresh]), np.append(values, [*map(log_density, fresh)])
        logs = values - np.logaddexp.reduce([x.log_mass(points) for x in proposals])
        weighted = Weighted(points, softmax(logs))
        left = _MOST * max(wanted, 64 * size) - len(points)
        if (weighted.effective >= wanted and len(proposals) > 1) or left <= 0:
            return weighted
        lacking = (wanted - weighted.effective) * len(points) / weighted.effective
        # A few heavy draws may not take all the weight, or the next round would collapse on them.
        capped = np.minimum(weighted.weights, len(points) ** -0.5)
        new = _fitted(
            Weighted(points, capped / capped.sum()), int(max(64, min(lacking, len(points), left)))
        )


def _fitted(weighted: Weighted, count: int) -> list[_Student]:
    """A covariance that rests on few draws stays near the first one."""
    size, effective = weighted.points.shape[1], weighted.effective
    components = int(np.clip(effective / (30 * size), 1, 3))
    mixture = fit_mixture(torch.from_numpy(weighted.points[weighted.resampled(2048)]), components)
    shares, means, roots = (
        x[0].numpy() for x in (mixture.log_weight.exp(), mixture.mean, mixture.root)
    )
    parts = []
    for share, mean, root in zip(shares, means, roots, strict=True):
        trust = share * effective / (share * effective + 3 * size)
        covariance = trust * root @ root.T + (1 - trust) * np.eye(size)
        parts.append(_Student(mean, np.linalg.cholesky(covariance), math.ceil(share * count)))
    return parts
