"""Lotka-Volterra with a random predation rate."""

import math

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..data import Trajectories
from ..dynamics import solve_ode
from ..model.observe import observe
from .problem import Problem, Published


def _two_modes(n: int) -> Tensor:
    return torch.where(torch.rand(n) < 0.4, 2.3, 3.6) + 0.12 * torch.randn(n)


_POPULATIONS = {
    "uniform": lambda n: 2 + 2 * torch.rand(n),
    "two_modes": _two_modes,
    "normal": lambda n: (3 + 0.5 * torch.randn(n)).clamp(min=0.5),
    "lognormal": lambda n: 3 * (0.2 * torch.randn(n)).exp(),
}


def rates(t: Tensor, state: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    prey, predators = state
    return 2 * prey - c * prey * predators, c * prey * predators / 4 - 2 * predators


def lotka_volterra(
    population: str = "uniform", noise: float = 0.0, prior_median: float = 2.5
) -> Problem:
    """``x' = 2x - cxy, y' = cxy/4 - 2y``, from ``x, y ~ U(1, 2)``, seen at 0, 0.1, ..., 8.

    ``population`` is that of ``c``: ``"uniform"`` on (2, 4) as published, ``"two_modes"``,
    ``"normal"`` or ``"lognormal"``. With ``noise``, the model learns its SD as a shared site.
    """
    if population not in _POPULATIONS:
        raise ValueError(f"population={population!r} is not one of {list(_POPULATIONS)}.")

    def model(data: Trajectories) -> Tensor:
        sd = pyro.sample("noise", dist.LogNormal(-2.0, 1.0)) if noise else None
        with pyro.plate("subjects", len(data)):
            c = pyro.sample("c", dist.LogNormal(math.log(prior_median), 0.3))
            assert data.initial is not None
            states = solve_ode(rates, data.initial, data.times, args=(c,))
            seen = dist.Delta(states) if sd is None else dist.Normal(states, sd[..., None, None])
            return observe("animals", seen, data)

    def design(n: int) -> Trajectories:
        times, initial = torch.linspace(0, 8, 81), 1 + torch.rand(n, 2)
        return Trajectories(times, initial=initial, channels=("prey", "predators"))

    return Problem(
        model,
        200,
        lambda n: {"c": _POPULATIONS[population](n)},
        design,
        {"noise": noise} if noise else {},
        Published(0.4, 500, 1e-3, 0.01, {"hidden": (40,), "bias": (2.0, 0.0)}),
    )
