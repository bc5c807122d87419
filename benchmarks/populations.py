"""Problems with closed-form trajectories, on which many fits are cheap."""

import math

import pyro
import pyro.distributions as dist
import torch

import pyro_localw2 as lw
from pyro_localw2.problems import Problem

SHAPES = {
    "normal": lambda n: 3 + 0.5 * torch.randn(n),
    "uniform": lambda n: 2 + 2 * torch.rand(n),
    "log-normal": lambda n: 3 * (0.3 * torch.randn(n)).exp(),
    "two modes": lambda n: torch.where(torch.rand(n) < 0.4, 2.3, 3.6) + 0.12 * torch.randn(n),
    "skewed": lambda n: 2 + dist.Gamma(1.5, 2.0).sample((n,)),
    "heavy tails": lambda n: 3 + 0.2 * dist.StudentT(5.0).sample((n,)),
}
LIMIT = 6.0


def positive(name, median, spread=0.5):
    return pyro.sample(name, dist.LogNormal(math.log(median), spread))


def grid(*times):
    return lambda n: lw.Trajectories(torch.tensor(times), subjects=n)


def decay(shape, noise=0.0):
    """x' = -0.3 c x from a known x(0) ~ U(1, 2), seen at 6 times."""

    def model(data):
        sd = positive("noise", 0.1, 1.0) if noise else None
        with pyro.plate("subjects", len(data)):
            x = data.initial * torch.exp(-0.3 * positive("c", 2.5, 0.3)[..., None] * data.times)
            return lw.observe("x", dist.Normal(x, sd[..., None]) if noise else dist.Delta(x), data)

    def design(n):
        return lw.Trajectories(torch.linspace(0.2, 2, 6), initial=1 + torch.rand(n, 1))

    shared = {"noise": noise} if noise else {}
    return Problem(model, 200, lambda n: {"c": SHAPES[shape](n)}, design, shared)


def bolus(fast_share):
    """One compartment after a bolus, with 15% noise; a share of subjects clears 4 times faster."""

    def model(data):
        noise = positive("noise", 0.1, 1.0)
        with pyro.plate("subjects", len(data)):
            cl, v = positive("cl", 3.0)[..., None], positive("v", 40.0)[..., None]
            level = 100 / v * torch.exp(-cl / v * data.times)
            return lw.observe("level", dist.Normal(level, noise[..., None] * level + 1e-9), data)

    def population(n):
        cl = 2 * (1 + 3 * (torch.rand(n) < fast_share)) * (0.2 * torch.randn(n)).exp()
        return {"cl": cl, "v": 30 * (0.2 * torch.randn(n)).exp()}

    return Problem(model, 300, population, grid(0.5, 1, 2, 4, 8, 12, 24), {"noise": 0.15})


def curved(shape):
    """y = a exp(-0.4 b t) with noise of SD 0.02, where (a, b) lie on a ring or a banana."""

    def model(data):
        with pyro.plate("subjects", len(data)):
            a, b = positive("a", 1.5)[..., None], positive("b", 1.5)[..., None]
            return lw.observe("y", dist.Normal(a * torch.exp(-0.4 * b * data.times), 0.02), data)

    def population(n):
        z, angle = torch.randn(2, n), 2 * math.pi * torch.rand(n)
        if shape == "ring":
            radius = 0.8 + 0.08 * z[0]
            return {"a": 2 + radius * angle.cos(), "b": 2 + radius * angle.sin()}
        return {"a": 2 + 0.4 * z[0], "b": 1.2 + 0.3 * z[0] ** 2 + 0.12 * z[1]}

    return Problem(model, 500, population, grid(*torch.linspace(0, 2, 10).tolist()))


def crack(rule):
    """A crack grows as exp(rate t), and half the specimens break, at `LIMIT`, before time 2."""

    def model(data):
        noise = positive("noise", 0.1, 1.0)
        with pyro.plate("specimens", len(data)):
            length = torch.exp(positive("rate", 0.6)[..., None] * data.times)
            seen = dist.Normal(length, noise[..., None])
            return lw.observe("length", seen, data, until=length > LIMIT if rule else None)

    def population(n):
        return {"rate": math.log(LIMIT) / 2 * (0.3 * torch.randn(n)).exp()}

    times = torch.linspace(0.2, 2, 10).tolist()
    return Problem(model, 200, population, grid(*times), {"noise": 0.05})
