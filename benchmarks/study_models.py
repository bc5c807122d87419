"""Models of the real data sets, each with the function that reads its table.

The priors are broad, and their medians are round numbers well away from the references.
"""

from math import log, pi

import pyro
import pyro.distributions as dist
import torch

import pyro_localw2 as lw

from .record import DATA


def positive(name, median, sd_log=0.7):
    return pyro.sample(name, dist.LogNormal(log(median), sd_log))


def tumour_data():
    return lw.read_table(DATA / "tumour_breast.tsv", id="ID", time="Time", value="Observation")


def gompertz(t, volume, alpha, beta):
    return (alpha - beta * torch.log(volume)) * volume


def tumour(data):
    noise = pyro.sample("noise", dist.LogNormal(-2.0, 1.0))
    with pyro.plate("mice", len(data)):
        alpha = pyro.sample("alpha", dist.LogNormal(-0.7, 0.5))
        beta = pyro.sample("beta", dist.LogNormal(-2.8, 0.5))
        volume = lw.solve_ode(gompertz, torch.ones(1), data.times, args=(alpha, beta), t0=0.0)
        lw.observe("volume", dist.Normal(volume, noise[..., None, None] * volume), data)


def absorption(t, state, ka, elimination):
    depot, central = state
    return -ka * depot, ka * depot - elimination * central


def oral_concentration(data, ka, cl, v):
    amounts = lw.solve_ode(
        absorption, torch.zeros(2), data.times, args=(ka, cl / v), doses=data.doses
    )
    return amounts[..., 1] / v[..., None]


def oral_data():
    return lw.read_table(DATA / "oral_1cpt.csv", where={"SD": 1}, ignore=["SS", "II"])


def oral(data):
    noise = positive("noise", 0.1, 1.0)
    with pyro.plate("subjects", len(data)):
        ka, cl, v = positive("ka", 1.5), positive("cl", 3.0), positive("v", 100.0)
        level = oral_concentration(data, ka, cl, v)
        lw.observe("level", dist.Normal(level, noise[..., None] * level.abs() + 1e-3), data)


def theophylline_data():
    return lw.read_table(DATA / "theophylline.csv")


def theophylline(data):
    noise = positive("noise", 0.3, 1.0)
    with pyro.plate("subjects", len(data)):
        ka, cl, v = positive("ka", 1.0), positive("cl", 2.0), positive("v", 50.0)
        level = oral_concentration(data, ka, cl, v)
        lw.observe("level", dist.Normal(level, noise[..., None]), data)


def phenobarbital_data():
    return lw.read_table(DATA / "phenobarbital.dta", covariates=["WGT", "APGR"])


def decay(t, amount, rate):
    return -rate * amount


def phenobarbital(data):
    weight, asphyxia = data.covariates["WGT"], data.covariates["APGR"] < 5
    noise = positive("noise", 0.2, 1.0)
    theta = pyro.sample("theta", dist.Normal(0.0, 0.3))
    with pyro.plate("infants", len(data)):
        clearance = positive("cl", 0.003) * weight
        volume = positive("v", 1.5) * weight * (1 + theta * asphyxia)
        amount = lw.solve_ode(
            decay, torch.zeros(1), data.times, args=(clearance / volume,), doses=data.doses
        )
        level = amount[..., 0] / volume[..., None]
        lw.observe("level", dist.Normal(level, noise[..., None] * level.abs() + 1e-3), data)


def warfarin_data():
    return lw.read_table(DATA / "warfarin.csv", covariates=["wt"])


def turnover(t, state, ka, clearance, volume, ic50, kout, baseline):
    depot, central, activity = state
    inhibition = central / (central + ic50 * volume)
    return (
        -ka * depot,
        ka * depot - clearance / volume * central,
        kout * (baseline * (1 - inhibition) - activity),
    )


def warfarin(data):
    """Oral doses after a lag inhibit the production of prothrombin complex; CL and V at 70 kg."""
    size = data.covariates["wt"] / 70
    additive, proportional = positive("additive", 0.5, 1.0), positive("proportional", 0.2, 1.0)
    effect_noise = positive("effect_noise", 2.0, 1.0)
    with pyro.plate("subjects", len(data)):
        ka, lag = positive("ka", 2.0), positive("lag", 0.5)
        clearance, volume = positive("cl", 0.2) * size**0.75, positive("v", 5.0) * size
        ic50, kout = positive("ic50", 2.0), positive("kout", 0.1)
        baseline = positive("baseline", 80.0, 0.3)
        initial = torch.stack([0 * baseline, 0 * baseline, baseline], -1)
        args = ka, clearance, volume, ic50, kout, baseline
        states = lw.solve_ode(turnover, initial, data.times, args=args, doses=data.doses, lag=lag)
        level = states[..., 1] / volume[..., None]
        scale = torch.hypot(additive[..., None], proportional[..., None] * level)
        lw.observe("level", dist.Normal(level, scale), data, channel="cp")
        activity = dist.Normal(states[..., 2], effect_noise[..., None])
        lw.observe("activity", activity, data, channel="pca")


def virkler_data():
    return lw.read_table(DATA / "virkler.csv")


def paris_cycles(length, m, log_c):
    """Paris's law, ``dN/da = 1 / (C dK^m)``, integrated over the crack's length in mm."""
    intensity = 48.28 * torch.sqrt(pi * length / torch.cos(pi * length / 152.4))
    slope = torch.exp(-log_c[..., None] - m[..., None] * intensity.log())
    return torch.nn.functional.pad(torch.cumulative_trapezoid(slope, length), (1, 0))


def virkler(data):
    """In the law's own parameters, whose population is a ridge far thinner than the prior."""
    noise = positive("noise", 1000.0, 1.0)
    with pyro.plate("specimens", len(data)):
        m = pyro.sample("m", dist.Normal(3.5, 0.5))
        log_c = pyro.sample("log_c", dist.Normal(-29.0, 2.0))
        lw.observe(
            "cycles", dist.Normal(paris_cycles(data.times, m, log_c), noise[..., None]), data
        )


def virkler_centred(data):
    """The same law, by its growth rate at an intensity of 400, which is inside the data."""
    noise = positive("noise", 1000.0, 1.0)
    with pyro.plate("specimens", len(data)):
        m = pyro.sample("m", dist.Normal(3.5, 0.5))
        log_c = pyro.deterministic("log_c", positive("rate", 2e-4).log() - m * log(400), 0)
        lw.observe(
            "cycles", dist.Normal(paris_cycles(data.times, m, log_c), noise[..., None]), data
        )


def egfp_data():
    data = lw.read_table(DATA / "egfp_cells.csv", time_unit=3600)
    return data.replace(values=data.values.log())


def egfp(data, noise=None):
    """``m' = -delta m, p' = A m - gamma p`` in closed form, from ``m = 1`` at a random onset."""
    noise = positive("noise", 0.1, 1.0) if noise is None else torch.tensor(noise)
    with pyro.plate("cells", len(data)):
        production, onset = positive("production", 150.0, 1.0), positive("onset", 2.0)
        delta, gamma = positive("delta", 0.3, 1.0), positive("gamma", 0.03, 1.0)
        offset = positive("offset", 10.0, 0.3)
        elapsed = (data.times - onset[..., None]).relu()
        slower, gap = delta.minimum(gamma)[..., None], (delta - gamma).abs()[..., None] + 1e-6
        shape = torch.exp(-slower * elapsed) * -torch.expm1(-gap * elapsed) / gap
        level = torch.log(production[..., None] * shape + offset[..., None])
        lw.observe("level", dist.Normal(level, noise[..., None]), data)
