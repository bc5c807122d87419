"""An antibody binding VEGF in the vitreous and the aqueous of the eye."""

from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..data import Trajectories
from ..dynamics import solve_ode
from ..model.observe import observe
from .problem import Parameters, Problem, Published

_VITREOUS, _AQUEOUS, _INFLOW = 2.05, 0.105, 5.408
_NAMES = ("k_off", "k_on", "k_v", "k_r", "k_c", "k_h", "clearance")
_TYPICAL = (1.669, 0.00114, 0.575, 0.293, 0.259, 0.176, 2.505)
_PRIOR_MEDIANS = (1.2, 0.002, 0.4, 0.4, 0.4, 0.25, 2.0)


def _reactions(species: Tensor, k_off: Tensor, k_on: Tensor) -> Tensor:
    v, r, c, h = species
    a, b = k_off * c - 2 * k_on * v * r, 2 * k_off * h - k_on * r * c
    return torch.stack([a, a + b, b - a, -b])


def _rates(t: Tensor, state: Tensor, k_off: Tensor, k_on: Tensor, *others: Tensor) -> Tensor:
    vitreous, aqueous = state[:4], state[4:]
    outflow = torch.stack(others[:4]) * vitreous
    front = (_VITREOUS * outflow - others[4] * aqueous) / _AQUEOUS
    v, *rest = _reactions(vitreous, k_off, k_on) - outflow
    back = torch.stack([v + _INFLOW / _VITREOUS, *rest])
    return torch.cat([back, _reactions(aqueous, k_off, k_on) + front])


def _model(data: Trajectories) -> Tensor:
    with pyro.plate("subjects", len(data)):
        priors = zip(_NAMES, np.log(_PRIOR_MEDIANS).tolist(), strict=True)
        rates = [pyro.sample(name, dist.LogNormal(loc, 0.5)) for name, loc in priors]
        assert data.initial is not None
        states = solve_ode(_rates, data.initial, data.times, args=rates, atol=1e-8)
        return observe("concentrations", dist.Delta(states), data)


def _population(perturbation: float, n: int) -> Parameters:
    sources = [
        *[dist.Uniform(0.0, 1.0)] * 2,
        *[dist.Normal(0.0, 0.5)] * 2,
        dist.Exponential(2.0),
        dist.Beta(2.0, 5.0),
        dist.Gamma(2.0, 0.5),
    ]
    z = torch.stack([source.sample((n,)) for source in sources])
    mixing = z.new_tensor(np.random.default_rng(0).uniform(-0.5, 0.5, (7, 7)))
    rates = z.new_tensor(_TYPICAL)[:, None] * (1 + perturbation * mixing @ z)
    return dict(zip(_NAMES, rates, strict=True))


def ocular(perturbation: float = 0.05) -> Problem:
    """Eight concentrations up to time 2, from seven dependent and non-Gaussian rates.

    ``perturbation`` scales the rates' relative spread. The paper does not give it.
    """
    network = {"hidden": (10,) * 3, "weight_sd": 0.03, "bias": (0.0, 0.03)}
    return Problem(
        _model,
        400,
        partial(_population, perturbation),
        lambda n: Trajectories(torch.linspace(0, 2, 41), initial=1 + 0.05 * torch.randn(n, 8)),
        published=Published(0.15, 2000, 3e-4, 0.005, network),
    )
