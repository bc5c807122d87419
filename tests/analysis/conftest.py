"""A straight line for each subject, for which everything has a closed form."""

import warnings
from types import SimpleNamespace

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_localw2 as lw


@pytest.fixture(scope="session")
def at_prior():
    """A fit whose population is still the model's prior, and so is known."""

    def make(model, *args, **options):
        with warnings.catch_warnings(), pyro.get_param_store().scope():
            warnings.simplefilter("ignore")
            options = {"steps": 1, "learning_rate": 1e-9, "seed": 0, "progress": False} | options
            options = {"refine": False} | options
            return lw.fit(model, *args, **options)

    return make


@pytest.fixture(scope="session")
def lines():
    """A trained fit to 80 lines: intercept ~ N(2, 0.5), slope ~ N(1, 0.3), noise 0.1."""

    def model(data):
        noise = pyro.sample("noise", dist.LogNormal(-1.8, 0.7))
        with pyro.plate("subjects", len(data)):
            intercept = pyro.sample("intercept", dist.Normal(1.5, 1.0))
            slope = pyro.sample("slope", dist.Normal(0.7, 0.6))
            mean = intercept[..., None] + slope[..., None] * data.times
            lw.observe("y", dist.Normal(mean, noise[..., None]), data)

    def study(seed, subjects=80, bend=0.0):
        generator = torch.Generator().manual_seed(seed)
        times, z = torch.linspace(0, 3, 6), torch.randn(subjects, 8, generator=generator)
        values = 2 + 0.5 * z[:, :1] + (1 + 0.3 * z[:, 1:2]) * times + 0.1 * z[:, 2:]
        return lw.Trajectories(times, (values + bend * (times - 1.5) ** 2)[..., None])

    data = study(0)
    with pyro.get_param_store().scope():
        fit = lw.fit(model, data, seed=0, progress=False)
    return SimpleNamespace(model=model, study=study, data=data, fit=fit)


@pytest.fixture(scope="session")
def boot(lines):
    return lw.bootstrap(lines.fit, lines.data, 12, steps=48, seed=0, progress=False)


@pytest.fixture(scope="session")
def clinic(at_prior, tmp_path_factory):
    """A loaded fit with all at once: gaps, censoring, two sites, a covariate, classes, a param."""

    def model(data):
        gain = pyro.param("gain", torch.tensor(2.0), constraint=dist.constraints.positive)
        with pyro.plate("patients", len(data)):
            fast = pyro.sample("fast", dist.Bernoulli(0.3))
            rate = pyro.sample("$k_{$", dist.LogNormal(-1.0, 0.3)) * (1 + 2 * fast)
            level = 10 * torch.exp(-rate[..., None] * data.times)
            effect = lw.observe("e", dist.Normal(gain * level, 0.3), data, channel="$effect_{$")
            drug = lw.observe("d", dist.Normal(level, 0.1), data, channel="drug")
            return torch.cat([drug, effect], -1)

    torch.manual_seed(0)
    design = lw.Trajectories(
        torch.linspace(0.5, 4, 5),
        covariates={"weight": 70 + 10 * torch.randn(40)},
        channels=("drug", "$effect_{$"),
        ids=[f"$p_{{{index}$" for index in range(40)],
    )
    with pyro.get_param_store().scope(), torch.no_grad():
        values = model(design)
    values[torch.rand(values.shape) < 0.15] = torch.nan
    data = design.replace(values=values, lower=torch.tensor([1.0, -torch.inf]))
    path = tmp_path_factory.mktemp("clinic") / "clinic.fit"
    at_prior(model, data, guide=lw.AutoSNN(model, covariates=["weight"])).save(path)
    return SimpleNamespace(model=model, data=data, path=path, fit=lw.load(path, model))
