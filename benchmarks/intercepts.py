"""A random intercept in four spellings, with its likelihood in closed form."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import optimize, stats

import pyro_localw2 as lw

TIMES = torch.arange(4.0)
ROWS = {
    "free": (("a", "median"), ("a", "sd"), ("noise", "value")),
    **dict.fromkeys(
        ("centred", "noncentred", "kept"), (("mu", "value"), ("tau", "value"), ("noise", "value"))
    ),
}


def intercept(spelling):
    def model(data):
        noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
        mu, tau = 2.0, 3.0
        if spelling != "free":
            mu, tau = (
                pyro.sample("mu", dist.Normal(2.0, 3.0)),
                pyro.sample("tau", dist.HalfNormal(3.0)),
            )
        with pyro.plate("subjects", len(data)):
            if spelling == "noncentred":
                a = mu + tau * pyro.sample("z", dist.Normal(0.0, 1.0))
            else:
                a = pyro.sample("a", dist.Normal(mu, tau), infer={"keep_prior": spelling == "kept"})
            lw.observe("y", dist.Normal(a[..., None] + 0 * data.times, noise[..., None]), data)

    return model


def study(subjects=20, mu=1.0, tau=1.0, noise=0.8, seed=0):
    random = np.random.default_rng(seed)
    values = (
        mu + tau * random.normal(size=(subjects, 1)) + noise * random.normal(size=(subjects, 4))
    )
    return lw.Trajectories(TIMES, torch.tensor(values, dtype=torch.float32)[..., None])


def log_likelihood(data, mu, tau, noise):
    """The arguments may be grids."""
    y = data.values[..., 0].double().numpy()
    (count, size), means = y.shape, y.mean(1)
    between = np.square(means - means.mean()).sum() + count * (means.mean() - mu) ** 2
    within, variance = np.square(y - means[:, None]).sum(), tau**2 + noise**2 / size
    total = within / noise**2 + between / variance + count * np.log(size * variance)
    return -(total + count * (size - 1) * np.log(noise**2) + y.size * np.log(2 * np.pi)) / 2


def log_prior(mu, tau, noise):
    return (
        stats.norm(2, 3).logpdf(mu)
        + stats.halfnorm(0, 3).logpdf(tau)
        + stats.lognorm(1).logpdf(noise)
    )


def maximum(objective, held=None):
    """Of a function of ``(mu, tau, noise)``, with those in ``held`` by their place."""

    def whole(free):
        return [(held or {}).get(i, x if i == 0 else np.exp(x)) for i, x in enumerate(free)]

    found = optimize.minimize(lambda x: -objective(*whole(x)), np.zeros(3), method="BFGS")
    return whole(found.x), -found.fun


def fit(model, data, **options):
    guide = lw.AutoGaussianPopulation(model)
    return lw.fit(model, data, **{"guide": guide, "seed": 0, "progress": False} | options)


def values(found, spelling, column="estimate"):
    return found.estimates().loc[list(ROWS[spelling]), column].tolist()
