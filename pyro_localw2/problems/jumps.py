"""A jump-diffusion with a random volatility and jump size, and one with an unknown diffusion."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ..data import Trajectories
from ..dynamics import solve_sde
from ..model.observe import observe
from .problem import Parameters, Problem, Published

_NETWORK = {"hidden": (50, 50), "activation": "relu", "bias": (0.01, 0.0), "variances": True}
_PUBLISHED = Published(0.1, 400, 1e-3, 0.02, _NETWORK, decoupled=True)


def _observe_prices(
    data: Trajectories, diffusion: Callable[..., Tensor], *args: Tensor, **options: Any
) -> Tensor:
    size = pyro.sample("jump", dist.Normal(0.2, 0.25))
    assert data.initial is not None
    prices = solve_sde(
        lambda t, x, *_: torch.full_like(x, 0.05),
        diffusion,
        data.initial,
        data.times,
        args=(size, *args),
        jump=lambda t, x, size, *_: size * x,
        dt=0.1,
        **options,
    )
    return observe("price", dist.Delta(prices), data)


def jump_diffusion(
    volatility: float = 0.3,
    jump_mean: float = 0.35,
    jump_sd: float = 0.15,
    initial_sd: float = 0.1,
    rate: float = 1.0,
) -> Problem:
    """``dX = 0.05 dt + s sqrt|X| dB + jump X (dN - rate dt)``, in Euler steps of 0.1 to time 2.

    ``s = |volatility N(1, 1)|``, since its sign cannot be seen; ``jump ~ N(jump_mean, jump_sd)``;
    and ``X(0) ~ N(2, initial_sd)``.
    """

    def model(data: Trajectories) -> Tensor:
        with pyro.plate("subjects", len(data)):
            s = pyro.sample("volatility", dist.LogNormal(math.log(0.5), 0.7))
            return _observe_prices(data, lambda t, x, size, s: s * x.abs().sqrt(), s, rate=rate)

    def population(n: int) -> Parameters:
        s = (volatility * (1 + torch.randn(n))).abs()
        return {"volatility": s, "jump": jump_mean + jump_sd * torch.randn(n)}

    def design(n: int) -> Trajectories:
        return Trajectories(torch.linspace(0, 2, 21), initial=2 + initial_sd * torch.randn(n, 1))

    published = replace(_PUBLISHED, separate=("volatility", "jump"))
    return Problem(model, 300, population, design, published=published)


class _NeuralDiffusion(nn.Module):
    """The model, with the network that it trains as ``diffusion``."""

    def __init__(self) -> None:
        super().__init__()
        layers = nn.Linear(1, 50), nn.ReLU(), nn.Linear(50, 50), nn.ReLU(), nn.Linear(50, 1)
        self.diffusion = nn.Sequential(*layers)

    def forward(self, data: Trajectories) -> Tensor:
        pyro.module("diffusion", self.diffusion)
        with pyro.plate("subjects", len(data)):
            return _observe_prices(data, lambda t, x, size: self.diffusion(x), compiled=False)


def unknown_diffusion(volatility: float = 0.3, jump_sd: float = 0.15) -> Problem:
    """`jump_diffusion` with one ``s`` for all, whose model has to learn ``s sqrt|X|`` itself.

    The learned function is ``problem.model.diffusion``, up to its sign. A fit trains it in place.
    """

    def source(data: Trajectories) -> Tensor:
        with pyro.plate("subjects", len(data)):
            return _observe_prices(data, lambda t, x, size: volatility * x.abs().sqrt())

    return replace(
        jump_diffusion(),
        model=_NeuralDiffusion(),
        source=source,
        population=lambda n: {"jump": 0.3 + jump_sd * torch.randn(n)},
        published=_PUBLISHED,
    )
