"""Stochastic models with known answers, and Kalman's filter to check them against."""

import pyro
import pyro.distributions as dist
import torch

import pyro_localw2 as lw

from .study_models import positive

OU = {"rate": (1.0, 0.4), "level": (2.0, 0.5), "volatility": 0.8, "noise": 0.3}


def as_written(model, data, keep=(), **kwargs):
    """A fit that is the model itself, whose sites keep their priors."""
    guide = lw.AutoSNN(model, keep_prior=keep)
    return lw.fit(model, data, guide=guide, steps=1, refine=False, progress=False, kwargs=kwargs)


def relaxing(data, measure=lambda x: dist.Normal(x, OU["noise"]), jumps=0.0):
    """The true Ornstein-Uhlenbeck model at a rate of 1, with any measurement and unit jumps."""
    with pyro.plate("subjects", len(data)):
        level = pyro.sample("level", dist.Normal(*OU["level"]))
        terms = lambda t, x, level: level - x, lambda t, x, level: OU["volatility"]
        more = {"jump": lambda t, x, level: 1.0, "rate": jumps} if jumps else {}
        states = lw.solve_sde(*terms, torch.zeros(1), data.times, args=(level,), t0=0.0, **more)
        return lw.observe("y", measure(states), data)


def ornstein_uhlenbeck(data, noisy=True):
    volatility, noise = positive("volatility", 0.5), positive("noise", 0.5) if noisy else None
    with pyro.plate("subjects", len(data)):
        rate, level = positive("rate", 2.0), pyro.sample("level", dist.Normal(1.0, 1.0))
        states = lw.solve_sde(
            lambda t, x, rate, level, s: rate * (level - x),
            lambda t, x, rate, level, s: s,
            torch.zeros(1),
            data.times,
            args=(rate, level, volatility),
            t0=0.0,
        )
        return lw.observe("y", dist.Normal(states, noise) if noisy else dist.Delta(states), data)


def panel(subjects, times, noise=OU["noise"], spread=OU["rate"][1]):
    """Exact paths from 0 at time 0: the data, the paths, and each subject's rate and level."""
    rate = OU["rate"][0] * (spread * torch.randn(subjects)).exp()
    level, paths = OU["level"][0] + OU["level"][1] * torch.randn(subjects), [torch.zeros(subjects)]
    for gap in times.diff(prepend=torch.zeros(1)):
        kept = (-rate * gap).exp()
        sd = OU["volatility"] * ((1 - kept**2) / (2 * rate)).sqrt()
        paths.append(level + kept * (paths[-1] - level) + sd * torch.randn(subjects))
    paths = torch.stack(paths[1:], 1)[..., None]
    return lw.Trajectories(times, paths + noise * torch.randn_like(paths)), paths, rate, level


def kalman(times, values, rate, level, volatility=OU["volatility"], noise=OU["noise"]):
    """``(N, T)`` filtered means and variances, and ``(N,)`` log-likelihoods. NaN is a gap."""
    mean, variance, total, found = 0 * level, 0 * level, 0, []
    for gap, value in zip(times.diff(prepend=torch.zeros(1)), values.T, strict=True):
        kept = (-rate * gap).exp()
        mean = level + kept * (mean - level)
        variance = kept**2 * variance + volatility**2 * (1 - kept**2) / (2 * rate)
        spread, seen, miss = variance + noise**2, ~value.isnan(), (value - mean).nan_to_num()
        total = total + seen * dist.Normal(0, spread.sqrt()).log_prob(miss)
        mean, variance = mean + variance / spread * miss, variance * (1 - seen * variance / spread)
        found.append((mean, variance))
    return *(torch.stack(x, 1) for x in zip(*found, strict=True)), total


def lorenz_drift(t, x):
    return (x.roll(-1) - x.roll(2)) * x.roll(1) - x + 8


def lorenz(data, noise):
    """Lorenz 96 with 40 states, all measured, from a start that the filter has to find."""
    with pyro.plate("runs", len(data)):
        states = lw.solve_sde(
            lorenz_drift, lambda t, x: noise / 2, data.initial, data.times, t0=0.0, dt=0.01
        )
        pyro.deterministic("states", states)
        return lw.observe("y", dist.Normal(states, noise), data)


def forced_lorenz(t, x, forcing):
    return lorenz_drift(t, x) + forcing - 8


def chaos(data, noise):
    """Lorenz 96 with no process noise, from a start and with a forcing that are roughly known."""
    with pyro.plate("runs", len(data)):
        offset = pyro.sample("offset", dist.Normal(0 * data.initial, noise).to_event(1))
        args = (pyro.sample("forcing", dist.Normal(8.0, 0.3)),)
        states = lw.solve_sde(
            forced_lorenz, None, data.initial + offset, data.times, args=args, t0=0.0, dt=0.005
        )
        pyro.deterministic("states", states)
        return lw.observe("y", dist.Normal(states, noise), data)
