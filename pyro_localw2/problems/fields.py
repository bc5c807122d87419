"""A parabolic PDE on the line and a stochastic heat equation, both in spectral form."""

import math

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..data import Trajectories
from ..dynamics import HermiteBasis, SineBasis, solve_ode, solve_sde
from ..model.observe import observe
from .problem import Parameters, Problem, Published


def parabolic_pde(
    c1_sd: float = 0.15,
    c2_sd: float = 0.1,
    initial_sd: float = 0.2,
    coupling: float = 1.0,
    modes: int = 12,
) -> Problem:
    """``u_t = (c1 / c2²) u_xx + c1 / (c1 t + 1) u``, seen as Hermite coefficients up to time 2.

    ``c1 ~ N(0.5, c1_sd)``, redrawn unless positive; ``c2 = N(1.5, c2_sd) + coupling (0.5 - c1)``;
    and ``u(x, 0) = N(1, initial_sd) (x / 2) exp(-x² / 2)``.
    """
    basis = HermiteBasis(modes)
    shape = basis.project(lambda x: x / 2 * torch.exp(-x * x / 2))

    def rates(t: Tensor, u: Tensor, c1: Tensor, c2: Tensor) -> Tensor:
        return c1 / c2**2 * (basis.laplacian @ u) + c1 / (c1 * t + 1) * u

    def model(data: Trajectories) -> Tensor:
        with pyro.plate("subjects", len(data)):
            c1 = pyro.sample("c1", dist.LogNormal(math.log(0.7), 0.5))
            c2 = pyro.sample("c2", dist.LogNormal(math.log(1.2), 0.4))
            assert data.initial is not None
            u = solve_ode(rates, data.initial, data.times, args=(c1, c2), atol=1e-8)
            return observe("u", dist.Delta(u), data)

    def population(n: int) -> Parameters:
        c1 = torch.nn.init.trunc_normal_(torch.empty(n), 0.5, c1_sd, 1e-6, 1e3)
        return {"c1": c1, "c2": 1.5 + c2_sd * torch.randn(n) + coupling * (0.5 - c1)}

    def design(n: int) -> Trajectories:
        initial = (1 + initial_sd * torch.randn(n, 1)) * shape.where(shape.abs() > 1e-6, 0.0)
        return Trajectories(torch.linspace(0, 2, 21), initial=initial)

    # The biases are in the order that the paper prints. The other order would start at the truth.
    network = {"hidden": (50,) * 3, "bias": (0.0, 0.01), "output_bias": ([1.5, 0.5], 0.1**0.5)}
    return Problem(model, 200, population, design, published=Published(0.1, 400, 5e-4, 0, network))


def stochastic_heat(modes: int = 8) -> Problem:
    """``du = k u_xx dt + 0.1 g(x) dW`` on (0, 1), zero at both ends, with one Wiener process.

    ``g = 4x(1 - x)``, ``u(x, 0) = 8x(1 - x)²`` and the diffusivity ``k ~ Gamma(8, rate 80)``. The
    sine coefficients are seen at 0, 0.05, ..., 1.
    """
    basis = SineBasis(modes)
    start = basis.project(lambda x: 8 * x * (1 - x) ** 2)
    forcing = 0.1 * basis.project(lambda x: 4 * x * (1 - x))[:, None]

    def model(data: Trajectories) -> Tensor:
        with pyro.plate("subjects", len(data)):
            k = pyro.sample("diffusivity", dist.LogNormal(math.log(0.2), 0.7))
            u = solve_sde(
                lambda t, u, k: k * basis.eigenvalues * u,
                lambda t, u, k: forcing,
                start,
                data.times,
                args=(k,),
                dt=0.025,
                method="exponential",
            )
            return observe("u", dist.Delta(u), data)

    return Problem(
        model,
        200,
        lambda n: {"diffusivity": dist.Gamma(8.0, 80.0).sample((n,))},
        lambda n: Trajectories(torch.linspace(0, 1, 21), subjects=n),
    )
